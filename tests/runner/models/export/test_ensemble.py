"""Test that the NumPy and ONNX exports support every kind of ensemble."""

import runpy

import numpy as np
import pytest

from helpers.models import TARGET_KINDS, make_model, make_parts_table

pytestmark = pytest.mark.filterwarnings("ignore:.*far outside")


@pytest.mark.parametrize("kind", TARGET_KINDS)
def test_numpy_and_onnx_exports_match_predict_including_extrapolation(kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = make_model(kind)
    model.to_numpy(tmp_path / "m.py")
    model.to_onnx(tmp_path / "m.onnx")
    test_frame = make_parts_table(1000, seed=1)
    test_frame.loc[:2, "load"] = [-3.0, 0.0, 500.0]
    test_frame.loc[3:4, "idle"] = [-200.0, 200.0]
    method = "predict_proba" if model.encoder.classes else "predict"
    expected = np.asarray(getattr(model, method)(test_frame))
    feed = {
        "X": test_frame[["load", "heat", "idle"]].to_numpy(),
        "categories": test_frame[["steel"]].to_numpy(),
    }
    onnx_output = runtime.InferenceSession(tmp_path / "m.onnx").run(None, feed)[-1]
    for actual in (
        runpy.run_path(tmp_path / "m.py")[method](test_frame),
        onnx_output.reshape(expected.shape),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-11)
    assert "lowlands" not in (tmp_path / "m.py").read_text()


def test_export_size_is_a_few_bytes_per_weight_with_constant_node_count(tmp_path):
    onnx = pytest.importorskip("onnx")
    small_model = make_model("number", 2)
    large_model = make_model("number", 50)
    small_model.to_onnx(tmp_path / "few.onnx")
    large_model.to_onnx(tmp_path / "many.onnx")
    large_model.to_numpy(tmp_path / "many.py")
    weight_count = sum(component.weights.size for component in large_model.ensemble.components)
    assert (tmp_path / "many.onnx").stat().st_size < 4.5 * weight_count
    assert (tmp_path / "many.py").stat().st_size < 6 * weight_count
    onnx.checker.check_model(tmp_path / "many.onnx", full_check=True)
    graphs = [onnx.load(tmp_path / name).graph for name in ("few.onnx", "many.onnx")]
    assert len(graphs[0].node) == len(graphs[1].node)
