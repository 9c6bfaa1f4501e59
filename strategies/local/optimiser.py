"""The local optimisers by name, and the initialisation of their state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from lowlands.strategies.common.errors import LowlandsError, suggest_choice
from lowlands.strategies.kernels.simd import allocate_aligned_zeros, pad_length
from lowlands.strategies.local import kfac
from lowlands.strategies.local import state as codes
from lowlands.strategies.local.bfgs_update import FIRST_REFRESH_ITERATION
from lowlands.strategies.local.coordinate_transform import CoordinateTransform
from lowlands.strategies.local.first_order import BETA_1
from lowlands.strategies.local.objective_traits import OptimizableObjective
from lowlands.strategies.local.quasi_newton import LBFGS_ROWS
from lowlands.strategies.local.state import OptimiserState

LocalOptimiserName = Literal[
    "auto", "bfgs", "lbfgs", "lm", "gradient", "momentum", "adam", "stochastic"
]

MAX_DENSE_SIZE = 10_000  # weights; the matrix then takes 800 MB

# The minimum line search step is the shortest finite-difference step divided by this.
DIFFERENCE_REFINEMENT = 100


class _MethodDefaults(NamedTuple):
    """A method's initial request, and its defaults for `Optimiser`."""

    code: int
    first_request: int
    step_field: str  # the field of SCALARS that `Optimiser.step` sets
    step: float | None  # None uses `first_step` of the objective's traits
    iterations: int


_METHODS = {
    "bfgs": _MethodDefaults(codes.BFGS, codes.GRADIENT, "first_step", None, 10_000),
    "lbfgs": _MethodDefaults(codes.LBFGS, codes.GRADIENT, "first_step", None, 20_000),
    "lm": _MethodDefaults(
        codes.LEVENBERG_MARQUARDT, codes.NORMAL_EQUATIONS, "first_damping", 1e-3, 2_000
    ),
    "gradient": _MethodDefaults(codes.MOMENTUM, codes.GRADIENT, "learning_rate", 0.1, 5_000),
    "momentum": _MethodDefaults(codes.MOMENTUM, codes.GRADIENT, "learning_rate", 0.05, 5_000),
    "adam": _MethodDefaults(codes.ADAM, codes.GRADIENT, "learning_rate", 0.01, 2_000),
    "stochastic": _MethodDefaults(codes.STOCHASTIC, codes.LOSS, "move_size", 0.1, 20_000),
    "walk": _MethodDefaults(codes.WALK, codes.LOSS, "move_size", 0.1, 100),
    "guided_walk": _MethodDefaults(codes.GUIDED_WALK, codes.GRADIENT, "move_size", 1.0, 100),
}


def get_default_iterations(name: str) -> int:
    """Return the iteration limit of the optimiser `name`, which must not be "auto"."""
    return _METHODS[name].iterations


def validate_local_optimiser(name: str, objective: OptimizableObjective) -> None:
    """Raise LowlandsError if the optimiser `name` does not support `objective`."""
    if name == "lm" and not objective.traits.has_residuals:
        raise LowlandsError('local="lm" needs a loss that is a sum of squared errors; try "bfgs"')
    if name in ("bfgs", "lm") and objective.size > MAX_DENSE_SIZE:
        raise LowlandsError(
            f'local="{name}" takes at most {MAX_DENSE_SIZE:,} weights, and this problem has '
            f'{objective.size:,}; try "lbfgs"'
        )


@dataclass(frozen=True)
class Optimiser:
    """A local optimiser and its limits, for the descents of your own strategy or operator.

    Pass it to `Context.descend`. The built-in strategies create theirs from their settings `local`,
    `iterations` and `step`. Every method respects bounds.

    Args:
        name: "auto" selects the best method for the problem. The others are "bfgs", "lbfgs",
            "lm" (Levenberg-Marquardt, for squared errors), "gradient", "momentum", "adam", and
            "stochastic", which needs no gradient.
        iterations: The maximum number of iterations per descent. The default depends on the method.
        step: The initial step length for "bfgs" and "lbfgs", the initial damping for "lm", the
            initial move size for "stochastic", and otherwise the learning rate. The default
            depends on the method.

    Example:
        >>> end = context.descend(start, ll.Optimiser("lbfgs", iterations=200))
    """

    name: str = "auto"
    iterations: int | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        if self.name != "auto" and self.name not in _METHODS:
            suggestion_text = suggest_choice(str(self.name), get_args(LocalOptimiserName))
            raise LowlandsError(f'there is no optimiser "{self.name}"; {suggestion_text}')
        for name, value in (("iterations", self.iterations), ("step", self.step)):
            if value is not None and not value > 0:
                raise LowlandsError(f"an optimiser's {name} should be above 0; got {value}")

    @property
    def learns_curvature(self) -> bool:
        """Whether the method adapts its steps to the curvature, and so works in any coordinates."""
        return self.name in ("auto", "bfgs", "lbfgs", "lm")

    def start(
        self,
        objective: OptimizableObjective,
        weights: np.ndarray,
        rng: np.random.Generator,
        pinned: np.ndarray | None = None,
        transform: CoordinateTransform | None = None,
    ) -> OptimiserState:
        """Initialise a descent, without evaluating the objective.

        Args:
            objective: The objective to minimise.
            weights: (size,) starting point, which is clipped to the bounds.
            rng: Seeds the methods that use random numbers.
            pinned: (size,) mask of the weights that are fixed at zero.
            transform: Coordinates to use instead of the objective's step scale.

        Returns:
            The optimiser state, with its first request pending.

        Example:
            >>> state = ll.Optimiser("bfgs").start(context.objective, start, context.rng)
            >>> context.run_optimiser(state)
        """
        name = objective.traits.default_optimiser if self.name == "auto" else self.name
        method = _METHODS[name]
        is_rotated = transform is not None and transform.basis is not None
        is_bounded = (objective.bounds is not None or pinned is not None) and not is_rotated
        factor_widths: Sequence[int] = ()
        if method.code == codes.LBFGS and not is_bounded:
            factor_widths = objective.traits.factor_widths
        size = objective.size
        refreshes_hessian = (
            method.code == codes.BFGS
            and objective.traits.supports_hessian_refresh
            and not is_bounded
        )
        matrix_row_count = _count_matrix_rows(
            method.code, objective, factor_widths, refreshes_hessian
        )
        buffer = allocate_aligned_zeros(codes.VECTOR_COUNT + matrix_row_count, pad_length(size))
        vectors = buffer[: codes.VECTOR_COUNT]
        matrix = buffer[codes.VECTOR_COUNT :]
        scalars = self._create_initial_scalars(name, objective)
        state = scalars[0]
        if method.code >= codes.ADAM:
            state["rng_state"] = rng.bit_generator.random_raw()
        state["next_refresh_iteration"] = FIRST_REFRESH_ITERATION if refreshes_hessian else 0
        if factor_widths:
            state["next_factor_iteration"] = kfac.FIRST_FACTOR_ITERATION
            kfac.write_workspace_header(matrix[LBFGS_ROWS:].ravel(), factor_widths)

        if transform is None and (step_scale := objective.get_step_scale(weights)) is not None:
            transform = CoordinateTransform(step_scale)
        if (
            transform is not None
            and transform.difference_steps is not None
            and transform.difference_steps.any()
        ):
            # Finite differences cannot resolve the gradient on a shorter scale than this.
            state["min_step_length"] = (
                transform.difference_steps[transform.difference_steps > 0].min()
                / DIFFERENCE_REFINEMENT
            )
        if not is_rotated:
            vectors[codes.TRIAL_POINT, :size] = objective.clip(weights)
        if is_bounded:
            state["is_bounded"] = 1
            bounds = vectors[codes.LOWER_BOUNDS : codes.UPPER_BOUNDS + 1, :size]
            bounds[:] = [[-math.inf], [math.inf]] if objective.bounds is None else objective.bounds
            if pinned is not None:
                bounds[:, pinned] = 0
                vectors[codes.TRIAL_POINT, :size][pinned] = 0
        if transform is not None:
            vectors[:, :size] /= transform.scale
        return OptimiserState(scalars, vectors, matrix, state, size, transform)

    def _create_initial_scalars(self, name: str, objective: OptimizableObjective) -> np.ndarray:
        """Create the (1,) SCALARS array, with the fields that are independent of the start."""
        method = _METHODS[name]
        traits = objective.traits
        scalars = np.zeros(1, codes.SCALARS)
        state = scalars[0]
        state["method"] = method.code
        state["request"] = method.first_request
        state["size"] = objective.size
        state["batch_count"] = traits.minibatch_count
        state["max_iterations"] = self.iterations or method.iterations
        state[method.step_field] = self.step or method.step or traits.first_step
        state["loss"] = math.inf
        state["best_loss"] = math.inf
        state["last_check_loss"] = math.inf
        state["loss_threshold"] = math.inf
        state["known_loss"] = math.nan
        state["gradient_norm"] = math.nan
        state["gradient_tolerance"] = traits.convergence.gradient_tolerance
        state["loss_floor"] = traits.convergence.loss_floor
        state["stall_tolerance"] = traits.convergence.stall_tolerance
        state["stall_window"] = traits.convergence.stall_window
        state["min_step_length"] = traits.convergence.min_step_length
        state["momentum"] = BETA_1 if name == "momentum" else 0.0
        state["in_float32"] = traits.starts_in_float32 and method.code <= codes.LBFGS
        return scalars


def _count_matrix_rows(
    method: int,
    objective: OptimizableObjective,
    factor_widths: Sequence[int],
    refreshes_hessian: bool,
) -> int:
    """Count the rows of `matrix`. Quasi-Newton methods keep the previous point in the last."""
    size = objective.size
    width = pad_length(objective.size)
    if method == codes.LBFGS:
        return LBFGS_ROWS + math.ceil(kfac.get_workspace_size(factor_widths) / width) + 1
    if method == codes.LEVENBERG_MARQUARDT or refreshes_hessian:
        return 2 * size + math.ceil(objective.traits.hessian_scratch_size / width) + 1
    return size + 2 if method == codes.BFGS else 1
