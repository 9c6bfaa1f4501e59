"""The state of a local optimiser, and the operations that all optimisers share.

An optimiser never evaluates the objective. It stores a request and TRIAL_POINT in its state. A
driver writes the loss to `trial_loss`, the gradient to TRIAL_GRADIENT, and the normal equations or
the Kronecker factors to `matrix`, and then calls `step_optimiser`. All optimisers share one state
type, so each driver compiles once.

Kernels use the same names for the three parts of the state: `state` is the SCALARS record,
`vectors` is (VECTOR_COUNT, width), and `matrix` is (rows, width). The width is the number of
weights, zero-padded to a multiple of the wide vector length.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowlands.strategies.kernels.jit import jit_inline, jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector, dot
from lowlands.strategies.kernels.simd import Pointer, offset_pointer
from lowlands.strategies.local.coordinate_transform import CoordinateTransform

# Requests, in the order of the fields of `RequestCosts`
DONE = 0
LOSS = 1
GRADIENT = 2  # includes the loss, as do all later requests
MINIBATCH = 3  # the gradient on the minibatch `batch_index`
NORMAL_EQUATIONS = 4  # the gradient and the normal equations
KRONECKER_FACTORS = 5  # the gradient and the Kronecker factors
HESSIAN_REFRESH = 6  # the gradient, and the Gauss-Newton Hessian of a sample of the rows

# Methods. The quasi-Newton methods come first, and those that use random numbers last.
BFGS = 0
LBFGS = 1
LEVENBERG_MARQUARDT = 2
MOMENTUM = 3
ADAM = 4
STOCHASTIC = 5
WALK = 6
GUIDED_WALK = 7

# Outcomes
OUTCOMES = ("limit", "converged", "diverged", "failed")
LIMIT, CONVERGED, DIVERGED, FAILED = range(len(OUTCOMES))

# Rows of `vectors`
POINT = 0  # the latest accepted point
POINT_GRADIENT = 1  # the gradient at POINT, zero for weights in ACTIVE_SET
TRIAL_POINT = 2  # the point at which the request is evaluated
TRIAL_GRADIENT = 3  # the gradient at TRIAL_POINT
BEST_POINT = 4  # the point whose loss is `best_loss`
DIRECTION = 5  # from POINT towards TRIAL_POINT
LOWER_BOUNDS = 6
UPPER_BOUNDS = 7
ACTIVE_SET = 8  # 1 where a bound constraint is active, else 0
PLANE_NORMAL = 9  # unit normal of the hyperplane to which a proximal descent is restricted
PROXIMAL_CENTER = 10  # the centre of the proximal term
FIRST_METHOD_ROW = 11  # this row and later ones are method-specific
VECTOR_COUNT = FIRST_METHOD_ROW + 5  # dense BFGS needs the most

SCALARS = np.dtype(
    [
        # The problem
        ("method", np.int64),  # one of the method constants above
        ("size", np.int64),  # number of weights, without padding
        ("is_bounded", np.int64),  # whether LOWER_BOUNDS and UPPER_BOUNDS apply
        # If nonzero, the loss includes proximal_weight / 2 times the squared distance from
        # PROXIMAL_CENTER, and BFGS and L-BFGS move orthogonally to PLANE_NORMAL.
        ("proximal_weight", np.float64),
        # The interface to the driver
        ("request", np.int64),  # what to evaluate at TRIAL_POINT
        ("trial_loss", np.float64),  # the loss at TRIAL_POINT
        ("evaluation_count", np.float64),  # evaluations so far
        ("pause_iteration", np.int64),  # the driver returns at this iteration
        ("outcome", np.int64),  # the stop reason, once the request is DONE
        # Progress
        ("has_started", np.int64),  # whether POINT has a loss yet
        ("iteration", np.int64),  # iterations so far
        ("loss", np.float64),  # at POINT
        ("best_loss", np.float64),  # the lowest float64 loss so far
        ("gradient_norm", np.float64),  # of POINT_GRADIENT
        ("initial_gradient_norm", np.float64),
        # Stopping criteria; see `ConvergenceCriteria`
        ("max_iterations", np.int64),
        ("gradient_tolerance", np.float64),  # on the gradient norm, relative to the loss
        ("loss_floor", np.float64),  # smaller losses are treated as this value
        ("stall_tolerance", np.float64),  # the relative decrease that a window must exceed
        ("stall_window", np.int64),  # iterations between stall tests
        ("window_start_loss", np.float64),  # the loss at the start of this window
        ("min_step_length", np.float64),  # a line search stops at shorter steps
        # Early stopping; see `should_stop_early`
        ("loss_threshold", np.float64),  # stop a descent that will stay above this loss
        ("known_loss", np.float64),  # stop a descent that is converging to this loss
        ("last_check_iteration", np.int64),  # of the last early stopping check
        ("last_check_loss", np.float64),  # the loss at that check
        # The float32 phase of BFGS and L-BFGS
        ("in_float32", np.int64),  # whether evaluations after the first may use float32
        ("float32_error", np.float64),  # error bound of `trial_loss`; 0 in float64
        # The line search of BFGS and L-BFGS
        ("line_step", np.float64),  # TRIAL_POINT = POINT + line_step DIRECTION
        ("line_slope", np.float64),  # the directional derivative along DIRECTION at POINT
        ("direction_norm", np.float64),  # the norm of DIRECTION
        ("low_step", np.float64),  # the longest line step known to be too short
        ("low_loss", np.float64),  # the loss at `low_step`
        ("low_slope", np.float64),  # the directional derivative at `low_step`
        ("high_step", np.float64),  # the shortest line step known to be too long
        ("rejected_trials", np.int64),  # in this line search
        ("was_clipped", np.int64),  # whether TRIAL_POINT was clipped to the bounds
        ("failed_searches", np.int64),  # since the loss last decreased
        # The curvature model of BFGS and L-BFGS
        ("first_step", np.float64),  # the step length when there is no model
        ("curvature_updates", np.int64),  # updates since the model was last reset
        ("matrix_scale", np.float64),  # the deferred scale factor of the BFGS matrix
        ("next_factor_iteration", np.int64),  # of the Kronecker factors' update; 0 disables it
        ("has_factors", np.int64),  # whether `matrix` holds Kronecker factors
        ("next_refresh_iteration", np.int64),  # of the BFGS matrix's refresh; 0 disables it
        ("has_new_hessian", np.int64),  # whether `matrix` holds a HESSIAN_REFRESH result
        # Levenberg-Marquardt
        ("first_damping", np.float64),  # relative to the Hessian's largest diagonal entry
        ("damping", np.float64),  # added to the Hessian's diagonal
        ("damping_growth", np.float64),  # multiplies `damping` if the trial is rejected
        ("predicted_decrease", np.float64),  # by the quadratic model, at TRIAL_POINT
        # Gradient descent and Adam
        ("learning_rate", np.float64),  # multiplies the gradient, or Adam's estimate of it
        ("momentum", np.float64),  # 0 in plain gradient descent
        ("batch_index", np.int64),  # the requested minibatch
        ("batch_count", np.int64),  # minibatches per epoch
        ("adam_updates", np.int64),  # Adam updates so far
        ("stalled_epochs", np.int64),  # since the last new best loss or learning rate decrease
        # Random walks
        ("move_size", np.float64),  # the maximum change of a weight; h_max in a guided walk
        ("temperature", np.float64),  # T
        ("bias", np.float64),  # S in the guided step
        ("last_decrease", np.float64),  # the loss decrease of the previous trial
        ("accepted_count", np.int64),  # accepted moves so far
        ("loss_sum", np.float64),  # the sum of the loss at POINT after each move
        # Random numbers, for Adam and the walks
        ("rng_state", np.uint64),  # the state of SplitMix64
    ]
)

Scalars = Any  # one record of SCALARS


@dataclass(slots=True)
class OptimiserState:
    """The state of one descent or random walk, as created by `Optimiser.start`."""

    scalars: np.ndarray  # (1,) of SCALARS
    vectors: np.ndarray  # (VECTOR_COUNT, padded size), in the coordinates of `transform`
    matrix: np.ndarray  # (as many rows as the method needs, padded size)
    record: Scalars  # a view of scalars[0]
    size: int
    transform: CoordinateTransform | None  # None if `vectors` uses the objective's coordinates
    error_message: str = ""  # the exception raised by user code, if any

    def get_weights(self, index: int) -> np.ndarray:
        """Return a copy of row `index` of `vectors`, in the objective's coordinates."""
        scaled = self.vectors[index, : self.size]
        return scaled.copy() if self.transform is None else self.transform.to_weights(scaled)

    def set_proximal_term(self, normal: np.ndarray, proximal_weight: float) -> None:
        """Keep a new quasi-Newton descent near its start, and orthogonal to `normal`.

        The unit vector `normal` and `proximal_weight` are in optimiser coordinates. The descent's
        losses then include the proximal term.
        """
        self.record["proximal_weight"] = proximal_weight
        self.record["in_float32"] = 0  # the driver's float64 loss would omit the proximal term
        self.vectors[PLANE_NORMAL, : self.size] = normal
        self.vectors[PROXIMAL_CENTER] = self.vectors[TRIAL_POINT]


@jit_inline
def get_row(array: np.ndarray, index: int) -> Pointer:
    """Return a pointer to row `index` of `array` (rows, width)."""
    return offset_pointer(array, index * array.shape[1])


@jit_internal
def sample_uniform(state: Scalars) -> float:
    """Return the next uniform random number in [0, 1) from SplitMix64."""
    state.rng_state += np.uint64(0x9E3779B97F4A7C15)
    z = state.rng_state
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@jit_inline
def finish_descent(state: Scalars, outcome: int) -> int:
    """Record `outcome` in `state`, and return the request DONE."""
    state.outcome = outcome
    return DONE


@jit_internal
def set_trial_point(state: Scalars, vectors: np.ndarray, step_length: float) -> bool:
    """Set TRIAL_POINT = POINT + step_length DIRECTION, and return whether a bound clipped it."""
    trial = get_row(vectors, TRIAL_POINT)
    lower = get_row(vectors, LOWER_BOUNDS)
    upper = get_row(vectors, UPPER_BOUNDS)
    direction = get_row(vectors, DIRECTION)
    axpby(trial, 1.0, get_row(vectors, POINT), step_length, direction, vectors.shape[1])
    was_clipped = False
    for i in range(state.size if state.is_bounded else 0):
        if not lower[i] <= trial[i] <= upper[i]:
            trial[i] = upper[i] if trial[i] > upper[i] else lower[i]
            was_clipped = True
    return was_clipped


@jit_internal
def project_onto_hyperplane(state: Scalars, vectors: np.ndarray, vector: Pointer) -> None:
    """Remove the component of `vector` along PLANE_NORMAL, if there is a proximal term."""
    if state.proximal_weight:
        normal = get_row(vectors, PLANE_NORMAL)
        axpby(vector, 1.0, vector, -dot(vector, normal, vectors.shape[1]), normal, vectors.shape[1])


@jit_internal
def add_proximal_term(state: Scalars, vectors: np.ndarray) -> None:
    """Add the proximal term to the trial loss and gradient, and project the gradient."""
    trial = get_row(vectors, TRIAL_POINT)
    center = get_row(vectors, PROXIMAL_CENTER)
    trial_gradient = get_row(vectors, TRIAL_GRADIENT)
    for i in range(state.size):
        displacement = trial[i] - center[i]
        state.trial_loss += state.proximal_weight / 2 * displacement * displacement
        trial_gradient[i] += state.proximal_weight * displacement
    project_onto_hyperplane(state, vectors, trial_gradient)


@jit_internal
def accept_trial_point(state: Scalars, vectors: np.ndarray) -> bool:
    """Move to TRIAL_POINT, whose gradient is known, and return whether ACTIVE_SET changed."""
    width = vectors.shape[1]
    point = get_row(vectors, POINT)
    gradient = get_row(vectors, POINT_GRADIENT)
    active_set = get_row(vectors, ACTIVE_SET)
    copy_vector(point, get_row(vectors, TRIAL_POINT), width)
    copy_vector(gradient, get_row(vectors, TRIAL_GRADIENT), width)
    lower = get_row(vectors, LOWER_BOUNDS)
    upper = get_row(vectors, UPPER_BOUNDS)
    has_changed = False
    for i in range(state.size if state.is_bounded else 0):
        is_at_lower = point[i] <= lower[i] and gradient[i] >= 0
        is_active = is_at_lower or (point[i] >= upper[i] and gradient[i] <= 0)
        has_changed |= active_set[i] != is_active
        active_set[i] = is_active
        gradient[i] = 0.0 if is_active else gradient[i]
    state.loss = state.trial_loss
    state.gradient_norm = math.sqrt(dot(gradient, gradient, width))
    if not state.has_started:
        state.has_started = 1
        state.initial_gradient_norm = max(state.initial_gradient_norm, state.gradient_norm)
        state.window_start_loss = math.inf
    return has_changed


@jit_inline
def is_stationary(state: Scalars) -> bool:
    """Return whether the gradient is small relative to both the loss and the initial gradient."""
    scale = max(min(abs(state.loss), state.initial_gradient_norm), state.loss_floor)
    return state.gradient_norm <= state.gradient_tolerance * scale


@jit_internal
def has_stalled(state: Scalars) -> bool:
    """Return whether the last window's relative loss decrease was at most `stall_tolerance`."""
    if state.iteration % state.stall_window:
        return False
    gain = state.window_start_loss - state.loss
    state.window_start_loss = state.loss
    return gain <= state.stall_tolerance * abs(state.loss)
