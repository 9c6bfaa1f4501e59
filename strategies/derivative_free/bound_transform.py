"""A smooth map from unbounded space into the bounds, so distributions can ignore them."""

from dataclasses import dataclass

import numpy as np

from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.objectives.base import Objective

MARGIN = 0.1  # in step scales


@register_record("search.box", stored_names={"inner_bounds": "inner"})
@dataclass
class BoundTransform:
    """The identity map, but quadratic within `margin` of each bound and reflected beyond.

    A minimum on a bound becomes a smooth quadratic minimum, whereas clipping would create a
    plateau.
    """

    bounds: np.ndarray  # (2, size)
    margin: np.ndarray  # (size,)
    inner_bounds: np.ndarray  # (2, size): between these the map is the identity

    @classmethod
    def from_objective(cls, objective: Objective, scale: np.ndarray) -> "BoundTransform":
        """Create the transform for the step scale `scale`, which is 0 for fixed parameters."""
        bounds = objective.bounds
        if bounds is None:
            bounds = np.outer([-np.inf, np.inf], np.ones(objective.size))
        margin = np.minimum(MARGIN * scale, (bounds[1] - bounds[0]) / 4)
        return cls(bounds, margin, bounds + np.array([margin, -margin]))

    def to_bounded(self, points: np.ndarray) -> np.ndarray:
        """Map unbounded `points` (k, size) into the bounds."""
        is_outside = (points < self.inner_bounds[0]) | (points > self.inner_bounds[1])
        rows, columns = is_outside.nonzero()
        if not len(rows):
            return points
        lower, upper = self.bounds[:, columns]
        margin = self.margin[columns]
        values = points[rows, columns]
        is_low = values < lower + margin
        span = upper - lower + 2 * margin
        depth = np.abs(np.where(is_low, values - lower, upper - values) + margin) % (2 * span)
        depth = np.minimum(depth, 2 * span - depth)
        is_low ^= depth > span / 2
        depth = np.minimum(depth, span - depth)  # from the nearer reflection point
        offsets = np.where(depth < 2 * margin, depth**2 / (4 * margin), depth - margin)
        bounded_points = points.copy()
        bounded_points[rows, columns] = np.where(is_low, lower + offsets, upper - offsets)
        return bounded_points

    def to_unbounded(self, point: np.ndarray) -> np.ndarray:
        """Return the nearest preimage (size,) of the bounded `point`."""
        lower, upper = self.bounds
        margin = self.margin
        low = lower - margin + 2 * np.sqrt(margin * (point - lower))
        high = upper + margin - 2 * np.sqrt(margin * (upper - point))
        inner_lower, inner_upper = self.inner_bounds
        return np.where(point < inner_lower, low, np.where(point > inner_upper, high, point))


def compute_step_scale(objective: Objective, point: np.ndarray) -> np.ndarray:
    """Return the step scale (size,) at `point`; 0 for parameters that the bounds fix."""
    step_scale = objective.get_step_scale(point)
    scale = np.ones(objective.size) if step_scale is None else step_scale
    if objective.bounds is None:
        return scale
    return np.minimum(scale, (objective.bounds[1] - objective.bounds[0]) / 4)
