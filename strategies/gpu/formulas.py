"""The activations and losses as Triton functions, shared by both gradient kernels.

Each works elementwise on a tensor of any shape, in float32 or float64. `NAME` is the key in
`networks.activations.ACTIVATIONS` or `networks.losses.LOSSES`.
"""

import math

import triton
import triton.language as tl

from lowlands.strategies.networks.losses import MAX_EXPONENT

LOG2_E = tl.constexpr(math.log2(math.e))
EXPONENT_LIMIT = tl.constexpr(MAX_EXPONENT)


@triton.jit
def compute_logistic(z: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Return 1 / (1 + exp(-SCALE z))."""
    if z.dtype == tl.float32:
        # Two hardware approximations, of error 2e-7, need a third of a division's instructions.
        root = tl.rsqrt(1.0 + tl.exp2(z * (-SCALE * LOG2_E)))
        value = root * root
    else:
        value = 1.0 / (1.0 + tl.exp(z * -SCALE))
    return value


@triton.jit
def apply_activation(z: tl.tensor, NAME: tl.constexpr) -> tl.tuple:
    """Return the activation of the pre-activations `z`, and its derivative."""
    if NAME == "tanh":
        value = 2.0 * compute_logistic(z, 2.0) - 1.0
        slope = 1.0 - value * value
    elif NAME == "sigmoid":
        value = compute_logistic(z, 1.0)
        slope = value - value * value
    elif NAME == "relu":
        value = tl.where(z <= 0, 0.0, z)
        slope = (value > 0).to(z.dtype)
    elif NAME == "softsign":
        inverse = 1.0 / (1.0 + tl.abs(z))
        value = z * inverse
        slope = inverse * inverse
    else:
        tl.static_assert(NAME == "silu", "this activation has no GPU formula")
        gate = compute_logistic(z, 1.0)
        value = z * gate
        slope = value + gate * (1.0 - value)
    return value, slope


@triton.jit
def compute_loss_term(
    z: tl.tensor, target: tl.tensor, log_normaliser: tl.tensor, NAME: tl.constexpr
) -> tl.tuple:
    """Return one output's term of a row's loss, and the loss's derivative by the output `z`.

    `log_normaliser` is the log-sum-exp of the row's outputs. Only cross-entropy reads it.
    """
    if NAME == "mse":
        value = (z - target) * (z - target)
        derivative = 2.0 * (z - target)
    elif NAME == "huber":
        clipped = tl.minimum(tl.maximum(z - target, -1.0), 1.0)
        value = clipped * (2.0 * (z - target) - clipped)
        derivative = 2.0 * clipped
    elif NAME == "poisson":
        # Above EXPONENT_LIMIT the mean follows its tangent, as in the CPU kernel.
        exponent = tl.minimum(z, EXPONENT_LIMIT)
        rate = tl.exp(exponent)
        log_target = tl.log(tl.where(target > 0, target, 1.0))
        deviance = 2.0 * (target * (log_target - z - 1.0) + rate * (1.0 + (z - exponent)))
        value = tl.where(deviance < 0, 0.0, deviance)
        derivative = 2.0 * (rate - target)
    else:
        tl.static_assert(NAME == "cross_entropy", "this loss has no GPU formula")
        value = target * (log_normaliser - z)
        derivative = tl.exp(z - log_normaliser) - target
    return value, derivative
