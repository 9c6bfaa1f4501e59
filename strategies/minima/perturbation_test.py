"""Test a point that has no positive definite model: perturbed descents must return to it."""

import math
from typing import NamedTuple

import numpy as np

from lowlands.strategies.minima.classification import LocalSearchResult, PointEvaluator
from lowlands.strategies.numdiff.finite_differences import INITIAL_STEP
from lowlands.strategies.numdiff.hessian import HessianEstimator

PERTURBATION_STEPS = 32  # size of a perturbation, in steps of the axis's line fit
MAX_PERTURBATION = 0.25  # in step scales
# Tried in order, since a large perturbation may leave the basin.
PERTURBATION_SCALES = (1.0, 2.0**-10, 2.0**-20)
# In step scales; the loss must not decrease over this distance along a valley.
VALLEY_SEARCH_DISTANCE = 0.2
# A descent locates a quadratic minimum to about 1e-6 of a line fit's step, and its loss to the
# square of that. At a non-differentiable point the precision is the finite-difference step, which
# is NONSMOOTH_TOLERANCE times a perturbation.
QUADRATIC_TOLERANCE = 1e-12
NONSMOOTH_TOLERANCE = 3e-7
# Multiples of the tolerance by which a descent may end higher. Returning to the same point is
# stronger evidence than only matching the loss.
VALLEY_TOLERANCE_FACTOR = 10
POINT_TOLERANCE_FACTOR = 1000


class PerturbationTestResult(NamedTuple):
    """The properties of a minimum that passed the perturbation test."""

    resolution: float
    region: np.ndarray  # (size,): how far from the point the descents may end
    valley_indices: list[int]  # the parameters in which the descents did not return


class PerturbationTest:
    """A test of the point of `result`. The loss does not depend on `ignored_indices`."""

    def __init__(
        self,
        result: LocalSearchResult,
        estimator: HessianEstimator,
        point_evaluator: PointEvaluator,
        ignored_indices: list[int],
    ) -> None:
        self._result = result
        self._estimator = estimator
        self._difference_point = estimator.difference_point
        self._point_evaluator = point_evaluator
        self._has_searched_valley = False
        self._transform = estimator.create_transform()
        self._perturbations = np.zeros(len(result.weights))
        for index, fit in estimator.axis_fits.items():
            if index not in ignored_indices:
                step = fit.step if fit.brackets_minimum else max(fit.step, INITIAL_STEP)
                limit = max(MAX_PERTURBATION, 2 * step) if fit.is_smooth else MAX_PERTURBATION
                length = min(PERTURBATION_STEPS * step, limit)
                self._perturbations[index] = length * self._difference_point.step_scale[index]

    def run(
        self, softest_direction: np.ndarray | None = None
    ) -> PerturbationTestResult | LocalSearchResult | None:
        """Return the test result if the point passes, a lower point, or None if inconclusive.

        `softest_direction` is a direction in which the Hessian is nearly singular.
        """
        if lower := self._find_lower_axis_point():
            return lower
        if softest_direction is not None and (lower := self.search_valley(softest_direction)):
            return lower
        self._has_searched_valley = softest_direction is not None
        for scale in PERTURBATION_SCALES:
            if outcome := self._run_perturbed_descents(self._perturbations * scale):
                return outcome
        return None

    def _compute_tolerance(self, perturbations: np.ndarray) -> float:
        """Return how far below the point a descent may end, given that neither is exact."""
        tolerance = self._difference_point.noise_threshold
        for index in self._estimator.free_indices:
            fit = self._estimator.axis_fits[index]
            if fit.brackets_minimum:
                tolerance += 10 * fit.predicted_decrease
                tolerance += self._estimator.limit_loss_increase(
                    QUADRATIC_TOLERANCE * fit.curvature, QUADRATIC_TOLERANCE
                )
            elif math.isfinite(fit.max_loss_change):
                steps = perturbations[index] / (fit.step * self._difference_point.step_scale[index])
                tolerance += NONSMOOTH_TOLERANCE * fit.max_loss_change * steps / 2
        return tolerance

    def _find_lower_axis_point(self) -> LocalSearchResult | None:
        """Return the lowest point sampled along the axes, if it is significantly lower."""
        axis_fits = self._estimator.axis_fits
        index = min(axis_fits, key=lambda index: axis_fits[index].loss_changes.min())
        fit = axis_fits[index]
        if fit.loss_changes.min() >= -self._compute_tolerance(self._perturbations):
            return None
        length = fit.offsets[fit.loss_changes.argmin()] * fit.step
        move = length * self._difference_point.get_axis_direction(index)
        point = self._difference_point.apply_displacements(move)
        loss = float(self._point_evaluator.compute_losses(point[None])[0])
        return LocalSearchResult("converged", loss, point)

    def _run_descents(
        self, moves: np.ndarray, tolerance: float
    ) -> list[LocalSearchResult] | LocalSearchResult:
        """Descend from each of `moves`; return all results, or the first that is lower."""
        results = []
        for start in self._difference_point.apply_displacements(moves):
            result = self._point_evaluator.continue_descent(start, self._transform, as_before=False)
            if result.loss < self._result.loss - tolerance:
                return result
            results.append(result)
        return results

    def search_valley(self, direction: np.ndarray) -> LocalSearchResult | None:
        """Return a lower result far along `direction`, or None.

        A valley's floor may fall too slowly for a small perturbation to detect it.
        """
        scaled_length = np.abs(direction / self._difference_point.step_scale).max()
        move = direction * VALLEY_SEARCH_DISTANCE / scaled_length
        tolerance = self._compute_tolerance(self._perturbations)
        outcome = self._run_descents(np.array([move, -move]), tolerance)
        return outcome if isinstance(outcome, LocalSearchResult) else None

    def _run_perturbed_descents(
        self, perturbations: np.ndarray
    ) -> PerturbationTestResult | LocalSearchResult | None:
        difference_point = self._difference_point
        rng = self._point_evaluator.rng
        size = len(perturbations)
        move = perturbations * rng.uniform(0.5, 1.0, size) * rng.choice([-1.0, 1.0], size)
        # The third move detects a valley or ridge that is orthogonal to the first two.
        moves = np.array([move, -move, move * (-1) ** np.cumsum(perturbations > 0)])
        is_blocked = difference_point.apply_displacements(moves) == difference_point.point
        moves = np.where(is_blocked, -moves * rng.random(size), moves)
        if not np.isfinite(difference_point.compute_loss_changes(moves)).all():
            return None
        tolerance = self._compute_tolerance(perturbations)
        results = self._run_descents(moves, tolerance)
        if isinstance(results, LocalSearchResult):
            return results

        loss_spread = max(abs(result.loss - self._result.loss) for result in results)
        displacements = np.array([result.weights for result in results]) - difference_point.point
        distances = np.abs(displacements).max(0)
        scatter = self._estimate_scatter(perturbations)
        is_valley = (distances > scatter).any()
        factor = VALLEY_TOLERANCE_FACTOR if is_valley else POINT_TOLERANCE_FACTOR
        if loss_spread > factor * tolerance:
            return None
        valley_indices = []
        if is_valley:
            scaled_lengths = np.abs(displacements / difference_point.step_scale).max(1)
            direction = displacements[scaled_lengths.argmax()]
            if not self._has_searched_valley and (lower := self.search_valley(direction)):
                return lower
            valley_indices = np.flatnonzero(distances > scatter / 10).tolist()
        region = np.maximum(3 * distances, 0.1 * perturbations)
        resolution = VALLEY_TOLERANCE_FACTOR * max(tolerance, loss_spread)
        return PerturbationTestResult(resolution, region, valley_indices)

    def _estimate_scatter(self, perturbations: np.ndarray) -> np.ndarray:
        """Estimate the scatter of descents that converge to one point; less if quadratic."""
        scatter = 0.1 * perturbations
        for index, fit in self._estimator.axis_fits.items():
            if fit.brackets_minimum:
                noise = self._difference_point.noise_threshold
                rounding_radius = 3 * fit.step * math.sqrt(noise / fit.curvature)
                step_scale = self._difference_point.step_scale[index]
                scatter[index] = max(0.003 * perturbations[index], rounding_radius * step_scale)
        return scatter
