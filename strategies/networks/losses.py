"""The registry of losses. Each has a kernel of its name in `strategies/kernels/losses.py`.

A loss compares predictions p with targets y, both (rows, outputs). Its link function computes p
from the last layer's pre-activations z. As for activations, formulas take the array library as
`xp`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from lowlands.strategies.networks.activations import Array

Formula = Callable[[Any, Array, Array], Array]  # (xp, p, y)
Task = Literal["regression", "classification"]

MIN_PROBABILITY = 1e-15  # keeps the loss finite for a row whose class has probability 0
# Of the Poisson mean. Targets are scaled to mean 1, so no fit approaches it, and float32 does not
# overflow.
MAX_EXPONENT = 30.0


@dataclass(frozen=True)
class Link:
    """A link function, from the last layer's pre-activations to predictions."""

    apply: Callable[[Any, Array], Array]  # (xp, z); traced by the exports, like `Activation.value`
    # Whether the outputs jointly form one prediction. Adding a constant to all pre-activations then
    # has no effect, and the loss is not averaged over the outputs.
    is_joint: bool
    # (p, g): converts a derivative g with respect to p to one with respect to z.
    pullback: Callable[[Array, Array], Array]


def identity(xp: Any, z: Array) -> Array:
    return z


def softmax(xp: Any, z: Array) -> Array:
    exponentials = xp.exp(z - z.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def exponential(xp: Any, z: Array) -> Array:
    return xp.exp(z.clip(-80.0, MAX_EXPONENT))  # finite and positive, even in float32


def apply_tanh(xp: Any, z: Array) -> Array:
    return xp.tanh(z)


IDENTITY = Link(identity, is_joint=False, pullback=lambda p, g: g)
SOFTMAX = Link(
    softmax, is_joint=True, pullback=lambda p, g: p * (g - (p * g).sum(-1, keepdims=True))
)
EXPONENTIAL = Link(exponential, is_joint=False, pullback=lambda p, g: p * g)
TANH = Link(apply_tanh, is_joint=False, pullback=lambda p, g: (1 - p * p) * g)


@dataclass(frozen=True)
class Loss:
    """The definition of a loss, apart from its kernel. Instances compare by `name`."""

    name: str
    task: Task
    link: Link = field(compare=False, repr=False)
    row_losses: Formula = field(compare=False, repr=False)  # (rows,)
    # (rows, outputs): of a row's loss with respect to z, before any average over outputs.
    derivative: Formula = field(compare=False, repr=False)
    # (rows, outputs): the second derivative, or a larger value where Newton's step would overshoot.
    curvature: Formula = field(compare=False, repr=False)
    # (z, y) -> (networks, rows), for PyTorch tensors (networks, outputs, rows).
    torch: Callable[[Array, Array], Array] = field(compare=False, repr=False)
    is_sum_of_squares: bool = False
    # Whether targets must be non-negative, and so are never centred.
    has_count_targets: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return get_loss, (self.name,)


def _compute_huber_loss(error: Array) -> Array:
    """Return the Huber loss: quadratic up to an absolute `error` of 1, and linear above it."""
    clipped = error.clip(-1, 1)
    return clipped * (2 * error - clipped)


def _compute_poisson_deviance(xp: Any, p: Array, y: Array) -> Array:
    """Return the Poisson deviance 2 (y log(y / p) - y + p), where 0 log(0) is 0."""
    return 2 * (y * xp.log(xp.where(y > 0, y, 1) / p) - y + p)


def _compute_torch_deviance(z: Array, y: Array) -> Array:
    """Return the Poisson deviance as the kernel does, with exp linear above MAX_EXPONENT."""
    clipped = z.clamp(max=MAX_EXPONENT)
    mean = clipped.exp() * (1 + (z - clipped))
    return 2 * (y.xlogy(y) - y * z - y + mean).clamp(min=0).mean(1)


_TABLE = [
    Loss(
        "mse",
        "regression",
        IDENTITY,
        row_losses=lambda xp, p, y: ((p - y) ** 2).mean(-1),
        derivative=lambda xp, p, y: 2 * (p - y),
        curvature=lambda xp, p, y: xp.full_like(p, 2.0),
        torch=lambda z, y: ((z - y) ** 2).mean(1),
        is_sum_of_squares=True,
    ),
    Loss(
        "cross_entropy",
        "classification",
        SOFTMAX,
        row_losses=lambda xp, p, y: -xp.log(xp.maximum((p * y).sum(-1), MIN_PROBABILITY)),
        derivative=lambda xp, p, y: p - y,
        # Using the error where it exceeds the variance limits the step for a confidently wrong row.
        curvature=lambda xp, p, y: xp.maximum(p * (1 - p), xp.abs(p - y)),
        torch=lambda z, y: -(z.log_softmax(1) * y).sum(1),
    ),
    Loss(
        "huber",
        "regression",
        IDENTITY,
        row_losses=lambda xp, p, y: _compute_huber_loss(p - y).mean(-1),
        derivative=lambda xp, p, y: 2 * (p - y).clip(-1, 1),
        # The curvature of the quadratic majoriser, as in iteratively reweighted least squares.
        curvature=lambda xp, p, y: 2 / xp.maximum(xp.abs(p - y), 1),
        torch=lambda z, y: _compute_huber_loss(z - y).mean(1),
    ),
    Loss(
        "poisson",
        "regression",
        EXPONENTIAL,
        row_losses=lambda xp, p, y: _compute_poisson_deviance(xp, p, y).mean(-1),
        derivative=lambda xp, p, y: 2 * (p - y),
        # Using the target where it exceeds the mean limits the step for that row.
        curvature=lambda xp, p, y: 2 * xp.maximum(p, y),
        torch=_compute_torch_deviance,
        has_count_targets=True,
    ),
]
LOSSES = {loss.name: loss for loss in _TABLE}
# Only for a policy with tanh outputs. No search trains with it, so it has no kernel.
SQUASHED = Loss(
    "squashed",
    "regression",
    TANH,
    row_losses=LOSSES["mse"].row_losses,
    derivative=lambda xp, p, y: TANH.pullback(p, 2 * (p - y)),
    curvature=LOSSES["mse"].curvature,
    torch=lambda z, y: LOSSES["mse"].torch(z.tanh(), y),
)


def get_loss(name: str) -> Loss:
    """Return the loss called `name`, which is a key of LOSSES or "squashed"."""
    return SQUASHED if name == SQUASHED.name else LOSSES[name]


def get_default_loss(task: Task) -> Loss:
    """Return the default loss for `task`, which is its first loss in the registry."""
    return next(loss for loss in _TABLE if loss.task == task)
