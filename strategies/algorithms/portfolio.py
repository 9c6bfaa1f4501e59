"""An algorithm portfolio, which gives the most evaluations to recently successful methods."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from lowlands.strategies.base import Strategy
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Log, Point
from lowlands.strategies.common.settings import declare_setting
from lowlands.strategies.derivative_free.base import PopulationSearch
from lowlands.strategies.derivative_free.portfolio_methods import (
    CURVE_FIT_BUDGET_FACTOR,
    GLOBAL_CMA_METHOD,
    HILL_VALLEY_METHOD,
    METHODS,
    NICHE_METHOD,
    REFINEMENT_METHOD,
    RESTARTS_METHOD,
    MethodTask,
    is_curve_fit,
)
from lowlands.strategies.execution.context import Context
from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.workload import Traits

TIE_TOLERANCE = 1e-6  # relative to the loss scale; minima this close to the lowest count as equal
MIN_PRIORITY = 0.4  # the latest improvement adds 1; positive, so that no method is starved
FIRST_ATTEMPT_PRIORITY = 3.0  # of CMA-ES's first attempt, which solves a single-funnel function
IMPROVING_DESCENT_PRIORITY = 15.0  # of a descent from the best point that is still improving
MIN_IMPROVEMENT_IN_TOLERANCES = 1000  # tie tolerances by which that descent must improve the loss
ENUMERATION_PRIORITY = 40.0  # of descents, while they find both known and new minima
CONFIRMED_ENUMERATION_FRACTION = 0.15  # of that priority, once the lowest minimum is confirmed
# The fraction of starts that end in a known minimum, above which all minima are enumerated.
ENUMERATION_THRESHOLD = 0.2
START_COUNT_DECAY = 0.7  # applied to the start counts after each task of random starts
# Even for a slow function: a descent needs as many, and other tasks would wait.
MIN_TASK_EVALUATIONS = 200
# The limit on pending tasks. Each is planned without the others' outcomes, so the limit grows
# slowly.
INITIAL_PENDING_TASKS = 2
TASKS_PER_EXTRA_PENDING = 8
TASKS_PER_EXTRA_ATTEMPT = 64  # likewise, for each additional concurrent attempt of one method


@register_record(
    "portfolio.account",
    stored_names={
        "virtual_time": "clock",
        "started_count": "begun",
        "pending_count": "pending",
        "last_improvement_at": "gained_at",
        "suspended_searches": "waiting",
    },
)
@dataclass
class MethodStatistics:
    """The budget use and improvements of one method."""

    virtual_time: float  # its evaluations, each divided by its budget weight at the time
    started_count: int = 0  # attempts, or tasks for a method without attempts
    pending_count: int = 0  # tasks
    last_improvement_at: int = 0  # the run's evaluation count at that time
    # Attempts between two tasks.
    suspended_searches: list[PopulationSearch] = field(default_factory=list)


@register_record(
    "portfolio.state",
    stored_names={
        "start_points": "given",
        "method_statistics": "accounts",
        "loss_scale": "typical",
        "absorbed_count": "turns",
        "is_descent_improving": "is_falling",
        "confirmation_count": "confirmed",
        "decayed_start_count": "starts",
        "decayed_duplicate_count": "repeats",
        "last_new_minimum_at": "listed_at",
    },
)
@dataclass
class PortfolioState:
    """A run's best point, its estimates of the loss function, and each method's statistics."""

    start_points: list[np.ndarray]
    method_statistics: dict[str, MethodStatistics]
    best: Point = field(default_factory=Point)  # `converged` once no descent can improve it
    loss_scale: float = math.inf  # the range of the loss at random points
    evaluations: int = 0
    absorbed_count: int = 0  # tasks
    is_noisy: bool = False
    is_curve_fit: bool = False
    # Whether the last descent from the best point was still making progress.
    is_descent_improving: bool = False
    # Global attempts since the last improvement that also reached the best loss.
    confirmation_count: int = 0
    decayed_start_count: float = 0.0  # descents from random points, with exponential decay
    decayed_duplicate_count: float = 0.0  # those that ended in a known minimum
    last_new_minimum_at: int = 0  # the run's evaluation count when a descent last found one

    @property
    def tie_tolerance(self) -> float:
        """The difference below which two losses count as equal."""
        if self.best.loss == math.inf:
            return 0.0
        return TIE_TOLERANCE * max(abs(self.best.loss), min(self.loss_scale, 1.0))

    @property
    def duplicate_fraction(self) -> float:
        """The fraction of random starts that lead to a known minimum."""
        return self.decayed_duplicate_count / (self.decayed_start_count + 1)

    def compute_budget_weight(self, name: str) -> float:
        """Return the unnormalised fraction of future evaluations for the method `name`."""
        statistics = self.method_statistics[name]
        improved_at = [other.last_improvement_at for other in self.method_statistics.values()]
        recency = statistics.last_improvement_at / (max(improved_at) or 1)
        priority = MIN_PRIORITY + recency**2
        if name == GLOBAL_CMA_METHOD and statistics.started_count <= 1:
            priority *= FIRST_ATTEMPT_PRIORITY
        if METHODS[name].is_global:
            priority /= (1 + self.confirmation_count) ** 2
        if name in (RESTARTS_METHOD, HILL_VALLEY_METHOD):
            min_fraction = CONFIRMED_ENUMERATION_FRACTION if self.confirmation_count else 0.0
            max_bonus = ENUMERATION_PRIORITY * max(self.duplicate_fraction, min_fraction)
            priority += max_bonus * self.last_new_minimum_at / max(self.evaluations, 1)
        if name in (RESTARTS_METHOD, REFINEMENT_METHOD) and self.is_curve_fit:
            priority *= CURVE_FIT_BUDGET_FACTOR
        if name == REFINEMENT_METHOD and self.is_descent_improving:
            priority *= IMPROVING_DESCENT_PRIORITY
        return METHODS[name].budget_fraction * priority

    def is_method_eligible(self, name: str) -> bool:
        """Return whether the method `name` can run a task now."""
        if self.is_noisy:
            return name == GLOBAL_CMA_METHOD
        is_pending = self.method_statistics[name].pending_count > 0
        if name == REFINEMENT_METHOD and (self.best.converged or is_pending):
            return False
        return self.best.loss < math.inf or not METHODS[name].needs_best


@register_record(
    "portfolio.outcome",
    stored_names={
        "task": "turn",
        "best": "reached",
        "new_minimum_losses": "new_minima",
        "descent_count": "descents",
        "was_truncated": "was_cut",
        "hit_count": "hits",
    },
)
@dataclass
class MethodOutcome:
    """The outcome of one method's task."""

    task: MethodTask
    evaluations: int
    best: Point
    new_minimum_losses: list[float]
    descent_count: int
    was_truncated: bool  # whether the last descent ended at its evaluation limit
    hit_count: int  # descents that ended in a minimum, new or known
    is_noisy: bool


class TurnRow(NamedTuple):
    """One task of a portfolio's method."""

    method: str
    evaluations: int
    loss: float
    new_minima: int
    gained: bool


class Portfolio(Strategy):
    """An algorithm portfolio, which gives most of the budget to recently successful methods.

    Descents solve a smooth function and enumerate its minima. CMA-ES and differential evolution
    solve multimodal and ill-conditioned functions, and coordinate searches solve separable ones.
    Starts in unexplored basins find further minima that are as low as the best. On a noisy
    function, only CMA-ES runs.

    It is the default for functions. `results.table("turns")` shows how the budget was allocated.

    Example:
        >>> results = ll.run(problem, ll.Portfolio(), evaluations=20_000)
        >>> evaluations_by_method = results.table("turns").groupby("method").evaluations.sum()
    """

    kind = "portfolio"
    tables: ClassVar[Mapping[str, type]] = {"turns": TurnRow}

    polish: bool = declare_setting(False, "End the run with a descent from its best point.")

    @property
    def traits(self) -> Traits:
        """Traits of a strategy whose descents of origin "start" are an unbiased sample."""
        return Traits(independent_starts=True)

    def start(self, objective: Objective) -> PortfolioState:
        given_points = self.start_from or objective.search_space.guesses
        start_points = [objective.clip(np.array(point)) for point in given_points]
        size = objective.size
        method_statistics = {
            name: MethodStatistics(method.delay * size) for name, method in METHODS.items()
        }
        return PortfolioState(
            start_points,
            method_statistics,
            is_noisy=bool(objective.noisy),
            is_curve_fit=is_curve_fit(objective),
        )

    def plan(self, state: PortfolioState, effort: int) -> MethodTask | None:
        method_statistics = state.method_statistics
        pending_count = sum(statistics.pending_count for statistics in method_statistics.values())
        if pending_count >= INITIAL_PENDING_TASKS + state.absorbed_count // TASKS_PER_EXTRA_PENDING:
            return None
        eligible_names = filter(state.is_method_eligible, METHODS)
        name = min(eligible_names, key=lambda name: method_statistics[name].virtual_time)
        statistics = method_statistics[name]
        extra_attempts = state.absorbed_count // TASKS_PER_EXTRA_ATTEMPT
        has_attempts = METHODS[name].create_search is not None
        is_at_attempt_limit = has_attempts and statistics.pending_count > extra_attempts
        if is_at_attempt_limit and not statistics.suspended_searches:
            return None
        for other in method_statistics.values():  # an ineligible method accumulates no credit
            other.virtual_time = max(other.virtual_time, statistics.virtual_time)
        effort = max(effort, MIN_TASK_EVALUATIONS)
        collects_all_minima = state.duplicate_fraction >= ENUMERATION_THRESHOLD
        task = MethodTask(
            name,
            statistics.started_count,
            effort,
            state.evaluations,
            state.best,
            state.tie_tolerance,
            collects_all_minima,
        )
        if statistics.suspended_searches:
            task.search = statistics.suspended_searches.pop(0)
        else:
            statistics.started_count += 1
        if name in (RESTARTS_METHOD, GLOBAL_CMA_METHOD) and not task.attempt_index:
            task.start_points = state.start_points
        statistics.pending_count += 1
        statistics.virtual_time += effort / state.compute_budget_weight(name)
        return task

    def work(self, task: MethodTask, context: Context) -> MethodOutcome:
        method = METHODS[task.method]
        if method.create_search and not task.search:
            task.search = method.create_search(task, context)
            task.search.attempt_index = task.attempt_index
        if task.search or not context.is_noisy:
            method.run_task(task, context)
        descents = context.log.descents
        return MethodOutcome(
            task,
            context.spent,
            context.best_point,
            [minimum.loss for minimum in context.new_minima],
            descent_count=len(descents),
            was_truncated=descents.outcome[-1:] == ["limit"],
            hit_count=sum(minimum is not None for minimum in descents.find),
            is_noisy=context.has_detected_noise,
        )

    def absorb(
        self, state: PortfolioState, outcome: MethodOutcome, rng: np.random.Generator, log: Log
    ) -> None:
        task = outcome.task
        statistics = state.method_statistics[task.method]
        statistics.pending_count -= 1
        if task.search and not task.search.stop_reason:
            statistics.suspended_searches.append(task.search)
        if task.search and state.loss_scale == math.inf:
            state.loss_scale = task.search.initial_range or math.inf
        state.absorbed_count += 1
        state.evaluations += outcome.evaluations
        state.is_noisy |= outcome.is_noisy
        _update_minima_counts(state, outcome)
        has_improved = _record_improvement(state, outcome)
        _update_best_point(state, outcome)
        excess_evaluations = outcome.evaluations - task.evaluation_budget
        statistics.virtual_time += excess_evaluations / state.compute_budget_weight(task.method)
        new_count = len(outcome.new_minimum_losses)
        row = TurnRow(task.method, outcome.evaluations, outcome.best.loss, new_count, has_improved)
        log.add("turns", row)


def _update_minima_counts(state: PortfolioState, outcome: MethodOutcome) -> None:
    method = outcome.task.method
    if method == RESTARTS_METHOD:
        state.decayed_start_count *= START_COUNT_DECAY
        state.decayed_start_count += outcome.descent_count
        hit_count = START_COUNT_DECAY * state.decayed_duplicate_count + outcome.hit_count
        state.decayed_duplicate_count = hit_count - len(outcome.new_minimum_losses)
    if method in (RESTARTS_METHOD, HILL_VALLEY_METHOD) and outcome.new_minimum_losses:
        state.last_new_minimum_at = state.evaluations


def _record_improvement(state: PortfolioState, outcome: MethodOutcome) -> bool:
    """Credit a lower loss, or a new minimum tied with the best; return whether either occurred."""
    task = outcome.task
    is_global = METHODS[task.method].is_global
    if outcome.best.loss < state.best.loss - state.tie_tolerance:
        state.method_statistics[task.method].last_improvement_at = state.evaluations
        state.confirmation_count = 0
        return True
    max_tied_loss = state.best.loss + state.tie_tolerance
    search = task.search
    if is_global and search and search.stop_reason and search.best.loss <= max_tied_loss:
        state.confirmation_count += not state.is_noisy and state.best.converged
    if all(loss > max_tied_loss for loss in outcome.new_minimum_losses):
        return False
    if state.best.converged or not is_global:  # finding further tied minima is a local method's job
        credited_method = NICHE_METHOD if is_global else task.method
        state.method_statistics[credited_method].last_improvement_at = state.evaluations
    return True


def _update_best_point(state: PortfolioState, outcome: MethodOutcome) -> None:
    task_best = outcome.best
    is_lower = task_best.loss < state.best.loss - state.tie_tolerance
    is_tied = not is_lower and task_best.loss <= state.best.loss + state.tie_tolerance
    is_converged = not is_lower and state.best.converged
    if outcome.task.method == REFINEMENT_METHOD:
        is_converged = is_converged or ((is_lower or is_tied) and not outcome.was_truncated)
        required_loss = state.best.loss - MIN_IMPROVEMENT_IN_TOLERANCES * state.tie_tolerance
        state.is_descent_improving = outcome.was_truncated and task_best.loss < required_loss
    if task_best.loss < state.best.loss:
        state.best = replace(task_best)
    if is_converged or (is_tied and task_best.converged):
        state.best.converged = True
    if state.best.converged:
        state.method_statistics[REFINEMENT_METHOD].started_count = 0
