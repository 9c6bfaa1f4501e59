"""Random walks: annealing moves at a fixed temperature, and a derivative-free local search."""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector
from lowlands.strategies.local.state import (
    CONVERGED,
    DIRECTION,
    GRADIENT,
    GUIDED_WALK,
    LOSS,
    POINT,
    POINT_GRADIENT,
    TRIAL_POINT,
    Scalars,
    accept_trial_point,
    finish_descent,
    get_row,
    sample_uniform,
    set_trial_point,
)

MIN_MOVE_SIZE = 1e-10  # the search has converged once `move_size` is below this
# Changes of log(move_size). They cancel when one move in five succeeds.
GROWTH_ON_SUCCESS = 0.8
SHRINKAGE_ON_FAILURE = 0.2
MAX_EXPONENT = 700.0  # exp overflows a little above this


@jit_internal
def _propose_random_move(state: Scalars, vectors: np.ndarray) -> int:
    """Perturb every weight uniformly by up to `move_size`, and request the loss."""
    direction = get_row(vectors, DIRECTION)
    for i in range(state.size):
        direction[i] = 2 * sample_uniform(state) - 1
    set_trial_point(state, vectors, state.move_size)
    return LOSS


@jit_internal
def _move_to_trial(state: Scalars, vectors: np.ndarray) -> None:
    copy_vector(get_row(vectors, POINT), get_row(vectors, TRIAL_POINT), vectors.shape[1])
    state.loss = state.trial_loss
    state.has_started = 1


@jit_internal
def step_stochastic_search(state: Scalars, vectors: np.ndarray) -> int:
    """Accept only improvements, and adapt `move_size` by Rechenberg's one-fifth success rule."""
    adaptation_rate = 1 / math.sqrt(state.size + 1)
    if state.has_started:
        state.iteration += 1
    if state.trial_loss < state.loss:
        _move_to_trial(state, vectors)
        state.move_size *= math.exp(GROWTH_ON_SUCCESS * adaptation_rate)
    else:
        state.move_size *= math.exp(-SHRINKAGE_ON_FAILURE * adaptation_rate)
    if state.move_size < MIN_MOVE_SIZE:
        return finish_descent(state, CONVERGED)
    return _propose_random_move(state, vectors)


@jit_internal
def step_metropolis_walk(state: Scalars, vectors: np.ndarray) -> int:
    """Make a Metropolis move, which accepts a loss increase d with probability exp(-d / T).

    A guided move follows the negative gradient, with the step h = move_size / (1 + bias
    exp(-last_decrease / T)).
    """
    loss_increase = state.trial_loss - state.loss
    is_first_step = not state.has_started
    if is_first_step or (
        state.trial_loss < math.inf
        and sample_uniform(state) < math.exp(min(-loss_increase / state.temperature, 0.0))
    ):
        if not is_first_step:
            state.accepted_count += 1
        if state.method == GUIDED_WALK:
            accept_trial_point(state, vectors)
        else:
            _move_to_trial(state, vectors)
    if not is_first_step:
        state.iteration += 1
        state.last_decrease = -loss_increase
        state.loss_sum += state.loss
    if state.method != GUIDED_WALK:
        return _propose_random_move(state, vectors)
    gradient = get_row(vectors, POINT_GRADIENT)
    axpby(get_row(vectors, DIRECTION), -1.0, gradient, 0.0, gradient, vectors.shape[1])
    exponent = min(-state.last_decrease / state.temperature, MAX_EXPONENT)
    set_trial_point(state, vectors, state.move_size / (1 + state.bias * math.exp(exponent)))
    return GRADIENT
