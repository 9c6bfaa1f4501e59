"""Detection and seeding of randomness in a PyTorch loss."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lowlands.strategies.common.noise_detection import exceeds_rounding_error

RANDOM_FUNCTIONS = (
    "rand",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "poisson",
    "exponential",
)
# PyTorch's randomness may change only some calls' results, as a random row mask does.
CALLS_PER_POINT = 2
CALLS_PER_POINT_IF_RANDOM = 4
ROUNDING_TOLERANCE = 1e-12  # relative, for a float64 loss whose terms are summed in any order


class _RandomCallDetector(torch.overrides.TorchFunctionMode):
    """A context that records whether its code calls a PyTorch random function."""

    has_random_call = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").rstrip("_")
        self.has_random_call |= name in RANDOM_FUNCTIONS or name.startswith("rand")
        return func(*args, **(kwargs or {}))


def detect_noise(loss: Callable[[np.ndarray], float], points: Sequence[np.ndarray]) -> bool | None:
    """Return the value of `Objective.noisy` for `loss`, by repeated calls at `points`.

    The result is None if `loss` uses random numbers but its values are reproducible.
    """
    with _RandomCallDetector() as detector:
        loss(points[0])
    for point in points:
        first_loss, *repeated_losses = (
            loss(point)
            for _ in range(
                CALLS_PER_POINT_IF_RANDOM if detector.has_random_call else CALLS_PER_POINT
            )
        )
        for repeated_loss in repeated_losses:
            exceeds_rounding = detector.has_random_call and abs(
                repeated_loss - first_loss
            ) > ROUNDING_TOLERANCE * abs(first_loss)
            if exceeds_rounding or exceeds_rounding_error(
                first_loss, repeated_loss, abs(first_loss)
            ):
                return True
    return None if detector.has_random_call else False


@contextlib.contextmanager
def use_torch_seed(seed: int, device: str) -> Iterator[None]:
    """Seed PyTorch with `seed` within the context, and restore its RNG state afterwards."""
    is_gpu = device != "cpu"
    with torch.random.fork_rng([torch.cuda.current_device()] if is_gpu else []):
        torch.default_generator.manual_seed(seed)
        if is_gpu:
            torch.cuda.manual_seed(seed)
        yield
