from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import lowlands as ll
from helpers.problems import make_friedman_problem, make_problem_without_holdout, make_xor_problem
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local import bfgs_update
from lowlands.strategies.local import state as codes
from lowlands.strategies.local.loss_trace import create_trace
from lowlands.strategies.local.objective_traits import RequestCosts

METHODS = ["bfgs", "lbfgs", "lm", "gradient", "momentum", "adam", "stochastic"]
CENTRE = np.array([0.5, -2.0, 3.0])


def run_descent(problem, start, method, **options):
    context = Context(problem.objective, np.random.default_rng(0), TaskLimits(10**7))
    return context.descend(np.array(start, float), ll.Optimiser(method), **options)


@pytest.mark.parametrize("method", METHODS)
def test_every_optimiser_finds_the_ridge_solution_of_a_linear_model(method):
    problem = make_friedman_problem(hidden=(), decay=0.01)
    x, y = np.column_stack([problem.data.x, np.ones(len(problem.data.x))]), problem.data.y[:, 0]
    ridge = np.linalg.solve(x.T @ x / len(x) + 0.01 * np.eye(6), x.T @ y / len(x))
    result = run_descent(problem, np.ones(6), method)
    np.testing.assert_allclose(result.weights, ridge, atol=5e-3 if method == "adam" else 1e-6)
    assert result.loss == problem.loss(result.weights)


@pytest.mark.parametrize("method", METHODS)
def test_every_optimiser_stays_inside_bounds_and_ends_on_them(method):
    visited = []

    def compute_residuals(x):
        visited.append(x.copy())
        return x - CENTRE

    problem = ll.LeastSquaresProblem(compute_residuals, bounds=[(-1, 1.1)] * 3)
    result = run_descent(problem, [0, 0, 0], method)
    assert -1 <= np.min(visited) < np.max(visited) <= 1.1
    np.testing.assert_allclose(result.weights, [0.5, -1, 1.1], atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_pinned_weights_stay_at_zero(method):
    problem, pinned = make_friedman_problem(), np.arange(22) % 4 == 0
    start = np.random.default_rng(1).normal(size=22)
    result = run_descent(problem, start, method, pinned=pinned)
    assert not result.weights[pinned].any()
    assert result.loss < 0.5 * problem.loss(start * ~pinned)
    assert result.outcome != "converged"


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
def test_quasi_newton_methods_solve_rosenbrock(method):
    result = run_descent(
        ll.FunctionProblem(rosen, x0=[-1.2, 1, 0.5], jac=rosen_der), [-1.2, 1, 0.5], method
    )
    assert result.outcome == "converged"
    np.testing.assert_allclose(result.weights, 1, atol=1e-7)


def test_gradient_descent_converges_at_a_loss_of_zero():
    problem = ll.FunctionProblem(lambda x: x @ x, x0=[1.0], jac=lambda x: 2 * x)
    assert run_descent(problem, [1], "gradient").outcome == "converged"


def test_relu_descents_converge_at_non_differentiable_points():
    results = ll.run(make_friedman_problem(activation="relu"), ll.Restarts(starts=20), workers=0)
    assert results.descents.outcome.isin(["converged", "near_known"]).all()


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
def test_diverged_weights_are_not_a_minimum_but_can_be_best(loss):
    x = np.linspace(-1, 1, 20)
    results = ll.run(
        make_problem_without_holdout(x, 1.0 * (x > 0), (1,), 0, loss=loss),
        ll.Restarts(starts=10),
        workers=0,
    )
    assert results.best.loss < 1e-8
    assert not (results.minima.loss < 1e-3).any()
    assert "diverged" in set(results.descents.outcome)


def test_descent_at_iteration_limit_is_not_a_minimum():
    results = ll.run(
        make_xor_problem(), ll.Restarts(starts=5, iterations=2, polish=False), workers=0
    )
    assert list(results.descents.outcome) == ["limit"] * 5
    assert results.minima.empty


@pytest.mark.parametrize("hidden", [(3,), (4,), (5, 3)])
def test_hessian_refresh_takes_damped_gauss_newton_step(hidden):
    problem = make_friedman_problem(hidden, decay=1e-3)
    objective = problem.objective
    objective.traits = replace(objective.traits, starts_in_float32=False)
    rng = np.random.default_rng(0)
    optimiser_state = ll.Optimiser("bfgs").start(objective, objective.draw(rng, 1)[0], rng)
    optimiser_state.record["next_refresh_iteration"] = 5
    optimiser_state.record["pause_iteration"] = 5
    objective.run_optimisers([optimiser_state], np.inf, -np.inf, None, create_trace())
    assert optimiser_state.record["request"] == codes.HESSIAN_REFRESH
    point = optimiser_state.get_weights(codes.TRIAL_POINT)
    optimiser_state.record["pause_iteration"] = 6
    objective.run_optimisers([optimiser_state], np.inf, -np.inf, None, create_trace())

    def compute_outputs(weights):
        *layers, output_layer = objective.network.layout.split_weights(weights)
        activations = problem.data.x
        for layer in layers:
            activations = np.tanh(activations @ layer[:, :-1].T + layer[:, -1])
        return activations @ output_layer[0, :-1] + output_layer[0, -1]

    steps = 1e-6 * np.eye(len(point))
    jacobian = (
        np.array([compute_outputs(point + step) - compute_outputs(point - step) for step in steps])
        / 2e-6
    )
    gradient = optimiser_state.get_weights(codes.POINT_GRADIENT)
    shift = 2e-3 + bfgs_update.DAMPING * np.linalg.norm(gradient)
    hessian = 2 * jacobian @ jacobian.T / jacobian.shape[1] + shift * np.eye(len(point))
    expected = -np.linalg.solve(hessian, gradient)
    np.testing.assert_allclose(optimiser_state.get_weights(codes.DIRECTION), expected, atol=1e-6)


def test_descent_stops_early_only_above_threshold_or_at_known_loss():
    problem = make_friedman_problem()
    start = problem.objective.draw(np.random.default_rng(0), 1)

    def run_with_options(**options):
        context = Context(problem.objective, np.random.default_rng(0), TaskLimits(10**7))
        (result,) = context.descend_all(start, ll.Optimiser(), ["start"], **options)
        return result, context.spent

    full_result, full_cost = run_with_options()
    for options in ({"loss_threshold": full_result.loss / 2}, {"known_loss": full_result.loss}):
        stopped_result, stopped_cost = run_with_options(**options)
        assert stopped_result.outcome == "limit"
        assert stopped_cost < full_cost
    assert (
        run_with_options(loss_threshold=1.1 * full_result.loss, known_loss=1.1 * full_result.loss)[
            0
        ].loss
        == full_result.loss
    )


def test_request_codes_index_their_costs():
    expected = {
        codes.DONE: "done",
        codes.LOSS: "loss",
        codes.GRADIENT: "gradient",
        codes.MINIBATCH: "minibatch",
        codes.NORMAL_EQUATIONS: "normal_equations",
        codes.KRONECKER_FACTORS: "kronecker_factors",
        codes.HESSIAN_REFRESH: "hessian_refresh",
    }
    assert dict(enumerate(RequestCosts._fields)) == expected
