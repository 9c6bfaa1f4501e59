"""Reading, parsing and encoding of users' tabular data."""
