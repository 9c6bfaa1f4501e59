"""Objectives that PyTorch or JAX differentiates."""
