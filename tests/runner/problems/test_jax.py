import sys
from typing import Any, NamedTuple

import numpy as np
import pytest

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import make_core_strategies

jax = pytest.importorskip("jax")
jnp = jax.numpy
X = jnp.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]]) / 3  # float32
Y = jnp.sign(X.prod(1))


class Layer(NamedTuple):
    kernel: Any
    bias: Any


def make_params():
    rng = np.random.default_rng(0)
    hidden = Layer(jnp.array(rng.normal(size=(2, 3))), np.zeros(3, np.float32))
    fixed = {"activation": jnp.tanh, "rows": jnp.arange(4), "key": jax.random.key(0), "on": True}
    return {"layers": [hidden, Layer(rng.normal(size=3), 0.25)], "fixed": fixed, "none": None}


def compute_error(params):
    hidden_layer, output_layer = params["layers"]
    units = params["fixed"]["activation"](
        X[params["fixed"]["rows"]] @ hidden_layer.kernel + hidden_layer.bias
    )
    return jnp.mean((units @ output_layer.kernel + output_layer.bias - Y) ** 2)


@pytest.fixture(scope="module")
def problem():
    return ll.JaxProblem(compute_error, make_params())


def test_losses_and_gradients_are_float64_and_jax_config_is_unchanged():
    data = np.array([0.1, 0.7])
    float32_factors = jnp.array([0.3, 0.9])

    @jax.jit
    def compute_loss(p):
        return jnp.sum((p["w"] * float32_factors - data) ** 2) + p["c"]

    params = {"c": 1.0, "w": jnp.ones(2)}
    compute_loss(params)  # Make JAX trace the function in float32 first.
    points = np.random.default_rng(0).normal(size=(7, 3))
    problem = ll.JaxProblem(compute_loss, params)
    losses, gradients = problem.loss_and_gradient(points)
    residuals = points[:, 1:] * np.array(float32_factors) - data
    np.testing.assert_allclose(losses, (residuals**2).sum(1) + points[:, 0], rtol=1e-14)
    np.testing.assert_allclose(problem.loss(points), losses, rtol=1e-14)
    np.testing.assert_allclose(
        gradients[:, 1:], 2 * residuals * np.array(float32_factors), rtol=1e-14
    )
    assert jax.jit(lambda w: w * data)(float32_factors).dtype == np.float32
    assert compute_loss(params).dtype == jnp.ones(1).dtype == np.float32


@pytest.mark.slow
def test_search_starts_at_params_and_returns_the_same_pytree_structure(problem):
    initial_params = make_params()
    first = ll.run(problem, evaluations=2, workers=0)
    assert first.best.loss == pytest.approx(float(compute_error(initial_params)), rel=1e-5)
    trained = ll.run(problem, evaluations=400, workers=0).params()
    assert compute_error(trained) < 1e-9
    assert jax.tree.structure(trained) == jax.tree.structure(initial_params)
    for new, old in zip(jax.tree.leaves(trained), jax.tree.leaves(initial_params), strict=True):
        assert type(new) is type(old)
        assert getattr(new, "dtype", None) == getattr(old, "dtype", None)
    assert trained["fixed"]["rows"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_every_strategy_resumes_and_a_changed_loss_is_rejected(problem, tmp_path):
    ll.run(problem, make_core_strategies(), evaluations=300, workers=0, out=tmp_path)
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(
            tmp_path,
            ll.JaxProblem(lambda p: 2 * compute_error(p), make_params(), name="compute_error"),
        )
    resumed = ll.resume(tmp_path, problem, evaluations=900, workers=0)
    assert_same_tables(resumed, ll.run(problem, make_core_strategies(), evaluations=900, workers=0))


def test_parameters_far_from_their_start_are_found():
    problem = ll.JaxProblem(lambda p: (p[0] / 3e5 - 1) ** 2 + (p[1] - 2) ** 2, (1.0, 1.0))
    results = ll.run(problem, evaluations=1000, workers=0)
    assert results.params() == pytest.approx((3e5, 2), rel=1e-5)
    assert len(results.minima) == 1


@pytest.mark.parametrize(
    ("loss_function", "params", "message"),
    [
        (lambda p: p**2, np.ones(3), r"one real number; got float64 of shape \(3,\)"),
        (lambda p: (p, {}), 1.0, "one number; got a tuple"),
        (lambda p: p > 0, 1.0, "one real number; got bool"),
        (lambda p: p if p > 0 else -p, 1.0, "should work under jax.jit.*TracerBool"),
        (lambda p: jax.lax.while_loop(lambda x: x < 9, jnp.exp, p), 1.0, "Reverse-mode"),
        (lambda p: jax.lax.add(p, X[0, 0]), 1.0, r"x\.astype\(float\)"),
        (jnp.sum, {"a": [1.0, 2]}, r"params\['a'\]\[1\] is the int 2; write 2\.0"),
        (jnp.sum, {"a": 1j}, "is complex"),
        (jnp.sum, [np.array([np.nan])], "no NaN"),
        (jnp.sum, jnp.arange(3), "has 0 floats"),
        (1.0, jnp.sum, "loss should be a function"),
    ],
)
def test_invalid_loss_or_params_gives_a_specific_error(loss_function, params, message):
    with pytest.raises(ll.LowlandsError, match=message):
        ll.JaxProblem(loss_function, params)


def test_missing_jax_gives_a_specific_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ll.LowlandsError, match="needs JAX"):
        ll.JaxProblem(abs, 1.0)


@pytest.mark.slow
def test_fixed_key_gives_the_same_samples_as_in_user_code():
    key = jax.random.key(0)

    def compute_loss(p):
        def accumulate_term(total, key):
            return total + jax.nn.relu(p + 9) * jax.random.uniform(key), None

        total, _ = jax.lax.scan(accumulate_term, 0.0, jax.random.split(key, 2))
        return jnp.mean((p - jax.random.normal(key, (3,))) ** 2) + total

    linear_coefficient = sum(jax.random.uniform(subkey) for subkey in jax.random.split(key, 2))
    minimizer = float(jax.random.normal(key, (3,)).mean() - linear_coefficient / 2)
    problem = ll.JaxProblem(compute_loss, 1.0)
    results = ll.run(problem, evaluations=100, workers=0)
    assert results.params() == pytest.approx(minimizer, abs=1e-6)
    assert results.best.loss == pytest.approx(float(compute_loss(minimizer)), rel=1e-6)
    # Too small to resolve in float32.
    loss_increase = problem.loss([2 + 1e-9]) - problem.loss([2.0])
    assert loss_increase == pytest.approx(2e-9 * (2 - minimizer), rel=1e-3)


def test_random_samples_that_tracing_would_freeze_are_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(ll.LowlandsError, match="different constants each time"):
        ll.JaxProblem(lambda p: jnp.sum((p - rng.normal(size=3)) ** 2), 1.0)
