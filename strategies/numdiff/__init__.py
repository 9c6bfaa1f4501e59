"""Numerical differentiation: gradients, Hessians and standard errors."""
