"""The properties of an objective that a local optimiser needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


class ConvergenceCriteria(NamedTuple):
    """The stopping criteria of a local optimiser."""

    gradient_tolerance: float = 1e-7  # on the gradient norm, relative to the loss
    loss_floor: float = 1e-4  # smaller losses are treated as this value
    stall_tolerance: float = 1e-14  # the relative loss decrease that a window must exceed
    stall_window: int = 50  # iterations
    min_step_length: float = 0.0  # a line search stops at shorter steps


# The gradient does not vanish at a non-differentiable minimum, as of a ReLU network, so only the
# stall test can detect convergence.
NONSMOOTH_CRITERIA = ConvergenceCriteria(stall_tolerance=1e-8, stall_window=50)


class RequestCosts(NamedTuple):
    """The maximum evaluations charged for each request, in the order of the request codes."""

    done: float = 0.0
    loss: float = 1.0
    gradient: float = 2.0
    minibatch: float = 2.0
    normal_equations: float = 2.0
    kronecker_factors: float = 2.0
    hessian_refresh: float = 2.0


@dataclass(frozen=True)
class ObjectiveTraits:
    """The requests that an objective supports, and the best settings for its descents."""

    default_optimiser: str  # the optimiser that "auto" selects
    costs: RequestCosts = RequestCosts()  # noqa: RUF009
    convergence: ConvergenceCriteria = ConvergenceCriteria()  # noqa: RUF009
    first_step: float = 1.0  # of BFGS and L-BFGS, in units of the step scale
    descent_batch_size: int = 1  # the best number of descents to advance together
    divergence_threshold: float = math.inf  # a weight of larger magnitude is diverging
    minibatch_count: int = 1  # minibatches per epoch
    has_residuals: bool = False  # whether the objective provides the normal equations
    supports_hessian_refresh: bool = False
    hessian_scratch_size: int = 0  # elements of `matrix` needed to compute either Hessian
    factor_widths: Sequence[int] = ()  # a network's widths, if it provides Kronecker factors
    starts_in_float32: bool = False


class OptimizableObjective(Protocol):
    """The interface that a local optimiser requires of an objective."""

    traits: ObjectiveTraits

    @property
    def size(self) -> int:
        """The number of weights."""

    @property
    def bounds(self) -> np.ndarray | None:
        """(2, size) lower and upper bounds, or None."""

    def get_step_scale(self, weights: np.ndarray) -> np.ndarray | None:
        """Return the typical scale of each weight near `weights`, or None if all are 1."""

    def clip(self, points: np.ndarray) -> np.ndarray:
        """Clip `points` to the bounds."""
