"""The real session, scheduler, strategies and commits, with workers on a virtual clock.

The driver's code really runs, and its CPU time advances the clock. `RayOverheads` models Ray's
costs.
"""

import heapq
import itertools
import pickle
import tempfile
import time
import types
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from ray import cloudpickle

import lowlands as ll
from lowlands.cluster.actors import CANCELLATION_POLL_SECONDS, pack_minimum
from lowlands.cluster.executor import RunResources, TaskId
from lowlands.cluster.minima_registry import PREFETCH_FACTOR
from lowlands.driver import session, startup
from lowlands.driver.executors.in_process import InProcessExecutor
from lowlands.driver.scheduler import Scheduler
from lowlands.strategies.algorithms.restarts import RestartsTask
from lowlands.strategies.common.records import Minimum, Point
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.task_result import TaskResult
from lowlands.strategies.task import TaskRequest, execute_task

# The result's wall_seconds is the task's simulated duration.
TaskFunction = Callable[[TaskRequest, RunResources], TaskResult]


class RayOverheads(NamedTuple):
    """Ray's overheads, in seconds."""

    # CPU time of one actor call, for the driver or the registry; also its latency.
    call_seconds: float
    serve_seconds: float  # per minimum, for the registry
    copy_seconds: float  # per minimum, for the worker that receives it


class SimulatedExecutor(InProcessExecutor):
    """Workers that run one task each, and a registry that serves one call at a time."""

    def __init__(
        self, worker_count: int, task_function: TaskFunction, overheads: RayOverheads
    ) -> None:
        super().__init__()
        self.worker_count = worker_count
        self.task_function = task_function
        self.overheads = overheads
        self.end_time = 0.0  # of the last run
        self.task_intervals: list[tuple[float, float]] = []  # (start time, duration) of each task
        self._clock_offset = -time.thread_time()
        self._idle_workers = list(range(worker_count))
        self._events: list[tuple[float, int, TaskId, bytes]] = []
        self._published_counts: dict[int, int] = {}
        self._cached_counts: dict[tuple[int, int], int] = {}
        self._registry_idle_time = 0.0

    def get_time(self) -> float:
        return time.thread_time() + self._clock_offset

    @property
    def has_idle_worker(self) -> bool:
        return bool(self._idle_workers)

    def compute_utilization(self, start: float, stop: float) -> float:
        """Return the fraction of time from `start` to `stop` that workers spent on tasks."""
        start_times, durations = np.array(self.task_intervals).T
        overlaps = (start_times + durations).clip(start, stop) - start_times.clip(start, stop)
        return overlaps.sum() / (self.worker_count * (stop - start))

    def open_run(self, run_index: int, resources: RunResources) -> None:
        if not self._published_counts:
            self._clock_offset = -time.thread_time()
        self._published_counts[run_index] = 0
        super().open_run(run_index, resources)

    def close_run(self, run_index: int) -> None:
        self.end_time = self.get_time()
        super().close_run(run_index)

    def _call_registry(self, call_time: float, seconds: float) -> float:
        self._registry_idle_time = max(self._registry_idle_time, call_time) + seconds
        return self._registry_idle_time

    def submit_task(self, task_id: TaskId, request: TaskRequest) -> None:
        overheads = self.overheads
        run_index, known_count = request.run_index, request.known_minima_count
        resources = self._resources_by_run[run_index]
        published_count = self._published_counts[run_index]
        if published_count < known_count:
            minima = resources.minima_index.minima[published_count : PREFETCH_FACTOR * known_count]
            packed_minima = [pack_minimum(minimum) for minimum in minima]  # takes the driver's time
            self._published_counts[run_index] += len(packed_minima)
            self._clock_offset += overheads.call_seconds
            self._call_registry(self.get_time(), overheads.call_seconds)
        cloudpickle.dumps(request)
        send_time = self.get_time() + overheads.call_seconds
        worker = self._idle_workers.pop()
        start_time = send_time + overheads.call_seconds
        missing_count = known_count - self._cached_counts.get((worker, run_index), 0)
        if missing_count > 0:
            self._cached_counts[worker, run_index] = known_count
            fetch_seconds = overheads.call_seconds + missing_count * overheads.serve_seconds
            start_time = self._call_registry(send_time, fetch_seconds)
            start_time += 2 * overheads.call_seconds + missing_count * overheads.copy_seconds
        task_result = self.task_function(request, resources)
        self.task_intervals.append((start_time, task_result.wall_seconds))
        poll_count = task_result.wall_seconds // CANCELLATION_POLL_SECONDS
        self._call_registry(send_time, poll_count * overheads.call_seconds)
        end_time = start_time + task_result.wall_seconds + 2 * poll_count * overheads.call_seconds
        heapq.heappush(self._events, (end_time, worker, task_id, pickle.dumps(task_result)))
        # Exclude the worker's time from the driver's clock.
        self._clock_offset = send_time - time.thread_time()

    def wait_for_results(self, is_cancelled: Callable[[], bool]) -> list[Any]:
        end_time, worker, task_id, task_result = heapq.heappop(self._events)
        self._clock_offset += max(end_time - self.get_time(), 0)
        self._idle_workers.append(worker)
        return [(task_id, pickle.loads(task_result))]


def simulate_experiment(
    executor: SimulatedExecutor, problem: Any, strategy: Any, **settings: Any
) -> Any:
    """Run an experiment on `executor`, committing to a temporary directory."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(startup, "InProcessExecutor", return_value=executor),
        mock.patch.multiple(
            session,
            Scheduler=partial(Scheduler, clock=executor.get_time),
            time=types.SimpleNamespace(monotonic=executor.get_time),
        ),
    ):
        return ll.run(problem, strategy, workers=0, out=directory, **settings)


def execute_with_limits(request: TaskRequest, resources: RunResources, **limits: Any) -> TaskResult:
    """Execute `request` in this process, with `limits` replacing fields of its `TaskLimits`."""
    request = replace(request, limits=replace(request.limits, **limits))
    return execute_task(
        request, resources.objective, resources.workload, resources.minima_index, lambda: False
    )


class RecordedTasks:
    """Real tasks of one run, each computed once and cached.

    The task that takes the total CPU time past `seconds` reaches the target, so the first executor
    must have one worker.
    """

    def __init__(self, seconds: float) -> None:
        self.remaining_seconds = seconds
        self.task_results: list[TaskResult] = []

    def __call__(self, request: TaskRequest, resources: RunResources) -> TaskResult:
        task_index = request.seed[2] - 1
        if task_index == len(self.task_results) and self.remaining_seconds > 0:
            task_result = execute_with_limits(request, resources, pause_after_seconds=np.inf)
            task_result.wall_seconds = task_result.cpu_seconds
            self.remaining_seconds -= task_result.cpu_seconds
            task_result.stop_reason = (
                StopReason.TARGET_LOSS if self.remaining_seconds <= 0 else None
            )
            self.task_results.append(task_result)
        # A later task is never absorbed, and only occupies a worker.
        return self.task_results[min(task_index, len(self.task_results) - 1)]


class SyntheticTasks:
    """Synthetic task results, for workloads too large to compute here.

    Descent costs and the fraction of new minima come from a real run's `results`.
    """

    def __init__(self, results: Any, seconds_per_evaluation: float) -> None:
        self.descent_costs = results.descents.evaluations.to_numpy()[:-1]
        self.losses = results.minima.loss.to_numpy()
        self.new_minimum_fraction = len(self.losses) / len(self.descent_costs)
        generation_count = max(len(results.generations), 1)
        self.descents_per_generation = round(len(self.descent_costs) / generation_count)
        self.seconds_per_evaluation = seconds_per_evaluation
        self.rng = np.random.default_rng(0)

    def __call__(self, request: TaskRequest, resources: RunResources) -> TaskResult:
        task = request.task
        size = resources.objective.size
        task_result = TaskResult(best=Point(1.0, np.zeros(size), True))
        for descent_count in itertools.count(1):
            self._add_descent(task_result, request.known_minima_count, size)
            if isinstance(task, RestartsTask):
                if descent_count == task.start_count:
                    task_result.outcome = replace(task, evaluations=task_result.evaluations)
                    break
            elif descent_count % self.descents_per_generation == 0:
                completed_count = descent_count // self.descents_per_generation
                generation = task.subpopulation.generation + completed_count
                task_result.log.generation(task.subpopulation.index, generation, 1.0, 1.0)
                if task_result.evaluations >= task.effort:
                    task_result.outcome = replace(task.subpopulation, generation=generation)
                    task_result.outcome.epoch_evaluations = task_result.evaluations
                    task_result.outcome.set_point(np.zeros(size), self.rng.random())
                    break
        seconds = task_result.evaluations * self.seconds_per_evaluation
        max_seconds = request.limits.max_seconds
        task_result.stop_reason = StopReason.SECONDS if seconds > max_seconds else None
        task_result.wall_seconds = task_result.cpu_seconds = max(min(seconds, max_seconds), 0)
        return task_result

    def _add_descent(self, task_result: TaskResult, known_minima_count: int, size: int) -> None:
        rng = self.rng
        cost = int(self.descent_costs[rng.integers(len(self.descent_costs))])
        loss = self.losses[rng.integers(len(self.losses))] * rng.uniform(0.95, 1.05)
        minimum_index = None
        if rng.random() < self.new_minimum_fraction:
            minimum_index = known_minima_count + len(task_result.new_minima)
            task_result.new_minima.append(Minimum(loss, 0.0, rng.standard_normal(size)))
        task_result.log.descents.append(
            origin="start",
            outcome="converged",
            loss=loss,
            gradient_norm=0.0,
            evaluations=cost,
            find=minimum_index,
            message=None,
        )
        task_result.evaluations += cost
