"""The search space of an objective, and the spaces of networks and of a user's model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np

from lowlands.strategies.networks.layout import Layout

Distribution = Literal["normal", "uniform"]

DEFAULT_PARAMETER_STD = 0.3  # for sampling a model's parameter that is not part of a layer
MODEL_SPAN = 4  # of a model's space in each parameter, since they have a magnitude of about 1


class SearchSpace(ABC):
    """The valid points of an objective, and how to sample, perturb and compare them.

    A point is a flat float64 vector. `sample_points`, `clip_points` and `perturb_points` return
    valid points, so a subclass restricts the space by overriding them.

    Attributes:
        size: The number of parameters.
        bounds: (2, size) lower and upper bounds, infinite where absent; None if all are absent.
        guesses: The initial guesses, which are the first starting points.
    """

    def __init__(
        self, size: int, bounds: np.ndarray | None = None, guesses: Sequence[np.ndarray] = ()
    ) -> None:
        self.size = size
        self.bounds = bounds
        self.guesses = guesses

    @abstractmethod
    def sample_points(
        self, rng: np.random.Generator, point_count: int, spread: float, distribution: Distribution
    ) -> np.ndarray:
        """Sample starting points (point_count, size), at `spread` times the default scale."""

    def clip_points(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest valid points to `points` (..., size), which may be the same array."""
        if self.bounds is None:
            return points
        return np.minimum(np.maximum(points, self.bounds[0]), self.bounds[1])

    def get_step_scale(self, points: np.ndarray) -> np.ndarray | None:
        """Return the typical scale of each parameter near `points`, or None if all are 1.

        The result broadcasts against `points` (..., size).
        """
        return None

    def perturb_points(self, points: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the nearest valid points to `points` plus `noise`, in units of the step scale."""
        step_scale = self.get_step_scale(points)
        return self.clip_points(points + (noise if step_scale is None else noise * step_scale))

    def embed_points(self, points: np.ndarray) -> np.ndarray:
        """Map `points` to the coordinates in which distances are measured.

        A subclass scales them so that the space spans about 1.
        """
        return points


class NetworkSearchSpace(SearchSpace):
    """The unbounded weights of a layered network, sampled around 0 and scaled by fan-in."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.size)
        self._layout = layout

    def sample_points(
        self, rng: np.random.Generator, point_count: int, spread: float, distribution: Distribution
    ) -> np.ndarray:
        stds = spread * self._layout.initial_stds
        return sample_standardized(rng, (point_count, self.size), distribution) * stds


class ModelSearchSpace(SearchSpace):
    """The unbounded parameters of a PyTorch or JAX model, whose current values are `guess`.

    Parameters are sampled independently, with `means` (size,) and `stds` (size,).
    """

    def __init__(self, guess: np.ndarray, means: np.ndarray, stds: np.ndarray) -> None:
        super().__init__(len(guess), guesses=[guess])
        self._means = means
        self._stds = stds
        self._magnitudes = np.maximum(np.abs(guess), 1.0)

    def sample_points(
        self, rng: np.random.Generator, point_count: int, spread: float, distribution: Distribution
    ) -> np.ndarray:
        samples = sample_standardized(rng, (point_count, self.size), distribution)
        return self._means + spread * self._stds * samples

    def embed_points(self, points: np.ndarray) -> np.ndarray:
        """Map `points` so that the space spans about 1, on a log scale for large values."""
        return np.arcsinh(points / self._magnitudes) / (MODEL_SPAN * math.sqrt(self.size))


def sample_standardized(
    rng: np.random.Generator, shape: tuple[int, int], distribution: Distribution
) -> np.ndarray:
    """Sample an array of `shape` from `distribution`, with mean 0 and variance 1."""
    if distribution == "normal":
        return rng.standard_normal(shape)
    return rng.uniform(-(3**0.5), 3**0.5, shape)
