"""Test that every export, and an estimator's model, matches `predict`."""

import json
import runpy
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowlands as ll
from lowlands.cli import main

LABELS = [
    ["red", "Dark blue", "Crème brûlée", "Straße"],
    ["AA", "Aa", "aa"],
    ["NA", "EU", "APAC"],
    ["+", "-", "--"],
    ["none", "5%", "10%"],
    ["3.1", "3.10", "01", "beta", "(a|b)*"],
    ["x"],
    [True, False],
    [1, 2.5, "many", "few"],
]
MISSING_VALUES = [None, np.nan, "", "?", "N/A", " null ", -999, "-999.0", "Unknown"]
SPELLING_VARIANTS = [
    str,
    str.upper,
    str.lower,
    " {}\t".format,
    lambda t: unicodedata.normalize("NFD", t),
]
UNSEEN_LABELS = ["never seen", 0.05, "5 %", "1.0", "2,5", "NA", "-", 3.1]


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def sample_frame(rng, kinds, rows, is_new):
    """Return a raw table, and its numeric columns as floats for ONNX."""
    cells = {}
    floats = {}
    for column_index, kind in enumerate(kinds):
        name = f"Colonne é {column_index}"
        if isinstance(kind, list):
            column_values = [
                choose_item(rng, kind + UNSEEN_LABELS if is_new else kind) for _ in range(rows)
            ]
            if is_new:
                column_values = [
                    choose_item(rng, SPELLING_VARIANTS)(c) if isinstance(c, str) else c
                    for c in column_values
                ]
        else:
            floats[name] = rng.integers(1, 5000, rows) / 1000
            column_values = [kind.format(v) if kind else v for v in floats[name]]
        for row in np.flatnonzero(rng.random(rows) < (0.2 if is_new or column_index % 2 else 0)):
            column_values[row] = choose_item(rng, MISSING_VALUES)
            if name in floats:
                floats[name][row] = -999 if "999" in str(column_values[row]) else np.nan
        cells[name] = column_values
    return pd.DataFrame(cells), floats


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    kinds=st.lists(st.sampled_from([*LABELS, "", "", "{:.1%}", "${:.4f}"]), min_size=1, max_size=5),
    classifies=st.booleans(),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_every_export_matches_predict(tmp_path_factory, kinds, classifies, seed):
    runtime = pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(seed)
    kinds = ["", *kinds]
    frame, _ = sample_frame(rng, kinds, 60, is_new=False)
    frame["y"] = rng.choice(["NA", "EU", "UK"], 60) if classifies else rng.normal(size=60)
    missing_markers = [-999, "unknown"]
    label_columns = [
        name for name, kind in zip(frame, kinds, strict=False) if isinstance(kind, list)
    ]
    problem = ll.NetworkProblem.from_table(
        frame,
        "y",
        hidden=3,
        weight_decay=0.1,
        missing=missing_markers,
        categorical=label_columns[: seed % 2],
    )
    model = problem.build_model(rng.normal(size=(2, problem.size)))
    directory = tmp_path_factory.mktemp("exports")
    model.to_numpy(directory / "m.py")
    model.to_onnx(directory / "m.onnx")

    test_frame, floats = sample_frame(rng, kinds, 30, is_new=True)
    method = "predict_proba" if classifies else "predict"
    expected = np.asarray(getattr(model, method)(test_frame))
    exported = runpy.run_path(directory / "m.py")[method]
    shuffled = test_frame[rng.permutation(test_frame.columns)].rename(
        columns=choose_item(rng, SPELLING_VARIANTS)
    )
    session = runtime.InferenceSession(directory / "m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    feed = {"X": np.column_stack([floats[name] for name in json.loads(metadata["X"])])}
    if names := json.loads(metadata["categories"]):
        feed["categories"] = test_frame[names].astype("str").fillna("").to_numpy()
    for actual in (
        getattr(model, method)(shuffled),
        exported(shuffled),
        exported(test_frame.to_numpy()),
        session.run(None, feed)[-1].reshape(expected.shape),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
def test_estimator_model_and_export_match_columns_by_name(tmp_path):
    rng = np.random.default_rng(1)
    x = pd.DataFrame({"load": rng.normal(size=40), "y": rng.random(40) < 0.5, "same": 1.0})
    fitted = ll.NetworkRegressor(2, activation="tanh", weight_decay=1e-3, ensemble=1)
    fitted.fit(x, 3 * x.load + x.y).model_.to_numpy(tmp_path / "m.py")
    for predict in (fitted.model_.predict, runpy.run_path(tmp_path / "m.py")["predict"]):
        np.testing.assert_allclose(predict(x.iloc[:, ::-1]), fitted.predict(x))
        np.testing.assert_allclose(predict(x.to_numpy(float)), fitted.predict(x))


def run_cli(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code


def test_export_overwrites_a_file_only_on_request(tmp_path):
    problem = ll.NetworkProblem(np.arange(9.0), np.arange(9.0), 1, weight_decay=0.1)
    model = ll.run(problem, evaluations=50, workers=0, out=tmp_path / "r").model()
    existing_path = tmp_path / "mine.py"
    existing_path.write_text("mine")
    with pytest.raises(ll.LowlandsError, match="overwrite=True"):
        model.to_numpy(existing_path)
    assert (
        run_cli("export", tmp_path / "r", "--onnx", tmp_path / "m.onnx", "--numpy", existing_path)
        == 1
    )
    assert existing_path.read_text() == "mine"
    assert not (tmp_path / "m.onnx").exists()
    assert run_cli("export", tmp_path / "r", "--numpy", existing_path, "--overwrite") == 0
    assert "def predict" in existing_path.read_text()


def test_control_characters_in_column_names_are_escaped(tmp_path, capsys):
    name = "a\x1b]0;title\x07\x9b2J"
    frame = pd.DataFrame({name: [-999, *range(3, 60, 2)], f"y{name}": np.arange(30) ** 2})
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match="--missing -999") as caught_warnings:
        problem = ll.NetworkProblem.from_table(frame, 2, weight_decay=0.1, holdout=0)
    ll.run(problem, evaluations=50, workers=0, out=tmp_path / "r")
    assert run_cli("predict", tmp_path / "r", tmp_path / "t.csv") == 0
    assert run_cli("run", tmp_path / "t.csv", "--target", "absent", "--dry-run") == 1
    printed = "".join(capsys.readouterr()) + str(caught_warnings[0].message)
    assert printed.count(r"a\x1b]0;title") >= 3
    assert printed.replace("\n", "").isprintable()
