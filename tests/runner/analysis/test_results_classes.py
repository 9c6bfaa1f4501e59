"""Test which results class each workflow returns, and what each class exposes."""

import inspect
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

import lowlands as ll
from helpers.models import make_ensemble, make_fit_results, make_parts_problem
from helpers.problems import make_friedman_frame
from lowlands.analysis.plots.style import is_placeholder
from lowlands.analysis.reports.model_summary import describe_component
from lowlands.analysis.result_reader import get_reader
from lowlands.analysis.results import create_results

CLASSES = {
    "search": ll.Results,
    "connect": ll.LandscapeResults,
    "fit": ll.FitResults,
    "compress": ll.CompressionResults,
}


@pytest.fixture(scope="module")
def results_by_workflow(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    problem = ll.FunctionProblem(lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, [(-2, 2)] * 2)
    search = ll.run(problem, evaluations=1000, workers=0, out=root / "search")
    copy = ll.load(shutil.copytree(root / "search", root / "connect"))
    fit = ll.fit(make_friedman_frame(), "y", effort=0.02, workers=0, out=root / "fit")
    return {
        "search": search,
        "connect": copy.connect(problem=problem, workers=0),
        "fit": fit,
        "compress": ll.compress(fit, max_weights=20, seconds=1e-3, workers=0, out=root / "small"),
    }


@pytest.mark.parametrize("workflow", CLASSES)
@pytest.mark.slow
def test_workflow_returns_its_own_class(results_by_workflow, workflow):
    assert type(results_by_workflow[workflow]) is CLASSES[workflow]


@pytest.mark.parametrize("workflow", CLASSES)
def test_load_returns_the_class_of_the_workflow(results_by_workflow, workflow):
    assert type(ll.load(results_by_workflow[workflow].folder)) is CLASSES[workflow]


@pytest.mark.parametrize("workflow", CLASSES)
def test_resume_returns_the_class_of_the_workflow(results_by_workflow, workflow):
    results = results_by_workflow[workflow]
    assert type(ll.resume(results.folder, results.problem(), workers=0)) is CLASSES[workflow]


@pytest.mark.parametrize("results_class", CLASSES.values())
def test_every_public_member_has_an_example(results_class):
    for name, member in inspect.getmembers_static(results_class):
        assert name.startswith("_") or ">>>" in member.__doc__, name


@pytest.mark.parametrize(("name", "hint"), [("barrier", "connect"), ("sizes", "compress")])
def test_attribute_of_another_class_names_its_workflow(results_by_workflow, name, hint):
    assert not hasattr(results_by_workflow["search"], name)
    with pytest.raises(ll.LowlandsError, match=hint):
        getattr(results_by_workflow["search"], name)


@pytest.mark.parametrize("workflow", ["fit", "compress"])
@pytest.mark.parametrize("name", ["best", "parameters", "compare", "coverage", "connect"])
def test_search_query_on_a_fit_points_to_the_model(results_by_workflow, workflow, name):
    with pytest.raises(ll.LowlandsError, match=r"results\.model\(\).*results\.errors\(\)"):
        getattr(results_by_workflow[workflow], name)()


@pytest.mark.parametrize("command", ["compare", "minima", "connect"])
def test_search_command_on_a_fit_is_an_error(results_by_workflow, run_cli, command):
    status, _, error = run_cli(command, results_by_workflow["fit"].folder)
    assert status == 1
    assert "needs the results of a search" in error


def test_stored_loss_of_a_fit_is_ignored(results_by_workflow):
    reader = get_reader(results_by_workflow["fit"])
    tables = reader.result_set.summary_tables
    assert math.isnan(reader.runs.best_loss[0])
    column_index = tables.runs.column_names.index("best_loss")
    runs = tables.runs.set_column(column_index, "best_loss", pa.array([0.5]))
    result_set = replace(reader.result_set, summary_tables=tables._replace(runs=runs))
    with pytest.raises(ll.LowlandsError, match="record no loss"):
        create_results(result_set, reader.storage, {}).best_of(None)


def test_search_figures_of_a_fit_are_placeholders():
    plot = make_fit_results(make_parts_problem("number")).plot
    assert all(map(is_placeholder, [plot.convergence(), plot.time_to_target(), plot.minima()]))


def test_compression_report_starts_with_the_size_figure(results_by_workflow):
    page = Path(results_by_workflow["compress"].report()).read_text()
    assert re.findall("<h3>(.*?)</h3>", page)[:2] == ["Error against size", "Predictions"]


def test_components_are_described_by_model_class_and_features():
    components = make_ensemble(make_parts_problem("two")).components
    sparse = replace(components[2], name="sparse linear", widths=(2, 1), activation="silu")
    assert list(map(describe_component, [*components, sparse])) == [
        "SiLU MLP on log inputs",
        "linear model on log inputs and piecewise-linear features",
        "Gaussian process",
        "sparse linear model",
    ]
