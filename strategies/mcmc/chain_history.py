"""The driver's history of a chain with its posterior samples, and the task that extends it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.execution.context import Context
from lowlands.strategies.mcmc.langevin_kernel import SQUARED_GRADIENT, WEIGHTS
from lowlands.strategies.mcmc.model_spec import STEPS_PER_BLOCK
from lowlands.strategies.mcmc.sampler import ChainSampler, ChainState, allocate_chain_vectors

BURN_IN_FRACTION = 1 / 3  # of a chain's current length; samples from this part are discarded
# Times the lower quartile of a model spec's noise. On noise-free data, a chain can hit a very steep
# region and lose its fit.
MAX_NOISE_RATIO = 3.0


class SampleRow(NamedTuple):
    """The status of a chain at the end of a task."""

    recipe: str
    rows: str  # the training subset: "fold 1" and so on, "training" or "all"
    chain: int  # renumbered after the cross-validation stage of a fit
    steps: int
    # Standard deviation relative to the target's; for the first target, if there are several.
    noise: float
    worker: str = ""


@register_record("chains.snapshot", stored_names={"noise_std": "noise"})
@dataclass
class PosteriorSample:
    """One network sampled by a chain."""

    weights: np.ndarray
    noise_std: float = 1.0  # the chain's value at that time; the geometric mean over the targets


@register_record(
    "chains.stretch",
    stored_names={
        "chain_index": "number",
        "block_count": "strides",
        "thinning_interval": "spacing",
        "samples": "snapshots",
    },
)
@dataclass
class ChainSegment:
    """The task that advances one chain, which also holds the task's outcome."""

    chain_index: int  # within the run
    chain: ChainState | None  # None if the chain has not started
    block_count: int  # blocks to run
    thinning_interval: int  # a sample is taken when the chain's block count is a multiple of this
    samples: dict[int, PosteriorSample] = field(default_factory=dict)  # keyed by block count


@register_record(
    "chains.track",
    stored_names={"max_samples": "most_snapshots", "start_block": "since", "samples": "snapshots"},
)
@dataclass
class ChainHistory:
    """A chain and its evenly thinned samples after burn-in."""

    max_samples: int
    chain: ChainState | None = None
    start_block: int = 0  # the block count when the chain switched to its current rows
    samples: dict[int, PosteriorSample] = field(default_factory=dict)
    is_busy: bool = False

    @property
    def block_count(self) -> int:
        """The number of completed blocks."""
        return self.chain.block_count if self.chain else 0

    def _compute_burn_in_end(self, block_count: int) -> float:
        """Return the end of burn-in, which is shorter for a chain resumed with more rows."""
        burn_in = BURN_IN_FRACTION / 2 if self.start_block else BURN_IN_FRACTION
        return self.start_block + burn_in * (block_count - self.start_block)

    def plan_segment(self, chain_index: int, block_count: int) -> ChainSegment:
        """Plan the next task. The thinning interval only doubles, so samples stay aligned."""
        self.is_busy = True
        end_block = self.block_count + block_count
        min_interval = (end_block - self._compute_burn_in_end(end_block)) / self.max_samples
        thinning_interval = 2 ** max(math.ceil(math.log2(min_interval)), 0)
        return ChainSegment(chain_index, self.chain, block_count, thinning_interval)

    def record_segment(self, segment: ChainSegment) -> None:
        """Apply the outcome of the completed `segment`."""
        self.is_busy = False
        self.chain = segment.chain
        burn_in_end = self._compute_burn_in_end(self.block_count)
        self.samples = {
            block_count: sample
            for block_count, sample in (self.samples | segment.samples).items()
            if block_count > burn_in_end and block_count % segment.thinning_interval == 0
        }


def collect_sample_weights(histories: list[ChainHistory]) -> np.ndarray:
    """Return the samples' weights (networks, size), except those with outlying noise."""
    samples = [sample for history in histories for sample in history.samples.values()]
    if not samples:
        return np.empty((0, 0))
    max_noise_std = MAX_NOISE_RATIO * np.quantile([sample.noise_std for sample in samples], 0.25)
    return np.array([sample.weights for sample in samples if sample.noise_std <= max_noise_std])


def run_segment(
    segment: ChainSegment,
    sampler: ChainSampler,
    context: Context,
    block_cost: float,
    subset_name: str,
) -> ChainState:
    """Run `segment` in place, charging `block_cost` evaluations per block.

    `subset_name` labels the row that is added to the `samples` table.
    """
    rng = context.rng
    chain = segment.chain = segment.chain or sampler.create_chain(rng)
    vectors = allocate_chain_vectors(chain)
    size = chain.vectors.shape[1]
    initial_evaluations = context.spent
    for completed_blocks in range(1, segment.block_count + 1):
        total_evaluations = initial_evaluations + completed_blocks * block_cost
        context.charge_evaluations(total_evaluations - context.spent)
        sampler.run_block(chain, vectors, rng)
        if not np.isfinite(vectors[WEIGHTS].sum() + chain.noise_precisions.sum()):
            block_count = chain.block_count
            chain = segment.chain = sampler.create_chain(rng)
            chain.block_count = block_count
            vectors = allocate_chain_vectors(chain)
        elif chain.block_count % segment.thinning_interval == 0:
            noise_std = math.exp(-np.log(chain.noise_precisions).mean() / 2)
            weights = sampler.extract_weights(chain, vectors)
            segment.samples[chain.block_count] = PosteriorSample(weights, noise_std)
        context.raise_if_stopped()
    chain.vectors = vectors[: SQUARED_GRADIENT + 1, :size].copy()
    is_regression = sampler.network.activation_and_loss[1].task == "regression"
    noise = chain.noise_precisions[0] ** -0.5 if is_regression else math.nan
    row = SampleRow(
        sampler.model_spec.name,
        subset_name,
        segment.chain_index,
        chain.block_count * STEPS_PER_BLOCK,
        float(noise),
    )
    context.log.add("samples", row)
    return chain
