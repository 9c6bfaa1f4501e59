"""Contract tests for every strategy, including the manual's example."""

import importlib.util
import sys
import types

import numpy as np
import pytest

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import create_pycma, extract_code_blocks, make_friedman_problem
from lowlands.analysis.result_reader import get_reader

manual_module = sys.modules["manual"] = types.ModuleType("manual")
exec(
    next(code for code in extract_code_blocks("docs/own-models.md") if "(ll.Strategy)" in code),
    vars(manual_module),
)

GENERAL_STRATEGIES = {
    "restarts": ll.Restarts(),
    "race": ll.Restarts(race=4, local=["bfgs", "lbfgs", "adam"]),
    "islands": ll.Islands(),
    "mixed islands": ll.Islands(kinds=["islands", "annealing", "hopping"], topology="full"),
    "annealing": ll.Annealing(),
    "guided": ll.Annealing(guided=True),
    "cooling chains": ll.Annealing(tempering=False, topology="ring"),
    "hopping": ll.Hopping(),
    "population": ll.PopulationHopping(),
    "cma": ll.CMA(),
    "differential": ll.DifferentialEvolution(),
    "portfolio": ll.Portfolio(),
    "searching islands": ll.Islands(kinds=["cma", "differential", "hopping"], islands=3),
    "textbook restarts": ll.Restarts.textbook(),
    "textbook islands": ll.Islands.textbook(population=20),
    "textbook annealing": ll.Annealing.textbook(),
    "manual": manual_module.CrossEntropy(),
}
if importlib.util.find_spec("cma"):
    GENERAL_STRATEGIES["pycma"] = ll.AskTell(create_pycma)
ALL_STRATEGIES = GENERAL_STRATEGIES | {
    "splitting": ll.Hopping(perturbation="split"),
    "masks": ll.Islands(masks=True, slopes=True, crossover="aligned", family=3, local="lm"),
    "survival": ll.Islands(
        selection="probabilistic", selection_probability=0.5, elites=1, parents="rank"
    ),
}
general_strategies = pytest.mark.parametrize(
    "strategy", GENERAL_STRATEGIES.values(), ids=GENERAL_STRATEGIES
)
all_strategies = pytest.mark.parametrize("strategy", ALL_STRATEGIES.values(), ids=ALL_STRATEGIES)


def cap_evaluations(strategy, evaluations):
    """Cap `evaluations` for ask/tell optimisers, whose overhead far exceeds the loss's cost."""
    return min(evaluations, 1500) if isinstance(strategy, ll.AskTell) else evaluations


@all_strategies
@pytest.mark.slow
def test_tables_are_determined_by_the_seed(strategy):
    budget = cap_evaluations(strategy, 8000)
    a, b, c = (
        ll.run(make_friedman_problem(), strategy, evaluations=budget, seed=s, workers=0)
        for s in (1, 1, 2)
    )
    assert_same_tables(a, b)
    assert list(a.history.best_loss) != list(c.history.best_loss)


@all_strategies
@pytest.mark.parametrize("budget", [3, 47, 1001, 12_345])
@pytest.mark.slow
def test_budget_is_respected_and_stored_losses_match_weights(strategy, budget):
    problem = make_friedman_problem()
    results = ll.run(problem, strategy, evaluations=budget, workers=0)
    assert budget * 0.9 - 30 <= results.runs.evaluations[0] <= budget
    assert results.descents.evaluations.sum() <= results.runs.evaluations[0]
    if get_reader(results).has_best():
        assert (
            problem.loss(results.best.weights)
            == results.best.loss
            == results.history.best_loss.iloc[-1]
        )
    for row in results.minima.itertuples():
        assert problem.loss(results.weights(row.minimum)) == row.loss


@general_strategies
@pytest.mark.slow
def test_every_call_is_counted_and_inside_the_bounds(strategy):
    calls = []

    def compute_loss(x):
        calls.append(x.copy())
        return float(((x - [0.2, 3]) ** 2).sum())

    results = ll.run(
        ll.FunctionProblem(compute_loss, [(-1, 1), (0, 2)]), strategy, evaluations=3000, workers=0
    )
    assert len(calls) == results.runs.evaluations[0]
    assert (np.clip(calls, [-1, 0], [1, 2]) == calls).all()
    assert results.best.loss == pytest.approx(1, abs=1e-6)


@general_strategies
@pytest.mark.parametrize("invalid_loss", [np.nan, -np.inf])
@pytest.mark.slow
def test_non_finite_loss_is_never_best_converged_or_a_minimum(strategy, invalid_loss):
    problem = ll.FunctionProblem(
        lambda x: invalid_loss if x[0] < 0.2 else float(((x - 0.6) ** 2).sum()), [(-1, 1)] * 2
    )
    results = ll.run(problem, strategy, evaluations=4000, workers=0)
    assert 0 <= results.best.loss < 1e-6
    assert len(results.minima) <= 1
    assert set(results.descents.outcome[results.descents.loss.isna()]) <= {"failed"}
    assert np.isfinite(results.history.best_loss).all()


@general_strategies
@pytest.mark.slow
def test_search_terminates_on_constant_loss(strategy):
    results = ll.run(
        ll.FunctionProblem(lambda x: 2.0, [(0, 1)] * 2), strategy, evaluations=1500, workers=0
    )
    assert (results.best.loss, results.runs.stop_reason[0]) == (2, "evaluations")


@general_strategies
def test_a_loss_that_is_never_finite_stops_the_run_early(strategy):
    calls = []
    problem = ll.FunctionProblem(lambda x: calls.append(1) or np.nan, [(0, 1)])
    with pytest.raises(ll.LowlandsError, match="no evaluation gave a finite loss"):
        ll.run(problem, strategy, evaluations=100_000, workers=0)
    assert len(calls) < 2000


@all_strategies
def test_invalid_setting_errors_name_the_setting(strategy):
    with pytest.raises(ll.LowlandsError, match='no setting "polsh"; did you mean "polish"'):
        strategy.replace(polsh=False)
    with pytest.raises(ll.LowlandsError, match=r"polish should be .* got 7"):
        strategy.replace(polish=7)
    with pytest.raises(ll.LowlandsError, match="start_from has 2 weights"):
        ll.run(make_friedman_problem(), strategy.replace(start_from=[1, 2]), workers=0)


@all_strategies
@pytest.mark.slow
def test_extended_run_equals_uninterrupted_run(strategy, tmp_path):
    problem = make_friedman_problem()
    budget = cap_evaluations(strategy, 24_000)
    ll.run(problem, strategy, evaluations=budget // 2, workers=0, out=tmp_path)
    user_strategy = strategy if strategy.user_code else None
    extended = ll.resume(tmp_path, strategies=user_strategy, evaluations=budget, workers=0)
    assert_same_tables(extended, ll.run(problem, strategy, evaluations=budget, workers=0))


@general_strategies
@pytest.mark.slow
def test_start_from_accepts_best_weights_of_another_search(strategy):
    problem = make_friedman_problem((6,))
    best = ll.run(problem, ll.Restarts(starts=20), workers=0).best
    warm_started = ll.run(
        problem, strategy.replace(start_from=best.weights), evaluations=30, workers=0
    )
    assert warm_started.best.loss <= best.loss
