"""Levenberg-Marquardt, with Nielsen's (1999) rule for the damping.

The first `size` rows of `matrix` hold the upper triangle of the Gauss-Newton Hessian. The next
`size` rows are workspace for its factorisation.
"""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector, dot, solve_cholesky
from lowlands.strategies.local.state import (
    ACTIVE_SET,
    CONVERGED,
    DIRECTION,
    FAILED,
    LOSS,
    NORMAL_EQUATIONS,
    POINT_GRADIENT,
    Scalars,
    accept_trial_point,
    finish_descent,
    get_row,
    has_stalled,
    is_stationary,
    set_trial_point,
)

MIN_DAMPING = 1e-300  # positive, so that multiplication can increase it again
MIN_RELATIVE_DECREASE = 1e-17  # a smaller decrease is below the loss's rounding error
INDEFINITE_DAMPING_GROWTH = 10  # applied until the matrix can be factorised


@jit_internal
def _solve_damped_system(state: Scalars, vectors: np.ndarray, matrix: np.ndarray) -> bool:
    """Set DIRECTION = -(H + damping I)^-1 POINT_GRADIENT for the weights not in ACTIVE_SET."""
    width = vectors.shape[1]
    active_set = get_row(vectors, ACTIVE_SET)
    workspace = matrix[state.size :]
    for i in range(state.size):
        workspace_row = get_row(workspace, i)
        copy_vector(workspace_row, get_row(matrix, i), width)
        for j in range(i, state.size if state.is_bounded else 0):
            workspace_row[j] = 0.0 if active_set[i] or active_set[j] else workspace_row[j]
        workspace_row[i] += state.damping
    direction = get_row(vectors, DIRECTION)
    gradient = get_row(vectors, POINT_GRADIENT)
    axpby(direction, -1.0, gradient, 0.0, gradient, width)
    return solve_cholesky(workspace, direction, state.size)


@jit_internal
def step_levenberg_marquardt(state: Scalars, vectors: np.ndarray, matrix: np.ndarray) -> int:
    """Request the loss at a damped step, then new normal equations if the loss decreased.

    `matrix` is (2 size + scratch, width). The factors 2 and 1 / 3 are those of Nielsen's rule.
    """
    width = vectors.shape[1]
    direction = get_row(vectors, DIRECTION)
    if state.request == NORMAL_EQUATIONS:
        if state.trial_loss == math.inf:
            return finish_descent(state, FAILED)
        is_first_step = not state.has_started
        accept_trial_point(state, vectors)
        if not is_first_step:
            state.iteration += 1
        if is_stationary(state) or (not is_first_step and has_stalled(state)):
            return finish_descent(state, CONVERGED)
        if is_first_step:
            state.damping = MIN_DAMPING
            for i in range(state.size):
                state.damping = max(state.damping, state.first_damping * matrix[i, i])
        state.damping_growth = 2.0
    elif state.trial_loss < state.loss:
        gain_ratio = 2 * (state.loss - state.trial_loss) / state.predicted_decrease - 1  # centred
        factor = max(1 / 3, 1 - gain_ratio * gain_ratio * gain_ratio)
        state.damping = max(state.damping * factor, MIN_DAMPING)
        return NORMAL_EQUATIONS
    elif not state.predicted_decrease > MIN_RELATIVE_DECREASE * abs(state.loss):
        return finish_descent(state, CONVERGED if state.trial_loss < math.inf else FAILED)
    else:
        state.damping *= state.damping_growth
        state.damping_growth *= 2

    while not _solve_damped_system(state, vectors, matrix):
        state.damping *= INDEFINITE_DAMPING_GROWTH
        if state.damping == math.inf:
            return finish_descent(state, FAILED)
    squared_length = dot(direction, direction, width)
    slope = dot(get_row(vectors, POINT_GRADIENT), direction, width)
    state.predicted_decrease = (state.damping * squared_length - slope) / 2
    set_trial_point(state, vectors, 1.0)
    return LOSS
