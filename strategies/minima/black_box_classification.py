"""Classify a point of a black-box function, whose precision and scales are unknown."""

import math
from dataclasses import replace

import numpy as np

from lowlands.strategies.local.coordinate_transform import CoordinateTransform
from lowlands.strategies.minima.classification import (
    LOSS_TOLERANCE,
    MAX_CLASSIFICATION_ROUNDS,
    LocalSearchResult,
    PointEvaluator,
)
from lowlands.strategies.minima.perturbation_test import PerturbationTest
from lowlands.strategies.numdiff.finite_differences import (
    INITIAL_STEP,
    TARGET_FIT_ERROR,
    DirectionalQuadraticFit,
)
from lowlands.strategies.numdiff.hessian import MAX_FULL_HESSIAN_SIZE, HessianEstimator
from lowlands.strategies.numdiff.quadratic_model import QuadraticModel
from lowlands.strategies.numdiff.standard_errors import compute_standard_errors

# Precision of a minimum's position, as a fraction of a line fit's step. Its square applies to the
# loss.
POSITION_TOLERANCE = 1e-3
MAX_NEWTON_STEPS = 4
MAX_CURVATURE_CHANGE = 0.2  # relative; after a larger change, the quadratic model is invalid
PLATEAU_LENGTH = 0.05  # in step scales; a loss that is constant over this distance is on a plateau
# Near a non-differentiable point every descent improves slightly. Once a descent moves less than
# this many step scales, the perturbation test decides.
STALL_DISTANCE = 1e-6
NOISE_THRESHOLD = 1e-13  # relative; a function whose repeated values differ by more is noisy


def estimate_initial_transform(
    start: np.ndarray, point_evaluator: PointEvaluator
) -> CoordinateTransform | None:
    """Estimate a coordinate transform for a finite-difference descent from the user's guess.

    A guess gives each parameter's magnitude, which need not be its scale, and one poor step can
    leave the narrow basin that contains the guess.
    """
    objective = point_evaluator.objective
    assert objective.function
    is_guess = any((start == guess).all() for guess in objective.search_space.guesses)
    if not is_guess or objective.function.has_gradient or objective.size > MAX_FULL_HESSIAN_SIZE:
        return None
    loss = float(point_evaluator.compute_losses(start[None])[0])
    if not loss < math.inf:
        return None
    result = LocalSearchResult("limit", loss, start)
    return create_hessian_estimator(result, point_evaluator).create_transform()


def create_hessian_estimator(
    result: LocalSearchResult, point_evaluator: PointEvaluator
) -> HessianEstimator:
    """Create an estimator with a quadratic fit along each axis at the point of `result`."""
    objective = point_evaluator.objective
    assert objective.function
    difference_point = objective.create_difference_point(
        result.weights, result.loss, point_evaluator.compute_losses
    )
    gradient = point_evaluator.compute_gradient if objective.function.has_gradient else None
    return HessianEstimator(difference_point, gradient)


def classify_black_box_point(
    result: LocalSearchResult, point_evaluator: PointEvaluator
) -> LocalSearchResult:
    """Descend from `result` while probing finds lower points, then classify the point."""
    is_stalled = False
    initial_magnitude = np.abs(result.weights).max()
    for round_index in range(MAX_CLASSIFICATION_ROUNDS):
        if not point_evaluator.is_noisy and point_evaluator.is_known(result):
            return result
        repeated_losses = point_evaluator.compute_losses(np.array([result.weights] * 2))
        max_deviation = np.abs(repeated_losses - result.loss).max()
        if point_evaluator.is_noisy or max_deviation > NOISE_THRESHOLD * abs(result.loss):
            result = replace(result, loss=float(repeated_losses[0]))
            return _run_noisy_descents(result, point_evaluator)
        classifier = _PointClassifier(result, point_evaluator, is_stalled)
        result, is_final = classifier.classify_point()
        if is_final or result.outcome != "converged":
            return result
        previous = classifier.difference_point
        distance_moved = np.abs((result.weights - previous.point) / previous.step_scale).max()
        is_stalled = round_index > 0 and distance_moved < STALL_DISTANCE
    is_bounded = point_evaluator.objective.traits.divergence_threshold == math.inf
    is_diverging = not is_bounded and np.abs(result.weights).max() > 2 * initial_magnitude
    return result.replace_outcome("diverged" if is_diverging else "stuck")


def _run_noisy_descents(
    result: LocalSearchResult, point_evaluator: PointEvaluator
) -> LocalSearchResult:
    """Descend with difference steps above the noise level, without confirming a minimum."""
    objective = point_evaluator.objective
    for _ in range(2 if math.isfinite(result.loss) else 0):
        difference_point = objective.create_difference_point(
            result.weights, result.loss, point_evaluator.compute_losses
        )
        transform = HessianEstimator(difference_point).create_transform()
        next_result = point_evaluator.continue_descent(result.weights, transform, as_before=True)
        result = next_result if math.isfinite(next_result.loss) else result
    return result.replace_outcome("noisy")


class _PointClassifier:
    """One round of classification at a point."""

    def __init__(
        self, result: LocalSearchResult, point_evaluator: PointEvaluator, is_stalled: bool
    ) -> None:
        self.point_evaluator = point_evaluator
        self.is_stalled = is_stalled
        self.estimator = create_hessian_estimator(result, point_evaluator)
        self.difference_point = self.estimator.difference_point
        gradient_norm = float(np.linalg.norm(self.estimator.estimate_gradient()))
        self.result = replace(result, gradient_norm=gradient_norm)

    def classify_point(self) -> tuple[LocalSearchResult, bool]:
        """Return (classified result, True), or (lower point to classify next, False)."""
        estimator = self.estimator
        result = self.result
        line_fits = [estimator.axis_fits[index] for index in estimator.free_indices]
        if any(map(_has_significant_slope, line_fits)) and (lower := self._continue_descent(None)):
            return lower, False
        if self._is_saddle(line_fits, line_fits):
            return result.replace_outcome("saddle"), True

        flat_indices = [index for index in estimator.free_indices if self._is_flat(index)]
        if flat_indices and self._has_joint_descent_direction(flat_indices):
            return result.replace_outcome("saddle"), True
        is_all_flat = len(flat_indices) == len(estimator.axis_fits)
        if flat_indices and (is_all_flat or not self._has_no_effect(flat_indices)):
            return result.replace_outcome("plateau"), True
        curved_indices = [index for index in estimator.free_indices if index not in flat_indices]
        if not estimator.is_active_set_stable():
            return self._run_perturbation_test(flat_indices)
        if not curved_indices:
            resolution = self.difference_point.noise_threshold
            moves = np.zeros((1, len(result.weights)))
            return self._build_minimum_result(result, resolution, moves, flat_indices), True

        if all(estimator.axis_fits[index].brackets_minimum for index in curved_indices):
            model = estimator.fit_quadratic_model(curved_indices)
            if lower := self._search_curved_valley(model, flat_indices):
                return lower, False
            has_correlation = model.correlation is not None
            if has_correlation and (refined := self._refine_with_newton(model, flat_indices)):
                return refined, len(refined.extent) > 0
            is_complete = len(model.fits) == len(curved_indices)
            has_slope = any(map(_has_significant_slope, model.fits))
            if has_slope and (lower := self._continue_descent(model if is_complete else None)):
                return lower, False
            if self._is_saddle(model.fits, line_fits):
                return result.replace_outcome("saddle"), True
            if model.is_rotated:
                return self._run_perturbation_test(flat_indices, model.directions[0])
        return self._run_perturbation_test(flat_indices)

    def _continue_descent(self, model: QuadraticModel | None) -> LocalSearchResult | None:
        """Descend in the fitted coordinates; return the result if it is lower, else None."""
        if self.is_stalled:
            return None
        transform = self.estimator.create_transform(model)
        next_result = self.point_evaluator.continue_descent(
            self.result.weights, transform, as_before=model is None
        )
        return next_result if self._is_significantly_lower(next_result) else None

    def _is_significantly_lower(self, result: LocalSearchResult) -> bool:
        return result.loss < self.result.loss - self.difference_point.noise_threshold

    def _search_curved_valley(
        self, model: QuadraticModel, flat_indices: list[int]
    ) -> LocalSearchResult | None:
        """Search far along the softest direction if its quadratic fit is weak or very short.

        The floor of a curved valley resembles a minimum when rounding hides its slope. Returns a
        lower result, or None.
        """
        if model.correlation is None or not model.is_rotated:
            return None
        softest_index = np.argmax([fit.step**2 / fit.curvature for fit in model.fits])
        fit = model.fits[softest_index]
        is_inaccurate = fit.relative_error > TARGET_FIT_ERROR
        is_weak = is_inaccurate and fit.curvature < 1e-6 * model.curvatures.max()
        if fit.step > INITIAL_STEP / 10 and not is_weak:
            return None
        test = PerturbationTest(self.result, self.estimator, self.point_evaluator, flat_indices)
        return test.search_valley(model.directions[softest_index])

    def _is_saddle(
        self, line_fits: list[DirectionalQuadraticFit], axis_fits: list[DirectionalQuadraticFit]
    ) -> bool:
        """Return whether a line falls on both sides by far more than `axis_fits` predict."""
        predicted_decrease = sum(
            fit.predicted_decrease for fit in axis_fits if fit.brackets_minimum
        )
        min_decrease = self.difference_point.noise_threshold + 10 * predicted_decrease
        central_fits = (fit for fit in line_fits if fit.is_central)
        return any(fit.loss_changes[[0, -1]].max() < -min_decrease for fit in central_fits)

    def _is_flat(self, index: int) -> bool:
        """Return whether the loss is constant over a long distance along axis `index`."""
        fit = self.estimator.axis_fits[index]
        difference_point = self.difference_point
        distance = PLATEAU_LENGTH
        tolerance = difference_point.noise_threshold
        if fit.is_smooth:  # at a large step, a plateau can resemble the minimum of a parabola
            is_bounded = np.isfinite(difference_point.bounds[:, index]).all()
            distance = 2 * PLATEAU_LENGTH if is_bounded else 0.4 * fit.step
            tolerance = 0.0
            if fit.step < PLATEAU_LENGTH:
                return False
        axis = difference_point.get_axis_direction(index)
        for direction in (axis, -axis):
            if difference_point.get_max_step(direction) >= distance:
                moves = np.outer([distance / 2, distance], direction)
                near_change, far_change = difference_point.compute_loss_changes(moves)
                if abs(far_change - near_change) <= tolerance and near_change <= tolerance:
                    return True
        return False

    def _has_joint_descent_direction(self, flat_indices: list[int]) -> bool:
        """Return whether flat parameters lower the loss jointly, as in x * y at 0."""
        if len(flat_indices) < 2:
            return False
        moves = np.zeros((4, len(self.result.weights)))
        moves[:, flat_indices] = self.point_evaluator.rng.standard_normal((4, len(flat_indices)))
        moves[2:] = moves[:2]
        moves[2:, flat_indices[::2]] *= -1
        moves *= PLATEAU_LENGTH / 10 * self.difference_point.step_scale
        loss_changes = np.maximum(
            self.difference_point.compute_loss_changes(moves),
            self.difference_point.compute_loss_changes(-moves),
        )
        return bool(loss_changes.min() < -self.difference_point.noise_threshold)

    def _has_no_effect(self, flat_indices: list[int]) -> bool:
        """Return whether the parameters `flat_indices` have no effect at other points either."""
        objective = self.point_evaluator.objective
        best_minimum = self.point_evaluator.get_best_minimum()
        reference_points = [
            self.result.weights,
            *objective.search_space.guesses,
            *([best_minimum.weights] if best_minimum else []),
        ]
        points = np.vstack([reference_points, objective.draw(self.point_evaluator.rng, 8)])
        changed = points.copy()
        changed[:, flat_indices] = np.roll(points[:, flat_indices], 1, axis=0)
        return all(
            len(set(self.point_evaluator.compute_losses(np.array(pair)).tolist())) == 1
            for pair in zip(points, changed, strict=True)
        )

    def _refine_with_newton(
        self, model: QuadraticModel, flat_indices: list[int]
    ) -> LocalSearchResult | None:
        """Take Newton steps; return the minimum, a lower point without an extent, or None."""
        estimator = self.estimator
        result = self.result
        difference_point = self.difference_point
        noise = difference_point.noise_threshold
        loss_increase = POSITION_TOLERANCE**2 * float(model.curvatures.min())
        resolution = noise + estimator.limit_loss_increase(loss_increase, LOSS_TOLERANCE)
        for _ in range(MAX_NEWTON_STEPS):
            move, predicted_decrease = model.compute_newton_step()
            noise = difference_point.noise_threshold
            is_converged = predicted_decrease <= noise + POSITION_TOLERANCE * (resolution - noise)
            point = difference_point.apply_displacements(move)
            loss = math.inf
            if not is_converged:
                loss = float(self.point_evaluator.compute_losses(point[None])[0])
            if not loss < result.loss:
                if predicted_decrease > resolution:
                    break
                norm = float(np.linalg.norm(estimator.estimate_gradient(model)))
                moves = model.conjugate_directions * math.sqrt(resolution)
                result = replace(result, gradient_norm=norm)
                return self._build_minimum_result(result, resolution, moves, flat_indices)
            result = LocalSearchResult("converged", loss, point)
            difference_point = difference_point.copy_at_point(point, result.loss)
            estimator.difference_point = difference_point
            pairs = zip(model.directions, model.fits, strict=True)
            line_fits = [
                difference_point.fit_quadratic(direction, fit.step) for direction, fit in pairs
            ]
            curvatures = model.curvatures
            model = replace(model, fits=line_fits)
            is_convex = all(fit.brackets_minimum for fit in line_fits)
            if (
                not is_convex
                or np.abs(model.curvatures / curvatures - 1).max() > MAX_CURVATURE_CHANGE
            ):
                break
        estimator.difference_point = self.difference_point
        return result if self._is_significantly_lower(result) else None

    def _run_perturbation_test(
        self, flat_indices: list[int], softest_direction: np.ndarray | None = None
    ) -> tuple[LocalSearchResult, bool]:
        test = PerturbationTest(self.result, self.estimator, self.point_evaluator, flat_indices)
        test_result = test.run(softest_direction)
        if test_result is None:
            return self.result.replace_outcome("stuck"), True
        if isinstance(test_result, LocalSearchResult):
            return test_result, False
        resolution, region, valley_indices = test_result
        indices = valley_indices + flat_indices
        return self._build_minimum_result(self.result, resolution, region[None], indices), True

    def _build_minimum_result(
        self,
        result: LocalSearchResult,
        resolution: float,
        moves: np.ndarray,
        valley_indices: list[int],
    ) -> LocalSearchResult:
        """Build a minimum's result. `moves` span the region with loss within `resolution`."""
        embed = self.point_evaluator.distance_metric.embed
        embedded_point = embed(result.weights)
        changes = np.array([embed(result.weights + move) - embedded_point for move in moves])
        extent = np.sqrt((changes**2).sum(0))
        if valley_indices:
            shifted_point = result.weights.copy()
            step_scale = self.difference_point.step_scale
            shifted_point[valley_indices] += INITIAL_STEP * step_scale[valley_indices]
            extent[embed(shifted_point) != embedded_point] = math.inf
        result = replace(result, resolution=resolution, extent=extent)
        best_minimum = self.point_evaluator.get_best_minimum()
        is_lowest = best_minimum is None or result.loss - resolution <= best_minimum.loss
        if is_lowest and self.point_evaluator.objective.traits.has_residuals:
            difference_point = self.difference_point.copy_at_point(result.weights, result.loss)
            compute_residuals = self.point_evaluator.compute_residuals
            errors = compute_standard_errors(difference_point, compute_residuals)
            return replace(result, standard_errors=errors)
        return result


def _has_significant_slope(fit: DirectionalQuadraticFit) -> bool:
    """Return whether the loss along `line_fit` decreases for more than one step."""
    return fit.is_smooth and abs(fit.slope) > 2 * max(fit.curvature, fit.error_bound)
