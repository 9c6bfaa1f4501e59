"""Timing and table-printing helpers."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import CASES, BenchmarkCase
from lowlands.utils.formatting import format_number

OUTPUT_DIRECTORY = Path("results/benchmarks")
LOWLANDS_COMMAND = [sys.executable, "-m", "lowlands"]


def measure_call(
    function: Callable[..., Any], *arguments: Any, **options: Any
) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def measure_min_seconds(function: Callable[..., Any], *arguments: Any, repeats: int = 7) -> float:
    """Return the minimum time of `repeats` calls to `function`, after one warm-up call."""
    return min([measure_call(function, *arguments)[0] for _ in range(repeats + 1)][1:])


def compute_geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.mean(np.log(list(values)))))


def print_table(title: str, header: list[str], rows: Iterable[Iterable[Any]]) -> list[list[Any]]:
    """Print `rows` as a Markdown table while they are produced, and return them."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    printed_rows = []
    for row in rows:
        printed_rows.append(list(row))
        print(f"| {' | '.join(format_number(cell, 3) for cell in printed_rows[-1])} |", flush=True)
    return printed_rows


def iter_available_cases(
    cases: dict[str, BenchmarkCase] = CASES,
) -> Iterator[tuple[str, BenchmarkCase]]:
    """Yield the entries of `cases` whose data file exists."""
    for key, case in cases.items():
        try:
            _ = case.data
        except FileNotFoundError as error:
            print(f"Skipping {key}: {error.filename} is not in LOWLANDS_DATA", file=sys.stderr)
        else:
            yield key, case


def make_friedman_data(
    row_count: int, column_count: int = 10, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_friedman1

    return make_friedman1(row_count, column_count, noise=1, random_state=seed)
