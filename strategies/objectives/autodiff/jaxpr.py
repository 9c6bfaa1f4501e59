"""Inspection of a JAX function's jaxpr, and evaluation of a float32 jaxpr in float64.

With `jax_enable_x64`, a key generates different random numbers. A loss that uses them is therefore
traced in the user's precision and then promoted, so it gets the user's random numbers but computes
in float64.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

PROMOTED_DTYPES = {
    np.dtype("float32"): np.dtype("float64"),
    np.dtype("complex64"): np.dtype("complex128"),
}
RANDOM_PREFIXES = ("random_", "threefry", "rng_")  # of the names of JAX's random primitives
# The results of these primitives depend on their operands' dtypes, and not only on their values.
DTYPE_DEPENDENT_PREFIXES = (
    *RANDOM_PREFIXES,
    "bitcast_",
    "pure_callback",
    "io_callback",
    "ffi_call",
)
# These only call their one jaxpr. Differentiation precedes promotion, so no custom rule is lost.
CALL_PRIMITIVES = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)


def _iter_jaxprs(value: Any) -> Iterator[ClosedJaxpr]:
    if isinstance(value, ClosedJaxpr):
        yield value
    elif isinstance(value, Jaxpr):
        yield ClosedJaxpr(value, ())
    elif isinstance(value, tuple):
        for item in value:
            yield from _iter_jaxprs(item)


def _iter_nested_jaxprs(jaxpr: ClosedJaxpr) -> Iterator[ClosedJaxpr]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for nested_jaxpr in _iter_jaxprs(tuple(equation.params.values())):
            yield from _iter_nested_jaxprs(nested_jaxpr)


def uses_random_primitives(jaxpr: ClosedJaxpr) -> bool:
    """Return whether `jaxpr` uses `jax.random`."""
    return any(
        e.primitive.name.startswith(RANDOM_PREFIXES)
        for nested_jaxpr in _iter_nested_jaxprs(jaxpr)
        for e in nested_jaxpr.eqns
    )


def _iter_constants(jaxpr: ClosedJaxpr) -> Iterator[bytes]:
    for nested_jaxpr in _iter_nested_jaxprs(jaxpr):
        operands = [operand for equation in nested_jaxpr.eqns for operand in equation.invars]
        for value in [*nested_jaxpr.consts, *(o.val for o in operands if isinstance(o, Literal))]:
            is_key = jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
            yield np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def has_same_constants(first_jaxpr: ClosedJaxpr, second_jaxpr: ClosedJaxpr) -> bool:
    """Return whether two jaxprs of a function contain the same constants."""
    return list(_iter_constants(first_jaxpr)) == list(_iter_constants(second_jaxpr))


def _promote_value(value: Any, dtype: Any) -> Any:
    """Promote `value`, whose type in the jaxpr is `dtype`, to double precision."""
    return jnp.asarray(value, PROMOTED_DTYPES[dtype]) if dtype in PROMOTED_DTYPES else value


def _promote_parameter(value: Any) -> Any:
    """Return the primitive parameter `value` with its dtypes and jaxprs promoted."""
    if isinstance(value, ClosedJaxpr | Jaxpr):
        (jaxpr,) = _iter_jaxprs(value)
        shapes = [
            jax.ShapeDtypeStruct(aval.shape, PROMOTED_DTYPES.get(aval.dtype, aval.dtype))
            for aval in jaxpr.in_avals
        ]
        promoted = jax.make_jaxpr(partial(evaluate_in_float64, jaxpr))(*shapes)
        return promoted if isinstance(value, ClosedJaxpr) else promoted.jaxpr
    if isinstance(value, tuple) and any(True for _ in _iter_jaxprs(value)):
        return getattr(value, "_make", tuple)(map(_promote_parameter, value))
    return PROMOTED_DTYPES.get(value, value) if isinstance(value, np.dtype) else value


def _evaluate_equation(equation: Any, operands: list[Any]) -> list[Any]:
    primitive = equation.primitive
    parameters = equation.params
    if primitive.name in CALL_PRIMITIVES:
        return evaluate_in_float64(next(_iter_jaxprs(tuple(parameters.values()))), *operands)
    if primitive.name.startswith(DTYPE_DEPENDENT_PREFIXES):
        operands = [
            value.astype(variable.aval.dtype) if variable.aval.dtype in PROMOTED_DTYPES else value
            for value, variable in zip(operands, equation.invars, strict=True)
        ]
    else:
        parameters = {name: _promote_parameter(value) for name, value in parameters.items()}
    result = primitive.bind(*operands, **parameters)
    return result if primitive.multiple_results else [result]


def evaluate_in_float64(jaxpr: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Evaluate `jaxpr` with float64 in place of float32. This requires `jax_enable_x64`."""
    values = {}

    def write_variables(variables: Any, results: Any) -> None:
        for variable, value in zip(variables, results, strict=True):
            values[variable] = _promote_value(value, variable.aval.dtype)

    def read_variable(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return _promote_value(
                jnp.asarray(variable.val, variable.aval.dtype), variable.aval.dtype
            )
        return values[variable]

    write_variables(jaxpr.jaxpr.constvars, jaxpr.consts)
    write_variables(jaxpr.jaxpr.invars, arguments)
    for equation in jaxpr.eqns:
        write_variables(
            equation.outvars,
            _evaluate_equation(equation, [read_variable(variable) for variable in equation.invars]),
        )
    return [read_variable(variable) for variable in jaxpr.jaxpr.outvars]
