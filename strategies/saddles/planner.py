"""The state of a saddle search, and the planning of its next tasks.

To connect a minimum to a lower one, the planner finds the shortest path on which known saddles cost
nothing and unconnected pairs cost their squared distance, and searches between those pairs (Carr,
Trygubenko and Wales, 2005). To lower a barrier it does the same, excluding the saddles at or above
that barrier.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Minimum
from lowlands.strategies.saddles.graph import Edge, find_shortest_path, iter_merge_events

MinimaPair = tuple[int, int]  # indices of two minima, in ascending order

MAX_ATTEMPTS = 3  # per pair
RETRY_COST_FACTOR = 4.0  # multiplies a pair's cost after each attempt
# The next two limits and the number of uphill searches are multiplied by the effort.
MAX_CONNECTION_ROUNDS = 60  # per minimum, while it has no path to a lower one
MAX_STALLED_ROUNDS = 4  # consecutive rounds without a lower barrier
ROUNDS_BEFORE_UPHILL_SEARCH = 2  # for a minimum that is still unconnected
MIN_CONCURRENT_MINIMA = 8  # being connected per round; or a quarter of the target minima, if more
SOFT_DIRECTION_COUNT = 2  # lowest-curvature directions searched on both sides, in high dimensions
# Up to this many parameters, all eigenvectors and some random directions are searched.
MAX_EXHAUSTIVE_SIZE = 6
MAX_KNOWN_SADDLES = 32  # sent with a task
NEIGHBOUR_COUNT = 4  # nearest minima that each target minimum is paired with


@register_record("connect.saddle")
@dataclass
class SaddleConnection:
    """A saddle, with the indices in the run's list of the two minima that it connects."""

    loss: float
    weights: np.ndarray
    gradient_norm: float
    curvature: float  # along the unstable mode, in the problem's original units
    resolution: float
    extent: np.ndarray
    at_bound: bool
    a: int = -1
    b: int = -1

    def to_index_entry(self) -> Minimum:
        """Convert the saddle to an entry for a `MinimaIndex`, to detect duplicates."""
        return Minimum(self.loss, self.gradient_norm, self.weights, self.resolution, self.extent)


@register_record(
    "connect.search", stored_names={"attempt_index": "number", "known_saddles": "known"}
)
@dataclass
class SaddleSearchTask:
    """A string search from minimum `start` to `end`, or an uphill search if `end` is None."""

    start: int
    end: int | None
    attempt_index: int  # the attempt for this pair, or the index of the uphill direction
    # Saddles that the task is likely to find again: one row of loss and weights each.
    known_saddles: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))


@register_record(
    "connect.state",
    stored_names={
        "input_minima_key": "given_key",
        "input_minima": "given",
        "distances": "gaps",
        "attempt_counts": "attempts",
        "uphill_search_counts": "climbed",
        "pending_count": "pending",
        "target_count": "count",
    },
)
@dataclass
class SaddleSearchState:
    """The state of a `Connect` run. Minima are indices into the run's list."""

    size: int  # of the problem
    input_minima_key: int | None = None  # identifies the most recent input minima
    input_minima: list[int] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)  # of all minima
    saddles: list[SaddleConnection] = field(default_factory=list)
    distances: dict[int, dict[int, float]] = field(default_factory=dict)  # stored symmetrically
    attempt_counts: dict[MinimaPair, int] = field(default_factory=dict)
    # Directions searched, by minimum.
    uphill_search_counts: dict[int, int] = field(default_factory=dict)
    # By minimum: the loss level at which it connects to a lower one, and the rounds since that
    # level last decreased.
    rounds: dict[int, tuple[float, int]] = field(default_factory=dict)
    queue: list[SaddleSearchTask] = field(default_factory=list)
    pending_count: int = 0
    round_size: int = 0
    target_count: int = 0  # number of lowest minima to connect
    effort: float = 1.0
    stage: str = "measuring distances"

    def get_target_minima(self) -> dict[int, float]:
        """Return the losses of the input minima and the `target_count` lowest, in order."""
        lowest = heapq.nsmallest(self.target_count, self.losses, key=self.losses.__getitem__)
        indices = sorted({*lowest, *self.input_minima}, key=lambda k: (self.losses[k], k))
        return {index: self.losses[index] for index in indices}

    @property
    def edges(self) -> list[Edge]:
        """The saddles as graph edges."""
        return [Edge(saddle.loss, k, saddle.a, saddle.b) for k, saddle in enumerate(self.saddles)]

    def add_distance(self, a: int, b: int, distance: float) -> None:
        """Record the `distance` between the minima `a` and `b`."""
        if a != b:
            self.distances.setdefault(a, {}).setdefault(b, distance)
            self.distances.setdefault(b, {}).setdefault(a, distance)

    def plan_round(self) -> None:
        """Fill `queue`: first connect the target minima, then lower their barriers."""
        target_minima = self.get_target_minima()
        edges = self.edges
        merges = iter_merge_events(edges, target_minima)
        merge_levels = {merge.higher: merge.edge.loss for merge in merges}
        unconnected_count = len(target_minima) - len(merge_levels) - 1
        status = "searching for lower barriers"
        if unconnected_count:
            status = f"minima still to connect: {unconnected_count:,}"
        self.stage = f"saddles: {len(edges):,}, {status}"
        edges_by_minimum: dict[int, list[Edge]] = {}
        for edge in edges:
            edges_by_minimum.setdefault(edge.a, []).append(edge)
            edges_by_minimum.setdefault(edge.b, []).append(edge)
        find_pairs = partial(
            self._find_missing_connections, list(target_minima), merge_levels, edges_by_minimum
        )
        # The lowest minima go first, so that they are connected even if the budget ends early.
        unconnected = (index for index in list(target_minima)[1:] if index not in merge_levels)
        open_paths = ((index, pairs) for index in unconnected if (pairs := find_pairs(index)))
        max_paths = max(MIN_CONCURRENT_MINIMA, len(target_minima) // 4)
        selected_paths = dict(itertools.islice(open_paths, max_paths))
        # Uphill searches find neighbours that string searches miss.
        stalled_minima = [
            index for index in selected_paths if self.rounds[index][1] > ROUNDS_BEFORE_UPHILL_SEARCH
        ]
        tasks = self._plan_string_searches(selected_paths.values())
        tasks += self._plan_uphill_searches(stalled_minima if selected_paths else target_minima)
        tasks = tasks or list(self._iter_neighbour_searches(target_minima, edges_by_minimum))
        tasks = tasks or self._plan_string_searches(map(find_pairs, merge_levels))
        for task in tasks:
            ends = [task.start] if task.end is None else [task.start, task.end]
            end_edges = {edge for end in ends for edge in edges_by_minimum.get(end, [])}
            adjacent_edges = sorted(end_edges)[:MAX_KNOWN_SADDLES]
            rows = [(edge.loss, *self.saddles[edge.saddle].weights) for edge in adjacent_edges]
            task.known_saddles = np.array(rows).reshape(len(adjacent_edges), 1 + self.size)
        self.queue = tasks
        self.round_size = len(tasks)

    def _plan_string_search(self, a: int, b: int) -> SaddleSearchTask:
        """Plan a string search between `a` and `b` that starts at the higher minimum."""
        pair = _make_pair(a, b)
        attempt_index = self.attempt_counts.get(pair, 0)
        self.attempt_counts[pair] = attempt_index + 1
        start, end = (a, b) if self.losses[a] > self.losses[b] else (b, a)
        return SaddleSearchTask(start, end, attempt_index)

    def _plan_string_searches(self, paths: Iterable[list[MinimaPair]]) -> list[SaddleSearchTask]:
        """Plan one string search for each distinct pair in `paths`."""
        pairs = dict.fromkeys(pair for path in paths for pair in path)
        return [self._plan_string_search(*pair) for pair in pairs]

    def _find_missing_connections(
        self,
        sorted_minima: list[int],
        merge_levels: dict[int, float],
        edges_by_minimum: dict[int, list[Edge]],
        start: int,
    ) -> list[MinimaPair]:
        """Return the unconnected pairs on a new path from `start` to a lower target minimum.

        The list is empty if `start` has no rounds left.
        """
        level = merge_levels.get(start, math.inf)
        previous_level, round_count = self.rounds.get(start, (math.inf, 0))
        round_count = 0 if level < previous_level else round_count
        max_rounds = MAX_CONNECTION_ROUNDS if level == math.inf else MAX_STALLED_ROUNDS
        if round_count >= self.effort * max_rounds:
            return []
        self.rounds[start] = level, round_count + 1
        goals = set(sorted_minima[: sorted_minima.index(start)])
        iter_edges = partial(self._iter_graph_edges, edges_by_minimum, level)
        path = find_shortest_path(iter_edges, start, goals) or []
        return [pair for _, pair in path if pair]

    def _plan_uphill_searches(self, minima: Iterable[int]) -> list[SaddleSearchTask]:
        if 1 < self.size <= MAX_EXHAUSTIVE_SIZE:
            direction_count = 4 * self.size
        else:
            direction_count = 2 * min(self.size, SOFT_DIRECTION_COUNT)
        # With one minimum there are no string searches, so the uphill searches are not reduced.
        effort = self.effort if len(self.losses) > 1 else max(self.effort, 1.0)
        direction_count = 2 * math.ceil(effort * direction_count / 2)
        tasks = []
        for index in minima:
            completed_count = self.uphill_search_counts.get(index, 0)
            directions = range(completed_count, direction_count)
            tasks += [SaddleSearchTask(index, None, direction) for direction in directions]
            self.uphill_search_counts[index] = max(completed_count, direction_count)
        return tasks

    def _iter_neighbour_searches(
        self, target_minima: dict[int, float], edges_by_minimum: dict[int, list[Edge]]
    ) -> Iterator[SaddleSearchTask]:
        for index in target_minima:
            distances = self.distances.get(index, {})
            edges = edges_by_minimum.get(index, [])
            connected = {end for edge in edges for end in (edge.a, edge.b)}
            for other in heapq.nsmallest(NEIGHBOUR_COUNT, distances, key=distances.__getitem__):
                if other not in connected and _make_pair(index, other) not in self.attempt_counts:
                    yield self._plan_string_search(index, other)

    def _iter_graph_edges(
        self, edges_by_minimum: dict[int, list[Edge]], level: float, current: int
    ) -> Iterator[tuple[int, float, MinimaPair | None]]:
        """Yield the saddles and unconnected pairs at minimum `current` that are below `level`."""
        for edge in edges_by_minimum.get(current, []):
            if edge.loss < level:
                yield edge.a + edge.b - current, 0.0, None
        for neighbour, distance in self.distances.get(current, {}).items():
            pair = _make_pair(current, neighbour)
            attempt_count = self.attempt_counts.get(pair, 0)
            if attempt_count < MAX_ATTEMPTS and self.losses[neighbour] < level:
                yield neighbour, distance**2 * RETRY_COST_FACTOR**attempt_count, pair


def _make_pair(a: int, b: int) -> MinimaPair:
    return (a, b) if a < b else (b, a)
