"""Errors, settings, records and the clock, which all packages use."""
