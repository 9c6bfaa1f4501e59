"""The results directory: its files, format and lock."""
