"""Differential evolution with restarts and increasing population size."""

from lowlands.strategies.algorithms.increasing_population import (
    IncreasingPopulationStrategy,
    RestartingSubpopulation,
)
from lowlands.strategies.base import RANDOM_START_INDEX
from lowlands.strategies.derivative_free import shade
from lowlands.strategies.execution.context import Context


class DifferentialEvolution(IncreasingPopulationStrategy):
    """Differential evolution: each point competes with a trial point built from difference vectors.

    The scale factor and the crossover rate adapt to recent successes (SHADE). When the population
    has converged, a descent tests its point for the list of minima, and the search restarts with a
    larger population.

    Use it for a multimodal function of few parameters that is mostly separable. For several
    populations with migration, use `Islands(kinds="differential")`.

    Example:
        >>> results = ll.run(problem, ll.DifferentialEvolution(), evaluations=20_000)
    """

    kind = "differential"

    def get_default_population(self, size: int) -> int:
        return shade.get_default_population_size(size)

    def create_search(
        self, subpopulation: RestartingSubpopulation, population_size: int, context: Context
    ) -> shade.ShadeState:
        is_restart = subpopulation.attempt_count > 0
        first_index = RANDOM_START_INDEX if is_restart else subpopulation.index * population_size
        start_indices = range(first_index, first_index + population_size)
        points = self.first_points(context, start_indices, self.spread, self.law)
        return shade.ShadeState.from_points(context, points)
