"""Test predictive standard deviations and prediction intervals in the targets' original units."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lowlands as ll
from helpers.models import make_fit_results, make_model, make_parts_problem, make_parts_table
from lowlands.strategies.networks.ensemble import Ensemble, EnsembleComponent, VarianceModel

TEST_FRAME = make_parts_table(200, seed=1)


def encode_inputs(model, frame):
    encoder = model.encoder
    return encoder.encode_columns(encoder.read_rows(frame), encoder.inputs, [])


def compute_encoded_moments(model):
    """Compute the encoded mean and standard deviation on `TEST_FRAME`, network by network."""
    components = model.ensemble.components
    member_predictions = np.concatenate(
        [component.predict_members(encode_inputs(model, TEST_FRAME)) for component in components]
    )
    mixture_weights = np.concatenate(
        [[p.mixture_weight / len(p.weights)] * len(p.weights) for p in components]
    )
    mean = np.average(member_predictions, 0, mixture_weights)
    variance = np.average((member_predictions - mean) ** 2, 0, mixture_weights)
    log_variances = [
        variance_model.log_variances[0] for variance_model in model.ensemble.variance_models
    ]
    return mean, np.sqrt(np.exp(log_variances) + 0.5 * variance) if log_variances else np.sqrt(
        variance
    )


@pytest.mark.parametrize("kind", ["number", "several"])
def test_interval_is_student_t_in_each_targets_units(kind):
    model = make_model(kind)
    mean, std = model.predict(TEST_FRAME, return_std=True)
    scales = [target.scale for target in model.encoder.targets]
    np.testing.assert_array_equal(mean, model.predict(TEST_FRAME))
    np.testing.assert_allclose(std, np.squeeze(compute_encoded_moments(model)[1] * scales))
    expected = stats.t(8, mean, 0.9 * std).interval(0.8)
    np.testing.assert_allclose(model.predict_interval(TEST_FRAME, 0.8), expected)


def test_log_target_intervals_are_log_normal():
    model = make_model("log")
    log_std = compute_encoded_moments(model)[1][:, 0] * model.encoder.targets[0].scale
    median, std = model.predict(TEST_FRAME, return_std=True)
    np.testing.assert_allclose(std, stats.lognorm(log_std, scale=median).std())
    expected = np.exp(stats.t(8, np.log(median), 0.9 * log_std).interval(0.9))
    np.testing.assert_allclose(model.predict_interval(TEST_FRAME), expected)


def make_exact_poisson_model(y):
    """Return a Poisson model with the exact mean exp(x), and x; `y` only fits the encoder."""
    x = np.linspace(-4, 7, len(y))
    problem = ll.NetworkProblem(x, y, (), loss="poisson", standardize=False, holdout=0)
    component = EnsembleComponent.from_network(problem.linear_network, np.array([[1.0, 0.0]]))
    variance_model = VarianceModel(np.exp(x), x, np.zeros((1, 1)), np.zeros((2, 1)))
    return ll.Model(
        problem.data.encoder, Ensemble([component], [variance_model], has_uncertainty=True)
    ), x


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_count_interval_is_integer_and_covers_at_least_its_level(level):
    model, x = make_exact_poisson_model(np.arange(500))
    low, high = model.predict_interval(x, level)
    distribution = stats.poisson(np.exp(x))
    coverage = distribution.cdf(high) - distribution.cdf(low - 1)
    assert not np.signbit(low).any()
    np.testing.assert_array_equal([low, high], np.round([low, high]))
    assert coverage.min() > level - 0.002
    assert coverage[x > 6].max() < level + 0.04


def test_rate_interval_is_unrounded_and_nonnegative():
    model, x = make_exact_poisson_model(np.arange(500) / 7)
    low, high = model.predict_interval(x)
    assert low.min() == 0
    assert 0 < high[0] < 0.3


def test_count_probabilities_sum_to_one():
    model, _ = make_exact_poisson_model(np.arange(500))
    distribution = model.predict_distribution(np.full((40, 1), 0.5))
    assert np.exp(
        distribution.compute_log_density(np.arange(40.0)[:, None])
    ).sum() == pytest.approx(1)


def test_probabilities_have_a_std_and_bounds_between_0_and_1():
    model = make_model("three")
    probabilities, std = model.predict_proba(TEST_FRAME, return_std=True)
    pd.testing.assert_frame_equal(probabilities, model.predict_proba(TEST_FRAME))
    np.testing.assert_allclose(std, compute_encoded_moments(model)[1])
    table = model.table(TEST_FRAME, interval=0.9)
    low, high = (table[f"probability middle {end}"] for end in ("low", "high"))
    assert (
        (low >= 0) & (low <= probabilities.middle) & (probabilities.middle <= high) & (high <= 1)
    ).all()
    row = (probabilities.middle - 0.5).abs().idxmin()
    mean = probabilities.middle[row]
    concentration = mean * (1 - mean) / std.middle[row] ** 2 - 1
    distribution = stats.beta(concentration * mean, concentration * (1 - mean))
    assert distribution.std() == pytest.approx(std.middle[row])
    assert (low[row], high[row]) == pytest.approx(distribution.interval(0.9))
    for method in (model.predict_interval, lambda rows: model.predict(rows, return_std=True)):
        with pytest.raises(ll.LowlandsError, match=r"predict_proba\(X, return_std=True\)"):
            method(TEST_FRAME)


@pytest.mark.parametrize("level", [90, 0, 1, "0.9", None, np.nan, True])
def test_invalid_level_is_rejected(level):
    with pytest.raises(ll.LowlandsError, match=r"between 0 and 1, such as 0\.9"):
        make_model("number", 1).predict_interval(TEST_FRAME, level)


def test_search_model_rejects_intervals_and_suggests_fit():
    results = ll.run(make_parts_problem("number"), evaluations=30, workers=0)
    for method in (results.predict_interval, lambda rows: results.predict(rows, return_std=True)):
        with pytest.raises(ll.LowlandsError, match="lowlands fit"):
            method(TEST_FRAME)


def test_predict_command_adds_std_and_interval_columns(run_cli, tmp_path):
    results = make_fit_results(make_parts_problem("number"), out=tmp_path / "r")
    TEST_FRAME.to_csv(tmp_path / "new.csv", index=False)
    predict_arguments = ["predict", tmp_path / "r", tmp_path / "new.csv"]
    table = pd.read_csv(io.StringIO(run_cli(*predict_arguments, "--interval", 0.8)[1]))
    assert list(table) == ["y", "y std", "y low", "y high"]
    expected = [
        *results.predict(TEST_FRAME, return_std=True),
        *results.predict_interval(TEST_FRAME, 0.8),
    ]
    np.testing.assert_allclose(table.T, expected)
    assert "such as 0.9" in run_cli(*predict_arguments, "--interval", 90)[2]
    assert "omit `ensemble`" in run_cli(*predict_arguments, "--ensemble", 1)[2]
