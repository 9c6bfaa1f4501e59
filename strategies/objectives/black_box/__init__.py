"""Objectives that call a user's function."""
