"""Ranking strategies, and statistical tests of the differences between them."""
