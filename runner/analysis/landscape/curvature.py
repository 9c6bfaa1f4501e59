"""Extreme eigenvalues of the Hessian at a minimum, and the resulting classification.

Eigenvalues are in the user's units; the classification is scale-invariant. Both cover only the free
directions: those that have no active bound and cross no non-differentiable point.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lowlands.strategies.numdiff.finite_differences import DirectionalQuadraticFit
from lowlands.strategies.numdiff.hessian import HessianEstimator

if TYPE_CHECKING:
    from lowlands.strategies.objectives.base import Objective

MAX_DENSE_HESSIAN_SIZE = 1500  # maximum number of weights for which the full Hessian is formed
# Maximum dimension of a function whose Hessian is estimated with adaptive steps.
MAX_ESTIMATED_HESSIAN_SIZE = 300
DIFFERENCE_STEP = 1e-5  # relative to the step scale, for finite differences of an exact gradient
PIECEWISE_STEP = 1e-8  # short enough that it rarely crosses a non-differentiable point
MAX_HESSIAN_PRODUCTS = 20_000  # over the smooth pieces around a non-differentiable point
# A smaller weight may belong to an inactive ReLU, which is non-smooth in every direction.
INACTIVE_WEIGHT_THRESHOLD = 1e-3
# Finite differences cannot resolve a smaller eigenvalue of a Hessian scaled to a unit diagonal.
FLAT_TOLERANCE = 1e-8
NONSMOOTH_FLAT_TOLERANCE = 1e-4


class Curvature(NamedTuple):
    """A row of `results.curvature()`."""

    lowest_eigenvalue: float
    highest_eigenvalue: float
    shape: str


def compute_function_curvature(
    objective: "Objective", point: np.ndarray, is_isolated: bool
) -> Curvature:
    """Compute the curvature of a black-box function at `point`.

    Args:
        is_isolated: Whether perturbed descents returned to `point`, which makes it an isolated
            minimum even if its Hessian is singular.
    """
    if objective.size > MAX_ESTIMATED_HESSIAN_SIZE:
        return compute_gradient_curvature(objective, point)
    assert objective.function
    gradient = objective.compute_gradient_or_nan if objective.function.has_gradient else None
    estimator = HessianEstimator(
        objective.create_difference_point(point, objective.compute_losses(point[None])[0]),
        gradient,
        limit_cost=False,
    )
    free_indices = estimator.free_indices
    original_point = estimator.difference_point
    # Function values do not reveal the tangent directions.
    if any(_is_nonsmooth_line(estimator.axis_fits[index]) for index in free_indices):
        return Curvature(math.nan, math.nan, "minimum" if is_isolated else "flat valley")
    one_sided_indices = [
        index for index in free_indices if not estimator.axis_fits[index].is_central
    ]
    if one_sided_indices:  # move away from the bound so that central differences fit
        interior_point = point.copy()
        for index in one_sided_indices:
            line_fit = estimator.axis_fits[index]
            interior_point[index] += (
                line_fit.offsets[-1] * line_fit.step * estimator.difference_point.step_scale[index]
            )
        difference_point = estimator.difference_point.copy_at_point(
            interior_point, objective.compute_losses(interior_point[None])[0]
        )
        steps = {index: line_fit.step for index, line_fit in estimator.axis_fits.items()}
        estimator.difference_point = difference_point
        estimator.axis_fits = {
            index: difference_point.fit_quadratic(
                difference_point.get_axis_direction(index), steps[index]
            )
            for index in free_indices
        }

    axis_fits = {index: estimator.axis_fits[index] for index in free_indices}
    curved_indices = [
        i
        for i, line_fit in axis_fits.items()
        if line_fit.is_smooth and line_fit.curvature > line_fit.error_bound
    ]
    eigenvalues = [
        2 * line_fit.curvature / (line_fit.step * estimator.difference_point.step_scale[index]) ** 2
        if line_fit.is_smooth
        else 0.0
        for index, line_fit in axis_fits.items()
        if index not in curved_indices
    ]
    is_singular = bool(eigenvalues)
    direction_fits = [
        (original_point.get_axis_direction(index), line_fit)
        for index, line_fit in axis_fits.items()
    ]
    if curved_indices:
        quadratic_model = estimator.fit_quadratic_model(curved_indices)
        direction_fits += zip(quadratic_model.directions, quadratic_model.fits, strict=True)
        if quadratic_model.correlation is not None:
            eigenvalues += (
                2
                / np.linalg.svd(
                    quadratic_model.conjugate_directions[:, curved_indices], compute_uv=False
                )
                ** 2
            ).tolist()
        else:
            is_singular = True
            eigenvalues += estimator.estimate_eigenvalues(curved_indices)
    # Bounds may block a direction of negative curvature, so require an observed decrease in loss.
    descent_steps = [
        direction * line_fit.step
        for direction, line_fit in direction_fits
        if line_fit.curvature < -3 * line_fit.error_bound
    ]
    if any(
        original_point.compute_loss_changes(np.array([displacement, -displacement])).min()
        < -original_point.noise_threshold
        for displacement in descent_steps
    ):
        shape = "saddle"
    else:
        shape = "flat valley" if is_singular and not is_isolated else "minimum"
    return Curvature(min(eigenvalues, default=math.nan), max(eigenvalues, default=math.nan), shape)


def is_nonsmooth_at(objective: "Objective", point: np.ndarray) -> bool:
    """Return whether the gradient of `objective` is discontinuous at the minimum `point`."""
    if not objective.has_exact_gradients:
        estimator = HessianEstimator(
            objective.create_difference_point(point, objective.compute_losses(point[None])[0])
        )
        return any(
            _is_nonsmooth_line(estimator.axis_fits[index]) for index in estimator.free_indices
        )
    return _HessianProbe(
        objective, point, np.full(len(point), DIFFERENCE_STEP), np.ones(len(point), bool)
    ).is_nonsmooth()


def _is_nonsmooth_line(line_fit: DirectionalQuadraticFit) -> bool:
    """Return whether the loss along `line_fit` grows linearly, not quadratically or faster."""
    near_increase = line_fit.loss_changes[[1, 2]].sum()
    far_increase = line_fit.loss_changes[[0, 3]].sum()
    return (
        not line_fit.is_smooth
        and line_fit.is_central
        and near_increase < far_increase < 3 * near_increase
    )


def compute_gradient_curvature(objective: "Objective", point: np.ndarray) -> Curvature:
    """Compute the curvature at `point` from finite differences of the exact gradient."""
    step_scale = (
        np.ones(len(point))
        if (problem_scale := objective.get_step_scale(point)) is None
        else problem_scale
    )
    neighbours = point + 10 * DIFFERENCE_STEP * np.array([-step_scale, step_scale])
    is_free = (objective.clip(neighbours) == neighbours).all(0)
    probe = _HessianProbe(objective, point, DIFFERENCE_STEP * step_scale, is_free)
    is_nonsmooth = is_free.any() and probe.is_nonsmooth()
    if is_nonsmooth:
        probe = _HessianProbe(
            objective,
            point,
            DIFFERENCE_STEP * step_scale,
            is_free & (np.abs(point) > INACTIVE_WEIGHT_THRESHOLD * step_scale),
        )
    if not len(probe.steps):
        return Curvature(math.nan, math.nan, "minimum")
    if len(probe.steps) > MAX_DENSE_HESSIAN_SIZE:
        low, high, min_scaled_eigenvalue, direction = probe.compute_lanczos_extremes(is_nonsmooth)
    else:
        low, high, min_scaled_eigenvalue, direction = (
            probe.compute_tangent_extremes() if is_nonsmooth else probe.compute_dense_extremes()
        )
    flat_tolerance = NONSMOOTH_FLAT_TOLERANCE if is_nonsmooth else FLAT_TOLERANCE
    if min_scaled_eigenvalue >= -flat_tolerance:
        return Curvature(
            low, high, "flat valley" if min_scaled_eigenvalue <= flat_tolerance else "minimum"
        )
    if probe.is_descent_direction(direction, 1e-8 if is_nonsmooth else 1e-12):
        return Curvature(low, high, "saddle")
    if is_nonsmooth:  # an undetected non-differentiable point prevents the decrease
        return Curvature(math.nan, high, "minimum")
    return Curvature(low, high, "flat valley")


# (lowest, highest, lowest after diagonal scaling, the direction of the last).
ExtremeEigenvalues = tuple[float, float, float, np.ndarray]


def _compute_extreme_eigenvalues(hessian: np.ndarray) -> ExtremeEigenvalues:
    hessian = (hessian + hessian.T) / 2
    eigenvalues = np.linalg.eigvalsh(hessian)
    diagonal = np.abs(hessian.diagonal())
    diagonal_roots = np.sqrt(np.maximum(diagonal, 1e-6 * np.median(diagonal) + 1e-300))
    scaled_eigenvalues, eigenvectors = np.linalg.eigh(
        hessian / np.outer(diagonal_roots, diagonal_roots)
    )
    return (
        eigenvalues[0],
        eigenvalues[-1],
        scaled_eigenvalues[0],
        eigenvectors[:, 0] / diagonal_roots,
    )


class _HessianProbe:
    """Finite-difference probes of the free weights around `point`, with per-weight `steps`."""

    def __init__(
        self, objective: "Objective", point: np.ndarray, steps: np.ndarray, is_free: np.ndarray
    ) -> None:
        self.objective = objective
        self.point = point
        self.is_free = is_free
        self.steps = steps[is_free]
        self.rng = np.random.default_rng(0)

    def _displace_point(self, displacements: np.ndarray) -> np.ndarray:
        points = np.tile(self.point, (len(displacements), 1))
        points[:, self.is_free] += displacements
        return points

    def _compute_gradients(self, displacements: np.ndarray) -> np.ndarray:
        return self.objective.compute_gradients(self._displace_point(displacements))[1][
            :, self.is_free
        ]

    def _sample_displacements(self, count: int) -> np.ndarray:
        return self.steps * self.rng.standard_normal((count, len(self.steps)))

    def _multiply_hessian(self, displacements: np.ndarray) -> np.ndarray:
        """Return the Hessian's product with each row of `displacements`, shape (k, size)."""
        return (
            self._compute_gradients(displacements) - self._compute_gradients(-displacements)
        ) / 2

    def _multiply_piece_hessian(self, centre: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Multiply each of `directions` by the Hessian of the smooth piece at `centre`.

        The smaller of the two one-sided differences is used, since the other may cross a
        non-differentiable point.
        """
        step = self.steps.min() * PIECEWISE_STEP / DIFFERENCE_STEP
        centre_gradient = self._compute_gradients(centre[None])
        forward_difference = self._compute_gradients(centre + step * directions) - centre_gradient
        backward_difference = centre_gradient - self._compute_gradients(centre - step * directions)
        use_forward = np.linalg.norm(forward_difference, axis=1) < np.linalg.norm(
            backward_difference, axis=1
        )
        return np.where(use_forward[:, None], forward_difference, backward_difference) / step

    def is_nonsmooth(self) -> bool:
        """Return whether the gradient's change over a short step is not linear in the step."""
        long_step_change, short_step_change = self._multiply_hessian(
            self._sample_displacements(1) * [[1.0], [0.01]]
        )
        if np.linalg.norm(long_step_change - 100 * short_step_change) > 0.5 * np.linalg.norm(
            long_step_change
        ):
            return True
        return bool(self.objective.network and self.objective.network.is_nonsmooth)

    def is_descent_direction(self, direction: np.ndarray, relative_tolerance: float) -> bool:
        """Return whether a short step along +/-`direction` lowers the loss beyond the tolerance."""
        step_lengths = np.array([0, -1e-3, -1e-4, 1e-4, 1e-3])
        displacements = np.outer(step_lengths, direction / np.abs(direction).max())
        losses = self.objective.compute_losses(self._displace_point(displacements))
        return bool(losses.min() < losses[0] - relative_tolerance * abs(losses[0]) - 1e-15)

    def compute_dense_extremes(self) -> ExtremeEigenvalues:
        """Compute the extreme eigenvalues from the full Hessian."""
        steps = self.steps
        hessian = self._multiply_hessian(np.diag(steps)) / steps[:, None]
        # Weights that multiply large inputs need shorter steps.
        stiffness = np.abs(hessian.diagonal()) * (steps / DIFFERENCE_STEP) ** 2
        if stiffness.max() > 100 * max(stiffness.min(), 1.0):
            steps = steps / np.sqrt(np.maximum(stiffness, 1.0))
            hessian = self._multiply_hessian(np.diag(steps)) / steps[:, None]
        return _compute_extreme_eigenvalues(hessian)

    def compute_tangent_extremes(self) -> ExtremeEigenvalues:
        """Compute the extreme eigenvalues in the subspace tangent to all non-smooth surfaces.

        That subspace is orthogonal to the gradient's jumps. A surface may itself be curved, so the
        Hessians of the adjacent smooth pieces are weighted such that their gradients cancel, as in
        a Lagrangian.
        """
        size = len(self.steps)
        displacements = self._sample_displacements(2 * size + 20)
        smooth_changes = displacements @ self._multiply_piece_hessian(
            displacements[0], np.eye(size)
        )
        gradients = self._compute_gradients(displacements) - smooth_changes
        _, singular_values, directions = np.linalg.svd(
            gradients - gradients.mean(0), full_matrices=False
        )
        is_jump = singular_values > np.linalg.norm(smooth_changes, 2) / 10
        tangent_basis = directions[~is_jump]
        if not len(tangent_basis):
            return math.nan, math.nan, math.inf, self.steps
        piece_count = min(
            3 * int(is_jump.sum()) + 1,
            len(displacements),
            MAX_HESSIAN_PRODUCTS // len(tangent_basis),
        )
        normal_components = (
            directions[is_jump] @ gradients[:piece_count].T / singular_values[is_jump, None]
        )
        right_hand_side = np.append(np.zeros(len(normal_components)), 1.0)
        piece_weights = np.linalg.lstsq(
            np.vstack([normal_components, np.ones(piece_count)]), right_hand_side, rcond=1e-3
        )[0]
        pieces = zip(piece_weights / piece_weights.sum(), displacements, strict=False)
        products = sum(
            piece_weight * self._multiply_piece_hessian(centre, tangent_basis)
            for piece_weight, centre in pieces
        )
        low, high, min_scaled_eigenvalue, direction = _compute_extreme_eigenvalues(
            products @ tangent_basis.T
        )
        return low, high, min_scaled_eigenvalue, direction @ tangent_basis

    def compute_lanczos_extremes(self, is_nonsmooth: bool) -> ExtremeEigenvalues:
        """Compute the extreme eigenvalues by Lanczos iteration on Hessian-vector products.

        If `is_nonsmooth`, the Hessian is that of one adjacent smooth piece.
        """
        from scipy.sparse.linalg import LinearOperator, eigsh

        size = len(self.steps)
        step = self.steps.min()
        centre = self._sample_displacements(1)[0]

        def find_dominant_eigenpair(shift: float) -> tuple[float, np.ndarray]:
            def multiply_vector(vector: np.ndarray) -> np.ndarray:
                row = vector.reshape(1, -1)
                if is_nonsmooth:
                    return self._multiply_piece_hessian(centre, row)[0] - shift * row[0]
                return self._multiply_hessian(step * row)[0] / step - shift * row[0]

            operator = LinearOperator((size, size), multiply_vector, dtype=float)
            eigenvalues, eigenvectors = eigsh(
                operator, 1, tol=1e-6, ncv=min(size, 100), v0=np.ones(size)
            )
            return eigenvalues[0] + shift, eigenvectors[:, 0]

        high = find_dominant_eigenpair(0.0)[0]
        low, direction = find_dominant_eigenpair(high)
        return low, high, 10 * low / abs(high), direction
