"""Population basin hopping, and the batched operators and matching that a GPU's searches use."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowlands as ll
from helpers.problems import (
    assert_same_tables,
    make_concrete_problem,
    make_friedman_problem,
    make_shuffling_executor,
)
from lowlands.driver import startup
from lowlands.strategies.algorithms.population_hopping import Elites
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.minima.matching import NO_MATCH, EndPointMatcher
from lowlands.strategies.operators.batch import perturb_units
from lowlands.strategies.operators.hidden_units import apply_aligned_crossover_batch


def create_context(problem):
    return ll.Context(problem.objective, np.random.default_rng(0), TaskLimits(10**9))


def create_elites(losses):
    losses = np.array(losses, float)
    return Elites(losses[:, None], losses, [str(loss) for loss in losses])


LOSSES = st.lists(st.sampled_from([-2.0, -1.9999, 0.0, 1.0, 1.0001, 1.001, 3.0, math.inf]))


@given(LOSSES, LOSSES, st.integers(1, 6))
def test_elites_are_the_lowest_finite_losses_that_differ(old, new, capacity):
    expected = []
    for loss in sorted(set(old + new) - {math.inf}):
        if not expected or loss - expected[-1] > 2e-4 * abs(expected[-1]):
            expected.append(loss)
    merged = create_elites(old).merge_elites(create_elites(new), capacity)
    assert list(merged.losses) == list(merged.weights[:, 0]) == expected[:capacity]
    assert merged.outcomes == list(map(str, merged.losses))


def test_population_hopping_beats_restarts_on_concrete():
    strategies = [ll.PopulationHopping(), ll.Restarts()]
    runs = ll.run(
        make_concrete_problem(), strategies, evaluations=100_000, repeats=5, workers=0
    ).runs
    medians = runs.groupby("strategy").best_loss.median()
    assert medians["population"] < medians["restarts"]


def test_overlapping_generations_give_the_same_tables_in_any_order(monkeypatch):
    strategy = ll.PopulationHopping(iterations=10)
    expected = ll.run(make_friedman_problem(), strategy, evaluations=15_000, workers=0)
    assert len(expected.generations) > 100
    monkeypatch.setattr(startup, "InProcessExecutor", make_shuffling_executor(5, seed=0))
    assert_same_tables(
        ll.run(make_friedman_problem(), strategy, evaluations=15_000, workers=0), expected
    )


def test_child_reinitializes_one_to_three_units_and_inherits_the_rest():
    problem = make_friedman_problem((6,))
    (parent,) = problem.objective.draw(np.random.default_rng(1), 1)
    children, origins = perturb_units(create_context(problem), np.tile(parent, (300, 1)))
    factors = children[:, -1:] / parent[-1]  # the output's bias belongs to no hidden unit
    is_changed = ~np.isclose(children, factors * parent)
    incoming, outgoing = problem.layout.layer_indices
    is_reinitialized = is_changed[:, incoming].all(2)
    assert (is_changed[:, incoming].any(2) == is_reinitialized).all()
    assert (is_changed[:, outgoing[0, :-1]] == is_reinitialized).all()
    assert set(is_reinitialized.sum(1)) == {1, 2, 3}
    assert ((factors[:, 0] < 1) == (origins == "shrink")).all()


def test_crossing_a_network_with_its_symmetric_copy_gives_that_network():
    problem = make_friedman_problem((4, 3))
    first, other = problem.objective.draw(np.random.default_rng(1), 2)
    layers = problem.layout.split_weights(first)
    layers[0], layers[1][:, :-1] = -layers[0][::-1], -layers[1][:, -2::-1]
    parents = np.array([first, problem.layout.join_layers(layers), other])
    children = apply_aligned_crossover_batch(
        create_context(problem), parents, np.array([[0, 1], [0, 2], [1, 0]])
    )
    np.testing.assert_array_equal(children[[0, 2]], parents[:2])
    assert 0 < np.count_nonzero(children[1] == first) < problem.size


@pytest.mark.parametrize(("activation", "decay"), [("tanh", 1e-3), ("relu", 0.0), ("sigmoid", 0.0)])
def test_an_end_point_matches_a_minimum_only_if_both_loss_and_weights_agree(activation, decay):
    problem = make_friedman_problem((4,), decay, activation=activation)
    minima = problem.objective.draw(np.random.default_rng(1), 3)
    layers = problem.layout.split_weights(minima[1])
    permuted = problem.layout.join_layers([layers[0][::-1], layers[1][:, [3, 2, 1, 0, 4]]])
    ends = np.array([permuted * 1.001, minima[1], minima[2], minima[0]])
    matcher = EndPointMatcher(problem.distance_metric, ends, np.array([2.000001, 2.001, 2.0, 1.0]))
    matches = matcher.find_matches(np.arange(4), minima[:2], np.array([1.0, 2.0]))
    assert list(matches) == [1, NO_MATCH, NO_MATCH, 0]


def test_only_one_end_point_of_each_minimum_is_selected_for_a_test():
    problem = make_friedman_problem()
    groups = np.array([0] * 20 + [1, 0, 1, 2, 3])
    points = problem.objective.draw(np.random.default_rng(1), 4)[groups]
    matcher = EndPointMatcher(problem.distance_metric, points, np.ones(len(groups)))
    assert list(matcher.select_distinct(np.arange(len(groups)), 3)) == [0, 20, 23]
