"""Tests of the sampler and its helpers against closed-form results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import make_friedman_frame, make_friedman_problem
from lowlands.strategies.ensembling import random_features
from lowlands.strategies.mcmc import langevin_kernel
from lowlands.strategies.mcmc.chain_history import (
    ChainHistory,
    PosteriorSample,
    collect_sample_weights,
)
from lowlands.strategies.mcmc.model_spec import ModelSpec
from lowlands.strategies.mcmc.sampler import ChainSampler, ChainState, allocate_chain_vectors
from lowlands.strategies.mcmc.variance_calibration import fit_variance_model
from lowlands.strategies.networks.features import LogTransform, PiecewiseLinearEncoding
from lowlands.strategies.objectives.mlp.objective import NetworkObjective


@pytest.mark.parametrize("loss", ["mse", "poisson", "cross_entropy"])
def test_langevin_step_uses_gradient_of_weighted_loss(loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 3))
    y = np.eye(2)[rng.integers(2, size=700)]
    weights = rng.uniform(0.5, 2, 700)
    model_spec = ModelSpec("", (3, 5, 2), "silu", loss)
    sampler = ChainSampler(model_spec, x, y, weights)
    chain = sampler.create_chain(rng)
    vectors = allocate_chain_vectors(chain)
    likelihood = sampler._build_likelihood(np.full(2, 6.0), 1.0)
    langevin_kernel.run_langevin_block(
        sampler._net, likelihood, vectors, langevin_kernel.StepBlock(1, 0, 1, 0.0, 1.0, 0.0)
    )
    _, (gradient,) = NetworkObjective(model_spec.network, x, y, weights).compute_gradients(
        chain.vectors[:1]
    )
    energy_per_loss = (
        weights.sum() ** 2 / (weights**2).sum() if loss == "cross_entropy" else 700 * 6
    )
    actual = vectors[langevin_kernel.GRADIENT, : len(gradient)]
    np.testing.assert_allclose(actual, energy_per_loss * gradient, rtol=1e-3, atol=1e-2)


@pytest.mark.slow
def test_linear_model_samples_match_posterior_mean_std_and_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 12)) * np.geomspace(0.3, 3, 12)
    y = x @ rng.normal(size=12) + rng.normal(0, 0.5, 200)
    problem = ll.NetworkProblem(x, y, (), weight_decay=1e-7, holdout=0, standardize=False)
    strategy = ll.Sampling(prior="decay", snapshots=200)
    ensemble = ll.run(problem, strategy, evaluations=200_000, workers=0).model().ensemble
    design = np.column_stack([x, np.ones(200)])
    coefficients, (residual_sum,), *_ = np.linalg.lstsq(design, y)
    variance = residual_sum / (200 - 13)
    stds = np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    samples = ensemble.components[0].weights
    assert (np.abs(samples.mean(0) - coefficients) < 0.2 * stds).all()
    np.testing.assert_allclose(samples.std(0), stds, rtol=0.2)
    assert np.exp(ensemble.variance_models[0].log_variances[0]) == pytest.approx(variance, rel=0.2)


def test_noise_level_is_estimated_per_target():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    y = x + rng.normal(0, [0.02, 0.5], (400, 2))
    problem = ll.NetworkProblem(x, y, (), weight_decay=0, holdout=0)
    model = ll.run(problem, "sampling", evaluations=60_000, workers=0).model()
    np.testing.assert_allclose(model.predict(x, return_std=True)[1].mean(0), [0.02, 0.5], rtol=0.2)


@pytest.mark.slow
def test_posterior_mean_beats_best_minimum_and_reports_holdout_rmse():
    problem = make_friedman_problem((16,), 0, row_count=200)
    sampled, minimized = (
        ll.run(problem, s, evaluations=60_000, workers=0) for s in ("sampling", None)
    )
    test_frame = make_friedman_frame(1000, seed=1)
    errors = [
        np.std(results.predict(test_frame) - test_frame.y) for results in (sampled, minimized)
    ]
    assert errors[0] < min(1.4, 0.7 * errors[1])  # the noise's standard deviation is 1
    reported_rmse = sampled.errors().query("metric == 'rmse' and model == 'network'").value.item()
    assert sampled.runs.holdout_rmse[0] == pytest.approx(reported_rmse)
    assert problem.loss(sampled.best.weights) == sampled.best.loss
    assert 0.98 * 60_000 < sampled.runs.evaluations[0] <= 60_000


@pytest.mark.ray
def test_sampling_is_reproducible_on_ray_and_after_resume(tmp_path):
    problem = make_friedman_problem((6,))
    ll.run(problem, "sampling", evaluations=9000, workers=2, out=tmp_path)
    extended = ll.resume(tmp_path, evaluations=20_000, workers=0)
    uninterrupted = ll.run(problem, "sampling", evaluations=20_000, workers=0)
    assert_same_tables(extended, uninterrupted)
    rows = make_friedman_frame(5)
    np.testing.assert_array_equal(extended.predict(rows), uninterrupted.predict(rows))
    assert set(extended.table("samples").chain) == set(range(8))


def test_sampling_rejects_function_problem_and_refit():
    with pytest.raises(ll.LowlandsError, match="sampling needs a NetworkProblem"):
        ll.run(ll.FunctionProblem(np.sum, [(0, 1)]), "sampling", workers=0)
    with pytest.raises(ll.LowlandsError, match="refit cannot be combined with sampling"):
        ll.run(make_friedman_problem(refit=True), "sampling", workers=0)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.integers(2, 30))
def test_kept_samples_are_evenly_spaced_bounded_and_non_empty(segment_lengths, max_samples):
    history = ChainHistory(max_samples)
    for block_count in segment_lengths:
        task = history.plan_segment(0, block_count)
        end = history.block_count + block_count
        block_indices = range(history.block_count + 1, end + 1)
        task.samples = {
            index: np.zeros(1) for index in block_indices if index % task.thinning_interval == 0
        }
        task.chain = ChainState(np.zeros(0), np.zeros(0), np.zeros(0), end)
        history.record_segment(task)
        kept_indices = sorted(history.samples)
        assert 1 <= len(kept_indices) <= max_samples + 1
        assert kept_indices[0] > end / 3
        assert set(np.diff(kept_indices)) <= {task.thinning_interval}


@given(st.lists(st.integers(-500, 500), min_size=2, max_size=8, unique=True))
def test_piecewise_linear_basis_interpolates_and_is_constant_outside(knots):
    knots = np.sort(knots) / 10
    x = np.linspace(-60, 60, 241)[:, None]
    encoding = PiecewiseLinearEncoding.from_knots({0: knots}, x)
    knot_values = np.cos(knots)
    actual = (encoding.evaluate_basis(x) + encoding.mean) @ knot_values
    np.testing.assert_allclose(actual, np.interp(x[:, 0], knots, knot_values), atol=1e-9)


def test_log_transform_is_invertible_and_finite_below_zero():
    table = np.random.default_rng(0).lognormal(size=(50, 2)) - 3
    transform = LogTransform.fit(table, np.array([1]), np.array([-3.0]))
    np.testing.assert_allclose(transform.backward(transform.forward(table)), table)
    assert np.corrcoef(transform.forward(table)[:, 1], np.log(table[:, 1] + 3))[0, 1] > 1 - 1e-12
    assert np.isfinite(
        transform.backward(transform.forward(np.array([[0, -1e6], [0, 1e300]])))
    ).all()


@pytest.mark.slow
def test_random_features_fit_smooth_function_and_disagree_off_data():
    rng = np.random.default_rng(0)
    x, x_test = rng.uniform(-1, 1, (2, 80, 2))

    def compute_targets(x):
        return np.column_stack([np.sin(2 * x[:, 0]) * x[:, 1], np.exp(x[:, 0])])

    model_spec = ModelSpec("", (2, 2 * random_features.UNITS_PER_TARGET, 2), "sine", "mse")
    component = model_spec.build_component(
        random_features.solve_networks(x, compute_targets(x), None, 80, rng)
    )
    assert (
        np.abs(component.predict_moments(0.8 * x_test).mean - compute_targets(0.8 * x_test)).max()
        < 1e-3
    )
    assert (
        component.predict_moments(x_test + 5).variance.mean(0)
        > 1e4 * component.predict_moments(x_test).variance.mean(0)
    ).all()


def test_variance_model_fits_heteroscedastic_heavy_tailed_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4000, 3))
    mean = rng.normal(size=4000)
    scale = np.exp(x[:, 1] + np.tanh(mean))
    y = mean + scale * rng.standard_t(4, 4000)
    variance_model = fit_variance_model(
        x, y, mean, np.zeros(4000), is_robust=False, error_ratio=1.0
    )
    ratios = np.sqrt(variance_model.predict_variance(x, mean, np.zeros(4000)) / 2) / scale
    np.testing.assert_allclose(np.quantile(ratios, [0.05, 0.95]), 1, atol=0.2)
    assert 3 <= variance_model.degrees_of_freedom <= 7


def test_samples_with_outlying_noise_variance_are_excluded():
    histories = [
        ChainHistory(
            2,
            samples={
                index: PosteriorSample(np.array([noise]), noise)
                for index, noise in enumerate(noise_levels)
            },
        )
        for noise_levels in ([1.0, 1.2], [0.9, 400.0], [2.0, 1.1], [50.0, 60.0])
    ]
    assert sorted(collect_sample_weights(histories)[:, 0]) == [0.9, 1.0, 1.1, 1.2, 2.0]
