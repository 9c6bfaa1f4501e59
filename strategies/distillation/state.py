"""The state of a compression: its candidate architectures, and their best students."""

import math
from dataclasses import dataclass

import numpy as np

from lowlands.strategies.algorithms.basin_hopping import HoppingChain
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.mcmc.model_spec import ModelSpec
from lowlands.strategies.networks.ensemble import Student


@register_record(
    "compress.candidate",
    stored_names={"index": "number", "model_spec": "recipe", "task_count": "tasks"},
)
@dataclass
class CandidateArchitecture:
    """An architecture with its hopping chain and best student; also a task and its outcome."""

    index: int
    model_spec: ModelSpec
    chain: HoppingChain
    weights: np.ndarray | None = None  # the best, before any units were merged
    loss: float = math.inf  # of `weights`
    student: Student | None = None
    task_count: int = 0  # planned so far

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.model_spec.network.layout.size


@register_record("compress.state", stored_names={"pending_count": "pending"})
@dataclass
class CompressionState:
    """All candidate architectures, in ascending order of weight count."""

    candidates: list[CandidateArchitecture]
    pending_count: int = 0

    def compute_pareto_front(self) -> list[Student]:
        """Return the students that are more accurate than all smaller ones, smallest first."""
        students = [candidate.student for candidate in self.candidates if candidate.student]
        students.sort(key=lambda student: (student.size, student.relative_error_increase))
        pareto_front = []
        min_error_increase = math.inf
        for student in students:
            if student.relative_error_increase < min_error_increase:
                pareto_front.append(student)
                min_error_increase = student.relative_error_increase
        return pareto_front


def find_smallest_acceptable(pareto_front: list[Student], within: float | None) -> Student | None:
    """Return the smallest student whose error increase is at most `within`, if that is set."""
    if not within:
        return None
    acceptable = (student for student in pareto_front if student.relative_error_increase <= within)
    return next(acceptable, None)
