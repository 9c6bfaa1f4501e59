"""The layout of a network's layers in its flat weight vector."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Consecutive layers, each as its row-major matrix (outputs, inputs) and then its biases."""

    widths: tuple[int, ...]  # inputs, hidden layers, outputs

    @cached_property
    def size(self) -> int:
        """The number of weights, biases included."""
        return sum((a + 1) * b for a, b in itertools.pairwise(self.widths))

    @property
    def hidden(self) -> tuple[int, ...]:
        """The widths of the hidden layers."""
        return self.widths[1:-1]

    @cached_property
    def layer_indices(self) -> list[np.ndarray]:
        """For each layer, the flat indices of its (outputs, inputs + 1) matrix, biases last."""
        layer_indices = []
        offset = 0
        for input_count, output_count in itertools.pairwise(self.widths):
            flat_indices = offset + np.arange((input_count + 1) * output_count)
            matrix = flat_indices[:-output_count].reshape(-1, input_count)
            layer_indices.append(np.column_stack([matrix, flat_indices[-output_count:]]))
            offset += len(flat_indices)
        return layer_indices

    @cached_property
    def initial_stds(self) -> np.ndarray:
        """Standard deviations (size,) of 1 / sqrt(fan-in), which preserve the inputs' variance."""
        shapes = [indices.shape for indices in self.layer_indices]
        return self.join_layers([np.full(shape, (shape[1] - 1) ** -0.5) for shape in shapes])

    def split_weights(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return copies of the layers' matrices, each with its biases as the last column.

        `weights` is (size,), or (k, size) for k networks.
        """
        return [weights.take(indices, -1) for indices in self.layer_indices]

    def join_layers(self, layers: list[np.ndarray]) -> np.ndarray:
        """Return the flat weights of `layers`; the inverse of `split_weights`."""
        weights = np.empty((*layers[0].shape[:-2], self.size))
        for indices, layer in zip(self.layer_indices, layers, strict=True):
            weights[..., indices] = layer
        return weights
