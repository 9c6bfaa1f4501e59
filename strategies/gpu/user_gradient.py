"""The batched gradient of a user's PyTorch module or JAX function."""

from collections.abc import Callable

import numpy as np
import torch

from lowlands.strategies.gpu.device import get_torch_device


class UserGradient:
    """A `BatchGradient` of `compute`, which maps points (k, size) to their losses and gradients.

    The user's code may synchronise or have side effects, so no CUDA graph replays it. Lanes
    without a job evaluate `idle_point`, at which the loss is known to be defined.
    """

    is_capturable = False

    def __init__(
        self,
        compute: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
        idle_point: np.ndarray,
        dtype: torch.dtype,
    ) -> None:
        self._compute = compute
        self._idle_point = torch.tensor(idle_point, dtype=dtype, device=get_torch_device())

    def __call__(
        self, points: torch.Tensor, lane_jobs: torch.Tensor, results: torch.Tensor
    ) -> None:
        size = len(self._idle_point)
        points = torch.where(lane_jobs[:, None] >= 0, points[:, :size], self._idle_point)
        results[:, -1], results[:, :size] = self._compute(points)
