"""Perturbations that move a trained network out of its basin, and preserve most of its fit."""

import bisect
import itertools
import math

import numpy as np

from lowlands.strategies.objectives.base import Objective
from lowlands.strategies.operators.context_protocol import OperatorContext
from lowlands.strategies.operators.hidden_units import (
    get_layout,
    remove_and_split_unit,
    reseed_units,
)

# A move samples its strength from a wide range, since no single value suited all benchmark
# problems.
CANDIDATE_COUNT = 24  # per new unit: enough to find a useful one, at the cost of a few gradients
SHAKE_SCALE_RANGE = (0.4, 1.2)
SHAKE_NOISE_RANGE = (0.7, 1.4)  # of a layer's std; with less, a descent returns to its basin
SHRINK_SCALE_RANGE = (0.15, 0.7)
SHRINK_NOISE_RANGE = (0.03, 0.4)  # relative to random initialisation
# Against 1 for other moves, in a large network, where one unit matters little.
SHAKE_MOVE_WEIGHT = 4.0


def sample_log_uniform(rng: np.random.Generator, interval: tuple[float, float]) -> float:
    """Sample a number from the log-uniform distribution on `interval`."""
    return interval[0] * math.exp(rng.random() * math.log(interval[1] / interval[0]))


def apply_reseed_move(context: OperatorContext, weights: np.ndarray) -> np.ndarray:
    """Reinitialise k hidden units, where k has probability 2^-k.

    The best of many candidates suits smooth targets, and a single random candidate suits targets
    like parity, so each is used in half of the moves.
    """
    unit_count = int(context.rng.geometric(0.5))
    candidate_count = CANDIDATE_COUNT if context.rng.random() < 0.5 else 1
    return reseed_units(context, weights, unit_count, candidate_count)


def apply_shrink_move(context: OperatorContext, weights: np.ndarray) -> np.ndarray:
    """Shrink and perturb (Ash and Adams, 2020), after reinitialising a unit with probability 0.5.

    Small weights unsaturate the units, which can then change roles.
    """
    rng = context.rng
    if rng.random() < 0.5:
        weights = reseed_units(context, weights, 1, CANDIDATE_COUNT)
    (noise,) = context.objective.draw(rng, 1, sample_log_uniform(rng, SHRINK_NOISE_RANGE))
    return sample_log_uniform(rng, SHRINK_SCALE_RANGE) * weights + noise


def apply_shake_move(context: OperatorContext, weights: np.ndarray) -> np.ndarray:
    """Add noise of about each layer's weight magnitude, so that many units change roles."""
    rng = context.rng
    layout = get_layout(context)
    noise = sample_log_uniform(rng, SHAKE_NOISE_RANGE)
    layers = [rng.normal(layer, noise * layer.std()) for layer in layout.split_weights(weights)]
    return sample_log_uniform(rng, SHAKE_SCALE_RANGE) * layout.join_layers(layers)


MOVES = {
    "reseed": apply_reseed_move,
    "shrink": apply_shrink_move,
    "shake": apply_shake_move,
    "split": remove_and_split_unit,
}


def should_use_unit_operators(objective: Objective) -> bool:
    """Return whether "auto" selects the hidden unit operators, which work best with rows."""
    return objective.has_hidden_units and objective.rows is not None


def is_large_network(objective: Objective) -> bool:
    """Return whether `objective` uses unit operators and is too large for dense BFGS."""
    return should_use_unit_operators(objective) and objective.traits.default_optimiser == "lbfgs"


def get_default_move_weights(objective: Objective) -> dict[str, float]:
    """Return the relative probabilities of the moves that suit the network of `objective`."""
    third_move = {"shake": SHAKE_MOVE_WEIGHT} if is_large_network(objective) else {"split": 1.0}
    return {"reseed": 1.0, "shrink": 1.0, **third_move}


def sample_move(rng: np.random.Generator, move_weights: dict[str, float]) -> str:
    """Sample the name of a move, with probability proportional to `move_weights`."""
    cumulative_weights = list(itertools.accumulate(move_weights.values()))
    index = bisect.bisect_left(cumulative_weights, rng.random() * cumulative_weights[-1])
    return list(move_weights)[index]
