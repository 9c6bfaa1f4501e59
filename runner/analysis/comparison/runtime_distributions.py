"""Runtime distributions: evaluations needed to reach each of many targets, as in COCO."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lowlands.analysis.comparison import statistics
from lowlands.analysis.comparison.problem_ranking import ProblemRanking, format_failure_counts
from lowlands.settings import DEFAULT_PRECISION
from lowlands.strategies.common.errors import LowlandsError

# COCO's targets: five per decade, from 100 above the optimum down to 1e-8.
TARGET_COUNT = 51
MAX_TARGET_OFFSET = 100.0
RUNTIME_COLUMNS = [
    "problem",
    "strategy",
    "gap",
    "target_loss",
    "success_rate",
    "expected_evaluations",
]

TargetOffsets = Sequence[float] | None


class Targets(NamedTuple):
    """A problem's targets, easiest first."""

    offsets: np.ndarray  # above the optimum, or else above the lowest loss found
    losses: np.ndarray


def _validate_offsets(target_offsets: Sequence[float]) -> np.ndarray:
    try:
        values = np.unique(np.asarray(target_offsets, float))[::-1]
    except (TypeError, ValueError):
        values = np.empty(0)
    if not len(values) or not np.isfinite(values).all() or values[-1] < 0:
        raise LowlandsError(f"gaps must be finite non-negative numbers, got {target_offsets!r:.60}")
    return values


def compute_targets(ranking: ProblemRanking, target_offsets: TargetOffsets = None) -> Targets:
    """Return the targets of `ranking`, at `target_offsets` or at the default offsets.

    No target is below the runs' stopping loss, since the runs did not search beyond it.
    """
    optimum = ranking.benchmark.optimum
    reference_loss = ranking.runs.loss_upper_bound.min() if optimum is None else optimum
    stopping_loss = float(np.fmax(ranking.runs.stopping_loss.max(), -math.inf))
    if target_offsets is not None:
        offsets = _validate_offsets(target_offsets)
        if reference_loss + offsets[-1] < stopping_loss:
            raise LowlandsError(
                f'the runs of "{ranking.runs.problem.iloc[0]}" stop at a gap of '
                f"{stopping_loss - reference_loss:.3g}, so they have no data for a gap of "
                f"{offsets[-1]:g}"
            )
        return Targets(offsets, reference_loss + offsets)
    if optimum is None:
        loss_decrease = ranking.history.groupby("run").best_loss.first().median() - reference_loss
        # If no run improved, the scale is arbitrary.
        max_offset = loss_decrease if loss_decrease > 0 else 1.0
        min_offset = DEFAULT_PRECISION * max_offset
    else:
        max_offset = MAX_TARGET_OFFSET
        min_offset = ranking.benchmark.precision
    if reference_loss + min_offset < stopping_loss:
        min_offset = stopping_loss - reference_loss
    offsets = np.geomspace(
        max_offset if max_offset > min_offset else MAX_TARGET_OFFSET * min_offset,
        min_offset,
        TARGET_COUNT,
    )
    return Targets(offsets, np.maximum(reference_loss + offsets, stopping_loss))


def _compute_hitting_times(
    ranking: ProblemRanking, target_losses: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each strategy's evaluations to reach `target_losses`, shape (targets, runs).

    An entry is infinite if the run never reached the target.
    """
    history = ranking.history
    indices_by_run = history.groupby("run").indices
    evaluations = history.evaluations.to_numpy(float)
    best_losses = history.loss_upper_bound.to_numpy()

    def compute_run_hitting_times(run: int) -> np.ndarray:
        row_indices = indices_by_run.get(run, np.empty(0, int))
        return np.append(evaluations[row_indices], math.inf)[
            np.searchsorted(-best_losses[row_indices], -target_losses)
        ]

    return {
        strategy: np.column_stack([compute_run_hitting_times(run) for run in runs.index])
        for strategy, runs in ranking.runs_by_strategy.items()
    }


def compute_expected_runtimes(
    rankings: dict[str, ProblemRanking], target_offsets: TargetOffsets
) -> pd.DataFrame:
    """Return the expected running time for each problem, strategy and target."""
    rows = []
    for problem, ranking in rankings.items():
        problem_targets = compute_targets(ranking, target_offsets)
        for strategy, hitting_times in _compute_hitting_times(
            ranking, problem_targets.losses
        ).items():
            total_evaluations = ranking.runs_by_strategy[strategy].evaluations.to_numpy()
            success_rates = np.isfinite(hitting_times).mean(axis=1)
            expected_runtimes = statistics.compute_expected_running_time(
                hitting_times, total_evaluations
            )
            rows += [
                (problem, strategy, *row)
                for row in zip(*problem_targets, success_rates, expected_runtimes, strict=True)
            ]
    return pd.DataFrame(rows, columns=RUNTIME_COLUMNS)


def get_evaluation_budget(ranking: ProblemRanking, per_dimension: bool) -> float:
    """Return the runs' evaluation budget, or the most evaluations used if that is larger."""
    runs = ranking.runs
    evaluation_limit = (
        runs.evaluation_limit.min() if np.isfinite(runs.evaluation_limit).any() else 0
    )
    return max(evaluation_limit, runs.evaluations.max()) / (
        ranking.dimension if per_dimension else 1
    )


def compute_runtime_ecdf(
    rankings: dict[str, ProblemRanking], per_dimension: bool, target_offsets: TargetOffsets
) -> pd.DataFrame:
    """Return each strategy's ECDF steps, best first, with problems weighted equally."""
    if not isinstance(per_dimension, bool):
        raise LowlandsError(f"per_dimension must be True or False, got {per_dimension!r:.60}")
    end = max(get_evaluation_budget(ranking, per_dimension) for ranking in rankings.values())
    increments_by_strategy = defaultdict(list)
    for ranking in rankings.values():
        for strategy, hitting_times in _compute_hitting_times(
            ranking, compute_targets(ranking, target_offsets).losses
        ).items():
            hit_costs = hitting_times[np.isfinite(hitting_times)] / (
                ranking.dimension if per_dimension else 1
            )
            increments_by_strategy[strategy].append(
                pd.Series(1 / (hitting_times.size * len(rankings)), hit_costs)
            )
    cost_column = "evaluations_per_dimension" if per_dimension else "evaluations"
    curves = []
    for strategy, increments in increments_by_strategy.items():
        steps = pd.concat([*increments, pd.Series(0.0, [float(end)])]).groupby(level=0).sum()
        # So that reaching all targets gives exactly 1.
        fractions = steps.cumsum().round(12).to_numpy()
        curves.append(
            pd.DataFrame({"strategy": strategy, cost_column: steps.index, "share": fractions})
        )
    curves.sort(key=lambda curve: -curve.share.iloc[-1])
    return pd.concat(curves, ignore_index=True)


def format_ecdf_table(steps: pd.DataFrame) -> pd.DataFrame:
    """Format an ECDF with one row per strategy, at each power of ten and at the end."""
    cost_column = steps.columns[1]
    end = steps[cost_column].max()
    sample_costs = [*(10.0**k for k in range(1, 20) if 10.0**k < round(end)), end]
    rows = [
        [
            strategy,
            *(
                f"{np.max(curve.share[curve[cost_column] <= x].to_numpy(), initial=0):.1%}"
                for x in sample_costs
            ),
        ]
        for strategy, curve in steps.groupby("strategy", sort=False)
    ]
    unit = "" if cost_column == "evaluations" else " D"
    return pd.DataFrame(rows, columns=["strategy", *(f"{x:,.0f}{unit}" for x in sample_costs)])


def format_target_notes(
    rankings: dict[str, ProblemRanking], target_offsets: TargetOffsets = None
) -> list[str]:
    """Return sentences that describe the targets, truncated budgets and failed runs."""
    known_count = sum(ranking.benchmark.optimum is not None for ranking in rankings.values())
    unknown_count = len(rankings) - known_count
    lines = []
    if known_count:
        default_clause = (
            f"{TARGET_COUNT} targets range from {MAX_TARGET_OFFSET:g} above it down to the "
            "precision"
        )
        target_clause = default_clause if target_offsets is None else "the targets lie above it"
        lines.append(
            f"On {known_count} of {len(rankings)} problems the optimum is known, and "
            f"{target_clause}."
        )
    if unknown_count:
        default_clause = (
            f"{TARGET_COUNT} targets range from the median initial loss down to the lowest found"
        )
        target_clause = (
            default_clause
            if target_offsets is None
            else "the targets lie above the lowest loss found"
        )
        lines.append(
            f"On {unknown_count} of {len(rankings)} problems no optimum is known, so "
            f"{target_clause}; they depend on which runs are compared."
        )
    if truncated_count := sum(bool(ranking.truncated_budget) for ranking in rankings.values()):
        lines.append(
            f"On {truncated_count} of them budgets differ, so all runs are truncated to the "
            "smallest."
        )
    if failure_note := format_failure_counts(rankings.values()):
        lines.append(failure_note)
    return lines
