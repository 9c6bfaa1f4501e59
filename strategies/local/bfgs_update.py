"""The inverse Hessian of self-scaled BFGS: its update and its periodic refresh.

With the step s, the gradient change y and the inverse Hessian H, the dense update is

    H <- (H - Hy (Hy)' / y'Hy + y'Hy u u') / tau + s s' / y's,    u = s / y's - Hy / y'Hy,

where tau = min(1, y's / s'H^-1 s) (Al-Baali, 1998) rescales a matrix that is too small in one step.

These updates lag behind the curvature along a curved valley. If the objective provides the
Gauss-Newton Hessian, its inverse therefore replaces H periodically.
"""

import numpy as np

from lowlands.strategies.kernels.jit import jit_inline, jit_internal
from lowlands.strategies.kernels.linalg import axpby, copy_vector, dot
from lowlands.strategies.kernels.simd import (
    WIDE,
    Pointer,
    Vector,
    broadcast_scalar,
    fma,
    load_vector,
    reduce_sum,
    store_vector,
)
from lowlands.strategies.local.state import (
    ACTIVE_SET,
    DIRECTION,
    FIRST_METHOD_ROW,
    POINT_GRADIENT,
    TRIAL_GRADIENT,
    TRIAL_POINT,
    Scalars,
    get_row,
)

# The dense update is deferred to the next product with H, so the matrix is read once per iteration:
# H = `matrix_scale` * matrix + LEFT_A RIGHT_A' + LEFT_B RIGHT_B'.
RIGHT_A, RIGHT_B, LEFT_A, LEFT_B, GRADIENT_CHANGE = range(FIRST_METHOD_ROW, FIRST_METHOD_ROW + 5)

FIRST_REFRESH_ITERATION = 150  # earlier refreshes converge to the nearest, poor minimum
MIN_REFRESH_INTERVAL = 10  # iterations
REFRESH_INTERVAL_PER_WEIGHT = 0.7  # iterations; refreshes then take about 20% of the time
REFRESH_INTERVAL_FRACTION = 0.15  # of the iterations so far, if that is a longer interval
DAMPING = 0.1  # times the gradient norm, added to the Hessian's diagonal

LeftFactors = tuple[float, float]  # one row's entries of LEFT_A and LEFT_B
RightFactors = tuple[Vector, Vector]  # vectors of RIGHT_A and RIGHT_B


@jit_inline
def _update_entries(
    matrix_row: Pointer,
    j: int,
    left_factors: LeftFactors,
    right_factors: RightFactors,
    scale: float,
) -> Vector:
    """Apply the deferred update to the vector at column `j` of `matrix_row`, and return it."""
    entries = fma(left_factors[1], right_factors[1], scale * load_vector(matrix_row, j))
    entries = fma(left_factors[0], right_factors[0], entries)
    store_vector(matrix_row, j, entries)
    return entries


@jit_internal
def _update_and_multiply(state: Scalars, vectors: np.ndarray, matrix: np.ndarray) -> None:
    """Apply the deferred update to `matrix`, and set TRIAL_GRADIENT = H POINT_GRADIENT.

    H is symmetric, so a row is stored only from the wide vector that contains its diagonal entry,
    and the entries after that vector also serve as a column. Rows are processed in pairs to share
    loads.
    """
    width = vectors.shape[1]
    gradient = get_row(vectors, POINT_GRADIENT)
    right_a = get_row(vectors, RIGHT_A)
    right_b = get_row(vectors, RIGHT_B)
    left_a = get_row(vectors, LEFT_A)
    left_b = get_row(vectors, LEFT_B)
    product = get_row(vectors, TRIAL_GRADIENT)
    scale = state.matrix_scale
    zero = broadcast_scalar(gradient, 0.0)
    for j in range(0, width, WIDE):
        store_vector(product, j, zero)
    for i in range(0, state.size, 2):
        first_column = i // WIDE * WIDE
        upper_row = get_row(matrix, i)
        lower_row = get_row(matrix, i + 1)
        left_upper = left_a[i], left_b[i]
        left_lower = left_a[i + 1], left_b[i + 1]
        gradient_upper = gradient[i]
        gradient_lower = gradient[i + 1]
        right_factors = load_vector(right_a, first_column), load_vector(right_b, first_column)
        a = _update_entries(upper_row, first_column, left_upper, right_factors, scale)
        sum_upper = a * load_vector(gradient, first_column)
        b = _update_entries(lower_row, first_column, left_lower, right_factors, scale)
        sum_lower = b * load_vector(gradient, first_column)
        for j in range(first_column + WIDE, width, WIDE):
            right_factors = load_vector(right_a, j), load_vector(right_b, j)
            a = _update_entries(upper_row, j, left_upper, right_factors, scale)
            b = _update_entries(lower_row, j, left_lower, right_factors, scale)
            sum_upper = fma(a, load_vector(gradient, j), sum_upper)
            sum_lower = fma(b, load_vector(gradient, j), sum_lower)
            partial_sum = fma(gradient_lower, b, load_vector(product, j))
            store_vector(product, j, fma(gradient_upper, a, partial_sum))
        product[i] += reduce_sum(sum_upper)
        product[i + 1] += reduce_sum(sum_lower)


@jit_internal
def compute_bfgs_direction(
    state: Scalars, vectors: np.ndarray, matrix: np.ndarray, curvature: float
) -> None:
    """Update H with the last step and GRADIENT_CHANGE, and set DIRECTION = -H POINT_GRADIENT.

    The last step is in the row TRIAL_POINT.
    """
    width = vectors.shape[1]
    step = get_row(vectors, TRIAL_POINT)
    y = get_row(vectors, GRADIENT_CHANGE)
    gradient = get_row(vectors, POINT_GRADIENT)
    right_a = get_row(vectors, RIGHT_A)
    right_b = get_row(vectors, RIGHT_B)
    left_a = get_row(vectors, LEFT_A)
    left_b = get_row(vectors, LEFT_B)
    direction = get_row(vectors, DIRECTION)
    h_gradient = get_row(vectors, TRIAL_GRADIENT)
    if state.curvature_updates == 0:
        diagonal = curvature / dot(y, y, width)
        active_set = get_row(vectors, ACTIVE_SET)
        for j in range(0, (state.size + 1) * width, WIDE):
            store_vector(get_row(matrix, 0), j, broadcast_scalar(y, 0.0))
        for i in range(state.size):
            matrix[i, i] = diagonal * (1 - active_set[i])
        axpby(h_gradient, diagonal, gradient, 0.0, gradient, width)
        axpby(right_b, diagonal, y, 0.0, y, width)
        tau = 1.0
    else:
        _update_and_multiply(state, vectors, matrix)
        axpby(right_b, 1.0, h_gradient, 1.0, direction, width)
        tau = min(1.0, curvature / (-state.line_step * state.line_step * state.line_slope))
    copy_vector(right_a, step, width)
    state.matrix_scale = 1 / tau
    cross_coefficient = -state.matrix_scale / curvature
    step_coefficient = (1 - cross_coefficient * dot(y, right_b, width)) / curvature
    axpby(left_a, step_coefficient, right_a, cross_coefficient, right_b, width)
    axpby(left_b, cross_coefficient, right_a, 0.0, right_a, width)
    axpby(direction, -state.matrix_scale, h_gradient, -dot(right_a, gradient, width), left_a, width)
    axpby(direction, 1.0, direction, -dot(right_b, gradient, width), left_b, width)


@jit_internal
def schedule_refresh_if_due(state: Scalars) -> bool:
    """Return whether a HESSIAN_REFRESH is due, and if so schedule the next one."""
    if not 0 < state.next_refresh_iteration <= state.iteration:
        return False
    interval = max(
        REFRESH_INTERVAL_PER_WEIGHT * state.size,
        REFRESH_INTERVAL_FRACTION * state.iteration,
        MIN_REFRESH_INTERVAL,
    )
    state.next_refresh_iteration = state.iteration + int(interval)
    state.has_new_hessian = 1
    return True


@jit_internal
def _copy_column(out: Pointer, matrix: np.ndarray, index: int, size: int) -> None:
    """Copy column `index` of the symmetric `matrix` from its upper triangle to `out`."""
    for i in range(size):
        out[i] = matrix[min(i, index), max(i, index)]


@jit_internal
def compute_refreshed_direction(state: Scalars, vectors: np.ndarray, matrix: np.ndarray) -> None:
    """Set H to the inverse of the damped Hessian in `matrix`, and DIRECTION = -H POINT_GRADIENT.

    The sweep operator (Goodnight, 1979) on pivot k is A <- A - u u' / A_kk - 2 e e', with u = A e -
    e, and sweeping all pivots gives -A^-1. Two sweeps are therefore one rank-two update of the BFGS
    form.
    """
    width = vectors.shape[1]
    size = state.size
    first_column = get_row(vectors, RIGHT_A)
    second_column = get_row(vectors, RIGHT_B)
    left_a = get_row(vectors, LEFT_A)
    left_b = get_row(vectors, LEFT_B)
    gradient = get_row(vectors, POINT_GRADIENT)
    for i in range(size):
        matrix[i, i] += DAMPING * state.gradient_norm
        for j in range(i // WIDE * WIDE, i):
            matrix[i, j] = matrix[j, i]
    state.matrix_scale = 1.0
    for k in range(0, size, 2):
        _copy_column(first_column, matrix, k, size)
        coefficient = -1 / first_column[k]
        first_column[k] -= 1
        axpby(left_a, coefficient, first_column, 0.0, first_column, width)
        coefficient = 0.0
        if k + 1 < size:
            _copy_column(second_column, matrix, k + 1, size)
            axpby(second_column, 1.0, second_column, first_column[k + 1], left_a, width)
            coefficient = -1 / second_column[k + 1]
            second_column[k + 1] -= 1
        axpby(left_b, coefficient, second_column, 0.0, second_column, width)
        _update_and_multiply(state, vectors, matrix)
        for i in range(k, min(k + 2, size)):
            matrix[i, i] -= 2
    for index in range(RIGHT_A, LEFT_B + 1):
        axpby(get_row(vectors, index), 0.0, gradient, 0.0, gradient, width)
    state.matrix_scale = -1.0
    _update_and_multiply(state, vectors, matrix)
    axpby(get_row(vectors, DIRECTION), -1.0, get_row(vectors, TRIAL_GRADIENT), 0.0, gradient, width)
    state.matrix_scale = 1.0
    state.curvature_updates = 1
    state.has_new_hessian = 0
