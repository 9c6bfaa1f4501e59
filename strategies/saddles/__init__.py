"""The components of `Connect`: saddle searches, descents from saddles, and their graph."""
