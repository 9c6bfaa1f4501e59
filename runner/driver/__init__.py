"""The driver, which fixes the order of tasks and turns their results into tables."""
