"""The fraction of a textbook search's time that is spent in the loss kernel."""

import numpy as np

import lowlands as ll
from benchmarks.cases import CASES
from benchmarks.common import iter_available_cases, measure_call, measure_min_seconds, print_table


def main(quick: bool) -> None:
    if "concrete" not in dict(iter_available_cases()):
        return
    problem = CASES["concrete"].build_problem()
    points = problem.objective.draw(np.random.default_rng(0), 1000)
    seconds_per_loss = measure_min_seconds(problem.loss, points) / len(points)

    def measure_kernel_fraction(strategy: ll.Strategy) -> str:
        ll.run(problem, strategy, evaluations=1000, workers=0)
        budget = 100_000 if quick else 600_000
        seconds, results = measure_call(ll.run, problem, strategy, evaluations=budget, workers=0)
        # A descent's time counts as spent outside the kernel, so this is a lower bound.
        non_descent_evaluations = results.runs.evaluations[0] - results.descents.evaluations.sum()
        return f"{seconds_per_loss * non_descent_evaluations / seconds:.0%}"

    strategies = [ll.Annealing.textbook(), ll.Islands.textbook()]
    print_table(
        "Time in the loss kernel, on concrete",
        ["strategy", "fraction of time"],
        ([s.label, measure_kernel_fraction(s)] for s in strategies),
    )
