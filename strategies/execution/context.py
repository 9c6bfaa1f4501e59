"""A task's only access to the loss: it counts and records evaluations, and stops the task."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.records import Descent, EndPoints, Minimum, Point
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution import optimiser_execution
from lowlands.strategies.execution.budget import UNLIMITED, TaskLimits, is_never_cancelled
from lowlands.strategies.execution.descent_dispatcher import DescentDispatcher, DescentOptions
from lowlands.strategies.execution.evaluator import BudgetedEvaluator
from lowlands.strategies.execution.local_search import (
    AUTO_OPTIMISER,
    KnownMinimumFinder,
    LocalSearchRunner,
)
from lowlands.strategies.execution.optimiser_loop import (
    EarlyStoppingCriteria,
    OptimiserLoop,
)
from lowlands.strategies.execution.replay import TaskCheckpoint
from lowlands.strategies.execution.task_result import TaskResult
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.local.state import OptimiserState
from lowlands.strategies.minima.classification import Contraction
from lowlands.strategies.minima.index import MinimaIndex
from lowlands.strategies.minima.network_distance import create_distance_metric
from lowlands.strategies.minima.task_view import TaskMinimaView
from lowlands.strategies.numdiff.hessian import MAX_FULL_HESSIAN_SIZE
from lowlands.strategies.objectives.base import Objective

TYPICAL_DESCENT_MAX_CALLS = 4000  # limits the gradient count where finite differences are expensive
TYPICAL_DESCENT_MIN_GRADIENTS = 30
# Plus two per weight: enough for most descents of a smooth function.
TYPICAL_DESCENT_GRADIENTS = 100
MAX_TESTS = 128  # per GPU batch, as each test takes about 0.5 ms in Python


class Context:
    """The interface that `Strategy.work` receives. Lowlands creates one for each task.

    When the task's budget is exhausted, the method that would exceed it terminates the task.

    Args:
        objective: The loss function.
        rng: The task's random number generator.
        limits: The limits that stop the task.
        known_minima: The run's minima index, and its length when the task was planned.
        is_cancelled: Returns whether the task should stop now.
        seed: The experiment's seed, the run's index, and then the task's own entries.
        task_checkpoint: The checkpoint to resume from, if the task has run before.

    Attributes:
        objective: The loss function, for its `size`, `bounds`, `draw`, `nudge` and `clip`.
        geometry: Distances between points, up to a network's symmetries.
        rng: The only source of randomness that keeps the tables reproducible from the seed.
        log: Collects rows for the tables.
        is_noisy: Whether noise is declared, or was detected before this task was planned.

    Example:
        >>> def work(self, task, context):
        ...     start = context.objective.draw(context.rng, 1)[0]
        ...     return context.descend(start).weights
    """

    def __init__(
        self,
        objective: Objective,
        rng: np.random.Generator,
        limits: TaskLimits,
        known_minima: tuple[MinimaIndex, int] | None = None,
        is_cancelled: Callable[[], bool] = is_never_cancelled,
        seed: Sequence[int] = (),
        task_checkpoint: TaskCheckpoint | None = None,
    ) -> None:
        self.minima_view = TaskMinimaView(
            *(known_minima or (MinimaIndex(create_distance_metric(objective)), 0))
        )
        self.objective = objective
        self.geometry = self.minima_view.distance_metric
        self.rng = rng
        self.run_seed = seed[:2]
        self.is_noisy = limits.noise_policy.is_noisy
        # For the code that executes tasks. A strategy uses the methods and properties below.
        self.evaluator = BudgetedEvaluator(objective, limits, is_cancelled, task_checkpoint, seed)
        self.log = self.evaluator.log
        local_search = LocalSearchRunner(self.evaluator, rng, self.minima_view)
        self._dispatcher = DescentDispatcher(local_search, self.minima_view)

    @property
    def spent(self) -> int:
        """The number of evaluations that the task has used so far."""
        return self.evaluator.budget.evaluation_count

    @property
    def best_point(self) -> Point:
        """The task's best point so far, with its `loss` and `weights`; at first the loss is inf."""
        return self.evaluator.history.best

    @property
    def new_minima(self) -> list[Minimum]:
        """The minima that the task has found, and that were unknown when it was planned."""
        return self.minima_view.new_minima

    @property
    def has_detected_noise(self) -> bool:
        """Whether `is_noisy` is true, or the task has detected noise since it started."""
        return self.evaluator.noise_monitor.is_noisy

    @property
    def typical_descent_cost(self) -> int:
        """The evaluations that suffice to run and classify most descents of a smooth loss."""
        size = self.objective.size
        gradient_cost = self.objective.traits.costs.gradient
        descent_cost = min(
            (TYPICAL_DESCENT_GRADIENTS + 2 * size) * gradient_cost,
            max(TYPICAL_DESCENT_MIN_GRADIENTS * gradient_cost, TYPICAL_DESCENT_MAX_CALLS),
        )
        return int(descent_cost) + 20 * size + 2 * min(size, MAX_FULL_HESSIAN_SIZE) ** 2

    def get_lowest_minima(self, count: int) -> list[Minimum]:
        """Return the lowest minima that were known when the task was planned, or found in it.

        Args:
            count: The maximum number of minima.

        Returns:
            The minima, each with a `loss` and `weights`, in ascending order of loss.

        Example:
            >>> elites = [minimum.weights for minimum in context.get_lowest_minima(5)]
        """
        return self.minima_view.get_lowest(count)

    def finalize_result(self, stop_reason: StopReason | None = None) -> TaskResult:
        """Return the task's records and totals. Lowlands calls this when the task ends.

        Args:
            stop_reason: The reason why the task stopped early, if it did.

        Example:
            >>> evaluations = context.finalize_result().evaluations
        """
        task_result = self.evaluator.build_result(stop_reason)
        task_result.new_minima = self.new_minima
        return task_result

    def raise_if_stopped(self) -> None:
        """Terminate the task if its time budget is exhausted or it has been cancelled.

        Evaluations check this too, so only a long computation without them needs to call it.

        Example:
            >>> context.raise_if_stopped()
        """
        self.evaluator.stop_condition.raise_if_stopped(may_pause=False)

    def add_driver_time(self, cpu_seconds: float, wall_seconds: float) -> None:
        """Add time that the strategy spent on this task in `plan` or `absorb` to the task's time.

        Call it before the first evaluation, so that a resumed task does not add the time twice.

        Args:
            cpu_seconds: The CPU time.
            wall_seconds: The wall time.

        Example:
            >>> context.add_driver_time(cpu_seconds=0.02, wall_seconds=0.03)
        """
        if not self.evaluator.replay_log.is_replaying:
            self.evaluator.timer.add_time(cpu_seconds, wall_seconds)

    def charge_evaluations(self, evaluations: float) -> None:
        """Charge the budget for work on the training samples that bypasses the context.

        Args:
            evaluations: The cost in passes over the samples, which is rounded up.

        Example:
            >>> context.charge_evaluations(2 * len(points))
            >>> losses, gradients = context.objective.compute_gradients(points)
        """
        self.evaluator.charge_evaluations(evaluations)

    def charge_and_evaluate(
        self, compute: Callable[[np.ndarray], np.ndarray], points: np.ndarray, cost: int
    ) -> np.ndarray:
        """Charge for a computation other than the loss, and store its result in checkpoints.

        Args:
            compute: A pure function of `points`. A resumed task does not call it again.
            points: The argument of `compute`.
            cost: The evaluations to charge.

        Returns:
            `compute(points)`.

        Example:
            >>> def compute_gradients(points):
            ...     return context.objective.compute_gradients(points)[1]
            >>> gradients = context.charge_and_evaluate(compute_gradients, points, 2 * len(points))
        """
        return self.evaluator.charge_and_evaluate(compute, points, cost)

    def losses(self, points: np.ndarray, common: bool = False) -> np.ndarray:
        """Evaluate `points`, and record the best one for the run.

        Args:
            points: (k, size), inside the bounds.
            common: Use common random numbers for all points, which ranks them more reliably. It has
                no effect on a function that takes no generator, or is vectorized.

        Returns:
            (k,) losses, which are infinite where the evaluation fails.

        Example:
            >>> best = points[context.losses(points).argmin()]
        """
        return self.evaluator.evaluate_losses(points, common)

    def detect_noise(self, point: np.ndarray, loss: float) -> bool:
        """Evaluate `point` again to test for noise, unless noise is already known.

        Args:
            point: (size,) weights.
            loss: The result of an earlier evaluation of `point`.

        Returns:
            The updated `has_detected_noise`.

        Example:
            >>> losses = context.losses(points)
            >>> context.detect_noise(points[0], losses[0])
            False
        """
        return self.evaluator.reevaluate_point(Point(loss, point))

    def recommend(self, point: np.ndarray) -> None:
        """Report the strategy's current estimate of the best point, which need not be evaluated.

        Under noise, the run compares a task's last few recommendations with its best point by
        re-evaluation. Otherwise this has no effect.

        Args:
            point: (size,), such as the mean of a distribution.

        Example:
            >>> elites = points[context.losses(points).argsort()[:2]]
            >>> context.recommend(elites.mean(axis=0))
        """
        if self.evaluator.noise_monitor.is_noisy:
            self.log.recommend(point)

    def descend(
        self,
        start: np.ndarray,
        optimiser: Optimiser = AUTO_OPTIMISER,
        origin: str = "start",
        *,
        find_known_minimum: KnownMinimumFinder | None = None,
        loss_threshold: float = math.inf,
        pinned: np.ndarray | None = None,
        max_evaluations: int | None = None,
        contraction: Contraction | None = None,
    ) -> Descent:
        """Run one descent from `start`, and record it and its minimum.

        Args:
            start: (size,) weights.
            optimiser: The local optimiser; by default the best for the problem.
            origin: The source of `start`, for the table `descents`.
            find_known_minimum: A callback such as `find_nearby_minimum`. The descent stops when it
                returns the index of a known minimum.
            loss_threshold: Stop early once the rate of progress shows that the loss will stay above
                this value.
            pinned: (size,) mask of the weights that are fixed at zero.
            max_evaluations: The limit on the descent and its classification, raised to at least a
                tenth of `typical_descent_cost`.
            contraction: A population's evidence that `start` is a minimum, for the classification.

        Returns:
            The end point and the outcome.

        Example:
            >>> end = context.descend(start, ll.Optimiser("bfgs"), "mutation")
        """
        options = DescentOptions(
            optimiser,
            loss_threshold,
            find_known_minimum=find_known_minimum,
            contraction=contraction,
        )
        evaluation_cap: AbstractContextManager[None] = nullcontext()
        if max_evaluations:
            max_evaluations = max(max_evaluations, self.typical_descent_cost // 10)
            evaluation_cap = self.evaluator.budget.limit_evaluations(max_evaluations)
        with evaluation_cap:
            (descent,) = self._dispatcher.run_descent_list([start], [origin], [pinned], options)
        return descent

    def descend_all(
        self,
        starts: Sequence[np.ndarray] | np.ndarray,
        optimiser: Optimiser,
        origins: Sequence[str],
        *,
        find_known_minimum: KnownMinimumFinder | None = None,
        loss_threshold: float = math.inf,
        pinned: Sequence[np.ndarray | None] | None = None,
        checks_frequently: bool = True,
        known_loss: float = math.nan,
    ) -> list[Descent]:
        """Run `descend` for each of `starts`, in batches where the objective benefits.

        Args:
            starts: (k, size) weights.
            optimiser: The local optimiser.
            origins: The source of each start.
            find_known_minimum: As in `descend`.
            loss_threshold: As in `descend`.
            pinned: For each start, as in `descend`.
            checks_frequently: Whether to call `find_known_minimum` frequently, which saves time
                while it stops many descents.
            known_loss: Stop a descent that is converging to this loss.

        Returns:
            The result of each descent, in the order of `starts`.

        Example:
            >>> ends = context.descend_all(points, ll.Optimiser(), ["start"] * len(points))
        """
        options = DescentOptions(
            optimiser, loss_threshold, known_loss, find_known_minimum, checks_frequently
        )
        return self._dispatcher.run_descent_list(starts, origins, pinned, options)

    def descend_batch(
        self,
        starts: np.ndarray,
        optimiser: Optimiser,
        origins: str | Sequence[str],
        *,
        loss_threshold: float = math.inf,
        pinned: np.ndarray | None = None,
        known_loss: float = math.nan,
        max_tests: int | None = MAX_TESTS,
    ) -> EndPoints:
        """Run `descend_all` with arrays as input and output, as needed to saturate a GPU.

        Args:
            starts: (k, size) weights.
            optimiser: The local optimiser.
            origins: The source of each start, or one string for all of them.
            loss_threshold: As in `descend`.
            pinned: (k, size) mask of the weights that are fixed at zero.
            known_loss: As in `descend_all`.
            max_tests: On a GPU, the maximum number of end points per batch that are tested as new
                minima, after those at known minima are counted as hits. None tests all, as on a
                CPU.

        Returns:
            The arrays `weights`, `losses`, `outcomes` and `minimum_indices`, in the order of
            `starts`.

        Example:
            >>> ends = context.descend_batch(points, ll.Optimiser(), "start")
            >>> best = ends.weights[ends.losses.argmin()]
        """
        starts = np.ascontiguousarray(starts, float)
        origins = [origins] * len(starts) if isinstance(origins, str) else origins
        pinned = None if pinned is None else np.asarray(pinned, bool)
        options = DescentOptions(optimiser, loss_threshold, known_loss)
        return self._dispatcher.run_descent_array(starts, origins, pinned, options, max_tests)

    def find_nearby_minimum(
        self, weights: np.ndarray, loss: float, radius: float | None = None
    ) -> int | None:
        """Find a known minimum of this run to which `weights` would probably converge.

        Args:
            weights: The point.
            loss: The loss at `weights`; minima with a higher loss are ignored.
            radius: The maximum relative distance; by default the problem's own.

        Returns:
            The index of the minimum in the run's list, or None.

        Example:
            >>> end = context.descend(start, find_known_minimum=context.find_nearby_minimum)
        """
        return self.minima_view.find_nearby(weights, loss, radius or self.geometry.capture_radius)

    def run_optimiser(self, optimiser_state: OptimiserState) -> None:
        """Run a compiled optimiser to completion, without adding a row to `descents`.

        Args:
            optimiser_state: The state from `Optimiser.start`. It holds the result afterwards.

        Example:
            >>> state = ll.Optimiser("walk").start(context.objective, start, context.rng)
            >>> context.run_optimiser(state)
        """
        criteria = EarlyStoppingCriteria(first_check_iteration=UNLIMITED)
        loop = OptimiserLoop([optimiser_state], criteria, self.evaluator)
        if stop_reason := loop.run_optimisers():
            raise TaskTerminated(stop_reason)

    def run_auxiliary_optimiser(self, optimiser_state: OptimiserState) -> np.ndarray:
        """Run a short optimisation of a modified loss, and record only its cost.

        Args:
            optimiser_state: The state from `Optimiser.start`, such as one with a proximal term.

        Returns:
            (size,) the final point.

        Example:
            >>> state = ll.Optimiser("bfgs").start(context.objective, start, context.rng)
            >>> state.set_proximal_term(start / np.linalg.norm(start), 0.1)
            >>> point = context.run_auxiliary_optimiser(state)
        """
        return optimiser_execution.run_auxiliary_optimiser(self.evaluator, optimiser_state)
