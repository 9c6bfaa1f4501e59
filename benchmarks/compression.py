"""The weights that `compress` needs to match the test error of multistart scikit-learn MLPs."""

import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import root_mean_squared_error
from sklearn.neural_network import MLPRegressor

import lowlands as ll
from benchmarks.common import compute_geometric_mean, measure_call, print_table
from benchmarks.real_tables import REAL_DATASETS, Split
from benchmarks.simulators import SIMULATORS
from lowlands.analysis.result_reader import get_reader
from lowlands.strategies.networks.ensemble import Ensemble

DATASET_NAMES = ("concrete", "energy (heating)", "yacht", "auto-mpg")
SIMULATOR_NAMES = ("borehole", "piston", "wing weight", "circuit")
SAMPLE_COUNT = 1000  # per simulator
MAX_WEIGHTS = 120  # for `compress`
BASELINE_SHAPES = ((2,), (4,), (8,), (6, 4), (16,), (12, 8), (16, 16))
BASELINE_SETTINGS = (("tanh", 1e-5), ("tanh", 0.03), ("relu", 0.03), ("tanh", 0.5))
# Match the baseline's smallest network within this factor of its best error.
ERROR_TOLERANCE_FACTOR = 1.05

SizeErrorCurve = list[tuple[int, float]]  # (weight count, test error)


def _measure_lowlands(split: Split) -> SizeErrorCurve:
    results = ll.fit(split.x.assign(y=split.y), "y", holdout=0, workers=0)
    compressed = ll.compress(results, max_weights=MAX_WEIGHTS, workers=0)
    encoder = compressed.model().encoder
    curve = []
    for student in get_reader(compressed).read_run_ensembles()[0].pareto_front:
        predictions = ll.Model(encoder, Ensemble([student.component])).predict(split.x_test)
        curve.append((student.size, root_mean_squared_error(split.y_test, predictions)))
    return curve


def _fit_with_restarts(x: np.ndarray, y: np.ndarray, shape: tuple[int, ...], seconds: float) -> Any:
    """Select the best restart on a 1/6 validation split, then refit it on all samples."""
    deadline = time.perf_counter() + seconds
    is_training = np.random.default_rng(0).random(len(x)) > 1 / 6
    options = {"solver": "lbfgs", "max_iter": 2000, "tol": 1e-9, "warm_start": True}
    candidates = []
    for seed, (activation, alpha) in enumerate(itertools.cycle(BASELINE_SETTINGS)):
        if seed >= len(BASELINE_SETTINGS) and time.perf_counter() > deadline:
            break
        model = MLPRegressor(
            hidden_layer_sizes=shape,
            activation=activation,
            alpha=alpha,
            random_state=seed,
            **options,
        )
        candidates.append(model.fit(x[is_training], y[is_training]))
    best = max(candidates, key=lambda model: model.score(x[~is_training], y[~is_training]))
    return best.fit(x, y)


def _measure_baseline(split: Split, seconds: float) -> SizeErrorCurve:
    x, x_test = (
        ((rows.fillna(split.x.median()) - split.x.mean()) / split.x.std()).to_numpy()
        for rows in (split.x, split.x_test)
    )
    y = (split.y - split.y.mean()) / split.y.std()
    curve = []
    for shape in BASELINE_SHAPES:
        model = _fit_with_restarts(x, y, shape, seconds / len(BASELINE_SHAPES))
        size = sum(array.size for array in model.coefs_ + model.intercepts_)
        predictions = model.predict(x_test) * split.y.std() + split.y.mean()
        curve.append((size, root_mean_squared_error(split.y_test, predictions)))
    return curve


def _iter_splits() -> Iterator[tuple[str, Split]]:
    for name in SIMULATOR_NAMES:
        x, y = SIMULATORS[name].sample_data(SAMPLE_COUNT, seed=0)
        x_test, y_test = SIMULATORS[name].sample_data(SAMPLE_COUNT, seed=99)
        yield name, Split(pd.DataFrame(x), y, pd.DataFrame(x_test), y_test)
    for name in DATASET_NAMES:
        try:
            yield name, next(REAL_DATASETS[name].iter_splits())
        except FileNotFoundError:
            continue


def _compare_sizes(name: str, split: Split) -> list[Any]:
    """Compare sizes at the baseline's error, or else at the lowest error that both reach."""
    seconds, lowlands_curve = measure_call(_measure_lowlands, split)
    baseline_seconds, baseline_curve = measure_call(_measure_baseline, split, seconds)
    min_errors = [min(error for _, error in curve) for curve in (baseline_curve, lowlands_curve)]
    target_error = max(ERROR_TOLERANCE_FACTOR * min_errors[0], min_errors[1])
    baseline_point = min(point for point in baseline_curve if point[1] <= target_error)
    matched_error = max(baseline_point[1], min_errors[1])
    lowlands_point = min(point for point in lowlands_curve if point[1] <= matched_error)
    ratio = lowlands_point[0] / baseline_point[0]
    return [name, *baseline_point, baseline_seconds, *lowlands_point, seconds, ratio]


def main(quick: bool) -> None:
    warnings.simplefilter("ignore")  # scikit-learn's iteration-limit warnings
    # Compiles the kernels.
    ll.fit(pd.DataFrame(np.eye(3)), 1, effort=0.01, task="regression", workers=0)
    header = ["case", "scikit-learn weights", "RMSE", "s", "Lowlands weights", "RMSE", "s", "ratio"]
    cases = itertools.islice(_iter_splits(), 0, None, 4 if quick else 1)
    rows = print_table(
        "Weights at equal test error", header, itertools.starmap(_compare_sizes, cases)
    )
    mean_ratio = compute_geometric_mean(row[-1] for row in rows)
    print(f"\nGeometric mean of the weight count ratios: {mean_ratio:.3f}")
