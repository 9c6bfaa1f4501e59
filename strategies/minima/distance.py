"""The distance between points, and the tolerances that identify two minima."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

SKETCH_LENGTH = 16  # short enough that comparing sketches is far cheaper than comparing points
DIVERSITY_SAMPLE_SIZE = 8  # individuals; diversity is only logged, so it must be cheap


@cache
def get_projection_matrix(size: int, max_columns: int) -> np.ndarray:
    """Return (size, up to `max_columns`) fixed orthonormal columns in general position."""
    return np.linalg.qr(np.random.default_rng(0).standard_normal((size, min(size, max_columns))))[0]


class DistanceMetric:
    """The distance between points after `embed` maps them to scaled coordinates."""

    # Relative; end points this close with equal loss are the same minimum.
    distance_tolerance = 1e-3
    loss_tolerance = 1e-6  # relative
    loss_floor = 1e-2  # smaller losses are compared as if they were this large
    capture_radius = 0.01  # a descent this close to a known minimum is assumed to converge to it

    def __init__(self, embed: Callable[[np.ndarray], np.ndarray] = np.asarray) -> None:
        self.embed = embed

    def compute_scale(self, point: np.ndarray) -> float:
        """Return the length that normalises distances from the embedded `point`."""
        return 1.0

    def compute_scales(self, points: np.ndarray) -> np.ndarray:
        """Return `compute_scale` for each of the embedded `points` (k, size)."""
        return np.ones(len(points))

    def compute_sketch(self, points: np.ndarray) -> np.ndarray:
        """Project the embedded `points` to low-dimensional sketches.

        The distance between sketches is a lower bound on the distance between their points, and
        symmetric copies have the same sketch.
        """
        return points @ get_projection_matrix(points.shape[-1], SKETCH_LENGTH)

    def compute_difference(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return embedded `a` minus the nearest symmetric copy of embedded `b`."""
        return a - self._match_symmetry(a, b)

    def compute_embedded_distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """Return the relative distance between the embedded points `a` and `b`."""
        difference = self.compute_difference(a, b)
        return math.sqrt(difference @ difference) / self.compute_scale(a)

    def is_within(self, a: np.ndarray, b: np.ndarray, radius: float) -> bool:
        """Return whether embedded `a` and `b` are within the relative distance `radius`."""
        return self.compute_embedded_distance(a, b) <= radius

    def compute_distance(self, a: np.ndarray, b: np.ndarray) -> float:
        """Return the relative distance from weights `a` to the nearest symmetric copy of `b`."""
        return self.compute_embedded_distance(self.embed(a), self.embed(b))

    def compute_diversity(self, population: np.ndarray) -> float:
        """Return the RMS distance from their mean of the sketches of a `population` sample."""
        stride = max(len(population) // DIVERSITY_SAMPLE_SIZE, 1)
        points = np.array([self.embed(w) for w in population[::stride][:DIVERSITY_SAMPLE_SIZE]])
        sketches = self.compute_sketch(points)
        sketches -= sketches.sum(0) / len(points)
        return math.sqrt(np.vdot(sketches, sketches) / len(points)) / self.compute_scale(points[0])

    def align_weights(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the symmetric copy of weights `b`, with equal loss, that is nearest to `a`."""
        return self._match_symmetry(a, b)

    def _match_symmetry(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return b
