"""The island model: subpopulations advance independently for an epoch, and then migrate."""

import copy
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from lowlands.strategies.algorithms.chain_growth import INITIAL_CHAIN_COUNT, ChainGrowthSchedule
from lowlands.strategies.base import Strategy
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Log
from lowlands.strategies.common.settings import PositiveFloat, PositiveInt, declare_setting
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local.optimiser import (
    LocalOptimiserName,
    Optimiser,
    validate_local_optimiser,
)
from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.objectives.search_space import Distribution
from lowlands.strategies.operators.topology import Topology, list_edges, list_sources

SubpopulationCount = Annotated[int, Field(ge=1, le=4096)]

# Of the subpopulations added during a run, one in this many continues from a leader after each
# epoch, so that the best regions keep their fraction of the work.
FOLLOWER_INTERVAL = 4
# Subpopulations sampled at random; the one with the lowest loss is the leader.
LEADER_TOURNAMENT_SIZE = 16
MAX_GPU_TESTS = 8  # end points per GPU generation that are tested as minima


@register_record("epochs.member", stored_names={"epoch_evaluations": "spent"})
@dataclass
class Subpopulation:
    """An island, or a chain, which is a population of one. Individuals are sorted by loss."""

    index: int  # in `IslandModelState.subpopulations`
    weights: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (k, size)
    losses: np.ndarray = field(default_factory=lambda: np.empty(0))  # (k,)
    generation: int = 0
    epoch_evaluations: int = field(default=0, kw_only=True)  # of its last epoch

    def set_point(self, weights: np.ndarray, loss: float) -> None:
        """Replace the population with the single point `weights` (size,)."""
        self.weights = weights[None]
        self.losses = np.array([loss])

    def copy_best_point(self, leader: "Subpopulation") -> None:
        """Replace the population with a copy of the best point of `leader`."""
        self.set_point(leader.weights[0].copy(), leader.losses[0])

    def accepts_migrant(self, index: int, loss: float) -> bool:
        """Return whether a migrant's `loss` is new, and lower than the loss at `index`."""
        return bool(loss < self.losses[index] and loss not in self.losses)

    def insert_migrant(self, index: int, weights: np.ndarray, loss: float) -> None:
        """Replace the individual at `index` with a migrant, and sort the population."""
        self.weights[index] = weights
        self.losses[index] = loss
        order = self.losses.argsort(kind="stable")
        self.weights = self.weights[order]
        self.losses = self.losses[order]


@register_record("epochs.task", stored_names={"subpopulation": "member"})
@dataclass
class EpochTask:
    """The task that advances one subpopulation by one epoch."""

    subpopulation: Subpopulation
    effort: int  # evaluations to use, unless `interval` is set


@register_record(
    "epochs.state",
    stored_names={
        "subpopulations": "members",
        "planned_count": "planned",
        "absorbed_count": "absorbed",
        "ready_indices": "ready",
        "emigrants": "offers",
        "growth_schedule": "widening",
    },
)
@dataclass
class IslandModelState:
    """A run's subpopulations, and the progress of the current epoch."""

    subpopulations: list[Subpopulation]
    epoch: int = 0
    effort: int = 0  # of every task in this epoch
    planned_count: int = 0  # tasks of this epoch
    absorbed_count: int = 0  # outcomes of this epoch
    # The subpopulations that are waiting for a task; None if migration is synchronous.
    ready_indices: list[int] | None = None
    # By subpopulation index, the weights and losses of the emigrants from its last epoch.
    emigrants: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    growth_schedule: ChainGrowthSchedule | None = None


class IslandModel(Strategy):
    """A strategy of independent subpopulations. Subclasses implement `advance_subpopulation`."""

    max_known_minima = 1024  # only used to look up whether an ambiguous end point has been tested

    topology: Topology = declare_setting(
        "ring", "The migration topology: ring, full, none, or a list of (source, destination)."
    )
    interval: PositiveInt | None = declare_setting(
        None, "Generations per epoch; by default it grows with the run."
    )
    migrants: PositiveInt = declare_setting(
        1, "The number of best individuals sent along each edge after an epoch."
    )
    replacement: Literal["worst", "random"] = declare_setting(
        "worst", "The individual that a migrant replaces: worst or random."
    )
    local: LocalOptimiserName = declare_setting("auto", "The local optimiser.")
    iterations: PositiveInt | None = declare_setting(
        None, "The maximum number of iterations per descent."
    )
    step: PositiveFloat | None = declare_setting(None, "The optimiser's step size.")
    law: Distribution = declare_setting(
        "normal", "The distribution of initial weights: normal or uniform."
    )
    spread: PositiveFloat = declare_setting(
        0.5, "The standard deviation of initial weights, in units of 1 / sqrt(fan-in)."
    )

    @model_validator(mode="after")
    def _check_topology(self) -> Self:
        if not isinstance(self.topology, str):
            list_edges(self.topology, self.subpopulation_count)
        return self

    @property
    @abstractmethod
    def subpopulation_count(self) -> int:
        """The initial number of subpopulations."""

    @property
    def adds_subpopulations(self) -> bool:
        """Whether subpopulations are added during a run."""
        return False

    @property
    def is_synchronous(self) -> bool:
        """Whether all subpopulations finish an epoch before any starts the next."""
        return self.interval is not None

    @abstractmethod
    def create_subpopulation(self, index: int) -> Subpopulation:
        """Create the subpopulation with this `index`, without any points."""

    @abstractmethod
    def advance_subpopulation(self, subpopulation: Subpopulation, context: Context) -> None:
        """Advance `subpopulation` in place by one generation, hop or annealing walk."""

    def get_subpopulation_strategy(self, index: int) -> "IslandModel":
        """Return the strategy that advances the subpopulation at `index`."""
        return self

    @property
    def optimiser(self) -> Optimiser:
        """The local optimiser that the settings describe."""
        return Optimiser(self.local, self.iterations, self.step)

    def check(self, objective: Objective) -> None:
        super().check(objective)
        validate_local_optimiser(self.local, objective)

    def start(self, objective: Objective) -> IslandModelState:
        indices = range(self.subpopulation_count)
        state = IslandModelState(
            [self.get_subpopulation_strategy(k).create_subpopulation(k) for k in indices]
        )
        if not self.is_synchronous:
            state.ready_indices = list(indices)
            if self.adds_subpopulations:
                state.growth_schedule = ChainGrowthSchedule(objective.evaluation_seconds)
        return state

    def plan(self, state: IslandModelState, effort: int) -> EpochTask | None:
        if state.ready_indices is None:
            return self._plan_synchronous_task(state, effort)
        if not state.ready_indices:
            return None
        if state.growth_schedule:
            effort = min(effort, state.growth_schedule.max_task_evaluations)
        return EpochTask(state.subpopulations[state.ready_indices.pop(0)], effort)

    def _plan_synchronous_task(self, state: IslandModelState, effort: int) -> EpochTask | None:
        if state.planned_count == len(state.subpopulations):
            return None
        if state.planned_count == 0:
            state.effort = effort  # equal for all subpopulations, so that none delays the others
        state.planned_count += 1
        return EpochTask(state.subpopulations[state.planned_count - 1], state.effort)

    def get_affinity(self, task: EpochTask) -> int:
        return task.subpopulation.index

    def work(self, task: EpochTask, context: Context) -> Subpopulation:
        subpopulation = task.subpopulation
        strategy = self.get_subpopulation_strategy(subpopulation.index)
        generation_count = 0
        while not self._is_epoch_complete(generation_count, context.spent, task.effort):
            evaluations_before = context.spent
            strategy.advance_subpopulation(subpopulation, context)
            if context.spent == evaluations_before:  # prevents an infinite loop without evaluations
                context.losses(subpopulation.weights[:1])
            generation_count += 1
        subpopulation.epoch_evaluations = context.spent
        return subpopulation

    def _is_epoch_complete(self, generation_count: int, evaluation_count: int, effort: int) -> bool:
        """Return whether an epoch has reached `interval` generations, or else `effort`."""
        if self.interval:
            return generation_count >= self.interval
        return evaluation_count >= effort

    def absorb(
        self, state: IslandModelState, outcome: Subpopulation, rng: np.random.Generator, log: Log
    ) -> None:
        if state.growth_schedule:
            previous = state.subpopulations[outcome.index]
            state.growth_schedule.evaluations += outcome.epoch_evaluations
            state.growth_schedule.generations += outcome.generation - previous.generation
        state.subpopulations[outcome.index] = outcome
        state.absorbed_count += 1
        if state.ready_indices is not None:
            state.ready_indices.append(outcome.index)
            self._receive_migrants(outcome, state, rng, log)
            chain_count = state.growth_schedule.chain_count if state.growth_schedule else 0
            while len(state.subpopulations) < chain_count:
                state.ready_indices.append(len(state.subpopulations))
                state.subpopulations.append(_clone_leader(state, rng))
        if state.absorbed_count == len(state.subpopulations):
            if state.ready_indices is None:
                self.exchange_migrants(state, rng, log)
            state.epoch += 1
            state.planned_count = 0
            state.absorbed_count = 0

    def _select_emigrants(self, subpopulation: Subpopulation) -> tuple[np.ndarray, np.ndarray]:
        """Copy the best individuals of `subpopulation`.

        This precedes immigration, so a migrant crosses only one edge per epoch.
        """
        best = slice(self.migrants)
        return subpopulation.weights[best].copy(), subpopulation.losses[best].copy()

    def _receive_migrants(
        self, recipient: Subpopulation, state: IslandModelState, rng: np.random.Generator, log: Log
    ) -> None:
        """Send `recipient`, which has finished an epoch, its neighbours' latest emigrants."""
        state.emigrants[recipient.index] = self._select_emigrants(recipient)
        is_added = state.growth_schedule is not None and recipient.index >= INITIAL_CHAIN_COUNT
        if is_added and recipient.index % FOLLOWER_INTERVAL == 0:
            leader = _select_leader(state, rng)
            if leader.losses[0] < recipient.losses[0]:
                log.migration(state.epoch, leader.index, recipient.index, leader.losses[0], True)
                recipient.copy_best_point(leader)
            return
        for source in list_sources(self.topology, len(state.subpopulations), recipient.index):
            if source in state.emigrants:
                self._send_migrants(state, source, recipient, rng, log)

    def exchange_migrants(
        self, state: IslandModelState, rng: np.random.Generator, log: Log
    ) -> None:
        """Migrate along every edge of the topology, at the end of a synchronous epoch."""
        state.emigrants = {
            subpopulation.index: self._select_emigrants(subpopulation)
            for subpopulation in state.subpopulations
        }
        for source, destination in list_edges(self.topology, len(state.subpopulations)):
            self._send_migrants(state, source, state.subpopulations[destination], rng, log)
        state.emigrants = {}

    def _send_migrants(
        self,
        state: IslandModelState,
        source: int,
        recipient: Subpopulation,
        rng: np.random.Generator,
        log: Log,
    ) -> None:
        for weights, loss in zip(*state.emigrants[source], strict=True):
            last_index = len(recipient.losses) - 1
            index = last_index if self.replacement == "worst" else int(rng.integers(last_index + 1))
            is_accepted = recipient.accepts_migrant(index, loss)
            if is_accepted:
                recipient.insert_migrant(index, weights, loss)
            if loss < np.inf:
                log.migration(state.epoch, source, recipient.index, loss, is_accepted)


def _select_leader(state: IslandModelState, rng: np.random.Generator) -> Subpopulation:
    """Select a subpopulation by tournament among those that have finished an epoch.

    These always have the lowest indices.
    """
    entrant_indices = rng.integers(len(state.emigrants), size=LEADER_TOURNAMENT_SIZE).tolist()
    entrants = (state.subpopulations[index] for index in entrant_indices)
    return min(entrants, key=lambda entrant: entrant.losses[0])


def _clone_leader(state: IslandModelState, rng: np.random.Generator) -> Subpopulation:
    """Create a subpopulation with the best point and the adapted state of a leader."""
    leader = _select_leader(state, rng)
    clone = copy.deepcopy(leader)
    clone.index = len(state.subpopulations)
    clone.copy_best_point(leader)
    return clone
