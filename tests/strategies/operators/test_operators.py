import numpy as np
import pytest

import lowlands as ll
from helpers.problems import (
    make_friedman_frame,
    make_friedman_problem,
    make_problem_without_holdout,
)
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context
from lowlands.strategies.operators import hidden_units
from lowlands.strategies.operators.crossover_and_mutation import Genome
from lowlands.strategies.operators.selection import choose_parents, choose_survivors
from lowlands.strategies.operators.topology import list_edges

LOSSES = np.array([1.0, 4.0, 2.0, 8.0, 5.0])


def make_context(problem, seed=0):
    return Context(problem.objective, np.random.default_rng(seed), TaskLimits(10**9))


def estimate_frequencies(sample, sample_count=20_000):
    rng = np.random.default_rng(0)
    return (
        np.bincount(np.concatenate([sample(rng) for _ in range(sample_count)]), minlength=5)
        / sample_count
    )


def test_lecture_rule_selects_with_one_minus_loss_fraction():
    observed = estimate_frequencies(lambda rng: choose_parents(rng, LOSSES, "lecture", 2))
    np.testing.assert_allclose(observed, 1 - LOSSES / LOSSES.sum(), atol=0.012)


def test_lecture_rule_rejects_negative_losses():
    with pytest.raises(ll.LowlandsError, match="positive losses"):
        choose_parents(np.random.default_rng(0), LOSSES - 3, "lecture", 2)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("tournament", np.array([9, 7, 5, 3, 1]) / 5),
        ("rank", np.array([5, 4, 3, 2, 1]) / 3),
        ("fittest", [1, 1, 0, 0, 0]),
    ],
)
def test_rank_selection_distribution_is_shift_and_scale_invariant(rule, expected):
    original, *transformed = (
        estimate_frequencies(lambda rng, f=f: choose_parents(rng, f, rule, 2), 5000)
        for f in (LOSSES, LOSSES - 1000, 1000 * LOSSES)
    )
    np.testing.assert_array_equal(transformed, [original, original])
    np.testing.assert_allclose(original[LOSSES.argsort()], expected, atol=0.05)


def test_truncation_and_probabilistic_selection_favour_the_fittest():
    rng = np.random.default_rng(0)
    assert list(choose_survivors(rng, 6, "truncation", 1 / 3, 0)) == [0, 0, 0, 1, 1, 1]
    observed = estimate_frequencies(
        lambda rng: choose_survivors(rng, 5, "probabilistic", 0.5, 0), 5000
    )
    np.testing.assert_allclose(observed, np.array([5, 4, 3, 2, 1]) / 3, atol=0.05)
    assert all(choose_survivors(rng, 50, "probabilistic", 0.5, 1)[0] == 0 for _ in range(50))


@pytest.mark.parametrize("parent_count", [2, 3])
def test_one_point_crossover_cuts_each_chromosome_strictly_inside(parent_count):
    genome = Genome(make_friedman_problem((4,)).objective, slopes=True, masks=True)
    genes = np.repeat(np.arange(parent_count, dtype=float)[:, None], genome.length, 1)
    children = genome.apply_one_point_crossover(
        np.random.default_rng(0), genes, np.tile(range(parent_count), (2000, 1))
    )
    assert len(genome.chromosomes) == 3
    for start, stop in genome.chromosomes:
        chromosome = children[:, start:stop]
        assert (np.diff(chromosome) >= 0).all()
        assert set((chromosome == 0).sum(1)) == set(range(2, stop - start))
        assert set(chromosome.ravel()) == set(range(parent_count))


def test_masks_and_slopes_decode_to_an_ordinary_vector():
    genome = Genome(
        make_problem_without_holdout(np.eye(2), [0.0, 1], (2,), 0).objective,
        slopes=True,
        masks=True,
    )
    genes = np.array([[*range(1, 10), 10, 100, 1, 0, 1, 1, 0, 1]], float)
    assert genome.decode_genes(genes).tolist() == [[10, 0, 300, 400, 50, 600, 0, 8, 9]]
    assert list(np.flatnonzero(genome.get_pinned_mask(genes[0]))) == [1, 6]


def test_mutation_flips_single_bits_and_uses_configured_std():
    genome, rng = Genome(make_friedman_problem().objective, masks=True), np.random.default_rng(0)
    genes, rows = np.ones((4000, genome.length)), np.arange(2000)
    genome.mutate_real_genes(rng, genes, rows, 0.25, 1)
    genome.flip_mask_bits(rng, genes, rows)
    assert (genes[2000:] == 1).all()
    assert (genes[:2000, : genome.real_gene_count] - 1).sum(1).std() == pytest.approx(
        0.25, rel=0.05
    )
    assert set((genes[:2000, genome.real_gene_count :] == 0).sum(1)) == {0, 1}


def make_problem(hidden, classify):
    frame = make_friedman_frame(200)
    y = np.digitize(frame.pop("y"), [9, 14]) if classify else frame.pop("y")
    return make_problem_without_holdout(
        frame, y, hidden, 1e-4, loss="cross_entropy" if classify else "mse"
    )


@pytest.mark.parametrize("hidden", [(5,), (4, 3), (3, 4, 2)])
def test_aligned_crossover_with_a_permuted_copy_returns_the_same_function(hidden):
    problem, rng = make_problem(hidden, False), np.random.default_rng(0)
    weights = rng.normal(size=problem.size)
    layers = problem.layout.split_weights(weights)
    for depth, width in enumerate(hidden):
        order = rng.permutation(width)
        layers[depth] = -layers[depth][order]
        layers[depth + 1][:, :-1] = -layers[depth + 1][:, order]
    child = hidden_units.apply_aligned_crossover(
        make_context(problem), [weights, problem.layout.join_layers(layers)]
    )
    np.testing.assert_allclose(child, weights, atol=1e-12)


@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.parametrize("hidden", [(5,), (5, 4)])
def test_unit_operators_preserve_fit_and_count_toward_budget(hidden, classify):
    problem = make_problem(hidden, classify)
    context = make_context(problem)
    results = [context.descend(w) for w in problem.objective.draw(context.rng, 8)]
    b, *_, a = (result.weights for result in sorted(results, key=lambda result: result.loss))
    zero_weight_loss = problem.loss(np.zeros(problem.size))
    for operator in (
        lambda: hidden_units.reseed_units(context, a, 1, 24),
        lambda: hidden_units.apply_pooled_crossover(context, [a, b]),
    ):
        initial_evaluations, children = context.spent, [operator() for _ in range(21)]
        assert context.spent - initial_evaluations >= 21
        assert np.median(problem.loss(children)) < zero_weight_loss
        assert max(problem.distance_metric.compute_distance(a, child) for child in children) > 0.01


def test_pooled_crossover_combines_useful_units_of_both_parents():
    x = np.random.default_rng(0).normal(size=(200, 2))
    problem = make_problem_without_holdout(x, np.tanh(2 * x).sum(1), (2,), 0, standardize=False)
    first, second = (
        np.array([2, 0, 0.3, 0.4, 0, 3, 1, 0.1, 0]),
        np.array([1, 0.1, 0, 2, -4, 0, 0.1, 1, 0]),
    )
    assert (
        problem.loss(hidden_units.apply_pooled_crossover(make_context(problem), [first, second]))
        < 1e-12
    )


def test_topologies_give_expected_edges_and_reject_invalid_ones():
    assert list_edges("ring", 3) == [(0, 1), (1, 2), (2, 0)]
    assert len(set(list_edges("full", 4))) == 12
    assert list_edges("none", 4) == list_edges("ring", 1) == []
    with pytest.raises(ll.LowlandsError, match=r"from 0 to 1; got \(0, 2\)"):
        ll.Islands(islands=2, topology=[(0, 2)])
