"""One step of any local optimiser, dispatched on the method in its state."""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_entry_point, jit_inline
from lowlands.strategies.kernels.linalg import copy_vector, dot
from lowlands.strategies.local.early_stopping import should_stop_early
from lowlands.strategies.local.first_order import step_adam, step_momentum
from lowlands.strategies.local.levenberg_marquardt import step_levenberg_marquardt
from lowlands.strategies.local.quasi_newton import step_quasi_newton
from lowlands.strategies.local.random_walks import step_metropolis_walk, step_stochastic_search
from lowlands.strategies.local.state import (
    ADAM,
    BEST_POINT,
    BFGS,
    DONE,
    FAILED,
    GRADIENT,
    LBFGS,
    LEVENBERG_MARQUARDT,
    LIMIT,
    LOSS,
    MINIBATCH,
    MOMENTUM,
    POINT,
    STOCHASTIC,
    TRIAL_GRADIENT,
    TRIAL_POINT,
    Scalars,
    add_proximal_term,
    finish_descent,
    get_row,
)


@jit_inline
def has_pending_request(state: Scalars, target_loss: float) -> bool:
    """Return whether a driver should evaluate the request in `state` now."""
    return (
        state.request != DONE
        and state.iteration < state.pause_iteration
        and state.best_loss > target_loss
    )


@jit_entry_point
def step_optimiser(
    scalars: np.ndarray, vectors: np.ndarray, matrix: np.ndarray, cost: float, target_loss: float
) -> int:
    """Consume an evaluation that cost `cost`, and return the next request, or DONE at a pause.

    `scalars` is (1,) of SCALARS, `vectors` is (VECTOR_COUNT, width), and `matrix` is (rows, width).
    """
    state = scalars[0]
    width = vectors.shape[1]
    state.evaluation_count += cost
    if state.proximal_weight:
        add_proximal_term(state, vectors)
    if not math.isfinite(state.trial_loss):
        state.trial_loss = math.inf
    is_lower = state.trial_loss < state.best_loss
    if is_lower and state.request != MINIBATCH and not state.float32_error:
        state.best_loss = state.trial_loss
        copy_vector(get_row(vectors, BEST_POINT), get_row(vectors, TRIAL_POINT), width)
    gradient = get_row(vectors, TRIAL_GRADIENT)
    if state.request != LOSS and not math.isfinite(dot(gradient, gradient, width)):
        state.trial_loss = math.inf

    if state.trial_loss == math.inf and not state.has_started:
        state.request = finish_descent(state, FAILED)
    elif state.method in (BFGS, LBFGS):
        state.request = step_quasi_newton(state, vectors, matrix)
    elif state.method == LEVENBERG_MARQUARDT:
        state.request = step_levenberg_marquardt(state, vectors, matrix)
    elif state.method == MOMENTUM:
        state.request = step_momentum(state, vectors)
    elif state.method == ADAM:
        state.request = step_adam(state, vectors)
    elif state.method == STOCHASTIC:
        state.request = step_stochastic_search(state, vectors)
    else:
        state.request = step_metropolis_walk(state, vectors)
    if state.request == DONE and state.float32_error:
        # An outcome must not depend on float32, so continue from this point in float64.
        copy_vector(get_row(vectors, TRIAL_POINT), get_row(vectors, POINT), width)
        state.request = GRADIENT
        state.outcome = LIMIT
        state.has_started = 0
        state.in_float32 = 0
    is_at_limit = state.iteration >= state.max_iterations
    if is_at_limit or (state.request != DONE and should_stop_early(state)):
        state.request = DONE
    return state.request if has_pending_request(state, target_loss) else DONE
