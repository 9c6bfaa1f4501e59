"""The genetic algorithm of one island: selection, crossover, mutation, descent, replacement."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from lowlands.strategies.algorithms.genetic_population import (
    CROSSOVER,
    MUTATION,
    OPERATOR,
    ORIGINS,
    START,
    SURVIVOR,
    Island,
    Offspring,
)
from lowlands.strategies.algorithms.island_model import MAX_GPU_TESTS, IslandModel, Subpopulation
from lowlands.strategies.base import RANDOM_START_INDEX
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.settings import PositiveFloat, Proportion, declare_setting
from lowlands.strategies.execution.context import Context
from lowlands.strategies.objectives.base import (
    Objective,
    get_descent_batch_size,
    get_generation_batch_size,
)
from lowlands.strategies.operators.batch import perturb_units
from lowlands.strategies.operators.crossover_and_mutation import Genome
from lowlands.strategies.operators.hidden_units import (
    apply_aligned_crossover,
    apply_aligned_crossover_batch,
    apply_pooled_crossover,
)
from lowlands.strategies.operators.perturbations import (
    MOVES,
    get_default_move_weights,
    sample_move,
    should_use_unit_operators,
)
from lowlands.strategies.operators.selection import (
    ParentRule,
    SurvivalRule,
    choose_parents,
    choose_survivors,
)

PopulationSize = Annotated[int, Field(ge=2, le=100_000)]
# (weights, losses, context) -> rows of weights that join the population
CustomOperator = Callable[[np.ndarray, np.ndarray, Context], np.ndarray]

INITIAL_CONNECTION_PROBABILITY = 0.8  # in an initial population with masks
HIGH_DESCENT_PROBABILITY = 0.5  # above this, an initial population is too expensive for one task
GPU_OFFSPRING_PER_LANE = 4  # so that a generation's longest descent is a small part of its time


class GeneticAlgorithm(IslandModel):
    """The settings and operators of one island's genetic algorithm, a base of `Islands`."""

    population: PopulationSize = declare_setting(
        3, "The initial number of individuals per island, M."
    )
    max_population: PopulationSize | None = declare_setting(
        None, "The maximum number of individuals per island, M_max; by default population."
    )
    elites: Annotated[int, Field(ge=0)] | None = declare_setting(
        None,
        "The number of fittest individuals that selection and mutation preserve; by default all.",
    )
    selection: SurvivalRule = declare_setting(
        "truncation", "The survivor selection: truncation or probabilistic."
    )
    selection_probability: Proportion = declare_setting(
        0.0, "The probability of survivor selection in a generation, P_S."
    )
    survivors: Proportion = declare_setting(
        0.5, "The fraction of individuals that truncation keeps."
    )
    parents: ParentRule = declare_setting(
        "tournament", "The parent selection: tournament, rank, lecture or fittest."
    )
    tournament: Annotated[int, Field(ge=1, le=1000)] = declare_setting(2, "The tournament size.")
    family: Annotated[int, Field(ge=2, le=100)] = declare_setting(
        2, "The number of parents per child."
    )
    crossover: Literal["auto", "one_point", "pooled", "aligned"] = declare_setting(
        "auto", "one_point, pooled or aligned; auto is pooled for a network, otherwise one_point."
    )
    crossover_probability: Proportion = declare_setting(
        0.7, "The probability that a group of parents has a child, P_C."
    )
    mutation: Literal["auto", "gaussian", "reseed", "shrink", "split", "shake"] = declare_setting(
        "auto",
        "gaussian, reseed, shrink, split or shake; auto is the default mix of moves for a "
        "network, otherwise gaussian.",
    )
    mutation_probability: Proportion = declare_setting(
        0.7, "The probability that an individual mutates, P_M."
    )
    move: PositiveFloat = declare_setting(0.3, "The standard deviation of a Gaussian mutation.")
    mutated_genes: Annotated[int, Field(ge=1, le=100_000)] | None = declare_setting(
        None, "The number of genes sampled for a Gaussian mutation; by default the total number."
    )
    fresh_probability: Proportion = declare_setting(
        0.2, "The probability of adding a random individual in a generation."
    )
    descent_probability: Proportion = declare_setting(
        1.0, "The probability of a descent from each new individual."
    )
    train_below: float | None = declare_setting(
        None, "Descend from the best individual once its loss is this low."
    )
    distinct: bool = declare_setting(True, "Discard individuals that are close to fitter ones.")
    masks: bool = declare_setting(False, "Give each individual a mask bit for each connection.")
    slopes: bool = declare_setting(
        False, "Give each individual a scale factor for each hidden unit's pre-activation."
    )
    operators: tuple[CustomOperator, ...] = declare_setting(
        (), 'Your own functions that add individuals; in TOML, "module:function".'
    )

    @model_validator(mode="after")
    def _check_population_sizes(self) -> Self:
        if self.capacity < self.population:
            raise ValueError(
                f"max_population should be at least population ({self.population}); "
                f"got {self.capacity}"
            )
        if self.family > self.population:
            raise ValueError(
                f"family should be at most population ({self.population}); got {self.family}"
            )
        return self

    @property
    def capacity(self) -> int:
        """The maximum number of individuals on an island, M_max."""
        return self.max_population or self.population

    def check(self, objective: Objective) -> None:
        super().check(objective)
        unit_settings = {
            f'crossover="{self.crossover}"': self.crossover in ("pooled", "aligned"),
            f'mutation="{self.mutation}"': self.mutation in MOVES,
            "masks=True": self.masks,
            "slopes=True": self.slopes,
        }
        for setting, is_enabled in unit_settings.items():
            if is_enabled and not objective.has_hidden_units:
                raise LowlandsError(f"{setting} needs a network with hidden units")

    def fills_gpu(self, objective: Objective) -> bool:
        """Return whether descents fill a GPU. Pooled crossover and named moves are not batched."""
        has_batched_operators = self.crossover != "pooled" and self.mutation not in MOVES
        mostly_descends = self.descent_probability > HIGH_DESCENT_PROBABILITY
        return has_batched_operators and mostly_descends and objective.uses_gpu_descents(self.local)

    def _count_copies(self, island: Island, objective: Objective) -> int:
        """Return how many times each individual takes part in reproduction: on a CPU, once."""
        if not (objective.batch_profile and self.fills_gpu(objective)):
            return 1
        full_count = GPU_OFFSPRING_PER_LANE * objective.batch_profile.lane_count
        offspring_count = get_generation_batch_size(island.generation + 1, full_count)
        return max(offspring_count // len(island.losses), 1)

    @property
    def user_code(self) -> list[object]:
        return [*super().user_code, *self.operators]

    def polish_best_point(self, weights: np.ndarray, context: Context) -> None:
        genome = Genome(context.objective, masks=self.masks)
        pinned = genome.get_pinned_mask(genome.encode_weights(weights[None])[0])
        context.descend(weights, origin="polish", pinned=pinned)

    def create_subpopulation(self, index: int) -> Island:
        return Island(index)

    def advance_subpopulation(self, island: Subpopulation, context: Context) -> None:
        assert isinstance(island, Island)
        genome = Genome(context.objective, self.slopes, self.masks)
        if len(island.genes) != len(island.losses) or not len(island.losses):
            island.genes = genome.encode_weights(island.weights.reshape(-1, genome.size))
        offspring = Offspring(island.genes, island.losses, np.full(len(island.losses), SURVIVOR))
        if island.initialized_count < self.population:
            offspring.add_individuals(self._draw_initial_genes(island, genome, context), START)
        else:
            copy_count = self._count_copies(island, context.objective)
            self._generate_offspring(offspring, genome, context, copy_count)
        self._evaluate_offspring(offspring, genome, context)
        order = offspring.losses.argsort(kind="stable")
        if self.distinct:
            # On a GPU, thousands of children converge to their parents' minima, too many to align
            # one by one.
            if self.fills_gpu(context.objective):
                order = offspring.drop_equal_losses(order)
            order = offspring.select_distinct(order, self.capacity, genome, context)
        survivor_indices = order[: self.capacity]
        island.genes = offspring.genes[survivor_indices]
        island.losses = offspring.losses[survivor_indices]
        self._refine_best_individual(island, genome, context)
        island.weights = genome.decode_genes(island.genes)
        finite_losses = island.losses[: np.searchsorted(island.losses, math.inf)]
        if len(finite_losses):
            diversity = context.geometry.compute_diversity(island.weights[: len(finite_losses)])
            best_loss = float(finite_losses[0])
            mean_loss = float(finite_losses.sum()) / len(finite_losses)
            context.log.generation(
                island.index, island.generation, best_loss, mean_loss, diversity=diversity
            )
        else:
            island.initialized_count = min(island.initialized_count, self.population - 1)
        island.generation += 1

    def _draw_initial_genes(self, island: Island, genome: Genome, context: Context) -> np.ndarray:
        """Draw genes for the initial population, a few at a time if most need a descent."""
        objective = context.objective
        drawn_count = island.initialized_count
        new_count = self.population - drawn_count
        if self.descent_probability > HIGH_DESCENT_PROBABILITY and not self.fills_gpu(objective):
            batch_size = get_descent_batch_size(drawn_count, objective.traits.descent_batch_size)
            new_count = min(new_count, batch_size)
        stride = self.subpopulation_count
        first_index = island.index + stride * drawn_count
        start_indices = range(first_index, first_index + stride * new_count, stride)
        if island.generation > drawn_count:  # all losses were infinite, so skip the given points
            start_indices = range(RANDOM_START_INDEX, RANDOM_START_INDEX + new_count)
        island.initialized_count += new_count
        points = self.first_points(context, start_indices, self.spread, self.law)
        genes = genome.encode_weights(points)
        is_random = np.array(start_indices) >= len(self.start_from)
        masks = genes[:, genome.real_gene_count :]
        uniforms = context.rng.random(masks[is_random].shape)
        masks[is_random] = uniforms < INITIAL_CONNECTION_PROBABILITY
        return genes

    def _generate_offspring(
        self, offspring: Offspring, genome: Genome, context: Context, copy_count: int
    ) -> None:
        """Select survivors, then add children, mutants, and custom and random individuals.

        Each individual takes part `copy_count` times, which multiplies the offspring by that
        number.
        """
        rng = context.rng
        objective = context.objective
        population_size = len(offspring.losses)
        elite_count = population_size if self.elites is None else min(self.elites, population_size)
        if rng.random() < self.selection_probability:
            ranks = choose_survivors(
                rng, population_size, self.selection, self.survivors, self.elites or 0
            )
            offspring.genes = offspring.genes[ranks]
            offspring.losses = offspring.losses[ranks]
        genes = offspring.genes
        losses = offspring.losses

        parent_groups = self._choose_parent_groups(losses, copy_count, rng)
        children = self._apply_crossover(genes, parent_groups, genome, context)
        offspring.add_individuals(children, CROSSOVER)

        is_mutant = rng.random(len(offspring.losses)) < self.mutation_probability
        mutant_indices = np.flatnonzero(is_mutant)
        # An elite is preserved, and a copy of it mutates.
        elite_indices = mutant_indices[: np.searchsorted(mutant_indices, elite_count)]
        first_copy_index = len(offspring.losses)
        offspring.add_individuals(genes[elite_indices], MUTATION)
        mutant_indices[: len(elite_indices)] = np.arange(first_copy_index, len(offspring.losses))
        if copy_count > 1:
            mutant_counts = rng.binomial(copy_count - 1, self.mutation_probability, population_size)
            offspring.add_individuals(genes.repeat(mutant_counts, 0), MUTATION)
            copy_indices = len(offspring.losses) - 1 - np.arange(mutant_counts.sum())
            mutant_indices = np.append(mutant_indices, copy_indices)
        self._apply_mutation(offspring.genes, mutant_indices, genome, context)
        origins = offspring.origins[mutant_indices]
        offspring.origins[mutant_indices] = np.where(origins == SURVIVOR, MUTATION, origins)

        for operator in self.operators:
            result = operator(genome.decode_genes(genes).copy(), losses.copy(), context)
            custom_weights = objective.clip(np.asarray(result, float).reshape(-1, genome.size))
            offspring.add_individuals(genome.encode_weights(custom_weights), OPERATOR)
        if random_count := np.count_nonzero(rng.random(copy_count) < self.fresh_probability):
            random_weights = objective.draw(rng, int(random_count), self.spread, self.law)
            offspring.add_individuals(genome.encode_weights(random_weights), START)

    def _choose_parent_groups(
        self, losses: np.ndarray, copy_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the indices (children, family) of the parents of each child."""
        indices = choose_parents(rng, losses.repeat(copy_count), self.parents, self.tournament)
        grouped_count = len(indices) // self.family * self.family
        groups = (indices[:grouped_count] // copy_count).reshape(-1, self.family)
        groups = groups[rng.random(len(groups)) < self.crossover_probability]
        return groups[groups.min(1) < groups.max(1)]  # a child needs two different parents

    def _apply_crossover(
        self, genes: np.ndarray, parent_groups: np.ndarray, genome: Genome, context: Context
    ) -> np.ndarray:
        """Return the genes of one child for each row of `parent_groups`."""
        is_genewise = self.crossover == "auto" and not should_use_unit_operators(context.objective)
        if is_genewise or self.crossover == "one_point":
            return genome.apply_one_point_crossover(context.rng, genes, parent_groups)
        if self.fills_gpu(context.objective):
            weights = genome.decode_genes(genes)
            child_weights = apply_aligned_crossover_batch(context, weights, parent_groups)
            return genome.encode_weights(child_weights)
        is_aligned = self.crossover == "aligned"
        apply_crossover = apply_aligned_crossover if is_aligned else apply_pooled_crossover
        children = [
            apply_crossover(context, list(genome.decode_genes(genes[parent_group])))
            for parent_group in parent_groups
        ]
        return genome.encode_weights(np.reshape(children, (-1, genome.size)))

    def _apply_mutation(
        self, genes: np.ndarray, indices: np.ndarray, genome: Genome, context: Context
    ) -> None:
        """Mutate the rows `indices` of `genes` in place."""
        is_genewise = self.mutation == "auto" and not should_use_unit_operators(context.objective)
        if is_genewise or self.mutation == "gaussian":
            gene_count = self.mutated_genes or genome.real_gene_count
            genome.mutate_real_genes(context.rng, genes, indices, self.move, gene_count)
        elif self.fills_gpu(context.objective):
            mutant_weights, _ = perturb_units(context, genome.decode_genes(genes[indices]))
            genes[indices] = genome.encode_weights(mutant_weights)
        else:
            for index in indices:
                move: str = self.mutation
                if move == "auto":
                    move = sample_move(context.rng, get_default_move_weights(context.objective))
                weights = MOVES[move](context, genome.decode_genes(genes[index, None])[0])
                genes[index] = genome.encode_weights(weights[None])
        genome.flip_mask_bits(context.rng, genes, indices)

    def _evaluate_offspring(self, offspring: Offspring, genome: Genome, context: Context) -> None:
        """Compute the loss of each new individual of `offspring`, with or without a descent."""
        new_indices = np.flatnonzero(offspring.origins != SURVIVOR)
        if self.descent_probability:
            should_descend = context.rng.random(len(new_indices)) < self.descent_probability
            survivor_losses = offspring.losses[offspring.origins == SURVIVOR]
            threshold = survivor_losses.max() if len(survivor_losses) >= self.capacity else math.inf
            descent_indices = new_indices[should_descend]
            new_indices = new_indices[~should_descend]
            origins = [ORIGINS[origin] for origin in offspring.origins[descent_indices]]
            start_genes = offspring.genes[descent_indices]
            genes, losses = self._run_descents(start_genes, origins, threshold, genome, context)
            offspring.genes[descent_indices] = genes
            offspring.losses[descent_indices] = losses
        weights = genome.decode_genes(offspring.genes[new_indices])
        offspring.losses[new_indices] = context.losses(weights)

    def _run_descents(
        self,
        genes: np.ndarray,
        origins: list[str],
        threshold: float,
        genome: Genome,
        context: Context,
    ) -> tuple[np.ndarray, np.ndarray]:
        end_points = context.descend_batch(
            genome.decode_genes(genes),
            self.optimiser,
            origins,
            loss_threshold=threshold,
            pinned=genome.get_pinned_mask(genes),
            max_tests=MAX_GPU_TESTS,
        )
        return genome.encode_weights(end_points.weights), end_points.losses

    def _refine_best_individual(self, island: Island, genome: Genome, context: Context) -> None:
        """Descend from the best individual if it has improved and is within `train_below`."""
        best_loss = island.losses[0]
        is_low_enough = self.train_below is not None and best_loss <= self.train_below
        if is_low_enough and best_loss < island.refined_loss:
            island.genes[:1], island.losses[:1] = self._run_descents(
                island.genes[:1], ["best"], math.inf, genome, context
            )
            island.refined_loss = float(island.losses[0])
