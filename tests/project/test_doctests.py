"""Runs every `>>>` example in the source. Each docstring is one test.

An example may use `ll`, `np`, `pd`, the fixtures in `SHARED_NAMES`, the tables that
`data_directory` writes, and the results directories in `RESULTS_DIRECTORIES`. It imports any other
module itself.
"""

import ast
import doctest
import shutil
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

import lowlands as ll
from helpers.problems import ROOT
from lowlands import api, estimators
from lowlands.analysis.plots import style
from lowlands.strategies.execution.budget import UNLIMITED, TaskLimits

SOURCE_FILES = sorted(
    path
    for package in ("runner", "strategies", "cluster")
    for path in ROOT.glob(f"{package}/**/*.py")
)
SHARED_NAMES = {
    *("X", "y", "labels", "regressor", "classifier"),
    *("problem", "results", "linked", "comparison", "model", "small"),
    *("context", "log", "start", "points", "policy", "observation"),
}
# The fixture that writes each directory.
RESULTS_DIRECTORIES = {
    "results/concrete": "concrete_directory",
    "results/concrete-cma": "concrete_cma_directory",
    "results/iris": "iris_directory",
    "results/benchmark": "benchmark_directory",
}
# The source text by which an example shows that it needs each optional library.
OPTIONAL_LIBRARIES = {
    "cma": "import cma",
    "jax": "import jax",
    "onnx": ".to_onnx(",
    "torch": "import torch",
}
# At any effort, a fit trains every kind of model unless `hidden` is set.
FIT_LIMITS = {"effort": 0.01, "hidden": 3, "ensemble": 4}


def iter_docstrings(node, name):
    """Yield (qualified name, docstring node) for every docstring in the syntax tree `node`."""
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        name = f"{name}.{node.name}"
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant):
            yield name, child.value
        else:
            yield from iter_docstrings(child, name)


def find_doctests():
    """Return the doctests by name. `doctest.DocTestFinder` would need to import every module."""
    parser = doctest.DocTestParser()
    doctests = {}
    for path in SOURCE_FILES:
        if ">>>" not in (source := path.read_text()):
            continue
        module_name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name, node in iter_docstrings(ast.parse(source), module_name):
            test = parser.get_doctest(str(node.value), {}, name, str(path), node.lineno - 1)
            if test.examples:
                doctests[name] = test
    return doctests


DOCTESTS = find_doctests()


def get_source(test):
    return "".join(example.source for example in test.examples)


@pytest.fixture(scope="module", autouse=True)
def _cap_budgets_and_disable_ray():
    """Replace the examples' realistic budgets by small ones, and force `workers=0`."""

    def limit_function(owner, name, max_evaluations=None, **limits):
        function = getattr(owner, name)

        def call_with_limits(*arguments, **keywords):
            if max_evaluations:
                evaluations = keywords.get("evaluations", max_evaluations)
                keywords["evaluations"] = min(evaluations, max_evaluations)
            return function(*arguments, **keywords | limits | {"seconds": None, "workers": 0})

        patch.setattr(owner, name, call_with_limits)

    build_fit_experiment = estimators.build_fit_experiment
    with pytest.MonkeyPatch.context() as patch:
        limit_function(ll, "run", 2000)
        limit_function(ll, "resume", 3000)
        limit_function(ll, "compress", 100_000)
        limit_function(ll.Results, "connect", 5000)
        limit_function(ll, "fit", **FIT_LIMITS)
        patch.setattr(
            estimators,
            "build_fit_experiment",
            lambda load, settings: build_fit_experiment(load, settings | FIT_LIMITS),
        )
        yield


@pytest.fixture(autouse=True)
def _reject_placeholder_figures(monkeypatch):
    """Fail an example whose results have no data for its plot."""
    save_figure = style.Figure.savefig

    def save_unless_placeholder(figure, *arguments, **keywords):
        assert not style.is_placeholder(figure)
        save_figure(figure, *arguments, **keywords)

    monkeypatch.setattr(style.Figure, "savefig", save_unless_placeholder)
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # `DataFrame.plot` opens figures there
        pyplot.close("all")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    cement, water, age = rng.uniform([150, 120, 1], [500, 240, 90], (100, 3)).T.round(1)
    concrete = pd.DataFrame({"cement": cement, "water": water, "age": age})
    concrete.head(4).to_csv(directory / "new_rows.csv", index=False)
    concrete["strength"] = 6 * cement / water * np.log1p(age) + rng.normal(0, 2, len(age))
    concrete.to_csv(directory / "concrete.csv", index=False)
    iris = load_iris(as_frame=True)
    flowers = iris.data.assign(species=iris.target_names[iris.target])
    flowers.to_csv(directory / "iris.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def X():
    return np.random.default_rng(0).normal(size=(60, 3))


@pytest.fixture(scope="module")
def y(X):
    return np.sin(X[:, 0]) + X[:, 1] * X[:, 2]


@pytest.fixture(scope="module")
def labels(y):
    return np.where(y > 0, "pass", "fail")


@pytest.fixture(scope="module")
def regressor(X, y):
    return ll.NetworkRegressor(random_state=0).fit(X, y)


@pytest.fixture(scope="module")
def classifier(X, labels):
    return ll.NetworkClassifier(random_state=0).fit(X, labels)


@pytest.fixture(scope="module")
def problem(data_directory):
    table_path = data_directory / "concrete.csv"
    return ll.NetworkProblem.from_table(table_path, "strength", hidden=4, weight_decay=1e-4)


@pytest.fixture(scope="module")
def results(problem):
    strategies = [ll.Restarts(), ll.Islands(), ll.Annealing(), ll.Hopping()]
    # `api.run` is not capped: the populations need this budget to migrate.
    return api.run(problem, strategies, evaluations=10_000, workers=0)


@pytest.fixture(scope="module")
def linked():
    double_well = ll.FunctionProblem(lambda x: (x[0] ** 2 - 1) ** 2 + x[1] ** 2, [(-2, 2)] * 2)
    return ll.run(double_well).connect()


@pytest.fixture(scope="module")
def fit_results(data_directory):
    return ll.fit(data_directory / "concrete.csv", "strength")


@pytest.fixture(scope="module")
def model(fit_results):
    return fit_results.model()


@pytest.fixture(scope="module")
def small(fit_results):
    return ll.compress(fit_results, max_weights=30)


@pytest.fixture(scope="module")
def concrete_directory(problem, tmp_path_factory):
    return ll.run(problem, "restarts", out=tmp_path_factory.mktemp("concrete") / "out").folder


@pytest.fixture(scope="module")
def concrete_cma_directory(problem, tmp_path_factory):
    return ll.run(problem, "cma", out=tmp_path_factory.mktemp("cma") / "out").folder


@pytest.fixture(scope="module")
def iris_directory(data_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("iris") / "out"
    return ll.fit(data_directory / "iris.csv", "species", out=output_directory).folder


@pytest.fixture(scope="module")
def benchmark_directory(tmp_path_factory):
    functions = {
        "sphere": lambda x: x @ x,
        "ellipsoid": lambda x: x[0] ** 2 + 100 * x[1] ** 2,
        "rosenbrock": lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2,
    }
    problems = [
        ll.FunctionProblem(function, [(-5, 5)] * 2, name=name).as_benchmark(optimum=0)
        for name, function in functions.items()
    ]
    strategies = [ll.Restarts(), ll.CMA(), ll.DifferentialEvolution()]
    output_directory = tmp_path_factory.mktemp("benchmark") / "out"
    return ll.run(problems, strategies, evaluations=200, repeats=5, out=output_directory).folder


@pytest.fixture(scope="module")
def comparison(benchmark_directory):
    return ll.load(benchmark_directory).comparison


@pytest.fixture
def context(problem):
    return ll.Context(problem.objective, np.random.default_rng(0), TaskLimits(UNLIMITED))


@pytest.fixture
def log():
    return ll.Log()


@pytest.fixture
def points(problem):
    return problem.objective.draw(np.random.default_rng(0), 4)


@pytest.fixture
def start(points):
    return points[0]


@pytest.fixture
def policy():
    policy_problem = ll.PolicyProblem(lambda policy: 0.0, inputs=4, outputs=2)
    return policy_problem.policy(np.ones(policy_problem.size))


@pytest.fixture
def observation():
    return np.ones(4)


def test_every_prompt_in_the_source_is_an_example():
    prompt_count = sum(path.read_text().count(">>>") for path in SOURCE_FILES)
    assert sum(len(test.examples) for test in DOCTESTS.values()) == prompt_count > 0


def test_no_example_has_a_doctest_directive():
    examples = [example for test in DOCTESTS.values() for example in test.examples]
    assert [example.source for example in examples if example.options] == []


@pytest.mark.parametrize("name", DOCTESTS)
@pytest.mark.slow
def test_example_prints_its_documented_output(name, request, data_directory, tmp_path, monkeypatch):
    test = DOCTESTS[name]
    source = get_source(test)
    for library, marker in OPTIONAL_LIBRARIES.items():
        if marker in source:
            pytest.importorskip(library)
    shutil.copytree(data_directory, tmp_path, dirs_exist_ok=True)
    for directory, fixture_name in RESULTS_DIRECTORIES.items():
        if f'"{directory}"' in source:
            shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    used_names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    test.globs = {"__name__": "__main__", "ll": ll, "np": np, "pd": pd} | {
        shared_name: request.getfixturevalue(shared_name)
        for shared_name in sorted(SHARED_NAMES & used_names)
    }
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    failure_reports = []
    if runner.run(test, out=failure_reports.append).failed:
        pytest.fail("".join(failure_reports), pytrace=False)


@pytest.mark.parametrize("work_example", ["Workload.work", "Context"])
def test_method_examples_form_a_working_strategy(work_example):
    """A doctest that defines a method never executes its body."""
    names = ["Workload.start", "Workload.plan", work_example, "Workload.absorb"]
    names += ["Workload.fills_gpu", "Strategy.check", "Strategy.polish_best_point"]
    suffixes = tuple(f".{name}" for name in names)
    methods = [get_source(test) for name, test in DOCTESTS.items() if name.endswith(suffixes)]
    assert len(methods) == len(names)
    namespace = {"__name__": "__main__", "ll": ll, "np": np}
    exec("class Example(ll.Strategy):\n" + textwrap.indent("".join(methods), "    "), namespace)
    strategy = namespace["Example"]()
    sphere = ll.FunctionProblem(lambda x: x @ x, bounds=[(-5, 5)] * 2)
    assert not strategy.fills_gpu(sphere.objective)
    assert ll.run(sphere, strategy, evaluations=500).best.loss < 1e-8
