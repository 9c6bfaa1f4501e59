"""LaTeX tables for the booktabs package, with user-supplied strings escaped."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lowlands.analysis.comparison import statistics
from lowlands.analysis.comparison.friedman import FriedmanResult, can_run_friedman_test
from lowlands.analysis.comparison.problem_ranking import filter_complete_rankings
from lowlands.analysis.reports import table_formats
from lowlands.strategies.common.errors import LowlandsError

if TYPE_CHECKING:
    from lowlands.analysis.comparison.comparison import Comparison

MIN_DIGITS = 3  # the usual precision in papers
MAX_DIGITS = 17  # enough to round-trip a float64
# Use fixed-point notation if all values are within this range and this ratio of each other.
FIXED_POINT_RANGE = (1e-3, 1e5)
MAX_FIXED_POINT_RATIO = 100
SIGNIFICANCE_MARKS = {"loss": r"\dagger", "cost": r"\ddagger"}
FAILURE_MARK = r"\ast"
LOSS_COLUMNS = ["median_loss", "median_low", "median_high", "best_loss"]
TEXT_COLUMNS = ("problem", "strategy", "other")
LEGEND = [
    "Bold: best mean rank of the runs, which are ranked by loss and then by evaluations.",
    "Dagger: a higher loss than the best. Double dagger: the same loss in more evaluations.",
    "Marks show two-sided Mann-Whitney tests at 0.05, Holm-corrected within each problem.",
]

_ESCAPES = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}


def _escape_latex(text: Any) -> str:
    line = "".join(c if c.isprintable() else " " for c in str(text))
    return line.translate(str.maketrans(_ESCAPES)).replace("--", "-{}-{}")


def _format_tabular(
    cells: pd.DataFrame, column_format: str, notes: Iterable[str], summary_row_count: int = 0
) -> str:
    """Format `cells` as a booktabs tabular, preceded by `notes` as comments.

    The cells and their column names must be escaped already: pandas' own escaping misses characters
    such as `[` and `<`. A rule sets off the last `summary_row_count` rows.
    """
    styler = cells.style.format(str).hide(axis="index")
    lines = styler.to_latex(column_format=column_format, hrules=True).splitlines(keepends=True)
    if summary_row_count:
        lines.insert(lines.index("\\bottomrule\n") - summary_row_count, "\\midrule\n")
    return "".join([*(f"% {_escape_latex(note)}\n" for note in notes), *lines])


def format_plain_table(table: pd.DataFrame, notes: list[str]) -> str:
    """Format a `table` of strings as a tabular, with `notes` as comments."""
    column_format = "".join("l" if name in TEXT_COLUMNS else "r" for name in table)
    cells = table.map(_escape_latex).rename(columns=_escape_latex)
    return _format_tabular(cells, column_format, notes)


def _build_number_formatter(values: np.ndarray, digits: int) -> Callable[[float], str]:
    """Return a math-mode formatter that gives all `values` the same notation.

    The notation is either fixed-point with a common number of decimals, or scientific.
    """
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    min_magnitude = magnitudes.min() if len(magnitudes) else 1.0
    is_fixed_point = min_magnitude >= FIXED_POINT_RANGE[0] and magnitudes.max(initial=0) < min(
        FIXED_POINT_RANGE[1], MAX_FIXED_POINT_RATIO * min_magnitude
    )
    decimals = max(digits - 1 - math.floor(math.log10(min_magnitude)), 0)

    def format_value(value: float) -> str:
        if not math.isfinite(value):
            return r"\infty"
        if value == 0:
            return "0"
        if is_fixed_point:
            return f"{value:.{decimals}f}"
        mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
        return rf"{mantissa}\mathrm{{e}}{{{exponent[0]}}}{exponent[1:]}"

    return format_value


def _build_marked_table(comparison: "Comparison") -> pd.DataFrame:
    """Return the comparison table with known optima subtracted from its losses.

    The added column `is_first` marks the best strategy, and `by` is the criterion ("loss" or
    "cost") on which a strategy is significantly worse.
    """
    table = comparison.table.copy()
    rankings = comparison.rankings
    optima = table.problem.map({name: c.benchmark.optimum or 0.0 for name, c in rankings.items()})
    solved_losses = table.problem.map(
        {name: c.benchmark.solved_loss for name, c in rankings.items()}
    )
    table["is_bound"] = False
    for row_index, problem, strategy in table[["problem", "strategy"]].itertuples():
        ranking = rankings[problem]
        runs = ranking.runs_by_strategy[strategy]
        # Use upper bounds: a noisy mean minus the optimum would be negative half of the time.
        if ranking.benchmark.optimum is not None and runs.error.any():
            upper_bounds = runs.loss_upper_bound.to_numpy()
            interval = statistics.compute_median_interval(upper_bounds)
            table.loc[row_index, LOSS_COLUMNS] = [
                np.median(upper_bounds),
                *interval,
                upper_bounds.min(),
            ]
            table.loc[row_index, "is_bound"] = True
    for name in LOSS_COLUMNS:
        is_solved = table[name].between(2 * optima - solved_losses, solved_losses)
        table[name] = (table[name] - optima).mask(is_solved, 0.0)
    by_problem = table.groupby("problem", sort=False)
    is_ranked = table.problem.map(
        {
            name: len(c.runs_by_strategy) > 1 and not c.has_insufficient_time
            for name, c in rankings.items()
        }
    )
    tests = comparison.tests
    criterion_by_pair = {
        (t.problem, t.strategy, t.other): t.by for t in tests.itertuples() if t.different
    }
    pairs = zip(table.problem, by_problem.strategy.transform("first"), table.strategy, strict=True)
    return table.assign(
        is_first=is_ranked & (table["rank"] == by_problem["rank"].transform("min")),
        by=pd.Series([criterion_by_pair.get(pair, "") for pair in pairs]).where(is_ranked, ""),
        first_loss=by_problem.median_loss.transform("first"),
    )


def _find_distinguishing_digits(table: pd.DataFrame, values: np.ndarray) -> int:
    worse = table[(table.by == "loss") & (table.median_loss != table.first_loss)]
    for digits in range(MIN_DIGITS, MAX_DIGITS):
        format_value = _build_number_formatter(values, digits)
        if all(
            format_value(row.median_loss) != format_value(row.first_loss)
            for row in worse.itertuples()
        ):
            return digits
    return MAX_DIGITS


def _format_percent(fraction: float) -> str:
    return rf"{100 * fraction:.0f}\%"


def _build_strategy_rows(table: pd.DataFrame, format_value: Callable[[float], str]) -> pd.DataFrame:
    """Build the cells for a single problem, with one row per strategy."""
    columns = {"strategy": table.strategy.map(_escape_latex), "median": table.cell}
    if table.median_low.notna().any():
        columns[r"95\% CI"] = [
            "--" if math.isnan(low) else f"${format_value(low)}$ to ${format_value(high)}$"
            for low, high in zip(table.median_low, table.median_high, strict=True)
        ]
    columns["best"] = [f"${format_value(loss)}$" for loss in table.best_loss]
    columns["success"] = table.success_rate.map(_format_percent)
    columns["evaluations to target"] = [
        f"{count:,.0f}" if math.isfinite(count) else r"$\infty$"
        for count in table.expected_evaluations
    ]
    return pd.DataFrame(columns)


def _build_problem_rows(table: pd.DataFrame, comparison: "Comparison") -> pd.DataFrame:
    """Build one row per problem and one column per strategy, followed by any summary rows."""
    strategies = list(table.sort_values("mean_rank", kind="stable").strategy.unique())
    losses = table.pivot(index="problem", columns="strategy", values="cell").fillna("--")
    rankings = filter_complete_rankings(comparison.rankings)
    complete_rows = table[table.problem.isin(rankings)]
    summaries = {}
    if len(complete_rows) and "optimum" in complete_rows and complete_rows.optimum.notna().all():
        fractions = complete_rows.groupby("strategy").targets_reached.mean()
        summaries["targets reached"] = fractions.map(_format_percent)
    if can_run_friedman_test(rankings):
        ranks = FriedmanResult.from_rankings(rankings).ranks
        summaries["mean rank by loss"] = ranks.map("{:.2f}".format)
    cells = pd.concat([losses.loc[list(comparison.rankings)], pd.DataFrame(summaries).T])
    cells = cells[strategies].rename(index=_escape_latex, columns=_escape_latex)
    return cells.reset_index(names="problem", allow_duplicates=True)


def _format_loss_cell(row: Any, format_value: Callable[[float], str]) -> str:
    loss = format_value(row.median_loss)
    loss = rf"\mathbf{{{loss}}}" if row.is_first else loss
    bound = r"{\leq}" if row.is_bound and row.median_loss else ""
    marks = SIGNIFICANCE_MARKS.get(row.by, "") + (FAILURE_MARK if getattr(row, "failed", 0) else "")
    marks = f"{{{marks}}}" if marks.count("\\") > 1 else marks
    return f"${bound}{loss}$" + (rf"\rlap{{$^{marks}$}}" if marks else "")


def format_publication_table(comparison: "Comparison", digits: int | None) -> str:
    """Format the median losses with uniform precision and significance marks."""
    if digits is not None and (type(digits) is not int or not 1 <= digits <= MAX_DIGITS):
        raise LowlandsError(f"digits must be an integer from 1 to {MAX_DIGITS}, got {digits!r}")
    if not comparison.rankings:
        raise LowlandsError("no run has started, so there is no table")
    table = _build_marked_table(comparison)
    has_multiple_problems = len(comparison.rankings) > 1
    displayed_columns = (
        ["median_loss"] if has_multiple_problems else ["median_loss", "best_loss", "median_high"]
    )
    values = table[displayed_columns].to_numpy().ravel()
    format_value = _build_number_formatter(
        values, digits or _find_distinguishing_digits(table, values)
    )
    table["cell"] = [_format_loss_cell(row, format_value) for row in table.itertuples()]
    if has_multiple_problems:
        cells = _build_problem_rows(table, comparison)
        summary_row_count = len(cells) - len(comparison.rankings)
    else:
        cells = _build_strategy_rows(table, format_value)
        summary_row_count = 0
    caption = "The median loss of the runs."
    if "optimum" in table:
        caption += " A known optimum is subtracted, and a loss within its precision is shown as 0."
    if table.is_bound.any():
        caption += " Under noise the value is an upper bound, two standard errors above the mean."
    if "failed" in table:
        caption += " Asterisk: some of the runs failed."
    notes = [caption, *LEGEND, *table_formats.format_comparison_notes(comparison)]
    return _format_tabular(cells, "l".ljust(cells.shape[1], "r"), notes, summary_row_count)
