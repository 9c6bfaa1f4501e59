import itertools
from dataclasses import replace

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.special import softmax

import lowlands as ll
from helpers.problems import make_friedman_problem, make_network
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context
from lowlands.strategies.kernels.simd import offset_pointer
from lowlands.strategies.local import kfac
from lowlands.strategies.local.loss_trace import create_trace
from lowlands.strategies.local.quasi_newton import LBFGS_ROWS
from lowlands.strategies.local.state import KRONECKER_FACTORS
from lowlands.strategies.objectives.mlp.objective import NetworkObjective

DECAY = 1e-3


@numba.njit
def apply_preconditioner(workspace, vector):
    kfac.apply_preconditioner(offset_pointer(workspace, 0), offset_pointer(vector, 0))


def make_objective(widths, classify, row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, widths[0])) @ rng.normal(size=(widths[0], widths[0]))
    y = rng.normal(size=(row_count, widths[-1]))
    y = np.eye(widths[-1])[y.argmax(1)] if classify else y
    loss = "cross_entropy" if classify else "mse"
    objective = NetworkObjective(make_network(widths, "tanh", loss, DECAY), x, y)
    objective.traits = replace(objective.traits, factor_widths=widths)
    return objective, x, objective.draw(rng, 1, 0.3)[0]


def compute_kernel_preconditioner(objective, weights):
    optimiser_state = ll.Optimiser("lbfgs").start(objective, weights, None)
    optimiser_state.record["request"] = KRONECKER_FACTORS
    objective.run_optimisers(
        [optimiser_state], objective.traits.costs[KRONECKER_FACTORS], -np.inf, bool, create_trace()
    )
    matrix = np.eye(objective.size)
    for row in matrix:
        apply_preconditioner(optimiser_state.matrix[LBFGS_ROWS:].ravel(), row)
    order = np.concatenate([indices.ravel() for indices in objective.network.layout.layer_indices])
    return matrix[np.ix_(order, order)] * objective.rows.row_count**2


def compute_reference_preconditioner(objective, x, weights):
    layers, layer_inputs = (
        objective.network.layout.split_weights(weights),
        [np.c_[x, np.ones(len(x))]],
    )
    for layer in layers[:-1]:
        layer_inputs.append(np.c_[np.tanh(layer_inputs[-1] @ layer.T), np.ones(len(x))])
    p = softmax(layer_inputs[-1] @ layers[-1].T, 1)
    eye = np.tile(np.eye(p.shape[1]), (len(x), 1, 1))
    curvature = (
        p[:, None] * (eye - p[:, :, None])
        if objective.network.loss.link.is_joint
        else 2 * eye / p.shape[1]
    )
    factors = []
    for layer, a in zip(layers[::-1], layer_inputs[::-1], strict=True):
        factors.insert(0, (curvature.mean(0), a.T @ a / len(x)))
        jacobian = layer[:, :-1] * (1 - a[:, None, :-1] ** 2)
        curvature = jacobian.mT @ curvature @ jacobian
    mean = sum(g.trace() * a.trace() for g, a in factors) / objective.size
    sqrt_damping, blocks = np.sqrt(kfac.DAMPING * mean + 2 * DECAY), []
    for g, a in factors:
        damping_ratio = np.sqrt(a.diagonal().mean() / g.diagonal().mean())
        blocks.append(
            np.kron(
                g + sqrt_damping / damping_ratio * np.eye(len(g)),
                a + sqrt_damping * damping_ratio * np.eye(len(a)),
            )
        )
    return np.linalg.inv(block_diag(*blocks))


@given(widths=st.lists(st.integers(1, 19), min_size=1, max_size=3))
@pytest.mark.slow
def test_single_output_preconditioner_matches_formula(widths):
    objective, x, weights = make_objective([*widths, 1], False, 320)
    expected = compute_reference_preconditioner(objective, x, weights)
    actual = compute_kernel_preconditioner(objective, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-9 * expected.max())


@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.slow
def test_multi_output_preconditioner_approximates_formula(classify):
    objective, x, weights = make_objective([6, 5, 4], classify, 2000)
    expected = compute_reference_preconditioner(objective, x, weights)
    ratios = np.linalg.eigvals(
        np.linalg.solve(expected, compute_kernel_preconditioner(objective, weights))
    )
    assert 0.75 < ratios.real.min() < ratios.real.max() < 1.33


def test_kfac_reaches_lower_loss_in_fewer_evaluations_on_wide_network():
    objective, losses = make_friedman_problem((30, 20), 1e-4, row_count=600).objective, []
    assert objective.traits.default_optimiser == "lbfgs"
    for layers in (objective.traits.factor_widths, ()):
        objective.traits = replace(objective.traits, factor_widths=layers)
        context = Context(objective, np.random.default_rng(0), TaskLimits(10**6))
        starts = objective.draw(context.rng, 3)
        optimiser = ll.Optimiser(iterations=100 if layers else 200)
        results = context.descend_all(starts, optimiser, ["start"] * 3)
        losses.append((np.mean([result.loss for result in results]), context.spent))
    assert all(with_kfac < without_kfac for with_kfac, without_kfac in zip(*losses, strict=True))


@pytest.mark.slow
def test_kfac_is_disabled_when_layer_is_too_wide_for_row_count():
    x = np.random.default_rng(0).normal(size=(30, 3000))
    assert not ll.NetworkProblem(x, x[:, 0], weight_decay=0.1).objective.traits.factor_widths


@pytest.mark.parametrize(
    ("activation", "decay"), [*itertools.product(["tanh", "sigmoid", "relu"], [0, 1e-3])]
)
@pytest.mark.slow
def test_kfac_handles_dead_units_and_constant_inputs(activation, decay):
    x = np.c_[np.linspace(-1, 1, 200), np.zeros((200, 9))]
    problem = ll.NetworkProblem(x, x[:, 0] ** 2, 40, activation=activation, weight_decay=decay)
    assert problem.objective.traits.factor_widths
    starts = [np.zeros(problem.size), np.full(problem.size, -30.0)]
    strategy = ll.Restarts(starts=4, iterations=300, start_from=starts)
    results = ll.run(problem, strategy, workers=0)
    assert "failed" not in set(results.descents.outcome)
    assert results.best.loss == problem.loss(results.best.weights) < 0.3
