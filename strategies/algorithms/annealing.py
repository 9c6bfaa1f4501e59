"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi, 1983), and parallel tempering."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from lowlands.strategies.algorithms.island_model import (
    IslandModel,
    IslandModelState,
    Subpopulation,
    SubpopulationCount,
)
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Log, Point
from lowlands.strategies.common.settings import PositiveFloat, PositiveInt, declare_setting
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.local.state import BEST_POINT, POINT
from lowlands.strategies.operators.topology import Topology
from lowlands.strategies.workload import Traits

CALIBRATION_MOVES = 20  # trial moves that estimate the mean loss change, for the heuristic T_max
INITIAL_ACCEPTANCE_RATE = 0.8  # of a mean loss increase, at the heuristic T_max
DEFAULT_TEMPERATURE_RATIO = 1e-4  # the default T_min / T_max

DEFAULT_RANDOM_STEP = 0.1  # the default maximum step in each weight, also used by the trial moves
DEFAULT_GUIDED_STEP = 1.0  # the default h_max
MIN_STEP = 1e-12  # positive, so that the step can grow again
TARGET_ACCEPTANCE_RATE = 0.4  # the step shrinks below this rate, and grows above it
STEP_ADAPTATION_GAIN = 2  # the change in log(step) per unit of deviation from the target rate

# The default L. A cooling chain must equilibrate at each level, which takes longer with more
# weights.
MOVES_PER_WEIGHT = 2
MIN_MOVES = 30  # also L in tempering, where the temperatures are constant
MAX_MOVES = 500


@register_record(
    "annealing.chain",
    stored_names={
        "max_temperature": "hottest",
        "step_size": "move",
        "walk_statistics": "stretches",
    },
)
@dataclass
class AnnealingChain(Subpopulation):
    """One Markov chain, and its position in the temperature schedule."""

    max_temperature: float = 0.0  # T_max; 0 until the chain has a point with a finite loss
    temperature: float = 0.0
    step_size: float = 0.0  # the current maximum step
    cycle: int = 0  # completed passes from T_max to T_min
    level: int = 0  # within the cycle
    best: Point = field(default_factory=Point)  # of the cycle
    # The mean loss and acceptance rate of each walk at the current level.
    walk_statistics: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class WalkResult:
    """The end point and statistics of a sequence of Metropolis moves."""

    weights: np.ndarray
    loss: float
    best: Point
    mean_loss: float  # over the moves
    acceptance_rate: float  # the fraction of the moves that were accepted


def run_metropolis_walk(
    context: Context,
    start: np.ndarray,
    walk_optimiser: Optimiser,
    temperature: float,
    bias: float = 1.0,
) -> WalkResult:
    """Run compiled moves from `start` at a constant `temperature`.

    `walk_optimiser` is the optimiser "walk" or "guided_walk".
    """
    optimiser_state = walk_optimiser.start(context.objective, start, context.rng)
    state = optimiser_state.record
    state["temperature"] = temperature
    state["bias"] = bias
    context.run_optimiser(optimiser_state)
    best = Point(float(state["best_loss"]), optimiser_state.get_weights(BEST_POINT))
    move_count = int(state["iteration"])
    if not move_count:
        return WalkResult(start, math.inf, best, math.inf, 0.0)
    mean_loss = float(state["loss_sum"]) / move_count
    acceptance_rate = int(state["accepted_count"]) / move_count
    weights = optimiser_state.get_weights(POINT)
    return WalkResult(weights, float(state["loss"]), best, mean_loss, acceptance_rate)


class Annealing(IslandModel):
    """Simulated annealing: random moves that may increase the loss, less often at low temperature.

    A move that increases the loss by d is accepted with probability exp(-d / T). By default several
    chains run at fixed temperatures and swap their points (parallel tempering). With
    `tempering=False`, or one chain, they cool repeatedly from `t_max` to `t_min`. In both modes, a
    chain periodically refines its best point with the local optimiser.

    Use it for a function that has no useful gradient. If there is one, as on a network, try
    `Hopping` first.

    Example:
        >>> results = ll.run(problem, ll.Annealing(chains=8), evaluations=200_000)
    """

    kind = "annealing"

    chains: SubpopulationCount = declare_setting(4, "The number of chains.")
    topology: Topology = declare_setting(
        "none",
        "The migration topology of cooling chains: ring, full, none, or a list of (source, "
        "destination).",
    )
    t_max: PositiveFloat | None = declare_setting(
        None, "The initial or highest temperature; by default estimated from 20 trial moves."
    )
    t_min: PositiveFloat | None = declare_setting(
        None, "The final or lowest temperature; by default t_max / 10,000."
    )
    cooling: Annotated[float, Field(gt=0, lt=1)] = declare_setting(
        0.7, "The ratio of each temperature to the previous one, r."
    )
    moves: PositiveInt | None = declare_setting(
        None,
        "Moves per temperature, L; by default 30 in tempering, otherwise twice the number of "
        "weights.",
    )
    move: PositiveFloat | None = declare_setting(
        None, "The maximum step: 0.1 by default, or h_max = 1 when guided."
    )
    guided: bool = declare_setting(False, "Move along the gradient.")
    bias: PositiveFloat = declare_setting(1.0, "The bias S of the guided step.")
    tempering: bool = declare_setting(
        True, "Keep the chains at fixed temperatures and swap their points, instead of cooling."
    )

    @classmethod
    def textbook(cls, **changes: object) -> Self:
        """Create the preset with one slowly cooling chain, for teaching and comparison.

        Args:
            **changes: Settings that override the preset's.

        Returns:
            The strategy, named "annealing:textbook".

        Example:
            >>> strategy = ll.Annealing.textbook(cooling=0.95, guided=True)
        """
        preset: dict[str, Any] = {
            "name": "annealing:textbook",
            "chains": 1,
            "cooling": 0.9,
            "tempering": False,
        }
        preset.update(changes)
        return cls(**preset)

    @model_validator(mode="after")
    def _check_temperatures(self) -> Self:
        if self.t_max and self.t_min and self.t_min >= self.t_max:
            raise ValueError(f"t_min should be below t_max ({self.t_max}); got {self.t_min}")
        return self

    @property
    def traits(self) -> Traits:
        """Traits of a strategy whose generations are temperature levels."""
        return Traits(generations="temperatures")

    @property
    def subpopulation_count(self) -> int:
        return self.chains

    @property
    def is_synchronous(self) -> bool:
        """Whether epochs are synchronous, as tempering requires: a swap needs two idle chains."""
        return self._uses_tempering or super().is_synchronous

    def create_subpopulation(self, index: int) -> AnnealingChain:
        return AnnealingChain(index)

    @property
    def _uses_tempering(self) -> bool:
        """Whether the chains use parallel tempering. A single chain always cools."""
        return self.tempering and self.chains > 1

    def _get_max_step(self) -> float:
        return self.move or (DEFAULT_GUIDED_STEP if self.guided else DEFAULT_RANDOM_STEP)

    def _get_move_count(self, size: int) -> int:
        """Return L, the number of moves per walk, for `size` weights."""
        if self.moves:
            return self.moves
        if self._uses_tempering:
            return MIN_MOVES
        return min(max(MOVES_PER_WEIGHT * size, MIN_MOVES), MAX_MOVES)

    def _count_levels(self, chain: AnnealingChain) -> int:
        """Return the number of temperature levels between T_max and T_min."""
        ratio = self.t_min / chain.max_temperature if self.t_min else DEFAULT_TEMPERATURE_RATIO
        return max(1, math.ceil(math.log(ratio) / math.log(self.cooling)))

    def _initialize_chain(self, chain: AnnealingChain, context: Context) -> None:
        """Draw the starting point of `chain`, and estimate T_max from a few trial moves."""
        start_index = chain.index + self.chains * chain.generation
        start_indices = range(start_index, start_index + 1)
        (point,) = self.first_points(context, start_indices, self.spread, self.law)
        noise_shape = 0 if self.t_max else CALIBRATION_MOVES, len(point)
        noise = context.rng.uniform(-DEFAULT_RANDOM_STEP, DEFAULT_RANDOM_STEP, noise_shape)
        losses = context.losses(np.vstack([point, context.objective.nudge(point, noise)]))
        chain.set_point(point, losses[0])
        chain.generation += 1
        if losses[0] < math.inf:
            loss_changes = np.abs(losses[np.isfinite(losses)] - losses[0])
            mean_change = float(loss_changes.sum() / max(len(loss_changes) - 1, 1)) or 1.0
            chain.max_temperature = self.t_max or mean_change / -math.log(INITIAL_ACCEPTANCE_RATE)
            rank_fraction = chain.index % self.chains / max(self.chains - 1, 1)
            last_level = self._count_levels(chain) - 1
            level = last_level * (1 - rank_fraction) if self._uses_tempering else 0
            chain.temperature = chain.max_temperature * self.cooling**level
            chain.step_size = self._get_max_step()
            chain.generation = 0

    def advance_subpopulation(self, chain: Subpopulation, context: Context) -> None:
        """Run one walk of L moves. A temperature level of cycle c has 2 ** c walks."""
        assert isinstance(chain, AnnealingChain)
        if not chain.max_temperature:
            self._initialize_chain(chain, context)
            return
        move_count = self._get_move_count(context.objective.size)
        optimiser = Optimiser("guided_walk" if self.guided else "walk", move_count, chain.step_size)
        start = chain.weights[0]
        walk = run_metropolis_walk(context, start, optimiser, chain.temperature, self.bias)
        chain.set_point(walk.weights, walk.loss)
        chain.best = min(chain.best, walk.best, key=lambda point: point.loss)
        rate_error = walk.acceptance_rate - TARGET_ACCEPTANCE_RATE
        chain.step_size *= math.exp(STEP_ADAPTATION_GAIN * rate_error)
        chain.step_size = min(max(chain.step_size, MIN_STEP), self._get_max_step())
        chain.walk_statistics.append((walk.mean_loss, walk.acceptance_rate))
        if self._uses_tempering or len(chain.walk_statistics) == 2**chain.cycle:
            self._finish_level(chain, context)

    def _finish_level(self, chain: AnnealingChain, context: Context) -> None:
        """Log a temperature level and cool; at the end of a cycle, descend from its best point."""
        columns = zip(*chain.walk_statistics, strict=True)
        mean_loss, acceptance_rate = (sum(column) / len(column) for column in columns)
        context.log.generation(
            chain.index,
            chain.generation,
            chain.best.loss,
            mean_loss,
            temperature=chain.temperature,
            acceptance=acceptance_rate,
        )
        chain.generation += 1
        chain.level += 1
        chain.walk_statistics = []
        if not self._uses_tempering:
            chain.temperature *= self.cooling
        if chain.level < self._count_levels(chain):
            return
        descent = context.descend(chain.best.weights, self.optimiser, "annealed")
        chain.cycle += 1
        chain.level = 0
        chain.best = Point()
        if not self._uses_tempering:
            chain.temperature = chain.max_temperature
            chain.step_size = self._get_max_step()
            chain.set_point(descent.weights, descent.loss)

    def exchange_migrants(
        self, state: IslandModelState, rng: np.random.Generator, log: Log
    ) -> None:
        """Swap the points of adjacent chains when tempering, and otherwise migrate.

        A swap is accepted with probability exp((1/T - 1/T') (D - D')).
        """
        if not self._uses_tempering:
            super().exchange_migrants(state, rng, log)
            return
        chains = [
            chain
            for chain in state.subpopulations
            if isinstance(chain, AnnealingChain) and chain.max_temperature
        ]
        first_index = state.epoch % 2
        for a, b in zip(chains[first_index::2], chains[first_index + 1 :: 2], strict=False):
            exponent = (1 / a.temperature - 1 / b.temperature) * (a.losses[0] - b.losses[0])
            is_accepted = rng.random() < math.exp(min(exponent, 0))
            log.migration(state.epoch, a.index, b.index, a.losses[0], is_accepted)
            log.migration(state.epoch, b.index, a.index, b.losses[0], is_accepted)
            if is_accepted:
                _swap_points(a, b)


def _swap_points(a: AnnealingChain, b: AnnealingChain) -> None:
    a.weights, b.weights = b.weights, a.weights
    a.losses, b.losses = b.losses, a.losses
