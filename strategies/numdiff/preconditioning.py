"""Coordinates for a descent in which the measured curvature is nearly isotropic."""

from collections.abc import Iterable

import numpy as np

from lowlands.strategies.local.coordinate_transform import CoordinateTransform
from lowlands.strategies.numdiff.finite_differences import (
    INITIAL_STEP,
    DirectionalQuadraticFit,
    FiniteDifferencePoint,
)
from lowlands.strategies.numdiff.quadratic_model import QuadraticModel


def create_axis_transform(
    point: FiniteDifferencePoint, axis_fits: dict[int, DirectionalQuadraticFit]
) -> CoordinateTransform:
    """Create a transform that scales each parameter that has a fit in `axis_fits`."""
    indices = list(axis_fits)
    directions = map(point.get_axis_direction, indices)
    scales, steps = _compute_scales_and_steps(point, directions, list(axis_fits.values()))
    scale = point.step_scale.copy()
    scale[indices] *= scales
    scaled_steps = np.zeros(len(scale))
    scaled_steps[indices] = steps / scales
    return CoordinateTransform(scale, scaled_steps)


def create_rotated_transform(
    point: FiniteDifferencePoint, model: QuadraticModel
) -> CoordinateTransform:
    """Create a transform with its origin at `point`, and the directions of `model` as its axes."""
    size = len(point.point)
    scales, steps = _compute_scales_and_steps(point, model.directions, model.fits)
    basis = np.zeros((size, size))
    basis[: len(scales)] = model.directions * scales[:, None]
    padded_steps = np.append(steps / scales, np.zeros(size - len(scales)))
    return CoordinateTransform(np.ones(size), padded_steps, point.point, basis, point.bounds)


def _compute_scales_and_steps(
    point: FiniteDifferencePoint,
    directions: Iterable[np.ndarray],
    fits: list[DirectionalQuadraticFit],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each direction's step scale, a power of two, and its finite-difference step."""
    pairs = zip(fits, directions, strict=True)
    steps = np.array([point.choose_gradient_step(fit, direction) for fit, direction in pairs])
    scales = np.ones(len(fits))
    is_smooth = np.array([fit.is_smooth for fit in fits], bool)
    if is_smooth.any():
        smooth_fits = [fit for fit in fits if fit.is_smooth]
        lengths = np.array([fit.step for fit in smooth_fits])
        curvatures = [max(abs(fit.curvature), fit.error_bound) for fit in smooth_fits]
        widths = lengths / np.sqrt(curvatures)
        max_scales = np.minimum(lengths / INITIAL_STEP, np.maximum(8 * lengths, 1.0))
        scales[is_smooth] = widths * (max_scales / widths).min()
    return 2.0 ** np.round(np.log2(np.maximum(scales, steps))), steps
