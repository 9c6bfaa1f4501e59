"""The registry of activations.

Each has a kernel of its name in `strategies/kernels/activations.py`. Formulas take the array
library as `xp`, so this module imports none and `--help` can list the names.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Array = Any

# odd: f(-z) = -f(z). odd_about_half: f - 1/2 is odd. scale: f(c z) = c f(z) for c > 0.
Symmetry = Literal["odd", "odd_about_half", "scale", "none"]


@dataclass(frozen=True)
class Activation:
    """The definition of an activation, apart from its kernel. Instances compare by `name`."""

    name: str  # PyTorch uses its own function of this name if it has one, else `value`
    # (xp, z) -> a. The exports trace it, so it may use only operators and the ufuncs of `xp`.
    value: Callable[[Any, Array], Array] = field(compare=False, repr=False)
    # (xp, z, a).
    derivative: Callable[[Any, Array, Array], Array] = field(compare=False, repr=False)
    symmetry: Symmetry = "none"
    is_nonsmooth: bool = False
    saturates: bool = False  # whether it has a horizontal asymptote on both sides

    def __reduce__(self) -> tuple[Any, ...]:
        return get_activation, (self.name,)


def tanh(xp: Any, z: Array) -> Array:
    return xp.tanh(z)


def sigmoid(xp: Any, z: Array) -> Array:
    return 0.5 + 0.5 * xp.tanh(0.5 * z)


def relu(xp: Any, z: Array) -> Array:
    return xp.maximum(z, 0)


def softsign(xp: Any, z: Array) -> Array:
    return z / (1 + xp.abs(z))


def silu(xp: Any, z: Array) -> Array:
    return z * (0.5 + 0.5 * xp.tanh(0.5 * z))


def sine(xp: Any, z: Array) -> Array:
    return xp.sin(z)


_TABLE = [
    Activation(
        "tanh",
        tanh,
        derivative=lambda xp, z, a: 1 - a * a,
        symmetry="odd",
        saturates=True,
    ),
    Activation(
        "sigmoid",
        sigmoid,
        derivative=lambda xp, z, a: a * (1 - a),
        symmetry="odd_about_half",
        saturates=True,
    ),
    Activation(
        "relu",
        relu,
        derivative=lambda xp, z, a: xp.sign(a),
        symmetry="scale",
        is_nonsmooth=True,
    ),
    Activation(
        "softsign",
        softsign,
        derivative=lambda xp, z, a: (1 - xp.abs(a)) ** 2,
        symmetry="odd",
        saturates=True,
    ),
    Activation(
        "silu",
        silu,
        derivative=lambda xp, z, a: a + sigmoid(xp, z) * (1 - a),
    ),
]
ACTIVATIONS = {activation.name: activation for activation in _TABLE}
# Only for networks whose weights come from a linear solve. No search trains it, so it has no
# kernel.
SINE = Activation("sine", sine, lambda xp, z, a: xp.cos(z), "odd")


def get_activation(name: str) -> Activation:
    """Return the activation called `name`, which is a key of ACTIVATIONS or "sine"."""
    return SINE if name == SINE.name else ACTIVATIONS[name]
