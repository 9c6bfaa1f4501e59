"""Detect an MLP in a user's PyTorch module, to use its symmetries and unit operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lowlands.strategies.networks.activations import ACTIVATIONS
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.networks.losses import LOSSES, Loss
from lowlands.strategies.networks.network import Network

if TYPE_CHECKING:
    from lowlands.strategies.objectives.autodiff.torch import ModuleObjective

_NO_OP_LAYERS = ("dropout", "identity", "flatten")  # in eval mode
# Activations that are not in `ACTIVATIONS`. They are elementwise, so units can be permuted.
_ELEMENTWISE_ACTIVATIONS = ("gelu", "elu", "selu", "softplus", "leakyrelu", "mish")


def _get_type_name(value: Any) -> str:
    return type(value).__name__.lower()


def infer_network(module: Any, loss_fn: Callable[..., Any], decay: float) -> Network | None:
    """Return the network of `module`, or None if it is not a supported MLP.

    An MLP is a Sequential of trainable Linear layers with one type of activation between them.
    """
    if _get_type_name(module) != "sequential":
        return None
    layers = [layer for layer in module if _get_type_name(layer) not in _NO_OP_LAYERS]
    linear_layers = layers[::2]
    activation_names = {_get_type_name(layer) for layer in layers[1:-1:2]}
    if len(activation_names) != 1 or any(
        _get_type_name(layer) != "linear" or layer.bias is None for layer in linear_layers
    ):
        return None
    (activation,) = activation_names
    layout = Layout(
        (linear_layers[0].in_features, *(layer.out_features for layer in linear_layers))
    )
    size = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    if layout.size != size or activation not in (*ACTIVATIONS, *_ELEMENTWISE_ACTIVATIONS):
        return None
    loss = _infer_loss(loss_fn) if layers[-1] is linear_layers[-1] else None
    return Network(layout, ACTIVATIONS.get(activation), loss, decay)


def _infer_loss(loss_fn: Callable[..., Any]) -> Loss | None:
    """Return the built-in loss with the name of the class or function `loss_fn`, or None."""
    name = (
        getattr(loss_fn, "__name__", _get_type_name(loss_fn)).replace("_", "").removesuffix("loss")
    )
    return next((loss for loss in LOSSES.values() if loss.name.replace("_", "") == name), None)


@dataclass
class SampledRows:
    """A sample of the training rows, in the layout that the unit operators require."""

    row_count: int
    sample: tuple[np.ndarray, np.ndarray]
    sample_weights: np.ndarray | None = None


def get_network_rows(objective: "ModuleObjective") -> tuple[np.ndarray, np.ndarray] | None:
    """Return the inputs and targets, if the built-in formulas give the module's loss on them."""
    network = objective.network
    x = objective.module_loss.x
    y = objective.module_loss.y
    if not (network and network.activation and network.loss) or y is None or x.ndim != 2:
        return None
    output_count = network.layout.widths[-1]
    if network.loss.task == "classification" and y.ndim == 1:
        y = 1.0 * (y[:, None] == np.arange(output_count))
    if y.shape != (len(x), output_count):
        return None
    (weights,) = objective.draw(np.random.default_rng(0), 1)
    data_loss = network.loss.row_losses(np, network.predict(weights, x), y).mean()
    expected_loss = data_loss + network.decay * weights @ weights
    if not np.isclose(expected_loss, objective.compute_losses(weights[None])[0], rtol=1e-9, atol=0):
        return None
    return x, y


def sample_rows(x: np.ndarray, y: np.ndarray) -> SampledRows:
    """Return the sample of the inputs `x` and targets `y` that the operators use."""
    # Imported late, because it loads the kernels.
    from lowlands.strategies.objectives.base import SAMPLE_ROWS

    indices = np.random.default_rng(0).permutation(len(x))[:SAMPLE_ROWS]
    inputs = np.vstack([x[indices].T, np.ones(len(indices))])
    return SampledRows(len(x), (inputs, y[indices].T.astype(float)))
