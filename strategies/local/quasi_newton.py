"""BFGS and L-BFGS, with a shared weak Wolfe line search."""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector, dot
from lowlands.strategies.kernels.simd import WIDE, offset_pointer
from lowlands.strategies.local.bfgs_update import (
    GRADIENT_CHANGE,
    compute_bfgs_direction,
    compute_refreshed_direction,
    schedule_refresh_if_due,
)
from lowlands.strategies.local.kfac import (
    FACTOR_INTERVAL_DIVISOR,
    MIN_FACTOR_INTERVAL,
    apply_preconditioner,
)
from lowlands.strategies.local.state import (
    BFGS,
    CONVERGED,
    DIRECTION,
    FAILED,
    GRADIENT,
    HESSIAN_REFRESH,
    KRONECKER_FACTORS,
    POINT,
    POINT_GRADIENT,
    TRIAL_GRADIENT,
    TRIAL_POINT,
    Scalars,
    accept_trial_point,
    finish_descent,
    get_row,
    has_stalled,
    is_stationary,
    project_onto_hyperplane,
    set_trial_point,
)

HISTORY_SIZE = 16  # correction pairs that L-BFGS stores
LBFGS_ROWS = 2 * HISTORY_SIZE + 2 * HISTORY_SIZE // WIDE  # rows before the Kronecker workspace

# The sufficient decrease and curvature constants, at their usual quasi-Newton values.
WOLFE_C1 = 1e-4
WOLFE_C2 = 0.9
ROUNDING_TOLERANCE = 1e-15  # relative loss increase that is accepted if the slope is small
MIN_DECREASE_FRACTION = 1e-3  # of ROUNDING_TOLERANCE; a line search stops at a smaller decrease
MAX_TRIALS = 30  # per line search; after half of them, sufficient decrease alone is accepted
EXPANSION_FACTOR = 4  # multiplies a step that is too short, until a step is too long
# Safeguards on an interpolated step's position in its bracket, which keep it away from both ends.
MIN_BRACKET_FRACTION = 0.1
MAX_BRACKET_FRACTION = 0.7

# A failed line search may be due to the curvature model, so the model is reset for a retry.
MAX_FAILED_SEARCHES = 2  # retries without progress; the next failure ends the descent
PROGRESS_TOLERANCE = 1e-10  # relative decrease, well above rounding, that resets that count
RESTART_STEP_FACTOR = 100  # times the failed direction's norm, which estimates the local scale
MIN_RESTART_STEP = 1e-6  # since that norm may be almost zero


@jit_internal
def _reset_curvature(state: Scalars, vectors: np.ndarray) -> None:
    """Reset the curvature model, and set a steepest descent step of length `first_step`."""
    state.curvature_updates = 0
    state.has_new_hessian = 0
    gradient = get_row(vectors, POINT_GRADIENT)
    factor = -state.first_step / state.gradient_norm
    axpby(get_row(vectors, DIRECTION), factor, gradient, 0.0, gradient, vectors.shape[1])


@jit_internal
def _compute_lbfgs_direction(
    state: Scalars, vectors: np.ndarray, matrix: np.ndarray, curvature: float
) -> None:
    """Compute DIRECTION by the two-loop recursion.

    The rows of `matrix` hold HISTORY_SIZE steps, HISTORY_SIZE gradient changes, and then two
    scalars per pair.
    """
    width = vectors.shape[1]
    y = get_row(vectors, GRADIENT_CHANGE)
    direction = get_row(vectors, DIRECTION)
    curvatures = get_row(matrix, 2 * HISTORY_SIZE)
    alphas = offset_pointer(curvatures, HISTORY_SIZE)
    newest = state.curvature_updates
    pair_count = min(state.curvature_updates + 1, HISTORY_SIZE)
    copy_vector(get_row(matrix, newest % HISTORY_SIZE), get_row(vectors, TRIAL_POINT), width)
    copy_vector(get_row(matrix, HISTORY_SIZE + newest % HISTORY_SIZE), y, width)
    curvatures[newest % HISTORY_SIZE] = curvature
    axpby(direction, -1.0, get_row(vectors, POINT_GRADIENT), 0.0, y, width)
    for age in range(pair_count):
        k = (newest - age) % HISTORY_SIZE
        alphas[k] = dot(get_row(matrix, k), direction, width) / curvatures[k]
        axpby(direction, 1.0, direction, -alphas[k], get_row(matrix, HISTORY_SIZE + k), width)
    preconditioned_y = get_row(vectors, TRIAL_GRADIENT)
    copy_vector(preconditioned_y, y, width)
    if state.has_factors:
        apply_preconditioner(get_row(matrix, LBFGS_ROWS), preconditioned_y)
        apply_preconditioner(get_row(matrix, LBFGS_ROWS), direction)
    axpby(direction, curvature / dot(y, preconditioned_y, width), direction, 0.0, y, width)
    for age in range(pair_count - 1, -1, -1):
        k = (newest - age) % HISTORY_SIZE
        beta = dot(get_row(matrix, HISTORY_SIZE + k), direction, width) / curvatures[k]
        axpby(direction, 1.0, direction, alphas[k] - beta, get_row(matrix, k), width)


@jit_internal
def _start_line_search(state: Scalars, vectors: np.ndarray) -> int:
    """Try a full step along DIRECTION, or steepest descent if it is not a descent direction."""
    width = vectors.shape[1]
    direction = get_row(vectors, DIRECTION)
    project_onto_hyperplane(state, vectors, direction)
    state.line_slope = dot(get_row(vectors, POINT_GRADIENT), direction, width)
    if not -math.inf < state.line_slope < 0:
        _reset_curvature(state, vectors)
        state.line_slope = -state.first_step * state.gradient_norm
    state.direction_norm = math.sqrt(dot(direction, direction, width))
    state.line_step = 1.0
    state.rejected_trials = 0
    state.high_step = math.inf
    state.low_step = 0.0
    state.low_loss = state.loss
    state.low_slope = state.line_slope
    state.was_clipped = set_trial_point(state, vectors, state.line_step)
    if schedule_refresh_if_due(state):
        return HESSIAN_REFRESH
    if not 0 < state.next_factor_iteration <= state.iteration:
        return GRADIENT
    interval = max(MIN_FACTOR_INTERVAL, state.iteration // FACTOR_INTERVAL_DIVISOR)
    state.next_factor_iteration = state.iteration + interval
    state.has_factors = 1
    return KRONECKER_FACTORS


@jit_internal
def _interpolate_step(state: Scalars, slope: float) -> float:
    """Return the safeguarded minimiser of the cubic through `low_step` and the trial step."""
    bracket_width = state.line_step - state.low_step
    d1 = state.low_slope + slope - 3 * (state.trial_loss - state.low_loss) / bracket_width
    d2 = math.sqrt(max(d1 * d1 - state.low_slope * slope, 0.0))
    fraction = 1 - (slope + d2 - d1) / (slope - state.low_slope + 2 * d2)
    if not fraction > MIN_BRACKET_FRACTION:  # including NaN
        fraction = MIN_BRACKET_FRACTION
    return state.low_step + bracket_width * min(fraction, MAX_BRACKET_FRACTION)


@jit_internal
def _check_wolfe_conditions(state: Scalars, vectors: np.ndarray) -> bool:
    """Return whether the trial step is acceptable; if not, set `line_step` to the next trial."""
    slope = dot(get_row(vectors, TRIAL_GRADIENT), get_row(vectors, DIRECTION), vectors.shape[1])
    loss_increase = state.trial_loss - state.loss
    if state.was_clipped:  # the step was clipped, so the slope along DIRECTION is uninformative
        has_sufficient_decrease = loss_increase < 0
    else:
        meets_armijo = loss_increase <= WOLFE_C1 * state.line_step * state.line_slope
        has_sufficient_decrease = meets_armijo or (
            loss_increase <= ROUNDING_TOLERANCE * abs(state.loss) + state.float32_error
            and abs(slope) <= -WOLFE_C2 * state.line_slope
        )
    if not has_sufficient_decrease:
        state.high_step = state.line_step
        state.line_step = _interpolate_step(state, slope)
        return False
    if (
        state.was_clipped
        or slope >= WOLFE_C2 * state.line_slope
        or (loss_increase < 0 and state.rejected_trials >= MAX_TRIALS // 2)
    ):
        return True
    state.low_step = state.line_step
    state.low_loss = state.trial_loss
    state.low_slope = slope
    if state.high_step == math.inf:
        state.line_step = EXPANSION_FACTOR * state.line_step
    else:
        state.line_step = (state.line_step + state.high_step) / 2
    return False


@jit_internal
def step_quasi_newton(state: Scalars, vectors: np.ndarray, matrix: np.ndarray) -> int:
    """Test the trial point, then continue the line search or update the model and start another.

    For BFGS, `matrix` is (size + 2, width), and includes the Levenberg-Marquardt scratch rows if
    the Hessian is refreshed. For L-BFGS it has LBFGS_ROWS rows, the Kronecker workspace, and one
    more row. The last row holds the previous point.
    """
    width = vectors.shape[1]
    is_first_step = not state.has_started
    if not is_first_step and not _check_wolfe_conditions(state, vectors):
        state.rejected_trials += 1
        # No further trial can detect an expected decrease that is below the rounding error.
        min_decrease = MIN_DECREASE_FRACTION * ROUNDING_TOLERANCE * abs(state.loss)
        is_decrease_measurable = -state.line_step * state.line_slope > min_decrease
        if (
            state.rejected_trials < MAX_TRIALS
            and is_decrease_measurable
            and (state.line_step - state.low_step) * state.direction_norm > state.min_step_length
        ):
            state.was_clipped = set_trial_point(state, vectors, state.line_step)
            return GRADIENT
        if state.curvature_updates == 0 or state.failed_searches >= MAX_FAILED_SEARCHES:
            return finish_descent(state, CONVERGED if state.trial_loss < math.inf else FAILED)
        state.failed_searches += 1
        restart_step = max(RESTART_STEP_FACTOR * state.direction_norm, MIN_RESTART_STEP)
        state.first_step = min(state.first_step, restart_step)
        _reset_curvature(state, vectors)
        return _start_line_search(state, vectors)

    step = get_row(vectors, TRIAL_POINT)
    y = get_row(vectors, GRADIENT_CHANGE)
    previous_point = get_row(matrix, matrix.shape[0] - 1)
    if state.loss - state.trial_loss > PROGRESS_TOLERANCE * abs(state.loss):
        state.failed_searches = 0
    copy_vector(previous_point, get_row(vectors, POINT), width)
    copy_vector(y, get_row(vectors, POINT_GRADIENT), width)
    has_active_set_changed = accept_trial_point(state, vectors)
    if not is_first_step:
        state.iteration += 1
    if is_stationary(state) or (not is_first_step and has_stalled(state)):
        return finish_descent(state, CONVERGED)
    axpby(step, 1.0, step, -1.0, previous_point, width)
    axpby(y, 1.0, get_row(vectors, POINT_GRADIENT), -1.0, y, width)
    curvature = dot(y, step, width)
    if state.has_new_hessian:
        compute_refreshed_direction(state, vectors, matrix)
    elif is_first_step or has_active_set_changed or state.was_clipped or not curvature > 0:
        _reset_curvature(state, vectors)
    else:
        if state.method == BFGS:
            compute_bfgs_direction(state, vectors, matrix, curvature)
        else:
            _compute_lbfgs_direction(state, vectors, matrix, curvature)
        state.curvature_updates += 1
    return _start_line_search(state, vectors)
