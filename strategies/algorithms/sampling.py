"""Posterior sampling: MCMC chains at the temperature of the data's noise, and their average."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from lowlands.strategies.base import Strategy
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Log
from lowlands.strategies.common.settings import declare_setting
from lowlands.strategies.execution.context import Context
from lowlands.strategies.mcmc.chain_history import (
    ChainHistory,
    ChainSegment,
    SampleRow,
    collect_sample_weights,
    run_segment,
)
from lowlands.strategies.mcmc.langevin_kernel import WEIGHTS
from lowlands.strategies.mcmc.model_spec import STEPS_PER_BLOCK, ModelSpec
from lowlands.strategies.mcmc.sampler import ChainSampler, load_kernel
from lowlands.strategies.mcmc.variance_calibration import build_chain_variance_models
from lowlands.strategies.networks.ensemble import Ensemble, RunEnsembles
from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.objectives.mlp.objective import NetworkObjective
from lowlands.strategies.workload import Traits


@register_record("sampling.state", stored_names={"model_spec": "recipe", "histories": "tracks"})
@dataclass
class SamplingState:
    """A run's model spec, and the history of each chain."""

    model_spec: ModelSpec
    histories: list[ChainHistory]


class Sampling(Strategy):
    """Posterior sampling: annealing chains that cool to the temperature set by the data's noise.

    The lowest minimum overfits, whereas an average over the low-loss region does not. So each chain
    samples that region, learning the noise variance and the relevance of each input, and the run's
    model averages their samples. The model has prediction intervals, and improves with more
    evaluations, seconds or workers.

    It needs a `NetworkProblem`, whose network it samples. `fit` does this for several
    architectures, and stacks them. A run's `best_loss` is only the lowest loss that a chain
    visited.

    Example:
        >>> problem = ll.NetworkProblem(X, y, hidden=(16, 16), activation="relu", weight_decay=0)
        >>> model = ll.run(problem, ll.Sampling(), seconds=5).model()
        >>> mean, deviation = model.predict(X, return_std=True)
    """

    kind = "sampling"
    tables: ClassVar = {"samples": SampleRow}

    polish: bool = declare_setting(False, "End the run with a descent from its best point.")
    chains: Annotated[int, Field(ge=1, le=4096)] = declare_setting(
        8, "The number of chains; each can use one worker."
    )
    snapshots: Annotated[int, Field(ge=2, le=1000)] = declare_setting(
        20, "The maximum number of samples per chain, evenly spaced over its last two thirds."
    )
    step: Annotated[float, Field(gt=0, le=0.5)] = declare_setting(
        0.1, "The step size, in conditional standard deviations of a weight."
    )
    prior: Literal["learnt", "decay"] = declare_setting(
        "learnt", "learnt, for each input and layer; or decay, to use the problem's weight decay."
    )

    @property
    def traits(self) -> Traits:
        """Traits of a strategy whose model is an ensemble."""
        return Traits(averages=True)

    def check(self, objective: Objective) -> None:
        super().check(objective)
        if not isinstance(objective, NetworkObjective) or objective.requirements.gpus:
            raise LowlandsError(
                'sampling needs a NetworkProblem with device="cpu", whose noise it models; use '
                "annealing for other losses"
            )

    def load_kernels(self) -> None:
        load_kernel()

    def start(self, objective: Objective) -> SamplingState:
        assert objective.network
        decay = objective.network.decay if self.prior == "decay" else None
        problem_spec = ModelSpec.from_network(objective.network, self.label)
        model_spec = replace(problem_spec, decay=decay, step_size=self.step)
        return SamplingState(model_spec, [ChainHistory(self.snapshots) for _ in range(self.chains)])

    def plan(self, state: SamplingState, effort: int) -> tuple[ModelSpec, ChainSegment] | None:
        histories = state.histories
        idle_indices = [index for index, history in enumerate(histories) if not history.is_busy]
        if not idle_indices:
            return None
        chain_index = min(idle_indices, key=lambda index: histories[index].block_count)
        history = histories[chain_index]
        # A small fraction of the progress so far, so that the chains have similar lengths wherever
        # the budget ends.
        block_count = max(min(effort // (2 * STEPS_PER_BLOCK), 2 + history.block_count // 8), 1)
        return state.model_spec, history.plan_segment(chain_index, block_count)

    def get_affinity(self, task: tuple[ModelSpec, ChainSegment]) -> int:
        return task[1].chain_index

    def work(self, task: tuple[ModelSpec, ChainSegment], context: Context) -> ChainSegment:
        model_spec, segment = task
        objective = context.objective
        assert isinstance(objective, NetworkObjective)
        sampler = _get_sampler(model_spec, objective)
        if segment.chain is None:
            has_start = segment.chain_index < len(self.start_from)
            start = np.array(self.start_from[segment.chain_index]) if has_start else None
            segment.chain = sampler.create_chain(context.rng, start)
            context.losses(segment.chain.vectors[[WEIGHTS]])
        chain = run_segment(segment, sampler, context, 2 * STEPS_PER_BLOCK, "training")
        context.losses(chain.vectors[[WEIGHTS]])
        return segment

    def absorb(
        self, state: SamplingState, outcome: ChainSegment, rng: np.random.Generator, log: Log
    ) -> None:
        state.histories[outcome.chain_index].record_segment(outcome)

    def build_ensembles(self, state: SamplingState) -> RunEnsembles | None:
        networks = collect_sample_weights(state.histories)
        if not len(networks):
            return None
        component = state.model_spec.build_component(networks)
        chains = [history.chain for history in state.histories if history.chain]
        variance_models = build_chain_variance_models(state.model_spec, chains)
        return RunEnsembles(Ensemble([component], variance_models, has_uncertainty=True))


def _get_sampler(model_spec: ModelSpec, objective: NetworkObjective) -> ChainSampler:
    """Return the sampler for `model_spec`; a worker caches only the latest."""
    cache = objective.thread_cache
    cache_key = repr(model_spec)
    if cache_key not in cache:
        rows = objective.rows
        x, y = rows.get_first_rows(rows.row_count)
        row_weights = rows.get_first_row_weights(rows.row_count) if rows.is_weighted else None
        cache.clear()
        cache[cache_key] = ChainSampler(model_spec, x[:-1].T, y.T, row_weights)
    return cache[cache_key]
