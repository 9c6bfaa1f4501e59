"""Coordinates adapted to a function at one point, for a descent from that point."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CoordinateTransform:
    """A map from optimiser coordinates z to weights: `z * scale`, or `origin + z @ basis`."""

    scale: np.ndarray  # (size,) powers of two, so that scaling and bounds are exact
    # (size,) central difference steps in z; 0 fixes a coordinate.
    difference_steps: np.ndarray | None = None
    origin: np.ndarray | None = None
    basis: np.ndarray | None = None  # (size, size)
    # (2, size) on the weights; with a basis, z itself is unbounded.
    bounds: np.ndarray | None = None

    def to_weights(self, points: np.ndarray) -> np.ndarray:
        """Convert one or several `points` from optimiser coordinates to weights."""
        if self.basis is None:
            return points * self.scale
        assert self.bounds is not None
        # Not a matrix product, whose rounding would depend on the number of points.
        return np.clip(self.origin + (points[..., None] * self.basis).sum(-2), *self.bounds)

    def replace_scale(self, scale: np.ndarray | None) -> "CoordinateTransform":
        """Return a transform with a new `scale` and equivalent steps. `basis` must be None."""
        assert scale is not None
        assert self.difference_steps is not None
        return CoordinateTransform(scale, self.difference_steps * self.scale / scale)

    def transform_derivatives(self, derivatives: np.ndarray) -> np.ndarray:
        """Convert `derivatives` (size, m) with respect to the weights to derivatives in z."""
        return derivatives * self.scale[:, None] if self.basis is None else self.basis @ derivatives
