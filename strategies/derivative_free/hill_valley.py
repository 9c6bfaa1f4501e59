"""Select low start points that a hill separates from all known points.

This is the hill-valley test (Ursem, 1999), used as in HillVallEA (Maree and others, 2018).
"""

from collections.abc import Iterator

import numpy as np

from lowlands.strategies.common.records import Point
from lowlands.strategies.execution.context import Context

NEIGHBOUR_COUNT = 2  # known points that a sample is tested against, nearest first
TEST_FRACTIONS = (0.5, 0.25, 0.75)  # positions on the segment where the loss is tested for a hill


class HillValleySampler:
    """A sampler of start points outside the valleys that `known_points` represent."""

    def __init__(self, context: Context, known_points: list[np.ndarray]) -> None:
        self._context = context
        self._points = list(known_points)
        self._embedded = self._embed_points(np.reshape(known_points, (-1, context.objective.size)))

    def _embed_points(self, points: np.ndarray) -> np.ndarray:
        embed = self._context.geometry.embed
        return np.array([embed(point) for point in points])

    def add_point(self, point: np.ndarray) -> None:
        """Mark the valley of `point` as known."""
        row = self._embed_points(point[None])
        self._embedded = np.concatenate([self._embedded, row]) if self._points else row
        self._points.append(point)

    def iter_start_points(self, sample_count: int) -> Iterator[Point]:
        """Yield `sample_count` random points in order of loss, skipping non-finite losses.

        A sample that is in a known valley when it is reached yields an empty `Point` instead.
        """
        context = self._context
        points = context.objective.draw(context.rng, sample_count)
        losses = context.losses(points)
        for index in losses.argsort(kind="stable")[: np.isfinite(losses).sum()]:
            start = Point(float(losses[index]), points[index])
            yield start if self._is_in_new_valley(start) else Point()

    def _is_in_new_valley(self, start: Point) -> bool:
        if not self._points:
            return True
        differences = self._embedded - self._context.geometry.embed(start.weights)
        nearest = np.vecdot(differences, differences).argsort(kind="stable")[:NEIGHBOUR_COUNT]
        return all(self._is_separated_by_hill(start, self._points[index]) for index in nearest)

    def _is_separated_by_hill(self, start: Point, known_point: np.ndarray) -> bool:
        """Return whether the loss exceeds `start.loss` between `start` and `known_point`."""
        direction = known_point - start.weights
        test_points = (start.weights + fraction * direction for fraction in TEST_FRACTIONS)
        return any(self._context.losses(point[None])[0] > start.loss for point in test_points)
