"""The compiled driver of the built-in network's descents, which start in float32."""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_entry_point, jit_internal
from lowlands.strategies.kernels.linalg import copy_vector
from lowlands.strategies.local.loss_trace import LossTrace, record_improvement
from lowlands.strategies.local.quasi_newton import LBFGS_ROWS
from lowlands.strategies.local.state import (
    BEST_POINT,
    DONE,
    HESSIAN_REFRESH,
    KRONECKER_FACTORS,
    LOSS,
    NORMAL_EQUATIONS,
    POINT,
    TRIAL_GRADIENT,
    TRIAL_POINT,
    Scalars,
    get_row,
)
from lowlands.strategies.local.step import has_pending_request, step_optimiser
from lowlands.strategies.objectives.mlp.curvature import (
    compute_gauss_newton,
    update_kronecker_factors,
)
from lowlands.strategies.objectives.mlp.forward_backward import KernelNetwork, evaluate_request

FLOAT32_MIN_GRADIENT = 1e-4  # relative to the loss; a smaller float32 gradient is unreliable
FLOAT32_LOSS_ERROR = 1e-6  # relative error bound of a float32 loss
# Rounding error does not vanish with the loss, so the scale of a small loss is its square root over
# the divisor, and at least the floor.
FLOAT32_ROOT_DIVISOR = 10
FLOAT32_LOSS_FLOOR = 0.01
FLOAT32_MAX_TRIALS = 6  # this many line search trials are attributed to rounding error


@jit_internal
def _is_float32_sufficient(state: Scalars) -> bool:
    """Return whether the gradient exceeds float32 noise and the line search needs few trials."""
    scale = max(state.loss, math.sqrt(state.loss) / FLOAT32_ROOT_DIVISOR, FLOAT32_LOSS_FLOOR)
    is_gradient_reliable = state.gradient_norm > FLOAT32_MIN_GRADIENT * scale
    return is_gradient_reliable and state.rejected_trials < FLOAT32_MAX_TRIALS


@jit_entry_point
def run_optimiser(
    networks: tuple[KernelNetwork, KernelNetwork],
    state_arrays: tuple[np.ndarray, np.ndarray, np.ndarray],
    costs: tuple[float, ...],
    evaluation_budget: float,
    target_loss: float,
    trace: LossTrace,
) -> bool:
    """Evaluate an optimiser's requests until it pauses.

    While `in_float32` is set, evaluations use float32 and never update `best_loss`. Before the
    optimiser pauses or switches to float64, one float64 loss at its current point is evaluated and
    charged. Until then, `trace` receives an upper bound on that loss.

    Args:
        networks: The network in float64 and in float32.
        state_arrays: The scalars (1,), vectors (VECTOR_COUNT, width) and matrix (rows, width).
        costs: The evaluations charged for each request code.
        evaluation_budget: The maximum evaluations to charge.
        target_loss: The optimiser pauses once its best loss is at most this.
        trace: Receives improvements of the best loss.

    Returns:
        False if the next request would exceed `evaluation_budget`.
    """
    network64, network32 = networks
    scalars, vectors, matrix = state_arrays
    state = scalars[0]
    request = state.request
    evaluation_limit = state.evaluation_count + evaluation_budget
    is_within_budget = True
    initial_count = state.evaluation_count
    trial = get_row(vectors, TRIAL_POINT)
    gradient = get_row(vectors, TRIAL_GRADIENT)
    needs_float64_loss = False
    while request != DONE and is_within_budget:
        is_float32 = bool(state.in_float32 and state.has_started)
        reserve = 1.0 if is_float32 else 0.0  # for the float64 loss
        is_within_budget = state.evaluation_count + costs[request] + reserve <= evaluation_limit
        if is_within_budget:
            if is_float32:
                state.trial_loss = evaluate_request(
                    network32, request, trial, gradient, state.batch_index
                )
                state.float32_error = FLOAT32_LOSS_ERROR * max(state.loss, math.sqrt(state.loss))
                needs_float64_loss = True
            else:
                state.trial_loss = evaluate_request(
                    network64, request, trial, gradient, state.batch_index
                )
            if request == KRONECKER_FACTORS and is_float32:
                update_kronecker_factors(network32, get_row(matrix, LBFGS_ROWS))
            elif request == KRONECKER_FACTORS:
                update_kronecker_factors(network64, get_row(matrix, LBFGS_ROWS))
            elif request in (NORMAL_EQUATIONS, HESSIAN_REFRESH):
                compute_gauss_newton(network64, trial, matrix, request == HESSIAN_REFRESH)
            request = step_optimiser(scalars, vectors, matrix, costs[request], target_loss)
            loss_bound = state.loss + state.float32_error if is_float32 else state.best_loss
            if loss_bound < trace[0].best_loss:
                record_improvement(trace, state.evaluation_count - initial_count, loss_bound)
        stays_float32 = (
            state.in_float32
            and _is_float32_sufficient(state)
            and state.loss - state.float32_error > target_loss
        )
        if needs_float64_loss and (request == DONE or not is_within_budget or not stays_float32):
            point = get_row(vectors, POINT)
            float64_loss = evaluate_request(
                network64, np.int64(LOSS), point, gradient, state.batch_index
            )
            state.evaluation_count += 1
            needs_float64_loss = False
            if not stays_float32:  # only then, so that pauses do not change the trajectory
                state.low_loss = state.low_loss + float64_loss - state.loss
                state.loss = float64_loss
                state.window_start_loss = math.inf
            if float64_loss < state.best_loss:
                state.best_loss = float64_loss
                record_improvement(trace, state.evaluation_count - initial_count, float64_loss)
                copy_vector(get_row(vectors, BEST_POINT), point, vectors.shape[1])
            request = request if has_pending_request(state, target_loss) else DONE
        if not stays_float32:
            state.in_float32 = 0
            state.float32_error = 0.0
    return is_within_budget
