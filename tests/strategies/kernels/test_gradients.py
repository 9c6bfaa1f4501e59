import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logsumexp

from helpers.problems import make_network
from lowlands.strategies.local.loss_trace import create_trace
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.local.state import MINIBATCH, NORMAL_EQUATIONS, TRIAL_GRADIENT, TRIAL_POINT
from lowlands.strategies.objectives.mlp.objective import NetworkObjective

REFERENCE_ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu": lambda z: np.maximum(z, 0),
    "softsign": lambda z: z / (1 + abs(z)),
}


def compute_outputs(w, x, widths, activation):
    for depth in range(len(widths) - 1):
        inputs, outputs = widths[depth : depth + 2]
        matrix, bias, w = np.split(w, [inputs * outputs, (inputs + 1) * outputs])
        x = (REFERENCE_ACTIVATIONS[activation](x) if depth else x) @ matrix.reshape(
            outputs, inputs
        ).T + bias
    return x


def build_test_case(widths, activation, classify, row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(row_count, widths[0])), rng.normal(size=(row_count, widths[-1]))
    y = np.eye(widths[-1])[y.argmax(1)] if classify else y
    loss_name = "cross_entropy" if classify else "mse"
    objective = NetworkObjective(make_network(widths, activation, loss_name, 0.01), x, y)

    def compute_loss(w):
        z = compute_outputs(w, x, widths, activation)
        data_loss = logsumexp(z, axis=1) - (z * y).sum(1) if classify else (z - y) ** 2
        return data_loss.mean() + 0.01 * w @ w

    return objective, compute_loss, x, rng


@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.parametrize("activation", REFERENCE_ACTIVATIONS)
@given(
    widths=st.lists(st.integers(1, 11), min_size=2, max_size=5),
    rows=st.sampled_from([1, 15, 16, 17, 287, 288, 289, 700]),
)
def test_losses_match_numpy_and_gradients_match_finite_differences(
    activation, classify, widths, rows
):
    objective, loss, _, rng = build_test_case(widths, activation, classify, rows)
    points, direction = objective.draw(rng, 2, 2.0), rng.normal(size=objective.size)
    losses, gradients = objective.compute_gradients(points)
    np.testing.assert_allclose(losses, [loss(w) for w in points], rtol=1e-13)
    np.testing.assert_array_equal(losses, objective.compute_losses(points))
    directional_derivative = (
        loss(points[1] + 1e-7 * direction) - loss(points[1] - 1e-7 * direction)
    ) / 2e-7
    assert gradients[1] @ direction == pytest.approx(
        directional_derivative, rel=1e-5, abs=1e-7 * losses[1]
    )


@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.parametrize("spread", [1e-9, 1e3])
def test_tiny_and_saturating_weights_lose_no_accuracy(classify, spread):
    objective, loss, _, rng = build_test_case([3, 5, 4], "tanh", classify, 50)
    (w,) = objective.draw(rng, 1, spread)
    assert objective.compute_losses(w[None])[0] == pytest.approx(loss(w), rel=1e-13)


@pytest.mark.parametrize("activation", REFERENCE_ACTIVATIONS)
@pytest.mark.parametrize("invalid_weight", [np.nan, np.inf])
def test_non_finite_weight_gives_non_finite_loss(activation, invalid_weight):
    objective, *_ = build_test_case([2, 3, 1], activation, False, 10)
    points = np.where(np.eye(objective.size), invalid_weight, 0.5)
    assert not np.isfinite(objective.compute_losses(points)).any()


def test_normal_equations_match_the_jacobian():
    widths = [3, 5, 2, 2]
    objective, _, x, rng = build_test_case(widths, "tanh", False, 300)
    (w,), size = objective.draw(rng, 1), objective.size
    optimiser_state = Optimiser("lm").start(objective, w, rng)
    objective.run_optimisers(
        [optimiser_state], objective.traits.costs[NORMAL_EQUATIONS], -np.inf, bool, create_trace()
    )
    perturbed_outputs = [
        [compute_outputs(w + s * e, x, widths, "tanh") for s in (1e-6, -1e-6)] for e in np.eye(size)
    ]
    jacobian = np.array([(up - down).ravel() / 2e-6 for up, down in perturbed_outputs])
    expected = 2 * jacobian @ jacobian.T / 600 + 0.02 * np.eye(size)
    np.testing.assert_allclose(
        np.triu(optimiser_state.matrix[:size, :size]), np.triu(expected), atol=1e-8
    )


def test_minibatch_gradients_average_to_full_gradient_at_fractional_cost():
    objective, _, _, rng = build_test_case([3, 4, 1], "tanh", False, 320)
    (w,), batch_gradients = objective.draw(rng, 1), []
    for batch in range(objective.traits.minibatch_count):
        optimiser_state = Optimiser("adam").start(objective, w, rng)
        (
            optimiser_state.record["request"],
            optimiser_state.record["batch_index"],
            optimiser_state.record["has_started"],
        ) = MINIBATCH, batch, 1
        objective.run_optimisers([optimiser_state], 0.25, -np.inf, bool, create_trace())
        assert optimiser_state.record["evaluation_count"] == 0.2
        assert (optimiser_state.get_weights(TRIAL_POINT) != w).any()
        batch_gradients.append(optimiser_state.get_weights(TRIAL_GRADIENT))
    np.testing.assert_allclose(
        np.mean(batch_gradients, 0), objective.compute_gradients(w[None])[1][0], atol=1e-14
    )
