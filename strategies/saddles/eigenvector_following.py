"""Refine a path maximum to a saddle by hybrid eigenvector following (Munro and Wales, 1999).

Each step goes uphill along one eigenvector of the Hessian and downhill along the others. After a
long step, the point is relaxed orthogonally to that eigenvector, back into its valley.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lowlands.strategies.saddles.initial_guesses import PathMaximum
from lowlands.strategies.saddles.local_model import ScaledObjective, SecondOrderExpansion

MAX_STEPS = 50
MAX_CONVEX_STEPS = 8  # steps without negative curvature, after which the search is abandoned
# Relative to the spacing of the path maximum:
INITIAL_RADIUS = 0.6  # of the trust region
RELAXATION_THRESHOLD = 0.05  # shorter steps need no relaxation
STEP_TOLERANCE = 1e-4  # for the Newton step at a saddle
MIN_RIDGE_STEP = 0.3  # relative to the radius, along each further direction of negative curvature
RADIUS_GROWTH = 1.4
PROXIMAL_FACTOR = 0.3  # as in `strategies/saddles/initial_guesses.py`
# An axis is flat if this fraction of it lies in zero-curvature directions.
FLAT_AXIS_THRESHOLD = 1e-6
# Relative to the barrier height: the change that a Newton step may still predict at a saddle.
LOSS_TOLERANCE = 1e-11

# On both sides of a saddle, the loss must decrease as its curvature predicts at two consecutive
# distances, in units of the spacing.
PROBE_DISTANCES = 0.25 * 2.0 ** -np.arange(12)
PREDICTION_TOLERANCE = 0.25
FUNCTION_PROBE_COUNT = 6  # a function's descents start at the last of this many matching distances
REFINEMENT_COUNT = 6  # of a peak, each on a four times narrower interval

# Reasons why no saddle was found
FAILURE_NOT_CONVERGED = "lost"  # the iteration did not converge
# It converged, but the loss does not decrease as a negative curvature predicts.
FAILURE_FLAT = "flat"
FAILURE_NONSMOOTH = "sharp"  # it did not converge, because the peak is non-differentiable


class Saddle(NamedTuple):
    """A stationary point with exactly one direction of negative curvature."""

    point: np.ndarray
    mode: np.ndarray  # that direction, as a unit vector
    loss: float
    curvature: float  # along `mode`
    gradient_norm: float  # in the problem's original units, before the last step
    resolution: float  # of its loss
    # Per axis, the distance over which the loss stays within `resolution`; infinite if flat.
    extent: np.ndarray


class _Step(NamedTuple):
    loss: float
    curvature: float  # along the mode
    min_curvature: float
    gradient_norm: float
    predicted_change: float  # by the Newton step; infinite unless exactly one curvature is negative
    move: np.ndarray
    mode: np.ndarray
    inverse_curvatures: np.ndarray  # per axis


def _compute_step(
    scaled_objective: ScaledObjective,
    mode: np.ndarray,
    radius: float,
    expansion: SecondOrderExpansion,
) -> np.ndarray:
    """Return a `_Step` packed in one array.

    The step follows the most negative curvature or, if there is none, the eigenvector closest to
    `mode`.
    """
    eigenvalues, eigenvectors, _ = lapack.dsyevd(expansion.hessian)
    slopes = expansion.gradient @ eigenvectors  # the gradient in the eigenbasis
    overlaps = mode @ eigenvectors
    max_curvature = max(eigenvalues[-1], -eigenvalues[0])
    curvature_tolerance = scaled_objective.get_curvature_tolerance(max_curvature)
    negative_count = int(eigenvalues.searchsorted(-curvature_tolerance))
    mode_index = 0 if negative_count else int(np.abs(overlaps).argmax())
    magnitudes = np.maximum(np.abs(eigenvalues), curvature_tolerance)
    # The rational function step: the Newton step where that is short, and otherwise the radius.
    moves = -2 * slopes / (magnitudes + np.hypot(magnitudes, slopes * (2 / radius)))
    if negative_count:
        moves[mode_index] = -moves[mode_index]
    else:
        moves[mode_index] = math.copysign(radius, slopes[mode_index])
    if negative_count > 1:
        ridge_moves = moves[1:negative_count]
        ridge_lengths = np.maximum(np.abs(ridge_moves), MIN_RIDGE_STEP * radius)
        ridge_moves[:] = np.copysign(ridge_lengths, ridge_moves)
    length = math.sqrt(moves @ moves)
    if length > radius:
        moves *= radius / length
    predicted_change = slopes @ (slopes / magnitudes) if negative_count == 1 else math.inf
    squared_components = eigenvectors * eigenvectors
    inverse_curvatures = squared_components @ (1 / magnitudes)
    if magnitudes.min() <= curvature_tolerance:
        flat_fractions = squared_components @ (magnitudes <= curvature_tolerance)
        inverse_curvatures[flat_fractions > FLAT_AXIS_THRESHOLD] = math.inf
    gradient = expansion.gradient / scaled_objective.scale
    scalars = [
        expansion.loss,
        eigenvalues[mode_index],
        eigenvalues[0] + curvature_tolerance,
        math.sqrt(gradient @ gradient),
        predicted_change,
    ]
    mode = eigenvectors[:, mode_index] * math.copysign(1, overlaps[mode_index])
    return np.concatenate([scalars, eigenvectors @ moves, mode, inverse_curvatures])


def follow_eigenvector(
    scaled_objective: ScaledObjective, path_maximum: PathMaximum
) -> Saddle | str:
    """Return the saddle that `path_maximum` converges to, or the reason for failure."""
    scaled_objective.measure_noise(path_maximum.point, path_maximum.loss)
    size = len(path_maximum.point)
    height = abs(path_maximum.loss - scaled_objective.minimum_loss)
    point = path_maximum.point
    mode = path_maximum.tangent
    radius = INITIAL_RADIUS * path_maximum.spacing
    previous_mode_step = 0.0
    convex_step_count = 0
    for _ in range(MAX_STEPS):
        compute_step = partial(_compute_step, scaled_objective, mode, radius)
        packed = scaled_objective.evaluate_expansion(point, compute_step)
        step = _Step._make([*packed[: -3 * size].tolist(), *packed[-3 * size :].reshape(3, size)])
        if step.loss == math.inf:
            return FAILURE_NOT_CONVERGED
        mode = step.mode
        point = scaled_objective.clip_to_bounds(point + step.move)
        length = math.sqrt(step.move @ step.move)
        loss_tolerance = scaled_objective.get_loss_tolerance(step.loss)
        resolution = LOSS_TOLERANCE * height + loss_tolerance
        is_short = length <= STEP_TOLERANCE * path_maximum.spacing
        is_stationary = is_short or step.inverse_curvatures.max() == math.inf
        if step.predicted_change <= (resolution if is_stationary else loss_tolerance):
            extent = np.sqrt(resolution * step.inverse_curvatures)
            return Saddle(
                point, mode, step.loss, step.curvature, step.gradient_norm, resolution, extent
            )
        convex_step_count += step.min_curvature > 0
        if convex_step_count > MAX_CONVEX_STEPS:
            break
        mode_step = float(step.move @ mode)
        if mode_step * previous_mode_step < 0 and abs(mode_step) > MIN_RIDGE_STEP * radius:
            radius /= 2
        elif length > radius / 2:
            radius = min(RADIUS_GROWTH * radius, path_maximum.spacing)
        previous_mode_step = mode_step
        if length > RELAXATION_THRESHOLD * path_maximum.spacing:
            min_weight = PROXIMAL_FACTOR * height / path_maximum.spacing**2
            proximal_weight = max(abs(step.curvature), min_weight)
            point = scaled_objective.relax_point(point, mode, proximal_weight, length / 10)
    is_black_box = not scaled_objective.objective.has_exact_gradients
    if is_black_box and _is_nonsmooth_peak(scaled_objective, path_maximum):
        return FAILURE_NONSMOOTH
    return FAILURE_NOT_CONVERGED


def _is_nonsmooth_peak(scaled_objective: ScaledObjective, path_maximum: PathMaximum) -> bool:
    """Return whether the loss decreases linearly with the distance from the exact peak."""
    peak = path_maximum.point
    half_width = path_maximum.spacing
    loss_decreases = []
    for _ in range(REFINEMENT_COUNT):
        points = peak + half_width * np.linspace(-1, 1, 9)[:, None] * path_maximum.tangent
        losses = scaled_objective.compute_losses(points)
        peak = points[losses.argmax()]
        if losses.argmax() in (0, len(losses) - 1):
            return False
        loss_decreases.append(losses.max() - losses[[0, -1]].mean())
        half_width /= 4
    # A quarter of the width gives 1/4 of the decrease at a non-differentiable peak, and 1/16 at a
    # smooth one.
    return bool(
        scaled_objective.get_loss_tolerance(path_maximum.loss) < loss_decreases[-1]
        and 4 < loss_decreases[-3] / loss_decreases[-1] < 64
    )


def compute_descent_offsets(
    scaled_objective: ScaledObjective, saddle: Saddle, spacing: float
) -> tuple[float, float] | str:
    """Return the saddle's exact loss and the descents' start offset, or a failure reason.

    The offset applies to both sides along the mode. The loss itself must decrease there, because
    finite differences can be misleading.
    """
    lengths = spacing * PROBE_DISTANCES
    offsets = np.concatenate([[0.0], lengths, -lengths])
    losses = scaled_objective.compute_losses(saddle.point + offsets[:, None] * saddle.mode)
    loss_decreases = losses[0] - losses[1:].reshape(2, -1)
    is_significant = (loss_decreases > scaled_objective.get_loss_tolerance(losses[0])).all(0)
    ratios = loss_decreases / (-saddle.curvature / 2 * lengths**2)
    is_quadratic = is_significant & (np.abs(ratios - 1) < PREDICTION_TOLERANCE).all(0)
    is_quadratic = is_quadratic[:-1] & is_quadratic[1:]
    if not is_quadratic.any():
        return FAILURE_FLAT
    (indices,) = is_quadratic.nonzero()
    if scaled_objective.objective.has_exact_gradients:
        index = indices[0]
    else:  # in a function's original units the path may leave in another direction, so start closer
        index = indices[:FUNCTION_PROBE_COUNT][-1]
    return float(losses[0]), float(lengths[index])
