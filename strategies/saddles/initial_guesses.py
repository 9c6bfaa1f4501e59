"""Initial guesses for saddles: maxima of a string between minima, or of an uphill search."""

import math
from typing import NamedTuple

import numpy as np

from lowlands.strategies.saddles.local_model import ScaledObjective, SecondOrderExpansion

# A point is relaxed with a proximal weight of this factor times its height over the squared
# spacing. With a weaker one it slides along a curved valley, and the path breaks.
PROXIMAL_FACTOR = 1.0
INITIAL_STEP = 0.2  # relative to the spacing
# Segment counts of a string, per attempt; later attempts use the last schedule.
SEGMENT_SCHEDULES = ((3, 6), (4, 8, 8, 16, 16))
JITTER = 0.15  # displacement of a string's midpoint on a retry, relative to its length
MAX_UPHILL_STEPS = 16
SPACING_GROWTH = 1.3
# Times the curvature tolerance, for a listed minimum to be rejected.
NEGATIVE_CURVATURE_FACTOR = 1000


class PathMaximum(NamedTuple):
    """A point on a path that is higher than its two neighbours."""

    point: np.ndarray
    tangent: np.ndarray  # a unit vector
    spacing: float  # the distance to those neighbours
    loss: float


def _relax_path_point(
    scaled_objective: ScaledObjective, path_point: PathMaximum, base_loss: float
) -> np.ndarray:
    if path_point.loss == math.inf:
        return path_point.point
    proximal_weight = PROXIMAL_FACTOR * abs(path_point.loss - base_loss) / path_point.spacing**2
    return scaled_objective.relax_point(
        path_point.point, path_point.tangent, proximal_weight, INITIAL_STEP * path_point.spacing
    )


def _resample_path(points: np.ndarray, segment_count: int) -> tuple[np.ndarray, float]:
    """Return equally spaced points on the polyline through `points`, and their spacing."""
    segment_vectors = points[1:] - points[:-1]
    arc_lengths = np.append(0.0, np.sqrt(np.vecdot(segment_vectors, segment_vectors)).cumsum())
    spacing = float(arc_lengths[-1]) / segment_count
    positions = np.interp(
        spacing * np.arange(segment_count + 1), arc_lengths, np.arange(len(points))
    )
    indices = np.minimum(positions.astype(int), len(segment_vectors) - 1)
    fractions = (positions - indices)[:, None]
    return points[indices] + fractions * segment_vectors[indices], spacing


def relax_string(
    scaled_objective: ScaledObjective, end: np.ndarray, attempt: int
) -> tuple[list[PathMaximum], np.ndarray, np.ndarray]:
    """Relax a string (E, Ren and Vanden-Eijnden, 2002) from the origin minimum to `end`.

    Returns:
        The string's local maxima, its points and their losses.
    """
    origin = scaled_objective.origin
    points = np.array([origin, end])
    if attempt:
        displacement = scaled_objective.context.rng.standard_normal(len(end))
        displacement *= JITTER * np.linalg.norm(end - origin) / np.linalg.norm(displacement)
        midpoint = points.mean(0) + displacement
        points = scaled_objective.clip_to_bounds(np.array([origin, midpoint, end]))
    for segment_count in SEGMENT_SCHEDULES[min(attempt, len(SEGMENT_SCHEDULES) - 1)]:
        points, spacing = _resample_path(points, segment_count)
        losses = scaled_objective.compute_losses(points).tolist()
        base_loss = min(losses[0], losses[-1])
        tangents = points[2:] - points[:-2]
        tangents /= np.maximum(np.sqrt(np.vecdot(tangents, tangents)), 1e-300)[:, None]
        for k, tangent in enumerate(tangents, 1):
            path_point = PathMaximum(points[k], tangent, spacing, losses[k])
            points[k] = _relax_path_point(scaled_objective, path_point, base_loss)
    losses = scaled_objective.compute_losses(points).tolist()
    maxima = [
        PathMaximum(points[k], tangent, spacing, losses[k])
        for k, tangent in enumerate(tangents, 1)
        if losses[k - 1] < losses[k] < math.inf and losses[k] >= losses[k + 1]
    ]
    return maxima, points, np.array(losses)


def search_uphill(scaled_objective: ScaledObjective, direction: np.ndarray) -> PathMaximum | None:
    """Walk uphill along a valley from the origin minimum until the loss decreases."""
    direction = direction / math.sqrt(direction @ direction)
    spacing = scaled_objective.compute_initial_spacing(direction)
    minimum_loss = scaled_objective.minimum_loss
    current = PathMaximum(scaled_objective.origin, direction, spacing, minimum_loss)
    for _ in range(MAX_UPHILL_STEPS):
        step = current.spacing * current.tangent
        next_point = scaled_objective.clip_to_bounds(current.point + step)
        # Blocked by a bound.
        if (next_point - current.point) @ current.tangent < INITIAL_STEP * current.spacing:
            return None
        next_loss = float(scaled_objective.compute_losses(next_point[None])[0])
        guess = current._replace(point=next_point, loss=next_loss)
        point = _relax_path_point(scaled_objective, guess, minimum_loss)
        loss = float(scaled_objective.compute_losses(point[None])[0])
        if loss < current.loss:
            return current if current.loss > minimum_loss else None
        if loss == math.inf:
            return None
        tangent = point - current.point + step
        tangent /= math.sqrt(tangent @ tangent)
        current = PathMaximum(point, tangent, SPACING_GROWTH * current.spacing, loss)
    return None


def choose_escape_direction(
    scaled_objective: ScaledObjective, direction_index: int
) -> np.ndarray | None:
    """Return a direction from the origin minimum: both signs of each eigenvector in turn.

    Eigenvectors are ordered by increasing curvature. Those with zero curvature, such as a
    molecule's rotations, come last: the loss does not increase along them, and rounding determines
    their basis. Random directions follow. Returns None if the minimum has negative curvature, which
    is possible for results in format 1, whose minima were not verified.
    """
    size = len(scaled_objective.origin)
    rank, side = divmod(direction_index, 2)

    def select_eigenvector(expansion: SecondOrderExpansion) -> np.ndarray:
        eigenvalues, eigenvectors = np.linalg.eigh(expansion.hessian)
        tolerance = scaled_objective.get_curvature_tolerance(eigenvalues[-1])
        if eigenvalues[0] < -NEGATIVE_CURVATURE_FACTOR * tolerance:
            return np.zeros(size)
        flat_count = int(eigenvalues.searchsorted(tolerance))
        return eigenvectors[:, (flat_count + rank) % size]

    if rank >= size:
        return scaled_objective.context.rng.standard_normal(size)
    eigenvector = scaled_objective.evaluate_expansion(scaled_objective.origin, select_eigenvector)
    return eigenvector * (-1 if side else 1) if eigenvector.any() else None
