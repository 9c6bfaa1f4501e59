"""Tests of the strategies' losses at equal evaluation budgets, independent of timing."""

import numpy as np
import pytest

import lowlands as ll
from benchmarks.cases import CASES
from helpers.problems import make_concrete_problem


def measure_median_losses(problem, evaluations):
    strategies = [ll.Restarts(), ll.Islands(), ll.Hopping()]
    results = ll.run(problem, strategies, evaluations=evaluations, repeats=10, workers=0)
    return results.runs.groupby("strategy").best_loss.median()


@pytest.mark.parametrize("strategy_class", [ll.Restarts, ll.Islands, ll.Annealing])
@pytest.mark.slow
def test_every_textbook_preset_beats_a_linear_fit_on_concrete(strategy_class):
    problem = make_concrete_problem()
    x = np.column_stack([problem.data.x, np.ones(len(problem.data.x))])
    linear_loss = np.linalg.lstsq(x, problem.data.y)[1][0] / len(x)
    for polish in (True, False):
        strategy = strategy_class.textbook(polish=polish)
        assert (
            ll.run(problem, strategy, evaluations=30_000, workers=0).best.loss < 0.7 * linear_loss
        )


@pytest.mark.parametrize(
    "make_problem",
    [make_concrete_problem, CASES["spirals"].build_problem],
    ids=["concrete", "spirals"],
)
@pytest.mark.slow
def test_islands_and_hopping_reach_lower_loss_than_restarts(make_problem):
    loss = measure_median_losses(make_problem(), 20_000)
    assert max(loss["islands"], loss["hopping"]) < loss["restarts"]


@pytest.mark.slow
def test_islands_and_hopping_are_not_much_worse_on_parity():
    loss = measure_median_losses(CASES["parity"].build_problem(), 20_000)
    assert max(loss["islands"], loss["hopping"]) < 1.15 * loss["restarts"]
