"""The registry of problem classes that can be stored in a results directory."""

from pathlib import Path
from typing import Any

from lowlands.problems.dataset_problem import DatasetProblem
from lowlands.problems.distillation import DistillationProblem
from lowlands.problems.ensemble_fit import FitProblem
from lowlands.problems.network import NetworkProblem

PROBLEM_CLASSES: dict[str, type[DatasetProblem]] = {
    problem_class.kind: problem_class
    for problem_class in (NetworkProblem, FitProblem, DistillationProblem)
}


def restore_problem(kind: str, state: Any, directory: Path | None) -> DatasetProblem:
    """Rebuild a problem of the class named `kind` from its serialised `state`."""
    return PROBLEM_CLASSES[kind].from_state(state, directory)
