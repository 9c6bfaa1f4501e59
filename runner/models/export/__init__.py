"""Exports of a model that run without Lowlands."""
