"""Parameter sweeps over the Cartesian product of setting values."""

import itertools
import math
from collections.abc import Collection
from typing import Any

from lowlands.experiments.experiment import check_run_count, format_setting_value
from lowlands.problems.base import Problem
from lowlands.strategies.base import Strategy
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.registry import resolve_strategy


def grid(
    base: Problem | Strategy | type[Strategy] | str, /, **values: Collection[object]
) -> list[Problem] | list[Strategy]:
    """Return a copy of a strategy or problem for each combination of `values`.

    Args:
        base: A problem, or a strategy given as an instance, a class or a name.
        **values: The values of each setting to sweep.

    Returns:
        The copies, each named after its combination, such as "islands islands=4".

    Example:
        >>> results = ll.run(problem, ll.grid(ll.Islands(), islands=[1, 4, 16]))
        >>> results.strategies
        ['islands islands=1', 'islands islands=4', 'islands islands=16']
    """
    if not isinstance(base, Problem):
        base = resolve_strategy(base() if isinstance(base, type) else base)
    replace = getattr(base, "replace", None)
    if replace is None:
        raise LowlandsError(f"a {type(base).__name__} has no settings to sweep")
    label = base.name if isinstance(base, Problem) else base.label
    return [replace(**overrides) for overrides in expand_sweep(label, values)]


def expand_sweep(label: str, values: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of each combination of `values`, with a `name` prefixed by `label`."""
    for name, options in values.items():
        if isinstance(options, str) or not hasattr(options, "__len__") or not len(options):
            raise LowlandsError(f"a sweep needs a list of values for {name}; got {options!r}")
    check_run_count(math.prod(len(options) for options in values.values()))
    variants = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
    return [
        {"name": " ".join([label, *(f"{k}={format_setting_value(v)}" for k, v in variant.items())])}
        | variant
        for variant in variants
    ]
