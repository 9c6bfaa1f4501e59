import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowlands as ll
from helpers.problems import make_friedman_problem, make_xor_problem
from lowlands.strategies.common.records import Minimum
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.minima.index import MinimaIndex

SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)


def make_symmetric_copy(problem, weights, rng):
    """Apply a random element of the network's symmetry group to a copy of `weights`."""
    layout, is_unregularized = problem.layout, problem.weight_decay == 0
    layers = layout.split_weights(weights)
    for depth, width in enumerate(layout.hidden):
        permutation, factors = rng.permutation(width), np.ones(width)
        if problem.settings.activation in ("tanh", "softsign") or (
            problem.settings.activation == "sigmoid" and is_unregularized
        ):
            factors = rng.choice([-1.0, 1.0], width)
        if problem.settings.activation == "relu" and is_unregularized:
            factors = rng.uniform(0.2, 5, width)
        next_layer = layers[depth + 1]
        if problem.settings.activation == "sigmoid":
            next_layer[:, -1] += next_layer[:, :-1] @ (factors < 0)
        layers[depth] = (layers[depth] * factors[:, None])[permutation]
        next_layer[:, :-1] = (next_layer[:, :-1] / factors)[:, permutation]
    return layout.join_layers(layers)


@pytest.mark.parametrize("decay", [0, 1e-3])
@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu", "softsign"])
@given(hidden=SHAPES, seed=st.integers(0, 1000))
@pytest.mark.slow
def test_symmetric_copies_are_one_minimum_and_other_points_are_not(activation, decay, hidden, seed):
    problem, rng = (
        make_friedman_problem(hidden, decay, row_count=20, activation=activation),
        np.random.default_rng(seed),
    )
    weights, other = rng.normal(size=(2, problem.size))
    copies = [make_symmetric_copy(problem, weights, rng) for _ in range(3)]
    loss = problem.loss(weights)
    np.testing.assert_allclose(problem.loss(copies), loss, rtol=1e-9)
    minima_index = MinimaIndex(problem.distance_metric)
    minima = [Minimum(loss, 0, w) for w in (weights, *copies, other)] + [
        Minimum(1.001 * loss, 0, weights)
    ]
    assert [minima_index.add(minimum) for minimum in minima] == [0, 0, 0, 0, 1, 2]
    assert [minima_index.add(minimum) for minimum in minima] == [0, 0, 0, 0, 1, 2]


@pytest.mark.parametrize("activation", ["sigmoid", "relu"])
def test_weight_decay_breaks_sign_and_scale_symmetries(activation):
    unregularized, rng = (
        make_friedman_problem((6,), 0, activation=activation),
        np.random.default_rng(0),
    )
    weights = rng.normal(size=unregularized.size)
    geometry = unregularized.replace(weight_decay=1e-3).distance_metric
    assert (
        geometry.compute_distance(weights, make_symmetric_copy(unregularized, weights, rng)) > 0.1
    )


def test_the_best_minimum_of_xor_is_one_row():
    results = ll.run(make_xor_problem(), ll.Restarts(starts=200, stop_near_known=False), workers=0)
    best = results.minima[results.minima.loss < results.best.loss * (1 + 1e-6)]
    assert len(best) == 1
    assert best.hits.iloc[0] > 150


@pytest.mark.parametrize("hidden", [(4,), (3, 2)])
def test_there_are_as_many_minima_as_distinct_converged_losses(hidden):
    strategy = ll.Restarts(starts=100, stop_near_known=False)
    results = ll.run(
        make_friedman_problem(hidden, 1e-4, row_count=300), strategy, repeats=2, workers=0
    )
    losses = np.sort(results.descents.loss[results.descents.outcome == "converged"])
    assert 5 < len(results.minima) == 1 + (np.diff(losses) > 1e-9 * losses[1:]).sum() < 150
    loss_statistics = results.descents.groupby("minimum").loss.agg(["size", np.ptp])
    assert list(loss_statistics["size"]) == list(results.minima.hits)
    assert loss_statistics.ptp.max() < 1e-9


@pytest.mark.slow
def test_early_stop_saves_evaluations_and_loses_no_minimum():
    problem = make_friedman_problem((3,), 1e-4, row_count=400)
    early, full = (
        ll.run(problem, ll.Restarts(starts=400, stop_near_known=stop), workers=0)
        for stop in (True, False)
    )
    assert early.runs.evaluations[0] < 0.9 * full.runs.evaluations[0]
    np.testing.assert_allclose(early.minima.loss, full.minima.loss, rtol=1e-9)


def test_lookup_ignores_entries_past_its_limit():
    minima_index = MinimaIndex(
        DistanceMetric(), [Minimum(float(k), 0, np.array([k, 0.0])) for k in range(100)]
    )
    point = np.array([70.0, 0])
    assert [minima_index.find_nearby(point, 70.5, 0.1, limit) for limit in (70, 71)] == [None, 70]
    assert [minima_index.find_duplicate(Minimum(70.0, 0, point), limit) for limit in (70, 71)] == [
        None,
        70,
    ]
    assert minima_index.find_nearby(point, 69.9, 0.1, 100) is None


def test_thousands_of_minima_with_equal_loss_are_distinguished():
    points = np.random.default_rng(0).normal(size=(3000, 4))
    minima_index = MinimaIndex(DistanceMetric())
    assert [minima_index.add(Minimum(1.0, 0, point)) for point in points] == list(range(3000))
    assert [minima_index.add(Minimum(1.0, 0, point + 1e-7)) for point in points] == list(
        range(3000)
    )
