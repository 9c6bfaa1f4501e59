"""Explicit SIMD vectors of float64 or float32 for Numba. A pointer's type selects the precision.

The kernels state the order of every sum, so speed depends on neither the auto-vectoriser nor
fastmath. A *wide* vector occupies two registers, which hides latency; a *narrow* vector occupies
one. Arithmetic may mix vectors and scalars. Pointers are not bounds-checked, so callers pad their
arrays.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from lowlands.strategies.kernels import numba_compat
from lowlands.strategies.kernels.jit import VECTOR_WIDTH, jit_inline

Pointer = Any
Vector = Any

NARROW = VECTOR_WIDTH
WIDE = 2 * NARROW  # both in float64 lanes; a vector holds twice as many float32 values

_INDEX_TYPE = ir.IntType(32)
_CACHE_LINE_BYTES = 64
_ALIGNMENT_PADDING = _CACHE_LINE_BYTES // 4  # elements that fill a cache line even in float32


@register_jitable
def pad_length(length: int) -> int:
    """Round `length` up to a multiple of the wide float64 vector length."""
    return -(-length // WIDE) * WIDE


def allocate_aligned_zeros(*shape: int, dtype: type = np.float64) -> np.ndarray:
    """Allocate zeros aligned to a cache line, so that no vector straddles two lines."""
    element_count = math.prod(shape)
    buffer: np.ndarray = np.zeros(element_count + _ALIGNMENT_PADDING, dtype)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + element_count].reshape(shape)


class _VectorType(types.Type):
    def __init__(self, dtype: Any, float64_lane_count: int) -> None:
        self.dtype = dtype
        self.lanes = float64_lane_count * 64 // dtype.bitwidth
        self.ir = ir.VectorType(
            ir.DoubleType() if dtype == types.float64 else ir.FloatType(), self.lanes
        )
        super().__init__(f"{dtype}x{self.lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.ir)


def _emit_shuffle(builder: Any, value: Any, lane_indices: Any) -> Any:
    mask = ir.Constant(ir.VectorType(_INDEX_TYPE, len(lane_indices)), list(lane_indices))
    return builder.shuffle_vector(value, value, mask)


def _emit_broadcast(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType
) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    first_lane = builder.insert_element(ir.Constant(vector_type.ir, None), scalar, _INDEX_TYPE(0))
    return _emit_shuffle(builder, first_lane, [0] * vector_type.lanes)


def _build_lanewise_operation(emit_ir: Callable[..., Any], *argument_types: Any) -> tuple[Any, Any]:
    """Return the signature and code generator of a lanewise operation that broadcasts scalars."""
    vector_type = next(
        argument_type for argument_type in argument_types if isinstance(argument_type, _VectorType)
    )

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = zip(values, argument_types, strict=True)
        return emit_ir(
            builder, *[_emit_broadcast(context, builder, *pair, vector_type) for pair in pairs]
        )

    return vector_type(*argument_types), codegen


def _call_llvm_intrinsic(builder: Any, name: str, *values: Any) -> Any:
    vector_type = values[0].type
    name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
    function_type = ir.FunctionType(vector_type, [vector_type] * len(values))
    function = numba_compat.declare_function(builder.module, function_type, name)
    return builder.call(function, values)


def _define_operator(function: Any, instruction: str) -> None:
    """Lower the operator `function` to one LLVM `instruction`.

    An `overload` would be compiled for each pair of operand types.
    """

    @type_callable(function)
    def infer_result_type(_: Any) -> Any:
        return lambda a, b: next(
            (operand_type for operand_type in (a, b) if isinstance(operand_type, _VectorType)), None
        )

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def lower_operator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, codegen = _build_lanewise_operation(getattr(ir.IRBuilder, instruction), *signature.args)
        return codegen(context, builder, signature, values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c for each lane."""
    return _build_lanewise_operation(
        lambda builder, *values: _call_llvm_intrinsic(builder, "fmuladd", *values), a, b, c
    )


@intrinsic
def compute_abs(_: Any, a: Any) -> Any:
    """Return the absolute value of each lane of `a`."""
    return _build_lanewise_operation(lambda builder, a: _call_llvm_intrinsic(builder, "fabs", a), a)


@intrinsic
def compute_sqrt(_: Any, a: Any) -> Any:
    """Return the square root of each lane of `a`."""
    return _build_lanewise_operation(lambda builder, a: _call_llvm_intrinsic(builder, "sqrt", a), a)


@intrinsic
def log(_: Any, a: Any) -> Any:
    """Return the natural logarithm of each lane of `a`."""
    return _build_lanewise_operation(lambda builder, a: _call_llvm_intrinsic(builder, "log", a), a)


@intrinsic
def select_if_less(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` where a < b, and `if_false` elsewhere, including where either is NaN."""

    def emit_ir(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)

    return _build_lanewise_operation(emit_ir, a, b, if_true, if_false)


@intrinsic
def _shift_to_exponent(_: Any, a: Any) -> Any:
    """Return the float whose exponent field is the low bits of `a`."""

    def emit_ir(builder: Any, value: Any) -> Any:
        integer_type = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.lanes)
        shift = ir.Constant(integer_type, [52 if a.dtype == types.float64 else 23] * a.lanes)
        return builder.bitcast(builder.shl(builder.bitcast(value, integer_type), shift), a.ir)

    return _build_lanewise_operation(emit_ir, a)


@intrinsic
def _extract_exponent(_: Any, a: Any) -> Any:
    """Return the biased exponent of a positive `a`, as a float."""

    def emit_ir(builder: Any, value: Any) -> Any:
        integer_type = ir.VectorType(ir.IntType(a.dtype.bitwidth), a.lanes)
        shift = ir.Constant(integer_type, [52 if a.dtype == types.float64 else 23] * a.lanes)
        field = builder.lshr(builder.bitcast(value, integer_type), shift)
        return builder.sitofp(builder.trunc(field, ir.VectorType(_INDEX_TYPE, a.lanes)), a.ir)

    return _build_lanewise_operation(emit_ir, a)


@intrinsic
def reduce_sum(_: Any, a: Any) -> Any:
    """Return the sum of the lanes of `a`, by pairwise reduction of halves."""

    def codegen(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        value = values[0]
        while value.type.count > 1:
            half = value.type.count // 2
            low = range(half)
            high = range(half, 2 * half)
            value = builder.fadd(
                _emit_shuffle(builder, value, low), _emit_shuffle(builder, value, high)
            )
        return builder.extract_element(value, _INDEX_TYPE(0))

    return a.dtype(a), codegen


@intrinsic
def offset_pointer(_: Any, source: Any, offset: Any) -> Any:
    """Return a pointer `offset` elements past the start of `source`, an array or a pointer."""

    def codegen(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        start = values[0]
        if isinstance(source, types.Array):
            start = context.make_array(source)(context, builder, start).data
        return builder.gep(start, [values[1]], inbounds=True)

    return types.CPointer(source.dtype)(source, types.intp), codegen


@intrinsic
def store_vector(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    """Store the vector `value` at `offset` elements past `pointer`."""

    def codegen(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), value.ir.as_pointer())
        builder.store(values[2], address, align=4)
        return context.get_dummy_value()

    return types.void(types.CPointer(value.dtype), types.intp, value), codegen


def _build_vector_intrinsics(float64_lane_count: int) -> tuple[Any, Any, Any]:
    """Build the load, broadcast and lane count intrinsics for `float64_lane_count` lanes."""

    @intrinsic
    def load_lanes(_: Any, pointer: Any, offset: Any) -> Any:
        """Load the vector that starts `offset` elements past `pointer`."""
        vector_type = _VectorType(pointer.dtype, float64_lane_count)

        def codegen(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            address = builder.bitcast(
                builder.gep(values[0], [values[1]]), vector_type.ir.as_pointer()
            )
            return builder.load(address, align=4, typ=vector_type.ir)

        return vector_type(pointer, types.intp), codegen

    @intrinsic
    def fill_lanes(_: Any, pointer: Any, value: Any) -> Any:
        """Return a vector of the element type of `pointer`, with `value` in every lane."""
        vector_type = _VectorType(pointer.dtype, float64_lane_count)

        def codegen(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return _emit_broadcast(context, builder, values[1], pointer.dtype, vector_type)

        return vector_type(pointer, pointer.dtype), codegen

    @intrinsic
    def get_lane_count(_: Any, pointer: Any) -> Any:
        """Return the number of lanes in a vector loaded from `pointer`."""
        lane_count = _VectorType(pointer.dtype, float64_lane_count).lanes
        return types.intp(pointer), lambda context, *_: context.get_constant(types.intp, lane_count)

    return load_lanes, fill_lanes, get_lane_count


load_vector, broadcast_scalar, count_lanes = _build_vector_intrinsics(WIDE)
load_narrow, broadcast_narrow, count_narrow_lanes = _build_vector_intrinsics(NARROW)

_LN2 = math.log(2)
_TANH_SATURATION = 20.0  # above this, tanh rounds to 1 in float64
# Lower clamp on the argument of `exp`, so that even the square of its result is a normal number.
_MIN_EXPONENT_64 = -300.0
_MIN_EXPONENT_32 = -30.0


@jit_inline
def _split_exp(half_x: Vector) -> tuple[Vector, Vector, Vector]:
    """Return (s, E, O) such that exp(2 half_x) = s (E + O) / (E - O).

    The Pade approximant has order [5/5] in float64 and [3/3] in float32.
    """
    is_float64 = count_lanes(half_x) == WIDE
    # Adding this rounds to an integer k, and leaves the biased exponent of 2^k in the low bits.
    rounding_constant = 1.5 * 2.0**52 + 1023 if is_float64 else 1.5 * 2.0**23 + 127
    rounded = fma(half_x, 2 / _LN2, rounding_constant)
    r = fma(rounded - rounding_constant, -_LN2 / 2, half_x)
    square = r * r
    if is_float64:
        even = fma(fma(square, 1 / 63, 4 / 9), square, 1.0)
        odd = fma(fma(square, 1 / 945, 1 / 9), square, 1.0) * r
    else:
        even = fma(square, 2 / 5, 1.0)
        odd = fma(square, 1 / 15, 1.0) * r
    return _shift_to_exponent(rounded), even, odd


@jit_inline
def tanh(x: Vector) -> Vector:
    """Return tanh(x), accurate to a few ULP."""
    x = select_if_less(x, -_TANH_SATURATION, -_TANH_SATURATION, x)
    scale, even, odd = _split_exp(select_if_less(_TANH_SATURATION, x, _TANH_SATURATION, x))
    scale_plus_one = scale + 1.0
    scale_minus_one = scale - 1.0
    return fma(scale_minus_one, even, scale_plus_one * odd) / fma(
        scale_plus_one, even, scale_minus_one * odd
    )


@jit_inline
def exp(x: Vector) -> Vector:
    """Return exp(x), which must be finite. `x` is clamped to avoid slow subnormal results."""
    min_exponent = _MIN_EXPONENT_64 if count_lanes(x) == WIDE else _MIN_EXPONENT_32
    scale, even, odd = _split_exp(select_if_less(x, min_exponent, min_exponent, x) * 0.5)
    return scale * (even + odd) / (even - odd)


@jit_inline
def expm1(x: Vector) -> Vector:
    """Return exp(x) - 1 without cancellation near 0, for `x` of moderate magnitude."""
    scale, even, odd = _split_exp(x * 0.5)
    return fma(scale - 1.0, even, (scale + 1.0) * odd) / (even - odd)


@jit_inline
def compute_fast_log(x: Vector) -> Vector:
    """Return log(x) to a few ULP, for normal x > 0. Unlike `log`, it does not call libm per lane.

    With x = 2^k m and s = (m - 1) / (m + 1), log(x) = k log(2) + 2 (s + s^3 / 3 + s^5 / 5 + ...).
    """
    is_float64 = count_lanes(x) == WIDE
    bias = 1023 if is_float64 else 127
    rounding_constant = 1.5 * 2.0**52 + bias if is_float64 else 1.5 * 2.0**23 + bias
    k = _extract_exponent(x * math.sqrt(2)) - bias
    m = x * _shift_to_exponent(rounding_constant - k)
    s = (m - 1.0) / (m + 1.0)
    square = s * s
    series = broadcast_scalar(x, 0.0)
    for power in range(19 if is_float64 else 9, 0, -2):  # s^2 < 0.03, so later terms are negligible
        series = fma(series, square, 2 / power)
    return fma(k, _LN2, series * s)
