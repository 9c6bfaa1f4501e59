"""Gradient-free optimisation versus pycma and SciPy: BBOB, the double pole and per-call overhead.

Every solver is scored from the calls that the objective function recorded.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cma
import ioh
import numpy as np
from scipy import optimize

import lowlands as ll
from benchmarks.common import measure_call, print_table
from examples import double_pole

TARGET_ERRORS = 10.0 ** np.linspace(2, -8, 51)
INSTANCES = range(11, 16)  # the portfolio was tuned on instances 1 to 5
CALLS_PER_DIMENSION = 2000
EARLY_CALLS_PER_DIMENSION = 100
EPISODE_BUDGET = 5000
PYCMA_QUIET_OPTIONS = {"verbose": -9, "verb_log": 0}


class SearchFinished(BaseException):
    """Raised when the budget is exhausted or the last target is reached."""


class RecordingFunction:
    """A BBOB function that records each call's loss minus the optimum."""

    def __init__(self, function_id: int, instance: int, size: int) -> None:
        self.problem = ioh.get_problem(function_id, instance, size)
        self.optimum = self.problem.optimum.y
        self.size = size
        self.errors: list[float] = []

    def __call__(self, point: np.ndarray) -> float:
        loss = self.problem(point)
        self.errors.append(loss - self.optimum)
        return loss

    def evaluate_or_stop(self, point: np.ndarray) -> float:
        has_reached_target = self.errors and self.errors[-1] <= TARGET_ERRORS[-1]
        if has_reached_target or len(self.errors) == CALLS_PER_DIMENSION * self.size:
            raise SearchFinished
        return self(point)

    def compute_target_fraction(self, calls_per_dimension: int) -> float:
        return float((min(self.errors[: calls_per_dimension * self.size]) <= TARGET_ERRORS).mean())


def run_lowlands(strategy: str | None, function: RecordingFunction, seed: int) -> None:
    problem = ll.FunctionProblem(function, [(-5, 5)] * function.size)
    target = function.optimum + TARGET_ERRORS[-1] / 2
    budget = CALLS_PER_DIMENSION * function.size
    ll.run(problem, strategy, evaluations=budget, target_loss=target, seed=seed, workers=0)
    assert len(function.errors) <= budget


def run_pycma(function: RecordingFunction, seed: int) -> None:
    """Run IPOP-CMA-ES with its authors' settings for BBOB."""
    rng = np.random.default_rng(seed)
    options = PYCMA_QUIET_OPTIONS | {"bounds": [-5, 5], "seed": seed}
    start = partial(rng.uniform, -4, 4, function.size)
    cma.fmin2(function.evaluate_or_stop, start, 2.0, options, restarts=20)


def run_scipy(method: Callable[..., Any], function: RecordingFunction, seed: int) -> None:
    rng = np.random.default_rng(seed)
    while True:
        method(function.evaluate_or_stop, [(-5, 5)] * function.size, rng=rng)


SOLVERS: dict[str, Callable[[RecordingFunction, int], None]] = {
    "Lowlands' default": partial(run_lowlands, None),
    **{
        name: partial(run_lowlands, name)
        for name in ("cma", "differential", "restarts", "annealing")
    },
    "pycma, IPOP": run_pycma,
    "SciPy's dual annealing": partial(run_scipy, optimize.dual_annealing),
}


def _run_bbob(sizes: tuple[int, ...], instances: range) -> Iterator[list[Any]]:
    for name, solver in SOLVERS.items():
        fractions = []
        for size in sizes:
            functions = []
            for function_id, instance in itertools.product(range(1, 25), instances):
                functions.append(function := RecordingFunction(function_id, instance, size))
                with contextlib.suppress(SearchFinished):
                    solver(function, instance)
            for budget in (CALLS_PER_DIMENSION, EARLY_CALLS_PER_DIMENSION):
                reached = [function.compute_target_fraction(budget) for function in functions]
                fractions.append(np.mean(reached))
        yield [name, *fractions[::2], *fractions[1::2]]


def _solve_pole_with_pycma(seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    options = PYCMA_QUIET_OPTIONS | {
        "seed": seed,
        "maxfevals": EPISODE_BUDGET,
        "tolflatfitness": EPISODE_BUDGET,
    }
    loss = partial(double_pole.compute_episode_loss, rng=rng)
    return cma.fmin2(loss, np.zeros(double_pole.WEIGHT_COUNT), 0.5, options)[1].result.xfavorite


def _solve_pole_with_lowlands(
    problem: ll.FunctionProblem, strategy: str | None, seed: int
) -> np.ndarray:
    return ll.run(problem, strategy, evaluations=EPISODE_BUDGET, seed=seed, workers=0).best.weights


def _run_double_pole(seeds: range) -> Iterator[list[Any]]:
    policy = double_pole.policy_problem()
    solve = _solve_pole_with_lowlands
    solvers: dict[str, Callable[[int], np.ndarray]] = {
        "default, `PolicyProblem`": partial(solve, policy, None),
        "default, `FunctionProblem`": partial(solve, double_pole.function_problem(), None),
        "`differential`": partial(solve, policy, "differential"),
        "`annealing`": partial(solve, policy, "annealing"),
        "pycma's mean": _solve_pole_with_pycma,
    }
    for name, solver in solvers.items():
        survival = np.array([double_pole.survival(solver(seed)) for seed in seeds])
        yield [name, f"{np.median(survival):.1%}", f"{(survival >= 0.95).sum()} of {len(seeds)}"]


def _measure_overheads(call_count: int) -> Iterator[list[Any]]:
    """Measure per-call overhead on BBOB's rotated Rastrigin, which no solver solves."""
    function = ioh.get_problem(15, 1, 10)
    points = np.random.default_rng(0).uniform(-5, 5, (call_count, 10))
    call_seconds = measure_call(lambda: [function(point) for point in points])[0] / call_count
    problem = ll.FunctionProblem(function, [(-5, 5)] * 10)

    def measure_overhead(action: Callable[[], Any]) -> float:
        samples = []
        for _ in range(3):
            function.reset()
            samples.append(measure_call(action)[0] / function.state.evaluations - call_seconds)
        return 1e6 * float(np.median(samples))

    def measure_pycma(**extra_options: Any) -> float:
        options = PYCMA_QUIET_OPTIONS | {"seed": 1, "maxfevals": call_count} | extra_options
        search = partial(cma.fmin2, function, np.zeros(10), 2.0, options, restarts=20)
        return measure_overhead(search)

    bounded = measure_pycma(bounds=[-5, 5])
    unbounded = measure_pycma()
    for strategy in ("portfolio", "cma", "differential"):
        search = partial(ll.run, problem, strategy, evaluations=call_count, workers=0)
        overhead = measure_overhead(search)
        yield [strategy, overhead, bounded, overhead / bounded, unbounded, overhead / unbounded]


def main(quick: bool) -> None:
    header = ["strategy", "Lowlands", "pycma", "ratio", "pycma without bounds", "ratio"]
    print_table("Overhead per call in 10-D, in microseconds", header, _measure_overheads(20_000))
    header = ["solver", "median survival on re-evaluation", "runs of 95% or more"]
    seeds = range(101, 104 if quick else 116)
    print_table("The noisy double pole", header, _run_double_pole(seeds))
    sizes = (5,) if quick else (5, 10, 20)
    header = ["", *(f"{size}-D" for size in sizes), *(f"{size}-D, 100 D calls" for size in sizes)]
    instances = INSTANCES[: 1 if quick else None]
    print_table("BBOB: fraction of targets reached", header, _run_bbob(sizes, instances))
