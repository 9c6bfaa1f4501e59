"""Test which descent end points are listed as minima, and how the others are classified."""

import numpy as np
import pytest
from scipy.optimize import rosen

import lowlands as ll
from helpers.problems import make_friedman_problem, make_problem_without_holdout
from lowlands.analysis.landscape.curvature import (
    compute_function_curvature,
    compute_gradient_curvature,
)

ROWS = np.random.default_rng(0).normal(size=(20, 4))


def run_search(
    function, bounds, strategy="restarts", evaluations=8000, repeats=1, **problem_settings
):
    problem = ll.FunctionProblem(function, bounds, **problem_settings)
    return ll.run(problem, strategy, evaluations=evaluations, repeats=repeats, workers=0)


def make_bounds(dimension, half_width=5):
    return [(-half_width, half_width)] * dimension


def evaluate_camel(p):
    x, y = p
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


MINIMA_COUNT_CASES = {
    "camel on a small box": (evaluate_camel, [(-1.9, 1.9), (-1.1, 1.1)], 6),
    "camel on a wide box": (evaluate_camel, make_bounds(2, 1000), 6),
    "narrow valley": (lambda x: (x.sum() - 4) ** 2 + 1e12 * (x[0] - x[1]) ** 2, make_bounds(2), 1),
    "curved valley": (lambda x: 1e6 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, make_bounds(2), 1),
    "tilted ring": (lambda x: (x @ x - 4) ** 2 + 1e-5 * x[0], make_bounds(2), 1),
    "huge box": (rosen, make_bounds(2, 1e4), 1),
    "quartic": (lambda x: 1 + ((x - 1) ** 4).sum(), make_bounds(3), 1),
    "inflection": (lambda x: x[0] ** 3 + x[1] ** 2, make_bounds(2), 1),
    "kinks": (lambda x: np.abs(x - 1).sum(), make_bounds(3), 1),
    "sharp ridge": (lambda x: 100 * abs(x[0] - x[1]) + (x.sum() - 1) ** 2, make_bounds(2), 1),
    "least deviations": (lambda x: np.abs(ROWS @ [*x, 1]).sum(), make_bounds(3), 1),
    "well in a plain": (lambda x: -np.exp(-4 * x @ x), make_bounds(2, 20), 1),
    "at a bound without a slope": (lambda x: x @ x, [(0, 1)] * 3, 1),
    "float32": (lambda x: float(rosen(x.astype("float32"))), make_bounds(2, 2), 1),
    "two decimals": (lambda x: round(x @ x, 2), make_bounds(3), 1),
    "scatter that repeats": (lambda x: x @ x + 1e-6 * np.sin(1e12 * x.sum()), make_bounds(3), 1),
    "straight flat valley": (lambda x: (x.sum() - 1) ** 2, make_bounds(2), 1),
    "flat ring": (lambda x: (x @ x - 4) ** 2, make_bounds(2), 1),
    "ignored parameter": (lambda x: (x[0] - 1) ** 2, make_bounds(2), 1),
    "many parameters": (lambda x: x @ x + x.sum() ** 2 + x[0], make_bounds(50), 1),
}


@pytest.mark.parametrize(
    ("function", "bounds", "minima_count"), MINIMA_COUNT_CASES.values(), ids=MINIMA_COUNT_CASES
)
@pytest.mark.slow
def test_each_minimum_is_listed_once_across_runs(function, bounds, minima_count):
    # The outer minima of the camel function have small basins in a wide box.
    evaluations = 15_000 if function is evaluate_camel else 6000
    results = run_search(function, bounds, evaluations=evaluations, repeats=2)
    assert len(results.minima) == minima_count
    assert function(results.weights(0)) == results.minima.loss[0]


NO_MINIMUM_CASES = {
    "constant": (lambda x: 2.0, "plateau"),
    "flat bottom": (lambda x: max(x @ x, 1), "plateau"),
    "stairs": (lambda x: (np.floor(x) ** 2).sum(), "plateau"),
    "noise": (lambda x, rng=np.random.default_rng(0): x @ x + 1e-6 * rng.normal(), "noisy"),  # noqa: B008
}


@pytest.mark.parametrize(("function", "outcome"), NO_MINIMUM_CASES.values(), ids=NO_MINIMUM_CASES)
def test_end_point_that_is_not_a_minimum_is_classified(function, outcome):
    results = run_search(function, make_bounds(2), evaluations=3000)
    assert results.minima.empty
    assert set(results.descents.outcome) - {"limit"} == {outcome}


def test_descent_stopped_by_a_discontinuity_is_stuck():
    results = run_search(lambda x: 1e10 if x.sum() < 1 else x @ x, make_bounds(2))
    assert "stuck" in set(results.descents.outcome)
    assert (results.minima.loss < 0.5 + 1e-6).all()


def test_infimum_at_infinity_is_not_a_minimum():
    results = run_search(lambda x: np.exp(-x[0]) + (x[1] - 1) ** 2 + 1, None, x0=[1, 2])
    assert results.minima.empty


def test_points_along_a_nonsmooth_curved_ridge_are_not_minima():
    def evaluate_bukin(x):
        return 100 * abs(x[1] - 0.01 * x[0] ** 2) ** 0.5 + 0.01 * abs(x[0] + 10)

    assert (
        run_search(evaluate_bukin, [(-15, -5), (-3, 3)], evaluations=15_000).minima.loss < 1e-4
    ).all()


def test_gradient_may_be_infinite_at_a_bound():
    results = run_search(lambda x: np.sqrt(x).sum(), [(0, 1)] * 2, jac=lambda x: 0.5 / np.sqrt(x))
    assert results.minima[["loss", "gradient_norm"]].to_numpy().tolist() == [[0, 0]]


@pytest.mark.slow
def test_descent_approaches_the_minimum_despite_noise():
    rng = np.random.default_rng(0)
    best = run_search(
        lambda x: x @ x + 0.1 * rng.normal(), make_bounds(5), evaluations=20_000
    ).best.weights
    assert best @ best < 0.3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2,
        lambda x: (x[0] * x[1] - 1) ** 2 + 0.1 * x @ x,
        lambda x: x[0] * x[1],
    ],
)
def test_saddle_is_classified_and_the_polish_continues_from_it(function):
    results = run_search(function, make_bounds(2, 2), ll.Restarts(starts=1), x0=[0, 0])
    assert list(results.descents.outcome) == ["saddle", "converged"]
    assert results.minima.loss[0] < function(np.zeros(2)) - 0.5


def test_network_with_identical_units_ends_on_a_saddle():
    results = ll.run(
        make_friedman_problem(), ll.Restarts(starts=1, start_from=np.full(22, 0.1)), workers=0
    )
    assert "saddle" not in set(results.curvature()["shape"])
    zeros = ll.run(
        make_friedman_problem(), ll.Restarts(starts=1, start_from=np.zeros(22)), workers=0
    )
    assert list(zeros.descents.outcome) == ["saddle", "converged"]


@pytest.mark.parametrize(
    ("function", "guess", "minimizer", "width"),
    [
        (lambda x: np.cosh((x[0] - 3e-10) * 1e9), 0, 3e-10, 1e-9),
        (lambda x: 1 + (x[0] / 1e12 - 3) ** 2, 0, 3e12, 1e12),
        (lambda x: -np.exp(-((x[0] - 6e9 - 0.3) ** 2)), 6e9, 6e9 + 0.3, 1),
    ],
)
def test_step_sizes_follow_parameter_scale_and_not_magnitude(function, guess, minimizer, width):
    results = run_search(
        lambda x: function(x) + (x[1] - 1) ** 2, None, x0=[guess, 0], evaluations=3000
    )
    assert len(results.minima) == 1
    assert results.weights(0)[0] == pytest.approx(minimizer, abs=1e-4 * width, rel=0)


def test_gradient_norm_is_at_the_descent_end_point_in_original_units():
    strategy = ll.Restarts(starts=1, iterations=2, polish=False)
    results = run_search(
        lambda x: (x**4).sum(), make_bounds(2, 900), strategy, jac=lambda x: 4 * x**3
    )
    norm = np.linalg.norm(4 * results.best.weights**3)
    assert results.descents.gradient_norm[0] == pytest.approx(norm)


def test_public_gradient_adapts_to_the_function_precision():
    problem = ll.FunctionProblem(lambda x: float((x.astype("float32") ** 2).sum()), make_bounds(2))
    assert problem.loss_and_gradient([1.0, -3.0])[1] == pytest.approx([2, -6], rel=1e-3)


CURVATURE_CASES = {
    "bowl": (lambda x: x[0] ** 2 + 3 * x[1] ** 2, make_bounds(2), (2, 6, "minimum")),
    "scaled": (
        lambda x: (x[0] / 1e6 - 0.5) ** 2 + (x[1] - 0.5) ** 2 + 1,
        [(0, 1e6), (0, 1)],
        (2e-12, 2, "minimum"),
    ),
    "turned": (
        lambda x: x.sum() ** 2 + 1e10 * (x[0] - x[1]) ** 2,
        make_bounds(2),
        (4, 4e10, "minimum"),
    ),
    "held by a bound": (lambda x: x[0] ** 2 - x[1] ** 2, [(-1, 1), (1, 2)], (2, 2, "minimum")),
    "close to a bound": (lambda x: x @ x + x[0] * x[1], [(-1e-7, 1), (0, 1)], (1, 3, "minimum")),
    "valley": (lambda x: x.sum() ** 2, make_bounds(2), (0, 4, "flat valley")),
    "kink": (lambda x: abs(x[0]) + x[1] ** 2, make_bounds(2), (np.nan, np.nan, "minimum")),
    "barred way down": (lambda x: x @ x + 3 * x[0] * x[1], [(0, 1)] * 2, (-1, 5, "minimum")),
}


@pytest.mark.parametrize(
    ("function", "bounds", "expected"), CURVATURE_CASES.values(), ids=CURVATURE_CASES
)
@pytest.mark.slow
def test_curvature_has_the_eigenvalues_of_the_free_directions(function, bounds, expected):
    low, high, shape = run_search(function, bounds, evaluations=3000).curvature(1).iloc[0, 2:]
    assert (low, high) == pytest.approx(
        expected[:2], rel=1e-3, abs=0 if expected[0] else 1e-6, nan_ok=True
    )
    assert shape == expected[2]


def test_curvature_detects_a_saddle():
    problem = ll.FunctionProblem(lambda x: x @ x + 3 * x[0] * x[1], make_bounds(2))
    assert compute_function_curvature(problem.objective, np.zeros(2), False) == pytest.approx(
        (-1, 5, "saddle")
    )
    assert (
        compute_gradient_curvature(make_friedman_problem().objective, np.zeros(22)).shape
        == "saddle"
    )


@pytest.mark.parametrize("hidden", [(4,), (4, 3)])
def test_relu_curvature_is_measured_along_the_nonsmooth_manifold(hidden):
    """Rescale a unit against its output weights: the fit is unchanged, with curvature 4 * decay."""
    x = np.random.default_rng(3).normal(size=(100, 2))
    problem = make_problem_without_holdout(x, x[:, 0] * x[:, 1], hidden, 1e-3, activation="relu")
    table = ll.run(problem, ll.Restarts(starts=30), workers=0).curvature(5)
    assert "saddle" not in set(table["shape"])
    assert table.lowest_eigenvalue.max() == pytest.approx(4e-3, rel=0.05)


def test_large_networks_get_eigenvalues_without_the_dense_hessian(monkeypatch):
    results = ll.run(make_friedman_problem((20,), 1e-2), ll.Restarts(starts=1), workers=0)
    dense = tuple(results.curvature(1).iloc[0, :4])
    monkeypatch.setattr("lowlands.analysis.landscape.curvature.MAX_DENSE_HESSIAN_SIZE", 0)
    assert tuple(results.curvature(1).iloc[0, :4]) == pytest.approx(dense, rel=1e-3)
