"""Test run-length ECDFs, the Friedman test, LaTeX tables and the IOHanalyzer export."""

import json
import math
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

import lowlands as ll
from lowlands.analysis.comparison import runtime_distributions, statistics
from lowlands.analysis.comparison.conclusions import format_conclusion
from lowlands.analysis.comparison.friedman import FriedmanResult
from lowlands.analysis.comparison.problem_ranking import ProblemRanking
from lowlands.analysis.results import create_presenter
from lowlands.settings import BenchmarkSettings

TARGET_OFFSETS = np.logspace(2, -8, 51)
LATEX_SPECIAL_NAME = "[a]_50% $x{ & --"


def evaluate_ellipsoid(x):
    return 7 + float(np.sum((x - 1) ** 2 * 30.0 ** np.arange(len(x))))


def make_problem(dimension, name, fun=evaluate_ellipsoid):
    function_problem = ll.FunctionProblem(fun, [(-5, 5)] * dimension, name=name)
    return function_problem.as_benchmark(optimum=7, evaluations=120 * dimension)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    problems = [
        make_problem(size, f"f{f}_i{i}_d{size}") for f, i, size in [(1, 1, 2), (1, 2, 2), (4, 1, 3)]
    ]
    strategies = [
        ll.Restarts(),
        ll.Hopping(name=LATEX_SPECIAL_NAME),
        ll.Annealing.textbook(polish=False),
    ]
    return ll.run(problems, strategies, repeats=5, workers=0, out=tmp_path_factory.mktemp("r"))


def make_ranking(histories, optimum=0.0, size=1):
    """Rank `histories`, one (strategy, [(evaluations, loss), ...]) per run, at a budget of 100."""
    runs = pd.DataFrame(
        [(name, rows[-1][1] if rows else math.nan) for name, rows in histories],
        columns=["strategy", "best_loss"],
    ).assign(
        evaluations=100,
        cpu_seconds=1.0,
        budget_key="",
        evaluation_limit=100,
        is_timed=False,
        size=size,
    )
    history = pd.DataFrame(
        [
            (run, evaluation_count, 0.0, loss)
            for run, (_, rows) in enumerate(histories)
            for evaluation_count, loss in rows
        ],
        columns=["run", "evaluations", "cpu_seconds", "best_loss"],
    )
    runs = runs.assign(stopping_loss=math.nan, stop_reason="evaluations")
    history = history.assign(best_error=math.nan)
    return ProblemRanking.from_runs(
        runs, history, pd.DataFrame(), None, BenchmarkSettings(optimum=optimum)
    )


def test_ecdf_weights_problems_equally_and_ignores_noisy_outliers():
    rankings = {
        "noisy": make_ranking([("s", [(10, 0.05), (20, 5.0), (40, 0.5)])], size=2),
        "failing": make_ranking([("s", [(10, 0.01)]), ("s", [])], size=10),
    }
    steps = runtime_distributions.compute_runtime_ecdf(rankings, True, [0.1, 10, 1, 100])
    assert steps.evaluations_per_dimension.tolist() == [1, 5, 20, 50]
    assert steps.share.tolist() == [2 / 8, 4 / 8, 5 / 8, 5 / 8]
    table = runtime_distributions.compute_expected_runtimes(rankings, [1, 0.1])
    assert table.expected_evaluations.tolist() == [40, math.inf, 110, 110]


def test_targets_without_optimum_span_the_loss_range_at_any_scale():
    for scale in (1e-6, 1e6):
        runs = [("s", [(1, 5 * scale), (9, final_loss * scale)]) for final_loss in (1, 2)]
        targets = runtime_distributions.compute_targets(make_ranking(runs, optimum=None))
        assert targets.losses / scale == pytest.approx(1 + 4 * np.logspace(0, -8, 51), rel=1e-12)


@pytest.mark.parametrize("strategy", [ll.Restarts(), ll.Annealing.textbook(polish=False)])
def test_run_lengths_overestimate_by_at_most_two_percent(strategy):
    losses = []

    def record_loss(x):
        losses.append(evaluate_ellipsoid(x))
        return losses[-1]

    results = ll.run(make_problem(3, "p", record_loss), strategy, evaluations=3000, workers=0)
    assert len(losses) >= results.runs.evaluations.item()
    table = results.comparison.targets().query("success_rate == 1")
    true_run_lengths = np.array(
        [np.argmax(np.array(losses) <= loss) + 1 for loss in table.target_loss]
    )
    assert len(true_run_lengths) > 5
    assert (table.expected_evaluations / true_run_lengths).between(1, 1.02).all()


def test_target_fractions_agree_between_table_ecdf_and_runs(results):
    runs = results.runs
    expected_fractions = (
        runs.best_loss.map(lambda loss: (loss <= 7 + TARGET_OFFSETS).mean())
        .groupby(runs.strategy)
        .mean()
    )
    assert expected_fractions.min() < 0.5 < expected_fractions.max()
    comparison = results.comparison
    for actual in (
        comparison.table.groupby("strategy").targets_reached.mean(),
        comparison.ecdf().groupby("strategy").share.last(),
        comparison.targets().groupby("strategy").success_rate.mean(),
    ):
        assert actual.to_dict() == pytest.approx(expected_fractions.to_dict())
    lines = results.plot.ecdf(per_dimension=True).axes[0].lines
    assert sorted(line.get_ydata()[-1] for line in lines) == pytest.approx(
        sorted(expected_fractions)
    )
    with pytest.raises(ll.LowlandsError, match="have no data for a gap of 1e-10"):
        comparison.ecdf(gaps=[1e-10])


def compute_friedman_test(loss_rows):
    return FriedmanResult.from_rankings(
        {
            f"p{k}": make_ranking(
                [
                    (name, [(1 + n, loss)])
                    for n, (name, loss) in enumerate(zip("abcd", row, strict=False))
                ]
            )
            for k, row in enumerate(loss_rows)
        }
    )


@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), min_size=3, max_size=9))
def test_friedman_test_matches_scipy_with_ties(rows):
    assume(any(len(set(row)) > 1 for row in rows))
    expected = stats.friedmanchisquare(*np.transpose(rows))
    assert statistics.run_friedman_test(stats.rankdata(rows, axis=1)) == pytest.approx(
        tuple(expected)
    )


def test_critical_differences_match_published_values():
    """Compare with Nemenyi's critical values q at the 5% level, for 2 to 10 strategies."""
    published_quantiles = [1.960, 2.343, 2.569, 2.728, 2.850, 2.949, 3.031, 3.102, 3.164]
    for strategy_count, q in enumerate(published_quantiles, 2):
        critical_difference = statistics.compute_critical_difference(14, strategy_count)
        assert critical_difference / math.sqrt(
            strategy_count * (strategy_count + 1) / (6 * 14)
        ) == pytest.approx(q, abs=1e-3)
        assert statistics.run_nemenyi_test(
            np.array([critical_difference]), 14, strategy_count
        ) == pytest.approx([0.05])


def test_losses_within_precision_tie_and_only_distant_ranks_differ():
    tied = compute_friedman_test([[0, 9e-9, 1e-12], [1, 1 + 1e-9, 1 - 1e-9], [0, 0, 0]])
    assert (tied.ranks.tolist(), tied.p) == ([2, 2, 2], 1)
    test = compute_friedman_test([[1, 2, 3, 4]] * 8)
    assert test.groups == [["a", "b"], ["b", "c"], ["c", "d"]]
    assert test.pairs.different.tolist() == (test.pairs.p_nemenyi < 0.05).tolist()
    assert test.verdict.endswith("a beats c, d.")
    for rows, expected_counts in (([[1, 2]] * 5, "2 on 5"), ([[1, 2, 3]] * 2, "3 on 2")):
        with pytest.raises(ll.LowlandsError, match=f"at least 3 problems; got {expected_counts}"):
            compute_friedman_test(rows)


def test_problem_missing_a_strategy_is_excluded_with_a_warning(results):
    other = ll.run(make_problem(2, "other"), ll.Restarts(), workers=0)
    with pytest.warns(UserWarning, match='1 of 4 problems are excluded.*"other"'):
        test = ll.Comparison([results, other]).friedman()
    assert test.ranks.equals(results.comparison.friedman().ranks)


def test_latex_has_uniform_decimals_and_significance_markers(results):
    comparison = results.comparison
    lines = comparison.to_latex(digits=4).splitlines()
    rows = [line.removesuffix(r" \\").split(" & ") for line in lines if line.endswith(r"\\")]
    escaped = r"{[}a]\_50\% \$x\{ \& -{}-{}"
    names = [LATEX_SPECIAL_NAME if name == escaped else name for name in rows[0][1:]]
    assert sorted(names) == sorted(results.strategies)
    for name, row in zip(results.problems, rows[1:], strict=False):
        leader = comparison.table.strategy[comparison.table.problem == name].iloc[0]
        cells = dict(zip(names, row[1:], strict=True))
        significant_tests = comparison.tests.query(
            "problem == @name and strategy == @leader and different"
        )
        assert (
            {other for other in names if "dagger" in cells[other]}
            == set(significant_tests.other)
            != set()
        )
        assert "mathbf" in cells[leader]
    printed = [cell for row in rows[1:4] for cell in row[1:]]
    unsolved = [cell for cell in printed if not cell.startswith(("$0$", r"$\mathbf{0}$"))]
    assert len(unsolved) < len(printed)
    losses = [re.search(r"\d+\.(\d+)", cell) for cell in unsolved]
    assert len({len(loss[1]) for loss in losses}) == 1
    assert min(len(loss[0].replace(".", "").lstrip("0")) for loss in losses) == 4


def test_latex_sets_off_the_summary_rows_with_a_rule(results):
    _, problem_rows, summary_rows = results.comparison.to_latex().split("\\midrule\n")
    assert len(problem_rows.splitlines()) == len(results.problems)
    assert summary_rows.startswith("targets reached & ")


def test_latex_adds_digits_to_show_a_significant_difference():
    offset_problem = ll.FunctionProblem(lambda x: 1e6 + evaluate_ellipsoid(x), [(-5, 5)] * 3)
    strategies = [ll.Restarts(), ll.Annealing.textbook(polish=False)]
    latex = ll.run(
        offset_problem, strategies, evaluations=300, repeats=4, workers=0
    ).comparison.to_latex()
    first, second = re.findall(r"^\S+ & \$(?:\\mathbf\{)?([\d.]+)", latex, re.M)
    assert r"$^\dagger$" in latex
    assert len(first) == len(second) > 4
    assert first < second


def test_ioh_archive_matches_the_ioh_logger_layout_and_has_every_run(results, tmp_path, run_cli):
    assert run_cli("export", results.folder, "--ioh", tmp_path / "a.zip")[0] == 0
    assert "exists" in run_cli("compare", results.folder, "--ioh", tmp_path / "a.zip")[2]
    zipfile.ZipFile(tmp_path / "a.zip").extractall(tmp_path)
    assert len(list(tmp_path.glob("*/*.json"))) == 6
    (path,) = tmp_path.glob("2_*/IOHprofiler_f1_*.json")
    index = json.loads(path.read_text())
    (scenario,) = index["scenarios"]
    assert index["algorithm"]["name"] == LATEX_SPECIAL_NAME
    assert [run["instance"] for run in scenario["runs"]] == [1] * 5 + [2] * 5
    blocks = (path.parent / scenario["path"]).read_text().split("evaluations raw_y\n")[1:]
    runs = results.runs.query("strategy == @LATEX_SPECIAL_NAME and size == 2")
    for block, entry, run in zip(blocks, scenario["runs"], runs.itertuples(), strict=True):
        assert block.split()[-2:] == [str(run.evaluations), repr(run.best_loss - 7)]
        assert evaluate_ellipsoid(np.array(entry["best"]["x"])) - 7 == entry["best"]["y"]

    ioh = pytest.importorskip("ioh")
    logger = ioh.logger.Analyzer(root=str(tmp_path), folder_name="theirs")
    sphere = ioh.get_problem(1, 1, 2)
    sphere.attach_logger(logger)
    sphere([0, 0])
    sphere.reset()
    logger.close()

    def get_structure(value):
        if isinstance(value, dict):
            return {key: get_structure(item) for key, item in value.items()}
        return [get_structure(value[0])] if isinstance(value, list) else isinstance(value, str)

    reference_index = json.loads(next(tmp_path.glob("theirs/*.json")).read_text())
    assert get_structure(index) == get_structure(reference_index)
    assert index["attributes"] == reference_index["attributes"]


def test_cli_and_report_show_each_multi_problem_view(results, tmp_path, run_cli):
    def run_compare(*flags):
        return run_cli("compare", results.folder, *flags)

    assert "120 D" in run_compare("--ecdf", "--per-dimension", "--figure", tmp_path / "e.pdf")[1]
    assert "p_nemenyi" in run_compare("--friedman", "--figure", tmp_path / "c.svg")[1]
    assert (tmp_path / "e.pdf").read_bytes().startswith(b"%PDF")
    assert "critical difference 1.91" in (tmp_path / "c.svg").read_text()
    assert len(json.loads(run_compare("--targets", "--gap", 1, "--format", "json")[1])) == 9
    assert "Friedman's test" in run_compare()[1]
    assert "requires --ecdf" in run_compare("--per-dimension")[2]
    titles = [figure.title for figure in create_presenter(results)._plot_comparison()]
    assert titles == ["Targets reached", "Mean ranks by loss"]


def test_conclusion_by_cost_reports_success_rates():
    fast_runs = [("quick", [(10, 0.0)])] * 4 + [("quick", [(10, 1.0)])]
    ranking = make_ranking(fast_runs + [("sure", [(50, 0.0)])] * 5)
    ranking.runs["short_run_fraction"] = 0.0
    test = {"strategy": "quick", "other": "sure", "chance_of_better": 0.8, "by": "cost"}
    conclusion = format_conclusion(ranking, pd.DataFrame([test]), None)
    assert "quick reaches the same loss faster in most runs" in conclusion
    assert "only 80% of its runs, and sure in 100%" in conclusion
