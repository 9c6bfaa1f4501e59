"""A global search along one coordinate at a time, which solves separable losses.

Each line is searched as in Brent-STEP (Baudis and Posik, 2015), a few points at a time.
"""

import math

import numpy as np

from lowlands.strategies.common.records import Point
from lowlands.strategies.derivative_free.bound_transform import compute_step_scale
from lowlands.strategies.execution.context import Context

INITIAL_POINT_COUNT = 10  # per line
ROUND_COUNT = 14
POINTS_PER_ROUND = 2  # at parabola vertices, and as many again at interval midpoints
EVALUATIONS_PER_LINE = INITIAL_POINT_COUNT + 2 * POINTS_PER_ROUND * ROUND_COUNT
SEARCH_RADIUS = 4.0  # in step scales on each side, unless a bound is nearer
TARGET_IMPROVEMENT = 1e-3  # relative to a line's median height; defines an interval's difficulty
MIN_SPACING = 1e-4  # relative to a line's length; finer refinement is left to a descent


def search_coordinates(context: Context, start: Point, axes: np.ndarray) -> Point:
    """Search along each of `axes` in turn from `start`, and return the best point."""
    objective = context.objective
    best = start
    for axis in axes:
        radius = SEARCH_RADIUS * compute_step_scale(objective, best.weights)
        low, high = objective.clip(best.weights + np.array([-radius, radius]))[:, axis]
        if low < high:
            best = _search_line(context, best, axis, low, high)
    return best


def _search_line(context: Context, start: Point, axis: int, low: float, high: float) -> Point:
    positions = start.weights[axis, None]
    losses = np.array([start.loss])
    stratum_count = INITIAL_POINT_COUNT - 2  # the other two points are the ends of the line
    fractions = (np.arange(stratum_count) + context.rng.random(stratum_count)) / stratum_count
    new_positions = np.concatenate([[low, high], low + (high - low) * fractions])
    for _ in range(ROUND_COUNT + 1):
        points = np.tile(start.weights, (len(new_positions), 1))
        points[:, axis] = new_positions
        positions = np.concatenate([positions, new_positions])
        positions, unique_indices = np.unique(positions, return_index=True)
        losses = np.concatenate([losses, context.losses(points)])[unique_indices]
        new_positions = _propose_positions(positions, losses, MIN_SPACING * (high - low))
        if not len(new_positions):
            break
    if losses.min() >= start.loss:
        return start
    weights = start.weights.copy()
    weights[axis] = positions[losses.argmin()]
    return Point(float(losses.min()), weights)


def _propose_positions(positions: np.ndarray, losses: np.ndarray, min_spacing: float) -> np.ndarray:
    """Return the lowest parabola vertices, and the midpoints of the easiest intervals.

    An interval's difficulty is the curvature that an improvement inside it would require.
    """
    heights = losses - losses.min()
    median_height = np.sort(heights)[len(heights) // 2]
    if not 0 < median_height < math.inf:
        return positions[:0]
    intervals = positions[1:] - positions[:-1]
    slopes = (heights[1:] - heights[:-1]) / intervals
    (left,) = ((slopes[:-1] < 0) & (slopes[1:] > 0)).nonzero()
    curvatures = (slopes[left + 1] - slopes[left]) / (intervals[left] + intervals[left + 1])
    shifts = -(slopes[left] / curvatures + intervals[left]) / 2
    is_resolvable = np.abs(shifts) > min_spacing
    vertex_heights = np.where(is_resolvable, heights[left + 1] - curvatures * shifts**2, math.inf)
    vertices = (positions[left + 1] + shifts)[_select_lowest(vertex_heights)]
    roots = np.sqrt(heights + TARGET_IMPROVEMENT * median_height)
    difficulties = np.where(intervals > min_spacing, (roots[1:] + roots[:-1]) / intervals, math.inf)
    midpoints = (positions[:-1] + intervals / 2)[_select_lowest(difficulties)]
    return np.concatenate([vertices, midpoints])


def _select_lowest(values: np.ndarray) -> np.ndarray:
    order = values.argsort(kind="stable")[:POINTS_PER_ROUND]
    return order[values[order] < math.inf]
