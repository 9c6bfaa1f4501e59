"""Test optimisation over a model's inputs, column importances and response curves."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import lowlands as ll
from helpers.models import (
    INPUT_COLUMNS,
    TARGET_KINDS,
    make_ensemble,
    make_model,
    make_parts_problem,
    make_parts_table,
)
from lowlands.data.encoding.table_encoder import TableEncoder
from lowlands.strategies.networks.ensemble import Ensemble, EnsembleComponent

TEST_FRAME = make_parts_table(60, seed=1)


def make_numeric_model(**settings):
    problem = make_parts_problem("number", make_parts_table().drop(columns="steel"), **settings)
    return ll.Model(problem.data.encoder, make_ensemble(problem))


@pytest.mark.filterwarnings("ignore:.*far outside")
@pytest.mark.parametrize("kind", TARGET_KINDS)
def test_gradient_matches_finite_differences_on_knots_and_in_extrapolation(kind):
    model = make_model(kind)
    rows = make_parts_table().dropna().reset_index(drop=True)  # Some rows lie on the knots.
    rows.loc[0, "load"] = -2.0
    predict = model.predict_proba if model.encoder.classes else model.predict
    assert model.numeric_inputs == ["load", "heat", "idle"]
    finite_differences = [
        np.asarray(predict(rows.assign(**{name: rows[name] + 1e-7})) - predict(rows)) / 1e-7
        for name in model.numeric_inputs
    ]
    gradients = model.gradient(rows)
    np.testing.assert_allclose(gradients, np.stack(finite_differences, -1), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(model.gradient(dict(rows.iloc[5])), gradients[5], atol=1e-12)


def test_scipy_finds_the_inputs_with_the_lowest_prediction():
    x = np.random.default_rng(0).uniform([0, 100], [4, 300], (200, 2))
    y = (x[:, 0] - 1) ** 2 + ((x[:, 1] - 220) / 50) ** 2
    problem = ll.NetworkProblem(x, y, 6, weight_decay=1e-6)
    model = ll.run(problem, evaluations=1500, workers=0).model()
    end = minimize(model.predict_one, [3, 150], jac=model.gradient, bounds=[(0, 4), (100, 300)])
    np.testing.assert_allclose(end.x, [1, 220], rtol=0.05)


@pytest.mark.parametrize("kind", ["number", "several", "log", "three"])
def test_predict_one_bypasses_the_table_reader_and_matches_predict(kind, monkeypatch):
    model = make_model(kind)
    rows = TEST_FRAME[INPUT_COLUMNS].head(4).astype(object)
    rows.loc[1, "heat"] = None
    rows.loc[2, ["steel", "load"]] = [" HARD", np.nan]
    rows.loc[3, "steel"] = None
    expected = [model.predict(rows.iloc[[k]])[0] for k in range(4)]
    monkeypatch.delattr(TableEncoder, "read_rows")
    for (_, row), expected_row in zip(rows.iterrows(), expected, strict=True):
        for row_variant in (row, dict(row[::-1]), row.tolist(), row.to_numpy()):
            np.testing.assert_array_equal(model.predict_one(row_variant), expected_row)


def test_predict_one_falls_back_to_the_table_reader_for_irregular_rows():
    model = make_model("number")
    expected = model.predict_one([5, "mild", 300, 0.5])
    assert model.predict_one({"LOAD": "5", "steel": "mild", "heat": 300, "idle": "50%"}) == expected
    with pytest.warns(UserWarning, match="never saw"):
        model.predict_one([5, "tin", 300, 0.5])
    with pytest.warns(UserWarning, match="far outside"):
        model.predict_one([500, "mild", 300, 0.5])
    for row, message in [
        ([5, "mild"], "4 values in the order"),
        ("mild", "got a str"),
        ({"load": 5}, 'column "steel" is not in'),
        ([np.inf, "mild", 300, 0.5], "infinite"),
        (["much", "mild", 300, 0.5], "not a number"),
    ]:
        with pytest.raises(ll.LowlandsError, match=message):
            model.predict_one(row)


def test_float_array_bypasses_the_table_reader_and_predicts_identically(monkeypatch):
    model = make_numeric_model(missing=[-999, 0.25])
    frame = TEST_FRAME[["load", "heat", "idle", "y"]].copy()
    frame.loc[0, ["load", "idle"]] = [-999, 0.25]
    expected = model.predict(frame)
    gradient = model.gradient(frame.head(1))[0]
    with_extra_marker = model.predict(frame.to_numpy(), missing=frame.load[1])
    assert with_extra_marker[1] != expected[1]
    monkeypatch.delattr(TableEncoder, "read_rows")
    np.testing.assert_array_equal(model.predict(frame.to_numpy()), expected)
    np.testing.assert_array_equal(model.predict(frame.to_numpy()[:, :3]), expected)
    np.testing.assert_array_equal(model.gradient(frame.to_numpy()[0, :3]), gradient)


def make_linear_model(coefficients):
    x = np.random.default_rng(0).normal(size=(1000, len(coefficients)))
    problem = ll.NetworkProblem(x, x @ coefficients, (), standardize=False, holdout=0)
    components = [
        EnsembleComponent.from_network(
            problem.linear_network, np.array([[*coefficients, -1.0], [*coefficients, 1.0]])
        )
    ]
    return ll.Model(problem.data.encoder, Ensemble(components, has_uncertainty=True), x), x


def test_linear_model_importances_and_responses_match_its_coefficients():
    model, x = make_linear_model([1.0, -3.0, 0.0])
    importances = model.importance()
    assert importances.column.tolist() == ["x2", "x1", "x3"]
    np.testing.assert_allclose(importances.importance, np.sqrt(2) * np.array([3, 1, 0]), rtol=0.06)
    without_first = model.importance(np.column_stack([x, -3 * x[:, 1]])).set_index("column")
    assert abs(without_first.importance.x1) < 0.06  # Permuting x1 leaves the error unchanged.
    assert without_first.importance.x2 == pytest.approx(np.sqrt(19) - 1, rel=0.06)
    curve = model.response("X2", x[:100])
    np.testing.assert_allclose(curve.value.iloc[[0, -1]], [x[:100, 1].min(), x[:100, 1].max()])
    np.testing.assert_allclose(curve.prediction, x[:100, 0].mean() - 3 * curve.value, atol=1e-9)
    np.testing.assert_allclose(curve.high - curve.low, 2 * 1.6449, rtol=1e-4)


@pytest.mark.parametrize("kind", ["log", "three"])
def test_a_response_is_the_mean_prediction_with_the_column_set_to_each_value(kind):
    model = make_model(kind)
    predict = model.predict_proba if model.encoder.classes else model.predict
    rows = TEST_FRAME.assign(heat=TEST_FRAME.heat.round(-1))
    assert set(model.response("heat", rows).value) == set(rows.heat.dropna())
    for column in ("steel", "heat"):
        for value, response in model.response(column, rows).groupby("value"):
            expected = np.mean(predict(rows.assign(**{column: value})), axis=0)
            np.testing.assert_allclose(response.prediction, expected)
            assert (
                (response.low >= 0)
                & (response.low < response.prediction)
                & (response.prediction < response.high)
            ).all()


@pytest.mark.parametrize("kind", ["number", "several", "two"])
@pytest.mark.slow
def test_categorical_column_has_one_importance_and_missing_targets_are_skipped(kind):
    model = make_model(kind)
    target = model.encoder.targets[0].name
    rows = make_parts_table(seed=2)
    with_missing_targets = rows.assign(**{target: rows[target].where(rows.index >= 50)})
    pd.testing.assert_frame_equal(
        model.importance(with_missing_targets), model.importance(rows[50:])
    )
    for table in (model.importance(), model.importance(rows)):
        assert sorted(table.column) == sorted(INPUT_COLUMNS)
        assert table.column[:2].tolist() == ["load", "steel"]


def test_pickled_model_has_no_training_rows_and_requires_data():
    model = make_model("number")
    expected = model.importance(TEST_FRAME)
    content = pickle.dumps(model)
    assert not any(row.tobytes() in content for row in model.training_rows)
    assert len(content) < 2 * sum(
        component.weights.nbytes for component in model.ensemble.components
    )
    unpickled = pickle.loads(content)
    for method in (unpickled.importance, lambda: unpickled.response("load")):
        with pytest.raises(ll.LowlandsError, match="pass rows as `data`"):
            method()
    pd.testing.assert_frame_equal(unpickled.importance(TEST_FRAME), expected)
    with pytest.raises(ll.LowlandsError, match='did you mean "load"'):
        unpickled.response("laod", TEST_FRAME)


def test_loaded_search_model_has_importances_and_responses_without_intervals(tmp_path):
    ll.run(make_parts_problem("number"), evaluations=300, workers=0, out=tmp_path)
    model = ll.load(tmp_path).model()
    assert model.importance().column[0] == "load"
    assert list(model.response("steel")) == ["value", "target", "prediction"]


def test_response_of_a_subsampled_ensemble_approximates_the_full_one():
    model = make_model("number", 30)
    curve = model.response("steel", TEST_FRAME)
    expected = [model.predict(TEST_FRAME.assign(steel=value)).mean() for value in curve.value]
    assert not np.allclose(curve.prediction, expected, rtol=1e-9)
    np.testing.assert_allclose(curve.prediction, expected, rtol=0.005)


def test_important_inputs_are_found_among_a_thousand():
    coefficients = np.full(1000, 0.01)
    coefficients[[7, 900]] = [1.0, 4.0]
    model, _ = make_linear_model(coefficients)
    assert model.importance().column[:2].tolist() == ["x901", "x8"]
