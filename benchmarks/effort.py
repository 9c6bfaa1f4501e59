"""The effect of row count, worker count and `effort` on `fit`."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import make_friedman_data, measure_call, print_table
from benchmarks.prediction import compute_test_error, fit_model
from benchmarks.real_tables import REAL_DATASETS

EFFORTS = (0.1, 1, 10)
DATASET_NAMES = ("concrete", "red wine", "German credit")


def _measure_fit_times(row_counts: list[int]) -> Iterator[list[Any]]:
    """Time fits with Ray already running, as in every fit of a program after the first."""
    for row_count in row_counts:
        x, y = make_friedman_data(row_count)
        serial_seconds, parallel_seconds = (
            measure_call(fit_model, pd.DataFrame(x), y, workers=n)[0] for n in (0, 2)
        )
        yield [row_count, serial_seconds, parallel_seconds, serial_seconds / parallel_seconds]


def _measure_test_errors(split_count: int) -> Iterator[list[Any]]:
    for name in DATASET_NAMES:
        dataset = REAL_DATASETS[name]
        errors = np.zeros((split_count, len(EFFORTS)))
        try:
            splits = list(dataset.iter_splits(split_count))
        except FileNotFoundError:
            continue
        for row, split in zip(errors, splits, strict=True):
            for index, effort in enumerate(EFFORTS):
                settings = {"effort": effort, "workers": os.cpu_count()}
                model = fit_model(split.x, split.y, dataset.classify, **settings)
                predict = model.predict_proba if dataset.classify else model.predict
                row[index] = compute_test_error(split, predict(split.x_test), dataset.classify)
        yield [name, *errors.mean(0).tolist()]


def main(quick: bool) -> None:
    warnings.simplefilter("ignore")  # warnings about inputs outside the training range
    for workers in (0, 2):  # compiles the kernels and starts Ray
        fit_model(pd.DataFrame(np.eye(3)), np.arange(3.0), effort=0.01, workers=workers)
    row_counts = [1000] if quick else [1000, 10_000]
    header = ["rows", "one core, s", "two workers, s", "speedup"]
    print_table("Fit time", header, _measure_fit_times(row_counts))
    header = ["dataset", *map(str, EFFORTS)]
    print_table("Test error by effort", header, _measure_test_errors(1 if quick else 2))
