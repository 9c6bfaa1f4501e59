"""The problem of `connect`: another problem's loss, without its target, refit or dataset."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lowlands.problems.base import Problem
from lowlands.problems.network import NetworkProblem
from lowlands.problems.network_objective import build_network_objective
from lowlands.strategies.gpu.device import get_gpu_unavailable_reason
from lowlands.utils.memory import check_memory

if TYPE_CHECKING:
    from lowlands.strategies.objectives.base import Objective


MATRICES_PER_WORKER = 10  # Hessian-sized matrices held at once


class SaddleSearchProblem(Problem):
    """A wrapper of `source` that stores no state, so that the dataset is stored only once."""

    kind = "terrain"
    family = "function"

    def __init__(self, source: Problem, name: str) -> None:
        self.source = source
        self.name = name
        self.metric_names = source.metric_names
        if source.device == "cuda" and not isinstance(source, NetworkProblem):
            self.device = "cpu" if get_gpu_unavailable_reason() else "cuda"

    @cached_property
    def objective(self) -> "Objective":
        """The objective of `source`; on the CPU for a network, as `connect` cannot fill a GPU."""
        source = self.source
        if isinstance(source, NetworkProblem) and source.device == "cuda":
            source.require_training_data()
            data = source.data
            return build_network_objective(source.network, data.x, data.y, data.weights, "cpu")
        return source.objective

    @property
    def user_code(self) -> list[Any]:
        """The user code of `source`."""
        return self.source.user_code

    def describe_settings(self) -> dict[str, Any]:
        return {"size": self.size}

    def compute_metrics(self, weights: np.ndarray) -> dict[str, float]:
        return self.source.compute_metrics(weights)

    def load_kernels(self) -> None:
        self.source.load_kernels()

    def check_memory(self, worker_count: int) -> None:
        self.source.check_memory(worker_count)
        description = f'the Hessians of "{self.name}"'
        check_memory(
            max(worker_count, 1) * MATRICES_PER_WORKER * 8 * self.size**2,
            description,
            "; use fewer workers",
        )
