import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import rosen

import lowlands as ll
from helpers.problems import make_core_strategies, make_friedman_problem, make_xor_problem
from lowlands.analysis.comparison import statistics
from lowlands.analysis.comparison.comparison import _summarize_runs
from lowlands.analysis.comparison.problem_ranking import ProblemRanking
from lowlands.settings import BenchmarkSettings


def run_search(strategies, problem=None, **settings):
    return ll.run(problem or make_friedman_problem((5,)), strategies, workers=0, **settings)


def test_rank_tests_match_worked_examples():
    low, high = np.arange(5.0), np.arange(5.0) + 10
    assert statistics.run_mann_whitney_test(low, high) == pytest.approx(2 / 252)
    assert statistics.run_mann_whitney_test(np.zeros(3), np.ones(3)) == pytest.approx(2 / 20)
    assert statistics.run_mann_whitney_test(np.zeros(1), np.ones(9)) == pytest.approx(2 / 10)
    assert statistics.compute_vargha_delaney_a(
        np.array([1, 2, 4]), np.array([2, 3])
    ) == pytest.approx(3.5 / 6)
    assert statistics.apply_holm_correction(
        np.array([0.04, 0.01, 0.03, 0.005]), 4
    ) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert [statistics.compute_min_repeats(pairs) for pairs in (1, 6, 15)] == [4, 5, 6]
    assert statistics.estimate_required_repeats(0.75, 1) == math.ceil(2.8016**2 / (6 * 0.25**2))
    assert statistics.compute_median_interval(np.arange(101.0)) == pytest.approx((40, 60), abs=1)
    assert list(statistics.merge_ties(np.array([1.06, 2, 1, 1.12, np.inf]), np.full(5, 0.1))) == [
        1,
        2,
        1,
        1.12,
        np.inf,
    ]


def test_expected_running_time_includes_unsuccessful_runs():
    runs = pd.DataFrame({"best_loss": [0.5, 0.9, 3.0], "evaluations": 1000, "cpu_seconds": 10.0})
    runs = runs.assign(
        strategy="s", budget_key="one", evaluation_limit=1000, is_timed=False, stopping_loss=np.nan
    )
    history = pd.DataFrame(
        [(0, 100, 1, 2.0), (0, 200, 2, 0.9), (0, 700, 7, 0.5), (1, 400, 4, 0.9), (2, 50, 0.5, 3.0)],
        columns=["run", "evaluations", "cpu_seconds", "best_loss"],
    ).assign(best_error=np.nan)
    row = _summarize_runs(
        ProblemRanking.from_runs(
            runs, history, pd.DataFrame(), 1.0, BenchmarkSettings()
        ).runs_by_strategy["s"],
        1.0,
    )
    assert (row["median_loss"], row["best_loss"], row["success_rate"]) == (0.9, 0.5, 2 / 3)
    assert (row["expected_evaluations"], row["expected_cpu_seconds"]) == (800, 8)


@pytest.mark.slow
def test_identical_strategies_differ_within_the_significance_level():
    problems = ll.grid(make_friedman_problem((5,), row_count=30), name=[str(k) for k in range(100)])
    copies = [ll.Restarts(starts=1, iterations=5, polish=False)] * 2
    tests = ll.Comparison(run_search(copies, problems, repeats=8)).tests
    assert len(tests) == 100
    assert tests.different.sum() <= 10  # At the 5% level, more than 10 has a probability of 1%.
    assert (tests.p < 0.5).sum() > 25


def test_a_winner_needs_enough_repeats():
    strategies = [ll.Restarts(iterations=2, polish=False, name="hasty"), ll.Restarts()]
    few, many = (ll.Comparison(run_search(strategies, evaluations=2000, repeats=n)) for n in (3, 4))
    assert few.winner("table") is None
    assert "at least 4 repeats" in few.verdicts["table"]
    assert many.winner("table") == "restarts"
    assert many.table.set_index("strategy").mean_rank.to_dict() == {"restarts": 1, "hasty": 2}


def test_runs_with_a_target_are_ranked_by_time_to_target():
    strategies = [ll.Restarts(local="momentum", step=0.003, name="slow"), ll.Restarts()]
    assert (
        ll.Comparison(run_search(strategies, target_loss=0.2, repeats=6)).winner("table")
        == "restarts"
    )


def test_unequal_budgets_are_compared_at_the_smallest():
    short, long = (run_search(ll.Restarts(name=str(n)), evaluations=n) for n in (50, 20_000))
    comparison = ll.Comparison([short, long])
    row = comparison.table.set_index("strategy").loc["20000"]
    assert (
        row.median_loss == long.history.query("evaluations <= 50").best_loss.min() > long.best.loss
    )
    assert "smallest, 50 evaluations" in comparison.verdicts["table"]


def test_different_seeds_are_pooled_and_equal_seeds_are_not():
    a, b, c = (run_search("restarts", evaluations=500, repeats=2, seed=seed) for seed in (0, 1, 0))
    assert list(ll.Comparison([a, b]).table.runs) == [4]
    assert list(ll.Comparison([a, c]).table.runs) == [2, 2]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (make_friedman_problem((5,), row_count=99), "data"),
        (make_friedman_problem((5,), 0.1), "weight_decay"),
    ],
)
def test_runs_whose_data_or_loss_differ_are_not_pooled(other, cause):
    with pytest.raises(ll.LowlandsError, match=f"differ in {cause}"):
        ll.Comparison(
            [run_search("restarts", problem, evaluations=99) for problem in (None, other)]
        )


def test_good_turing_estimate_is_the_fraction_of_singleton_minima():
    results = run_search(ll.Restarts(starts=80))
    assert 0 < results.coverage().chance_of_new[0] == (results.minima.hits == 1).sum() / 80
    assert set(results.minima.found_by) == {"restarts"}


def evaluate_double_well(x):
    """Evaluate a function with two minima whose losses differ by 0.02."""
    return (x[0] ** 2 - 1) ** 2 + 0.01 * x[0] + (x[1] - 0.3) ** 2


@pytest.mark.parametrize("factor", [1e-20, 1, 1e20])
@pytest.mark.parametrize("constant", [0, 1, -1e9])
@pytest.mark.slow
def test_losses_that_differ_by_rounding_tie(factor, constant):
    problem = ll.FunctionProblem(lambda x: factor * ((x - 1) @ (x - 1) + constant), [(-5, 5)] * 5)
    comparison = ll.Comparison(
        run_search(["restarts", "hopping"], problem, evaluations=900, repeats=6)
    )
    assert list(comparison.table.success_rate) == [1, 1]
    assert list(comparison.tests.by) == ["cost"]


@pytest.mark.parametrize(("factor", "constant"), [(1, 0), (1, 1e9), (1e-20, 0)])
def test_distinct_minima_do_not_tie(factor, constant):
    problem = ll.FunctionProblem(
        lambda x: factor * (evaluate_double_well(x) + constant), [(-2, 2)] * 2, name="f"
    )
    strategies = [ll.Restarts(starts=1, start_from=[x, 0], name=str(x)) for x in (1, -1)]
    comparison = ll.Comparison(run_search(strategies, problem, repeats=4))
    assert comparison.verdicts["f"].startswith("-1 wins: it reaches a lower loss")
    assert list(comparison.table.success_rate) == [1, 0]


@pytest.mark.slow
def test_strategies_that_tie_on_loss_are_ranked_by_cost():
    problem = ll.FunctionProblem(lambda x: (x - 1) @ (x - 1), [(-5, 5)] * 3, name="f")
    strategies = [ll.Restarts(local="stochastic", name="slow"), ll.Restarts()]
    comparison = ll.Comparison(run_search(strategies, problem, evaluations=3000, repeats=6))
    assert comparison.verdicts["f"].startswith("restarts wins on cost: slow can reach the same")


def test_equivalence_of_strategies_requires_many_repeats():
    problem = ll.FunctionProblem(evaluate_double_well, [(-2, 2)] * 2, x0=[1, 1], name="f")
    few, many = (
        ll.Comparison(run_search([ll.Restarts(starts=1)] * 2, problem, repeats=n)).verdicts["f"]
        for n in (5, 40)
    )
    assert "too few" in few
    assert "equally well" in many


@pytest.mark.parametrize("strategy", [*make_core_strategies(), ll.Islands.textbook(parents="rank")])
@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.slow
def test_evaluations_to_target_match_an_independent_count(strategy, vectorized):
    losses = []

    def record_loss(x):
        losses.extend(np.atleast_1d(rosen(x.T)))
        return rosen(x.T)

    problem = ll.FunctionProblem(record_loss, [(-2, 2)] * 6, vectorized=vectorized)
    results = run_search(strategy, problem, evaluations=8000)
    best_losses = np.minimum.accumulate(losses)
    for target in np.geomspace(max(best_losses[-1], 1e-6) * 1.1, best_losses[0] * 1.1, 15):
        expected = np.argmax(best_losses <= target) + 1
        assert results.compare(target).expected_evaluations[0] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("strategy", make_core_strategies())
@pytest.mark.slow
def test_network_evaluations_to_target_equal_the_smallest_sufficient_budget(strategy):
    strategy = strategy.replace(polish=False)
    results = run_search(strategy, evaluations=5000)
    for budget in (40, 90, 300, 700, 2500):
        target = run_search(strategy, evaluations=budget).best.loss * (1 + 2e-5)
        reported = results.compare(target).expected_evaluations[0]
        assert reported <= 1.05 * budget
        assert run_search(strategy, evaluations=int(reported / 1.05)).best.loss > target


def test_distances_between_minima_are_aligned():
    results = run_search(ll.Restarts(starts=30))
    table = results.distances(4)
    assert table.shape == (4, 4)
    assert 0.01 < table[0][1] == table[1][0]
    assert table[0][1] <= np.linalg.norm(results.weights(0) - results.weights(1)) / np.linalg.norm(
        results.weights(0)
    )
    assert run_search(ll.Restarts(starts=5), make_xor_problem()).distances().shape == (1, 1)


def test_many_strategies_test_only_the_leader_but_correct_for_all_pairs():
    strategies = ll.grid(ll.Restarts(starts=1, polish=False), iterations=range(1, 33))
    tests = ll.Comparison(ll.run(make_friedman_problem(), strategies, repeats=3, workers=0)).tests
    assert (len(tests), tests.strategy.nunique()) == (31, 1)
    assert tests.p.min() == pytest.approx(2 / 20)
    assert statistics.apply_holm_correction(np.array([1e-4, 1e-5]), 496) == pytest.approx(
        [495e-4, 496e-5]
    )
