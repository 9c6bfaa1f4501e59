"""The registry of built-in strategies, and the defaults."""

from typing import Any

from lowlands.strategies.algorithms import name_resolution
from lowlands.strategies.algorithms.annealing import Annealing
from lowlands.strategies.algorithms.basin_hopping import Hopping
from lowlands.strategies.algorithms.cma import CMA
from lowlands.strategies.algorithms.differential_evolution import DifferentialEvolution
from lowlands.strategies.algorithms.islands import Islands
from lowlands.strategies.algorithms.population_hopping import PopulationHopping
from lowlands.strategies.algorithms.portfolio import Portfolio
from lowlands.strategies.algorithms.restarts import Restarts
from lowlands.strategies.algorithms.sampling import Sampling
from lowlands.strategies.base import Strategy
from lowlands.strategies.distillation.workload import CompressionWorkload
from lowlands.strategies.ensembling.workload import FitWorkload
from lowlands.strategies.workload import Workload, WorkloadDescription

# The strategies that `lowlands run` compares on a dataset when none is named.
DEFAULT_COMPARISON: tuple[type[Strategy], ...] = (Restarts, Islands, Annealing, Hopping)
DEFAULT_GPU_COMPARISON: tuple[type[Strategy], ...] = (Restarts, Islands, PopulationHopping)
OTHER_STRATEGIES: tuple[type[Strategy], ...] = (
    PopulationHopping,
    Sampling,
    CMA,
    DifferentialEvolution,
    Portfolio,
)
BUILT_IN_STRATEGIES = {
    strategy.kind: strategy for strategy in DEFAULT_COMPARISON + OTHER_STRATEGIES
}
# The workloads that are not strategies, and that `resume` restores from a manifest.
MODEL_WORKLOADS: dict[str, type[Workload]] = {
    workload.kind: workload for workload in (FitWorkload, CompressionWorkload)
}
STRATEGY_FACTORIES = name_resolution.build_strategy_factories(BUILT_IN_STRATEGIES.values())
# Keyed by a problem's `Problem.family`.
DEFAULT_STRATEGIES: dict[str, type[Strategy]] = {"network": Hopping, "function": Portfolio}
DEFAULT_GPU_STRATEGY: type[Strategy] = PopulationHopping


def resolve_strategy(spec: Any) -> Strategy:
    """Resolve `spec`: a strategy, a name like "annealing:textbook", or a dict with `kind`."""
    return name_resolution.create_strategy(spec, STRATEGY_FACTORIES)


def restore_workload(description: WorkloadDescription) -> Workload:
    """Rebuild a built-in workload from the result of its `describe`."""
    settings = dict(description)
    workload_class = MODEL_WORKLOADS.get(settings.pop("kind"))
    return workload_class(**settings) if workload_class else resolve_strategy(description)
