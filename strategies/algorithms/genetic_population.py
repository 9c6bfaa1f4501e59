"""The individuals of a genetic algorithm: an island, and its next generation."""

import math
from dataclasses import dataclass, field

import numpy as np

from lowlands.strategies.algorithms.island_model import Subpopulation
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Minimum
from lowlands.strategies.execution.context import Context
from lowlands.strategies.minima.index import MinimaIndex
from lowlands.strategies.operators.crossover_and_mutation import Genome

ORIGINS = ("", "start", "crossover", "mutation", "operator")
SURVIVOR, START, CROSSOVER, MUTATION, OPERATOR = range(5)
GPU_LOSS_TOLERANCE = 1e-5  # relative; float32 descents to one minimum agree this closely


@register_record(
    "islands.island", stored_names={"refined_loss": "trained", "initialized_count": "drawn"}
)
@dataclass
class Island(Subpopulation):
    """A population, with the genes that its weights are decoded from."""

    # (k, genes); empty until encoded from the weights
    genes: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    refined_loss: float = math.inf  # the result of the last descent from the best individual
    initialized_count: int = 0  # individuals of the initial population so far

    def insert_migrant(self, index: int, weights: np.ndarray, loss: float) -> None:
        """Insert a migrant, which has only weights, and clear the genes so they are re-encoded."""
        super().insert_migrant(index, weights, loss)
        self.genes = np.empty((0, 0))


@dataclass
class Offspring:
    """A generation under construction: the survivors, and new individuals not yet evaluated."""

    genes: np.ndarray  # (k, genes)
    losses: np.ndarray  # (k,)
    origins: np.ndarray  # indices into ORIGINS

    def add_individuals(self, genes: np.ndarray, origin: int) -> None:
        """Append new individuals with `genes` (k, genes), whose losses are not yet computed."""
        self.genes = np.concatenate([self.genes, genes])
        self.losses = np.concatenate([self.losses, np.full(len(genes), math.inf)])
        self.origins = np.concatenate([self.origins, np.full(len(genes), origin)])

    def drop_equal_losses(self, order: np.ndarray) -> np.ndarray:
        """Return `order`, which sorts the losses, with one individual for each distinct loss."""
        losses = self.losses[order]
        is_distinct = np.diff(losses) > GPU_LOSS_TOLERANCE * np.abs(losses[1:])
        return order[np.append(True, is_distinct)]

    def select_distinct(
        self, order: np.ndarray, capacity: int, genome: Genome, context: Context
    ) -> np.ndarray:
        """Return up to `capacity` of `order`, without individuals that are near a fitter one."""
        minima_index = MinimaIndex(context.geometry)
        radius = minima_index.distance_metric.capture_radius
        distinct_ranks: list[int] = []
        for rank, weights in enumerate(genome.decode_genes(self.genes[order])):
            loss = float(self.losses[order[rank]])
            if distinct_ranks and (loss == math.inf or len(distinct_ranks) == capacity):
                break
            if minima_index.find_nearby(weights, None, radius, len(minima_index)) is None:
                distinct_ranks.append(rank)
                if loss < math.inf:
                    minima_index.append(Minimum(loss, math.nan, weights))
        return order[distinct_ranks]
