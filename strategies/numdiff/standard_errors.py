"""The standard errors of a curve fit, from a finite-difference Jacobian with adaptive steps."""

import math
from collections.abc import Callable

import numpy as np

from lowlands.strategies.numdiff.finite_differences import (
    DirectionalQuadraticFit,
    FiniteDifferencePoint,
)

ResidualFunction = Callable[[np.ndarray], np.ndarray]  # (k, size) -> (k, m)

MAX_ROTATIONS = 3
MIN_SINGULAR_VALUE_RATIO = 1000  # times the Jacobian's error; a larger value is accurate to 0.1%
MIN_NULL_COMPONENT = 1e-3  # a larger relative component in a null direction is unidentifiable


def compute_standard_errors(
    difference_point: FiniteDifferencePoint, residual_function: ResidualFunction
) -> np.ndarray:
    """Return sqrt(diag(s^2 (J'J)^-1)): 0 for fixed parameters, infinite for unidentifiable ones.

    If parameters are nearly collinear, like the slope and intercept of a line far from the origin,
    the columns of J are recomputed along its singular vectors.
    """
    lower, upper = difference_point.bounds
    free_indices = np.flatnonzero(lower < upper)
    errors = np.where(lower < upper, math.inf, 0.0)
    residuals = residual_function(difference_point.point[None])[0]
    if len(residuals) <= len(free_indices):
        return errors
    directions = np.array(
        [difference_point.get_axis_direction(index) for index in free_indices.tolist()]
    )
    fits = [difference_point.find_best_fit(direction) for direction in directions]
    parameter_scales = None
    for rotation in range(MAX_ROTATIONS):
        columns, column_errors = _compute_jacobian_columns(
            residual_function, difference_point, residuals, directions, fits
        )
        displacements = directions * np.array([[fit.step] for fit in fits])
        column_norms = np.linalg.norm(columns, axis=1)
        if parameter_scales is None:
            # The change of each parameter that alone changes the residuals by a norm of 1.
            steps = np.abs(displacements).sum(0)[free_indices]
            parameter_scales = steps / np.where(column_norms > 0, column_norms, 1)
        is_significant = column_norms > 10 * column_errors
        if not is_significant.any():
            return errors
        norms = column_norms[is_significant]
        vectors, singular_values, _ = np.linalg.svd(columns[is_significant] / norms[:, None], False)
        rotated = vectors.T @ (displacements[is_significant] / norms[:, None])
        relative_error = float((column_errors[is_significant] / norms).max()) + 1e-15
        is_resolved = singular_values[-1] > min(MIN_SINGULAR_VALUE_RATIO * relative_error, 0.1)
        if is_resolved or rotation == MAX_ROTATIONS - 1:
            break
        scaled = rotated / np.abs(rotated / difference_point.step_scale).max(1, keepdims=True)
        directions = np.vstack([scaled, directions[~is_significant]])
        fits = [difference_point.find_best_fit(direction) for direction in directions]

    is_null = singular_values <= 10 * relative_error
    null_directions = np.vstack([displacements[~is_significant], rotated[is_null]])
    components = np.abs(null_directions[:, free_indices]) / parameter_scales
    is_unidentifiable = (components > MIN_NULL_COMPONENT * components.max(1, keepdims=True)).any(0)
    unscaled_variances = ((rotated[~is_null] / singular_values[~is_null, None]) ** 2).sum(0)
    variance = difference_point.loss / (len(residuals) - np.count_nonzero(~is_null))
    stds = np.sqrt(variance * unscaled_variances[free_indices])
    errors[free_indices] = np.where(is_unidentifiable, math.inf, stds)
    return errors


def _compute_jacobian_columns(
    residual_function: ResidualFunction,
    difference_point: FiniteDifferencePoint,
    residuals: np.ndarray,
    directions: np.ndarray,
    fits: list[DirectionalQuadraticFit],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals' slopes (k, m) per step along `directions`, and their error norms.

    The error is the difference from the slopes at steps that are about a third shorter.
    """

    def compute_slopes(
        direction: np.ndarray, fit: DirectionalQuadraticFit, step_fraction: float
    ) -> np.ndarray:
        points = difference_point.apply_displacements(
            np.outer(step_fraction * fit.step * fit.offsets, direction)
        )
        try:
            return fit.slope_coefficients @ (residual_function(points) - residuals) / step_fraction
        except Exception:  # the user's function fails at those points
            return np.full(len(residuals), math.nan)

    pairs = list(zip(directions, fits, strict=True))
    columns = np.array([compute_slopes(direction, fit, 1.0) for direction, fit in pairs])
    short_step_columns = np.array(
        [compute_slopes(direction, fit, 0.6875) for direction, fit in pairs]
    )
    return columns, np.linalg.norm(columns - short_step_columns, axis=1)
