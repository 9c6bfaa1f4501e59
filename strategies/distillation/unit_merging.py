"""Remove a hidden unit that the other units of its layer can approximate."""

from dataclasses import replace

import numpy as np

from lowlands.strategies.networks.ensemble import EnsembleComponent
from lowlands.strategies.networks.layout import Layout

RIDGE_PER_ROW = 1e-10  # keeps the system solvable when units are exact duplicates


def merge_redundant_unit(
    component: EnsembleComponent, x: np.ndarray, layer_index: int
) -> EnsembleComponent:
    """Remove the unit of hidden layer `layer_index` that adds the least error on `x`.

    `component` holds one network, and `x` is encoded. Removing a duplicate (up to sign), constant
    or unused unit adds no error.
    """
    activation, _ = component.network.activation_and_loss
    layers = component.network.layout.split_weights(component.weights[0])
    activations = component.features.transform_inputs(x)
    for layer in layers[: layer_index + 1]:
        activations = activation.value(np, activations @ layer[:, :-1].T + layer[:, -1])
    activations = np.column_stack([activations, np.ones(len(x))])
    # Row u of the inverse expresses unit u as a linear combination of the others, and its diagonal
    # entry gives the residual.
    ridge = RIDGE_PER_ROW * len(x) * np.eye(activations.shape[1])
    inverse = np.linalg.inv(activations.T @ activations + ridge)
    outgoing = layers[layer_index + 1]
    unit_index = int(((outgoing**2).sum(0) / np.abs(inverse.diagonal()))[:-1].argmin())
    coefficients = inverse[unit_index] / inverse[unit_index, unit_index]
    outgoing = outgoing - np.outer(outgoing[:, unit_index], coefficients)
    layers[layer_index] = np.delete(layers[layer_index], unit_index, axis=0)
    layers[layer_index + 1] = np.delete(outgoing, unit_index, axis=1)
    widths = tuple(width - (k == layer_index + 1) for k, width in enumerate(component.widths))
    return replace(component, widths=widths, weights=Layout(widths).join_layers(layers)[None])
