"""Candidate student architectures, from a linear model up to a maximum weight count."""

import itertools
from collections.abc import Callable

import numpy as np

from lowlands.strategies.networks.layout import Layout

SIZE_RATIO = 1.3  # between consecutive size levels
MAX_SIZE_LEVELS = 14
# Each family maps the first layer's width to all hidden widths. Narrow later layers cost few
# weights.
FAMILIES: tuple[Callable[[int], tuple[int, ...]], ...] = (
    lambda width: (width,),
    lambda width: (width, max(round(0.6 * width), 2)),
    lambda width: (width, *[max(round(0.7 * width), 2)] * 2),
)


def count_weights(input_count: int, hidden: tuple[int, ...], output_count: int) -> int:
    """Return the number of weights, including biases."""
    return Layout((input_count, *hidden, output_count)).size


def count_min_weights(input_count: int, output_count: int) -> int:
    """Return the weight count of a linear model, or of one hidden unit if that is smaller."""
    return min(count_weights(input_count, hidden, output_count) for hidden in [(), (1,)])


def _expand_last_layer(
    input_count: int, hidden: tuple[int, ...], output_count: int, max_weights: int
) -> tuple[int, ...]:
    """Widen the last hidden layer within `max_weights`, up to twice the first layer."""
    while len(hidden) > 1 and hidden[-1] < 2 * hidden[0]:
        wider = (*hidden[:-1], hidden[-1] + 1)
        if count_weights(input_count, wider, output_count) > max_weights:
            break
        hidden = wider
    return hidden


def _find_largest_architectures(
    input_count: int, output_count: int, max_weights: int
) -> list[tuple[int, ...]]:
    """Return each family's largest architecture with at most `max_weights` weights."""
    architectures = []
    for family_index, family in enumerate(FAMILIES):
        candidates = map(family, itertools.count(2 if family_index else 1))
        within_limit = itertools.takewhile(
            lambda candidate: count_weights(input_count, candidate, output_count) <= max_weights,
            candidates,
        )
        architectures += [
            _expand_last_layer(input_count, hidden, output_count, max_weights)
            for hidden in list(within_limit)[-1:]
        ]
    return architectures


def list_architectures(
    input_count: int, output_count: int, max_weights: int
) -> list[tuple[int, ...]]:
    """Return the candidates' hidden widths, in order of increasing weight count."""
    min_weights = count_min_weights(input_count, output_count)
    ratio_count = int(np.log(max_weights / min_weights) / np.log(SIZE_RATIO))
    level_count = min(ratio_count + 2, MAX_SIZE_LEVELS)
    sizes = np.geomspace(max_weights, min_weights, level_count).round().astype(int).tolist()
    architectures = {
        hidden
        for size in sizes
        for hidden in _find_largest_architectures(input_count, output_count, size)
    }
    if count_weights(input_count, (), output_count) <= max_weights:
        architectures.add(())
    return sorted(
        architectures, key=lambda hidden: (count_weights(input_count, hidden, output_count), hidden)
    )
