"""Tests of CMA-ES, differential evolution and the portfolio that includes them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowlands as ll
from examples import double_pole
from lowlands.strategies.derivative_free import cma_es
from lowlands.strategies.derivative_free.bound_transform import BoundTransform, compute_step_scale

STRATEGY_NAMES = ["cma", "differential", "portfolio"]


def run_search(function, bounds, strategy, evaluations, **settings):
    problem = ll.FunctionProblem(function, bounds, **settings)
    return ll.run(problem, strategy, evaluations=evaluations, workers=0)


def make_rotation(size):
    return np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]


def compute_rastrigin(x):
    return float((x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum())


@given(st.lists(st.floats(-1e3, 1e3), min_size=5, max_size=5))
def test_bound_transform_maps_into_bounds_and_round_trips(point):
    bounds = [(-1, 3), (0, None), (None, 2), (None, None), (1, 1)]
    objective = ll.FunctionProblem(sum, bounds, x0=[1, 1, 1, 1, 1]).objective
    transform = BoundTransform.from_objective(objective, compute_step_scale(objective, np.ones(5)))
    with np.errstate(all="ignore"):
        (inside,) = transform.to_bounded(np.array([[*point[:4], 1.0]]))
        (round_trip,) = transform.to_bounded(transform.to_unbounded(inside)[None])
    assert (objective.clip(inside) == inside).all()
    assert inside[3] == point[3]
    assert round_trip == pytest.approx(inside, abs=1e-9)


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.slow
def test_rotated_ill_conditioned_nonsmooth_minimum_is_listed_once(strategy):
    matrix = np.logspace(0, 3, 4)[:, None] * make_rotation(4)
    results = run_search(
        lambda x: 7 + np.abs(matrix @ (x - 1)).max(), [(-5, 5)] * 4, strategy, 30_000
    )
    assert results.best.loss == pytest.approx(7, abs=1e-9)
    assert results.minima.loss[0] == pytest.approx(7, abs=1e-9)
    assert results.weights(0) == pytest.approx(np.ones(4), abs=1e-8)
    assert (results.minima.loss < 7 + 1e-9).sum() == 1


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.slow
def test_fixed_bounded_and_free_parameters_of_mixed_scales_converge(strategy):
    def compute_loss(x):
        return abs(x[0] - 2) + abs(x[1] / 4e5 - 1) + x[2] + abs(x[3] / 3e-4 - 1)

    bounds = [(1, 1), (0, None), (0.5, 9), (None, None)]
    results = run_search(compute_loss, bounds, strategy, 20_000, x0=[1, 1e5, 3, 1e-3])
    assert results.best.weights == pytest.approx([1, 4e5, 0.5, 3e-4], rel=1e-6)


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_plateau_and_unbounded_loss_give_no_minimum(strategy):
    assert run_search(lambda x: max(x @ x, 1.0), [(-5, 5)] * 3, strategy, 5000).minima.empty
    assert run_search(lambda x: x.sum(), None, strategy, 5000, x0=[1, 1]).minima.empty


def test_diagonal_cma_learns_parameter_scales(monkeypatch):
    monkeypatch.setattr(cma_es, "MAX_FULL_COVARIANCE_SIZE", 5)
    cma_es.compute_cma_parameters.cache_clear()
    scales = np.logspace(0, 3, 13)
    strategy = ll.CMA(polish=False)
    results = run_search(lambda x: float(((scales * x) ** 2).sum()), [(-5, 5)] * 13, strategy, 4000)
    cma_es.compute_cma_parameters.cache_clear()
    assert results.best.loss < 1e-8


@pytest.mark.parametrize("kind", ["cma", "differential"])
def test_cma_and_differential_islands_accept_migrants(kind):
    results = run_search(compute_rastrigin, [(-5, 5)] * 4, ll.Islands(kinds=kind), 12_000)
    assert results.migrations.accepted.any()
    assert set(results.generations.island) == {0, 1, 2, 3}


def test_default_solves_separable_rastrigin_and_uses_full_budget():
    shift = np.linspace(-2, 3, 12)
    results = run_search(lambda x: compute_rastrigin(x - shift), [(-5, 5)] * 12, None, 15_000)
    assert results.best.loss < 1e-8
    assert results.runs.evaluations[0] >= 15_000 - 2 * 12 - 1


@pytest.mark.slow
def test_default_lists_all_global_minima():
    vincent = run_search(lambda x: -np.sin(10 * np.log(x)).mean(), [(0.25, 10)] * 2, None, 100_000)
    assert (vincent.minima.loss < -1 + 1e-8).sum() == 36


@pytest.mark.slow
def test_the_default_lists_all_minima_of_a_smooth_function():
    results = run_search(lambda x: (x**4 - 16 * x**2 + 5 * x).sum(), [(-5, 5)] * 4, None, 30_000)
    assert len(results.minima) == 2**4


@pytest.mark.slow
def test_the_default_balances_two_poles():
    best = ll.run(double_pole.function_problem(), evaluations=4000, workers=0).best
    assert double_pole.survival(best.weights, 50) > 0.95


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_a_minimum_in_a_corner_is_listed_once(strategy):
    slopes = np.array([1, -2, 3, 0.5])
    assert len(run_search(lambda x: slopes @ x, [(1, 5)] * 4, strategy, 10_000).minima) == 1


@pytest.mark.slow
def test_default_always_classifies_its_best_point():
    assert len(run_search(lambda x: (x @ x - 1) ** 2, [(-2, 2)] * 3, None, 30_000).minima) == 1


@pytest.mark.slow
def test_noisy_search_minimizes_mean_rather_than_median():
    def compute_skewed_loss(x, rng):
        return (x - 1) @ (x - 1) + 50 * (x[0] > 0 and rng.random() < 0.1)

    best = run_search(compute_skewed_loss, [(-3, 3)] * 3, None, 40_000).best
    assert best.weights[0] <= 0
    assert best.loss < 1.2


def test_identical_noisy_samples_do_not_confirm_target_loss():
    def compute_loss_with_outliers(x, rng):
        return x @ x + 100 * (rng.random() < 0.01)

    problem = ll.FunctionProblem(compute_loss_with_outliers, [(-3, 3)] * 3, noisy=True)
    runs = ll.run(problem, evaluations=2500, target_loss=0.5, repeats=6, workers=0).runs
    # One run may not have sampled an outlier yet.
    assert (runs.stop_reason == "target_loss").sum() <= 1
    assert runs.best_error.median() > 0.1
