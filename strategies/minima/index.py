"""An append-only list of minima, indexed so that lookup cost is independent of its size."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from lowlands.strategies.common.records import Minimum
from lowlands.strategies.minima.distance import DistanceMetric, get_projection_matrix

MAX_ALIGNMENTS = 8  # per lookup
MAX_CANDIDATES = 32  # nearest in loss, that a running descent is compared with
ENTRY_OVERHEAD = 100  # approximate memory of an entry besides its weights, in floats
# Between a minimum and the end of a descent that has not yet been classified.
MAX_DISTANCE_IN_EXTENTS = 1000
# The same limit as a fraction of the search range, where the bounds make the extent 0.
CORNER_TOLERANCE = 1e-9
SPARE_ROWS = 16  # added when an array doubles, so that a short list is rarely reallocated


class MinimaIndex:
    """An index of minima. Every lookup ignores the entries at positions from `limit` on."""

    def __init__(self, distance_metric: DistanceMetric, minima: Iterable[Minimum] = ()) -> None:
        self.distance_metric = distance_metric
        self.minima: list[Minimum] = []
        self._sketches = np.empty((0, 0))
        self._sorted_entries: list[tuple[float, int]] = []
        # Minima related by a symmetry of the data have equal loss, so each bucket is sorted by
        # sketch.
        self._loss_buckets: dict[int, list[tuple[float, int]]] = {}
        # One row per minimum that has an extent: loss, resolution, embedded point and extent.
        self._regions = np.empty((0, 0))
        self._max_resolution = 0.0  # over the rows of `_regions`
        for minimum in minima:
            self.append(minimum)

    def __len__(self) -> int:
        return len(self.minima)

    @property
    def float_count(self) -> int:
        """The approximate memory use, in floats."""
        return len(self) * (len(self.minima[0].weights) + ENTRY_OVERHEAD) if self.minima else 0

    @property
    def _entries_by_loss(self) -> list[tuple[float, int]]:
        """Sorted (loss, position) pairs, updated lazily because insertion takes linear time."""
        for position in range(len(self._sorted_entries), len(self.minima)):
            bisect.insort(self._sorted_entries, (self.minima[position].loss, position))
        return self._sorted_entries

    def get_best(self, limit: int) -> Minimum | None:
        """Return the minimum with the lowest loss among the first `limit` entries."""
        visible = (self.minima[index] for _, index in self._entries_by_loss if index < limit)
        return next(visible, None)

    def get_sketches(self, limit: int) -> np.ndarray:
        """Return the sketches of the first `limit` entries, one per row."""
        return self._sketches[: min(limit, len(self))]

    def _scale_loss(self, loss: float) -> float:
        """Map `loss` to a scale on which losses within tolerance differ by less than 1."""
        floor = self.distance_metric.loss_floor
        magnitude = math.log(abs(loss) + floor) - math.log(floor)
        return math.copysign(magnitude, loss) / self.distance_metric.loss_tolerance

    def _project_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        point = self.distance_metric.embed(weights)
        sketch = self.distance_metric.compute_sketch(point)
        return point, sketch, float(sketch @ get_projection_matrix(len(sketch), 1)[:, 0])

    def append(self, minimum: Minimum) -> int:
        """Append `minimum` without checking for a duplicate, and return its position."""
        position = len(self.minima)
        point, sketch, key = self._project_weights(minimum.weights)
        if len(minimum.extent):
            if position >= len(self._regions):
                grown = np.full((2 * position + SPARE_ROWS, 2 + 2 * len(point)), np.nan)
                grown[: len(self._regions), : self._regions.shape[1]] = self._regions
                self._regions = grown
            self._regions[position] = [minimum.loss, minimum.resolution, *point, *minimum.extent]
            self._max_resolution = max(self._max_resolution, minimum.resolution)
        if position == len(self._sketches):
            self._sketches = np.resize(self._sketches, (2 * position + SPARE_ROWS, len(sketch)))
        self._sketches[position] = sketch
        self.minima.append(minimum)
        bucket = self._loss_buckets.setdefault(math.floor(self._scale_loss(minimum.loss)), [])
        bisect.insort(bucket, (key, position))
        return position

    def add(self, minimum: Minimum) -> int:
        """Return the position of `minimum`, appending it if it is new."""
        position = self.find_duplicate(minimum, len(self))
        return self.append(minimum) if position is None else position

    def find_duplicate(self, minimum: Minimum, limit: int) -> int | None:
        """Return the position of a duplicate of `minimum`, by distance or else by extent."""
        position = self._find_by_distance(minimum, limit)
        if position is None and len(self._regions):
            return self._find_by_extent(minimum, min(limit, len(self._regions)))
        return position

    def _find_by_extent(self, minimum: Minimum, limit: int) -> int | None:
        """Return the first position whose loss and extent overlap those of `minimum`."""
        tolerance = minimum.resolution + self._max_resolution
        first = bisect.bisect(self._entries_by_loss, (minimum.loss - tolerance, -1))
        last = bisect.bisect(self._entries_by_loss, (minimum.loss + tolerance, math.inf))
        positions = sorted(p for _, p in self._entries_by_loss[first:last] if p < limit)
        if not positions:
            return None
        rows = self._regions[positions]
        losses, resolutions = rows[:, :2].T
        points, extents = np.split(rows[:, 2:], 2, axis=1)
        if len(minimum.extent):
            extents = extents + minimum.extent
        overlaps = (np.abs(points - self.distance_metric.embed(minimum.weights)) <= extents).all(1)
        overlaps &= np.abs(losses - minimum.loss) <= resolutions + minimum.resolution
        return positions[overlaps.argmax()] if overlaps.any() else None

    def _find_by_distance(self, minimum: Minimum, limit: int) -> int | None:
        """Return the position that matches `minimum` in both loss and aligned distance."""
        scaled_loss = self._scale_loss(minimum.loss)
        bucket_index = math.floor(scaled_loss)
        neighbours = bucket_index - 1, bucket_index, bucket_index + 1
        buckets = [self._loss_buckets[k] for k in neighbours if k in self._loss_buckets]
        if not buckets:
            return None
        point, sketch, key = self._project_weights(minimum.weights)
        tolerance = self.distance_metric.distance_tolerance
        max_distance = tolerance * self.distance_metric.compute_scale(point)
        nearest = heapq.merge(*(side for bucket in buckets for side in _iter_outwards(bucket, key)))
        candidates = (
            position
            for _, position in itertools.takewhile(lambda entry: entry[0] <= max_distance, nearest)
            if position < limit
            and abs(self._scale_loss(self.minima[position].loss) - scaled_loss) <= 1
        )
        shortlist = [
            position
            for position in itertools.islice(candidates, MAX_CANDIDATES)
            if self._is_within_extent_limit(position, point)
        ]
        return self._find_within_radius(point, sketch, shortlist, tolerance)

    def _is_within_extent_limit(self, position: int, point: np.ndarray) -> bool:
        """Return whether a descent to entry `position` could end at `point`.

        The limit depends on the entry's extent, not on the width of the bounds.
        """
        if not len(self.minima[position].extent):
            return True
        entry_point, extent = self._regions[position, 2:].reshape(2, -1)
        distances = np.abs(self.distance_metric.compute_difference(entry_point, point))
        return bool((distances <= MAX_DISTANCE_IN_EXTENTS * extent.max() + CORNER_TOLERANCE).all())

    def find_nearby(
        self, weights: np.ndarray, loss: float | None, radius: float, limit: int
    ) -> int | None:
        """Find an entry within `radius`, among those just below `loss` or, if None, all."""
        candidates = list(range(limit)) if loss is None else self._list_entries_below(loss, limit)
        if not candidates:
            return None
        point = self.distance_metric.embed(weights)
        sketch = self.distance_metric.compute_sketch(point)
        return self._find_within_radius(point, sketch, candidates, radius)

    def _list_entries_below(self, loss: float, limit: int) -> list[int]:
        by_loss = self._entries_by_loss
        end_index = bisect.bisect(by_loss, (loss, math.inf))
        below = (by_loss[index][1] for index in range(end_index - 1, -1, -1))
        visible = (position for position in below if position < limit)
        return list(itertools.islice(visible, MAX_CANDIDATES))

    def _find_within_radius(
        self, point: np.ndarray, sketch: np.ndarray, candidates: list[int], radius: float
    ) -> int | None:
        """Find one of `candidates` within `radius`, in order of sketch distance."""
        differences = self._sketches.take(candidates, 0) - sketch
        lower_bounds = np.vecdot(differences, differences)
        max_squared_distance = (radius * self.distance_metric.compute_scale(point)) ** 2
        close_indices = (lower_bounds <= max_squared_distance).nonzero()[0].tolist()
        for index in sorted(close_indices, key=lower_bounds.__getitem__)[:MAX_ALIGNMENTS]:
            other = self.distance_metric.embed(self.minima[candidates[index]].weights)
            if self.distance_metric.is_within(point, other, radius):
                return candidates[index]
        return None


def _iter_outwards(
    bucket: list[tuple[float, int]], key: float
) -> list[Iterator[tuple[float, int]]]:
    """Return two iterators of (distance from `key`, position), down and up `bucket`."""
    middle = bisect.bisect(bucket, (key, 0))
    sides = range(middle - 1, -1, -1), range(middle, len(bucket))
    return [((abs(bucket[i][0] - key), bucket[i][1]) for i in side) for side in sides]
