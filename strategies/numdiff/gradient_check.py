"""Validation of a user's gradient against finite differences."""

from collections.abc import Callable

import numpy as np

from lowlands.strategies.common.errors import InvalidObjectiveError
from lowlands.strategies.numdiff.finite_differences import (
    DirectionalQuadraticFit,
    FiniteDifferencePoint,
)

GradientFunction = Callable[[np.ndarray], np.ndarray]


def check_gradient(
    gradient_function: GradientFunction,
    point: FiniteDifferencePoint,
    axis_fits: dict[int, DirectionalQuadraticFit],
) -> None:
    """Raise `InvalidObjectiveError` if `gradient_function` contradicts `axis_fits` at `point`."""
    user_gradient = gradient_function(point.point) * point.step_scale

    def is_inconsistent(index: int, fit: DirectionalQuadraticFit) -> bool:
        discrepancy = abs(user_gradient[index] * fit.step - fit.slope)
        return fit.is_smooth and discrepancy > 0.1 * fit.term_magnitude + 10 * fit.error_bound

    for index, fit in axis_fits.items():
        if not is_inconsistent(index, fit):
            continue
        # Oscillations shorter than the step would appear in the gradient, but not in the fit.
        finer_fit = point.find_best_fit(point.get_axis_direction(index), fit.step / 1024)
        if is_inconsistent(index, finer_fit):
            slopes = np.array([user_gradient[index], finer_fit.slope / finer_fit.step])
            actual, expected = slopes / point.step_scale[index]
            raise InvalidObjectiveError(
                f"jac is wrong for parameter {index}: at {point.point.tolist()!s:.80} it makes "
                f"the loss's derivative {actual:.4g}, and differences give {expected:.4g}"
            )
