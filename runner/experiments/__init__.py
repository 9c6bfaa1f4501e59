"""Experiment definitions: TOML configuration, sweeps and resume validation."""
