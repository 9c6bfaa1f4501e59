"""Derivative-free searches: the components of `CMA`, `DifferentialEvolution` and `Portfolio`."""
