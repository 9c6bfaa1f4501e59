"""Prediction metrics in the user's units.

They equal those of scikit-learn, which is slow to import.
"""

import math
from collections.abc import Iterator

import numpy as np

from lowlands.data.encoding.table_encoder import TableEncoder
from lowlands.models.evaluation.bootstrap import (
    Bootstrap,
    Estimate,
    divide_or_nan,
    summarize_resamples,
)
from lowlands.models.predictive_distribution import DEFAULT_INTERVAL_LEVEL, PredictiveDistribution
from lowlands.strategies.networks.losses import LOSSES, get_default_loss

COVERAGE_METRIC = f"coverage_{100 * DEFAULT_INTERVAL_LEVEL:.0f}"
MAX_THRESHOLDS = 100  # in resampled curves, over all classes; more barely change an interval
MIN_THRESHOLDS = 10  # per class; with many classes the discretisation error averages out
ROUND_TRIP_TOLERANCE = 1e-9  # the relative change of a target from encoding and decoding

MetricEstimates = Iterator[tuple[str, Estimate]]  # (metric name, estimate)


def _compute_log_losses(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    return get_default_loss("classification").row_losses(np, probabilities, y)


def _is_correct(probabilities: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y[np.arange(len(y)), probabilities.argmax(1)]


def compute_basic_metrics(
    encoder: TableEncoder, outputs: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
) -> list[tuple[str, str, float]]:
    """Return (target, metric, value) for the metrics cheap enough to compute at every minimum."""
    if classes := encoder.classes:
        log_loss = float(np.average(_compute_log_losses(outputs, y), 0, weights))
        accuracy = float(np.average(_is_correct(outputs, y), 0, weights))
        return [(classes.name, "log_loss", log_loss), (classes.name, "accuracy", accuracy)]
    squared_errors = (encoder.decode_targets(outputs) - encoder.decode_targets(y)) ** 2
    pairs = zip(encoder.targets, np.average(squared_errors, 0, weights), strict=True)
    return [(column.name, "rmse", math.sqrt(mean)) for column, mean in pairs]


def compute_regression_metrics(
    bootstrap: Bootstrap, predicted: np.ndarray, actual: np.ndarray, are_counts: bool
) -> MetricEstimates:
    """Yield the regression metrics of one target, from `predicted` and `actual` (rows,)."""
    mean_squared_errors = bootstrap.compute_means((predicted - actual) ** 2)
    yield "rmse", summarize_resamples(np.sqrt(mean_squared_errors))
    yield "mae", summarize_resamples(bootstrap.compute_means(np.abs(predicted - actual)))
    centered = actual - np.median(actual)
    second_moments = bootstrap.compute_means(centered**2)
    variances = second_moments - bootstrap.compute_means(centered) ** 2
    # A resample that is constant up to rounding.
    variances[variances <= ROUND_TRIP_TOLERANCE * second_moments] = 0
    yield "r2", summarize_resamples(1 - divide_or_nan(mean_squared_errors, variances))
    if are_counts:
        deviances = LOSSES["poisson"].row_losses(np, predicted[:, None], actual[:, None])
        yield "deviance", summarize_resamples(bootstrap.compute_means(deviances))


def is_inside_interval(
    distribution: PredictiveDistribution, y: np.ndarray, level: float
) -> np.ndarray:
    """Return (rows, targets): whether the encoded targets `y` lie in the `level` interval."""
    low, high = distribution.compute_interval(level)
    actual = distribution.encoder.decode_targets(y)
    tolerance = ROUND_TRIP_TOLERANCE * np.abs(actual)
    return (low <= actual + tolerance) & (actual - tolerance <= high)


def compute_interval_metrics(
    bootstrap: Bootstrap, is_covered: np.ndarray, log_densities: np.ndarray
) -> MetricEstimates:
    """Yield the interval coverage and negative log-likelihood of one target."""
    yield COVERAGE_METRIC, bootstrap.estimate_proportion(is_covered)
    yield "nll", summarize_resamples(bootstrap.compute_means(-log_densities))


def compute_classification_metrics(
    bootstrap: Bootstrap, probabilities: np.ndarray, y: np.ndarray, positive_index: int | None
) -> MetricEstimates:
    """Yield the classification metrics of `probabilities` against the one-hot targets `y`.

    AUC, average precision and recall are those of the class at `positive_index`, or if that is
    None, the macro average over the classes in `y`.
    """
    log_losses = _compute_log_losses(probabilities, y)
    yield "log_loss", summarize_resamples(bootstrap.compute_means(log_losses))
    is_correct = _is_correct(probabilities, y)
    yield "accuracy", bootstrap.estimate_proportion(is_correct)
    if positive_index is None:
        # If every row's class was unseen in training, class 0 makes each metric NaN.
        class_indices = np.flatnonzero(y.any(0)).tolist() or [0]
    else:
        class_indices = [positive_index]
    max_thresholds = max(MAX_THRESHOLDS // len(class_indices), MIN_THRESHOLDS)
    areas_by_class = [
        _compute_curve_areas(bootstrap, probabilities[:, k], y[:, k], max_thresholds)
        for k in class_indices
    ]
    areas = np.array(areas_by_class)
    yield "auc", summarize_resamples(_compute_macro_average(areas[:, 0]))
    yield "average_precision", summarize_resamples(_compute_macro_average(areas[:, 1]))
    if positive_index is None:
        recalls = np.array([bootstrap.compute_means(is_correct, y[:, k]) for k in class_indices])
        yield "recall", summarize_resamples(_compute_macro_average(recalls))
    else:
        yield "recall", bootstrap.estimate_proportion(is_correct, y[:, positive_index])


def _compute_macro_average(statistics: np.ndarray) -> np.ndarray:
    """Average `statistics` (classes, 1 + resamples) over the classes present in each resample."""
    return divide_or_nan(np.nansum(statistics, 0), np.isfinite(statistics).sum(0))


def _compute_curve_areas(
    bootstrap: Bootstrap, probabilities: np.ndarray, y: np.ndarray, max_thresholds: int
) -> np.ndarray:
    """Return one class's areas under the ROC and precision-recall curves, (2, 1 + resamples).

    The resampled curves use at most `max_thresholds` thresholds. Their areas are corrected by the
    error that this causes on the original sample.
    """
    thresholds = np.unique(probabilities[y == 1])
    if not len(thresholds):
        return np.full((2, len(bootstrap.block_counts)), math.nan)
    single_block = np.zeros(len(y), int)
    tables = _sum_weights_by_bin(probabilities, y, bootstrap.weights, single_block, thresholds)
    exact = _compute_areas_from_bins(*tables)
    if len(thresholds) > max_thresholds:
        thresholds = thresholds[np.linspace(0, len(thresholds) - 1, max_thresholds).astype(int)]
    tables = _sum_weights_by_bin(
        probabilities, y, bootstrap.weights, bootstrap.block_indices, thresholds
    )
    coarse = _compute_areas_from_bins(*(bootstrap.block_counts @ table for table in tables))
    return (coarse - coarse[:, :1] + exact).clip(0, 1)


def _sum_weights_by_bin(
    probabilities: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    block_indices: np.ndarray,
    thresholds: np.ndarray,
) -> list[np.ndarray]:
    """Return the total weights (blocks, bins) of the positive rows and of the negative rows.

    A bin is a threshold or the open interval between two. Bins are in order of decreasing
    probability.
    """
    bin_indices = thresholds.searchsorted(probabilities, "left")
    bin_indices += thresholds.searchsorted(probabilities, "right")
    shape = (int(block_indices.max()) + 1, 2 * len(thresholds) + 1)
    flat_indices = block_indices * shape[1] + (shape[1] - 1 - bin_indices)
    return [
        np.bincount(flat_indices, weights * mask, math.prod(shape)).reshape(shape)
        for mask in (y, 1 - y)
    ]


def _compute_areas_from_bins(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the two areas (2, resamples) from the weights (resamples, bins) of each class."""
    true_positives = positives.cumsum(1)
    false_positives = negatives.cumsum(1)
    auc = divide_or_nan(
        (negatives * (true_positives - positives / 2)).sum(1),
        true_positives[:, -1] * false_positives[:, -1],
    )
    precisions = np.nan_to_num(divide_or_nan(true_positives, true_positives + false_positives))
    return np.array([auc, divide_or_nan((positives * precisions).sum(1), true_positives[:, -1])])
