"""Finite-difference Hessian estimation: along each axis first, and then the cross terms."""

import math

import numpy as np

from lowlands.strategies.local.coordinate_transform import CoordinateTransform
from lowlands.strategies.numdiff import cross_terms, preconditioning
from lowlands.strategies.numdiff.finite_differences import INITIAL_STEP, FiniteDifferencePoint
from lowlands.strategies.numdiff.gradient_check import GradientFunction, check_gradient
from lowlands.strategies.numdiff.quadratic_model import MIN_RESOLVED_EIGENVALUE, QuadraticModel

MAX_STIFFNESS_RATIO = 1e8  # times the softest axis's loss change, which a stiffer axis would swamp
ZERO_LOSS_FACTOR = 1e6  # times the predicted decrease along the axes, which a narrow valley exceeds
MAX_ROTATIONS = 3  # each resolves a condition number of about 1e6
MAX_FULL_HESSIAN_SIZE = 40  # parameters for which size ** 2 evaluations are acceptable
MAX_GRADIENT_HESSIAN_SIZE = 400  # parameters for which `size` gradients are acceptable
MIN_SEPARABILITY_TEST_SIZE = 6  # for fewer parameters, the full Hessian costs little more
MAX_SEPARABLE_SIZE = 1000  # above this, even a diagonal Hessian is too large for a dense matrix


class HessianEstimator:
    """Fits quadratics along every parameter that is not fixed by its bounds.

    `gradient_function` is the user's gradient, if any. With `limit_cost`, a Hessian that would cost
    more than a few descents is not estimated.
    """

    def __init__(
        self,
        difference_point: FiniteDifferencePoint,
        gradient_function: GradientFunction | None = None,
        limit_cost: bool = True,
    ) -> None:
        self.difference_point = difference_point
        self._limit_cost = limit_cost
        self._gradient_function = gradient_function
        lower, upper = difference_point.bounds
        unfixed_indices = np.flatnonzero(lower < upper).tolist()
        self.axis_fits = {
            index: difference_point.find_best_fit(difference_point.get_axis_direction(index))
            for index in unfixed_indices
        }
        self._refit_stiff_axes()
        self.free_indices = [index for index in unfixed_indices if not self._is_bound_active(index)]
        if gradient_function:
            check_gradient(gradient_function, difference_point, self.axis_fits)

    def _refit_stiff_axes(self) -> None:
        """Refit stiff axes with shorter steps.

        An exact quadratic fits at any step, so a step may be far longer than its parameter's scale.
        """
        curvatures = {
            i: fit.curvature
            for i, fit in self.axis_fits.items()
            if fit.is_smooth and fit.curvature > 0
        }
        changes = [fit.term_magnitude for fit in self.axis_fits.values() if fit.is_smooth]
        point = self.difference_point
        target_change = max(min(changes, default=0.0), INITIAL_STEP**2 * abs(point.loss))
        for index, curvature in curvatures.items():
            if curvature > MAX_STIFFNESS_RATIO * target_change:
                step = self.axis_fits[index].step * math.sqrt(target_change / curvature)
                fit = point.find_best_fit(point.get_axis_direction(index), step)
                if fit.is_smooth:
                    self.axis_fits[index] = fit

    def _is_bound_active(self, index: int) -> bool:
        """Return whether parameter `index` is at a bound, and the loss increases away from it."""
        fit = self.axis_fits[index]
        if fit.is_central or not fit.is_smooth:
            return False
        inward = math.copysign(1, fit.offsets[0])
        point = self.difference_point
        bound_distance = point.get_max_step(-inward * point.get_axis_direction(index)) / fit.step
        slope = inward * fit.slope
        return slope > 3 * fit.error_bound and slope * bound_distance <= point.noise_threshold

    def limit_loss_increase(self, loss_increase: float, max_fraction: float) -> float:
        """Return `loss_increase`, capped at `max_fraction` of the loss unless that is nearly 0.

        Steps follow the step scale, which may be far too large for an unbounded parameter.
        """
        predicted_decrease = sum(
            fit.predicted_decrease for fit in self.axis_fits.values() if fit.brackets_minimum
        )
        point = self.difference_point
        if abs(point.loss) <= ZERO_LOSS_FACTOR * (predicted_decrease + point.noise_threshold):
            return loss_increase
        return min(loss_increase, max_fraction * abs(point.loss))

    def is_active_set_stable(self) -> bool:
        """Return whether the loss increases additively when all active bounds are left together.

        It does not where a non-smooth ridge descends from a corner of the bounds.
        """
        active_indices = sorted(self.axis_fits.keys() - self.free_indices)
        if len(active_indices) < 2:
            return True
        point = self.difference_point
        fits = [self.axis_fits[index] for index in active_indices]
        displacement = np.zeros(len(point.point))
        displacement[active_indices] = [fit.offsets[0] * fit.step for fit in fits]
        separate_increase = sum(fit.loss_changes[0] for fit in fits)
        joint_increase = point.compute_loss_changes(displacement[None] * point.step_scale)[0]
        return bool(joint_increase > 0.9 * separate_increase)

    def estimate_gradient(self, model: QuadraticModel | None = None) -> np.ndarray:
        """Return the gradient in the user's units, with 0 for parameters that are not free."""
        gradient = np.zeros(len(self.difference_point.point))
        if self._gradient_function:
            user_gradient = self._gradient_function(self.difference_point.point)
            gradient[self.free_indices] = user_gradient[self.free_indices]
        elif model and model.fits:
            slopes = [fit.slope for fit in model.fits]
            scales = self.difference_point.step_scale[self.free_indices]
            scaled = model.displacements[:, self.free_indices] / scales
            lengths = np.abs(scaled).max(1)
            solution = np.linalg.lstsq(scaled / lengths[:, None], slopes / lengths, rcond=0)[0]
            gradient[self.free_indices] = solution / scales
        else:
            for index in self.free_indices:
                fit = self.axis_fits[index]
                gradient[index] = fit.slope / (fit.step * self.difference_point.step_scale[index])
        lower, upper = self.difference_point.bounds
        gradient[self.difference_point.point == np.where(gradient > 0, lower, upper)] = 0
        return gradient

    def fit_quadratic_model(self, indices: list[int]) -> QuadraticModel:
        """Fit a quadratic model of the parameters `indices`, whose fits must bracket a minimum.

        The directions are rotated until all eigenvalues are resolved. If that fails, the model's
        `correlation` is None and its `fits` show the cause: one has a significant slope, has
        negative curvature, or is not smooth.
        """
        model = self._build_axis_model(indices)
        for _ in range(MAX_ROTATIONS):
            correlation = self._estimate_correlation(model)
            if correlation is None:
                break
            eigenvalues, eigenvectors = np.linalg.eigh(correlation)
            if eigenvalues[0] > MIN_RESOLVED_EIGENVALUE:
                return QuadraticModel(model.directions, model.fits, correlation)
            model = model.rotate(self.difference_point, eigenvalues, eigenvectors)
            if not all(fit.brackets_minimum for fit in model.fits):
                break
        return model

    def _build_axis_model(self, indices: list[int]) -> QuadraticModel:
        directions = np.array(
            [self.difference_point.get_axis_direction(index) for index in indices]
        )
        return QuadraticModel(directions, [self.axis_fits[index] for index in indices], None)

    def estimate_eigenvalues(self, indices: list[int]) -> list[float]:
        """Return the Hessian's eigenvalues for the parameters `indices`, in the user's units.

        Their error is a fraction of the largest eigenvalue.
        """
        model = self._build_axis_model(indices)
        if (correlation := self._estimate_correlation(model)) is None:
            return []
        sqrt_curvatures = np.sqrt(2 * model.curvatures) / model.displacements.sum(1)
        return np.linalg.eigvalsh(correlation * np.outer(sqrt_curvatures, sqrt_curvatures)).tolist()

    def _estimate_correlation(self, model: QuadraticModel) -> np.ndarray | None:
        """Return the unit-diagonal Hessian, or None if it is too costly or needs invalid points."""
        point = self.difference_point
        direction_count = len(model.fits)
        max_size = MAX_GRADIENT_HESSIAN_SIZE if self._gradient_function else MAX_SEPARABLE_SIZE
        if not cross_terms.is_stencil_within_bounds(point, model) or direction_count > max_size:
            return None
        if self._gradient_function:
            hessian = cross_terms.compute_hessian_from_gradients(
                point, model, self._gradient_function, self.free_indices
            )
        elif direction_count >= MIN_SEPARABILITY_TEST_SIZE and cross_terms.is_separable(
            point, model
        ):
            return np.eye(direction_count)
        elif direction_count > MAX_FULL_HESSIAN_SIZE and self._limit_cost:
            return None
        else:
            hessian = cross_terms.compute_hessian_from_losses(point, model)
        if not np.isfinite(hessian).all():
            return None
        sqrt_curvatures = np.sqrt(model.curvatures)
        return hessian / np.outer(sqrt_curvatures, sqrt_curvatures)

    def create_transform(self, model: QuadraticModel | None = None) -> CoordinateTransform:
        """Create coordinates for a descent from this point, with nearly isotropic curvature.

        They follow the directions of `model` if it is given, and otherwise the axes.
        """
        if model is None:
            return preconditioning.create_axis_transform(self.difference_point, self.axis_fits)
        return preconditioning.create_rotated_transform(self.difference_point, model)
