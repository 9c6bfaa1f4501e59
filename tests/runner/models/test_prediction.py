"""Test column handling, holdout errors, prediction and export."""

import json
import runpy

import numpy as np
import pandas as pd
import pytest

import lowlands as ll
from helpers.problems import assert_same_rows, make_friedman_frame, make_friedman_problem
from lowlands.analysis.evaluation.target_leakage import detect_target_leakage


def make_shop_frame(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Order ID": rng.permutation(rows) + 1000,
            "day": pd.date_range("2024-01-01", periods=rows).strftime("%d.%m.%Y"),
            "colour": rng.choice(["red", "green", "blue"], rows),
            "size": rng.uniform(1, 3, rows),
            "shop": "main",
            "note": [f"said {k % 150}" for k in range(rows)],
            "store": np.arange(rows) // 10 * 7,
        }
    )
    frame["price"] = np.exp(frame["size"]) + 5 * (frame.colour == "red") + rng.normal(0, 0.1, rows)
    frame["band"] = np.where(frame.price > 12, "dear", np.where(frame.price > 6, "fair", "=cheap"))
    frame.loc[:4, "size"] = np.nan
    return frame


def make_problem(target="price", **settings):
    dropped_columns = ["band"] if "price" in target else ["price"]
    merged_settings = {"weight_decay": 1e-4, "hidden": 3, "drop": dropped_columns} | settings
    return ll.NetworkProblem.from_table(make_shop_frame(), target, **merged_settings)


def run_restarts(problem, starts=10, **settings):
    return ll.run(problem, ll.Restarts(starts=starts), workers=0, **settings)


def test_column_types_are_inferred_and_settings_override_them():
    treatments = make_problem().columns.set_index("column").treatment
    assert treatments[["Order ID", "day", "shop", "note"]].tolist() == [
        "identifier",
        "dates",
        "constant",
        "free text",
    ]
    assert treatments["colour"] == "3 categories: blue, green, red"
    overridden = (
        make_problem(numeric="order id", categorical="store").columns.set_index("column").treatment
    )
    assert overridden["Order ID"] == "number"
    assert overridden["store"].startswith("20 categories")


def test_only_rows_without_a_target_are_dropped():
    frame = make_shop_frame().assign(price=lambda f: f.price.mask(f.index >= 190))
    data = ll.NetworkProblem.from_table(frame, "price").data
    assert (len(data.x) + len(data.x_holdout), data.missing_target_count) == (190, 10)


def test_holdout_rows_do_not_affect_scaling_imputation_or_selection():
    frame = make_friedman_frame()
    frame.loc[3, "a"] = np.nan
    corrupted = frame.mask(np.arange(120)[:, None] + np.zeros(6) >= 96, 1e3)
    a, b = (
        ll.NetworkProblem.from_table(f, "y", split="time", hidden=2) for f in (frame, corrupted)
    )
    assert_same_rows(a, b)
    a.resolve_auto_settings()
    b.resolve_auto_settings()
    assert a.weight_decay == b.weight_decay


def test_groups_stay_on_one_side_and_the_latest_rows_are_held_out():
    data = make_problem(group="store").data
    assert len(data.x_holdout) == 40
    assert not set(data.holdout_groups) & set(data.split_metadata.groups)
    assert all(
        not set(data.split_metadata.groups[a]) & set(data.split_metadata.groups[b])
        for a, b in data.split_metadata.create_folds(5, 0)
    )
    shuffled = ll.NetworkProblem.from_table(
        make_shop_frame().sample(frac=1, random_state=0), "price", time="day"
    ).data
    assert sorted(shuffled.encoder.decode_targets(shuffled.y_holdout)[:, 0]) == pytest.approx(
        sorted(make_shop_frame().price[160:])
    )
    assert all(
        shuffled.split_metadata.times[a].max() < shuffled.split_metadata.times[b].min()
        for a, b in shuffled.split_metadata.create_folds(5, 0)
    )


def test_dates_that_may_be_day_or_month_first_cannot_order_a_split():
    frame = pd.DataFrame(
        {"when": ["01/02/2024", "02/01/2024", "03/03/2024"] * 4, "x": range(12), "y": range(12)}
    )
    with pytest.raises(ll.LowlandsError, match="day or month first"):
        ll.NetworkProblem.from_table(frame, "y", time="when")


def test_test_file_replaces_the_holdout(tmp_path):
    make_shop_frame(50, seed=1).iloc[:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    results = run_restarts(make_problem(test=tmp_path / "test.csv"))
    errors = results.predict(tmp_path / "test.csv") - make_shop_frame(50, seed=1).price
    assert len(results.problem().data.x) == 200
    assert results.runs.holdout_rmse[0] == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_auto_decay_prevents_overfitting_pure_noise():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 6)), rng.normal(size=200)
    auto, fixed = (
        run_restarts(ll.NetworkProblem(x, y, weight_decay=d))
        .errors()
        .query("metric == 'rmse'")
        .set_index("model")
        .value
        for d in ("auto", 1e-5)
    )
    assert auto["network"] < 1.03 * auto["mean"]
    assert fixed["network"] > 1.15 * fixed["mean"]


def test_auto_size_is_small_for_a_simple_curve_and_larger_for_an_oscillating_one():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(-3, 3, 150), rng.normal(0, 0.1, 150)
    sizes = []
    for y in (np.tanh(x), np.sin(3 * x)):
        problem = ll.NetworkProblem(x, y + noise, "auto")
        problem.resolve_auto_settings()
        sizes.append(problem.layout.hidden[0])
    assert sizes[0] == 1 < 4 <= sizes[1] <= 8


def test_errors_come_with_an_interval_and_baselines():
    errors = (
        run_restarts(make_friedman_problem((5,), row_count=400))
        .errors()
        .query("metric == 'rmse'")
        .set_index("model")
    )
    assert errors.value["network"] < errors.value["linear"] < errors.value["mean"]
    assert ((errors.low < errors.value) & (errors.value < errors.high)).all()


def test_target_leakage_warning_names_the_columns():
    frame = make_friedman_frame().assign(total=lambda f: f.y + 3 * f.c)
    (warning,) = detect_target_leakage(ll.NetworkProblem.from_table(frame, "y"))
    assert 'from "c", "total" is nearly exact' in warning
    assert detect_target_leakage(make_friedman_problem()) == []


def test_predict_matches_columns_by_name_and_warns_of_unusual_rows(tmp_path):
    run_restarts(make_problem(), out=tmp_path)
    results, test_frame = ll.load(tmp_path), make_shop_frame(30, seed=1)[5:]
    predictions = results.predict(test_frame)
    np.testing.assert_allclose(predictions, test_frame.price, atol=1.5)
    np.testing.assert_array_equal(
        results.predict(test_frame.iloc[:, ::-1].rename(columns=str.upper)), predictions
    )
    unusual_rows = pd.DataFrame(
        {"colour": [" RED", "pink", None], "size": [None, 2, 99], "store": 7}
    )
    with pytest.warns(UserWarning, match="row [23]") as caught_warnings:
        assert np.isfinite(results.predict(unusual_rows)).tolist() == [True] * 3
    assert [
        '"pink", a category' in str(caught_warnings[0].message),
        "far outside" in str(caught_warnings[1].message),
    ] == [True, True]
    with pytest.raises(ll.LowlandsError, match='column "size" is not in'):
        results.predict(test_frame.drop(columns="size"))


def test_array_labels_keep_their_type_and_multiple_targets_their_units():
    x = np.linspace(-1, 1, 60)[:, None]
    classification_results = run_restarts(
        ll.NetworkProblem(
            x, np.where(x[:, 0] > 0, 10, 2), 2, weight_decay=1e-4, loss="cross_entropy"
        )
    )
    assert classification_results.predict([[-0.9], [0.9]]).tolist() == [2, 10]
    assert classification_results.predict_proba([[0.9]])[10][0] > 0.99
    regression_results = run_restarts(
        ll.NetworkProblem(x, np.hstack([1e6 * x, x**2 - 7]), 4, weight_decay=1e-7)
    )
    np.testing.assert_allclose(
        regression_results.predict(np.array([[0.5]])), [[5e5, -6.75]], rtol=0.01
    )


def test_an_ensemble_averages_distinct_networks():
    results, test_frame = (
        run_restarts(make_friedman_problem((8,), 1e-4), starts=30),
        make_friedman_frame(500, seed=1),
    )
    members = results.model(8).ensemble.components[0].weights
    assert (
        min(
            results.problem().distance_metric.compute_distance(members[0], other)
            for other in members[1:]
        )
        > 0.1
    )
    errors = [
        np.mean((results.predict(test_frame, ensemble=k) - test_frame.y) ** 2) for k in (1, 8)
    ]
    assert errors[1] < errors[0]


def test_refit_trains_on_the_holdout_and_keeps_the_measured_error():
    without_refit, refit = (
        run_restarts(make_friedman_problem((8,), 1e-4, split="time", refit=r))
        for r in (False, True)
    )
    holdout_frame = make_friedman_frame()[96:]
    assert without_refit.runs.holdout_rmse[0] == refit.runs.holdout_rmse[0]
    assert np.std(refit.predict(holdout_frame) - holdout_frame.y) < 0.7 * np.std(
        without_refit.predict(holdout_frame) - holdout_frame.y
    )


@pytest.mark.filterwarnings("ignore:.*category that training never saw")
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("price", {"log_target": True, "hidden": (4, 3)}),
        (["price", "store"], {"activation": "sigmoid"}),
        ("band", {"activation": "relu"}),
        ("band", {"activation": "softsign", "categorical": "store"}),
    ],
)
def test_exports_reproduce_predict(tmp_path, target, settings):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, test_frame = (
        run_restarts(make_problem(target, **settings), starts=40).model(2),
        make_shop_frame(40, seed=1),
    )
    test_frame.loc[9, "colour"] = "pink"
    model.to_onnx(tmp_path / "m.onnx")
    model.to_numpy(tmp_path / "m.py")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    names = {
        key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()
    }
    feed = {
        "X": test_frame[names["X"]].to_numpy(float),
        "categories": test_frame[names["categories"]].astype(str).to_numpy(),
    }
    outputs, module = session.run(None, feed), runpy.run_path(tmp_path / "m.py")
    if target == "band":
        assert (
            outputs[0].tolist()
            == module["predict"](test_frame).tolist()
            == model.predict(test_frame).tolist()
        )
        actual, expected = (
            [outputs[1], module["predict_proba"](test_frame)],
            model.predict_proba(test_frame).to_numpy(),
        )
    else:
        actual, expected = (
            [outputs[0].squeeze(), module["predict"](test_frame)],
            model.predict(test_frame),
        )
    np.testing.assert_allclose(actual, [expected, expected], rtol=1e-7)
