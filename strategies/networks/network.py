"""A network's architecture and loss, which give a flat weight vector its meaning."""

from dataclasses import dataclass, replace

import numpy as np

from lowlands.strategies.networks.activations import Activation
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.networks.losses import Loss


@dataclass(frozen=True)
class Network:
    """Dense layers with one activation between them, a loss, and weight decay.

    `activation` or `loss` is None for a user's network that uses one outside the registries.
    Operations that need no formula, such as aligning units, still work.
    """

    layout: Layout
    activation: Activation | None
    loss: Loss | None
    decay: float = 0.0  # times the sum of the squared weights

    def replace_hidden_widths(self, hidden: tuple[int, ...]) -> "Network":
        """Return a copy of the network with the hidden layer widths `hidden`."""
        inputs, *_, outputs = self.layout.widths
        return replace(self, layout=Layout((inputs, *hidden, outputs)))

    @property
    def activation_and_loss(self) -> tuple[Activation, Loss]:
        """The activation and the loss, neither of which may be None."""
        assert self.activation
        assert self.loss
        return self.activation, self.loss

    @property
    def averaged_output_count(self) -> int:
        """The number of outputs over which a row's loss is averaged."""
        return 1 if self.activation_and_loss[1].link.is_joint else self.layout.widths[-1]

    @property
    def is_nonsmooth(self) -> bool:
        """Whether the gradient has discontinuities."""
        return bool(self.activation and self.activation.is_nonsmooth)

    # Symmetries other than permutation of a layer's units. Weight decay breaks all but sign flips.

    def _has_symmetry(self, symmetry: str) -> bool:
        return self.activation is not None and self.activation.symmetry == symmetry

    @property
    def has_offset_sign_symmetry(self) -> bool:
        """Whether a unit can change sign if the next layer's biases compensate."""
        return self._has_symmetry("odd_about_half") and not self.decay

    @property
    def has_sign_symmetry(self) -> bool:
        """Whether a unit's incoming and outgoing weights can change sign together."""
        return self._has_symmetry("odd") or self.has_offset_sign_symmetry

    @property
    def has_scale_symmetry(self) -> bool:
        """Whether a unit's incoming weights can be scaled by c and its outgoing ones by 1 / c."""
        return self._has_symmetry("scale") and not self.decay

    @property
    def has_shift_symmetry(self) -> bool:
        """Whether adding one vector to the weights of all outputs leaves the loss unchanged."""
        return bool(self.loss and self.loss.link.is_joint) and not self.decay

    def predict(self, weights: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the values or class probabilities (rows, outputs) for `x` (rows, inputs)."""
        activation, loss = self.activation_and_loss
        for depth, layer in enumerate(self.layout.split_weights(weights)):
            units = activation.value(np, x) if depth else x
            x = units @ layer[:, :-1].T + layer[:, -1]
        return loss.link.apply(np, x)
