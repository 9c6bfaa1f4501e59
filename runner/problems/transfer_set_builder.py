"""Build a transfer set: synthetic inputs near a dataset's rows, with a teacher's predictions."""

import math

import numpy as np

from lowlands.data.dataset import Dataset
from lowlands.data.encoding.column_encoders import NumericEncoder
from lowlands.problems.ensemble_fit import compute_encoded_zeros
from lowlands.problems.serialization import Teacher
from lowlands.strategies.distillation.transfer_set import TransferSet
from lowlands.strategies.ensembling.candidates import fit_log_features
from lowlands.strategies.networks.ensemble import Ensemble, Moments
from lowlands.strategies.networks.losses import MIN_PROBABILITY, Loss
from lowlands.strategies.task import limit_blas_threads

# Enough to estimate the distance from the teacher within a few per cent.
VALIDATION_POINT_COUNT = 1500
MAX_SOURCE_ROWS = 4000  # training rows from which the synthetic inputs are generated
NEIGHBOUR_COUNT = 8
MAX_JITTER = 0.4  # fraction of the difference between a value and its neighbour's
# Columns with fewer distinct values are not jittered, unless all rows differ.
MIN_CONTINUOUS_VALUES = 20
# Ensemble variance over the expected squared error; few real rows exceed it.
MAX_VARIANCE_RATIO = 6.0
# Where more values are missing, the training rows cover the case, and a pattern may be deliberate.
MAX_RARE_MISSING_FRACTION = 0.1
MIN_ERROR = 1e-12
MIN_HOLDOUT_ROWS = 10  # for the holdout error to be used
HOLDOUT_OVERRIDE_RATIO = 0.5


def generate_synthetic_inputs(
    data: Dataset, point_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Generate (point_count, inputs) points by mixing and jittering neighbouring rows.

    Swapping whole cells preserves each column's distribution and range, and using nearest
    neighbours preserves the dependence between columns (Bucila, Caruana and Niculescu-Mizil, 2006).
    """
    from scipy.spatial import KDTree

    source_indices = rng.permutation(len(data.x))[:MAX_SOURCE_ROWS]
    rows = data.x[source_indices]
    weights = None if data.weights is None else data.weights[source_indices]
    probabilities = None if weights is None else weights / weights.sum()
    ranks = list(range(1, min(NEIGHBOUR_COUNT + 1, len(rows)) + 1))  # rank 1 is the row itself
    _, neighbour_indices = KDTree(rows).query(rows, ranks)
    base_indices = rng.choice(len(rows), point_count, p=probabilities)
    points = rows[base_indices]
    neighbours = rows[neighbour_indices[base_indices, rng.integers(len(ranks), size=point_count)]]
    mixing_rates = rng.random(point_count)  # points range from near-duplicates to new mixtures
    offset = 0
    for column in data.encoder.inputs:
        column_slice = slice(offset, offset + column.width)
        differences = mixing_rates * (points[:, offset] - neighbours[:, offset])
        is_swapped = rng.random(point_count) < mixing_rates / 2
        points[is_swapped, column_slice] = neighbours[is_swapped, column_slice]
        values = np.unique(rows[:, offset])
        is_continuous = len(values) >= min(MIN_CONTINUOUS_VALUES, len(rows))
        if isinstance(column, NumericEncoder) and is_continuous:
            # A missing value keeps its imputed value.
            is_present = ~points[:, offset + 1 : column_slice.stop].any(1)
            jitter = is_present * MAX_JITTER * differences * rng.standard_normal(point_count)
            jittered = points[:, offset] + jitter
            points[:, offset] = jittered.clip(values[0], values[-1])
        offset = column_slice.stop
    return points


def _get_expected_squared_errors(model: Ensemble) -> np.ndarray:
    """Return the expected squared errors (targets,); infinite if not cross-validated."""
    return np.array(
        [variance_model.validation_mse or math.inf for variance_model in model.variance_models]
        or [math.inf]
    )


def _sample_predictions(
    teacher: Teacher, data: Dataset, rng: np.random.Generator
) -> tuple[np.ndarray, Moments]:
    """Return synthetic inputs and the predictions of `teacher` for them.

    A point where `teacher` is far more uncertain than on real rows is replaced by a training row.
    Such a mixture cannot occur in the data, for example when the columns of a design depend on each
    other. A missing value also raises the uncertainty, but can occur in any row, so values are
    removed afterwards.
    """
    model = teacher.models.holdout_ensemble
    x = generate_synthetic_inputs(data, teacher.point_count + VALIDATION_POINT_COUNT, rng)
    moments = model.predict_moments(x)
    max_variances = MAX_VARIANCE_RATIO * _get_expected_squared_errors(model)
    is_outlier = (moments.variance > max_variances).any(1)
    if is_outlier.any():
        x[is_outlier] = data.x[rng.integers(len(data.x), size=is_outlier.sum())]
    is_changed = is_outlier
    if teacher.inserts_missing_values:
        is_changed = is_outlier | _insert_missing_values(x, data, rng)
    if is_changed.any():
        replacements = model.predict_moments(x[is_changed])
        moments.mean[is_changed], moments.variance[is_changed] = replacements
    return x, moments


def _insert_missing_values(x: np.ndarray, data: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Make values of `x` missing in place, and return a mask of the changed rows.

    The few training rows that lack a value would leave a student unconstrained on other rows that
    lack it. Each numeric column loses values at the rate at which the training rows lack them.
    """
    is_changed = np.zeros(len(x), bool)
    offset = 0
    for column in data.encoder.inputs:
        column_slice = slice(offset, offset + column.width)
        offset = column_slice.stop
        if not isinstance(column, NumericEncoder) or column.width == 1:
            continue
        cells = data.x[:, column_slice]
        missing_cells = cells[cells[:, 1:].any(1)]
        if 0 < len(missing_cells) < MAX_RARE_MISSING_FRACTION * len(cells):
            is_selected = rng.random(len(x)) < len(missing_cells) / len(cells)
            x[is_selected, column_slice] = missing_cells[0]
            is_changed |= is_selected
    return is_changed


def _compute_mean_loss(model: Ensemble, x: np.ndarray, y: np.ndarray, loss: Loss) -> np.ndarray:
    """Compute the mean loss (targets,) on the first rows; (1,) for classification."""
    rows = slice(MAX_SOURCE_ROWS)
    outputs = model.predict_mean(x[rows])
    if loss.task == "classification":
        return loss.row_losses(np, outputs, y[rows]).mean(keepdims=True)
    return loss.row_losses(np, outputs[..., None], y[rows, :, None]).mean(0)


def _correct_with_holdout(
    expected: np.ndarray, model: Ensemble, data: Dataset, loss: Loss
) -> np.ndarray:
    """Return the `expected` errors, or the holdout errors where those are far lower.

    On noise-free data, a model's error is several times lower than its cross-validation estimate.
    """
    if len(data.x_holdout) < MIN_HOLDOUT_ROWS:
        return expected
    measured = _compute_mean_loss(model, data.x_holdout, data.y_holdout, loss)
    return np.where(measured < HOLDOUT_OVERRIDE_RATIO * expected, measured, expected)


def _estimate_teacher_errors(
    model: Ensemble, data: Dataset, x: np.ndarray, moments: Moments, loss: Loss
) -> np.ndarray:
    """Estimate the loss of `model` on new rows from its predictive distribution.

    A model without prediction intervals uses its training loss instead.
    """
    if not model.has_uncertainty:
        return _compute_mean_loss(model, data.x, data.y, loss)
    if loss.task == "classification":
        entropies = -(moments.mean * np.log(np.maximum(moments.mean, MIN_PROBABILITY))).sum(1)
        return entropies.mean(keepdims=True)
    variances = model.predict_variances(x, moments)
    if loss.has_count_targets:
        return (variances / moments.mean).mean(0)
    return np.minimum(variances.mean(0), _get_expected_squared_errors(model))


def build_transfer_set(teacher: Teacher, data: Dataset, loss: Loss) -> TransferSet:
    """Build the transfer set of `teacher`, which was trained on `data`, for `loss`."""
    models = teacher.models
    model = models.holdout_ensemble
    rng = data.split_metadata.create_rng(0)
    with limit_blas_threads():
        x, moments = _sample_predictions(teacher, data, rng)
        final_y = models.final.predict_mean(x) if models.before_refit else None
        predicted_errors = _estimate_teacher_errors(model, data, x, moments, loss)
        errors = np.maximum(_correct_with_holdout(predicted_errors, model, data, loss), MIN_ERROR)
    input_zeros = compute_encoded_zeros(data.encoder.inputs)
    target_zeros = compute_encoded_zeros(data.encoder.targets)
    return TransferSet(
        x,
        moments.mean,
        final_y,
        VALIDATION_POINT_COUNT,
        loss,
        teacher_errors=errors,
        predicted_error=float(predicted_errors.min()),
        log_features=fit_log_features(data.x, data.y, input_zeros, target_zeros, loss.name),
    )
