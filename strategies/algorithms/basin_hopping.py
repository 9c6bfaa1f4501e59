"""Basin hopping (Wales and Doye, 1997): perturb, descend, and apply the Metropolis criterion."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from lowlands.strategies.algorithms.chain_growth import INITIAL_CHAIN_COUNT
from lowlands.strategies.algorithms.island_model import (
    MAX_GPU_TESTS,
    IslandModel,
    Subpopulation,
    SubpopulationCount,
)
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Descent
from lowlands.strategies.common.settings import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    declare_setting,
)
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.objectives.base import (
    Objective,
    get_descent_batch_size,
    get_generation_batch_size,
)
from lowlands.strategies.operators.batch import perturb_coordinates, perturb_units
from lowlands.strategies.operators.perturbations import (
    MOVES,
    get_default_move_weights,
    is_large_network,
    sample_move,
    should_use_unit_operators,
)
from lowlands.strategies.workload import Traits

Perturbation = Literal["auto", "reseed", "shrink", "split", "shake", "gaussian"]

MOVE_STATISTICS_DECAY = 0.95  # applied to a move's counts at each use
EXPLORATION_FRACTION = 0.2  # of the summed success rates, added to each move's rate
MIN_IMPROVEMENT = 1e-4  # relative; a smaller improvement does not count as progress
MIN_MOVE_IMPROVEMENT = 1e-6  # relative; with less, a move has only returned to the same minimum
PRIOR_SUCCESS_RATE = 0.2  # the success rate of an untried move, so that it is selected
LOSS_INCREASE_SMOOTHING = 0.1  # weight of the latest increase in the mean that sets the temperature
LOG_SPREAD_STD = 0.7  # of log(spread) at a restart, so that other scales are tried
# A large network's basin is evident long before convergence, so most of its descents are truncated.
TRUNCATED_ITERATIONS = 160
TRUNCATION_PROBABILITY = 0.85


@register_record(
    "hopping.chain",
    stored_names={
        "mean_loss_increase": "typical_rise",
        "best_loss": "lowest",
        "abandoned_loss": "left_at",
        "stalled_hops": "idle",
        "move_statistics": "record",
    },
)
@dataclass
class HoppingChain(Subpopulation):
    """A basin-hopping chain, and the success statistics of its moves."""

    mean_loss_increase: float = 0.0  # a running mean over the hops that increased the loss
    best_loss: float = math.inf  # since the chain's last restart
    # The lowest loss before a restart; a migrant must improve on it.
    abandoned_loss: float = math.inf
    stalled_hops: int = 0  # hops since `best_loss` last improved
    move_statistics: dict[str, tuple[float, float]] = field(default_factory=dict)  # successes, uses

    def accepts_migrant(self, index: int, loss: float) -> bool:
        is_new = loss + MIN_IMPROVEMENT * abs(loss) < self.abandoned_loss
        return super().accepts_migrant(index, loss) and is_new

    def copy_best_point(self, leader: Subpopulation) -> None:
        super().copy_best_point(leader)
        self.best_loss = math.inf
        self.abandoned_loss = math.inf
        self.stalled_hops = 0

    def compute_move_weights(self, base_weights: dict[str, float]) -> dict[str, float]:
        """Return `base_weights`, scaled by each move's recent success rate."""
        statistics = {move: self.move_statistics.get(move, (0.0, 0.0)) for move in base_weights}
        success_rates = {
            move: (success_count + PRIOR_SUCCESS_RATE) / (use_count + 1)
            for move, (success_count, use_count) in statistics.items()
        }
        exploration_bonus = EXPLORATION_FRACTION * sum(success_rates.values())
        return {
            move: base_weights[move] * (success_rate + exploration_bonus)
            for move, success_rate in success_rates.items()
        }

    def update_move_statistics(self, move: str, loss_before: float, loss_after: float) -> None:
        """Record a hop by `move`, from `loss_before` to `loss_after`."""
        success_count, use_count = self.move_statistics.get(move, (0.0, 0.0))
        success_count *= MOVE_STATISTICS_DECAY
        if loss_after < loss_before - MIN_MOVE_IMPROVEMENT * abs(loss_before):
            success_count += 1
        self.move_statistics[move] = success_count, MOVE_STATISTICS_DECAY * use_count + 1
        if loss_before < loss_after < math.inf:
            weight = LOSS_INCREASE_SMOOTHING if self.mean_loss_increase else 1
            self.mean_loss_increase += weight * (loss_after - loss_before - self.mean_loss_increase)


class Hopping(IslandModel):
    """Basin hopping: perturb a minimum, descend, and accept the result by the Metropolis criterion.

    On a network the perturbation reinitialises or splits hidden units, or shrinks or adds noise to
    the weights, and recently successful moves are selected more often. On other problems it is a
    Gaussian step. Several chains exchange points on a ring, and a chain that stalls restarts.
    Unless `chains` is given, chains are added during a run, so that it can use many workers.

    It is the default for networks: use it to reach the lowest loss. Its descents are not
    independent, so use `Restarts` to estimate how often each minimum is found.

    Example:
        >>> results = ll.run(problem, ll.Hopping(chains=8), evaluations=200_000)
    """

    kind = "hopping"

    chains: SubpopulationCount | None = declare_setting(
        None, "The number of chains; by default a few at first, and more as the run progresses."
    )
    perturbation: Perturbation = declare_setting(
        "auto",
        "gaussian, reseed, shrink, split or shake; auto is the default mix of moves for a "
        "network, otherwise gaussian.",
    )
    move: PositiveFloat = declare_setting(0.3, "The typical standard deviation of a Gaussian move.")
    temperature: NonNegativeFloat = declare_setting(
        0.3, "The temperature, as a fraction of the mean loss increase."
    )
    patience: PositiveInt = declare_setting(12, "Hops without improvement before a chain restarts.")

    @property
    def subpopulation_count(self) -> int:
        return self.chains or INITIAL_CHAIN_COUNT

    @property
    def adds_subpopulations(self) -> bool:
        """Whether chains are added during a run. Only a ring accepts any number of chains."""
        return self.chains is None and self.topology == "ring"

    @property
    def traits(self) -> Traits:
        """Traits of a strategy whose generations are hops."""
        return Traits(generations="hops")

    def fills_gpu(self, objective: Objective) -> bool:
        """Return whether descents fill a GPU. Named moves on hidden units are not batched."""
        return self.perturbation not in MOVES and objective.uses_gpu_descents(self.local)

    def check(self, objective: Objective) -> None:
        super().check(objective)
        if self.perturbation in MOVES and not objective.has_hidden_units:
            raise LowlandsError(
                f'perturbation="{self.perturbation}" needs a network with hidden units'
            )

    def create_subpopulation(self, index: int) -> HoppingChain:
        return HoppingChain(index)

    def _generate_starts(
        self, chain: HoppingChain, context: Context
    ) -> tuple[list[np.ndarray], str]:
        """Return one batch of starting points for the next hop of `chain`, and their origin."""
        rng = context.rng
        objective = context.objective
        hop_count = self.subpopulation_count * chain.generation
        batch_size = get_descent_batch_size(hop_count, objective.traits.descent_batch_size)
        if objective.batch_profile and self.fills_gpu(objective):
            lane_count = objective.batch_profile.lane_count
            batch_size = get_generation_batch_size(chain.generation, lane_count)
        if not chain.generation:
            start_indices = range(chain.index, chain.index + 1)
            return list(self.first_points(context, start_indices, self.spread, self.law)), "start"
        if chain.losses[0] == math.inf:
            spread = self.spread * math.exp(LOG_SPREAD_STD * rng.standard_normal())
            return list(objective.draw(rng, batch_size, spread, self.law)), "start"
        parents = np.broadcast_to(chain.weights[0], (batch_size, objective.size))
        if self.perturbation == "auto" and objective.has_hidden_units and self.fills_gpu(objective):
            return list(perturb_units(context, parents)[0]), "reseed"
        move: str = self.perturbation
        if move == "auto" and should_use_unit_operators(objective):
            move_weights = chain.compute_move_weights(get_default_move_weights(objective))
            move = sample_move(rng, move_weights)
        if move in MOVES:
            return [MOVES[move](context, chain.weights[0]) for _ in range(batch_size)], move
        return list(perturb_coordinates(context, parents, self.move)), "gaussian"

    def _choose_optimiser(self, chain: HoppingChain, context: Context) -> Optimiser:
        """Return the optimiser for the next hop, which may have a reduced iteration limit.

        A run's first descent is never truncated, since a small budget is best spent on it.
        """
        is_first = not chain.index and not chain.generation
        if self.iterations or is_first or not is_large_network(context.objective):
            return self.optimiser
        is_truncated = context.rng.random() < TRUNCATION_PROBABILITY
        return replace(self.optimiser, iterations=TRUNCATED_ITERATIONS if is_truncated else None)

    def advance_subpopulation(self, chain: Subpopulation, context: Context) -> None:
        assert isinstance(chain, HoppingChain)
        loss = float(chain.losses[0]) if chain.generation else math.inf
        if loss + MIN_IMPROVEMENT * abs(loss) < chain.best_loss:
            chain.best_loss = loss
            chain.stalled_hops = 0
        # The first of several chains stays in the best region, and the others explore new ones.
        if chain.stalled_hops >= self.patience and (chain.index or self.chains == 1):
            chain.abandoned_loss = min(chain.abandoned_loss, chain.best_loss)
            chain.best_loss = math.inf
            chain.losses[0] = math.inf
            loss = math.inf
        temperature = self.temperature * chain.mean_loss_increase
        # An increase d is accepted with probability exp(-d / T). The threshold is sampled first, so
        # that the descent can stop early.
        threshold = loss + temperature * context.rng.standard_exponential()
        starts, origin = self._generate_starts(chain, context)
        optimiser = self._choose_optimiser(chain, context)
        end_points = context.descend_batch(
            np.array(starts),
            optimiser,
            origin,
            loss_threshold=threshold,
            known_loss=loss,
            max_tests=MAX_GPU_TESTS,
        )
        best_index = end_points.losses.argmin()
        descent = Descent(
            end_points.weights[best_index],
            float(end_points.losses[best_index]),
            end_points.outcomes[best_index],
        )
        if origin != "start":
            chain.update_move_statistics(origin, loss, descent.loss)
        is_accepted = descent.loss <= threshold
        if is_accepted:
            chain.set_point(descent.weights, descent.loss)
        context.log.generation(
            chain.index,
            chain.generation,
            best_loss=min(loss, descent.loss),
            mean_loss=float(chain.losses[0]),
            temperature=temperature,
            acceptance=float(is_accepted),
        )
        chain.generation += 1
        chain.stalled_hops += 1
