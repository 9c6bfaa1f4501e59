"""The base of CMA-ES and differential evolution: restarts with increasing population size."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from lowlands.strategies.algorithms.island_model import IslandModel, Subpopulation
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.settings import declare_setting
from lowlands.strategies.derivative_free.base import (
    MAX_POPULATION_SIZE,
    PopulationSearch,
    scale_population_size,
)
from lowlands.strategies.execution.context import Context
from lowlands.strategies.workload import Traits

# Relative; a smaller improvement only leads back to a minimum already found.
MIN_MIGRANT_IMPROVEMENT = 1e-6


@register_record(
    "attempts.member",
    stored_names={"attempt_count": "attempts", "best_finished_loss": "finished_at"},
)
@dataclass
class RestartingSubpopulation(Subpopulation):
    """An island that runs one search at a time, and exposes its best point for migration."""

    search: PopulationSearch | None = None
    attempt_count: int = 0  # searches started
    best_finished_loss: float = math.inf  # the lowest loss of the finished searches

    def accepts_migrant(self, index: int, loss: float) -> bool:
        is_new = loss + MIN_MIGRANT_IMPROVEMENT * abs(loss) < self.best_finished_loss
        return self.search is not None and is_new and super().accepts_migrant(index, loss)

    def insert_migrant(self, index: int, weights: np.ndarray, loss: float) -> None:
        assert self.search
        self.search.insert_migrant(weights, loss)
        self.set_point(weights, loss)


class IncreasingPopulationStrategy(IslandModel):
    """A strategy whose subpopulations search until convergence, and then restart larger."""

    population: Annotated[int, Field(ge=4, le=MAX_POPULATION_SIZE)] | None = declare_setting(
        None, "The initial population size; by default it depends on the number of weights."
    )
    growth: Annotated[float, Field(ge=1, le=10)] = declare_setting(
        2.0, "The factor by which the population size grows at each restart."
    )

    @property
    def traits(self) -> Traits:
        """Traits of a strategy whose generations are those of populations."""
        return Traits(generations="populations")

    @property
    def subpopulation_count(self) -> int:
        return 1

    @abstractmethod
    def get_default_population(self, size: int) -> int:
        """Return the default population size for `size` weights."""

    @abstractmethod
    def create_search(
        self, subpopulation: RestartingSubpopulation, population_size: int, context: Context
    ) -> PopulationSearch:
        """Create the next search of `subpopulation`, with `population_size` points."""

    def create_subpopulation(self, index: int) -> RestartingSubpopulation:
        return RestartingSubpopulation(index)

    def advance_subpopulation(self, subpopulation: Subpopulation, context: Context) -> None:
        assert isinstance(subpopulation, RestartingSubpopulation)
        if subpopulation.search is None:
            initial_size = self.population or self.get_default_population(context.objective.size)
            doublings = subpopulation.attempt_count * math.log2(self.growth)
            population_size = scale_population_size(initial_size, doublings, context)
            subpopulation.search = self.create_search(subpopulation, population_size, context)
            subpopulation.search.attempt_index = subpopulation.attempt_count
            subpopulation.attempt_count += 1
        search = subpopulation.search
        losses = search.advance_generation(context, subpopulation.best_finished_loss)
        search.log_generation(context, subpopulation.index, subpopulation.generation, losses)
        subpopulation.generation += 1
        best = search.best
        weights = best.weights if len(best.weights) else np.zeros(len(search.scale))
        subpopulation.set_point(weights, best.loss)
        if search.stop_reason:
            subpopulation.search = None
            if descent := search.verify_best_point(context, self.kind, self.optimiser):
                subpopulation.set_point(descent.weights, descent.loss)
            loss = float(subpopulation.losses[0])
            subpopulation.best_finished_loss = min(subpopulation.best_finished_loss, loss)
