"""Batched descents on a GPU: Triton kernels, and the host code that launches them."""
