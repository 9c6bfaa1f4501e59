"""The fraction of global minima found on the CEC 2013 niching functions."""

from collections.abc import Iterator
from typing import Any

import ioh
import numpy as np

import lowlands as ll
from benchmarks.common import print_table

DIMENSIONS = [1, 1, 1, 2, 2, 2, 2, 3, 3, 2, 2, 2, 2, 3, 3, 5, 5, 10, 10, 20]
BUDGETS = [50_000] * 5 + [200_000] * 2 + [400_000] * 2 + [200_000] * 4 + [400_000] * 7
ACCURACY = 1e-4
SEEDS = range(11, 14)  # the portfolio was tuned on seed 0


def measure_peak_ratio(function_id: int, strategy: str | None, seed: int) -> float:
    """Compute the competition's peak ratio from the `minima` table of one run."""
    dimension = DIMENSIONS[function_id - 1]
    function = ioh.get_problem(1100 + function_id, 1, dimension, ioh.ProblemClass.CEC2013)
    bounds = list(zip(function.bounds.lb, function.bounds.ub, strict=True))
    problem = ll.FunctionProblem(lambda point: -function(point), bounds)
    results = ll.run(problem, strategy, evaluations=BUDGETS[function_id - 1], seed=seed, workers=0)
    assert function.state.evaluations <= BUDGETS[function_id - 1]
    peaks: list[np.ndarray] = []
    for point in map(results.weights, results.minima.minimum):
        if function(point) < function.optimum.y - ACCURACY:
            break
        if all(np.linalg.norm(point - peak) > function.rho for peak in peaks):
            peaks.append(point)
    return min(len(peaks) / function.n_optima, 1.0)


def _measure_peak_ratios(seeds: range) -> Iterator[list[Any]]:
    for strategy, strategy_seeds in ((None, seeds), ("restarts", seeds[:1])):
        ratios = [
            np.mean([measure_peak_ratio(k, strategy, seed) for seed in strategy_seeds])
            for k in range(1, 21)
        ]
        yield [strategy or "the default", np.mean(ratios), *ratios]


def main(quick: bool) -> None:
    header = ["", "mean", *map(str, range(1, 21))]
    seeds = SEEDS[: 1 if quick else None]
    print_table("CEC 2013 niching: peak ratios", header, _measure_peak_ratios(seeds))
