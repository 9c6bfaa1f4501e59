"""The built-in network as an objective whose quasi-Newton descents run on a GPU."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lowlands.strategies.gpu import planning
from lowlands.strategies.gpu.device import GPU_PACKAGES, get_gpu_unavailable_reason
from lowlands.strategies.networks.network import Network
from lowlands.strategies.objectives.base import ResourceRequirements
from lowlands.strategies.objectives.mlp.objective import MAX_FLOAT32_MAGNITUDE, NetworkObjective

if TYPE_CHECKING:
    from lowlands.strategies.gpu.lanes import BatchGradient

# Estimated CPU seconds of an evaluation, below which one core is faster than the GPU's latency:
# that of a step in a CUDA graph, and that of a call from Python with its transfers.
MAX_CPU_DESCENT_SECONDS = 1e-5
MAX_CPU_EVALUATION_SECONDS = 1e-4


class GpuNetworkObjective(NetworkObjective):
    """A network objective that uses the CPU kernels for other optimisers, or without a GPU."""

    requirements = ResourceRequirements(gpus=1, packages=tuple(GPU_PACKAGES))

    def __init__(
        self, network: Network, x: np.ndarray, y: np.ndarray, row_weights: np.ndarray | None = None
    ) -> None:
        super().__init__(network, x, y, row_weights)
        traits = planning.plan_batches(
            self.size,
            planning.estimate_network_seconds(network.layout, len(x)),
            searches_in_float32=bool(self.rows.max_magnitude < MAX_FLOAT32_MAGNITUDE),
        )
        prefers_cpu = self.evaluation_seconds < MAX_CPU_DESCENT_SECONDS
        self.batch_profile = replace(traits, prefers_cpu=prefers_cpu)

    def _create_gpu_gradient(self, dtype: Any) -> "BatchGradient":
        from lowlands.strategies.gpu.network_gradient import create_network_gradient

        return create_network_gradient(self.network, self.rows.get_all_rows(), dtype)

    def _evaluate_points(self, request: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_cheap = self._pass_seconds < MAX_CPU_EVALUATION_SECONDS
        if is_cheap or not len(points) or get_gpu_unavailable_reason():
            return super()._evaluate_points(request, points)
        return self.get_backend().evaluate_points(points)
