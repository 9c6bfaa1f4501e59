"""The search space of a user's function: its bounds, initial guess and parameter scales.

A parameter is sampled uniformly within its bounds, unless it is unbounded or its initial guess is
very small relative to them. It is then sampled around the guess, over several orders of magnitude.
"""

from collections.abc import Callable

import numpy as np

from lowlands.strategies.objectives.search_space import (
    Distribution,
    SearchSpace,
    sample_standardized,
)

MAX_STD_DECADES = 1.5  # the largest standard deviation of log10(sample / guess)
MAX_DECADES = 12  # truncates the tails of the samples, which could overflow
# The probability of reversing the guess's sign, per decade of standard deviation.
SIGN_FLIP_RATE = 0.15
MAX_UNIFORM_WIDTH_RATIO = 1000  # with wider bounds, uniform samples would miss the guess's scale
STEP_SCALES_PER_WIDTH = 4  # step scales that span a parameter's bounds
MAX_SCALE_SHRINKAGE = 16  # of the step scale below the guess, so that a parameter can cross zero
# `embed_points` is linear within 1 / EMBED_GAIN of the guess's magnitude, and logarithmic beyond.
EMBED_GAIN = 10
EMBED_SPAN = 3  # about arcsinh(EMBED_GAIN), so that the guess maps to about 1


class FunctionSearchSpace(SearchSpace):
    """The continuous parameters of a user's function.

    Attributes:
        center: The initial guess, or without one the valid point nearest to 0.
        is_bounded: Whether every parameter has two finite bounds.
    """

    def __init__(
        self,
        bounds: np.ndarray,
        guess: np.ndarray | None,
        canonical: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Initialise from `bounds` (2, size), which is infinite for unbounded parameters."""
        is_finite = np.isfinite(bounds)
        guesses = [] if guess is None else [guess]
        super().__init__(bounds.shape[1], bounds if is_finite.any() else None, guesses)
        self.is_bounded = bool(is_finite.all())
        self._limits = bounds
        self._canonical = canonical
        lower, upper = bounds
        width = upper - lower
        self.center = np.clip(0.0, lower, upper) if guess is None else guess
        self._scale = np.where(self.center == 0, 1.0, np.abs(self.center))
        has_small_guess = (guess is not None) & (self.center != 0)
        has_small_guess &= MAX_UNIFORM_WIDTH_RATIO * self._scale < width
        self._is_uniform = np.isfinite(width) & ~has_small_guess
        self._width = np.where(self._is_uniform & (width > 0), width, 1.0)
        self._uniform_step_scale = 2.0 ** np.round(np.log2(self._width / STEP_SCALES_PER_WIDTH))
        self._is_all_uniform = bool(self._is_uniform.all())

    def sample_points(
        self, rng: np.random.Generator, point_count: int, spread: float, distribution: Distribution
    ) -> np.ndarray:
        shape = (point_count, self.size)
        lower, upper = self._limits
        points = np.where(self._is_uniform, lower, 0) + self._width * rng.random(shape)
        if not self._is_all_uniform:
            log_scale_points = self._sample_on_log_scale(rng, shape, spread, distribution)
            points = np.where(self._is_uniform, points, log_scale_points)
        return np.clip(points, lower, upper)

    def _sample_on_log_scale(
        self,
        rng: np.random.Generator,
        shape: tuple[int, int],
        spread: float,
        distribution: Distribution,
    ) -> np.ndarray:
        """Sample points of `shape` around `center`, and reflect them at the bounds."""
        std_decades = spread * MAX_STD_DECADES * rng.random((shape[0], 1))
        decades = std_decades * sample_standardized(rng, shape, distribution)
        magnitudes = self._scale * 10 ** decades.clip(-MAX_DECADES, MAX_DECADES)
        flip_probabilities = np.where(self.center == 0, 0.5, SIGN_FLIP_RATE * std_decades)
        is_flipped = rng.random(shape) < flip_probabilities
        points = np.where((self.center < 0) != is_flipped, -magnitudes, magnitudes)
        lower, upper = self._limits
        points = np.where(points < lower, 2 * lower - points, points)
        return np.where(points > upper, 2 * upper - points, points)

    def get_step_scale(self, points: np.ndarray) -> np.ndarray:
        """Return the step scale of each parameter at `points` (..., size), as powers of two."""
        if self._is_all_uniform:
            return self._uniform_step_scale
        min_magnitudes = np.where(self.center == 0, 1, self._scale / MAX_SCALE_SHRINKAGE)
        scales = 2.0 ** np.round(np.log2(np.maximum(np.abs(points), min_magnitudes)))
        return np.where(self._is_uniform, self._uniform_step_scale, scales)

    def embed_points(self, points: np.ndarray) -> np.ndarray:
        """Map the canonical form of `points` to coordinates in which the space spans about 1."""
        if self._canonical:
            points = np.asarray(self._canonical(points.copy()), float).reshape(points.shape)
        if self._is_all_uniform:
            return points / self._width
        log_scale_points = np.arcsinh(EMBED_GAIN * points / self._scale) / EMBED_SPAN
        return np.where(self._is_uniform, points / self._width, log_scale_points)
