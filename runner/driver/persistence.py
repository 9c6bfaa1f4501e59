"""Create an experiment's results directory, and restore its runs from one."""

import math
from typing import Any

from lowlands.driver.checkpoint import RunCheckpoint
from lowlands.driver.run import RETRIED_STOP_REASONS, SavedRun
from lowlands.experiments.experiment import Experiment
from lowlands.experiments.manifest_metadata import (
    check_same_experiment,
    describe_experiment,
    has_same_limits,
)
from lowlands.problems.fingerprint import probe_losses
from lowlands.store import schemas
from lowlands.store.manifest import FORMAT_VERSION
from lowlands.store.writer import ResultsWriter
from lowlands.strategies.common.records import Minimum


def build_initial_manifest(experiment: Experiment) -> dict[str, Any]:
    """Return the manifest of `experiment` before it has any results."""
    custom_tables: dict[str, schemas.ColumnTypes] = {}
    for workload in experiment.workloads:
        schemas.declare_tables(custom_tables, workload.tables)
    return {"format": FORMAT_VERSION} | describe_experiment(experiment) | {"tables": custom_tables}


def create_results_directory(
    writer: ResultsWriter, experiment: Experiment, manifest: dict[str, Any]
) -> None:
    """Create the results directory, with each problem's saved state and probe values."""
    seconds_per_problem = (experiment.settings.seconds or math.inf) / len(experiment.problems)
    for entry, problem in zip(manifest["problems"], experiment.problems, strict=True):
        entry["probes"] = probe_losses(problem, seconds_per_problem)
    directory = writer.storage.local_directory
    saved_problems = [problem.serialize_state(directory) for problem in experiment.problems]
    writer.create_directory(manifest, saved_problems, len(experiment.run_specs))


def restore_runs(
    writer: ResultsWriter, experiment: Experiment, manifest: dict[str, Any]
) -> dict[int, SavedRun]:
    """Return each run's checkpoint and minima, by run index.

    The termination of each run that can now continue is reverted.
    """
    check_same_experiment(writer.manifest, manifest)
    is_open_ended = any(workload.is_open_ended for workload in experiment.workloads)
    keeps_terminations = has_same_limits(writer.manifest, experiment) and not is_open_ended
    lifetimes = [schemas.LIFETIME_PERMANENT]
    if keeps_terminations:
        lifetimes.append(schemas.LIFETIME_TERMINATION)
    chunks = writer.reopen_directory(manifest, lifetimes)

    user_strategies = [strategy for strategy in experiment.workloads if strategy.user_code]
    # `start` defines the state's classes, if the strategy imports them lazily.
    for strategy in user_strategies:
        strategy.start(experiment.problems[0].objective)
    checkpoints: dict[int, RunCheckpoint] = writer.read_checkpoints(
        has_user_code=bool(user_strategies)
    )
    for run_index, checkpoint in checkpoints.items():
        termination = checkpoint.termination
        if termination and (not keeps_terminations or termination.reason in RETRIED_STOP_REASONS):
            checkpoint.revert_termination()
            writer.stage_checkpoint(run_index, checkpoint)

    saved_runs: dict[int, SavedRun] = {
        index: (checkpoint, []) for index, checkpoint in checkpoints.items()
    }
    for chunk in chunks:
        if chunk.table == "finds":
            columns = [chunk.rows[name].to_numpy() for name in ("run", *Minimum._fields)]
            for run_index, *values in zip(*columns, strict=True):
                _, minima = saved_runs[run_index]
                minima.append(Minimum(*values))
    return saved_runs
