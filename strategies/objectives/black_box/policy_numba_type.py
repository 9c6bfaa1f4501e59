"""The Numba type of a policy: a callable struct of weights, whose type holds the architecture.

The widths are constants of the type, so a user's episode is compiled for that specific network.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import TypingError, types
from numba.extending import (
    NativeValue,
    lower_builtin,
    make_attribute_wrapper,
    models,
    overload_method,
    register_model,
    unbox,
)

from lowlands.strategies.common.errors import InvalidObjectiveError
from lowlands.strategies.kernels import numba_compat
from lowlands.strategies.networks.activations import get_activation
from lowlands.strategies.networks.layout import Layout

WEIGHTS_TYPE = types.float64[::1]


class PolicyType(types.Type):
    """A policy's architecture, without its weights."""

    def __init__(self, widths: tuple[int, ...], activation: str, squash: bool) -> None:
        self.layout = Layout(widths)
        self.activation = get_activation(activation)
        self.squash = squash
        super().__init__(f"Policy({widths}, {activation}, {squash})")

    @property
    def usage_message(self) -> str:
        """The prefix of the error message for an invalid call."""
        return f"the policy takes an array of {self.layout.widths[0]} number(s), or rows of them"


@register_model(PolicyType)
class _PolicyDataModel(models.StructModel):
    def __init__(self, manager: Any, policy_type: PolicyType) -> None:
        super().__init__(manager, policy_type, [("weights", WEIGHTS_TYPE)])


make_attribute_wrapper(PolicyType, "weights", "weights")


@unbox(PolicyType)
def _unbox_policy(policy_type: PolicyType, policy: Any, c: Any) -> NativeValue:
    weights = c.pyapi.object_getattr_string(policy, "weights")
    native = c.unbox(WEIGHTS_TYPE, weights)
    c.pyapi.decref(weights)
    struct = numba_compat.build_struct(c.context, c.builder, policy_type, weights=native.value)
    return NativeValue(struct, is_error=native.is_error)


def _compile_forward(policy_type: PolicyType) -> Callable[..., np.ndarray]:
    """Return a compiled function from weights (size,) and an input sequence to the outputs."""
    widths = policy_type.layout.widths
    unit_count = sum(widths)
    activation = numba.njit(policy_type.activation.value)
    squash = policy_type.squash
    usage_message = policy_type.usage_message

    @numba.njit
    def forward(weights: np.ndarray, x: Any) -> np.ndarray:
        if len(x) != widths[0]:
            raise InvalidObjectiveError(usage_message)
        values = np.empty(unit_count)  # all layers, concatenated
        for i in range(widths[0]):
            values[i] = x[i]
        input_offset = 0  # in `values`
        weight_offset = 0  # in `weights`
        for depth in range(1, len(widths)):
            input_count = widths[depth - 1]
            output_count = widths[depth]
            for unit in range(output_count):
                value = weights[weight_offset + input_count * output_count + unit]
                for i in range(input_count):
                    value += (
                        weights[weight_offset + unit * input_count + i] * values[input_offset + i]
                    )
                if depth < len(widths) - 1:
                    value = activation(np, value)
                elif squash:
                    value = np.tanh(value)
                values[input_offset + input_count + unit] = value
            input_offset += input_count
            weight_offset += (input_count + 1) * output_count
        return values[input_offset:]

    return forward


@overload_method(PolicyType, "__call__")
def _build_call_overload(policy, x):  # type: ignore[no-untyped-def]  # Numba wants one signature for all three
    dimensions = x.ndim if isinstance(x, types.Array) else 1
    if dimensions not in (1, 2) or not isinstance(x, types.Array | types.UniTuple | types.List):
        raise TypingError(f"{policy.usage_message}; got {x}")
    forward = _compile_forward(policy)
    output_count = policy.layout.widths[-1]

    def predict_one(policy, x):  # type: ignore[no-untyped-def]
        return forward(policy.weights, x)

    def predict_rows(policy, x):  # type: ignore[no-untyped-def]
        outputs = np.empty((len(x), output_count))
        for row in range(len(x)):
            outputs[row] = forward(policy.weights, x[row])
        return outputs

    return predict_one if dimensions == 1 else predict_rows


@lower_builtin(PolicyType, PolicyType, types.Any)
def _lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Lower `policy(x)` to `__call__`, which Numba uses for typing but does not call itself."""
    method = context.typing_context.resolve_getattr(signature.args[0], "__call__")
    bound = method.get_call_type(context.typing_context, signature.args[1:], {})
    return context.get_function(method, bound)(builder, arguments)
