import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

import lowlands as ll
from helpers.gpu import compute_autodiff_gradients
from helpers.problems import make_network
from lowlands.strategies.objectives.mlp.objective import NetworkObjective

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
MEANS = np.exp(0.5 + X @ [0.8, -0.4])
COUNTS = RNG.poisson(MEANS)


def make_problem(y, hidden=(), **settings):
    return ll.NetworkProblem(X, y, hidden, loss="poisson", weight_decay=0, holdout=0, **settings)


def test_weighted_linear_fit_matches_scikit_learn_poisson_regression():
    exposure = np.random.default_rng(1).uniform(0.1, 3, len(X))
    problem = make_problem(COUNTS, weight=exposure)
    np.testing.assert_allclose(problem.data.y[:, 0], COUNTS / COUNTS.mean())
    results = ll.run(problem, evaluations=500, workers=0)
    expected = PoissonRegressor(alpha=0, tol=1e-10).fit(X, COUNTS, exposure).predict(X)
    np.testing.assert_allclose(results.predict(X), expected, rtol=1e-5)
    deviance = mean_poisson_deviance(COUNTS, expected, sample_weight=exposure)
    assert results.best.loss == pytest.approx(deviance / COUNTS.mean())


def test_a_perfect_fit_of_rates_has_a_loss_of_zero():
    assert 0 <= ll.run(make_problem(MEANS), evaluations=1000, workers=0).best.loss < 1e-12


@given(z=st.floats(-60, 30), log_target=st.floats(-60, 20))
def test_kernel_matches_the_deviance_at_any_magnitude(z, log_target):
    y = np.exp(log_target)
    network = make_network([1, 1], loss="poisson")
    (actual,) = NetworkObjective(network, np.zeros((1, 1)), np.array([[y]])).compute_losses(
        [[0, z]]
    )
    u = z - log_target
    assert actual == pytest.approx(2 * y * (np.expm1(u) - u), rel=1e-12, abs=1e-13 * y)


def make_extreme_weights_case():
    problem = make_problem(COUNTS, 4, activation="relu")
    return problem, np.random.default_rng(0).normal(0, 1e4, (20, problem.size))


def test_pytorch_matches_the_kernel_at_extreme_weights():
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    problem, points = make_extreme_weights_case()
    actual, _ = compute_autodiff_gradients(problem.objective, points)
    np.testing.assert_allclose(actual, problem.loss(points), rtol=1e-9)


def test_extreme_weights_give_finite_losses_restoring_gradients_positive_means():
    problem, points = make_extreme_weights_case()
    losses, gradients = problem.loss_and_gradient(points)
    assert np.isfinite(losses).all()
    assert (np.vecdot(gradients, points) > 0).all()
    for point in points:
        means = problem.build_model(point[None]).predict(X)
        assert 0 < means.min() <= means.max() < np.inf


def test_zeros_and_ones_are_counts_and_not_classes():
    assert make_problem(COUNTS.clip(max=1)).data.encoder.task == "regression"


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        (COUNTS - 1, {}, 'has "-1", but loss="poisson" needs counts or rates'),
        (COUNTS * 0, {}, "is 0 in all training rows"),
        (COUNTS + 1, {"log_target": True}, "is incompatible with log_target"),
        (COUNTS, {"test": pd.DataFrame([[0, 0, -2]])}, 'has "-2", but loss="poisson"'),
    ],
)
def test_invalid_count_targets_are_rejected(y, settings, message):
    with pytest.raises(ll.LowlandsError, match=message):
        make_problem(y, **settings)
