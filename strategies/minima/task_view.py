"""The minima visible to one task: a prefix of its run's list, then those that it finds."""

import heapq
from collections.abc import Callable, Sequence

import numpy as np

from lowlands.strategies.common.records import Minimum
from lowlands.strategies.minima.index import MinimaIndex


class TaskMinimaView:
    """A list whose first `known_minima_count` entries are the run's; the rest are new."""

    def __init__(self, minima_index: MinimaIndex, known_minima_count: int) -> None:
        self.distance_metric = minima_index.distance_metric
        self._run_minima = minima_index
        self._known_minima_count = known_minima_count
        self._task_minima = MinimaIndex(minima_index.distance_metric)
        self.new_minima = self._task_minima.minima

    def __len__(self) -> int:
        return self._known_minima_count + len(self.new_minima)

    def get_all(self) -> list[Minimum]:
        """Return the minima in the order of their indices."""
        return [*self._run_minima.minima[: self._known_minima_count], *self.new_minima]

    def __getitem__(self, index: int) -> Minimum:
        if self.is_new(index):
            return self.new_minima[index - self._known_minima_count]
        return self._run_minima.minima[index]

    def is_new(self, index: int) -> bool:
        """Return whether this task found the minimum at `index`."""
        return index >= self._known_minima_count

    def _find_index(self, search: Callable[[MinimaIndex, int], int | None]) -> int | None:
        known_count = self._known_minima_count
        if known_count and (index := search(self._run_minima, known_count)) is not None:
            return index
        index = search(self._task_minima, len(self._task_minima)) if self.new_minima else None
        return None if index is None else known_count + index

    def find_duplicate(self, minimum: Minimum) -> int | None:
        """Return the index of the duplicate of `minimum`, or None."""
        return self._find_index(lambda minima, limit: minima.find_duplicate(minimum, limit))

    def find_nearby(self, weights: np.ndarray, loss: float, radius: float) -> int | None:
        """Return the index of a minimum below `loss` and within `radius` of `weights`."""
        return self._find_index(
            lambda minima_index, limit: minima_index.find_nearby(weights, loss, radius, limit)
        )

    def add(self, minimum: Minimum) -> int:
        """Return the index of `minimum`, appending it if it is new."""
        index = self.find_duplicate(minimum)
        if index is not None:
            return index
        return self._known_minima_count + self._task_minima.append(minimum)

    def get_best(self) -> Minimum | None:
        """Return the minimum with the lowest loss."""
        minima = [
            self._run_minima.get_best(self._known_minima_count),
            self._task_minima.get_best(len(self._task_minima)),
        ]
        return min(filter(None, minima), key=lambda minimum: minimum.loss, default=None)

    def get_lowest(self, count: int) -> list[Minimum]:
        """Return the `count` lowest minima, in order of loss."""
        return heapq.nsmallest(count, self.get_all(), key=lambda minimum: minimum.loss)

    def find_nearest(
        self, index: int, count: int, candidates: Sequence[int] | None = None
    ) -> list[int]:
        """Return the indices of the `count` minima nearest to `index`, by sketch distance."""
        blocks = (
            self._run_minima.get_sketches(self._known_minima_count),
            self._task_minima.get_sketches(len(self._task_minima)),
        )
        sketches = np.vstack([block for block in blocks if len(block)])
        others = np.arange(len(sketches)) if candidates is None else np.array(candidates, int)
        others = others[others != index]
        differences = sketches[others] - sketches[index]
        order = np.vecdot(differences, differences).argsort(kind="stable")
        return others[order[:count]].tolist()
