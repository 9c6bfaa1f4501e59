"""Objectives that evaluate a batch of points in one call, with thread-local buffers."""

import threading
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from lowlands.strategies.gpu.interface import DescentBackend
from lowlands.strategies.local.state import GRADIENT, LOSS
from lowlands.strategies.objectives.base import Objective

if TYPE_CHECKING:
    from lowlands.strategies.gpu.lanes import BatchGradient


class BatchObjective(Objective):
    """An objective whose subclasses implement `_evaluate_points`, for losses and gradients."""

    has_exact_gradients = True
    _threads: threading.local  # not pickled; each worker creates its own

    @abstractmethod
    def _evaluate_points(self, request: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the losses of `points`, and their gradients if `request` is GRADIENT."""

    def _create_gpu_gradient(self, dtype: Any) -> "BatchGradient":
        """Return the batched gradient on the GPU, in the PyTorch type `dtype`."""
        raise NotImplementedError

    def get_backend(self) -> DescentBackend:
        if not hasattr(self._threads, "backend"):
            from lowlands.strategies.gpu.backend import GpuBackend

            assert self.batch_profile
            self._threads.backend = GpuBackend(
                self.size, self.batch_profile, self.traits.convergence, self._create_gpu_gradient
            )
        return self._threads.backend

    def compute_losses(self, points: np.ndarray) -> np.ndarray:
        losses, _ = self._evaluate_points(LOSS, points)
        return losses

    def compute_gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._evaluate_points(GRADIENT, points)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_threads"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _threads=threading.local())
