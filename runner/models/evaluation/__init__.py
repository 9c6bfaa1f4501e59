"""Metrics, bootstrap confidence intervals and model inspection."""
