"""Test a model's reported metrics and figures, and the summary of a fit."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

import lowlands as ll
from helpers.models import (
    make_ensemble,
    make_fit_results,
    make_parts_problem,
    make_parts_table,
    run_fit_stub,
)
from lowlands.analysis.result_reader import get_reader
from lowlands.cli import output
from lowlands.models.evaluation import metrics as scores
from lowlands.models.evaluation.bootstrap import Bootstrap

TEST_FRAME = make_parts_table(500, seed=3).assign(w=np.random.default_rng(0).uniform(0.1, 5, 500))
SEARCH_TERMS_PATTERN = re.compile("minim|lowest loss|best loss|winner|wins")


def make_weighted_problem(kind, **settings):
    return make_parts_problem(
        kind, make_parts_table().assign(w=2.0), weight="w", test=TEST_FRAME, **settings
    )


def get_network_metrics(results):
    errors = results.errors()
    assert ((errors.low <= errors.value) & (errors.value <= errors.high)).all()
    assert errors.groupby("metric").model.count().eq(3).all()
    return errors[errors.model == "network"].set_index("metric").value.to_dict()


@pytest.mark.parametrize("kind", ["number", "log", "poisson"])
def test_regression_metrics_match_scikit_learn_with_sample_weights(kind):
    results = make_fit_results(make_weighted_problem(kind))
    y = TEST_FRAME["count" if kind == "poisson" else "y"]
    mean, std = results.predict(TEST_FRAME, return_std=True)
    low, high = results.predict_interval(TEST_FRAME)
    expected = {
        "rmse": metrics.root_mean_squared_error(y, mean, sample_weight=TEST_FRAME.w),
        "mae": metrics.mean_absolute_error(y, mean, sample_weight=TEST_FRAME.w),
        "r2": metrics.r2_score(y, mean, sample_weight=TEST_FRAME.w),
        "coverage_90": np.average(y.between(low, high), weights=TEST_FRAME.w),
    }
    distribution = stats.t(8, mean, 0.9 * std)
    densities = distribution.pdf(y)
    if kind == "log":
        scale = np.log(high / mean) / stats.t(8).ppf(0.95)
        densities = stats.t(8, np.log(mean), scale).pdf(np.log(y)) / y
    if kind == "poisson":
        densities = distribution.cdf(y + 0.5) - distribution.cdf(y - 0.5) * (y > 0)
        expected["deviance"] = metrics.mean_poisson_deviance(y, mean, sample_weight=TEST_FRAME.w)
    expected["nll"] = -np.average(np.log(densities), weights=TEST_FRAME.w)
    assert get_network_metrics(results) == pytest.approx(expected)


@pytest.mark.parametrize(("kind", "target"), [("two", "fails"), ("three", "grade")])
def test_classification_metrics_match_scikit_learn_and_ignore_class_weights(kind, target):
    results = ll.run(
        make_weighted_problem(kind, class_weight="balanced"), evaluations=60, workers=0
    )
    probabilities = results.predict_proba(TEST_FRAME)
    labels = results.predict(TEST_FRAME)
    y = TEST_FRAME[target]
    scored_labels = ["broken"] if kind == "two" else list(probabilities)
    one_hot = pd.get_dummies(y)[scored_labels]
    metric_options = {"sample_weight": TEST_FRAME.w}
    expected = {
        "log_loss": metrics.log_loss(y, probabilities, **metric_options),
        "accuracy": metrics.accuracy_score(y, labels, **metric_options),
        "auc": metrics.roc_auc_score(one_hot, probabilities[scored_labels], **metric_options),
        "average_precision": metrics.average_precision_score(
            one_hot, probabilities[scored_labels], **metric_options
        ),
        "recall": metrics.recall_score(
            y, labels, labels=scored_labels, average="macro", **metric_options
        ),
    }
    assert get_network_metrics(results) == pytest.approx(expected)
    assert results.runs.holdout_log_loss[0] == pytest.approx(expected["log_loss"])
    assert results.errors().attrs.get("positive_class") == ("broken" if kind == "two" else None)
    np.testing.assert_allclose(
        results.confusion(), metrics.confusion_matrix(y, labels, **metric_options)
    )


def test_auc_and_precision_intervals_match_a_plain_bootstrap_with_ties():
    rng = np.random.default_rng(0)
    y = 1.0 * (rng.random(800) < 0.3)
    probability = (1 / (1 + np.exp(-y - rng.normal(size=800)))).round(3)
    bootstrap = Bootstrap(800, None, None)
    actual = dict(
        scores.compute_classification_metrics(
            bootstrap, np.c_[1 - probability, probability], np.c_[1 - y, y], 1
        )
    )
    resample_counts = bootstrap.block_counts[1:201, bootstrap.block_indices]
    scorers = {"auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    for name, score in scorers.items():
        expected_interval = np.quantile(
            [score(y, probability, sample_weight=row_counts) for row_counts in resample_counts],
            [0.025, 0.975],
        )
        assert actual[name].value == pytest.approx(score(y, probability))
        np.testing.assert_allclose(actual[name][1:], expected_interval, atol=0.012)


def test_metrics_use_the_evaluated_ensemble_and_predictions_the_final_one():
    problem = make_parts_problem("number", refit=True)
    final = make_ensemble(problem)
    final = replace(final, components=[replace(final.components[2], mixture_weight=1.0)])
    results = make_fit_results(problem, final)
    data = problem.data
    measured, _ = get_reader(results).get_ensembles()
    residuals = (data.y_holdout - measured.predict_mean(data.x_holdout))[
        :, 0
    ] * data.encoder.targets[0].scale
    assert get_network_metrics(results)["rmse"] == pytest.approx(np.sqrt(np.mean(residuals**2)))
    np.testing.assert_allclose(results.plot.residuals().axes[0].lines[1].get_ydata(), residuals)
    predictions = results.model().ensemble.predict_mean(data.x)
    np.testing.assert_array_equal(predictions, final.predict_mean(data.x))
    assert "was refitted to include the held-out rows" in repr(results)
    with pytest.raises(ll.LowlandsError, match="already have an ensemble of 4"):
        results.model(ensemble=3)


def test_fit_summary_starts_with_the_model_metrics(capsys, tmp_path):
    results = make_fit_results(make_parts_problem("number"), out=tmp_path)
    output.print_results(results)
    page = re.sub(r"base64,[^\"]+", "", Path(results.report()).read_text())
    assert repr(results).startswith(f"y: RMSE {get_network_metrics(results)['rmse']:.4g} (95% CI: ")
    for text in (repr(results), capsys.readouterr().out, results._repr_html_(), page):
        assert re.search(r"90% prediction interval covered \d+% of the 80 held-out rows", text)
        assert re.search(r'Most important inputs: ("|&#34;)load', text)
        assert "SiLU MLP on log inputs with log targets (weight 0.50)" in text
        assert "lowlands predict DIR" in text
        assert "was refitted" not in text
        assert not SEARCH_TERMS_PATTERN.search(text)
    assert page.count("<img") == 8

    (tmp_path / "_state/problem-0.zip").unlink()
    without_rows = ll.load(tmp_path)
    assert "data is missing from the results directory" in Path(without_rows.report()).read_text()
    np.testing.assert_array_equal(
        without_rows.predict_interval(TEST_FRAME), results.predict_interval(TEST_FRAME)
    )


def test_fit_without_a_model_suggests_resuming(tmp_path):
    results = run_fit_stub(make_parts_problem("number"), None, out=tmp_path)
    for text in (repr(results), results._repr_html_(), Path(results.report()).read_text()):
        assert "no model yet; resume it" in text
    for method in (results.model, results.errors):
        with pytest.raises(ll.LowlandsError, match="lowlands resume"):
            method()


@pytest.mark.parametrize("kind", ["several", "two", "three"])
def test_figures_render_special_characters_in_names_literally(kind):
    names = {"load": r"$\bad{$ " + "W" * 80, "steel": "<script>alert(1)</script>"}
    frame = make_parts_table().rename(columns=names).replace({"broken": r"$\x$", "low": "_$a^$"})
    results = make_fit_results(make_parts_problem(kind, frame))
    plot = results.plot
    figures = [plot.importance(), plot.response(), plot.response(names["steel"])]
    figures += [plot.calibration(), plot.residuals() if kind == "several" else plot.confusion()]
    for figure in figures:
        assert figure.axes[0].has_data()
        figure.draw_without_rendering()
    assert min(text.get_window_extent().x0 for text in figures[0].axes[0].get_yticklabels()) > 0
    assert "&lt;script&gt;" in results._repr_html_()


def test_year_axis_labels_have_no_offset():
    frame = make_parts_table().assign(load=lambda table: 2000 + table.load.round())
    figure = make_fit_results(make_parts_problem("number", frame)).plot.response("load")
    assert "2004" in [text.get_text() for text in figure.axes[0].get_xticklabels()]
