"""The distance between networks, modulo exactly the symmetries that preserve the loss."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from lowlands.strategies.minima.distance import DistanceMetric, get_projection_matrix
from lowlands.strategies.networks.network import Network

if TYPE_CHECKING:  # the analysis computes distances, and must not load the kernels
    from lowlands.strategies.objectives.base import Objective

MAX_SWEEPS = 8  # over the layers of a deep network; terminates a matching that would cycle
SKETCH_DIRECTIONS = 4  # per unit; few, so that comparing sketches is far cheaper than matching
NONSMOOTH_LOSS_TOLERANCE = 1e-5  # descents converge less precisely at non-differentiable points


def _solve_assignment(scores: np.ndarray) -> np.ndarray:
    """Return the assignment of a column to each row that maximises the sum of `scores`."""
    best_columns = scores.argmax(1)
    if len(set(best_columns.tolist())) == len(best_columns):
        return best_columns
    from scipy.optimize import linear_sum_assignment  # slow to import, and often not needed

    _, columns = linear_sum_assignment(np.nan_to_num(scores), maximize=True)
    return columns


def create_distance_metric(objective: "Objective") -> DistanceMetric:
    """Create the distance metric for `objective`."""
    if objective.network:
        return NetworkDistanceMetric(objective.network)
    return DistanceMetric(objective.search_space.embed_points)


class NetworkDistanceMetric(DistanceMetric):
    """The distance to the nearest symmetric copy, relative to the norm of the weights."""

    distance_tolerance = 1e-2  # weights are poorly determined along a network's flattest directions
    loss_tolerance = 1e-7
    loss_floor = 1e-5
    capture_radius = 0.1

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.layout = network.layout
        self._has_sigmoid_symmetry = network.has_offset_sign_symmetry
        self._has_scale_symmetry = network.has_scale_symmetry
        self._has_shift_symmetry = network.has_shift_symmetry
        self._has_sign_symmetry = network.has_sign_symmetry
        if self._has_sigmoid_symmetry or self._has_scale_symmetry or self._has_shift_symmetry:
            self.embed = self._to_canonical_form
        if network.is_nonsmooth or network.activation is None:
            self.loss_tolerance = NONSMOOTH_LOSS_TOLERANCE

    def _to_canonical_form(self, weights: np.ndarray) -> np.ndarray:
        """Remove all symmetries but permutations and changes of sign from (..., size) weights."""
        layers = self.layout.split_weights(self._shift_sigmoid_biases(weights, 0.5))
        for layer, next_layer in itertools.pairwise(layers if self._has_scale_symmetry else []):
            norms = np.linalg.norm(layer, axis=-1)
            layer /= np.where(norms > 0, norms, 1)[..., None]
            next_layer[..., :-1] *= norms[..., None, :]
        if self._has_shift_symmetry:
            layers[-1] -= layers[-1].mean(-2, keepdims=True)
        return self.layout.join_layers(layers)

    def _shift_sigmoid_biases(self, weights: np.ndarray, shift: float) -> np.ndarray:
        """Move `shift` of each sigmoid into the next biases, since sigmoid - 1/2 is odd."""
        if not self._has_sigmoid_symmetry:
            return weights
        weights = weights.copy()
        for indices in self.layout.layer_indices[1:]:
            weights[..., indices[:, -1]] += shift * weights[..., indices[:, :-1]].sum(-1)
        return weights

    def compute_scale(self, point: np.ndarray) -> float:
        return max(math.sqrt(point @ point), 1.0)

    def compute_scales(self, points: np.ndarray) -> np.ndarray:
        return np.maximum(np.sqrt(np.vecdot(points, points)), 1.0)

    def compute_sketch(self, points: np.ndarray) -> np.ndarray:
        """Project the first layer's units onto a few directions, ignoring sign and order."""
        layer_indices = self.layout.layer_indices[0]
        directions = get_projection_matrix(layer_indices.shape[1], SKETCH_DIRECTIONS)
        projections = np.abs(points[..., layer_indices] @ directions)
        projections.sort(axis=-2)
        return projections.reshape(*points.shape[:-1], -1)

    def is_within(self, a: np.ndarray, b: np.ndarray, radius: float) -> bool:
        """Test the unaligned distance first, because matching is slow with dead units."""
        is_close = math.sqrt((a - b) @ (a - b)) <= radius * self.compute_scale(a)
        return is_close or self.compute_embedded_distance(a, b) <= radius

    def align_weights(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a = self._shift_sigmoid_biases(a, 0.5)
        b = self._shift_sigmoid_biases(b, 0.5)
        return self._shift_sigmoid_biases(self._match_symmetry(a, b), -0.5)

    def _match_symmetry(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        reference_layers = self.layout.split_weights(a)
        aligned_layers = self.layout.split_weights(b)
        depth = len(reference_layers) - 1
        for sweep in range(MAX_SWEEPS if depth > 1 else 1):
            changed = False
            for k in range(depth):
                scores = reference_layers[k] @ aligned_layers[k].T
                # In the first sweep, the next layer has not been aligned yet.
                if sweep or k == depth - 1:
                    scores += reference_layers[k + 1][:, :-1].T @ aligned_layers[k + 1][:, :-1]
                best_scores = np.abs(scores) if self._has_sign_symmetry else scores
                permutation = _solve_assignment(best_scores)
                units = np.arange(len(permutation))
                is_flipped = (scores[units, permutation] < 0) & self._has_sign_symmetry
                signs = np.where(is_flipped, -1.0, 1.0)
                aligned_layers[k] = aligned_layers[k][permutation] * signs[:, None]
                aligned_layers[k + 1][:, :-1] = aligned_layers[k + 1][:, permutation] * signs
                changed = changed or bool((permutation != units).any() or (signs < 0).any())
            if sweep and not changed:
                break
        return self.layout.join_layers(aligned_layers)
