"""Vectorised operators on thousands of individuals, fast enough to saturate a GPU.

Unlike the operators in `strategies/operators/hidden_units.py`, they do not use the training rows.
"""

import numpy as np

from lowlands.strategies.operators.context_protocol import OperatorContext
from lowlands.strategies.operators.hidden_units import get_layout

SHRINK_PROBABILITY = 0.3
SHRINK_FACTORS = 0.3, 0.9  # small weights unsaturate the units, which can then change roles
MAX_RESEEDED_UNITS = 3
# The scale of a new unit's outgoing weights, relative to random initialisation. Smooth data sets
# benefit most from small ones, which perturb the fit little, and two spirals from large ones.
OUTGOING_FACTORS = 0.1, 1.0


def perturb_units(context: OperatorContext, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reinitialise one to three hidden units of each network, and shrink some networks first.

    Args:
        context: Its objective must have hidden units.
        parents: (k, size) weights.

    Returns:
        The children (k, size), and each one's origin: "reseed" or "shrink".
    """
    rng, layout, parent_count = context.rng, get_layout(context), len(parents)
    is_shrunk = rng.random(parent_count) < SHRINK_PROBABILITY
    shrink_factors = np.where(is_shrunk, rng.uniform(*SHRINK_FACTORS, parent_count), 1.0)
    children = parents * shrink_factors[:, None]
    random_weights = context.objective.draw(rng, parent_count)
    factors = rng.choice(OUTGOING_FACTORS, (parent_count, 1))
    unit_ranks = rng.random((parent_count, sum(layout.hidden))).argsort(1)
    is_reseeded = unit_ranks < rng.integers(1, MAX_RESEEDED_UNITS + 1, (parent_count, 1))
    first_unit = 0
    for depth, width in enumerate(layout.hidden):
        rows, units = is_reseeded[:, first_unit : first_unit + width].nonzero()
        incoming = rows[:, None], layout.layer_indices[depth][units]
        outgoing = rows[:, None], layout.layer_indices[depth + 1][:, units].T
        children[incoming] = random_weights[incoming]
        children[outgoing] = factors[rows] * random_weights[outgoing]
        first_unit += width
    return children, np.where(is_shrunk, "shrink", "reseed").astype(object)


def perturb_coordinates(context: OperatorContext, parents: np.ndarray, std: float) -> np.ndarray:
    """Return `parents` plus Gaussian noise, whose scale is log-normal with median `std`."""
    noise = context.rng.standard_normal(parents.shape)
    noise *= std * np.exp(context.rng.standard_normal((len(parents), 1)))
    return context.objective.nudge(parents, noise)
