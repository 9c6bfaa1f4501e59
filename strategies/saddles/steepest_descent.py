"""Follow the steepest-descent path from a saddle to a minimum, in the original units.

A quasi-Newton descent deviates from that path and occasionally ends in another basin, so it takes
over only once the path reaches the quadratic region of a minimum.
"""

import math
from functools import partial

import numpy as np

from lowlands.strategies.kernels.simd import allocate_aligned_zeros, pad_length
from lowlands.strategies.saddles import implicit_euler
from lowlands.strategies.saddles.eigenvector_following import Saddle
from lowlands.strategies.saddles.local_model import ScaledObjective, SecondOrderExpansion

DESCENT_ORIGIN = "saddle"  # the `origin` value in the descents table
MAX_STEPS = 600
NETWORK_STEP_TOLERANCE = 0.25  # for a step's error, relative to its length
# A function's basins may be small, and its paths take little of the total time.
FUNCTION_STEP_TOLERANCE = 0.05
# Relative to the first move; breaks any symmetry that would lead to another saddle.
PERTURBATION_SCALE = 1e-3
MAX_PERTURBATIONS = 3
# Of the distance to a known minimum after the Newton step, for the path to end there.
MAX_REMAINING_FRACTION = 0.3


def load_kernel() -> None:
    """Compile or load the Euler kernel before any worker needs it."""
    state = allocate_aligned_zeros(implicit_euler.ROW_COUNT, pad_length(1))
    thresholds = 0.0, 0.0, 0.0
    implicit_euler.take_step(state, math.inf, np.ones(1), np.ones((1, 1)), state[:1], thresholds)


def _advance_path(
    scaled_objective: ScaledObjective,
    saddle_loss: float,
    state: np.ndarray,
    workspace: np.ndarray,
    expansion: SecondOrderExpansion,
) -> np.ndarray:
    thresholds = (
        saddle_loss,
        scaled_objective.get_loss_tolerance(expansion.loss),
        scaled_objective.get_curvature_tolerance(expansion.hessian.trace()),
    )
    implicit_euler.take_step(state, *expansion, workspace, thresholds)
    return state


def _integrate_path(
    scaled_objective: ScaledObjective, saddle: Saddle, start: np.ndarray, radius: float
) -> np.ndarray:
    """Integrate the path from `start`, near `saddle`, and return its final state."""
    size = len(start)
    buffer = allocate_aligned_zeros(implicit_euler.ROW_COUNT + size, pad_length(size))
    state = buffer[: implicit_euler.ROW_COUNT]
    scalars = state[implicit_euler.SCALARS]
    mode = saddle.mode * scaled_objective.scale
    scalars[implicit_euler.LOSS] = math.inf
    scalars[implicit_euler.TIME_STEP] = mode @ mode / -saddle.curvature / 2
    is_exact = scaled_objective.objective.has_exact_gradients
    tolerance = NETWORK_STEP_TOLERANCE if is_exact else FUNCTION_STEP_TOLERANCE
    scalars[implicit_euler.TOLERANCE] = tolerance
    scalars[implicit_euler.RADIUS] = radius
    state[implicit_euler.POINT : implicit_euler.TRIAL + 1, :size] = start
    state[implicit_euler.METRIC, :size] = scaled_objective.scale**2
    bounds = scaled_objective.bounds
    lower, upper = (-math.inf, math.inf) if bounds is None else bounds
    state[implicit_euler.LOWER, :size] = lower
    state[implicit_euler.UPPER, :size] = upper
    trial = state[implicit_euler.TRIAL, :size]
    workspace = buffer[implicit_euler.ROW_COUNT :]
    take_step = partial(_advance_path, scaled_objective, saddle.loss, state, workspace)
    for _ in range(MAX_STEPS):
        state[:] = scaled_objective.evaluate_expansion(trial, take_step)
        if scalars[implicit_euler.HAS_CONVERGED] or scalars[implicit_euler.LOSS] == math.inf:
            break
    return state[:, :size]


def descend_from_saddle(
    scaled_objective: ScaledObjective,
    saddle: Saddle,
    offset: float,
    nearby_minima: dict[int, np.ndarray],
) -> int:
    """Return the index of the minimum reached from `offset` along the saddle's mode.

    Returns `NO_MINIMUM` if the descent finds no minimum. `nearby_minima` maps indices to the
    symmetric copies of minima that the path is likely to reach.
    """
    context = scaled_objective.context
    size = len(saddle.point)
    perturbation_std = PERTURBATION_SCALE * abs(offset) / math.sqrt(size)
    perturbation = perturbation_std * context.rng.standard_normal(size)
    start = scaled_objective.clip_to_bounds(saddle.point + offset * saddle.mode + perturbation)
    state = _integrate_path(scaled_objective, saddle, start, 2 * abs(offset))
    point = state[implicit_euler.POINT]
    newton_step = state[implicit_euler.NEWTON_STEP]
    for index, minimum in nearby_minima.items():
        to_minimum = minimum - point
        remainder = to_minimum - newton_step
        if remainder @ remainder <= MAX_REMAINING_FRACTION**2 * (to_minimum @ to_minimum):
            return index
    weights = point * scaled_objective.scale
    first_step = newton_step if newton_step.any() else perturbation
    optimiser = scaled_objective.create_final_optimiser(point, first_step)
    for _ in range(MAX_PERTURBATIONS):
        descent = context.descend(weights, optimiser, DESCENT_ORIGIN)
        if descent.outcome != "saddle":
            break
        retry_stds = abs(offset) / 10 * scaled_objective.scale
        weights = descent.weights + retry_stds * context.rng.standard_normal(size)
    if descent.outcome == "converged":
        nearby_minima[descent.find] = descent.weights / scaled_objective.scale
    return descent.find
