"""Test every entry of `ACTIVATIONS` and `LOSSES`, so that a new one is covered automatically."""

import itertools
import runpy

import numpy as np
import pytest

import lowlands as ll
from helpers.gpu import compute_autodiff_gradients
from helpers.problems import make_friedman_frame
from lowlands.strategies.kernels import activations, losses
from lowlands.strategies.networks.activations import ACTIVATIONS
from lowlands.strategies.networks.losses import LOSSES

Z = np.random.default_rng(0).normal(0, 2, (50, 3))
parametrize_activation_and_loss = pytest.mark.parametrize(
    ("activation", "loss"), [*itertools.product(ACTIVATIONS, LOSSES)]
)


def make_problem(activation, loss, **settings):
    frame = make_friedman_frame(150)
    if LOSSES[loss].task == "classification":
        frame["y"] = np.digitize(frame.y, [9, 14])
    if LOSSES[loss].has_count_targets:
        frame["y"] = frame.y.clip(lower=0)
    targets = ["y"] if LOSSES[loss].task == "classification" else ["y", "e"]
    settings |= {"hidden": (4, 3), "activation": activation, "loss": loss, "weight_decay": 1e-3}
    return ll.NetworkProblem.from_table(frame, targets, **settings)


def compute_central_difference(function, z, direction=1.0):
    return (function(z + 1e-6 * direction) - function(z - 1e-6 * direction)) / 2e-6


def test_activations_and_losses_correspond_one_to_one_with_kernels():
    assert (set(activations.KERNELS), set(losses.KERNELS)) == (set(ACTIVATIONS), set(LOSSES))


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activation_matches_its_declared_derivative_symmetry_and_shape(activation):
    def apply_activation(z):
        return activation.value(np, z)

    np.testing.assert_allclose(
        activation.derivative(np, Z, apply_activation(Z)),
        compute_central_difference(apply_activation, Z),
        atol=1e-8,
    )
    symmetries = {
        "odd": np.allclose(apply_activation(-Z), -apply_activation(Z)),
        "odd_about_half": np.allclose(apply_activation(-Z), 1 - apply_activation(Z)),
        "scale": np.allclose(apply_activation(3 * Z), 3 * apply_activation(Z)),
    }
    assert activation.symmetry == next((name for name in symmetries if symmetries[name]), "none")
    assert activation.is_nonsmooth == (
        abs(
            compute_central_difference(apply_activation, 1e-5)
            - compute_central_difference(apply_activation, -1e-5)
        )
        > 1e-3
    )
    assert activation.saturates == (
        max(abs(apply_activation(1e6)), abs(apply_activation(-1e6))) < 10
    )


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_loss_matches_its_declared_derivative_and_curvature_bound(loss):
    y = np.eye(3)[np.arange(50) % 3]
    p = loss.link.apply(np, Z)

    def compute_loss_sum(z):
        return loss.row_losses(np, loss.link.apply(np, z), y) * (1 if loss.link.is_joint else 3)

    def compute_derivative(z):
        return loss.derivative(np, loss.link.apply(np, z), y)

    for k, axis in enumerate(np.eye(3)):
        np.testing.assert_allclose(
            compute_derivative(Z)[:, k],
            compute_central_difference(compute_loss_sum, Z, axis),
            atol=1e-7,
        )
        assert (
            loss.curvature(np, p, y)[:, k]
            > compute_central_difference(compute_derivative, Z, axis)[:, k] - 1e-7
        ).all()


@parametrize_activation_and_loss
def test_kernels_match_the_numpy_formulas(activation, loss):
    problem = make_problem(activation, loss)
    weights, direction = np.random.default_rng(1).normal(size=(2, problem.size))

    def compute_reference_loss(w):
        predictions = problem.network.predict(w, problem.data.x)
        return LOSSES[loss].row_losses(np, predictions, problem.data.y).mean() + 1e-3 * w @ w

    value, gradient = problem.loss_and_gradient(weights)
    assert value == pytest.approx(compute_reference_loss(weights), rel=1e-12)
    assert gradient @ direction == pytest.approx(
        compute_central_difference(compute_reference_loss, weights, direction), rel=1e-6
    )


@parametrize_activation_and_loss
def test_pytorch_forms_match_the_kernels_when_chunked(activation, loss, monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    monkeypatch.setattr("lowlands.strategies.gpu.network_gradient.AUTODIFF_BYTES", 20_000)
    problem = make_problem(activation, loss)
    points = np.random.default_rng(0).normal(size=(5, problem.size))
    autodiff_outputs = compute_autodiff_gradients(problem.objective, points)
    for actual, expected in zip(autodiff_outputs, problem.loss_and_gradient(points), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13)


@parametrize_activation_and_loss
@pytest.mark.slow
def test_search_reduces_the_loss_and_exports_match_predict(activation, loss, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    problem = make_problem(activation, loss).replace(weight_decay=1e-4)
    strategies = [ll.Hopping(local="lbfgs", iterations=100), ll.Islands(iterations=100)]
    results = ll.run(problem, strategies, evaluations=4000, workers=0)
    assert results.runs.best_loss.max() < 0.7 * problem.loss(np.zeros(problem.size))
    model = results.model()
    model.to_onnx(tmp_path / "m.onnx")
    model.to_numpy(tmp_path / "m.py")
    rows = make_friedman_frame(20, seed=1)[[column.name for column in model.encoder.inputs]]
    method = "predict_proba" if model.encoder.classes else "predict"
    onnx_output = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"X": rows.to_numpy()})[
        -1
    ]
    numpy_output = runpy.run_path(tmp_path / "m.py")[method](rows)
    expected = np.asarray(getattr(model, method)(rows))
    np.testing.assert_allclose(
        [onnx_output, numpy_output], [expected, expected], rtol=1e-6, atol=1e-9
    )


def test_huber_loss_matches_scipy_and_is_robust_to_outliers():
    from scipy.special import huber

    np.testing.assert_allclose(LOSSES["huber"].row_losses(np, Z, 0), 2 * huber(1, Z).mean(1))
    x = np.linspace(-10, 10, 200)
    y = np.where(np.arange(200) % 20, x, 300)
    errors = {}
    for loss in ("mse", "huber"):
        problem = ll.NetworkProblem(x, y, (), loss=loss, weight_decay=0, standardize=False)
        errors[loss] = np.abs(ll.run(problem, evaluations=999, workers=0).predict(x) - x).max()
    assert errors["huber"] < 0.2 < 10 < errors["mse"]


def test_unknown_activation_and_incompatible_loss_are_rejected():
    with pytest.raises(ll.LowlandsError, match='no activation "selu"; did you mean "'):
        make_problem("selu", "mse")
    with pytest.raises(ll.LowlandsError, match="is incompatible with"):
        make_problem("tanh", "huber", task="classification")
