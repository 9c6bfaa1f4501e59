"""CMA-ES with restarts and increasing population size (IPOP: Auger and Hansen, 2005)."""

from lowlands.strategies.algorithms.increasing_population import (
    IncreasingPopulationStrategy,
    RestartingSubpopulation,
)
from lowlands.strategies.base import RANDOM_START_INDEX
from lowlands.strategies.common.settings import PositiveFloat, declare_setting
from lowlands.strategies.derivative_free import cma_es
from lowlands.strategies.execution.context import Context


class CMA(IncreasingPopulationStrategy):
    """CMA-ES: samples points from a normal distribution, and adapts its step size and covariance.

    It uses only the ranks of the losses, so non-differentiable points, discontinuities, noise and
    poor scaling hardly slow it. After convergence, a descent tests its point for the list of
    minima, and it restarts with a larger population, which smooths over finer local structure.

    Use it for a multimodal or noisy function of up to a few hundred parameters. `Portfolio`
    includes it. For several populations with migration, use `Islands(kinds="cma")`.

    Example:
        >>> results = ll.run(problem, ll.CMA(), evaluations=20_000)
    """

    kind = "cma"

    move: PositiveFloat = declare_setting(
        cma_es.GLOBAL_INITIAL_SIGMA,
        "The initial standard deviation, in step scales (a quarter of the bounds' width).",
    )

    def get_default_population(self, size: int) -> int:
        return cma_es.get_default_population_size(size)

    def create_search(
        self, subpopulation: RestartingSubpopulation, population_size: int, context: Context
    ) -> cma_es.CMAState:
        start_index = RANDOM_START_INDEX if subpopulation.attempt_count else subpopulation.index
        start_indices = range(start_index, start_index + 1)
        (point,) = self.first_points(context, start_indices, self.spread, self.law)
        search = cma_es.CMAState.from_point(context, point, self.move, population_size)
        search.update_best(point, context.losses(point[None])[0])
        return search
