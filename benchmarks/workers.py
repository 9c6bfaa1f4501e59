"""Two Ray workers versus one process, simulations of many workers, and their validation."""

import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import lowlands as ll
from benchmarks.cases import CASES
from benchmarks.common import make_friedman_data, measure_call, print_table
from benchmarks.loopback import start_loopback_cluster
from benchmarks.simulation import (
    RayOverheads,
    RecordedTasks,
    SimulatedExecutor,
    SyntheticTasks,
    execute_with_limits,
    simulate_experiment,
)
from lowlands.cluster import connection
from lowlands.cluster.actors import RegistryActor, pack_minimum, unpack_minimum
from lowlands.cluster.executor import RunResources
from lowlands.cluster.ray_executor import RayExecutor
from lowlands.strategies.common.records import Minimum
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.task_result import TaskResult
from lowlands.strategies.minima.index import MinimaIndex
from lowlands.strategies.task import TaskRequest

ACTOR_COUNT = 32  # for the validation, on two worker nodes; they use about 10 GB
SLEEP_SECONDS = 0.05  # duration of one call of the validation's objective
CALLS_PER_TASK = 4


def _make_problem(row_count: int) -> Any:
    return ll.NetworkProblem(*make_friedman_data(row_count, 8), weight_decay=1e-5, holdout=0)


def _measure_two_workers(problem: Any, seconds: float) -> Iterator[list[Any]]:
    """Measure the speedup of two workers, as the median of three rounds.

    The machine's limit is the speedup of two threads that only compute gradients.
    """
    ll.run(problem, "hopping", seconds=0.5, workers=2)
    evaluations = int(seconds / problem.objective.evaluation_seconds)
    points = np.zeros((2000, problem.size))

    def compute_gradients(_: int) -> None:
        for _ in range(evaluations // len(points) // 4):
            problem.objective.compute_gradients(points)

    for kind in ("hopping", "restarts"):
        measure_search = partial(measure_call, ll.run, problem, kind, evaluations=evaluations)
        samples = []
        for _ in range(3):
            in_process_seconds, _ = measure_search(workers=0)
            ray_seconds, _ = measure_search(workers=2)
            with ThreadPoolExecutor(2) as threads:
                one_thread_seconds, _ = measure_call(compute_gradients, 0)
                two_thread_seconds, _ = measure_call(
                    lambda: list(threads.map(compute_gradients, range(2)))
                )
            max_speedup = 2 * one_thread_seconds / two_thread_seconds
            samples.append([in_process_seconds, in_process_seconds / ray_seconds, max_speedup])
        yield [kind, *np.median(samples, axis=0).tolist()]


def _measure_ray_overheads(problem: Any) -> RayOverheads:
    """Measure real actor calls, made as the executor makes them, and the copying of minima."""
    import ray

    connection.connect_to_ray(None)
    actor = ray.remote(RegistryActor).options(num_cpus=0, enable_task_events=False).remote()
    ray.get(actor.open_run.remote(0))
    call_count = 1000
    start_time = time.process_time()
    for _ in range(call_count):
        actor.is_run_active.remote(bytes(3000), 0).future().result()
    call_seconds = (time.process_time() - start_time) / call_count
    rng = np.random.default_rng(0)
    packed = [
        pack_minimum(Minimum(rng.random(), 0.0, rng.random(problem.size)))
        for _ in range(call_count)
    ]
    ray.get(actor.append_minima.remote(0, pickle.dumps(packed)))
    serve_seconds = min(
        measure_call(lambda: ray.get(actor.get_minima_slice.remote(0, 0, call_count)))[0]
        for _ in range(5)
    )
    minima = map(unpack_minimum, packed)
    copy_seconds, _ = measure_call(MinimaIndex, problem.distance_metric, minima)
    return RayOverheads(call_seconds, serve_seconds / call_count, copy_seconds / call_count)


def _simulate_time_to_target(
    problem: Any, seconds: float, overheads: RayOverheads
) -> Iterator[list[Any]]:
    recorded_tasks = RecordedTasks(seconds)
    times = []
    for worker_count in (1, 2, 16, 64):
        ray_overheads = overheads if worker_count > 1 else RayOverheads(0, 0, 0)
        executor = SimulatedExecutor(worker_count, recorded_tasks, ray_overheads)
        results = simulate_experiment(executor, problem, "hopping", evaluations=10**12)
        times.append(executor.end_time)
        chain_count = results.generations.island.nunique()
        yield [worker_count, executor.end_time, times[0] / executor.end_time, chain_count]


def _format_utilization(results: Any, executor: SimulatedExecutor) -> list[str]:
    """Format the overall utilisation (recorded work only), and that of the last third."""
    end_time = executor.end_time
    overall = results.runs.cpu_seconds.sum() / (executor.worker_count * end_time)
    last_third = executor.compute_utilization(2 / 3 * end_time, end_time)
    return [f"{overall:.0%}", f"{last_third:.0%}"]


def _simulate_thousand_workers(seconds: float, overheads: RayOverheads) -> Iterator[list[Any]]:
    large_problem = _make_problem(100_000)
    runs = ll.run(large_problem, "restarts", evaluations=500, workers=0).runs
    seconds_per_evaluation = runs.cpu_seconds[0] / runs.evaluations[0]
    for name, strategy in {"the default search": ll.Hopping(), "restarts": ll.Restarts()}.items():
        sample = ll.run(_make_problem(1000), strategy.kind, evaluations=300_000, workers=0)
        tasks = SyntheticTasks(sample, seconds_per_evaluation)
        executor = SimulatedExecutor(1000, tasks, overheads)
        results = simulate_experiment(executor, large_problem, strategy, seconds=seconds)
        yield [name, *_format_utilization(results, executor)]


class SequentialCallStrategy(ll.Strategy):
    """A strategy that evaluates random points one at a time.

    It is at module level because the pickle of a local class would include the enclosing function's
    variables and their imports.
    """

    def start(self, objective: Any) -> None:
        return None

    def plan(self, state: None, effort: int) -> int:
        return CALLS_PER_TASK

    def work(self, task: int, context: Any) -> None:
        # One point per call, so that no evaluation is dispatched to another worker.
        for _ in range(context.rng.integers(1, 2 * task)):
            context.losses(context.objective.draw(context.rng, 1))

    def absorb(self, state: None, outcome: None, rng: Any, log: Any) -> None:
        pass


def _compare_with_real_actors(address: str, seconds: float, overheads: RayOverheads) -> None:
    """Print the utilisation of real actors, and of the same number of simulated ones."""

    def make_problem(sleep_seconds: float) -> Any:
        def compute_loss(x: np.ndarray) -> float:
            time.sleep(sleep_seconds)
            return float(x @ x)

        return ll.FunctionProblem(
            compute_loss, [(-1, 1)] * 2, call_seconds=SLEEP_SECONDS, noisy=False
        )

    def simulate_task(request: TaskRequest, resources: RunResources) -> TaskResult:
        call_count = max(int(request.limits.max_seconds / SLEEP_SECONDS), 0) + 1
        budget = min(request.limits.evaluation_budget, call_count)
        task_result = execute_with_limits(
            request, resources, evaluation_budget=budget, max_seconds=np.inf
        )
        task_result.wall_seconds = task_result.cpu_seconds + task_result.evaluations * SLEEP_SECONDS
        task_result.stop_reason = task_result.stop_reason and StopReason.SECONDS
        return task_result

    original_init = RayExecutor.__init__

    def init_and_wait_for_actors(executor: RayExecutor, *arguments: Any) -> None:
        original_init(executor, *arguments)
        while executor.worker_count < ACTOR_COUNT:
            executor.wait_for_results(lambda: False)

    RayExecutor.__init__ = init_and_wait_for_actors  # type: ignore[method-assign, assignment]
    strategy = SequentialCallStrategy(polish=False)
    real = ll.run(
        make_problem(SLEEP_SECONDS), strategy, seconds=seconds, workers=ACTOR_COUNT, address=address
    )
    executor = SimulatedExecutor(ACTOR_COUNT, simulate_task, overheads)
    simulated = simulate_experiment(executor, make_problem(0), strategy, seconds=seconds)
    call_counts = [results.runs.evaluations[0] for results in (real, simulated)]
    row = [f"{count * SLEEP_SECONDS / (ACTOR_COUNT * seconds):.1%}" for count in call_counts]
    title = f"Utilisation of {ACTOR_COUNT} workers over {seconds} s, with an objective that sleeps"
    print_table(title, ["real actors on loopback", "simulated"], [row])


def validate_simulation(seconds: float, overheads: RayOverheads) -> None:
    """Run the validation in a subprocess: one process cannot use both local Ray and a cluster."""
    with start_loopback_cluster(cpus=ACTOR_COUNT // 2) as cluster:
        arguments = map(str, (cluster.address, seconds, *overheads))
        command = [sys.executable, "-m", "benchmarks.workers", *arguments]
        subprocess.run(command, env=cluster.env, check=True, timeout=300)


def main(quick: bool) -> None:
    problem = _make_problem(1000)
    header = ["strategy", "in-process, s", "speedup with two workers", "hardware limit"]
    print_table("Two Ray workers", header, _measure_two_workers(problem, 1 if quick else 4))
    overheads = _measure_ray_overheads(problem)
    connection.disconnect_from_ray()
    header = ["actor call", "serving a minimum", "copying a minimum"]
    print_table("Ray's overheads, in microseconds", header, [[1e6 * cost for cost in overheads]])
    header = ["workers", "seconds", "speedup", "chains"]
    spirals = CASES["deep-spirals"].build_problem()
    rows = _simulate_time_to_target(spirals, 10 if quick else 60, overheads)
    print_table("Simulated time to the target of the default search", header, rows)
    seconds = 30 if quick else 500
    title = f"Simulated utilisation of 1,000 workers over {seconds} s"
    header = ["experiment", "overall", "last third"]
    print_table(title, header, _simulate_thousand_workers(seconds, overheads))
    validate_simulation(4 if quick else 20, overheads)


if __name__ == "__main__":
    overheads = RayOverheads(*map(float, sys.argv[3:]))
    _compare_with_real_actors(sys.argv[1], float(sys.argv[2]), overheads)
