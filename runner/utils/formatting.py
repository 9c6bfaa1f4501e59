"""Formatting of numbers and counts for messages and tables."""

import math
from typing import Any

import pandas as pd


def format_number(value: Any, digits: int = 4) -> str:
    """Format `value` for a table: a float to `digits` digits, or "-" if it is not finite."""
    if value is pd.NA:
        return "-"
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def format_count(count: int, singular: str, plural_form: str = "") -> str:
    """Format `count` with its noun, such as "1 run" or "2 runs"."""
    return f"{count:,} {singular if count == 1 else plural_form or singular + 's'}"
