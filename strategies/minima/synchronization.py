"""Worker-side caches of the runs' minima, and deduplication of minima across runs."""

from collections.abc import Callable, Sequence

import numpy as np

from lowlands.strategies.common.records import Minimum
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.minima.index import MinimaIndex

# In total, for the runs other than the one that the worker is serving.
MAX_CACHED_FLOATS = 10_000_000


class MinimaCache:
    """A worker's LRU cache of each run's minima, fetched only as far as tasks need them."""

    def __init__(self, fetch_minima: Callable[[int, int, int], list[Minimum]]) -> None:
        self._fetch_minima = fetch_minima
        self._minima_by_run: dict[int, MinimaIndex] = {}  # least recently used first

    def sync_run(self, run_index: int, distance_metric: DistanceMetric, length: int) -> MinimaIndex:
        """Fetch the run's first `length` minima, and return its index.

        The index is shorter than `length` only if the run has been closed or the registry lags.
        """
        minima_index = self._minima_by_run.pop(run_index, None) or MinimaIndex(distance_metric)
        if len(minima_index) < length:
            for minimum in self._fetch_minima(run_index, len(minima_index), length):
                minima_index.append(minimum)
            other_runs = self._minima_by_run.values()
            while sum(other.float_count for other in other_runs) > MAX_CACHED_FLOATS:
                del self._minima_by_run[next(iter(self._minima_by_run))]
        self._minima_by_run[run_index] = minima_index
        return minima_index


class MinimaDeduplicator:
    """Incremental deduplication of the minima of one problem's runs."""

    def __init__(self, distance_metric: DistanceMetric, run_count: int) -> None:
        self.distance_metric = distance_metric
        self.minima: list[Minimum] = []  # in insertion order, like the arrays below
        self.run_indices = np.empty(0, np.int64)
        self.positions = np.empty(0, np.int64)
        self.values = np.empty((0, 3))  # loss, gradient norm and resolution
        # The first duplicate in (run, position) order.
        self.canonical_indices = np.empty(0, np.int64)
        self.minima_counts = [0] * run_count

    def add_minima(self, minima_by_run: Sequence[Sequence[Minimum]]) -> None:
        """Add the minima that each run has found since the previous call."""
        new_minima = [minimum for minima in minima_by_run for minimum in minima]
        if not new_minima:
            return
        previous_count = len(self.minima)
        self.minima += new_minima
        lengths = [len(minima) for minima in minima_by_run]
        counts = list(zip(self.minima_counts, lengths, strict=True))
        positions = [count + np.arange(length) for count, length in counts]
        self.minima_counts = [count + length for count, length in counts]
        run_indices = np.repeat(np.arange(len(minima_by_run)), lengths)
        self.run_indices = np.append(self.run_indices, run_indices)
        self.positions = np.concatenate([self.positions, *positions])
        values = [(new.loss, new.gradient_norm, new.resolution) for new in new_minima]
        self.values = np.concatenate([self.values, values])
        new_indices = np.arange(previous_count, len(self.minima))
        self.canonical_indices = np.append(self.canonical_indices, new_indices)
        if len(minima_by_run) > 1:
            self._merge_duplicates(self._find_merge_candidates(previous_count))

    def _find_merge_candidates(self, first_new_index: int) -> np.ndarray:
        """Return the indices in near-equal loss clusters with a new minimum and several runs."""
        order = np.argsort(self.values[:, 0], kind="stable")
        losses, _, resolutions = self.values[order].T
        metric = self.distance_metric
        tolerances = 2 * metric.loss_tolerance * (np.abs(losses) + metric.loss_floor)
        # Each minimum spans its resolution or the metric's tolerance on either side.
        upper_limits = np.maximum.accumulate(losses + np.maximum(resolutions, tolerances))
        lower_limits = np.minimum.accumulate((losses - resolutions)[::-1])[::-1]
        cluster_ids = np.cumsum(lower_limits > np.append(-np.inf, upper_limits[:-1]))
        is_run_change = (np.diff(cluster_ids) == 0) & (np.diff(self.run_indices[order]) != 0)
        has_several_runs = np.isin(cluster_ids, cluster_ids[1:][is_run_change])
        has_new_minimum = np.isin(cluster_ids, cluster_ids[order >= first_new_index])
        return order[has_several_runs & has_new_minimum]

    def _merge_duplicates(self, indices: np.ndarray) -> None:
        minima_index = MinimaIndex(self.distance_metric)
        first_indices: list[int] = []
        order = np.lexsort((self.positions[indices], self.run_indices[indices]))
        for index in indices[order].tolist():
            position = minima_index.add(self.minima[index])
            if position == len(first_indices):
                first_indices.append(index)
            self.canonical_indices[index] = first_indices[position]
