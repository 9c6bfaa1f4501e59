import collections
import os
import subprocess
import sys
import types
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowlands as ll
from helpers.assertions import TABLE_NAMES, assert_same_tables
from helpers.executors import make_shuffling_executor
from helpers.problems import (
    make_core_strategies,
    make_friedman_frame,
    make_friedman_problem,
    make_xor_problem,
)
from lowlands.driver import session, startup
from lowlands.driver.scheduler import Scheduler

COLUMNS = {
    "runs": "repeat stop_reason best_loss evaluations cpu_seconds holdout_rmse islands hidden",
    "history": "evaluations cpu_seconds best_loss",
    "descents": "descent origin outcome loss gradient_norm evaluations minimum worker",
    "minima": "minimum loss hits gradient_norm holdout_rmse",
    "generations": "island generation best_loss mean_loss diversity temperature acceptance worker",
    "migrations": "epoch source destination loss accepted",
}


@pytest.fixture(scope="module")
def results():
    return ll.run(
        make_friedman_problem(), make_core_strategies(), evaluations=30_000, repeats=2, workers=0
    )


@pytest.mark.parametrize("name", TABLE_NAMES)
@pytest.mark.slow
def test_tables_have_their_columns_and_rows(results, name):
    table = getattr(results, name)
    common_columns = {"problem"} if name == "minima" else {"problem", "run", "strategy"}
    assert set(table.columns) >= common_columns | set(COLUMNS[name].split())
    assert len(table)


@pytest.mark.slow
def test_tables_agree_with_each_other(results):
    assert results.minima.loss.is_monotonic_increasing
    assert list(results.descents.groupby("minimum").size()) == list(results.minima.hits)
    assert list(results.history.groupby("run").best_loss.last()) == list(results.runs.best_loss)
    assert (results.history.groupby("run").best_loss.diff().dropna() < 0).all()
    converged = results.descents[results.descents.outcome == "converged"]
    np.testing.assert_allclose(converged.loss, results.minima.loss[converged.minimum], rtol=1e-7)


@given(
    size=st.integers(2, 30),
    seed=st.integers(0, 99),
    evaluations=st.integers(1, 30_000),
    target=st.sampled_from([None, 0.06, 0.08]),
)
@pytest.mark.slow
def test_tables_are_independent_of_worker_count_and_completion_order(
    size, seed, evaluations, target
):
    def run_search():
        return ll.run(
            make_friedman_problem(),
            make_core_strategies(),
            evaluations=evaluations,
            target_loss=target,
            seed=seed,
            workers=0,
        )

    expected = run_search()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "InProcessExecutor", make_shuffling_executor(size, seed))
        assert_same_tables(run_search(), expected)
    assert (expected.runs.evaluations <= evaluations).all()


@pytest.mark.slow
def test_tables_are_the_same_from_a_cold_and_a_warm_compile_cache(tmp_path):
    make_friedman_frame().to_csv(tmp_path / "t.csv", index=False)
    code = (
        "import sys, lowlands as ll\n"
        "problem = ll.NetworkProblem.from_table('t.csv', 'y', hidden=(5, 3))\n"
        "local = ll.Restarts(local=['bfgs', 'lbfgs', 'lm', 'adam', 'stochastic'], iterations=200)\n"
        "strategies = [local, 'islands', 'annealing']\n"
        "ll.run(problem, strategies, evaluations=30000, workers=0, out=sys.argv[1])"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    stderr_outputs = [
        subprocess.run(
            [sys.executable, "-c", code, out],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        ).stderr
        for out in ("cold", "warm")
    ]
    assert ["Compiling" in text for text in stderr_outputs] == [True, False]
    assert_same_tables(ll.load(tmp_path / "cold"), ll.load(tmp_path / "warm"))


@pytest.mark.slow
def test_time_budget_is_divided_equally_among_runs_of_any_speed(monkeypatch):
    """Use a clock that only the objectives advance, so that hardware speed has no effect."""
    now, seconds_by_problem = [0.0], collections.Counter()
    clock = types.SimpleNamespace(perf_counter=lambda: now[0], thread_time=lambda: now[0])
    monkeypatch.setattr("lowlands.strategies.execution.task_timer.time", clock)
    monkeypatch.setattr("lowlands.strategies.common.clock.get_time", clock.perf_counter)
    monkeypatch.setattr(session, "Scheduler", partial(Scheduler, clock=clock.perf_counter))

    def make_timed_problem(seconds):
        def evaluate_sphere(x):
            now[0] += seconds
            seconds_by_problem[seconds] += seconds
            return float(x @ x)

        return ll.FunctionProblem(
            evaluate_sphere, [(-1, 2)] * 2, call_seconds=seconds, name=str(seconds)
        )

    runs = ll.run(
        [make_timed_problem(1e-3), make_timed_problem(1e-2)],
        make_core_strategies(),
        seconds=40,
        workers=0,
    ).runs
    assert set(runs.stop_reason) == {"seconds"}
    assert list(runs.cpu_seconds) == pytest.approx([5] * 8, rel=0.2)
    assert list(seconds_by_problem.values()) == pytest.approx([20, 20], rel=0.1)


def test_run_terminates_without_a_budget_or_with_an_unreachable_target(monkeypatch):
    monkeypatch.setattr("lowlands.experiments.experiment.DEFAULT_EVALUATIONS", (100, 400))
    assert ll.run(make_xor_problem(), workers=0).runs.evaluations[0] <= 400
    assert (
        ll.run(make_xor_problem(), target_loss=-1, workers=0).runs.stop_reason[0] == "evaluations"
    )


def test_nothing_is_written_without_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ll.run(make_xor_problem(), evaluations=500, workers=0)
    assert not list(tmp_path.iterdir())


def test_sweeps_give_readable_names_and_columns():
    problems = ll.grid(make_friedman_problem(), hidden=[2, (2, 2)])
    strategies = [
        *ll.grid(ll.Islands, islands=[1, 2]),
        ll.Hopping(),
        ll.Hopping(),
        ll.Restarts(race=2),
        ll.Restarts(),
    ]
    results = ll.run(problems, strategies, evaluations=300, workers=0)
    assert results.problems == ["table hidden=2", "table hidden=2,2"]
    assert results.strategies == [
        *("islands islands=1", "islands islands=2", "hopping", "hopping #2"),
        *("restarts race=2", "restarts race=1"),
    ]
    assert list(results.runs.islands[:2]) == [1, 2]
    assert list(results.runs.hidden.unique()) == ["2", "2,2"]
    assert len(results.best_of("table hidden=2,2").weights) == 21
    with pytest.raises(ll.LowlandsError, match="several problems"):
        _ = results.best


def test_failed_run_does_not_affect_other_runs():
    def raise_error(weights, losses, context):
        raise KeyError("oops")

    with pytest.warns(UserWarning, match="1 of 2 runs failed"):
        results = ll.run(
            make_xor_problem(),
            [ll.Islands(operators=[raise_error]), ll.Hopping()],
            evaluations=20_000,
            workers=0,
        )
    assert list(results.runs.stop_reason) == ["failed", "evaluations"]
    assert "KeyError: 'oops'" in results.runs.message[0]
