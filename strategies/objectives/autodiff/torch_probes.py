"""Trial evaluations that determine how a PyTorch loss can be evaluated."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lowlands.strategies.gpu import planning
from lowlands.strategies.objectives.autodiff.torch_loss import ModuleLoss

FLOAT_BYTES = 8
SAVED_TENSOR_MARGIN = 3  # times a module's saved tensors, to allow for their gradients


def requires_autograd_graph(loss: ModuleLoss, point: np.ndarray) -> bool:
    """Return whether a noiseless `loss` fails or differs at `point` without an autograd graph."""
    with torch.enable_grad():
        expected = loss.compute_loss(loss.to_tracked_tensor(point)).detach()
    try:
        with torch.no_grad():
            actual = loss.compute_loss(loss.to_tracked_tensor(point))
            return not torch.isclose(actual, expected, equal_nan=True)
    except Exception:
        return True


def measure_bytes_per_point(loss: ModuleLoss, point: np.ndarray) -> int | None:
    """Return the bytes that the backward pass at `point` saves, or None if vmap fails on `loss`."""
    sizes: list[int] = []

    def record_size(tensor: Any) -> Any:
        sizes.append(tensor.numel())
        return tensor

    tensor = loss.to_tracked_tensor(point)
    try:
        with torch.enable_grad():
            with torch.autograd.graph.saved_tensors_hooks(record_size, lambda t: t):
                loss.compute_loss(tensor)
            torch.func.vmap(loss.compute_loss)(tensor[None]).sum().backward(inputs=[tensor])
    except RuntimeError:  # recurrent layers, or data-dependent control flow
        return None
    return FLOAT_BYTES * SAVED_TENSOR_MARGIN * (sum(sizes) + len(point))


def is_float32_accurate(loss: ModuleLoss, points: np.ndarray) -> bool:
    """Return whether the losses and gradients of `points` (k, size) are accurate in float32."""

    def compute_arrays(tensor: Any) -> list[np.ndarray]:
        return [result.cpu().numpy() for result in loss.compute_gradients(tensor)]

    tensor = torch.tensor(points, device=loss.device)
    try:
        float32_results = compute_arrays(tensor.float())
    except RuntimeError:  # the loss function holds tensors in float64
        return False
    return planning.is_float32_accurate(float32_results, compute_arrays(tensor))


def depends_on_tensors(loss: ModuleLoss, point: np.ndarray, tensors: Sequence[Any]) -> bool:
    """Return whether `loss` at `point` depends on any of `tensors`, which require gradients."""
    with torch.enable_grad():
        value = loss.compute_loss(loss.to_tracked_tensor(point))
        gradients = torch.autograd.grad(value, tensors, allow_unused=True)
    return any(gradient is not None for gradient in gradients)
