"""The result of one call of a user's function: a loss, or a failure with its message.

`reduce_to_loss` and `reduce_batch` serve the hot paths, where an object for each successful call
would slow a fast function.
"""

import math
import traceback
from dataclasses import dataclass

import numpy as np

from lowlands.strategies.common.errors import InvalidObjectiveError

MAX_LISTED_RESIDUALS = 5  # indices in an error message


@dataclass(slots=True)
class Evaluation:
    """The result of one call of a user's function.

    Attributes:
        loss: The loss, which is not finite if the call failed.
        error_message: The cause of the failure; empty if the call succeeded.
        stack_trace: The formatted traceback, if the call raised an exception.
    """

    loss: float
    error_message: str = ""
    stack_trace: str = ""

    @classmethod
    def from_values(cls, values: np.ndarray, has_residuals: bool) -> "Evaluation":
        """Create the result of a call that returned `values`: residuals (m,) or a loss (1,)."""
        loss = reduce_to_loss(values, has_residuals)
        if math.isfinite(loss):
            return cls(loss)
        return cls(loss, _describe_non_finite_values(values, has_residuals))

    @classmethod
    def from_exception(cls, error: BaseException) -> "Evaluation":
        """Create the result of a call that raised `error`.

        Raises:
            InvalidObjectiveError: If `error` is one, since it would recur at every point.
        """
        if isinstance(error, InvalidObjectiveError):
            raise error
        stack_trace = "".join(traceback.format_exception(error))
        try:
            return cls(math.nan, f"{type(error).__name__}: {error}", stack_trace)
        except Exception:  # the user's exception class has a faulty __str__
            return cls(math.nan, type(error).__name__, stack_trace)


def reduce_to_loss(values: np.ndarray, has_residuals: bool) -> float:
    """Return the loss of a call that returned `values`: residuals (m,) or a loss (1,)."""
    return float(values @ values) if has_residuals else float(values[0])


def reduce_batch(values: np.ndarray, has_residuals: bool) -> tuple[np.ndarray, Evaluation | None]:
    """Return the losses (k,) of the rows of `values` (k, m), and the last failure or None."""
    losses = [float(row @ row) for row in values] if has_residuals else values[:, 0].tolist()
    if all(map(math.isfinite, losses)):
        return np.array(losses), None
    last_failed_row = values[~np.isfinite(losses)][-1]
    return np.array(losses), Evaluation.from_values(last_failed_row, has_residuals)


def _describe_non_finite_values(values: np.ndarray, has_residuals: bool) -> str:
    indices = np.flatnonzero(~np.isfinite(values)).tolist() if has_residuals else []
    if not indices:
        return (
            "the function gave NaN, infinity or a masked value; check its data for such values. "
            "If the loss is finite only in a small region, pass an x0 inside that region."
        )
    index_list = ", ".join(map(str, indices[:MAX_LISTED_RESIDUALS]))
    if len(indices) > MAX_LISTED_RESIDUALS:
        index_list += ", ..."
    return (
        f"{len(indices)} of the {len(values)} residuals are NaN, infinite or masked (at "
        f"{index_list}). If the data has a NaN or a mask there, leave those points out."
    )
