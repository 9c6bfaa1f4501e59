"""An experiment's manifest metadata, and its comparison with stored metadata."""

import importlib.metadata
import json
import platform
from functools import cache
from typing import Any

import lowlands
from lowlands.experiments.experiment import Experiment
from lowlands.settings import BenchmarkSettings
from lowlands.store.migrations import FORMER_DEFAULTS
from lowlands.strategies.common.errors import LowlandsError

STORED_SETTINGS = {"evaluations", "seconds", "target_loss", "repeats", "seed"}


@cache
def _get_versions() -> dict[str, str]:
    from llvmlite import binding

    packages = {name: importlib.metadata.version(name) for name in ("numpy", "numba", "pyarrow")}
    runtime_versions = {"lowlands": lowlands.__version__, "python": platform.python_version()}
    return runtime_versions | packages | {"cpu": binding.get_host_cpu_name()}


def describe_experiment(experiment: Experiment) -> dict[str, Any]:
    """Return the versions, settings, problems and strategies of `experiment` as plain values."""
    problems = zip(experiment.problem_names, experiment.problems, strict=True)
    workloads = zip(experiment.strategy_names, experiment.workloads, strict=True)
    return {
        "versions": _get_versions(),
        "settings": experiment.settings.model_dump(include=STORED_SETTINGS),
        "budget_shared_by": experiment.runs_per_default_budget,
        "problems": [
            {
                "name": name,
                "kind": problem.kind,
                "settings": problem.describe_settings(),
                "benchmark": problem.benchmark.model_dump(),
                "marks": problem.compute_data_fingerprint(),
                # Losses at a few probe points, evaluated when there is a results directory.
                "probes": None,
                "file": None,  # the store sets "file" and "model" if the problem is serialisable
                "model": None,
            }
            for name, problem in problems
        ],
        "strategies": [
            {
                "name": name,
                "settings": workload.describe(),
                "traits": workload.traits._asdict(),
                "own_code": bool(workload.user_code),
            }
            for name, workload in workloads
        ],
    }


def has_same_limits(manifest: dict[str, Any], experiment: Experiment) -> bool:
    """Return whether `experiment` has the budgets and targets that `manifest` stores."""
    stored = [BenchmarkSettings.from_manifest_entry(entry) for entry in manifest["problems"]]
    benchmarks = [problem.benchmark for problem in experiment.problems]
    settings = experiment.settings.model_dump(include=STORED_SETTINGS)
    return settings == manifest["settings"] and benchmarks == stored


def check_same_experiment(stored: dict[str, Any], current: dict[str, Any]) -> None:
    """Raise LowlandsError, naming the difference, if `current` differs from `stored`."""
    current = json.loads(json.dumps(current))
    for name in ("repeats", "seed"):
        old_value, new_value = stored["settings"][name], current["settings"][name]
        _check_setting_unchanged("the experiment", name, old_value, new_value)
    for section in ("problems", "strategies"):
        old_count, new_count = len(stored[section]), len(current[section])
        _check_setting_unchanged("the experiment", f"number of {section}", old_count, new_count)
        for old, new in zip(stored[section], current[section], strict=True):
            _check_entry_unchanged(old, new)


def _check_entry_unchanged(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Compare the `old` and `new` manifest entries of one problem or strategy."""
    owner = f'"{old["name"]}"'
    for name, old_value in old["settings"].items():
        new_value = new["settings"].get(name)
        former_default = FORMER_DEFAULTS.get((old["settings"].get("kind"), name))
        if new_value is not None or old_value != former_default:
            _check_setting_unchanged(owner, name, old_value, new_value)
    for key in "name", "kind":
        _check_setting_unchanged(owner, key, old.get(key), new.get(key))


def _check_setting_unchanged(owner: str, name: str, old: Any, new: Any) -> None:
    if old != new:
        raise LowlandsError(
            f"the settings of {owner} have changed: {name} was {old!s:.60} and is {new!s:.60}"
        )
