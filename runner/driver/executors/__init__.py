"""Executors that start without Ray."""
