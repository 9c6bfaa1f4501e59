"""Random restarts: many descents, run sequentially, in parallel, or with successive halving."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from lowlands.strategies.base import Strategy
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Descent, Log, Minimum
from lowlands.strategies.common.settings import PositiveFloat, PositiveInt, declare_setting
from lowlands.strategies.execution.budget import UNLIMITED
from lowlands.strategies.execution.context import MAX_TESTS, Context
from lowlands.strategies.execution.local_search import KnownMinimumFinder
from lowlands.strategies.local.optimiser import (
    LocalOptimiserName,
    Optimiser,
    validate_local_optimiser,
)
from lowlands.strategies.minima.index import MinimaIndex
from lowlands.strategies.objectives.base import (
    Objective,
    get_descent_batch_size,
    get_gpu_batch_size,
)
from lowlands.strategies.objectives.search_space import Distribution
from lowlands.strategies.operators.perturbations import sample_log_uniform
from lowlands.strategies.workload import Traits

LocalOptimiserNames = Annotated[tuple[LocalOptimiserName, ...], Field(min_length=1)]

STARTS_STREAM = 2  # the last entry of the starting points' seed; the driver's seeds end in 0 and 1
FIRST_STAGE_ITERATIONS = 25  # of successive halving; each later stage has twice as many
# Searching for known minima takes time, which is recovered only while this fraction of descents
# stops near one.
MIN_NEAR_KNOWN_FRACTION = 0.4
WARMUP_STARTS = 40  # excluded from that fraction, since few minima are known at first
# Starting points are sampled in blocks with one generator each, as creating a generator is much
# slower than sampling a point.
MAX_BLOCK_VALUES = 4096
MAX_BLOCK_POINTS = 64


@register_record(
    "restarts.task",
    stored_names={
        "first_index": "first",
        "start_count": "count",
        "end_points": "ends",
        "checks_frequently": "looks_often",
        "near_known_count": "stopped",
    },
)
@dataclass
class RestartsTask:
    """A range of starts to descend from: a task, and then its outcome."""

    first_index: int  # of its first start in the run
    start_count: int
    end_points: list[Descent]  # recorded only with closeness="distance"
    checks_frequently: bool  # for known minima
    evaluations: int = 0  # used by the task
    near_known_count: int = 0  # descents stopped near a known minimum


@register_record(
    "restarts.state",
    stored_names={
        "batch_size": "lanes",
        "planned_count": "planned",
        "finished_count": "finished",
        "near_known_count": "stopped",
        "end_points": "ends",
    },
)
@dataclass
class RestartsState:
    """A run's totals, from which the next task is sized."""

    batch_size: int  # descents that advance in lock step
    planned_count: int = 0  # starts
    finished_count: int = 0  # starts
    evaluations: int = 0  # of the finished starts
    near_known_count: int = 0  # descents stopped near a known minimum
    end_points: list[Descent] = field(default_factory=list)  # as in `RestartsTask`
    is_batched: bool = False  # whether the descents run on a GPU


class Restarts(Strategy):
    """Random restarts: sample initial weights, descend, record the end point, and repeat.

    A descent stops early when it approaches a minimum that the run already knows. With `race`,
    several starts train together, and only the better half continues at each stage (successive
    halving).

    Use it to enumerate the minima, estimate their frequencies, or build an ensemble, as it spends
    its whole budget on independent starts. For a network's lowest loss, `Hopping` is usually
    faster.

    Example:
        >>> results = ll.run(problem, ll.Restarts(starts=100))
        >>> lowest_minima = results.minima.head()
    """

    kind = "restarts"
    max_known_minima = 4096  # the frequent minima are among the first to be found

    starts: PositiveInt | None = declare_setting(None, "End the run after this many starts.")
    local: LocalOptimiserName | LocalOptimiserNames = declare_setting(
        "auto", "The local optimiser, or a list from which one is sampled for each start."
    )
    iterations: PositiveInt | None = declare_setting(
        None, "The maximum number of iterations per descent."
    )
    step: PositiveFloat | tuple[PositiveFloat, PositiveFloat] | None = declare_setting(
        None, "The optimiser's step size, or a range from which it is sampled for each start."
    )
    law: Distribution = declare_setting(
        "normal", "The distribution of initial weights: normal or uniform."
    )
    spread: PositiveFloat = declare_setting(
        1.0, "The standard deviation of initial weights, in units of 1 / sqrt(fan-in)."
    )
    sequential: bool = declare_setting(
        False, "Run one start at a time, so that each can use all earlier results."
    )
    stop_near_known: bool = declare_setting(True, "Stop a descent that approaches a known minimum.")
    closeness: Literal["loss_and_distance", "distance"] = declare_setting(
        "loss_and_distance",
        "loss_and_distance, to a known minimum; or distance, to any recorded end point, which "
        "needs sequential.",
    )
    radius: PositiveFloat | None = declare_setting(
        None, "The relative distance within which a point counts as near."
    )
    race: Annotated[int, Field(ge=1, le=4096)] = declare_setting(
        1,
        "The number of starts per successive-halving group; the better half continues at each "
        "stage.",
    )

    @classmethod
    def textbook(cls, **changes: object) -> Self:
        """Create the preset of sequential gradient descents with random step sizes.

        It is for teaching and comparison.

        Args:
            **changes: Settings that override the preset's.

        Returns:
            The strategy, named "restarts:textbook".

        Example:
            >>> strategy = ll.Restarts.textbook(starts=20)
        """
        preset: dict[str, Any] = {
            "local": "momentum",
            "step": (0.01, 0.1),
            "iterations": 1000,
            "name": "restarts:textbook",
            "sequential": True,
            "closeness": "distance",
        }
        preset.update(changes)
        return cls(**preset)

    @model_validator(mode="after")
    def _check_closeness(self) -> Self:
        if self.closeness == "distance" and not self.sequential:
            raise ValueError('closeness="distance" needs sequential=True')
        return self

    @property
    def traits(self) -> Traits:
        """Traits of a run that `starts` ends, and whose starts are independent if `race` is 1."""
        return Traits(descents=self.starts, independent_starts=self.race == 1, ending="starts")

    def fills_gpu(self, objective: Objective) -> bool:
        """Return whether descents fill a GPU. A batch cannot have per-start optimiser settings."""
        if self.sequential or not isinstance(self.local, str) or isinstance(self.step, tuple):
            return False
        return objective.uses_gpu_descents(self.local)

    def check(self, objective: Objective) -> None:
        super().check(objective)
        for name in [self.local] if isinstance(self.local, str) else self.local:
            validate_local_optimiser(name, objective)

    def start(self, objective: Objective) -> RestartsState:
        if objective.batch_profile and self.fills_gpu(objective):
            return RestartsState(objective.batch_profile.batch_size, is_batched=True)
        return RestartsState(1 if self.sequential else objective.traits.descent_batch_size)

    def plan(self, state: RestartsState, effort: int) -> RestartsTask | None:
        first_index = state.planned_count
        finished_count = state.finished_count
        if first_index == self.starts or (self.sequential and first_index > finished_count):
            return None
        # At most as many as have finished, as the mean cost of a few descents is unreliable.
        start_count = min(effort * finished_count // max(state.evaluations, 1), finished_count)
        if state.is_batched:
            batch_size = get_gpu_batch_size(first_index, state.batch_size)
            group_size = max(batch_size // self.race, 1) * self.race
        else:
            group_size = max(self.race, get_descent_batch_size(first_index, state.batch_size))
        start_count = max(start_count // group_size, 1) * group_size
        start_count = min(start_count, (self.starts or UNLIMITED) - first_index)
        state.planned_count += start_count
        min_near_known_count = MIN_NEAR_KNOWN_FRACTION * (finished_count - WARMUP_STARTS)
        checks_frequently = state.near_known_count >= min_near_known_count
        return RestartsTask(first_index, start_count, state.end_points, checks_frequently)

    def work(self, task: RestartsTask, context: Context) -> RestartsTask:
        blocks = self._draw_starts(context, task.first_index, task.first_index + task.start_count)
        if self.fills_gpu(context.objective):
            self._run_descents_on_gpu(context, np.concatenate(list(blocks)))
            return replace(task, evaluations=context.spent)
        archive = None
        if self.closeness == "distance":
            archive = _EndPointArchive(context, task.end_points, self.radius)
        find_minimum: KnownMinimumFinder | None = None
        if self.stop_near_known and archive:
            find_minimum = archive.find_nearby_minimum
        elif self.stop_near_known:
            find_minimum = partial(context.find_nearby_minimum, radius=self.radius)
        if self.race > 1:
            group_size = self.race
        elif self.sequential:
            group_size = 1
        else:
            group_size = context.objective.traits.descent_batch_size
        points = itertools.chain.from_iterable(blocks)
        while starts := list(itertools.islice(points, group_size)):
            descents = self._run_descents(context, starts, find_minimum, task.checks_frequently)
            for descent in descents:
                if descent.outcome == "near_known":
                    task.near_known_count += 1
                if archive:
                    archive.add_end_point(descent)
        return replace(task, evaluations=context.spent)

    def absorb(
        self, state: RestartsState, outcome: RestartsTask, rng: np.random.Generator, log: Log
    ) -> None:
        state.finished_count += outcome.start_count
        state.evaluations += outcome.evaluations
        state.near_known_count += outcome.near_known_count
        state.end_points = outcome.end_points

    def _draw_starts(
        self, context: Context, first_index: int, stop_index: int
    ) -> Iterator[np.ndarray]:
        """Yield blocks of starts. Start k does not depend on how starts are split into tasks."""
        block_size = min(max(MAX_BLOCK_VALUES // context.objective.size, 1), MAX_BLOCK_POINTS)
        for block_start in range(first_index - first_index % block_size, stop_index, block_size):
            start_indices = range(block_start, block_start + block_size)
            rng = np.random.default_rng((*context.run_seed, block_start, STARTS_STREAM))
            points = self.first_points(context, start_indices, self.spread, self.law, rng)
            yield points[max(first_index - block_start, 0) : stop_index - block_start]

    def _draw_optimiser(self, rng: np.random.Generator) -> Optimiser:
        local = self.local
        step = self.step
        if isinstance(step, tuple):
            step = sample_log_uniform(rng, step)
        name = local if isinstance(local, str) else local[rng.integers(len(local))]
        return Optimiser(name, self.iterations, step)

    def _run_descents(
        self,
        context: Context,
        points: list[np.ndarray],
        find_known_minimum: KnownMinimumFinder | None,
        checks_frequently: bool,
    ) -> list[Descent]:
        """Descend from `points`; with `race`, halve them after each stage and finish the last."""
        optimiser = self._draw_optimiser(context.rng)
        origin = "start"
        stage_iterations = FIRST_STAGE_ITERATIONS
        while self.race > 1 and len(points) > 1:
            stage_optimiser = replace(optimiser, iterations=stage_iterations)
            descents = context.descend_all(points, stage_optimiser, [origin] * len(points))
            descents.sort(key=lambda descent: descent.loss)
            points = [descent.weights for descent in descents[: len(points) // 2]]
            origin = "race"
            stage_iterations = 2 * stage_iterations
        return context.descend_all(
            points,
            optimiser,
            [origin] * len(points),
            find_known_minimum=find_known_minimum,
            checks_frequently=checks_frequently,
        )

    def _run_descents_on_gpu(self, context: Context, points: np.ndarray) -> None:
        """Run `_run_descents` on a GPU, with each stage of all groups in one batch."""
        optimiser = self._draw_optimiser(context.rng)
        group_indices = np.arange(len(points)) // self.race
        origin = "start"
        stage_iterations = FIRST_STAGE_ITERATIONS
        while (group_sizes := np.bincount(group_indices)).max() > 1:
            stage_optimiser = replace(optimiser, iterations=stage_iterations)
            end_points = context.descend_batch(points, stage_optimiser, origin, max_tests=0)
            ranks = np.arange(len(group_indices)) - np.searchsorted(group_indices, group_indices)
            is_promoted = ranks < np.maximum(group_sizes // 2, 1)[group_indices]
            points = end_points.weights[np.lexsort((end_points.losses, group_indices))[is_promoted]]
            group_indices = group_indices[is_promoted]
            origin = "race"
            stage_iterations = 2 * stage_iterations
        max_tests = MAX_TESTS if self.stop_near_known else None
        context.descend_batch(points, optimiser, origin, max_tests=max_tests)


class _EndPointArchive:
    """The archive of closeness="distance": all distinct end points, converged or not."""

    def __init__(self, context: Context, end_points: list[Descent], radius: float | None) -> None:
        geometry = context.geometry
        self.end_points = end_points
        self.radius = radius or geometry.capture_radius
        minima = [Minimum(descent.loss, math.nan, descent.weights) for descent in end_points]
        self.minima_index = MinimaIndex(geometry, minima)

    def _find_nearby_index(self, weights: np.ndarray) -> int | None:
        return self.minima_index.find_nearby(weights, None, self.radius, len(self.minima_index))

    def find_nearby_minimum(self, weights: np.ndarray, _loss: float) -> int | None:
        """Return the minimum index of an archived end point near `weights`, or None."""
        index = self._find_nearby_index(weights)
        return None if index is None else self.end_points[index].find

    def add_end_point(self, descent: Descent) -> None:
        """Add `descent`, unless its loss is infinite or it is near an archived end point."""
        if descent.outcome == "near_known":
            return
        if self._find_nearby_index(descent.weights) is None and descent.loss < math.inf:
            self.minima_index.append(Minimum(descent.loss, math.nan, descent.weights))
            self.end_points.append(descent)
