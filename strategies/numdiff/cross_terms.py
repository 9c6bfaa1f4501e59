"""The cross terms between the directions of a `QuadraticModel`, from losses or from gradients.

Each matrix here is half of the Hessian, in units of the fits' steps. An even part is the mean loss
change at plus and minus a displacement.
"""

import numpy as np

from lowlands.strategies.numdiff.finite_differences import FiniteDifferencePoint
from lowlands.strategies.numdiff.gradient_check import GradientFunction, check_gradient
from lowlands.strategies.numdiff.quadratic_model import MIN_RESOLVED_EIGENVALUE, QuadraticModel


def is_stencil_within_bounds(point: FiniteDifferencePoint, model: QuadraticModel) -> bool:
    """Return whether a step from `point` along any two directions of `model` is within bounds."""
    extents = np.abs(model.displacements)
    shares_axis = (np.count_nonzero(extents, axis=0) > 1).any()
    extent = 2 * extents.max(0) if shares_axis else extents.max(0)
    lower, upper = point.bounds
    return not ((point.point - extent < lower).any() or (point.point + extent > upper).any())


def compute_hessian_from_losses(point: FiniteDifferencePoint, model: QuadraticModel) -> np.ndarray:
    """Return the matrix (k, k) of `model`, for k (k - 1) evaluations."""
    displacements = model.displacements
    hessian = np.diag(model.curvatures)
    even_parts = _compute_even_parts(model)
    for k in range(1, len(model.fits)):
        hessian[k, :k] = _compute_cross_terms(
            point, displacements[k], even_parts[k], displacements[:k], even_parts[:k]
        )
        hessian[:k, k] = hessian[k, :k]
    return hessian


def compute_hessian_from_gradients(
    point: FiniteDifferencePoint,
    model: QuadraticModel,
    gradient_function: GradientFunction,
    free_indices: list[int],
) -> np.ndarray:
    """Return the matrix (k, k) of `model`, for k + 1 gradients.

    If its diagonal contradicts `model`, the gradient is checked for the parameters `free_indices`.
    """
    displacements = model.displacements
    base_gradient = gradient_function(point.point)
    changes = (gradient_function(point.point + step) - base_gradient for step in displacements)
    hessian = np.array([displacements @ change / 2 for change in changes])
    is_mismatched = ~(np.abs(hessian.diagonal() / model.curvatures - 1) < 0.2)
    # A wrong gradient can be correct where it is zero, so check a nearby point.
    if is_mismatched.any():
        weights = point.apply_displacements(2 * displacements[is_mismatched.argmax()])
        loss = float(point.loss_function(weights[None])[0])
        nearby = FiniteDifferencePoint(
            point.loss_function, weights, loss, point.step_scale, point.bounds
        )
        fits = {i: nearby.find_best_fit(nearby.get_axis_direction(i)) for i in free_indices}
        check_gradient(gradient_function, nearby, fits)
    return (hessian + hessian.T) / 2


def is_separable(point: FiniteDifferencePoint, model: QuadraticModel) -> bool:
    """Return whether the Hessian's product with a random vector equals that of its diagonal."""
    sqrt_curvatures = np.sqrt(model.curvatures)
    rng = np.random.default_rng(0)
    vector = rng.uniform(0.5, 1.0, len(model.fits)) * rng.choice([-1, 1], len(model.fits))
    displacement = (vector * sqrt_curvatures.min() / sqrt_curvatures) @ model.displacements
    even_part = float(point.compute_loss_changes(np.array([displacement, -displacement])).mean())
    product = _compute_cross_terms(
        point, displacement, even_part, model.displacements, _compute_even_parts(model)
    )
    errors = product / (sqrt_curvatures * sqrt_curvatures.min()) - vector
    return bool(np.abs(errors).max() < MIN_RESOLVED_EIGENVALUE)


def _compute_cross_terms(
    point: FiniteDifferencePoint,
    displacement: np.ndarray,
    even_part: float,
    other_displacements: np.ndarray,
    other_even_parts: np.ndarray,
) -> np.ndarray:
    """Return d' H e / 2 for d = `displacement` and each e in `other_displacements`."""
    forward_changes = point.compute_loss_changes(other_displacements + displacement)
    backward_changes = point.compute_loss_changes(-other_displacements - displacement)
    joint_even_parts = (forward_changes + backward_changes) / 2
    return (joint_even_parts - even_part - other_even_parts) / 2


def _compute_even_parts(model: QuadraticModel) -> np.ndarray:
    """Return the even part (k,) of each fit of `model` at one step. The fits must be central."""
    return np.array([(fit.loss_changes[1] + fit.loss_changes[2]) / 2 for fit in model.fits])
