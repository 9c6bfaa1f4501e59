"""Table output as CSV, JSON and text, with user-supplied strings escaped."""

import json
import math
from typing import TYPE_CHECKING, Any

import pandas as pd

from lowlands.analysis.comparison.friedman import FriedmanResult, can_run_friedman_test
from lowlands.analysis.comparison.problem_ranking import filter_complete_rankings
from lowlands.utils.formatting import format_number

if TYPE_CHECKING:
    from lowlands.analysis.comparison.comparison import Comparison


def _escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    is_number = cell.lstrip("+-").replace(".", "", 1).isdecimal() and cell[1:2] not in "+-"
    return cell if is_number else f"'{cell}"


def to_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, without its index and with spreadsheet formulas escaped."""
    escaped = table.copy()
    for name in table.columns[[dtype.kind not in "biuf" for dtype in table.dtypes]]:
        escaped[name] = table[name].map(_escape_formula)
    return escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")


def to_json(table: pd.DataFrame) -> str:
    """Return `table` as a JSON list of rows, with null for infinite and missing values."""
    finite = table.replace([float("inf"), -float("inf")], float("nan"))
    return (
        json.dumps(finite.astype(object).where(finite.notna(), None).to_dict("records"), indent=1)
        + "\n"
    )


def _format_integer(value: float) -> str:
    return f"{value:,.0f}" if math.isfinite(value) else "-"


def format_column_title(column: str) -> str:
    """Convert a `column` name to a display title."""
    return column.replace("holdout_", "held-out ").replace("rmse", "RMSE").replace("_", " ")


def format_comparison_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format a comparison `table` for display, omitting uninformative columns."""
    formatted = pd.DataFrame({"problem": table.problem, "strategy": table.strategy})
    has_repeats = (table.runs > 1).any()
    if "failed" in table:
        formatted["failed"] = table.failed.map(str) + " of " + table.runs.map(str)
    loss_title = "median loss" if has_repeats else "loss"
    formatted[loss_title] = table.median_loss.map(format_number, digits=6)
    if "best_error" in table and not has_repeats:
        formatted["standard error"] = table.best_error.map(format_number, digits=2)
    if table.median_low.notna().any():
        interval_bounds = zip(table.median_low, table.median_high, strict=True)
        formatted["95% CI"] = [
            f"{format_number(low)} to {format_number(high)}" for low, high in interval_bounds
        ]
    if has_repeats:
        formatted["best"] = table.best_loss.map(format_number, digits=6)
        formatted["success"] = table.success_rate.map("{:.0%}".format)
        formatted["evaluations to target"] = table.expected_evaluations.map(_format_integer)
        formatted["CPU s to target"] = table.expected_cpu_seconds.map(format_number, digits=2)
    else:
        formatted["evaluations"] = table.evaluations.map(_format_integer)
        for name in table.columns[table.columns.str.match("minima$|holdout_")][:3]:
            formatted[format_column_title(name)] = table[name].map(format_number)
    if "optimum" in table:
        formatted["above optimum"] = (table.median_loss - table.optimum).map(
            format_number, digits=3
        )
        formatted["targets"] = table.targets_reached.map("{:.0%}".format, "ignore").fillna("-")
    return formatted if table.problem.nunique() > 1 else formatted.drop(columns="problem")


def format_strategy_conclusion(comparison: "Comparison", problem: str) -> list[str]:
    """Return the conclusion for `problem`, and the success criterion if there are repeats."""
    if problem not in comparison.rankings:
        return []
    ranking = comparison.rankings[problem]
    has_repeats = len(ranking.runs) > len(ranking.runs_by_strategy)
    lines = [comparison.verdicts[problem]]
    if has_repeats:
        target_text = f"a loss of {format_number(ranking.target, 6)}"
        if ranking.target == ranking.benchmark.solved_loss:
            target_text = (
                f"{ranking.benchmark.optimum:.10g}, to within {ranking.benchmark.precision:g}"
            )
        lines.append(
            f"Success means reaching {target_text}. The cost to target is the expected running "
            "time: the runs' total cost until success, divided by the number of successes."
        )
    return lines


def format_comparison_notes(comparison: "Comparison") -> list[str]:
    """Return the lines below a comparison table: each conclusion, then the mean ranks."""
    lines = []
    for problem in comparison.rankings:
        line = " ".join(format_strategy_conclusion(comparison, problem))
        lines.append(f"{problem}: {line}" if len(comparison.rankings) > 1 else line)
    return lines + format_mean_ranks(comparison)


def format_mean_ranks(comparison: "Comparison") -> list[str]:
    """Return the mean ranks across problems, and Friedman's test if it is applicable.

    The result is empty unless there are several problems and several strategies.
    """
    ranks = comparison.table.groupby("strategy").mean_rank.first().sort_values()
    if len(comparison.rankings) < 2 or len(ranks) < 2:
        return []
    lines = [
        "Mean rank across problems: " + ", ".join(f"{s} {r:.2g}" for s, r in ranks.items()) + "."
    ]
    rankings = filter_complete_rankings(comparison.rankings)
    return (
        [*lines, FriedmanResult.from_rankings(rankings).verdict]
        if can_run_friedman_test(rankings)
        else lines
    )


def format_table_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Format `table` to 3 significant digits, or 12 for `target_loss` to keep it distinct."""
    text = table.map(lambda cell: format_number(cell, 3))
    if "target_loss" in table:
        text["target_loss"] = table.target_loss.map("{:.12g}".format)
    return text


def format_comparison_view(comparison: "Comparison", tests: bool) -> pd.DataFrame:
    """Format the pairwise tests if `tests` is true, or else the comparison table."""
    if tests:
        return format_table_cells(comparison.tests)
    return format_comparison_table(comparison.table)
