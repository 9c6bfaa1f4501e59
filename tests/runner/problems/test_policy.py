"""Test networks with a user-defined loss: in Python, Numba and Gymnasium, and when exported."""

import ctypes
import runpy
import shutil
import subprocess

import numba
import numpy as np
import pytest

import lowlands as ll
from helpers.problems import ROOT, make_core_strategies
from lowlands.strategies.networks.activations import ACTIVATIONS

ROWS = np.random.default_rng(0).normal(0, 3, (5, 2))


def compute_policy_error(policy, rng):
    x = rng.uniform(-1, 1, (20, 2))
    return np.abs(policy(x)[:, 0] - x.max(1)).mean()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("hidden", "squash"), [((), False), (3, True), ((3, 2), False)])
def test_policy_matches_its_model_for_one_row_or_many(activation, hidden, squash):
    problem = ll.PolicyProblem(
        compute_policy_error, 2, 3, hidden, activation=activation, squash=squash
    )
    weights = np.random.default_rng(1).normal(size=problem.size)
    expected = problem.build_model(weights[None]).predict(ROWS)
    policy = problem.policy(weights)
    np.testing.assert_allclose(policy(ROWS), expected)
    np.testing.assert_allclose(policy(ROWS[0].tolist()), expected[0])
    assert not squash or np.abs(expected).max() < 1


@pytest.mark.slow
def test_numba_code_calls_the_policy_like_python():
    @numba.njit
    def call_policy(policy, rows):
        return policy(rows), policy((rows[0, 0], rows[0, 1])), policy.weights

    problem = ll.PolicyProblem(
        compute_policy_error, 2, 3, (3, 2), activation="softsign", squash=True
    )
    policy = problem.policy(np.random.default_rng(1).normal(size=problem.size))
    batch_output, row_output, weights = call_policy(policy, ROWS)
    np.testing.assert_allclose(batch_output, policy(ROWS))
    np.testing.assert_allclose(row_output, batch_output[0])
    np.testing.assert_array_equal(weights, policy.weights)
    with pytest.raises(ll.LowlandsError, match="takes an array of 2 number"):
        call_policy(policy, np.ones((1, 3)))


@pytest.mark.parametrize("strategy", make_core_strategies(), ids=lambda s: s.label)
def test_every_strategy_runs_on_a_policy(strategy):
    problem = ll.PolicyProblem(compute_policy_error, 2, 1, 2)
    best = ll.run(problem, strategy, evaluations=1500, workers=0).best
    reevaluated_loss = problem.loss(np.tile(best.weights, (300, 1))).mean()
    assert abs(reevaluated_loss - best.loss) < 4 * best.error


def test_deterministic_loss_has_minima_that_are_distinct_up_to_symmetry():
    x = np.linspace(-1, 1, 9)[:, None]

    def compute_loss(policy):
        return ((policy(x) - np.sin(2 * x)) ** 2).mean() + 1e-3 * policy.weights @ policy.weights

    results = ll.run(ll.PolicyProblem(compute_loss, 1, 1, 1), ll.Restarts(starts=10), workers=0)
    assert results.best.calls == 0
    assert results.minima.hits.tolist() == [10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": 3}, "should be callable"),
        ({"inputs": 0}, "inputs should be"),
        ({"inputs": ["a", "a"]}, 'got "a" more than once'),
        ({"activation": "than"}, 'did you mean "tanh"'),
        ({"inputs": 3}, r"takes an array of 3 number.*\(20, 2\)"),
        ({"loss": numba.njit(lambda policy, rng: policy("x"))}, "Numba cannot compile"),
    ],
)
def test_invalid_arguments_give_a_specific_error(arguments, message):
    merged_arguments = {"loss": compute_policy_error, "inputs": 2, "outputs": 1} | arguments
    with pytest.raises(ll.LowlandsError, match=message):
        ll.run(ll.PolicyProblem(**merged_arguments), evaluations=100, workers=0)


@pytest.mark.filterwarnings("error")
def test_results_directory_gives_the_model_and_exports_without_user_code(tmp_path, run_cli):
    problem = ll.PolicyProblem(compute_policy_error, ["a", "b"], ["larger"], squash=True)
    best = ll.run(problem, evaluations=200, workers=0, out=tmp_path / "r").best
    expected = problem.policy(best.weights)(ROWS)[:, 0]
    np.testing.assert_allclose(ll.load(tmp_path / "r").predict(ROWS), expected)
    files = {"--model": "p.lowlands", "--c": "p.c", "--numpy": "p.py"}
    flags = [word for flag, name in files.items() for word in (flag, tmp_path / name)]
    assert run_cli("export", tmp_path / "r", *flags)[0] == 0
    model = ll.load_model(tmp_path / "p.lowlands")
    assert model.predict_one({"b": ROWS[0, 1], "a": ROWS[0, 0]}) == pytest.approx(expected[0])
    np.testing.assert_allclose(runpy.run_path(tmp_path / "p.py")["predict"](ROWS), expected)
    if compiler := shutil.which("gcc"):
        subprocess.run([compiler, "-shared", "-fPIC", "p.c", "-o", "p.so", "-lm"], cwd=tmp_path)
        c_output = (ctypes.c_float * 1)()
        ctypes.CDLL(tmp_path / "p.so").p_predict((ctypes.c_float * 2)(*ROWS[0]), c_output)
        assert c_output[0] == pytest.approx(expected[0], abs=1e-5)
    runtime = pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "p.onnx")
    session = runtime.InferenceSession(tmp_path / "p.onnx")
    np.testing.assert_allclose(session.run(None, {"X": ROWS})[0].ravel(), expected)


def test_gymnasium_episodes_are_determined_by_the_seed():
    pytest.importorskip("gymnasium")
    problem = ll.PolicyProblem(runpy.run_path(ROOT / "examples/cartpole.py")["cartpole"], 4, 2)
    first, second = (ll.run(problem, evaluations=60, workers=0).best for _ in range(2))
    assert (first.loss, first.error) == (second.loss, second.error)
    assert first.calls > 1


@pytest.mark.slow
def test_double_pole_loss_is_equal_as_a_policy_and_as_a_function():
    example = runpy.run_path(ROOT / "examples/double_pole.py")
    points = np.random.default_rng(0).normal(size=(20, 33))
    losses = example["policy_problem"]().loss(points)
    np.testing.assert_array_equal(losses, example["function_problem"]().loss(points))
    assert -0.2 < losses.min() < losses.max() < 0
