"""Evaluating trained models: held-out errors, baselines and target leakage."""
