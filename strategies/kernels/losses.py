"""Loss kernels.

A kernel takes a tile `z` (output_count, row_count) of the last layer's pre-activations and a tile
`y` of targets, whose extra unit y[output_count] is the row weight (0 on padding). It returns the
weighted sum of the loss over rows and outputs, and writes the derivatives with respect to `z` to
`delta`.
"""

from collections.abc import Callable

from lowlands.strategies.kernels.jit import build_dispatcher, jit_inline, jit_internal
from lowlands.strategies.kernels.simd import (
    Pointer,
    broadcast_scalar,
    compute_abs,
    compute_fast_log,
    compute_sqrt,
    count_lanes,
    exp,
    expm1,
    fma,
    load_vector,
    log,
    reduce_sum,
    select_if_less,
    store_vector,
)
from lowlands.strategies.kernels.tiles import TILE_ROWS

Kernel = Callable[[Pointer, Pointer, Pointer, int, int], float]

KERNELS: dict[str, Kernel] = {}  # a kernel's index is its position in this dict

MAX_EXPONENT = 30.0  # of the Poisson mean, as in `strategies/networks/losses.py`
MIN_POISSON_TARGET = 1e-30  # replaces 0 in a logarithm; a normal number in float32


def _register_kernel(name: str) -> Callable[[Kernel], Kernel]:
    """Return a decorator that compiles a loss kernel and registers it under `name`."""

    def add_to_registry(kernel: Kernel) -> Kernel:
        KERNELS[name] = jit_internal(kernel)
        return KERNELS[name]

    return add_to_registry


@_register_kernel("mse")
def _squared_error(
    delta: Pointer, z: Pointer, y: Pointer, output_count: int, row_count: int
) -> float:
    accumulator = broadcast_scalar(z, 0.0)
    for o in range(output_count):
        for r in range(row_count // count_lanes(z)):
            k = o * TILE_ROWS + r * count_lanes(z)
            error = load_vector(z, k) - load_vector(y, k)
            weighted = error * load_vector(y, output_count * TILE_ROWS + r * count_lanes(z))
            accumulator = fma(weighted, error, accumulator)
            store_vector(delta, k, weighted + weighted)
    return reduce_sum(accumulator)


@jit_inline
def _has_row_weights(y: Pointer, output_count: int, row_count: int) -> bool:
    """Return whether any row of the tile `y` has a weight other than 0 and 1."""
    nonbinary_sum = broadcast_scalar(y, 0.0)
    for r in range(0, row_count, count_lanes(y)):
        weight = load_vector(y, output_count * TILE_ROWS + r)
        nonbinary_sum = fma(weight, compute_abs(weight - 1.0), nonbinary_sum)
    return reduce_sum(nonbinary_sum) > 0


@_register_kernel("cross_entropy")
def _cross_entropy(
    delta: Pointer, z: Pointer, y: Pointer, output_count: int, row_count: int
) -> float:
    """Sum the cross-entropy for one-hot `y`.

    Without row weights, the softmax denominators are multiplied together to save logarithms.
    """
    has_weights = _has_row_weights(y, output_count, row_count)
    accumulator = broadcast_scalar(z, 0.0)
    product = broadcast_scalar(z, 1.0)
    for r in range(0, row_count, count_lanes(z)):
        weight = load_vector(y, output_count * TILE_ROWS + r)
        max_logit = load_vector(z, r)
        for k in range(r + TILE_ROWS, output_count * TILE_ROWS, TILE_ROWS):
            max_logit = select_if_less(max_logit, load_vector(z, k), load_vector(z, k), max_logit)
        exp_sum = broadcast_scalar(z, 0.0)
        for k in range(r, output_count * TILE_ROWS, TILE_ROWS):
            logit_gap = max_logit - load_vector(z, k)
            accumulator = fma(logit_gap, weight * load_vector(y, k), accumulator)
            store_vector(delta, k, exp(0.0 - logit_gap))
            exp_sum = exp_sum + load_vector(delta, k)
        scale = weight / exp_sum
        for k in range(r, output_count * TILE_ROWS, TILE_ROWS):
            store_vector(delta, k, load_vector(delta, k) * scale - weight * load_vector(y, k))
        if has_weights:
            accumulator = fma(weight, compute_fast_log(exp_sum), accumulator)
        else:
            product = product * select_if_less(0.0, weight, exp_sum, 1.0)
    return reduce_sum(accumulator + log(product))


@_register_kernel("huber")
def _huber(delta: Pointer, z: Pointer, y: Pointer, output_count: int, row_count: int) -> float:
    accumulator = broadcast_scalar(z, 0.0)
    for o in range(output_count):
        for r in range(0, row_count, count_lanes(z)):
            k = o * TILE_ROWS + r
            error = load_vector(z, k) - load_vector(y, k)
            clipped = select_if_less(error, -1.0, -1.0, select_if_less(1.0, error, 1.0, error))
            weighted = clipped * load_vector(y, output_count * TILE_ROWS + r)
            accumulator = fma(weighted, error + error - clipped, accumulator)
            store_vector(delta, k, weighted + weighted)
    return reduce_sum(accumulator)


@_register_kernel("poisson")
def _poisson(delta: Pointer, z: Pointer, y: Pointer, output_count: int, row_count: int) -> float:
    """Sum the Poisson deviance 2 (exp(z) - y - y u), where u = z - log(y).

    Above MAX_EXPONENT, exp is extrapolated linearly.
    """
    accumulator = broadcast_scalar(z, 0.0)
    for o in range(output_count):
        for r in range(0, row_count, count_lanes(z)):
            k = o * TILE_ROWS + r
            weight = 2.0 * load_vector(y, output_count * TILE_ROWS + r)
            log_mean = load_vector(z, k)
            target = load_vector(y, k)
            clipped = select_if_less(MAX_EXPONENT, log_mean, MAX_EXPONENT, log_mean)
            mean = exp(clipped)
            u = log_mean - compute_fast_log(
                select_if_less(target, MIN_POISSON_TARGET, MIN_POISSON_TARGET, target)
            )
            direct_deviance = fma(mean, log_mean - clipped, mean) - fma(target, u, target)
            # Near a perfect fit, that difference is only rounding error and could be negative.
            small_u = select_if_less(compute_abs(u), 1.0, u, 0.0)
            accurate_deviance = target * compute_abs(expm1(small_u) - small_u)
            accumulator = fma(
                weight,
                select_if_less(compute_abs(u), 1.0, accurate_deviance, direct_deviance),
                accumulator,
            )
            store_vector(delta, k, weight * (mean - target))
    return reduce_sum(accumulator)


sum_losses = build_dispatcher(list(KERNELS.values()))  # takes (kernel_index, kernel arguments)


@jit_internal
def sample_hessian_root(
    delta: Pointer, z: Pointer, y: Pointer, output_count: int, row_count: int, is_softmax: bool
) -> None:
    """Write to `delta` a random square root of the loss's Hessian with respect to the outputs.

    The outer product of `delta`, averaged over rows, is that Hessian. With pseudorandom signs s and
    softmax probabilities p, delta = e - p sum(e), where e = s sqrt(p). Other losses use the value
    for squared error, s sqrt(2 / output_count), which also holds for the Poisson loss at the mean
    target. All values are multiplied by the square root of the row weight. `z` is overwritten.
    """
    if is_softmax:
        _cross_entropy(delta, z, y, output_count, row_count)
    for r in range(0, row_count, count_lanes(z)):
        weight = load_vector(y, output_count * TILE_ROWS + r)
        output_sum = broadcast_scalar(z, 0.0)
        for k in range(r, output_count * TILE_ROWS, TILE_ROWS):
            variance = (
                load_vector(delta, k) + weight * load_vector(y, k)
                if is_softmax
                else weight * (2 / output_count)
            )
            store_vector(z, k, variance / select_if_less(0.0, weight, weight, 1.0))
            store_vector(delta, k, compute_sqrt(variance))
            for lane in range(k, k + count_lanes(z)):
                delta[lane] *= 1 - 2 * (lane * lane * 0x9E3779B1 >> 31 & 1)  # Knuth's hash
            output_sum = output_sum + load_vector(delta, k)
        if is_softmax:
            for k in range(r, output_count * TILE_ROWS, TILE_ROWS):
                store_vector(delta, k, load_vector(delta, k) - load_vector(z, k) * output_sum)
