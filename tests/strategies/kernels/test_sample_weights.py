"""Integer sample weights must be equivalent to repeated rows in every pass over the data."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.problems import make_network
from lowlands.strategies.local import kfac
from lowlands.strategies.local.loss_trace import create_trace
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.local.quasi_newton import LBFGS_ROWS
from lowlands.strategies.local.state import (
    GRADIENT,
    KRONECKER_FACTORS,
    MINIBATCH,
    NORMAL_EQUATIONS,
    TRIAL_GRADIENT,
)
from lowlands.strategies.networks.losses import LOSSES
from lowlands.strategies.objectives.mlp.objective import NetworkObjective
from lowlands.strategies.operators.layer_editor import LayerEditor

DECAY = 0.01
every_loss = pytest.mark.parametrize("loss", LOSSES)


def make_weighted_data(loss, widths, row_count):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=(row_count, widths[0]))
    y = rng.poisson(1.0, (row_count, widths[-1])) * 1.5
    if LOSSES[loss].task == "classification":
        y = np.eye(widths[-1])[rng.integers(widths[-1], size=row_count)]
    counts = rng.integers(0, 3, row_count) + 3 * (x[:, 0] > 0.5)
    counts[0] = 2
    return x, y, counts


def make_weighted_and_repeated(loss, widths, row_count):
    x, y, counts = make_weighted_data(loss, widths, row_count)
    network = make_network(widths, "tanh", loss, DECAY)
    weighted = NetworkObjective(network, x, y, counts * 0.37)
    repeated = NetworkObjective(network, x.repeat(counts, 0), y.repeat(counts, 0))
    return weighted, repeated, weighted.draw(np.random.default_rng(1), 1)[0]


def evaluate_request(objective, method, point, request, **scalars):
    optimiser_state = Optimiser(method).start(objective, point, np.random.default_rng(0))
    for name, value in {"request": request, "in_float32": 0, **scalars}.items():
        optimiser_state.record[name] = value
    evaluation_budget = objective.traits.costs[request] + optimiser_state.record["in_float32"]
    objective.run_optimisers([optimiser_state], evaluation_budget, -np.inf, bool, create_trace())
    return optimiser_state


@every_loss
@given(
    widths=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    rows=st.sampled_from([1, 15, 17, 288, 289, 700]),
)
def test_loss_is_weighted_mean_and_gradient_matches_repeated_rows(loss, widths, rows):
    x, y, counts = make_weighted_data(loss, widths, rows)
    weighted, repeated, point = make_weighted_and_repeated(loss, widths, rows)
    row_losses = LOSSES[loss].row_losses(np, weighted.network.predict(point, x), y)
    (value,), gradient = weighted.compute_gradients(point[None])
    expected = np.average(row_losses, weights=counts) + DECAY * point @ point
    assert value == pytest.approx(expected, rel=1e-12)
    np.testing.assert_allclose(gradient, repeated.compute_gradients(point[None])[1], atol=1e-12)


@every_loss
def test_float32_loss_uses_sample_weights(loss):
    weighted, repeated, point = make_weighted_and_repeated(loss, [3, 4, 3], 320)
    optimiser_state = evaluate_request(
        weighted, "bfgs", point, GRADIENT, has_started=1, in_float32=1
    )
    (value,) = repeated.compute_losses(point[None])
    assert 0 < abs(optimiser_state.record["trial_loss"] - value) < 1e-6 * value


@every_loss
def test_minibatches_average_to_the_weighted_gradient(loss):
    weighted, repeated, point = make_weighted_and_repeated(loss, [3, 4, 2], 320)
    batch_gradients = [
        evaluate_request(
            weighted, "adam", point, MINIBATCH, batch_index=batch, has_started=1
        ).get_weights(TRIAL_GRADIENT)
        for batch in range(weighted.traits.minibatch_count)
    ]
    np.testing.assert_allclose(
        np.mean(batch_gradients, 0), repeated.compute_gradients(point[None])[1][0], atol=1e-13
    )


def test_normal_equations_match_repeated_rows():
    *objectives, point = make_weighted_and_repeated("mse", [3, 5, 2], 300)
    size = len(point)
    actual, expected = (
        evaluate_request(o, "lm", point, NORMAL_EQUATIONS).matrix[:size, :size] for o in objectives
    )
    np.testing.assert_allclose(np.triu(actual), np.triu(expected), atol=1e-12)


@pytest.mark.parametrize(
    ("loss", "widths", "tolerance"),
    # Unweighted factors include a tile's padding; multi-output factors are estimated with random
    # signs.
    [("mse", (20, 3, 1), 1e-5), ("cross_entropy", (4, 3, 3), 0.1)],
)
def test_kronecker_factors_match_repeated_rows(loss, widths, tolerance):
    *objectives, point = make_weighted_and_repeated(loss, widths, 3000)
    factors = []
    for objective in objectives:
        objective.traits = replace(objective.traits, factor_widths=widths)
        workspace = (
            evaluate_request(objective, "lbfgs", point, KRONECKER_FACTORS)
            .matrix[LBFGS_ROWS:]
            .ravel()
        )
        start = kfac.pad_length(len(widths) + 1)
        _, end_of_g, *_ = kfac._compute_end_offsets(*widths[:2])
        factors.append(workspace[start : start + end_of_g] * objective.rows.row_count)
    actual, expected = factors
    np.testing.assert_allclose(actual, expected, atol=tolerance * expected.max())


@every_loss
def test_unit_operators_match_repeated_rows(loss):
    *objectives, point = make_weighted_and_repeated(loss, [3, 5, 2], 200)
    candidates = np.random.default_rng(2).normal(size=(30, 4))
    children = []
    for objective in objectives:
        operator_context = SimpleNamespace(
            objective=objective, rng=np.random.default_rng(0), charge_evaluations=float
        )
        layer = LayerEditor(operator_context, point)
        layer.remove_units(2)
        for _ in range(2):
            layer.add_best_candidate(candidates, layer.compute_deltas())
            layer.refit_output_layer()
        children.append(layer.finalize_weights())
    np.testing.assert_allclose(*children, atol=1e-9)
