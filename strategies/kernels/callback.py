"""Python callbacks from kernels. The address is an argument, so the kernel stays cacheable."""

import ctypes
import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lowlands.strategies.kernels import numba_compat
from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.kernels.simd import Pointer

# Arguments: two integers, a data pointer, and a pointer to the result.
Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.POINTER(ctypes.c_double)
)


class NoResultError(Exception):
    """The callback failed, and ctypes discarded its exception."""


@intrinsic
def _call_address(
    _: Any, address: Any, first_argument: Any, second_argument: Any, pointer: Any
) -> Any:
    def codegen(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        result = numba_compat.allocate_on_stack(builder, ir.DoubleType()(-math.inf))
        arguments = [*values[1:], result]
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), arguments)
        return builder.load(result)

    return types.float64(types.int64, types.int64, types.int64, pointer), codegen


@jit_internal
def call_python_callback(
    address: int, first_argument: Any, second_argument: int, pointer: Pointer
) -> float:
    """Call the `Callback` at `address` and return its result.

    Raises:
        NoResultError: If the callback wrote no result.
    """
    result = _call_address(address, first_argument, second_argument, pointer)
    if result == -math.inf:
        raise NoResultError
    return result
