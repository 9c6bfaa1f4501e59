"""Layer arithmetic on one tile of rows.

A tile is feature-major: unit u of row r is at offset u * TILE_ROWS + r, so vectors run across rows.
`row_count` is the number of rows in use, rounded up to a multiple of the wide vector length.
"""

from typing import Any

from lowlands.strategies.kernels.jit import jit_inline, jit_internal
from lowlands.strategies.kernels.linalg import CHUNK_ROWS
from lowlands.strategies.kernels.simd import (
    Pointer,
    Vector,
    broadcast_narrow,
    broadcast_scalar,
    count_lanes,
    count_narrow_lanes,
    fma,
    load_narrow,
    load_vector,
    offset_pointer,
    reduce_sum,
)

TILE_ROWS = 288  # not a power of two, so that the units of a row map to different cache sets
PADDING_UNITS = 3  # `add_dot_products` reads up to this many units past the end of `b`


FourVectors = tuple[Vector, Vector, Vector, Vector]


@jit_inline
def _load_four(a: Pointer, r: int) -> FourVectors:
    return (
        load_narrow(a, r),
        load_narrow(a, TILE_ROWS + r),
        load_narrow(a, 2 * TILE_ROWS + r),
        load_narrow(a, 3 * TILE_ROWS + r),
    )


@jit_inline
def _multiply_add_four(x: Vector, y: FourVectors, z: FourVectors) -> FourVectors:
    return fma(x, y[0], z[0]), fma(x, y[1], z[1]), fma(x, y[2], z[2]), fma(x, y[3], z[3])


@jit_inline
def _add_lane_sums(out: Pointer, sums: FourVectors, output_count: int) -> None:
    out[0] += reduce_sum(sums[0])
    if output_count > 1:
        out[1] += reduce_sum(sums[1])
    if output_count > 2:
        out[2] += reduce_sum(sums[2])
    if output_count > 3:
        out[3] += reduce_sum(sums[3])


@jit_internal
def add_dot_products(
    out: Pointer, a: Pointer, b: Pointer, shape: tuple[Any, ...], row_count: int, upper_only: Any
) -> None:
    """Compute out[i * out_stride + j] += a[i] . b[j] for the tiles `a` and `b` (units, TILE_ROWS).

    `shape` is (units of `a`, units of `b`, out_stride). Blocks of 4 x 4 sums are kept in registers.
    If `upper_only` is true, blocks below the diagonal are skipped.
    """
    height, width, out_stride = shape
    blocked_height = height - height % 4
    zero = broadcast_narrow(a, 0.0)
    zeros = (zero, zero, zero, zero)
    for chunk_start in range(0, width, CHUNK_ROWS):
        for i in range(0, blocked_height, 4):
            first_column = i if upper_only else 0
            for j in range(max(chunk_start, first_column), min(chunk_start + CHUNK_ROWS, width), 4):
                s0 = zeros
                s1 = zeros
                s2 = zeros
                s3 = zeros
                for r in range(0, row_count, count_narrow_lanes(a)):
                    x = _load_four(offset_pointer(a, i * TILE_ROWS), r)
                    y = _load_four(offset_pointer(b, j * TILE_ROWS), r)
                    s0 = _multiply_add_four(x[0], y, s0)
                    s1 = _multiply_add_four(x[1], y, s1)
                    s2 = _multiply_add_four(x[2], y, s2)
                    s3 = _multiply_add_four(x[3], y, s3)
                _add_lane_sums(offset_pointer(out, i * out_stride + j), s0, width - j)
                _add_lane_sums(offset_pointer(out, (i + 1) * out_stride + j), s1, width - j)
                _add_lane_sums(offset_pointer(out, (i + 2) * out_stride + j), s2, width - j)
                _add_lane_sums(offset_pointer(out, (i + 3) * out_stride + j), s3, width - j)
    for i in range(blocked_height, height):
        first_column = i if upper_only else 0
        for j in range(first_column, width, 4):
            s0 = zeros
            for r in range(0, row_count, count_narrow_lanes(a)):
                s0 = _multiply_add_four(
                    load_narrow(a, i * TILE_ROWS + r),
                    _load_four(offset_pointer(b, j * TILE_ROWS), r),
                    s0,
                )
            _add_lane_sums(offset_pointer(out, i * out_stride + j), s0, width - j)


@jit_internal
def add_unit_sums(out: Pointer, a: Pointer, unit_count: int, row_count: int) -> None:
    """Add each unit's sum over the rows of the tile `a` to `out` (unit_count,)."""
    for unit in range(unit_count):
        accumulator = broadcast_scalar(a, 0.0)
        for r in range(unit * TILE_ROWS, unit * TILE_ROWS + row_count, count_lanes(a)):
            accumulator = accumulator + load_vector(a, r)
        out[unit] += reduce_sum(accumulator)
