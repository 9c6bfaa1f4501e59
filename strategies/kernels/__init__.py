"""Shared Numba infrastructure: JIT decorators, explicit SIMD vectors and linear algebra."""
