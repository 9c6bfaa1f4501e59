"""The public search strategies, and their shared base classes."""
