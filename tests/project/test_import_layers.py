import ast
import functools
import graphlib
import importlib.util
import re
import subprocess
import sys

import pytest

from helpers.problems import ROOT
from lowlands.strategies import SOURCE_DIRECTORY
from lowlands.strategies.kernels.jit import list_kernel_sources
from lowlands.strategies.registry import BUILT_IN_STRATEGIES, MODEL_WORKLOADS
from lowlands.strategies.saddles.workload import ConnectWorkload

# From the top down. A component imports only components on later lines, except for annotations.
LAYER_ORDER = """
    __main__
    cli
    estimators jobs
    api
    workflows
    analysis driver
    experiments progress
    problems
    models
    data store
    settings utils
    cluster
    strategies.registry strategies.task
    strategies.distillation strategies.ensembling strategies.saddles
    strategies.algorithms
    strategies.base strategies.derivative_free strategies.mcmc
    strategies.operators strategies.workload
    strategies.execution
    strategies.minima
    strategies.objectives
    strategies.gpu strategies.numdiff
    strategies.local strategies.networks
    strategies.common strategies.kernels
    strategies.SOURCE_DIRECTORY
"""
# `Results.connect` runs a workflow, which it imports when called.
UPWARD_IMPORTS = {("lowlands.analysis.results", "workflows")}
LEVELS = {
    component: level
    for level, line in enumerate(LAYER_ORDER.splitlines())
    for component in line.split()
}
PACKAGES = {
    "runner": "lowlands",
    "cluster": "lowlands.cluster",
    "strategies": "lowlands.strategies",
}


@functools.cache
def list_modules(directory):
    modules = []
    for path in (ROOT / directory).rglob("*.py"):
        parts = path.relative_to(ROOT / directory).with_suffix("").parts
        modules.append((".".join([PACKAGES[directory], *parts]), ast.parse(path.read_text())))
    return modules


def iter_runtime_nodes(node):
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from iter_runtime_nodes(child)


@functools.cache
def list_imports(directory):
    """Return (module, imported name) pairs, including those in functions but not annotations."""
    pairs = []
    for module, tree in list_modules(directory):
        for node in iter_runtime_nodes(tree):
            if isinstance(node, ast.Import):
                pairs += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                pairs += [(module, f"{node.module}.{alias.name}") for alias in node.names]
    return pairs


def list_internal_imports(*directories):
    pairs = [pair for directory in directories for pair in list_imports(directory)]
    return [pair for pair in pairs if pair[1].startswith("lowlands.")]


def get_component(name):
    parts = name.split(".")[1:]
    return ".".join(parts[: 2 if parts[0] == "strategies" else 1])


@pytest.mark.slow
def test_components_import_only_lower_layers():
    upward_imports = {
        (module, get_component(name))
        for module, name in list_internal_imports(*PACKAGES)
        if get_component(module) != get_component(name)
        and LEVELS[get_component(module)] >= LEVELS[get_component(name)]
    }
    assert upward_imports == UPWARD_IMPORTS


def test_modules_have_no_import_cycle():
    modules = {module for directory in PACKAGES for module, _ in list_modules(directory)}
    sorter = graphlib.TopologicalSorter()
    for module, name in list_internal_imports(*PACKAGES):
        parent = name.rpartition(".")[0]
        sorter.add(module, *modules & {name, parent, f"{parent}.__init__"} - {module})
    assert len(list(sorter.static_order())) > len(modules) // 2  # raises CycleError


def test_networks_import_no_kernels():
    pairs = list_imports("strategies")
    names = [name for module, name in pairs if get_component(module) == "strategies.networks"]
    assert names
    assert [name for name in names if ".kernels." in name or "numba" in name] == []


def test_runner_references_no_strategy_by_name():
    """The migrations are exempt, since they must name the strategies of old results."""
    for module, tree in list_modules("runner"):
        constants = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert module.endswith("migrations") or not constants & set(BUILT_IN_STRATEGIES), module


def test_only_workflows_import_concrete_workloads():
    workloads = [*BUILT_IN_STRATEGIES.values(), *MODEL_WORKLOADS.values(), ConnectWorkload]
    workload_modules = {workload.__module__ for workload in workloads}
    importers = {
        get_component(module)
        for module, name in list_internal_imports("runner", "cluster")
        if workload_modules & {name, name.rpartition(".")[0]}
    }
    assert importers == {"workflows"}


def test_cache_key_hashes_every_kernel_source_file():
    paths = [path.relative_to(SOURCE_DIRECTORY).with_suffix("") for path in list_kernel_sources()]
    hashed = {".".join(["lowlands.strategies", *path.parts]) for path in paths}
    internal_imports = list_internal_imports("strategies")
    kernel_modules = {module for module, name in internal_imports if ".kernels.jit." in name}
    assert kernel_modules
    assert kernel_modules <= hashed
    used = {name for module, name in internal_imports if module in kernel_modules}
    assert {name for name in used if not {name, name.rpartition(".")[0]} & hashed} == set()


def test_module_names_in_strings_exist():
    """Neither mypy nor a refactoring tool checks these."""
    names = {
        name
        for directory in PACKAGES
        for _, tree in list_modules(directory)
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for name in re.findall(r"(?:^|-m )(lowlands(?:\.[a-z_]+)+)$", node.value)
    }
    assert len(names) >= 3
    assert [name for name in names if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("directory", ["runner", "strategies"])
def test_only_the_cluster_package_imports_ray(directory):
    assert [pair for pair in list_imports(directory) if pair[1].split(".")[0] == "ray"] == []


def test_no_platform_specific_module_is_imported():
    names = {name.split(".")[0] for directory in PACKAGES for _, name in list_imports(directory)}
    assert not names & {"fcntl", "resource", "pwd", "grp", "termios", "pty", "posix", "syslog"}


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        (
            "lowlands.cluster.actors, lowlands.strategies.registry",
            "pandas sklearn matplotlib torch jax",
        ),
        ("lowlands.cli", "numpy pandas numba ray"),
        ("lowlands.api, lowlands.analysis.reports.html_report", "ray numba"),
    ],
)
@pytest.mark.slow
def test_workers_cli_and_analysis_avoid_heavy_imports(modules, forbidden):
    code = f"import sys, {modules}; print(*set({forbidden.split()}) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
