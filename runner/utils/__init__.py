"""Storage access, memory limits, number formatting and function signatures."""
