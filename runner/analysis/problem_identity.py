"""Checks of whether a problem object, or another experiment, has the stored loss function."""

from lowlands.analysis.result_reader import ResultReader
from lowlands.problems.base import Problem
from lowlands.problems.fingerprint import (
    Probe,
    can_reproduce_losses,
    is_same_fingerprint,
    is_same_loss_function,
    probe_losses,
    select_reference_points,
)
from lowlands.problems.network import NetworkProblem
from lowlands.strategies.common.errors import LowlandsError

LOSS_SETTING_NAMES = ("hidden", "activation", "loss", "weight_decay", "size")


def resolve_problem(reader: ResultReader, problem: str | Problem | None) -> tuple[Problem, str]:
    """Return the problem object and its name in the results.

    `problem` is a name, or the problem object if the results directory cannot store it.
    """
    if not isinstance(problem, Problem):
        return reader.get_problem(problem), reader.resolve_problem_name(problem)
    for name in sorted(reader.problem_names, key=lambda name: name != problem.name):
        if matches_stored_problem(reader, problem, name):
            return problem, name
    raise LowlandsError(
        f'"{problem.name}" is not a problem of this experiment: it does not reproduce the '
        "stored losses. Have its code, data or bounds changed?"
    )


def matches_stored_problem(reader: ResultReader, problem: Problem, name: str) -> bool:
    """Return whether `problem` reproduces the losses stored under `name`."""
    entry = reader.get_problem_entry(name)
    problem.resolve_auto_settings()
    if (problem.kind, problem.size) != (entry["kind"], entry["settings"]["size"]):
        return False
    reference_points = select_reference_points(reader.result_set.summary_tables.runs, name)
    return can_reproduce_losses(problem, entry["probes"], reference_points)


def find_problem_differences(first: ResultReader, second: ResultReader, name: str) -> list[str]:
    """Return what differs in the problem `name` between the results `first` and `second`.

    The result lists the differing loss settings, or else "data, code or bounds" if the loss values
    differ.
    """
    first_entry = first.get_problem_entry(name)
    second_entry = second.get_problem_entry(name)
    if differences := [
        setting
        for setting in LOSS_SETTING_NAMES
        if first_entry["settings"].get(setting) != second_entry["settings"].get(setting)
    ]:
        return differences
    is_network = first_entry["kind"] == NetworkProblem.kind
    tolerance = NetworkProblem.loss_tolerance if is_network else Problem.loss_tolerance
    is_same = (
        is_same_fingerprint(first_entry["marks"], second_entry["marks"])
        and is_same_loss_function(_get_probes(first, name), _get_probes(second, name), tolerance)
        and not _has_conflicting_code(first, second, name)
        and not _has_conflicting_code(second, first, name)
    )
    return [] if is_same else ["data, code or bounds"]


def _has_conflicting_code(reader: ResultReader, other: ResultReader, name: str) -> bool:
    """Return whether the user code loaded in `reader` reproduces its losses but not `other`'s."""
    problem = reader.loaded_problems.get(reader.get_problem_index(name))
    if problem is None or not problem.user_code:
        return False
    matches_other = matches_stored_problem(other, problem, name)
    return not matches_other and matches_stored_problem(reader, problem, name)


def _get_probes(reader: ResultReader, name: str) -> list[Probe]:
    """Return the losses of problem `name` at its probe points.

    The result is empty if none are stored and the problem's code is not loaded.
    """
    entry = reader.get_problem_entry(name)
    if entry["probes"] is not None:
        return entry["probes"]
    if reader.get_problem_index(name) not in reader.loaded_problems and entry["file"] is None:
        return []
    problem = reader.get_problem(name)
    if not matches_stored_problem(reader, problem, name):
        raise LowlandsError(f'the data or code of "{name}" has changed since the search')
    return probe_losses(problem)
