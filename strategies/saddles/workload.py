"""The workload of `Results.connect`, which finds the saddle points between given minima."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import SkipValidation

from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import NO_MINIMUM, Log, Minimum
from lowlands.strategies.execution.context import Context
from lowlands.strategies.execution.replay import compute_checksum
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.minima.index import MinimaIndex
from lowlands.strategies.minima.task_view import TaskMinimaView
from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.saddles.eigenvector_following import (
    Saddle,
    compute_descent_offsets,
    follow_eigenvector,
)
from lowlands.strategies.saddles.initial_guesses import (
    PathMaximum,
    choose_escape_direction,
    relax_string,
    search_uphill,
)
from lowlands.strategies.saddles.local_model import ScaledObjective, count_hessian_evaluations
from lowlands.strategies.saddles.planner import (
    SaddleConnection,
    SaddleSearchState,
    SaddleSearchTask,
)
from lowlands.strategies.saddles.steepest_descent import descend_from_saddle, load_kernel
from lowlands.strategies.workload import Workload, WorkloadDescription

NEIGHBOUR_COUNT = 8  # nearest minima to which a new minimum's distance is measured
SADDLE_EXTENT_FACTOR = 10  # a multiple of a saddle's `Saddle.extent`
FLAT_DIRECTION_STEP = 1e-3  # reveals which embedded coordinates a flat direction changes
FAILURE_OPEN_SIDE = "open"  # one side of the saddle leads to no minimum
FAILURE_INVALID_START = "false"  # the search started at a point that is not a minimum
FAILURE_NON_FINITE_LOSS = "failed"  # the search reached points where the loss cannot be computed
# The default budget covers this many Hessians per selected minimum, up to this many estimated CPU
# seconds.
HESSIANS_PER_MINIMUM = 3000
DEFAULT_BUDGET_SECONDS = 60.0
MIN_HESSIANS = 2000


@register_record("connect.beginning")
@dataclass
class InitializationTask:
    """The task that adds the input minima to the run's list."""


@dataclass
class SaddleSearchOutcome:
    """The outcome of a task. Minima are indices in the task's view of the run's list."""

    input_checksum: int | None = None
    input_indices: list[int] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)
    distances: list[tuple[int, int, float]] = field(default_factory=list)
    saddles: list[SaddleConnection] = field(default_factory=list)

    def record_distances(
        self, minima_view: TaskMinimaView, minimum_index: int, other_indices: list[int]
    ) -> None:
        """Record the distances from `minimum_index` to `other_indices`, and all their losses."""
        metric = minima_view.distance_metric
        point = metric.embed(minima_view[minimum_index].weights)
        self.losses[minimum_index] = minima_view[minimum_index].loss
        for other_index in dict.fromkeys(other_indices):
            other_point = metric.embed(minima_view[other_index].weights)
            difference = metric.compute_difference(point, other_point)
            self.losses[other_index] = minima_view[other_index].loss
            self.distances.append((minimum_index, other_index, math.sqrt(difference @ difference)))


class CrossingRow(NamedTuple):
    """A saddle point; the fields are as in `SaddleConnection`."""

    loss: float
    weights: np.ndarray
    gradient_norm: float
    curvature: float
    at_bound: bool
    a: int
    b: int


class FailureRow(NamedTuple):
    """The reason why a path maximum led to no saddle point."""

    reason: str
    message: str = ""  # the error from the user's code


class ConnectWorkload(Workload):
    """A saddle search by the string method and uphill search, with steepest descent to minima.

    Attributes:
        input_minima: The minima that begin the run's list.
        minima_count: The number of lowest minima to connect, besides `input_minima`.
        distance_metric: The metric that identifies duplicate saddle points.
        effort: The factor on the default budget and on the number of attempts.
    """

    kind = "connect"
    tables: ClassVar[Mapping[str, type]] = {"crossings": CrossingRow, "failures": FailureRow}
    is_open_ended = True

    input_minima: SkipValidation[Sequence[Minimum]]
    minima_count: int
    distance_metric: SkipValidation[DistanceMetric]
    effort: float = 1.0

    @cached_property
    def _input_checksum(self) -> int:
        return compute_checksum(*(minimum.weights for minimum in self.input_minima))

    @cached_property
    def _saddle_index(self) -> MinimaIndex:
        """A cache on the driver, which `absorb` extends to the saddles of the run's state."""
        return MinimaIndex(self.distance_metric)

    def describe(self) -> WorkloadDescription:
        """Return only the kind and name, since a run may resume with any other settings."""
        return {"kind": self.kind, "name": self.name}

    def load_kernels(self) -> None:
        load_kernel()

    def get_default_budget(self, objective: Objective) -> int:
        cost = count_hessian_evaluations(objective)
        affordable_count = DEFAULT_BUDGET_SECONDS / (cost * objective.evaluation_seconds)
        hessian_count = min(HESSIANS_PER_MINIMUM * self.minima_count, affordable_count)
        return int(self.effort * max(hessian_count, MIN_HESSIANS) * max(cost, 100))

    def get_stage(self, state: SaddleSearchState) -> str:
        return state.stage

    def start(self, objective: Objective) -> SaddleSearchState:
        return SaddleSearchState(objective.size)

    def plan(
        self, state: SaddleSearchState, effort: int
    ) -> InitializationTask | SaddleSearchTask | None:
        state.target_count = self.minima_count
        state.effort = self.effort
        if not state.queue and state.input_minima_key != self._input_checksum:
            if state.pending_count:
                return None
            state.pending_count += 1
            return InitializationTask()
        if not state.queue and state.pending_count <= state.round_size // 2:
            state.plan_round()
        if not state.queue:
            return None
        state.pending_count += 1
        return state.queue.pop(0)

    def work(
        self, task: InitializationTask | SaddleSearchTask, context: Context
    ) -> SaddleSearchOutcome:
        if isinstance(task, InitializationTask):
            return self._register_input_minima(context.minima_view)
        minima_view = context.minima_view
        start = minima_view[task.start]
        scaled_objective = ScaledObjective(context, start)
        visited_minima = {task.start: scaled_objective.origin}  # each as a nearby symmetric copy
        if task.end is None:
            direction = choose_escape_direction(scaled_objective, task.attempt_index)
            if direction is None:
                context.log.add("failures", FailureRow(FAILURE_INVALID_START))
                return SaddleSearchOutcome()
            candidates = [search_uphill(scaled_objective, direction)]
        else:
            end = context.geometry.align_weights(start.weights, minima_view[task.end].weights)
            visited_minima[task.end] = end / scaled_objective.scale
            string_maxima, points, losses = relax_string(
                scaled_objective, visited_minima[task.end], task.attempt_index
            )
            candidates = [*string_maxima]
            # A low barrier may lie within the first segment.
            if task.attempt_index or losses[1] < losses[0]:
                candidates.append(search_uphill(scaled_objective, points[1] - points[0]))
        outcome = SaddleSearchOutcome()
        known_saddles = [Minimum(row[0], math.nan, row[1:]) for row in task.known_saddles]
        for path_maximum in filter(None, candidates):
            saddle = _find_saddle_connection(
                scaled_objective, path_maximum, known_saddles, visited_minima
            )
            if isinstance(saddle, str):
                context.log.add("failures", FailureRow(saddle))
            elif saddle:
                outcome.saddles.append(saddle)
        if error_message := context.objective.last_failure.strip():
            last_line = error_message.splitlines()[-1]
            context.log.add("failures", FailureRow(FAILURE_NON_FINITE_LOSS, last_line))
        for rank, index in enumerate(visited_minima if outcome.saddles else []):
            is_new = minima_view.is_new(index)
            nearest_indices = minima_view.find_nearest(index, NEIGHBOUR_COUNT) if is_new else []
            earlier_indices = [] if index == task.end else list(visited_minima)[:rank]
            outcome.record_distances(minima_view, index, earlier_indices + nearest_indices)
        return outcome

    def _register_input_minima(self, minima_view: TaskMinimaView) -> SaddleSearchOutcome:
        input_indices = [minima_view.add(minimum) for minimum in self.input_minima]
        outcome = SaddleSearchOutcome(self._input_checksum, input_indices)
        for rank, minimum_index in enumerate(input_indices):
            # A distance to a lower minimum gives every minimum a path to the lowest.
            lower_indices = minima_view.find_nearest(minimum_index, 1, input_indices[:rank])
            nearest_indices = minima_view.find_nearest(minimum_index, NEIGHBOUR_COUNT)
            outcome.record_distances(minima_view, minimum_index, nearest_indices + lower_indices)
        return outcome

    def absorb(
        self,
        state: SaddleSearchState,
        outcome: SaddleSearchOutcome,
        rng: np.random.Generator,
        log: Log,
    ) -> None:
        state.pending_count -= 1

        def get_run_index(minimum_index: int) -> int:
            return log.minimum_index_map.get(minimum_index, minimum_index)

        if outcome.input_checksum is not None:
            state.input_minima_key = outcome.input_checksum
            state.input_minima = [get_run_index(index) for index in outcome.input_indices]
        for minimum_index, loss in outcome.losses.items():
            state.losses.setdefault(get_run_index(minimum_index), loss)
        for a, b, distance in outcome.distances:
            state.add_distance(get_run_index(a), get_run_index(b), distance)
        saddle_index = self._saddle_index
        for saddle in state.saddles[len(saddle_index) :]:
            saddle_index.append(saddle.to_index_entry())
        for saddle in outcome.saddles:
            if saddle_index.add(saddle.to_index_entry()) == len(state.saddles):
                saddle.a = get_run_index(saddle.a)
                saddle.b = get_run_index(saddle.b)
                state.saddles.append(saddle)
                values = [getattr(saddle, name) for name in CrossingRow._fields]
                log.add("crossings", CrossingRow(*values))


def _find_saddle_connection(
    scaled_objective: ScaledObjective,
    path_maximum: PathMaximum,
    known_saddles: list[Minimum],
    visited_minima: dict[int, np.ndarray],
) -> SaddleConnection | str | None:
    """Follow `path_maximum` to a saddle point, and descend to the minima on both sides.

    Returns:
        The new connection, a failure reason, or None if the saddle is in `known_saddles`.
    """
    saddle = follow_eigenvector(scaled_objective, path_maximum)
    if isinstance(saddle, str):
        return saddle
    metric = scaled_objective.context.geometry
    weights = saddle.point * scaled_objective.scale
    mode = saddle.mode * scaled_objective.scale
    connection = SaddleConnection(
        loss=saddle.loss,
        weights=weights,
        gradient_norm=saddle.gradient_norm,
        curvature=saddle.curvature / float(mode @ mode),
        resolution=saddle.resolution,
        extent=_compute_saddle_extent(scaled_objective, saddle),
        at_bound=scaled_objective.is_at_bound(saddle.point),
    )
    entry = connection.to_index_entry()
    candidates = [
        entry._replace(weights=known.weights)
        for known in known_saddles
        if abs(known.loss - saddle.loss) <= 2 * saddle.resolution
    ]
    if MinimaIndex(metric, candidates).find_duplicate(entry, len(candidates)) is not None:
        return None
    descent_offsets = compute_descent_offsets(scaled_objective, saddle, path_maximum.spacing)
    if isinstance(descent_offsets, str):
        return descent_offsets
    connection.loss, offset = descent_offsets
    known_saddles.append(connection.to_index_entry())
    connection.a = descend_from_saddle(scaled_objective, saddle, offset, visited_minima)
    if connection.a == NO_MINIMUM:
        return FAILURE_OPEN_SIDE
    connection.b = descend_from_saddle(scaled_objective, saddle, -offset, visited_minima)
    return FAILURE_OPEN_SIDE if connection.b == NO_MINIMUM else connection


def _compute_saddle_extent(scaled_objective: ScaledObjective, saddle: Saddle) -> np.ndarray:
    """Return how far from `saddle` another search may locate it, as in `Minimum.extent`."""
    is_flat = saddle.extent == math.inf
    if scaled_objective.objective.has_exact_gradients and not is_flat.any():
        return np.empty(0)
    embed = scaled_objective.context.geometry.embed
    embedded_point = embed(saddle.point * scaled_objective.scale)
    offsets = np.where(is_flat, 0.0, SADDLE_EXTENT_FACTOR * saddle.extent)
    extent = np.abs(embed((saddle.point + offsets) * scaled_objective.scale) - embedded_point)
    shifted_point = embed((saddle.point + is_flat * FLAT_DIRECTION_STEP) * scaled_objective.scale)
    extent[shifted_point != embedded_point] = math.inf
    return extent
