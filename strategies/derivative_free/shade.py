"""Success-history adaptive differential evolution: SHADE (Tanabe and Fukunaga, 2013)."""

import math
from dataclasses import dataclass, field

import numpy as np

from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.derivative_free.base import PopulationSearch
from lowlands.strategies.derivative_free.bound_transform import compute_step_scale
from lowlands.strategies.execution.context import Context

MEMORY_SIZE = 6  # generations whose successful rates are stored
RATE_SAMPLING_SCALE = 0.1  # of the distributions around a stored rate
P_BEST_FRACTION = 0.2  # the best fraction of the population, towards which mutation moves


def get_default_population_size(size: int) -> int:
    """Return the default population size for `size` dimensions."""
    return min(10 + 3 * size, 100)


@register_record(
    "search.shade",
    stored_names={
        "population_size": "count",
        "stop_reason": "ended",
        "generation_count": "generations",
        "attempt_index": "attempt",
        "best_losses": "lows",
        "median_losses": "medians",
        "initial_range": "first_range",
        "mutation_factors": "factors",
        "crossover_rates": "crossings",
        "success_count": "successes",
    },
)
@dataclass(kw_only=True)
class ShadeState(PopulationSearch):
    """A population sorted best first. `losses` is empty until the first generation."""

    points: np.ndarray  # (population_size, size)
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))
    archive: np.ndarray  # (up to population_size, size) parents that were replaced
    mutation_factors: np.ndarray = field(default_factory=lambda: np.full(MEMORY_SIZE, 0.5))  # M_F
    crossover_rates: np.ndarray = field(default_factory=lambda: np.full(MEMORY_SIZE, 0.5))  # M_CR
    success_count: int = 0  # generations in which an offspring improved on its parent

    @classmethod
    def from_points(cls, context: Context, points: np.ndarray) -> "ShadeState":
        """Create a search with `points` (population_size, size) as its first generation."""
        scale = compute_step_scale(context.objective, points[0])
        return cls(
            scale=scale, population_size=len(points), points=points, archive=points[:0].copy()
        )

    def compute_stds(self) -> np.ndarray:
        return np.nan_to_num(self.points.std(0) / self.scale, posinf=0.0)

    def insert_migrant(self, weights: np.ndarray, loss: float) -> None:
        if len(self.losses):
            self.points[-1] = weights
            self.losses[-1] = loss
            self._sort_population()

    def run_generation(self, context: Context) -> np.ndarray:
        if not len(self.losses):
            self.losses = self.evaluate_points(self.points, context)
        else:
            self._evolve_population(context)
        self._sort_population()
        if context.is_noisy:
            context.recommend(self.points[: self.population_size // 2].mean(0))
        return self.losses

    def _sort_population(self) -> None:
        order = self.losses.argsort(kind="stable")
        self.points = self.points[order]
        self.losses = self.losses[order]
        self.update_best(self.points[0], self.losses[0])

    def _evolve_population(self, context: Context) -> None:
        """Create one offspring per point, which replaces its parent unless it is worse."""
        rng = context.rng
        slots = rng.integers(MEMORY_SIZE, size=self.population_size)
        rate_noise = RATE_SAMPLING_SCALE * rng.standard_normal(self.population_size)
        crossover_rates = (self.crossover_rates[slots] + rate_noise).clip(0, 1)
        mutation_factors = _sample_positive_cauchy(rng, self.mutation_factors[slots])
        offspring = self._create_offspring(context, mutation_factors, crossover_rates)
        # Re-evaluate the parents, so that none survives on one low noise sample.
        if context.is_noisy:
            points = np.concatenate([offspring, self.points])
            losses, self.losses = np.split(self.evaluate_points(points, context), 2)
        else:
            losses = context.losses(offspring)
        is_improved = losses < self.losses
        if is_improved.any():
            improvements = self.losses[is_improved] - losses[is_improved]
            self._update_memory(
                mutation_factors[is_improved], crossover_rates[is_improved], improvements
            )
            archive = np.concatenate([self.archive, self.points[is_improved]])
            self.archive = archive[rng.permutation(len(archive))[: self.population_size]]
        is_replaced = losses <= self.losses
        self.points[is_replaced] = offspring[is_replaced]
        self.losses[is_replaced] = losses[is_replaced]

    def _create_offspring(
        self, context: Context, mutation_factors: np.ndarray, crossover_rates: np.ndarray
    ) -> np.ndarray:
        """Apply current-to-pbest/1/bin. A move past a bound stops halfway to the bound."""
        rng = context.rng
        points = self.points
        population_size, size = points.shape
        candidates = np.concatenate([points, self.archive])
        indices = np.arange(population_size)
        p_best_count = max(2, int(P_BEST_FRACTION * population_size))
        p_best_indices = rng.integers(p_best_count, size=population_size)
        first_offsets = rng.integers(1, population_size, size=population_size)
        first_donors = (indices + first_offsets) % population_size
        second_offsets = rng.integers(1, len(candidates), size=population_size)
        second_donors = (first_donors + second_offsets) % len(candidates)
        moves = points[p_best_indices] - points + points[first_donors] - candidates[second_donors]
        crossover_mask = rng.random((population_size, size)) < crossover_rates[:, None]
        crossover_mask[indices, rng.integers(size, size=population_size)] = True
        offspring = np.where(crossover_mask, points + mutation_factors[:, None] * moves, points)
        clipped = context.objective.clip(offspring)
        return np.where(clipped == offspring, offspring, (clipped + points) / 2)

    def _update_memory(
        self, mutation_factors: np.ndarray, crossover_rates: np.ndarray, improvements: np.ndarray
    ) -> None:
        largest = improvements.max()
        weights = improvements / largest if largest < math.inf else np.ones(len(improvements))
        slot = self.success_count % MEMORY_SIZE
        self.mutation_factors[slot] = (weights @ mutation_factors**2) / (weights @ mutation_factors)
        self.crossover_rates[slot] = (weights @ crossover_rates) / weights.sum()
        self.success_count += 1


def _sample_positive_cauchy(rng: np.random.Generator, centres: np.ndarray) -> np.ndarray:
    """Sample Cauchy variates around `centres`, truncated to be positive and clipped at 1."""
    angles = rng.uniform(np.arctan(-centres / RATE_SAMPLING_SCALE), np.pi / 2)
    return (centres + RATE_SAMPLING_SCALE * np.tan(angles)).clip(1e-6, 1.0)
