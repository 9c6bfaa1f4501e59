"""Linear algebra on arrays whose rows are zero-padded to a multiple of the wide vector length."""

import math
from typing import Any

import numpy as np

from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.simd import (
    WIDE,
    Pointer,
    broadcast_scalar,
    count_lanes,
    fma,
    load_vector,
    offset_pointer,
    pad_length,
    reduce_sum,
    store_vector,
)

CHUNK_ROWS = 128  # rows of a long sum that are processed at a time, so that they stay in the cache


@jit_internal
def dot(a: Pointer, b: Pointer, length: int) -> float:
    """Return the dot product of the vectors `a` and `b` (length,)."""
    accumulator = broadcast_scalar(a, 0.0)
    for i in range(0, length, WIDE):
        accumulator = fma(load_vector(a, i), load_vector(b, i), accumulator)
    return reduce_sum(accumulator)


@jit_internal
def axpby(out: Pointer, p: float, a: Pointer, q: float, b: Pointer, length: int) -> None:
    """Compute out = p a + q b for vectors (length,). `out` may alias `a` or `b`."""
    for i in range(0, length, WIDE):
        store_vector(out, i, fma(p, load_vector(a, i), q * load_vector(b, i)))


@jit_internal
def copy_vector(out: Pointer, a: Pointer, length: int) -> None:
    """Copy the vector `a` (length,) to `out`."""
    for i in range(0, length, WIDE):
        store_vector(out, i, load_vector(a, i))


@jit_internal
def gemm_with_bias(
    out: Pointer,
    a: Pointer,
    w: Pointer,
    bias: Pointer,
    shape: tuple[Any, ...],
    row_layout: tuple[int, Any],
) -> None:
    """Compute the matrix product of `w` and `a`, plus `bias`, into `out`.

    For the rows out[o] and a[i], out[o] = bias[o] + sum_i w[o * output_stride + i * input_stride]
    a[i]. Four outputs are accumulated at a time in registers, so each load of `a` is used four
    times.

    Args:
        out: (output_count, stride) result.
        a: (input_count, stride) right factor.
        w: Left factor, with the strides in `shape`.
        bias: (output_count,) offset of each row of `out`.
        shape: (output_count, input_count, output_stride, input_stride).
        row_layout: (row_length, stride): the used length and the stride of rows of `out` and `a`.
    """
    output_count, input_count, output_stride, input_stride = shape
    row_length, stride = row_layout
    blocked_count = output_count - output_count % 4
    for chunk_start in range(0, input_count, CHUNK_ROWS):
        for r in range(0, row_length, count_lanes(a)):
            for o in range(0, blocked_count, 4):
                if chunk_start:
                    z0 = load_vector(out, o * stride + r)
                    z1 = load_vector(out, (o + 1) * stride + r)
                    z2 = load_vector(out, (o + 2) * stride + r)
                    z3 = load_vector(out, (o + 3) * stride + r)
                else:
                    z0 = broadcast_scalar(a, bias[o])
                    z1 = broadcast_scalar(a, bias[o + 1])
                    z2 = broadcast_scalar(a, bias[o + 2])
                    z3 = broadcast_scalar(a, bias[o + 3])
                for i in range(chunk_start, min(chunk_start + CHUNK_ROWS, input_count)):
                    x = load_vector(a, i * stride + r)
                    column = offset_pointer(w, o * output_stride + i * input_stride)
                    z0 = fma(column[0], x, z0)
                    z1 = fma(column[output_stride], x, z1)
                    z2 = fma(column[2 * output_stride], x, z2)
                    z3 = fma(column[3 * output_stride], x, z3)
                store_vector(out, o * stride + r, z0)
                store_vector(out, (o + 1) * stride + r, z1)
                store_vector(out, (o + 2) * stride + r, z2)
                store_vector(out, (o + 3) * stride + r, z3)
    for o in range(blocked_count, output_count):
        for r in range(0, row_length, count_lanes(a)):
            z0 = broadcast_scalar(a, bias[o])
            for i in range(input_count):
                z0 = fma(
                    w[o * output_stride + i * input_stride], load_vector(a, i * stride + r), z0
                )
            store_vector(out, o * stride + r, z0)


@jit_internal
def invert_matrix(a: Pointer, size: int, shift: float) -> None:
    """Compute (A + shift I)^-1 in place by Gauss-Jordan elimination.

    `a` is (size, padded size) and holds the upper triangle of the positive semidefinite matrix A.
    """
    width = pad_length(size)
    for i in range(size):
        a[i * width + i] += shift
        for j in range(i):
            a[i * width + j] = a[j * width + i]
    for k in range(size):
        pivot_row = offset_pointer(a, k * width)
        inverse = 1 / pivot_row[k]
        pivot_row[k] = 1.0
        axpby(pivot_row, inverse, pivot_row, 0.0, pivot_row, width)
        for i in range(size):
            if i != k:
                row = offset_pointer(a, i * width)
                factor = row[k]
                axpby(row, 1.0, row, -factor, pivot_row, width)
                row[k] = -factor * inverse


@jit_internal
def solve_cholesky(a: np.ndarray, b: Pointer, size: int) -> bool:
    """Solve A x = b into `b` (size,), and return False if A is not positive definite.

    `a` is (size, padded size), holds the upper triangle of A, and is overwritten.
    """
    width = a.shape[1]
    for k in range(size):
        pivot_row = offset_pointer(a, k * width)
        pivot = pivot_row[k]
        if not 0 < pivot < math.inf:
            return False
        for i in range(k + 1, size):
            row = offset_pointer(a, i * width)
            factor = -pivot_row[i] / pivot
            b[i] += factor * b[k]
            for j in range(i - i % WIDE, width, WIDE):
                store_vector(row, j, fma(factor, load_vector(pivot_row, j), load_vector(row, j)))
    for k in range(size - 1, -1, -1):
        row = offset_pointer(a, k * width)
        remainder = b[k]
        for j in range(k + 1, size):
            remainder -= row[j] * b[j]
        b[k] = remainder / row[k]
    return True
