"""Population basin hopping (Grosso, Locatelli and Schoen, 2007): perturb elites, and descend."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from lowlands.strategies.base import Strategy
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Log
from lowlands.strategies.common.settings import PositiveFloat, PositiveInt, declare_setting
from lowlands.strategies.execution.batch_descents import UNTESTED
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local.optimiser import (
    LocalOptimiserName,
    Optimiser,
    validate_local_optimiser,
)
from lowlands.strategies.objectives.base import Objective, get_gpu_batch_size
from lowlands.strategies.objectives.search_space import Distribution
from lowlands.strategies.operators.batch import perturb_coordinates, perturb_units
from lowlands.strategies.workload import Traits

DISTINCT_LOSS_TOLERANCE = 2e-4  # relative; elites whose losses are closer count as one
SELECTION_POWER = 2  # of the uniform sample that gives a parent's rank, which favours the best
CPU_CHILDREN = 4  # per generation; few, so that each builds on nearly all earlier ones
CPU_INITIAL_STARTS = 8
GPU_CHILDREN_PER_LANE = 1
RANDOM_START_PROBABILITY = 0.02  # that a later child is a random start
# One more generation may be pending after this many, so that a long run uses more workers.
GENERATIONS_PER_WORKER = 32
MAX_PENDING_TASKS = 256
TEST_INTERVAL = 16  # generations between tests of the elites that a GPU has left untested
SEED_LIMIT = 2**62  # exclusive


@register_record("population.elites")
@dataclass
class Elites:
    """End points, in ascending order of loss."""

    weights: np.ndarray  # (k, size)
    losses: np.ndarray  # (k,)
    outcomes: list[str]  # as in the table `descents`; "" once a task has continued or tested it

    def merge_elites(self, others: "Elites", capacity: int) -> "Elites":
        """Return the lowest `capacity` distinct end points of both sets; `others` wins ties."""
        losses = np.concatenate([others.losses, self.losses])
        order = losses.argsort(kind="stable")[: np.count_nonzero(losses < math.inf)]
        sorted_losses = losses[order]
        next_distinct_losses = sorted_losses + DISTINCT_LOSS_TOLERANCE * np.abs(sorted_losses)
        kept_indices: list[int] = []
        rank = 0
        while rank < len(order) and len(kept_indices) < capacity:
            kept_indices.append(order[rank])
            rank = int(np.searchsorted(sorted_losses, next_distinct_losses[rank], "right"))
        outcomes = others.outcomes + self.outcomes
        weights = np.vstack([others.weights, self.weights])
        kept_outcomes = [outcomes[index] for index in kept_indices]
        return Elites(weights[kept_indices], losses[kept_indices], kept_outcomes)

    def claim_indices(self, outcome: str, rank_limit: int, max_count: int) -> np.ndarray:
        """Return up to `max_count` indices below `rank_limit` with `outcome`, and clear it.

        No later task then selects the same elites.
        """
        outcomes = self.outcomes[:rank_limit]
        indices = [index for index, value in enumerate(outcomes) if value == outcome][:max_count]
        for index in indices:
            self.outcomes[index] = ""
        return np.array(indices, int)


@register_record(
    "population.task",
    stored_names={
        "random_start_range": "fresh_slots",
        "parent_indices": "parents",
        "continued_indices": "continued",
        "test_indices": "tested",
    },
)
@dataclass
class GenerationTask:
    """The descents of one task. Its index arrays refer to the rows of `weights`."""

    random_start_range: tuple[int, int]  # the range of the random starts' indices in the run
    weights: np.ndarray  # (k, size) the elites that the task needs
    parent_indices: np.ndarray  # one for each child
    continued_indices: np.ndarray  # elites that stopped at the iteration limit, and descend further
    test_indices: np.ndarray  # elites to test as minima
    threshold: float  # the loss above which an end point cannot become an elite


@register_record(
    "population.state",
    stored_names={
        "planned_count": "planned",
        "absorbed_count": "absorbed",
        "random_start_count": "fresh_count",
    },
)
@dataclass
class PopulationHoppingState:
    """A run's elites, and the counts from which its next generation is planned."""

    elites: Elites
    child_count: int  # in a generation of full size
    initial_starts: int  # random starts before the first perturbation
    seed: int = 0  # of the parent selection; sampled when the first generation is absorbed
    planned_count: int = 0  # generations
    absorbed_count: int = 0
    planned_descents: int = 0
    random_start_count: int = 0


class PopulationHopping(Strategy):
    """Basin hopping with a population: perturb the lowest end points so far, and descend from them.

    Each generation selects parents among the elites, favouring the best. On a network it
    reinitialises a few hidden units of each; on other problems it takes a Gaussian step. The
    children's end points replace the worst elites.

    It is the default on a GPU, where a generation has thousands of children. On a CPU, use it for
    long searches of a network in which `Hopping` stalls.

    Example:
        >>> results = ll.run(problem, ll.PopulationHopping(), seconds=10)
    """

    kind = "population"
    max_known_minima = 1024

    population: Annotated[int, Field(ge=1, le=4096)] = declare_setting(64, "The number of elites.")
    children: Annotated[int, Field(ge=1, le=100_000)] | None = declare_setting(
        None, "Descents per generation; by default 4 on a CPU, and enough to saturate a GPU."
    )
    local: LocalOptimiserName = declare_setting("auto", "The local optimiser.")
    iterations: PositiveInt = declare_setting(
        400, "The iteration limit of a child's descent. An elite that needs more continues later."
    )
    move: PositiveFloat = declare_setting(0.3, "The typical standard deviation of a Gaussian move.")
    law: Distribution = declare_setting(
        "normal", "The distribution of initial weights: normal or uniform."
    )
    spread: PositiveFloat = declare_setting(
        1.0, "The standard deviation of initial weights, in units of 1 / sqrt(fan-in)."
    )

    @property
    def traits(self) -> Traits:
        """Traits of a strategy whose generations are those of a population."""
        return Traits(generations="populations")

    def fills_gpu(self, objective: Objective) -> bool:
        return objective.uses_gpu_descents(self.local)

    def check(self, objective: Objective) -> None:
        super().check(objective)
        validate_local_optimiser(self.local, objective)

    def start(self, objective: Objective) -> PopulationHoppingState:
        elites = Elites(np.empty((0, objective.size)), np.empty(0), [])
        child_count, initial_starts = CPU_CHILDREN, CPU_INITIAL_STARTS
        if objective.batch_profile and self.fills_gpu(objective):
            child_count = GPU_CHILDREN_PER_LANE * objective.batch_profile.lane_count
            initial_starts = objective.batch_profile.lane_count // 4
        initial_starts = max(initial_starts, len(self.start_from), 1)
        return PopulationHoppingState(elites, self.children or child_count, initial_starts)

    def plan(self, state: PopulationHoppingState, effort: int) -> GenerationTask | None:
        max_pending = min(1 + state.absorbed_count // GENERATIONS_PER_WORKER, MAX_PENDING_TASKS)
        if state.planned_count - state.absorbed_count >= max_pending:
            return None
        rng = np.random.default_rng((state.seed, state.planned_count))
        elites = state.elites
        elite_count = len(elites.losses)
        descent_count = get_gpu_batch_size(state.planned_descents, state.child_count)
        state.planned_count += 1
        state.planned_descents += descent_count

        max_test_count = elite_count if state.planned_count % TEST_INTERVAL == 0 else 0
        test_indices = elites.claim_indices(UNTESTED, elite_count, max_test_count)
        better_half = (elite_count + 1) // 2
        continued_indices = elites.claim_indices("limit", better_half, descent_count // 2)
        descent_count -= len(continued_indices)
        if state.random_start_count < state.initial_starts or not elite_count:
            random_start_count = descent_count
        else:
            random_start_count = int(rng.binomial(descent_count, RANDOM_START_PROBABILITY))
        state.random_start_count += random_start_count
        rank_fractions = rng.random(descent_count - random_start_count) ** SELECTION_POWER
        parent_indices = (elite_count * rank_fractions).astype(int)
        used_indices = np.concatenate([parent_indices, continued_indices, test_indices])
        required_indices = np.unique(used_indices)
        return GenerationTask(
            (state.random_start_count - random_start_count, state.random_start_count),
            elites.weights[required_indices],
            parent_indices=np.searchsorted(required_indices, parent_indices),
            continued_indices=np.searchsorted(required_indices, continued_indices),
            test_indices=np.searchsorted(required_indices, test_indices),
            threshold=float(elites.losses[-1]) if elite_count == self.population else math.inf,
        )

    def work(self, task: GenerationTask, context: Context) -> Elites:
        start_indices = range(*task.random_start_range)
        random_starts = self.first_points(context, start_indices, self.spread, self.law)
        parents = task.weights[task.parent_indices]
        if context.objective.has_hidden_units:
            children, moves = perturb_units(context, parents)
        else:
            children = perturb_coordinates(context, parents, self.move)
            moves = np.full(len(parents), "gaussian", object)
        starts = np.vstack([task.weights[task.continued_indices], random_starts, children])
        origins = ["elite"] * len(task.continued_indices) + ["start"] * len(random_starts)
        origins += moves.tolist()
        # A run's first descent has no limit, and is tested, as a small budget may allow no other.
        is_first = task.random_start_range == (0, 1)
        optimiser = Optimiser(self.local, None if is_first else self.iterations)
        end_points = context.descend_batch(
            starts, optimiser, origins, loss_threshold=task.threshold, max_tests=int(is_first)
        )
        candidates = Elites(end_points.weights, end_points.losses, list(end_points.outcomes))
        no_elites = Elites(end_points.weights[:0], end_points.losses[:0], [])
        elites = no_elites.merge_elites(candidates, self.population)
        if test_count := len(task.test_indices):
            starts = task.weights[task.test_indices]
            optimiser = Optimiser(self.local)
            end_points = context.descend_batch(starts, optimiser, "elite", max_tests=test_count)
            tested = Elites(end_points.weights, end_points.losses, [""] * test_count)
            elites = elites.merge_elites(tested, self.population)
        return elites

    def absorb(
        self, state: PopulationHoppingState, outcome: Elites, rng: np.random.Generator, log: Log
    ) -> None:
        if not state.absorbed_count:
            state.seed = int(rng.integers(SEED_LIMIT))
        state.elites = state.elites.merge_elites(outcome, self.population)
        if len(losses := state.elites.losses):
            log.generation(0, state.absorbed_count, float(losses[0]), float(losses.mean()))
        state.absorbed_count += 1
