"""Test per-problem budgets and known optima."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import rosen

import lowlands as ll
from helpers.problems import make_friedman_frame, make_friedman_problem
from lowlands.experiments.toml_config import ExperimentConfig


def evaluate_rastrigin(x):
    return 79.48 + np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x))


def make_rastrigin_problem(dimension=6, **benchmark):
    return ll.FunctionProblem(evaluate_rastrigin, [(-5, 4)] * dimension).as_benchmark(**benchmark)


def make_rosenbrock_problem(**benchmark):
    return ll.FunctionProblem(rosen, [(-2, 2)] * 2).as_benchmark(**benchmark)


def run_restarts(problems, **settings):
    return ll.run(problems, ll.Restarts(), workers=0, **settings)


def test_problem_budget_applies_unless_the_experiment_sets_one():
    problems = [
        make_rastrigin_problem(5, evaluations=500),
        make_rastrigin_problem(6, evaluations=1500, optimum=79.48),
    ]
    runs = run_restarts(problems, seconds=600).runs
    assert runs.budget.tolist() == [500, 1500]
    assert (runs.evaluations / runs.budget).between(0.85, 1).all()
    assert runs.optimum.fillna(0).tolist() == [0, 79.48]
    assert run_restarts(problems, evaluations=200).runs.evaluations.between(170, 200).all()


def test_solved_run_stops_unless_stop_when_solved_is_false():
    stopped = run_restarts(make_rosenbrock_problem(optimum=0, evaluations=3000, precision=1e-4))
    assert stopped.runs.stop_reason.item() == "target_loss"
    assert (stopped.history.best_loss <= 1e-4).sum() == 1
    full_run = run_restarts(
        make_rosenbrock_problem(optimum=0, evaluations=3000, precision=1e-4, stop_when_solved=False)
    )
    assert full_run.runs.stop_reason.item() == "evaluations"
    for results in (stopped, full_run):
        row = results.compare().iloc[0]
        assert (row.target_loss, row.success_rate, row.targets_reached) == (1e-4, 1, 1)


def test_resume_with_larger_budgets_matches_an_uninterrupted_run(tmp_path):
    run_restarts(
        [
            make_rastrigin_problem(evaluations=600, optimum=79.48),
            make_rosenbrock_problem(optimum=0, precision=0.1),
        ],
        out=tmp_path,
    )
    larger = [make_rastrigin_problem(evaluations=2000), make_rosenbrock_problem(optimum=0)]
    ll.resume(tmp_path, larger, workers=0)
    # These problems specify no benchmark settings.
    resumed = ll.resume(tmp_path, [make_rastrigin_problem(), make_rosenbrock_problem()], workers=0)
    full_run = run_restarts(
        [
            make_rastrigin_problem(evaluations=2000, optimum=79.48),
            make_rosenbrock_problem(optimum=0),
        ]
    )
    columns = ["best_loss", "evaluations", "stop_reason", "optimum", "budget"]
    pd.testing.assert_frame_equal(resumed.runs[columns], full_run.runs[columns])
    with pytest.raises(ll.LowlandsError, match="at least 2,000; got 900"):
        ll.resume(
            tmp_path,
            [make_rastrigin_problem(evaluations=900), make_rosenbrock_problem()],
            workers=0,
        )
    with pytest.raises(ll.LowlandsError, match=r"already below optimum \+ precision"):
        ll.resume(
            tmp_path, [make_rastrigin_problem(), make_rosenbrock_problem(optimum=1)], workers=0
        )


def test_loss_below_the_optimum_warns_and_is_kept():
    with pytest.warns(UserWarning, match="below the stated optimum of 0.5"):
        results = run_restarts(
            make_rosenbrock_problem(optimum=0.5, evaluations=500, stop_when_solved=False)
        )
    assert results.best.loss < 1e-6
    assert "0.5 below the stated optimum" in results.comparison.verdicts["rosen"]
    assert "$-0.500$" in results.comparison.to_latex()
    with warnings.catch_warnings(action="error"):  # The warning must not repeat.
        results.comparison.targets()


def test_pooling_truncates_to_the_smaller_budget_and_rejects_another_optimum():
    short = run_restarts(make_rastrigin_problem(evaluations=400, optimum=79.48))
    pooled = ll.Comparison([run_restarts(make_rastrigin_problem(evaluations=1200), seed=1), short])
    assert "compared at the smallest, 400 evaluations" in pooled.verdicts["evaluate_rastrigin"]
    assert pooled.table.optimum.item() == 79.48
    assert pooled.ecdf().evaluations.max() == 400
    with pytest.raises(ll.LowlandsError, match=r"optimum is 79\.48 in one experiment and 70"):
        ll.Comparison(
            [short, run_restarts(make_rastrigin_problem(evaluations=400, optimum=70), seed=1)]
        )


@pytest.mark.slow
def test_toml_benchmark_survives_sweeps_and_storage(tmp_path, run_cli):
    make_friedman_frame().to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "e.toml").write_text(
        'out = "out"\n[[problem]]\ndata = "t.csv"\ntarget = "y"\nweight_decay = 0\n'
        "sweep = { hidden = [2, 3] }\nbenchmark = { optimum = 0, evaluations = 300 }"
    )
    status, text, _ = run_cli("run", tmp_path / "e.toml", "--workers", 0)
    assert (status, "above optimum" in text) == (0, True)
    assert ll.load(tmp_path / "out").runs.budget.tolist() == [300, 300]
    assert ll.load(tmp_path / "out").problem("t hidden=2").benchmark.optimum == 0
    runs = ll.resume(tmp_path / "out", evaluations=500, workers=0).runs
    assert runs[["optimum", "budget"]].to_numpy().tolist() == [[0, 500]] * 2
    problem = make_friedman_problem((2,))
    copies = ll.grid(problem.as_benchmark(evaluations=300), hidden=[3], holdout=[0.1])
    assert (copies[0].benchmark.evaluations, problem.benchmark.evaluations) == (300, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimum": np.nan}, "optimum should be a finite"),
        ({"evaluations": 0}, "evaluations should be"),
        ({"precision": 1e-3}, "need an optimum"),
        ({"optimun": 0}, 'did you mean "optimum"'),
    ],
)
def test_invalid_benchmark_is_rejected(settings, message):
    with pytest.raises(ll.LowlandsError, match=message):
        make_rosenbrock_problem(**settings)


def make_noisy_problem(optimum):
    problem = ll.FunctionProblem(lambda x, rng: 3 + x @ x + 0.1 * rng.normal(), [(-1, 1)] * 2)
    return problem.as_benchmark(optimum=optimum, evaluations=600)


def test_noisy_mean_below_the_optimum_does_not_count_as_solved():
    with warnings.catch_warnings(action="error"):
        results = ll.run(make_noisy_problem(3), ["cma", "portfolio"], repeats=5, workers=0)
    runs = results.runs
    assert (runs.best_loss < 3).any()
    upper_bounds = np.maximum(runs.best_loss + 2 * runs.best_error - 3, runs.best_error).to_numpy()
    expected_fraction = (upper_bounds[:, None] <= np.logspace(2, -8, 51)).mean()
    comparison = results.comparison
    assert not comparison.table.success_rate.any()
    assert comparison.table.targets_reached.mean() == pytest.approx(expected_fraction)
    assert comparison.ecdf().groupby("strategy").share.last().mean() == pytest.approx(
        expected_fraction
    )
    cells = comparison.to_latex().partition("midrule")[2]
    assert cells.count(r"{\leq}") == 2
    assert "$-" not in cells
    assert "mathbf{-" not in cells
    with pytest.warns(UserWarning, match=r"the optimum is wrong\.$"):
        ll.run(make_noisy_problem(3.5), "cma", workers=0)


def test_failed_runs_appear_in_every_comparison_format():
    def raise_error(start, bounds, seed):
        raise RuntimeError("no")

    problems = [make_rastrigin_problem(size, optimum=79.48, evaluations=100) for size in (1, 2, 3)]
    strategies = [ll.AskTell(raise_error, name="frail"), "restarts", "cma"]
    with pytest.warns(UserWarning, match="6 of 18 runs failed"):
        results = ll.run(problems, strategies, repeats=2, workers=0)
    comparison = results.comparison
    failed = comparison.table.groupby("strategy").failed.sum()
    assert failed.to_dict() == {"frail": 6, "restarts": 0, "cma": 0}
    assert "2 of 2" in repr(results)
    assert all("2 of 2 of frail" in conclusion for conclusion in comparison.verdicts.values())
    assert "6 of 6 of frail" in comparison.friedman().verdict
    assert comparison.to_latex().count(r"\ast") == 3
    assert "failed" not in run_restarts(problems).compare()


@pytest.mark.parametrize(
    ("section", "names"),
    [
        ({"factory": "by_name", "sweep": {"name": ["a", "b"]}}, ["A", "B"]),
        ({"factory": "by_name", "name": "a"}, ["a"]),
        ({"factory": "by_key", "sweep": {"key": ["a", "b"]}}, ["A", "B"]),
        ({"factory": "by_key", "sweep": {"key": ["a"]}}, ["A"]),
        ({"factory": "by_key", "sweep": {"key": ["a", "A"]}}, ["by_key key=a", "by_key key=A"]),
        ({"factory": "by_key", "name": "n", "sweep": {"key": ["a", "b"]}}, ["n key=a", "n key=b"]),
    ],
)
def test_factory_receives_name_and_its_problem_name_is_kept(section, names, tmp_path, monkeypatch):
    (tmp_path / "naming.py").write_text(
        "import lowlands as ll\n"
        "def by_name(name): return ll.FunctionProblem(sum, [(0, 1)], name=name.upper())\n"
        "def by_key(key): return by_name(key)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    section = section | {"factory": "naming:" + section["factory"]}
    assert ExperimentConfig(tmp_path, [section], [], {}).build_experiment().problem_names == names
