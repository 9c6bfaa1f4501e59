"""One linearly implicit Euler step along a steepest-descent path: (M / h + H) d = -g.

M is the metric, h the time step, H the Hessian and g the gradient. The difference between the next
gradient and g + H d estimates the step's error, which controls the length of the next step.

The state is an array (ROW_COUNT, width) with the rows below, zero-padded to a multiple of the SIMD
width.
"""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_entry_point, jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector, dot, solve_cholesky
from lowlands.strategies.kernels.simd import Pointer
from lowlands.strategies.local.state import get_row

SCALARS = 0  # holds the entries LOSS to LAST_NEWTON_LENGTH
POINT = 1  # the last accepted point
TRIAL = 2  # the point where the next Hessian is required
PREDICTED_GRADIENT = 3  # at TRIAL
NEWTON_STEP = 4  # from POINT once the path has converged; otherwise 0
METRIC = 5
LOWER = 6  # the bounds
UPPER = 7
SCRATCH = 8
ROW_COUNT = 9

LOSS = 0  # at POINT
TIME_STEP = 1
RADIUS = 2  # the maximum step length
STEP_LENGTH = 3  # to TRIAL; 0 if there is no step whose error needs checking
HAS_CONVERGED = 4  # steps are near-Newton and contracting, so any descent can finish the path
TOLERANCE = 5  # for a step's error, relative to its length
IS_FULL_STEP = 6  # whether no bound truncated the step to TRIAL
LAST_NEWTON_LENGTH = 7  # at the previous point, if its step was nearly the Newton step; otherwise 0

REJECTION_THRESHOLD = 2.0  # times the tolerance
BOUND_OVERSHOOT = 1 + 1e-9  # so that rounding cannot leave a point just inside a bound
MAX_STEP_GROWTH = 3.0  # ratio of consecutive step lengths
TIME_STEP_GROWTH = 4.0  # ratio of consecutive time steps
MAX_BACKTRACKS = 200  # reductions of the time step
MIN_NEWTON_FRACTION = 0.6  # of the Newton step's length
# Times the squared tolerance: the fraction of the total decrease that may remain.
REMAINING_DECREASE_FACTOR = 0.2
MAX_CONTRACTION_RATIO = 0.6  # between consecutive Newton step lengths


@jit_internal
def _solve_shifted_system(
    state: np.ndarray, hessian: np.ndarray, workspace: np.ndarray, rate: float, x: Pointer
) -> float:
    """Set x <- (rate M + H)^-1 x; return its norm, or inf if not positive definite."""
    size = len(hessian)
    for i in range(size):
        for j in range(size):
            workspace[i, j] = hessian[i, j]
        workspace[i, i] += rate * state[METRIC, i]
    return math.sqrt(dot(x, x, state.shape[1])) if solve_cholesky(workspace, x, size) else math.inf


@jit_internal
def _estimate_step_error(
    state: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, workspace: np.ndarray
) -> float:
    """Estimate the error of the step to TRIAL, relative to the tolerance."""
    scalars = get_row(state, SCALARS)
    gradient_error = get_row(state, SCRATCH)
    for i in range(len(gradient)):
        gradient_error[i] = gradient[i] - state[PREDICTED_GRADIENT, i] if gradient[i] else 0.0
    rate = 1 / scalars[TIME_STEP]
    length = _solve_shifted_system(state, hessian, workspace, rate, gradient_error)
    return length / (scalars[TOLERANCE] * scalars[STEP_LENGTH]) if length < math.inf else 1.0


@jit_internal
def _set_trial_point(
    state: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, workspace: np.ndarray
) -> None:
    """Set TRIAL using the largest time step whose move is within RADIUS."""
    scalars = get_row(state, SCALARS)
    move = get_row(state, SCRATCH)
    length = 0.0
    for _ in range(MAX_BACKTRACKS):
        for i in range(len(gradient)):
            move[i] = -gradient[i]
        length = _solve_shifted_system(state, hessian, workspace, 1 / scalars[TIME_STEP], move)
        if length <= scalars[RADIUS]:
            break
        scalars[TIME_STEP] *= min(0.7, max(0.35, 0.9 * scalars[RADIUS] / length))
    step_fraction = 1.0  # up to the first bound
    for i in range(len(gradient)):
        bound_distance = state[UPPER if move[i] > 0 else LOWER, i] - state[POINT, i]
        if move[i] and bound_distance:
            step_fraction = min(step_fraction, BOUND_OVERSHOOT * bound_distance / move[i])
    scalars[STEP_LENGTH] = step_fraction * length
    for i in range(len(gradient)):
        unclipped = state[POINT, i] + step_fraction * move[i]
        state[TRIAL, i] = min(max(unclipped, state[LOWER, i]), state[UPPER, i])
        end_gradient = -state[METRIC, i] * move[i] / scalars[TIME_STEP]
        state[PREDICTED_GRADIENT, i] = gradient[i] + step_fraction * (end_gradient - gradient[i])
    scalars[IS_FULL_STEP] = step_fraction == 1


@jit_entry_point
def take_step(
    state: np.ndarray,
    loss: float,
    gradient: np.ndarray,
    hessian: np.ndarray,
    workspace: np.ndarray,
    thresholds: tuple[float, float, float],
) -> None:
    """Accept or reject TRIAL from its second-order expansion, and set the next TRIAL.

    `gradient` is (size,), `hessian` (size, size), and `workspace` (size, width). `thresholds` holds
    the saddle's loss and the error bounds of a loss and of a curvature.
    """
    scalars = get_row(state, SCALARS)
    width = state.shape[1]
    saddle_loss, loss_tolerance, curvature_tolerance = thresholds
    length = scalars[STEP_LENGTH]
    if length and loss < math.inf:
        error = _estimate_step_error(state, gradient, hessian, workspace)
    else:
        error = math.nan
    if error > REJECTION_THRESHOLD or not loss <= scalars[LOSS] + loss_tolerance:
        scalars[RADIUS] = (length or scalars[RADIUS]) / 2
        scalars[STEP_LENGTH] = 0.0
        copy_vector(get_row(state, TRIAL), get_row(state, POINT), width)
        return
    copy_vector(get_row(state, POINT), get_row(state, TRIAL), width)
    scalars[LOSS] = loss
    if length and (scalars[IS_FULL_STEP] or error > 1):
        growth = min(MAX_STEP_GROWTH, 0.9 / math.sqrt(error + 1e-9))
        radius = growth * length
        scalars[RADIUS] = radius if growth < 1 else max(radius, scalars[RADIUS] / 2)
        scalars[TIME_STEP] *= TIME_STEP_GROWTH if growth > 1 else 1.0
    _set_trial_point(state, gradient, hessian, workspace)
    move = get_row(state, SCRATCH)  # left there by `_set_trial_point`
    newton_step = get_row(state, NEWTON_STEP)
    previous_length = scalars[LAST_NEWTON_LENGTH]
    scalars[LAST_NEWTON_LENGTH] = 0.0
    if (error < 1 and scalars[IS_FULL_STEP]) or not dot(move, move, width):
        for i in range(len(gradient)):
            hessian[i, i] += curvature_tolerance
            newton_step[i] = -gradient[i]
        newton_length = _solve_shifted_system(state, hessian, workspace, 0.0, newton_step)
        move_length = math.sqrt(dot(move, move, width))
        is_near_newton = move_length >= MIN_NEWTON_FRACTION * newton_length
        scalars[LAST_NEWTON_LENGTH] = newton_length if is_near_newton else 0.0
        predicted_decrease = 0.0
        for i in range(len(gradient)):
            predicted_decrease -= gradient[i] * newton_step[i] / 2
        is_contracting = 0 < scalars[LAST_NEWTON_LENGTH] <= MAX_CONTRACTION_RATIO * previous_length
        remaining_fraction = REMAINING_DECREASE_FACTOR * scalars[TOLERANCE] ** 2
        is_nearly_minimal = predicted_decrease <= remaining_fraction * (saddle_loss - loss)
        is_at_minimum = newton_length < math.inf and predicted_decrease <= loss_tolerance
        is_converging = is_contracting and is_nearly_minimal
        scalars[HAS_CONVERGED] = is_converging or is_at_minimum or not move_length
    if not scalars[HAS_CONVERGED]:
        axpby(newton_step, 0.0, get_row(state, POINT), 0.0, get_row(state, POINT), width)
