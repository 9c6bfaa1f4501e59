"""One step of a quasi-Newton descent in every lane, and the assignment of descents to lanes.

A *job* is one descent: a row of `points`, `free_masks` and `states`. A *lane* is the working
memory of a running job. The line search and the stopping rules are those of `local/quasi_newton.py`
and `local/early_stopping.py`, whose constants they share.
"""

# Triton unrolls loops that grow a tuple, and has no syntax to annotate such a variable.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from lowlands.strategies.gpu import interface
from lowlands.strategies.gpu.directions import (
    DENSE_PAIRS,
    LIMITED_PAIRS,
    compute_dense_direction,
    compute_limited_direction,
)
from lowlands.strategies.gpu.vectors import combine_vectors, store_block
from lowlands.strategies.local import early_stopping, quasi_newton

# The columns of `states`. All are 0 before a job's first step.
STATE_SIZE = tl.constexpr(18)
(
    OUTCOME,
    GRADIENT_COUNT,
    GRADIENT_NORM,
    LOSS,
    ITERATION,
    PAIR_COUNT,
    FAILED_SEARCHES,
    FIRST_NORM,
    WINDOW_LOSS,
    CHECK_LOSS,  # at the last check of the rate of improvement
    CHECK_ITERATION,
    SLOPE,  # along the direction, at the current point
    STEP,
    TRIAL_COUNT,
    LOW,  # the bracket of the line search; HIGH is 0 until a step is too long
    LOW_LOSS,
    LOW_SLOPE,
    HIGH,
) = map(tl.constexpr, range(STATE_SIZE.value))

# The entries of `settings`.
(
    MAX_GRADIENTS,
    MAX_ITERATIONS,
    FIRST_STEP,
    LOSS_THRESHOLD,
    KNOWN_LOSS,
    MAX_WEIGHT,
    TOLERANCE,
    LOSS_FLOOR,
    STALL_GAIN,
    STALL_WINDOW,
    LOSS_ERROR,
    MAX_SCALE,
) = map(tl.constexpr, range(12))

RUNNING = tl.constexpr(interface.RUNNING)
CONVERGED = tl.constexpr(interface.CONVERGED)
LIMIT = tl.constexpr(interface.LIMIT)
FAILED = tl.constexpr(interface.FAILED)
DIVERGED = tl.constexpr(interface.DIVERGED)
EXHAUSTED = tl.constexpr(interface.EXHAUSTED)

SUFFICIENT_DECREASE = tl.constexpr(quasi_newton.WOLFE_C1)
CURVATURE_CONDITION = tl.constexpr(quasi_newton.WOLFE_C2)
MAX_TRIALS = tl.constexpr(quasi_newton.MAX_TRIALS)
EXPANSION = tl.constexpr(quasi_newton.EXPANSION_FACTOR)
MIN_FRACTION = tl.constexpr(quasi_newton.MIN_BRACKET_FRACTION)
MAX_FRACTION = tl.constexpr(quasi_newton.MAX_BRACKET_FRACTION)
RESOLVABLE_FRACTION = tl.constexpr(quasi_newton.MIN_DECREASE_FRACTION)
MAX_FAILED_SEARCHES = tl.constexpr(quasi_newton.MAX_FAILED_SEARCHES)
MIN_CHECK_INTERVAL = tl.constexpr(early_stopping.MIN_CHECK_INTERVAL)
CHECK_FRACTION = tl.constexpr(early_stopping.CHECK_INTERVAL_FRACTION)
HORIZON = tl.constexpr(early_stopping.HORIZON)
CONVERGED_GAIN = tl.constexpr(early_stopping.NEAR_CONVERGENCE_TOLERANCE)
SAME_LOSS_TOLERANCE = tl.constexpr(early_stopping.EQUAL_LOSS_TOLERANCE)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def load_tuple(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Return COUNT consecutive scalars."""
    values = ()
    for index in tl.static_range(COUNT):
        values += (tl.load(pointer + index),)
    return values


@triton.jit
def measure_trial(
    trial_gradient: tl.tensor,
    free_mask: tl.tensor,
    direction: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return the norm of the masked `trial_gradient`, and its product with `direction`."""
    squares = tl.zeros((BLOCK,), direction.dtype.element_ty)
    products = tl.zeros((BLOCK,), direction.dtype.element_ty)
    for start in range(0, STRIDE, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < STRIDE
        is_free = tl.load(free_mask + offsets, mask, 0) != 0
        g = tl.where(is_free, tl.load(trial_gradient + offsets, mask, 0.0), 0.0)
        squares += g * g
        products += g * tl.load(direction + offsets, mask, 0.0)
    return tl.sqrt(tl.sum(squares)), tl.sum(products)


@triton.jit
def accept_trial(
    trial: tl.tensor,
    trial_gradient: tl.tensor,
    free_mask: tl.tensor,
    point: tl.tensor,
    gradient: tl.tensor,
    pair: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Move `point` and `gradient` to the trial, and write the step s and the change y to `pair`.

    Returns:
        (s'y, y'y, s'gradient), and the largest absolute weight.
    """
    curvatures = tl.zeros((BLOCK,), point.dtype.element_ty)
    squares, slopes, largest = curvatures, curvatures, curvatures
    for start in range(0, STRIDE, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < STRIDE
        is_free = tl.load(free_mask + offsets, mask, 0) != 0
        g = tl.where(is_free, tl.load(trial_gradient + offsets, mask, 0.0), 0.0)
        weights = tl.load(trial + offsets, mask, 0.0)
        s = weights - tl.load(point + offsets, mask, 0.0)
        y = g - tl.load(gradient + offsets, mask, 0.0)
        curvatures += s * y
        squares += y * y
        slopes += s * g
        largest = tl.maximum(largest, tl.abs(weights))
        tl.store(pair + offsets, s, mask)
        tl.store(pair + STRIDE + offsets, y, mask)
        store_block(point + offsets, weights, mask)
        store_block(gradient + offsets, g, mask)
    return (tl.sum(curvatures), tl.sum(squares), tl.sum(slopes)), tl.max(largest)


@triton.jit
def continue_line_search(
    state: tl.tuple, trial_loss: tl.tensor, trial_slope: tl.tensor, has_decreased: tl.tensor
) -> tl.tuple:
    """Return the entries STEP to HIGH of the state after a rejected trial.

    A step that is too long is replaced by the minimum of a cubic, kept well inside the bracket.
    """
    step, low = state[STEP], state[LOW]
    span = step - low
    cubic_term = state[LOW_SLOPE] + trial_slope - 3.0 * (trial_loss - state[LOW_LOSS]) / span
    root = tl.sqrt(tl.maximum(cubic_term * cubic_term - state[LOW_SLOPE] * trial_slope, 0.0))
    numerator = trial_slope + root - cubic_term
    fraction = 1.0 - numerator / (trial_slope - state[LOW_SLOPE] + 2.0 * root)
    fraction = tl.where(fraction > MIN_FRACTION, tl.minimum(fraction, MAX_FRACTION), MIN_FRACTION)
    longer = tl.where(state[HIGH] > 0, 0.5 * (step + state[HIGH]), EXPANSION * step)
    return (
        tl.where(has_decreased, longer, low + span * fraction),
        state[TRIAL_COUNT] + 1.0,
        tl.where(has_decreased, step, low),
        tl.where(has_decreased, trial_loss, state[LOW_LOSS]),
        tl.where(has_decreased, trial_slope, state[LOW_SLOPE]),
        tl.where(has_decreased, state[HIGH], step),
    )


@triton.jit
def check_progress(
    state_pointer: tl.tensor, state: tl.tuple, settings: tl.tuple, loss: tl.tensor
) -> tl.tuple:
    """Record the accepted `loss` for the periodic checks, and return their results.

    Returns:
        Whether the loss has stalled, and whether it decreases too slowly to end below
        LOSS_THRESHOLD or is converging to KNOWN_LOSS.
    """
    iteration = state[ITERATION] + 1.0
    is_window_end = iteration.to(tl.int32) % settings[STALL_WINDOW].to(tl.int32) == 0
    gain = state[WINDOW_LOSS] - loss
    has_stalled = is_window_end & (gain <= settings[STALL_GAIN] * tl.abs(loss))
    tl.store(state_pointer + WINDOW_LOSS, loss, is_window_end)

    interval = iteration - state[CHECK_ITERATION]
    is_due = interval >= tl.maximum(CHECK_FRACTION * state[CHECK_ITERATION], MIN_CHECK_INTERVAL)
    possible_gain = HORIZON * (state[CHECK_LOSS] - loss) * iteration / interval
    excess = loss - settings[KNOWN_LOSS]
    tolerance = SAME_LOSS_TOLERANCE * tl.abs(loss)
    is_converging_to_known = (-tolerance <= excess) & (excess <= possible_gain + tolerance)
    is_converging_to_known &= possible_gain <= CONVERGED_GAIN * tl.abs(loss)
    is_too_slow = loss - settings[LOSS_THRESHOLD] > tl.maximum(possible_gain, 0.0)
    tl.store(state_pointer + CHECK_LOSS, loss, is_due)
    tl.store(state_pointer + CHECK_ITERATION, iteration, is_due)
    return has_stalled, is_due & (is_too_slow | is_converging_to_known)


@triton.jit
def advance_lanes(
    trials: tl.tensor,
    results: tl.tensor,
    lane_jobs: tl.tensor,
    finished_flags: tl.tensor,
    counters: tl.tensor,
    points: tl.tensor,
    free_masks: tl.tensor,
    states: tl.tensor,
    vectors: tl.tensor,
    curvature_models: tl.tensor,
    settings_pointer: tl.tensor,
    IS_DENSE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Accept or reject each lane's trial point, and write the next one. Grid: (lanes,).

    Args:
        trials: (lanes, STRIDE) the points that were evaluated.
        results: (lanes, STRIDE) their gradients, with the loss in the last column.
        lane_jobs: (lanes,) each lane's job; negative if it has none.
        finished_flags: (lanes,) set to whether the lane's job ended in this step.
        counters: The number of finished jobs, and the number of all jobs.
        points: (jobs, STRIDE) each job's current point.
        free_masks: (jobs, STRIDE) 0 for padding and for pinned weights.
        states: (jobs, STATE_SIZE).
        vectors: (lanes, 2 + 2 pairs, STRIDE) the gradient, the direction and the pairs.
        curvature_models: For each lane, the `matrix` of BFGS or the `curvatures` of L-BFGS.
    """
    lane = tl.program_id(0).to(tl.int64)
    job = tl.load(lane_jobs + lane).to(tl.int64)
    if job < 0:
        tl.store(finished_flags + lane, 0)
        return
    PAIRS: tl.constexpr = DENSE_PAIRS if IS_DENSE else LIMITED_PAIRS
    trial, trial_gradient = trials + lane * STRIDE, results + lane * STRIDE
    point, free_mask = points + job * STRIDE, free_masks + job * STRIDE
    gradient = vectors + lane * (2 + 2 * PAIRS) * STRIDE
    direction, pairs = gradient + STRIDE, gradient + 2 * STRIDE
    state_pointer = states + job * STATE_SIZE
    state = load_tuple(state_pointer, STATE_SIZE)
    settings = load_tuple(settings_pointer, MAX_SCALE + 1)
    trial_loss = tl.load(trial_gradient + STRIDE - 1)
    trial_norm, trial_slope = measure_trial(trial_gradient, free_mask, direction, STRIDE, BLOCK)
    tl.debug_barrier()

    # The weak Wolfe conditions. Where rounding hides the decrease, the slope alone decides.
    is_first = state[GRADIENT_COUNT] == 0
    is_finite = (tl.abs(trial_loss) < INFINITY) & (trial_norm < INFINITY)
    loss, slope, norm = state[LOSS], state[SLOPE], state[GRADIENT_NORM]
    loss_error = settings[LOSS_ERROR] * tl.maximum(tl.abs(loss), 0.1 * tl.sqrt(tl.abs(loss)))
    loss_increase = trial_loss - loss
    is_flatter = tl.abs(trial_slope) <= -CURVATURE_CONDITION * slope
    has_decreased = loss_increase <= SUFFICIENT_DECREASE * state[STEP] * slope
    has_decreased = is_finite & (has_decreased | ((loss_increase <= loss_error) & is_flatter))
    is_long_enough = trial_slope >= CURVATURE_CONDITION * slope
    is_long_enough |= (loss_increase < 0) & (state[TRIAL_COUNT] >= MAX_TRIALS // 2)
    is_accepted = tl.where(is_first, is_finite, has_decreased & is_long_enough)
    search = continue_line_search(state, trial_loss, trial_slope, has_decreased)

    pair_count = state[PAIR_COUNT].to(tl.int32)
    first_step = settings[FIRST_STEP]
    if is_accepted:
        pair = pairs + (pair_count % PAIRS) * 2 * STRIDE
        products, largest_weight = accept_trial(
            trial, trial_gradient, free_mask, point, gradient, pair, STRIDE, BLOCK
        )
        loss, norm = trial_loss, trial_norm
        first_norm = tl.where(is_first, norm, state[FIRST_NORM])
        loss_scale = tl.maximum(tl.minimum(tl.abs(loss), first_norm), settings[LOSS_FLOOR])
        outcome = tl.where(norm <= settings[TOLERANCE] * loss_scale, CONVERGED, RUNNING)
        if is_first:
            tl.store(state_pointer + FIRST_NORM, norm)
            tl.store(state_pointer + WINDOW_LOSS, loss)
            tl.store(state_pointer + CHECK_LOSS, INFINITY)
        else:
            has_stalled, should_stop_early = check_progress(state_pointer, state, settings, loss)
            is_at_limit = should_stop_early | (state[ITERATION] + 1.0 >= settings[MAX_ITERATIONS])
            outcome = tl.where(has_stalled, CONVERGED, outcome)
            outcome = tl.where((outcome == RUNNING) & is_at_limit, LIMIT, outcome)
            outcome = tl.where(largest_weight > settings[MAX_WEIGHT], DIVERGED, outcome)
            tl.store(state_pointer + ITERATION, state[ITERATION] + 1.0)
            tl.store(state_pointer + FAILED_SEARCHES, 0.0, -loss_increase > 10.0 * loss_error)
        should_restart = is_first | ~(products[0] > 0)
        if (outcome == RUNNING) & ~should_restart:
            if IS_DENSE:
                scale = -state[STEP] * state[STEP] * slope / products[0]
                slope = compute_dense_direction(
                    direction,
                    gradient,
                    pairs,
                    curvature_models + lane * (STRIDE + 1) * STRIDE,
                    pair_count,
                    products,
                    tl.minimum(tl.maximum(scale, 1.0), settings[MAX_SCALE]),
                    STRIDE,
                    BLOCK,
                    ROWS,
                )
            else:
                curvatures = curvature_models + lane * LIMITED_PAIRS
                slope = compute_limited_direction(
                    direction, gradient, pairs, curvatures, pair_count, products, STRIDE, BLOCK
                )
            should_restart = ~((slope < 0) & (slope > -INFINITY))
            pair_count += 1
    else:
        # A line search fails when the expected decrease is below the rounding error.
        is_resolvable = -search[0] * slope > RESOLVABLE_FRACTION * loss_error
        should_restart = (search[1] >= MAX_TRIALS) | ~is_resolvable
        is_final = (pair_count == 0) | (state[FAILED_SEARCHES] >= MAX_FAILED_SEARCHES)
        outcome = tl.where(is_finite, CONVERGED, FAILED)
        outcome = tl.where(is_first | (should_restart & is_final), outcome, RUNNING)
        tl.store(state_pointer + FAILED_SEARCHES, state[FAILED_SEARCHES] + 1.0, should_restart)
        loss = tl.where(is_first, INFINITY, loss)
        # The first step of the new search has at most the length at which the slope could
        # explain a decrease of 100 times the rounding error.
        first_step = tl.minimum(first_step, 100.0 * loss_error / norm)

    gradient_count = state[GRADIENT_COUNT] + 1.0
    is_exhausted = gradient_count >= settings[MAX_GRADIENTS]
    outcome = tl.where((outcome == RUNNING) & is_exhausted, EXHAUSTED, outcome)
    if outcome == RUNNING:
        if should_restart:
            factor = -first_step / norm
            slope = combine_vectors(
                direction, factor, gradient, 0.0, gradient, gradient, STRIDE, BLOCK
            )
            pair_count = tl.zeros_like(pair_count)
        is_new = is_accepted | should_restart
        step = tl.where(is_new, 1.0, search[0])
        combine_vectors(trial, 1.0, point, step, direction, direction, STRIDE, BLOCK)
        tl.store(state_pointer + PAIR_COUNT, pair_count)
        tl.store(state_pointer + SLOPE, slope)
        tl.store(state_pointer + STEP, step)
        tl.store(state_pointer + TRIAL_COUNT, tl.where(is_new, 0.0, search[1]))
        tl.store(state_pointer + LOW, tl.where(is_new, 0.0, search[2]))
        tl.store(state_pointer + LOW_LOSS, tl.where(is_new, loss, search[3]))
        tl.store(state_pointer + LOW_SLOPE, tl.where(is_new, slope, search[4]))
        tl.store(state_pointer + HIGH, tl.where(is_new, 0.0, search[5]))
    else:
        tl.atomic_add(counters, 1)
    tl.store(finished_flags + lane, outcome != RUNNING)
    tl.store(state_pointer + OUTCOME, outcome)
    tl.store(state_pointer + GRADIENT_COUNT, gradient_count)
    tl.store(state_pointer + GRADIENT_NORM, norm)
    tl.store(state_pointer + LOSS, loss)


@triton.jit(do_not_specialize=["lane_count"])
def refill_lanes(
    trials: tl.tensor,
    lane_jobs: tl.tensor,
    finished_flags: tl.tensor,
    counters: tl.tensor,
    points: tl.tensor,
    lane_count: int,
    MAX_LANES: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give the next jobs to the lanes that have just finished theirs. Grid: (lanes,).

    Jobs go to lanes in the order of the lanes, not by an atomic counter: a library's batched
    gradient may round differently in different lanes, and results must repeat.
    """
    lane = tl.program_id(0).to(tl.int64)
    if tl.load(finished_flags + lane) == 0:
        return
    lanes = tl.arange(0, MAX_LANES)
    later_count = tl.sum(tl.load(finished_flags + lanes, (lanes >= lane) & (lanes < lane_count), 0))
    job = lane_count + tl.load(counters) - later_count
    if job < tl.load(counters + 1):
        start = points + job.to(tl.int64) * STRIDE
        combine_vectors(trials + lane * STRIDE, 1.0, start, 0.0, start, start, STRIDE, BLOCK)
        tl.store(lane_jobs + lane, job)
    else:
        tl.store(lane_jobs + lane, -1)
