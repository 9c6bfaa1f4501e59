"""Ranking of optimisers by the times of their improvements."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

Trace = list[tuple[float, float]]  # (seconds, loss) at each improvement

# Solvers stop at slightly different losses in one minimum; all of them count as reaching it.
LOSS_RTOL = 1e-6


def get_final_loss(trace: Trace) -> float:
    """Return the last loss of `trace`, or inf if it is empty."""
    return trace[-1][1] if trace else math.inf


def get_time_to_target(trace: Trace, target: float) -> float:
    """Return the time at which `trace` first reached `target`, or inf if it never did."""
    return next((seconds for seconds, loss in trace if loss <= target), math.inf)


def rank_traces[Key](traces: Mapping[Key, Trace]) -> list[Key]:
    """Sort the keys of `traces` by final loss, breaking ties for the best by time to it."""
    target = min(map(get_final_loss, traces.values())) * (1 + LOSS_RTOL)
    return sorted(
        traces,
        key=lambda key: (get_time_to_target(traces[key], target), get_final_loss(traces[key])),
    )


def find_fastest_baseline(runs: Mapping[str, Sequence[Trace]]) -> tuple[float, str, float]:
    """Return the lowest median loss, the baseline fastest to it, and its median time."""
    medians = [np.median([get_final_loss(trace) for trace in traces]) for traces in runs.values()]
    target = float(min(medians)) * (1 + LOSS_RTOL)
    times = {
        baseline: float(np.median([get_time_to_target(trace, target) for trace in traces]))
        for baseline, traces in runs.items()
    }
    baseline = min(times, key=times.__getitem__)
    return target, baseline, times[baseline]
