"""The default `fit` on real datasets and simulators, versus standard baselines."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics

import lowlands as ll
from benchmarks import predictors
from benchmarks.common import compute_geometric_mean, measure_call, print_table
from benchmarks.real_tables import FOLD_COUNT, REAL_DATASETS, RealDataset, Split
from benchmarks.simulators import SIMULATORS, TUNED_SIMULATORS

TRAINING_SAMPLE_COUNTS = (100, 300)  # per simulator
DESIGN_COUNT = 3  # independent training sets of each size
TEST_SAMPLE_COUNT = 2000


class Scores(NamedTuple):
    """One dataset's scores, averaged over its splits. Interval scores are for regression only."""

    error: float
    catboost: float
    lightgbm: float
    seconds: float
    coverage: float = np.nan
    nll: float = np.nan
    ngboost: float = np.nan


def fit_model(x: pd.DataFrame, y: np.ndarray, classify: bool = False, **settings: Any) -> ll.Model:
    settings = {"task": "classification" if classify else "regression", "workers": 0} | settings
    return ll.fit(x.assign(y=y), "y", **settings).model()


def compute_test_error(split: Split, predictions: np.ndarray, classify: bool) -> float:
    metric = metrics.log_loss if classify else metrics.root_mean_squared_error
    return metric(split.y_test, predictions)


def _compute_nll(split: Split, mean: np.ndarray, std: np.ndarray) -> float:
    return -stats.norm.logpdf(split.y_test, mean, std).mean()


def _score_split(dataset: RealDataset, split: Split) -> Scores:
    seconds, model = measure_call(fit_model, split.x, split.y, dataset.classify)
    predict = model.predict_proba if dataset.classify else model.predict
    predictions = (
        predict(split.x_test),
        predictors.predict_with_catboost(split, dataset.classify),
        predictors.predict_with_lightgbm(split, dataset.classify),
    )
    error, catboost, lightgbm = (
        compute_test_error(split, p, dataset.classify) for p in predictions
    )
    scores = Scores(error, catboost, lightgbm, seconds)
    if dataset.classify:
        return scores
    low, high = model.predict_interval(split.x_test, 0.9)
    coverage = np.mean((low <= split.y_test) & (split.y_test <= high))
    nll = _compute_nll(split, *model.predict(split.x_test, return_std=True))
    ngboost_nll = _compute_nll(split, *predictors.predict_with_ngboost(split))
    return scores._replace(coverage=coverage, nll=nll, ngboost=ngboost_nll)


def measure_datasets(datasets: dict[str, RealDataset], split_count: int) -> Iterator[list[Any]]:
    for name, dataset in datasets.items():
        try:
            splits = list(dataset.iter_splits(split_count))
        except FileNotFoundError:
            continue
        mean = Scores(*np.mean([_score_split(dataset, split) for split in splits], axis=0).tolist())
        tuned = "yes" if dataset.tuned_on else "no"
        errors = mean.error, mean.error / mean.catboost, mean.error / mean.lightgbm
        yield [name, tuned, len(splits[0].x), *errors, *mean[4:], mean.seconds]


def measure_simulators(names: list[str], design_count: int) -> Iterator[list[Any]]:
    for name in names:
        x_test, y_test = SIMULATORS[name].sample_data(TEST_SAMPLE_COUNT, seed=99)
        row: list[Any] = [name, "yes" if name in TUNED_SIMULATORS else "no"]
        for sample_count in TRAINING_SAMPLE_COUNTS:
            errors = []
            for seed in range(design_count):
                x, y = SIMULATORS[name].sample_data(sample_count, seed)
                predictions = (
                    fit_model(pd.DataFrame(x), y).predict(x_test),
                    predictors.predict_with_gaussian_process(x, y, x_test),
                )
                errors.append([metrics.root_mean_squared_error(y_test, p) for p in predictions])
            lowlands_error, baseline_error = np.mean(errors, axis=0).tolist()
            row += [lowlands_error, lowlands_error / baseline_error]
        yield row


def _print_summary(rows: list[list[Any]], columns: list[int], baseline: str) -> None:
    for title, tuned_labels in (("All", ("yes", "no")), ("Not tuned on", ("no",))):
        if ratios := [row[k] for row in rows if row[1] in tuned_labels for k in columns]:
            mean_ratio = compute_geometric_mean(ratios)
            print(f"\n{title}: {mean_ratio:.3f} of {baseline}, at worst {max(ratios):.3f}.")


def main(quick: bool) -> None:
    # The baselines' warnings, and ours about inputs outside the training range.
    warnings.simplefilter("ignore")
    fit_model(pd.DataFrame(np.eye(3)), np.arange(3.0), effort=0.01)  # compiles the kernels
    datasets = {
        name: dataset for name, dataset in REAL_DATASETS.items() if not (quick and dataset.is_large)
    }
    header = ["dataset", "tuned on", "rows", "error", "ratio to CatBoost", "ratio to LightGBM"]
    header += ["90% interval coverage", "NLL", "NGBoost NLL", "fit, s"]
    split_count = 1 if quick else FOLD_COUNT
    rows = print_table("Real datasets", header, measure_datasets(datasets, split_count))
    _print_summary(rows, [4], "CatBoost's error")
    header = ["simulator", "tuned on"]
    for sample_count in TRAINING_SAMPLE_COUNTS:
        header += [f"RMSE, {sample_count} samples", "ratio to Gaussian process"]
    design_count = 1 if quick else DESIGN_COUNT
    rows = print_table("Simulators", header, measure_simulators(list(SIMULATORS), design_count))
    _print_summary(rows, [3, 5], "the Gaussian process's error")
