"""Gradient descent, plain or with momentum, and minibatch Adam (Kingma and Ba, 2015)."""

import math

import numpy as np

from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector
from lowlands.strategies.local.state import (
    CONVERGED,
    DIRECTION,
    DIVERGED,
    FIRST_METHOD_ROW,
    GRADIENT,
    MINIBATCH,
    POINT,
    POINT_GRADIENT,
    TRIAL_GRADIENT,
    TRIAL_POINT,
    Scalars,
    accept_trial_point,
    finish_descent,
    get_row,
    is_stationary,
    sample_uniform,
    set_trial_point,
)

# Adam's rows of `vectors`: moving averages of the gradient and of its square.
FIRST_MOMENT = FIRST_METHOD_ROW
SECOND_MOMENT = FIRST_METHOD_ROW + 1

# The defaults of Kingma and Ba.
BETA_1 = 0.9
BETA_2 = 0.999
EPSILON = 1e-8
MAX_STALLED_EPOCHS = 20  # epochs without a new best loss before Adam halves its learning rate

# At zero loss the relative gradient test cannot succeed, and there is no line search to fail.
# Gradient descent therefore also stops when the loss and the gradient norm are below these
# fractions of the initial gradient norm.
ZERO_LOSS_TOLERANCE = 1e-13
ZERO_GRADIENT_TOLERANCE = 1e-6


@jit_internal
def step_momentum(state: Scalars, vectors: np.ndarray) -> int:
    """Set DIRECTION = momentum DIRECTION - learning_rate POINT_GRADIENT, and take a full step."""
    if state.trial_loss == math.inf:
        return finish_descent(state, DIVERGED)
    if state.has_started:
        state.iteration += 1
    accept_trial_point(state, vectors)
    is_at_zero = (
        abs(state.loss) <= ZERO_LOSS_TOLERANCE * state.initial_gradient_norm
        and state.gradient_norm <= ZERO_GRADIENT_TOLERANCE * state.initial_gradient_norm
    )
    if is_stationary(state) or is_at_zero:
        return finish_descent(state, CONVERGED)
    direction = get_row(vectors, DIRECTION)
    gradient = get_row(vectors, POINT_GRADIENT)
    axpby(direction, state.momentum, direction, -state.learning_rate, gradient, vectors.shape[1])
    set_trial_point(state, vectors, 1.0)
    return GRADIENT


@jit_internal
def step_adam(state: Scalars, vectors: np.ndarray) -> int:
    """Advance Adam. An iteration is an epoch of minibatches, then a full gradient to assess it."""
    if state.trial_loss == math.inf:
        return finish_descent(state, DIVERGED)
    if state.request == GRADIENT:
        if state.has_started:
            state.iteration += 1
        accept_trial_point(state, vectors)
        if is_stationary(state):
            return finish_descent(state, CONVERGED)
        state.stalled_epochs = 0 if state.loss <= state.best_loss else state.stalled_epochs + 1
        if state.stalled_epochs == MAX_STALLED_EPOCHS:
            state.stalled_epochs = 0
            state.learning_rate /= 2
    if state.request == MINIBATCH or state.batch_count == 1:
        state.adam_updates += 1
        first_moment = get_row(vectors, FIRST_MOMENT)
        second_moment = get_row(vectors, SECOND_MOMENT)
        gradient = get_row(vectors, TRIAL_GRADIENT)
        direction = get_row(vectors, DIRECTION)
        update_count = float(state.adam_updates)
        bias_correction = math.sqrt(1 - BETA_2**update_count) / (1 - BETA_1**update_count)
        for i in range(state.size):
            first_moment[i] += (1 - BETA_1) * (gradient[i] - first_moment[i])
            second_moment[i] += (1 - BETA_2) * (gradient[i] * gradient[i] - second_moment[i])
            direction[i] = -first_moment[i] / (math.sqrt(second_moment[i]) + EPSILON)
        copy_vector(get_row(vectors, POINT), get_row(vectors, TRIAL_POINT), vectors.shape[1])
        set_trial_point(state, vectors, state.learning_rate * bias_correction)
        if state.adam_updates % state.batch_count == 0:
            return GRADIENT
    state.batch_index = int(sample_uniform(state) * state.batch_count)
    return MINIBATCH
