"""The base class of population searches: best-point tracking and stopping criteria."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from lowlands.strategies.common.records import Descent, Point
from lowlands.strategies.execution.context import Context
from lowlands.strategies.execution.local_search import AUTO_OPTIMISER
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.minima.classification import Contraction
from lowlands.strategies.objectives.black_box.search_space import STEP_SCALES_PER_WIDTH

MAX_POPULATION_SIZE = 4096
RELATIVE_LOSS_TOLERANCE = 1e-13  # losses that differ by less are considered equal
MIN_RANGE_RATIO = 1e-22  # relative to the first generation's range, for losses that converge to 0
MIN_STD = 1e-14  # in step scales; about the rounding error of a weight
CONTRACTION_STD = 1e-8  # in step scales; a population this narrow confirms a minimum by itself
# A search stops early when its best loss exceeds the threshold by this many times its recent range.
EARLY_STOP_FACTOR = 10.0
REPEATS_GROWTH = 4  # factor per attempt in the evaluations of each point under noise
MAX_REPEATS = 64
STAGNATION_WINDOWS = 6  # without improvement, after which a search has stagnated
CHECK_INTERVAL = 4  # generations between checks that are too slow to run in every generation


def scale_population_size(population_size: int, doublings: float, context: Context) -> int:
    """Double `population_size` `doublings` times; under noise, half go to repeats instead."""
    doublings = doublings / 2 if context.is_noisy else doublings
    max_doublings = math.log2(MAX_POPULATION_SIZE / population_size)
    return round(population_size * 2 ** min(doublings, max_doublings))


@dataclass(kw_only=True)
class PopulationSearch(ABC):
    """One attempt of a population search, from its first generation until it stops."""

    scale: np.ndarray  # (size,) the step scale
    population_size: int
    best: Point = field(default_factory=Point)
    stop_reason: str | None = None  # "converged", "stagnant", "hopeless" or "known"
    generation_count: int = 0
    attempt_index: int = 0
    # Of the recent generations, oldest first.
    best_losses: list[float] = field(default_factory=list)
    median_losses: list[float] = field(default_factory=list)  # of the same generations
    initial_range: float = 0.0

    @abstractmethod
    def run_generation(self, context: Context) -> np.ndarray:
        """Run one generation, and return its losses in ascending order."""

    @abstractmethod
    def compute_stds(self) -> np.ndarray:
        """Return the population's standard deviations (size,), in step scales."""

    @abstractmethod
    def insert_migrant(self, weights: np.ndarray, loss: float) -> None:
        """Insert a migrant with `weights` and `loss` into the population."""

    @property
    def window(self) -> int:
        """The number of generations that count as recent (Hansen's rule for TolFun)."""
        return 10 + 30 * len(self.scale) // self.population_size

    @property
    def recent_range(self) -> float:
        """The loss range of the recent generations' better halves; initially infinite."""
        window = self.window
        if len(self.best_losses) < window:
            return math.inf
        return max(self.median_losses[-window:]) - min(self.best_losses[-window:])

    def advance_generation(self, context: Context, loss_threshold: float = math.inf) -> np.ndarray:
        """Call `run_generation`, and then check the stopping criteria."""
        self.generation_count += 1
        losses = self.run_generation(context)
        self.best_losses.append(float(losses[0]))
        self.median_losses.append(float(losses[len(losses) // 2]))
        if not self.initial_range and self.median_losses[-1] < math.inf:
            self.initial_range = self.median_losses[-1] - self.best_losses[-1]
        if not self.stop_reason and self.generation_count % CHECK_INTERVAL == 0:
            self.stop_reason = self._get_stop_reason(loss_threshold, context.is_noisy)
        return losses

    def evaluate_points(self, points: np.ndarray, context: Context) -> np.ndarray:
        """Return the losses (k,) of `points` (k, size).

        Under noise, later attempts average more and more evaluations. Ranks of single evaluations
        follow the typical loss, and would ignore rare, very large losses.
        """
        if not context.is_noisy:
            return context.losses(points)
        repeat_count = min(REPEATS_GROWTH**self.attempt_index, MAX_REPEATS)
        return np.mean([context.losses(points, common=True) for _ in range(repeat_count)], axis=0)

    def update_best(self, weights: np.ndarray, loss: float) -> None:
        """Update `best` if `loss` is lower."""
        if loss < self.best.loss:
            self.best = Point(float(loss), weights.copy())

    def _get_stop_reason(self, loss_threshold: float, is_noisy: bool) -> str | None:
        if self.compute_stds().max() < MIN_STD:
            return "converged"
        if self.best.loss == math.inf:
            return "stagnant"
        if not is_noisy:
            recent_range = self.recent_range
            rounding_range = RELATIVE_LOSS_TOLERANCE * abs(self.best.loss)
            if recent_range <= max(rounding_range, MIN_RANGE_RATIO * self.initial_range):
                return "converged"
            if self.best.loss - loss_threshold > EARLY_STOP_FACTOR * recent_range:
                return "hopeless"
        return "stagnant" if self._is_stagnant(2 if is_noisy else STAGNATION_WINDOWS) else None

    def _is_stagnant(self, window_count: int) -> bool:
        """Return whether the losses have not improved over `window_count` windows."""
        window = self.window
        if len(self.best_losses) < window_count * window:
            return False
        del self.best_losses[: -window_count * window]
        del self.median_losses[: -window_count * window]
        return all(
            sorted(values[-window:])[window // 2] >= sorted(values[:window])[window // 2]
            for values in (self.best_losses, self.median_losses)
        )

    def log_generation(
        self, context: Context, island: int, generation: int, losses: np.ndarray
    ) -> None:
        """Add a row to the `generations` table. `losses` must be sorted."""
        finite_losses = losses[: losses.searchsorted(math.inf)]
        if len(finite_losses):
            stds = self.compute_stds()
            best_loss = float(finite_losses[0])
            mean_loss = float(finite_losses.sum()) / len(finite_losses)
            diversity = math.sqrt(stds @ stds) / STEP_SCALES_PER_WIDTH
            context.log.generation(island, generation, best_loss, mean_loss, diversity=diversity)

    def verify_best_point(
        self, context: Context, origin: str, optimiser: Optimiser = AUTO_OPTIMISER
    ) -> Descent | None:
        """If the search converged, run a descent that verifies and records its best point."""
        if self.stop_reason != "converged" or context.is_noisy or self.best.loss == math.inf:
            return None
        contraction = None
        if self.compute_stds().max() < CONTRACTION_STD:
            resolution = min(self.recent_range, max(self.median_losses[-2:]) - self.best.loss)
            contraction = Contraction(CONTRACTION_STD * self.scale, resolution)
        evaluation_budget = context.typical_descent_cost // (2 if contraction else 1)
        return context.descend(
            self.best.weights,
            optimiser,
            origin,
            max_evaluations=evaluation_budget,
            contraction=contraction,
        )
