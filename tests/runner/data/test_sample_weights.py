import json

import numpy as np
import pandas as pd
import pytest

import lowlands as ll
from helpers.problems import make_friedman_frame
from lowlands.problems.model_selection.cross_validation import FoldTrainingConfig

ROW_COUNT = 120
INTEGER_WEIGHTS = np.random.default_rng(3).integers(1, 5, ROW_COUNT)


def make_regression_frame():
    return make_friedman_frame(ROW_COUNT).assign(w=INTEGER_WEIGHTS)


def make_classification_frame():
    frame = make_regression_frame()
    return frame.assign(y=np.where(frame.y > 16, "yes", "no"))


def make_problem(frame, **settings):
    defaults = {"hidden": 3, "weight_decay": 1e-3, "weight": "w"}
    return ll.NetworkProblem.from_table(frame, "y", **defaults | settings)


def run_search(problem, **settings):
    return ll.run(problem, evaluations=500, workers=0, **settings)


def make_conflicting_frame():
    """Return rows of which half follow y = x at weight 1, and half y = -x at weight 1e-6."""
    x = np.random.default_rng(0).normal(size=200)
    has_full_weight = np.arange(200) % 2 == 0
    return pd.DataFrame(
        {"x": x, "y": np.where(has_full_weight, x, -x), "w": np.where(has_full_weight, 1, 1e-6)}
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("loss", ["mse", "huber", "poisson", "cross_entropy"])
def test_integer_weights_give_the_loss_of_repeated_rows(loss, device):
    if device == "cuda":
        pytest.importorskip("torch")
        pytest.importorskip("triton")
    frame = (
        make_classification_frame() if loss == "cross_entropy" else make_regression_frame().abs()
    )
    settings = {"loss": loss, "holdout": 0, "standardize": False}
    weighted = make_problem(frame, device=device, **settings)
    repeated = make_problem(
        frame.loc[frame.index.repeat(INTEGER_WEIGHTS)], weight=None, drop="w", **settings
    )
    points = np.random.default_rng(0).normal(size=(3, weighted.size))
    evaluate = (
        weighted.objective.get_backend().evaluate_points
        if device == "cuda"
        else weighted.loss_and_gradient
    )
    pairs = zip(evaluate(points), repeated.loss_and_gradient(points), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


def test_weights_by_name_position_or_array_agree_and_only_ratios_matter():
    frame = make_regression_frame()
    by_name = make_problem(frame).data
    assert by_name.weights.mean() == pytest.approx(1)
    all_weights = np.concatenate([by_name.weights, by_name.holdout_weights])
    np.testing.assert_allclose(np.sort(all_weights) / all_weights.min(), np.sort(INTEGER_WEIGHTS))
    for other in (
        make_problem(frame, weight=7),
        make_problem(frame, weight=list(INTEGER_WEIGHTS * 1e-9), drop="w"),
        ll.NetworkProblem(frame[list("abcde")].to_numpy(), frame.y, weight=frame.w),
    ):
        np.testing.assert_array_equal(other.data.x, by_name.x)
        np.testing.assert_allclose(other.data.weights, by_name.weights)
        np.testing.assert_allclose(other.data.holdout_weights, by_name.holdout_weights)


def test_rows_of_weight_zero_have_no_influence():
    frame = make_regression_frame().assign(kind=["p", "q"] * (ROW_COUNT // 2))
    zero_weight_rows = frame[:30].assign(a="broken", b=1e9, y="none", kind="other", w=0)
    mixed = pd.concat([zero_weight_rows[:10], frame[:50], zero_weight_rows[10:], frame[50:]])
    actual = make_problem(mixed).data
    expected = make_problem(frame).data
    assert actual.encoder == expected.encoder
    assert actual.zero_weight_count == 30
    for name in ("x", "y", "weights", "x_holdout", "y_holdout", "holdout_weights"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


def test_class_weights_multiply_sample_weights():
    frame = make_classification_frame()
    expected = make_problem(
        frame, weight=INTEGER_WEIGHTS * np.where(frame.y == "yes", 5, 1), drop="w"
    ).data
    for class_weight in ({"yes": 5}, "YES=10, no=2"):
        data = make_problem(frame, class_weight=class_weight).data
        np.testing.assert_allclose(data.weights, expected.weights)
        np.testing.assert_allclose(data.holdout_weights, expected.holdout_weights)


@pytest.mark.parametrize(
    ("rare_label", "common_label", "class_weight"),
    [(1, 0, {1.0: 3}), (True, False, "true=3"), (">50K", "<=50K", "<=50K=1,>50K=3")],
)
def test_class_weight_accepts_labels_of_any_type(rare_label, common_label, class_weight):
    frame = make_regression_frame()
    frame["y"] = np.where(frame.y > 16, rare_label, common_label)
    data = make_problem(frame, weight=None, class_weight=class_weight).data
    is_rare = data.y[:, data.encoder.classes.labels.index(rare_label)] == 1
    np.testing.assert_allclose(data.weights / data.weights.min(), np.where(is_rare, 3, 1))


def test_balanced_gives_each_class_the_same_total():
    unbalanced = make_problem(make_classification_frame()).data
    data = make_problem(make_classification_frame(), class_weight="balanced").data
    np.testing.assert_allclose(data.weights @ data.y, len(data.y) / 2)
    factors = (data.weights / unbalanced.weights) @ data.y / data.y.sum(0)
    np.testing.assert_allclose(
        data.holdout_weights, unbalanced.holdout_weights * (data.y_holdout @ factors)
    )


def test_test_table_uses_its_weight_column_or_the_mean_weight():
    frame = make_classification_frame()
    test = frame[:4].assign(y=["yes", "no", "no", "yes"], w=[1, 0, 2, 3])
    mean = (INTEGER_WEIGHTS * np.where(frame.y == "yes", 2, 1)).mean()
    data = make_problem(frame, test=test, class_weight={"yes": 2}).data
    np.testing.assert_allclose(data.holdout_weights * mean, [2, 2, 6])
    data = make_problem(frame, test=test.drop(columns="w"), class_weight={"yes": 2}).data
    np.testing.assert_allclose(data.holdout_weights * mean / INTEGER_WEIGHTS.mean(), [2, 1, 1, 2])


def make_frame_with_weight(cell):
    return make_regression_frame().assign(w=[1, 2, cell, *INTEGER_WEIGHTS[3:].tolist()])


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (make_frame_with_weight(-1), {}, 'row 3: column "w" has "-1", but a weight must be'),
        (make_frame_with_weight(np.inf), {}, 'row 3: column "w" has "inf", but a weight must be'),
        (make_frame_with_weight("many"), {}, 'row 3: column "w" has "many", but a weight must be'),
        (make_frame_with_weight(np.nan), {}, "row 3.*weight is missing"),
        (make_regression_frame().assign(w=0), {}, "weights of all rows .* are zero"),
        (make_regression_frame(), {"weight": "y"}, "both the weight and the target"),
        (make_regression_frame(), {"weight": "ww"}, 'column "ww" is not in'),
        (make_regression_frame(), {"weight": INTEGER_WEIGHTS[1:]}, "each of the 120 rows"),
        (make_regression_frame(), {"weight": INTEGER_WEIGHTS * np.nan}, r"weight\[0\] is nan"),
        (make_regression_frame(), {"weight": ["a"] * ROW_COUNT}, "array of numbers"),
        (make_regression_frame(), {"class_weight": "balanced"}, "class_weight needs classes"),
        (
            make_classification_frame(),
            {"class_weight": {"yess": 2}},
            '"yess", which is not a label.*mean "yes"',
        ),
        (
            make_classification_frame(),
            {"class_weight": "yes=-2"},
            '"yes" -2.0, but a weight must be',
        ),
        (
            make_classification_frame(),
            {"class_weight": "yes=lots"},
            "should be balanced, or weights by label",
        ),
        (
            make_classification_frame(),
            {"class_weight": "yes=0,no=0"},
            "weights of all rows .* are zero",
        ),
    ],
)
def test_invalid_weights_give_a_specific_error(frame, settings, message):
    with pytest.raises(ll.LowlandsError, match=message):
        make_problem(frame, **settings)


def test_a_row_without_a_target_needs_no_weight():
    frame = make_frame_with_weight(np.nan)
    frame.loc[2, "y"] = np.nan
    assert make_problem(frame).data.missing_target_count == 1


def test_weight_column_is_not_an_input_and_is_optional_for_prediction():
    frame = make_regression_frame().assign(id=np.arange(ROW_COUNT))[["w", "id", *"abcde", "y"]]
    problem = make_problem(frame)
    assert problem.columns.role.tolist() == ["weight", "left out", *["input"] * 5, "target"]
    model = run_search(problem).model()
    expected = np.asarray(model.predict(frame))
    for absent in (["y"], ["y", "w"], ["y", "w", "id"]):
        rows = frame.drop(columns=absent)
        np.testing.assert_allclose(model.predict(rows), expected)
        np.testing.assert_allclose(model.predict(rows.to_numpy()), expected)


def test_baseline_and_refit_use_sample_weights():
    problem = make_problem(make_conflicting_frame(), hidden=(), weight_decay=1e-6, refit=True)
    test_frame = pd.DataFrame({"x": [-1.0, 1.0]})
    predictions = problem.baseline.fit_model().predict(test_frame)
    np.testing.assert_allclose(predictions, test_frame.x, atol=0.01)
    np.testing.assert_allclose(run_search(problem).predict(test_frame), test_frame.x, atol=0.01)


def test_cross_validation_trains_and_scores_with_sample_weights():
    problem = make_problem(make_conflicting_frame(), hidden=())
    validator = problem.create_cross_validator()
    result = validator.cross_validate(problem.linear_network, 1e-7, FoldTrainingConfig(1, 100))
    validation_indices = np.concatenate([rows for _, rows in validator.folds])
    squared_errors = (result.outputs - problem.data.y[validation_indices])[:, 0] ** 2
    assert result.error == pytest.approx(
        np.average(squared_errors, weights=problem.data.weights[validation_indices])
    )
    assert result.error < 1e-4 < 1 < squared_errors.mean()


def test_sample_weights_are_stored_only_with_the_training_rows(tmp_path):
    problem = make_problem(make_regression_frame(), weight=INTEGER_WEIGHTS, drop="w")
    results = run_search(problem, out=tmp_path / "r")
    stored_settings = json.loads((tmp_path / "r/manifest.json").read_text())["problems"][0][
        "settings"
    ]
    assert "weight" not in {*stored_settings, *results.runs.columns}
    longer = ll.resume(tmp_path / "r", evaluations=900, workers=0)
    assert longer.best.loss == pytest.approx(problem.loss(longer.best.weights), rel=1e-12)
    (tmp_path / "r/_state/problem-0.zip").unlink()
    data = ll.load(tmp_path / "r").problem().data
    assert data.weights is data.holdout_weights is None


def test_changed_weights_cannot_resume_or_pool_even_if_only_in_the_holdout(tmp_path):
    settings = {"split": "time", "drop": "w"}
    results = run_search(
        make_problem(make_regression_frame(), weight=INTEGER_WEIGHTS, **settings),
        out=tmp_path / "r",
    )
    other = make_problem(make_regression_frame(), weight=[*INTEGER_WEIGHTS[:-1], 9], **settings)
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path / "r", other, evaluations=900, workers=0)
    with pytest.raises(ll.LowlandsError, match="cannot pool"):
        ll.Comparison([results, run_search(other, seed=1)])


def test_flags_and_toml_accept_weights(run_cli, tmp_path):
    frame = make_classification_frame()
    frame.loc[0, "w"] = 0
    frame.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "e.toml").write_text(
        '[[problem]]\ndata = "t.csv"\ntarget = "y"\nweight_decay = 1e-3\n'
        'weight = "w"\nclass_weight = { yes = 5 }\n'
    )
    flags = "--target y --weight-decay 1e-3 --weight w --class-weight yes=5,no=1 --strategy hopping"
    expected = make_problem(frame, class_weight={"yes": 5}).data.weights
    for name, arguments in (("t.csv", flags.split()), ("e.toml", [])):
        out = tmp_path / f"{name}.out"
        arguments += ["--evaluations", 100, "--workers", 0, "--out", out]
        status, output, _ = run_cli("run", tmp_path / name, *arguments)
        assert status == 0
        assert "1 dropped for a weight of 0" in output
        assert "weight: w (" in output
        np.testing.assert_allclose(ll.load(out).problem().data.weights, expected)
