"""Markov chain Monte Carlo sampling of network weights, used by `Sampling` and `fit`."""
