"""Classify the point where an optimiser stopped: a minimum, a saddle, a plateau and so on.

An optimiser stops when it finds no improving step, which also happens at a saddle, on a plateau,
and wherever its gradient is inaccurate. A point that is not a known minimum must therefore pass one
of two tests. Either its measured Hessian is positive definite and it minimises the quadratic model,
or descents from perturbed starts return to its loss and get no lower.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from lowlands.strategies.common.records import Minimum
from lowlands.strategies.local.coordinate_transform import CoordinateTransform
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.networks.network import Network
from lowlands.strategies.objectives.base import Objective

PERTURBATION_SCALE = 1e-3  # relative to each weight's magnitude, for networks
# A network's gradient is exact, so a norm this small relative to the loss proves stationarity.
GRADIENT_TOLERANCE = 1e-5
# Above this, the tolerance shrinks in proportion: with huge weights, any gradient is small relative
# to the loss.
LARGE_WEIGHT = 1e3
# Above this, an optimiser stops because rounding hides the decrease of its first step.
MAX_WEIGHT = 1e11
LOSS_TOLERANCE = 1e-9  # relative; how closely two descents agree on a minimum
NONSMOOTH_LOSS_TOLERANCE = 1e-6
MIN_RESOLUTION = 1e-14  # rounding error of a network's initial loss, which is near 1
DUPLICATE_UNIT_TOLERANCE = 1e-2  # units whose weights are this close are considered equal
TIE_TOLERANCE = 1e-5  # weights whose magnitudes are this close are considered tied
# Times TIE_TOLERANCE and the squared weight count: more ties than occur at random.
RANDOM_TIE_FACTOR = 4
# Of finding a lower point after a stop, before the outcome is "stuck".
MAX_CLASSIFICATION_ROUNDS = 6


@dataclass(frozen=True)
class LocalSearchResult:
    """The point where an optimiser stopped. Only "converged" still requires verification."""

    outcome: str
    loss: float
    weights: np.ndarray
    gradient_norm: float = math.nan
    resolution: float = 0.0
    extent: np.ndarray = field(default_factory=lambda: np.empty(0))
    standard_errors: np.ndarray = field(default_factory=lambda: np.empty(0))

    def replace_outcome(self, outcome: str) -> "LocalSearchResult":
        """Return a copy with a different `outcome`."""
        return replace(self, outcome=outcome)

    def to_minimum(self) -> Minimum:
        """Convert the result to an entry for a list of minima."""
        precision_fields = self.resolution, self.extent, self.standard_errors
        return Minimum(self.loss, self.gradient_norm, self.weights.copy(), *precision_fields)


class Contraction(NamedTuple):
    """Evidence that a population converged on a point from all sides with nothing lower.

    This confirms a minimum even at a non-differentiable point, where finite differences and
    descents are inconclusive.
    """

    region: np.ndarray  # (size,) how far from the point the minimum may lie
    resolution: float

    def confirm_minimum(
        self, start: np.ndarray, result: LocalSearchResult, distance_metric: DistanceMetric
    ) -> LocalSearchResult:
        """Mark an inconclusive `result` as converged if it is within `region` of `start`."""
        is_in_region = (np.abs(result.weights - start) <= self.region).all()
        if result.outcome not in ("limit", "stuck") or not is_in_region:
            return result
        extent = np.abs(distance_metric.embed(start + self.region) - distance_metric.embed(start))
        return replace(result, outcome="converged", resolution=self.resolution, extent=extent)


class PointEvaluator(Protocol):
    """The budgeted operations that classification may use."""

    objective: Objective
    distance_metric: DistanceMetric
    rng: np.random.Generator

    @property
    def is_noisy(self) -> bool:
        """Whether the loss is known to vary between calls."""

    def compute_losses(self, points: np.ndarray) -> np.ndarray:
        """Return the losses (k,) of `points` (k, size); infinite where undefined."""

    def compute_residuals(self, points: np.ndarray) -> np.ndarray:
        """Return the (k, m) residuals of a curve fit at `points`."""

    def get_best_minimum(self) -> Minimum | None:
        """Return the run's best minimum, if any."""

    def compute_gradient(self, point: np.ndarray) -> np.ndarray:
        """Return the objective's analytic gradient at `point`."""

    def continue_descent(
        self, start: np.ndarray, transform: CoordinateTransform | None, *, as_before: bool
    ) -> LocalSearchResult:
        """Run an unlogged descent, with the same optimiser if `as_before`, else the best."""

    def is_known(self, result: LocalSearchResult) -> bool:
        """Return whether `result` is a minimum that the run has already found."""


def classify_network_point(
    result: LocalSearchResult, point_evaluator: PointEvaluator, has_moved: bool
) -> LocalSearchResult:
    """Classify `result` for an objective with an exact gradient and weights of order 1."""
    generator = iter_classification_descents(result, point_evaluator, has_moved)
    try:
        start = next(generator)
        while True:
            start = generator.send(point_evaluator.continue_descent(start, None, as_before=False))
    except StopIteration as finished:
        return finished.value


def iter_classification_descents(
    result: LocalSearchResult, point_evaluator: PointEvaluator, has_moved: bool
) -> Generator[np.ndarray, LocalSearchResult, LocalSearchResult]:
    """Run `classify_network_point` as a generator, so that a GPU can batch the descents.

    The generator yields the start of each required descent, is sent that descent's result, and
    returns the classified result.
    """
    if point_evaluator.is_noisy:
        return result.replace_outcome("noisy")
    if np.abs(result.weights).max() > MAX_WEIGHT:
        return result.replace_outcome("diverged")
    network = point_evaluator.objective.network
    is_nonsmooth = network and network.is_nonsmooth
    relative_tolerance = NONSMOOTH_LOSS_TOLERANCE if is_nonsmooth else LOSS_TOLERANCE
    for _ in range(MAX_CLASSIFICATION_ROUNDS):
        result = replace(result, resolution=relative_tolerance * abs(result.loss) + MIN_RESOLUTION)
        if math.isnan(result.gradient_norm):
            gradient = point_evaluator.compute_gradient(result.weights)
            result = replace(result, gradient_norm=float(np.linalg.norm(gradient)))
        probes = _build_divergence_probes(network, result.weights)
        max_plateau_loss = result.loss * (1 + LOSS_TOLERANCE) + 1e-15
        if len(probes) and point_evaluator.compute_losses(probes).min() <= max_plateau_loss:
            return result.replace_outcome("diverged")
        weight_scale = max(float(np.abs(result.weights).max()) / LARGE_WEIGHT, 1.0)
        loss_scale = max(abs(result.loss), 1e-2)
        is_stationary = result.gradient_norm * weight_scale <= GRADIENT_TOLERANCE * loss_scale
        is_regular = is_stationary and has_moved and not _is_degenerate(network, result.weights)
        if is_regular or point_evaluator.is_known(result):
            return result
        perturbation = PERTURBATION_SCALE * np.maximum(np.abs(result.weights), 0.1)
        perturbation *= point_evaluator.rng.standard_normal(len(perturbation))
        perturbed_result = yield result.weights + perturbation
        if perturbed_result.loss >= result.loss - result.resolution:
            return result
        if is_stationary:
            return result.replace_outcome("saddle")
        if perturbed_result.outcome != "converged":
            return perturbed_result
        result = perturbed_result
    return result.replace_outcome("stuck")


def _build_divergence_probes(network: Network | None, weights: np.ndarray) -> np.ndarray:
    """Return points that raise the loss at a true minimum, but not on a divergent plateau.

    Each doubles the weights of one saturating unit (only without decay), or the logits of a
    softmax.
    """
    groups: list[np.ndarray] = []
    if network and not network.decay and network.activation and network.activation.saturates:
        groups += [unit for layer in network.layout.layer_indices[:-1] for unit in layer]
    if network and network.has_shift_symmetry:
        groups.append(network.layout.layer_indices[-1].ravel())
    points = np.tile(weights, (len(groups), 1))
    for point, group in zip(points, groups, strict=True):
        point[group] *= 2
    return points


def _is_degenerate(network: Network | None, weights: np.ndarray) -> bool:
    """Return whether `weights` may be a saddle because the descent never broke a symmetry."""
    # If the weights share a symmetry of the data, many have equal magnitudes or are 0.
    magnitudes = np.sort(np.abs(weights))
    if network is None and (magnitudes[1:] == magnitudes[:-1]).any():
        return True
    tie_count = np.count_nonzero(magnitudes[1:] - magnitudes[:-1] < TIE_TOLERANCE)
    tie_count += magnitudes[0] < TIE_TOLERANCE
    if tie_count > RANDOM_TIE_FACTOR * TIE_TOLERANCE * len(magnitudes) ** 2 + 1:
        return True
    if network is None:
        return False
    if not network.decay:  # a unit may be saturated
        return True
    for layer_indices in network.layout.layer_indices[:-1]:
        units = weights[layer_indices]
        products = np.abs(units @ units.T)
        squared_norms = products.diagonal()
        # To the nearer of +unit and -unit.
        squared_distances = squared_norms[:, None] + squared_norms - 2 * products
        close_pair_count = np.count_nonzero(squared_distances < DUPLICATE_UNIT_TOLERANCE**2)
        if squared_norms.min() < DUPLICATE_UNIT_TOLERANCE**2 or close_pair_count > len(units):
            return True
    return False
