"""Validation for resuming: the experiment must be unchanged, and its budget no smaller."""

import math
from typing import Any

import pyarrow as pa

from lowlands.experiments.experiment import Experiment, flatten_to_list
from lowlands.experiments.manifest_metadata import (
    check_same_experiment,
    describe_experiment,
    has_same_limits,
)
from lowlands.problems.base import Problem
from lowlands.problems.fingerprint import (
    can_reproduce_losses,
    is_same_fingerprint,
    select_reference_points,
)
from lowlands.settings import BenchmarkSettings, ExperimentSettings
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.registry import restore_workload
from lowlands.strategies.workload import Workload


def build_resumed_experiment(
    manifest: dict[str, Any],
    runs: pa.Table,
    problems: Any,
    strategies: Any,
    overrides: dict[str, Any],
) -> Experiment:
    """Build the experiment that resumes `manifest`, with `overrides` applied to its settings.

    `runs` is the stored runs table. `problems`, and `strategies` if given, must match the stored
    ones.
    """
    stored_settings = ExperimentSettings(**manifest["settings"])
    stored_benchmarks = _read_benchmarks(manifest)
    problems = flatten_to_list(problems)
    problems[: len(stored_benchmarks)] = map(_apply_stored_benchmark, problems, stored_benchmarks)
    has_new_problem_budget = any(
        isinstance(problem, Problem) and problem.benchmark.evaluations != stored.evaluations
        for problem, stored in zip(problems, stored_benchmarks, strict=False)
    )
    # Any new limit replaces both stored limits.
    if has_new_problem_budget or overrides.keys() & {"evaluations", "seconds"}:
        overrides = {"evaluations": None, "seconds": None} | overrides
    settings = stored_settings.replace(**overrides)
    if strategies is None:
        strategies = _restore_workloads(manifest)
    experiment = Experiment.from_arguments(problems, strategies, settings)
    experiment.runs_per_default_budget = manifest["budget_shared_by"]
    for entry, problem in zip(manifest["problems"], experiment.problems, strict=False):
        problem.restore_auto_settings(entry["settings"])
    _check_experiment_unchanged(manifest, runs, experiment)
    if not has_same_limits(manifest, experiment):
        _check_new_limits(manifest, runs, experiment)
    return experiment


def _read_benchmarks(manifest: dict[str, Any]) -> list[BenchmarkSettings]:
    return [BenchmarkSettings.from_manifest_entry(entry) for entry in manifest["problems"]]


def _check_experiment_unchanged(
    manifest: dict[str, Any], runs: pa.Table, experiment: Experiment
) -> None:
    """Raise LowlandsError if the settings, data or code of `experiment` differ from `manifest`."""
    description = describe_experiment(experiment)
    check_same_experiment(manifest, description)
    seconds_per_problem = (experiment.settings.seconds or math.inf) / len(experiment.problems)
    entries = zip(experiment.problems, manifest["problems"], description["problems"], strict=True)
    for problem, stored, current in entries:
        if not is_same_fingerprint(stored["marks"], current["marks"]):
            raise LowlandsError(
                f'the data of "{stored["name"]}" has changed since the experiment started: its '
                "values, units, labels or held-out rows"
            )
        points = select_reference_points(runs, stored["name"])
        if not can_reproduce_losses(problem, stored["probes"], points, seconds_per_problem):
            raise LowlandsError(
                f'the data or code of "{stored["name"]}" has changed since the experiment started, '
                "or its bounds or initial guess: it no longer reproduces the stored losses"
            )


def _check_new_limits(manifest: dict[str, Any], runs: pa.Table, experiment: Experiment) -> None:
    """Raise LowlandsError if `experiment` has a smaller budget, or a target that a run passed."""
    settings = experiment.settings
    stored_settings = ExperimentSettings(**manifest["settings"])
    stored_benchmarks = _read_benchmarks(manifest)
    rows = runs.select(["problem", "evaluations", "best_loss"]).to_pylist()
    for spec, row in zip(experiment.run_specs, rows, strict=True):
        stored_benchmark = stored_benchmarks[spec.problem_index]
        stored_budget = stored_settings.evaluations or stored_benchmark.evaluations
        budget = experiment.get_evaluation_budget(spec)
        _check_total_budget("evaluations", budget, stored_budget or row["evaluations"])
        target = experiment.get_stopping_loss(spec)
        stored_target = stored_benchmark.get_stopping_loss(stored_settings.target_loss)
        # A run cannot be rolled back to the point at which it would have stopped.
        if target > stored_target and row["best_loss"] <= target:
            name = "target_loss" if target == settings.target_loss else "optimum + precision"
            raise LowlandsError(
                f'on "{row["problem"]}", a run is already below {name}={target:.15g}'
            )
    min_seconds = stored_settings.seconds or manifest["elapsed_seconds"]
    _check_total_budget("seconds", settings.seconds, min_seconds)


def _check_total_budget(name: str, total: float | None, min_total: float) -> None:
    if total is not None and total < min_total:
        raise LowlandsError(
            f"{name} is a total, so it must be at least {round(min_total, 2):,.15g}; got "
            f"{total:,.15g}"
        )


def _apply_stored_benchmark(problem: Any, stored_benchmark: BenchmarkSettings) -> Any:
    """Return `problem` with the stored optimum and budget for any that it does not set."""
    if not isinstance(problem, Problem) or stored_benchmark == BenchmarkSettings():
        return problem
    current_benchmark = problem.benchmark
    base_benchmark = stored_benchmark if current_benchmark.optimum is None else current_benchmark
    budget = current_benchmark.evaluations or stored_benchmark.evaluations
    return problem.as_benchmark(**dict(base_benchmark.replace(evaluations=budget)))


def _restore_workloads(manifest: dict[str, Any]) -> list[Workload]:
    for entry in manifest["strategies"]:
        if entry["own_code"]:
            raise LowlandsError(
                f'the strategy "{entry["name"]}" contains your own code, which a results '
                "directory never stores; pass strategies= again, or their TOML file with "
                "--experiment"
            )
    return [restore_workload(entry["settings"]) for entry in manifest["strategies"]]
