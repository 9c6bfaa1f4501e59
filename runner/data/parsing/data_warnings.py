"""Warnings about cells that may have been misinterpreted."""

import re

import numpy as np
import pandas as pd

from lowlands.data.raw_table import RawTable
from lowlands.strategies.common.errors import emit_warning

MAX_WARNINGS = 6  # per table
MAX_LABEL_VALUES = 30  # a numeric column with at most this many distinct values may hold labels
SAMPLE_ROWS = 2000  # rows whose spellings are compared
_NINES_PATTERN = re.compile(r"-9|-?9{2,}(\.9+|\.25)?")  # -999.25 is the convention in well logs


def emit_warnings(messages: list[str]) -> None:
    """Emit `messages` as warnings; if there are too many, the last one counts the remainder."""
    if len(messages) > MAX_WARNINGS:
        omitted_count = len(messages) - MAX_WARNINGS + 1
        messages = [*messages[: MAX_WARNINGS - 1], f"{omitted_count} more columns have such values"]
    for message in messages:
        emit_warning(message)


def _detect_missing_code(values: np.ndarray) -> float | None:
    """Return the minimum or maximum of `values` if it is an outlier like a missing-value code."""
    for value in (values.min(), values.max()):
        other_values = values[values != value]
        is_nines = _NINES_PATTERN.fullmatch(f"{value:.10g}")
        is_repeated = value <= -9 and value == round(value) and len(values) - len(other_values) >= 3
        if not (is_nines or is_repeated) or not len(other_values) or not np.ptp(other_values):
            continue
        distance = np.abs(other_values - value).min()
        is_only_negative = value < 0 <= other_values.min()
        if is_only_negative or distance > np.ptp(other_values):
            return float(value)
    return None


def _find_duplicate_spelling(table: RawTable, name: str) -> tuple[str, str] | None:
    """Return two spellings of one number in the column `name`, such as 7 and 007, or None.

    Only a text column with few distinct values is checked.
    """
    values = table.get_numbers(name)[:SAMPLE_ROWS]
    if table.has_numeric_dtype(name) or len(pd.unique(values)) > MAX_LABEL_VALUES:
        return None
    first_spellings: dict[float, str] = {}
    for value, cell in zip(values.tolist(), table.frame[name].iloc[:SAMPLE_ROWS], strict=True):
        if isinstance(cell, str) and abs(value) > 0:
            text = cell.strip()
            other = first_spellings.setdefault(value, text)
            strip_zeros = str.rstrip if value % 1 else str.lstrip
            if other != text and strip_zeros(other, "0") == strip_zeros(text, "0"):
                return other, text
    return None


def get_numeric_warnings(table: RawTable, name: str) -> list[str]:
    """Return warnings about the numeric column `name`, which must have at least one value."""
    values = table.get_numbers(name)
    messages = []
    if (code := _detect_missing_code(values[~np.isnan(values)])) is not None:
        messages.append(
            f"{table.describe_first_cell(name, values == code)}, far from its other "
            f"values; if that means a missing value, pass --missing {code:.10g}"
        )
    if pair := _find_duplicate_spelling(table, name):
        messages.append(
            f'column "{name}" has "{pair[0]}" and "{pair[1]}", parsed as the same number; '
            "--categorical keeps them distinct"
        )
    has_percent_sign = table.get_percent_mask(name)
    if has_percent_sign.any() and (lacks_sign := ~has_percent_sign & (np.abs(values) > 1)).any():
        messages.append(
            f"{table.describe_first_cell(name, lacks_sign)} among percentages, where 50% "
            "is 0.5; add the % sign if it is a percentage too"
        )
    return messages


def get_label_warnings(table: RawTable, name: str) -> list[str]:
    """Return warnings about the categorical column or classification target `name`."""
    _, label_set = table.get_labels(name)
    return [f'column "{name}" {message}' for message in label_set.warning_messages]


def get_binary_target_warnings(table: RawTable, name: str) -> list[str]:
    """Return a warning if the regression target `name` has only two distinct values."""
    values = table.get_numbers(name)
    distinct = pd.unique(values[~np.isnan(values)])
    if len(distinct) != 2:
        return []
    return [
        f'the target "{name}" has only the values {distinct.min():g} and {distinct.max():g}, and '
        "is treated as numeric; pass --task classification if they are classes, or --task "
        "regression if not"
    ]
