"""Parent and survivor selection. A lower loss is fitter."""

from typing import Literal

import numpy as np

from lowlands.strategies.common.errors import LowlandsError

ParentRule = Literal["tournament", "rank", "lecture", "fittest"]
SurvivalRule = Literal["truncation", "probabilistic"]


def _sample_ranks(rng: np.random.Generator, population_size: int, sample_count: int) -> np.ndarray:
    """Sample ranks (0 is best) with probability proportional to population_size - rank."""
    cumulative_weights = np.cumsum(np.arange(population_size, 0, -1))
    levels = rng.integers(cumulative_weights[-1], size=sample_count)
    return np.searchsorted(cumulative_weights, levels, side="right")


def choose_parents(
    rng: np.random.Generator, losses: np.ndarray, rule: ParentRule, tournament_size: int
) -> np.ndarray:
    """Return the indices of the parents that `rule` selects, in random order."""
    population_size = len(losses)
    if rule == "lecture":  # individual i is selected with probability 1 - D_i / sum(D)
        is_finite = np.isfinite(losses)
        if losses.min() < 0:
            raise LowlandsError(
                f'parents="lecture" needs positive losses; got {losses.min():.4g}. Use '
                'parents="tournament" or "rank"'
            )
        loss_fractions = np.where(is_finite, losses / (losses[is_finite].sum() or 1), 1)
        return rng.permutation(np.flatnonzero(rng.random(population_size) >= loss_fractions))
    order = losses.argsort(kind="stable")
    if rule == "fittest":
        return rng.permutation(order[: max(2, population_size // 2)])
    if rule == "rank":
        return order[_sample_ranks(rng, population_size, population_size)]
    return order[rng.integers(population_size, size=(population_size, tournament_size)).min(1)]


def choose_survivors(
    rng: np.random.Generator,
    population_size: int,
    rule: SurvivalRule,
    survivor_fraction: float,
    elite_count: int,
) -> np.ndarray:
    """Return the ranks of the `population_size` survivors, best first, with repetitions."""
    if rule == "truncation":
        survivor_count = max(1, round(survivor_fraction * population_size), elite_count)
        ranks = np.arange(population_size) % survivor_count
    else:
        ranks = _sample_ranks(rng, population_size, population_size)
        ranks[:elite_count] = np.arange(min(elite_count, population_size))
    ranks.sort()
    return ranks
