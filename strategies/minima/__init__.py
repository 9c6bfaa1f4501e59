"""Classification and deduplication of minima."""
