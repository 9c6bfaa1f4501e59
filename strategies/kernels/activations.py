"""Activation kernels, and the loops that apply them to a tile.

A kernel takes the pre-activations `z` and the activations `a`, and returns the activation (computed
from `z` alone) and its derivative. Each loop uses one of the two results, and the compiler
eliminates the other.
"""

from collections.abc import Callable

from lowlands.strategies.kernels.jit import build_dispatcher, jit_internal
from lowlands.strategies.kernels.simd import (
    Pointer,
    Vector,
    compute_abs,
    count_lanes,
    fma,
    load_vector,
    select_if_less,
    store_vector,
    tanh,
)
from lowlands.strategies.kernels.tiles import TILE_ROWS

Kernel = Callable[[Vector, Vector], tuple[Vector, Vector]]

KERNELS: dict[str, Kernel] = {}  # a kernel's index is its position in this dict
NEEDS_PREACTIVATIONS: set[str] = set()  # the derivative uses z, so the forward pass keeps z


def _register_kernel(
    name: str, *, needs_preactivations: bool = False
) -> Callable[[Kernel], Kernel]:
    """Return a decorator that registers an activation kernel under `name`."""

    def add_to_registry(kernel: Kernel) -> Kernel:
        KERNELS[name] = kernel
        if needs_preactivations:
            NEEDS_PREACTIVATIONS.add(name)
        return kernel

    return add_to_registry


@_register_kernel("tanh")
def _tanh(z: Vector, a: Vector) -> tuple[Vector, Vector]:
    return tanh(z), 1.0 - a * a


@_register_kernel("sigmoid")
def _sigmoid(z: Vector, a: Vector) -> tuple[Vector, Vector]:
    return fma(tanh(z * 0.5), 0.5, 0.5), a * (1.0 - a)


@_register_kernel("relu")
def _relu(z: Vector, a: Vector) -> tuple[Vector, Vector]:
    return select_if_less(z, 0.0, 0.0, z), select_if_less(0.0, a, 1.0, 0.0)


@_register_kernel("softsign")
def _softsign(z: Vector, a: Vector) -> tuple[Vector, Vector]:
    return z / (compute_abs(z) + 1.0), (1.0 - compute_abs(a)) * (1.0 - compute_abs(a))


@_register_kernel("silu", needs_preactivations=True)
def _silu(z: Vector, a: Vector) -> tuple[Vector, Vector]:
    gate = fma(tanh(z * 0.5), 0.5, 0.5)
    return z * gate, fma(gate, 1.0 - a, a)


_compute_value_and_derivative = build_dispatcher(list(KERNELS.values()))


@jit_internal
def apply_activation(
    z: Pointer,
    preactivations: Pointer,
    shape: tuple[int, int],
    kernel_index: int,
    keep_preactivations: bool,
) -> None:
    """Replace the pre-activations `z` (units, rows) by their activations, in place.

    If `keep_preactivations` is true, `z` is first copied to `preactivations`.
    """
    unit_count, row_count = shape
    for unit in range(unit_count):
        for r in range(unit * TILE_ROWS, unit * TILE_ROWS + row_count, count_lanes(z)):
            x = load_vector(z, r)
            if keep_preactivations:
                store_vector(preactivations, r, x)
            store_vector(z, r, _compute_value_and_derivative(kernel_index, (x, x))[0])


@jit_internal
def apply_activation_derivative(
    delta: Pointer, a: Pointer, preactivations: Pointer, shape: tuple[int, int], kernel_index: int
) -> None:
    """Multiply `delta` (units, rows) by the activation's derivative, in place."""
    unit_count, row_count = shape
    for unit in range(unit_count):
        for r in range(unit * TILE_ROWS, unit * TILE_ROWS + row_count, count_lanes(a)):
            derivative = _compute_value_and_derivative(
                kernel_index, (load_vector(preactivations, r), load_vector(a, r))
            )[1]
            store_vector(delta, r, load_vector(delta, r) * derivative)
