"""The objective of a saddle search: budgeted, in scaled coordinates, and with a Hessian.

Hessians are finite differences of the gradient if there is one, and otherwise of the loss.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowlands.strategies.common.records import Minimum
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local.coordinate_transform import CoordinateTransform
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.numdiff.finite_differences import SIGNIFICANCE_SIGMAS
from lowlands.strategies.numdiff.hessian import HessianEstimator
from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.objectives.black_box.function_wrapper import USER_CODE_ERRORS


class Stencil(NamedTuple):
    """A finite-difference scheme."""

    step: float  # in scaled coordinates; a power of two, so that it is added exactly
    error: float  # of an eigenvalue, relative to the largest


FORWARD_STENCIL = Stencil(2.0**-25, 2e-8)
CENTRAL_STENCIL = Stencil(2.0**-17, 1e-10)
FUNCTION_STENCIL = Stencil(2.0**-11, 1e-6)
# Keeps a network's curvatures above the error of forward differences.
MIN_FORWARD_STENCIL_DECAY = 1e-6
RELATIVE_ROUNDING_ERROR = 1e-15  # of a network's loss
# A step's second difference must be this many times a function's rounding noise.
MIN_SIGNAL_TO_NOISE = 3000
MAX_STEP = 2.0**-4
MAX_RELAXATION_ITERATIONS = 30

NETWORK_INITIAL_PROBE = 2.0**-8
PROBE_BATCH_SIZE = 4  # along a line, each twice as far as the previous one
MAX_PROBES = 64
# Change in log(growth of the loss per doubling) that marks the end of the power law.
POWER_LAW_TOLERANCE = 0.2
# Loss increase over one unit of an axis, relative to that at other axes' feature lengths.
MAX_STIFFNESS_RATIO = 100


class SecondOrderExpansion(NamedTuple):
    """The loss, gradient and Hessian at a point. The loss is infinite where it is undefined.

    A coordinate at an active bound has zero gradient and a large, decoupled curvature.
    """

    loss: float
    gradient: np.ndarray
    hessian: np.ndarray


def _create_undefined_expansion(size: int) -> SecondOrderExpansion:
    return SecondOrderExpansion(math.inf, np.zeros(size), np.eye(size))


def count_hessian_evaluations(objective: Objective) -> int:
    """Return the number of evaluations that one Hessian costs."""
    size = objective.size
    if objective.function and not objective.function.has_gradient:
        return size * size + 3 * size + 2
    return 2 * (1 + size * (1 if _select_stencil(objective) is FORWARD_STENCIL else 2))


def _select_stencil(objective: Objective) -> Stencil:
    if not objective.has_exact_gradients:
        return FUNCTION_STENCIL
    if objective.network and objective.network.decay >= MIN_FORWARD_STENCIL_DECAY:
        return FORWARD_STENCIL
    return CENTRAL_STENCIL


class ScaledObjective:
    """The loss around a minimum, at points z that represent the weights `z * scale`."""

    def __init__(self, context: Context, minimum: Minimum) -> None:
        objective = context.objective
        self.context = context
        self.objective = objective
        self.minimum_loss = minimum.loss
        self.scale = np.ones(objective.size)
        self.bounds = objective.bounds
        self._stencil = _select_stencil(objective)
        self._noise_std = 0.0
        self._curvatures = np.ones(objective.size)  # along each axis, at the minimum
        self._initial_probe = NETWORK_INITIAL_PROBE
        self._transform: CoordinateTransform | None = None
        self._hessian_cost = count_hessian_evaluations(objective)
        self._method = "lbfgs" if objective.traits.default_optimiser == "lbfgs" else "bfgs"
        if not objective.has_exact_gradients:
            self._fit_scales(minimum)
        self._set_steps()
        self.origin = minimum.weights / self.scale

    def _fit_scales(self, minimum: Minimum) -> None:
        """Set `scale` to the function's feature lengths, regardless of the bounds' width."""
        difference_point = self.objective.create_difference_point(
            minimum.weights, minimum.loss, self.context.losses
        )
        axis_fits = HessianEstimator(difference_point).axis_fits
        lengths = np.ones(len(difference_point.step_scale))
        loss_increases = []
        for index, fit in axis_fits.items():
            axis = difference_point.get_axis_direction(index)
            direction = max(axis, -axis, key=difference_point.get_max_step)
            length, increase = self._measure_feature_length(minimum.weights, direction, fit.step)
            lengths[index] = length
            if length < 1:
                loss_increases.append(increase)
        # At a bound the loss has linear and quadratic terms, so it follows no single power law.
        interior_indices = [index for index, fit in axis_fits.items() if fit.is_central]
        bound_indices = list(axis_fits.keys() - interior_indices)
        lengths[bound_indices] = lengths[interior_indices].max(initial=0.0) or 1.0
        steps = np.zeros(len(lengths))
        for index, fit in axis_fits.items():
            curvature = max(abs(fit.curvature), fit.error_bound) / fit.step**2
            if loss_increases and curvature < math.inf:
                max_length = math.sqrt(MAX_STIFFNESS_RATIO * max(loss_increases) / curvature)
                lengths[index] = min(lengths[index], max_length)
            lengths[index] = 2.0 ** round(math.log2(max(lengths[index], fit.step)))
            self._curvatures[index] = curvature * lengths[index] ** 2
            axis = difference_point.get_axis_direction(index)
            steps[index] = difference_point.choose_gradient_step(fit, axis) / lengths[index]
        probe_distances = [fit.step / lengths[index] for index, fit in axis_fits.items()]
        self._initial_probe = min(max([*probe_distances, MAX_STEP / 4]), 4 * MAX_STEP)
        self.scale = difference_point.step_scale * lengths
        self.bounds = None if self.bounds is None else self.bounds / self.scale
        self._transform = CoordinateTransform(self.scale, steps)
        self._noise_std = difference_point.noise_std

    def _measure_feature_length(
        self, start: np.ndarray, direction: np.ndarray, initial_length: float
    ) -> tuple[float, float]:
        """Return the fraction of `direction` that follows one power law, and the increase."""
        reference_growth = math.nan
        last_probe = initial_length, 0.0
        for probe_index in range(0, MAX_PROBES, PROBE_BATCH_SIZE):
            lengths = initial_length * 2.0 ** np.arange(probe_index, probe_index + PROBE_BATCH_SIZE)
            points = self.objective.clip(start + lengths[:, None] * direction)
            increases = self.context.losses(points) - self.minimum_loss
            for length, increase in zip(lengths, increases, strict=True):
                _, previous_increase = last_probe
                if not previous_increase < increase < math.inf and previous_increase:
                    return last_probe
                growth = math.log(increase / previous_increase) if previous_increase else math.nan
                if abs(growth - reference_growth) > POWER_LAW_TOLERANCE:
                    return last_probe
                reference_growth = growth if math.isnan(reference_growth) else reference_growth
                last_probe = float(length), (float(increase) if 0 < increase < math.inf else 0.0)
                if length >= 1:
                    return 1.0, last_probe[1]
        return last_probe

    def compute_initial_spacing(self, direction: np.ndarray) -> float:
        """Return a step from the minimum along the unit `direction` that crosses no ridge."""
        start = self.origin * self.scale
        length, _ = self._measure_feature_length(start, direction * self.scale, self._initial_probe)
        return length

    def measure_noise(self, point: np.ndarray, loss: float) -> None:
        """Adapt a function's difference steps to its rounding noise near `point`."""
        if not self.objective.has_exact_gradients:
            difference_point = self.objective.create_difference_point(
                point * self.scale, loss, self.context.losses
            )
            self._noise_std = difference_point.noise_std
            self._set_steps()

    def _set_steps(self) -> None:
        min_steps = np.sqrt(MIN_SIGNAL_TO_NOISE * self._noise_std / self._curvatures)
        self._steps = 2.0 ** np.ceil(np.log2(min_steps.clip(self._stencil.step, MAX_STEP)))
        # Offsets for the gradient differences, and factors that turn those into half the Hessian.
        axes = np.diag(self._steps)
        sides = [axes] if self._stencil is FORWARD_STENCIL else [axes, -axes]
        self._stencil_offsets = np.vstack([0 * self._steps, *sides])
        self._stencil_factors = 1 / (2 * len(sides) * self._steps[:, None])

    def get_loss_tolerance(self, loss: float) -> float:
        """Return the change near `loss` below which a difference may be rounding error."""
        return SIGNIFICANCE_SIGMAS * max(self._noise_std, RELATIVE_ROUNDING_ERROR * abs(loss))

    def get_curvature_tolerance(self, max_curvature: float) -> float:
        """Return the curvature that is indistinguishable from 0, given `max_curvature`."""
        noise_error = 4 * self._noise_std / self._steps.min() ** 2 if self._noise_std else 0.0
        return self._stencil.error * max_curvature + noise_error

    def clip_to_bounds(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest points within the bounds."""
        if self.bounds is None:
            return points
        return np.minimum(np.maximum(points, self.bounds[0]), self.bounds[1])

    def is_at_bound(self, point: np.ndarray) -> bool:
        """Return whether a non-fixed coordinate of `point` is at a bound."""
        if self.bounds is None:
            return False
        lower, upper = self.bounds
        return bool((((point == lower) | (point == upper)) & (lower < upper)).any())

    def compute_losses(self, points: np.ndarray) -> np.ndarray:
        """Return the losses (k,) of `points` (k, size); infinite where undefined."""
        return self.context.losses(self.clip_to_bounds(points) * self.scale)

    def relax_point(
        self, point: np.ndarray, normal: np.ndarray, proximal_weight: float, step: float
    ) -> np.ndarray:
        """Take a few descent steps from `point`, orthogonal to `normal`, with a proximal term."""
        context = self.context
        if len(point) == 1:
            return point
        iterations = min(MAX_RELAXATION_ITERATIONS, 2 * (len(point) - 1))
        optimiser = Optimiser(self._method, iterations, step)
        optimiser_state = optimiser.start(
            self.objective, point * self.scale, context.rng, transform=self._transform
        )
        optimiser_state.set_proximal_term(normal, max(proximal_weight, 1e-300))
        return context.run_auxiliary_optimiser(optimiser_state) / self.scale

    def create_final_optimiser(self, point: np.ndarray, step: np.ndarray) -> Optimiser:
        """Create an optimiser for `point` whose first step is no longer than `step`."""
        step_scale = self.objective.get_step_scale(point * self.scale)
        scaled_step = step if step_scale is None else step * self.scale / step_scale
        return Optimiser(self._method, step=max(math.sqrt(scaled_step @ scaled_step), 1e-12))

    def evaluate_expansion(
        self, point: np.ndarray, reduce_expansion: Callable[[SecondOrderExpansion], np.ndarray]
    ) -> np.ndarray:
        """Return `reduce_expansion` applied to the second-order expansion at `point`.

        A task checkpoint stores only that result, which is far smaller than the Hessian.
        """
        function = self.objective.function
        if function and not function.has_gradient:
            return reduce_expansion(self._compute_expansion(point, self._expand_from_losses))
        return self.context.charge_and_evaluate(
            lambda _: reduce_expansion(self._compute_expansion(point, self._expand_from_gradients)),
            point,
            self._hessian_cost,
        )

    def _compute_expansion(
        self, point: np.ndarray, expand: Callable[[np.ndarray, np.ndarray], SecondOrderExpansion]
    ) -> SecondOrderExpansion:
        """Compute the expansion at `point`, shifting the stencil inwards near a bound."""
        if self.bounds is None:
            expansion = expand(point, point)
        else:
            lower, upper = self.bounds
            margin = 2 * self._steps
            interior_point = np.minimum(np.maximum(point, lower + margin), upper - margin)
            expansion = expand(point, self.clip_to_bounds(interior_point))
            _, gradient, hessian = expansion
            is_active = ((point <= lower) & (gradient >= 0)) | ((point >= upper) & (gradient <= 0))
            if is_active.any():
                large_curvature = 2 * np.abs(hessian).sum(0).max() or 1.0
                gradient[is_active] = 0
                hessian[is_active] = 0
                hessian[:, is_active] = 0
                hessian[is_active, is_active] = large_curvature
        if math.isfinite(expansion.loss + np.vdot(expansion.hessian, expansion.hessian)):
            return expansion
        return _create_undefined_expansion(len(point))

    def _expand_from_gradients(self, point: np.ndarray, centre: np.ndarray) -> SecondOrderExpansion:
        size = len(point)
        points = centre + self._stencil_offsets
        points[0] = point
        if self._transform is None:
            losses, gradients = self.objective.compute_gradients(points)
        else:
            weights = self.clip_to_bounds(points) * self.scale
            try:
                losses, gradients = self.objective.compute_gradients(weights)
            except USER_CODE_ERRORS:
                return _create_undefined_expansion(size)
            gradients *= self.scale
        is_forward = self._stencil is FORWARD_STENCIL
        backward_gradients = gradients[0] if is_forward else gradients[size + 1 :]
        differences = gradients[1 : size + 1] - backward_gradients
        differences *= self._stencil_factors
        return SecondOrderExpansion(float(losses[0]), gradients[0], differences + differences.T)

    def _expand_from_losses(self, point: np.ndarray, centre: np.ndarray) -> SecondOrderExpansion:
        """Use fourth-order differences on the axes, and second-order ones off the diagonal."""
        size = len(point)
        steps = self._steps
        axes = np.diag(steps)
        moves = np.vstack([axes, -axes, 2 * axes, -2 * axes, np.zeros(size)])
        values = self.compute_losses(np.vstack([centre + moves, point]))
        forward, backward, far_forward, far_backward = values[:-2].reshape(4, size) - values[-2]
        gradient = (8 * (forward - backward) - (far_forward - far_backward)) / (12 * steps)
        second_differences = forward + backward
        hessian = np.diag((16 * second_differences - (far_forward + far_backward)) / 12)
        for k in range(1, size):
            diagonal_moves = axes[:k] + axes[k]
            points = centre + np.vstack([diagonal_moves, -diagonal_moves])
            loss_changes = self.compute_losses(points) - values[-2]
            pair_sums = loss_changes[:k] + loss_changes[k:]
            hessian[k, :k] = (pair_sums - second_differences[:k] - second_differences[k]) / 2
            hessian[:k, k] = hessian[k, :k]
        hessian /= np.outer(steps, steps)
        gradient = gradient + hessian @ (point - centre)
        return SecondOrderExpansion(float(values[-1]), gradient, hessian)
