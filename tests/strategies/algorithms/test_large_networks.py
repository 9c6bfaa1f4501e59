"""Networks too large for dense BFGS, which use K-FAC, the `shake` move and truncated descents."""

import numpy as np
import pytest
from sklearn.datasets import make_classification

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import (
    make_core_strategies,
    make_friedman_problem,
    make_problem_without_holdout,
)
from lowlands.strategies.algorithms.basin_hopping import TRUNCATED_ITERATIONS


def make_large_problem():
    x, y = make_classification(300, 40, n_informative=10, n_redundant=20, random_state=0)
    return make_problem_without_holdout(x, y, (6,), 1e-3)


@pytest.mark.parametrize("budget", [13, 14, 15, 16, 17, 18, 19, 20, 5001])
def test_budget_is_respected_and_stored_losses_are_exact(budget):
    problem = make_large_problem()
    results = ll.run(problem, make_core_strategies(), evaluations=budget, workers=0)
    assert (results.runs.evaluations <= budget).all()
    for run in results.runs.dropna(subset="best_loss").itertuples():
        assert problem.loss(results.run_weights(run.run)) == run.best_loss


@pytest.mark.slow
def test_extended_search_equals_uninterrupted_search(tmp_path):
    ll.run(make_large_problem(), make_core_strategies(), evaluations=3000, workers=0, out=tmp_path)
    extended = ll.resume(tmp_path, evaluations=9000, workers=0)
    assert_same_tables(
        extended, ll.run(make_large_problem(), make_core_strategies(), evaluations=9000, workers=0)
    )


def test_shake_move_is_used_only_on_large_networks():
    def count_moves(problem):
        return ll.run(problem, evaluations=30_000, workers=0).descents.origin.value_counts()

    assert count_moves(make_large_problem()).idxmax() == "shake"
    assert "shake" not in count_moves(make_friedman_problem())


@pytest.mark.slow
def test_most_descents_are_truncated_but_the_first_converges():
    descents = ll.run(make_friedman_problem((30, 20), 3e-3), evaluations=60_000, workers=0).descents
    is_long = descents.evaluations > 4 * TRUNCATED_ITERATIONS
    assert (descents.outcome[0], is_long[0]) == ("converged", True)
    assert is_long.mean() < 0.25


@pytest.mark.slow
def test_hopping_reaches_lower_loss_than_restarts():
    runs = ll.run(
        make_large_problem(), ["restarts", "hopping"], evaluations=15_000, repeats=5, workers=0
    ).runs
    restarts, hopping = np.median(runs.best_loss.to_numpy().reshape(2, 5), axis=1)
    assert hopping < restarts
