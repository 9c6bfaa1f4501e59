"""Plain-text rendering of a search's progress, for a terminal, a log or a notebook."""

import bisect
import math
import textwrap
from collections.abc import Sequence

from lowlands.store.progress_file import MAX_DISPLAYED_STRATEGIES, Progress
from lowlands.strategies.common.errors import escape_control_characters
from lowlands.utils.formatting import format_count, format_number

MAX_STRATEGIES_PER_LINE = 4
MIN_NAME_WIDTH = 10
MAX_NAME_WIDTH = 40
SPARKLINE_WIDTH = 20
UNICODE_BARS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
ASCII_BARS = "_.-~=+*#"  # for a terminal without Unicode
SPARKLINE_DECADES = 3  # orders of magnitude that the bars span, in the loss above the lowest loss


def _truncate_name(text: str, width: int = MAX_NAME_WIDTH) -> str:
    """Return `text` on one line, with its middle elided if it exceeds `width`."""
    name = " ".join(escape_control_characters(text).split())
    half = (width - 2) // 2
    return name if len(name) <= width else f"{name[:half]}..{name[-half:]}"


def _has_multiple_problems(progress: Progress) -> bool:
    return progress.standings[0].problem != progress.standings[-1].problem


def format_duration(seconds: float) -> str:
    """Format `seconds` as, for example, "42 s", "7 min" or "2.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_progress_status(progress: Progress) -> str:
    """Format the stage or the minima count and throughput, busy workers and time left."""
    activity = progress.stage or (
        f"{format_count(progress.minima, 'minimum', 'minima')}, "
        f"{progress.evaluations_a_second:,.0f} evaluations/s"
    )
    if progress.seconds_left == 0 and progress.stage:
        return f"{activity}, with {format_count(progress.evaluations, 'evaluation')}"
    if progress.seconds_left == 0 or not progress.workers:
        return activity
    # Stages differ in speed, and `connect` usually finishes before its budget is exhausted.
    bound = "up to " if progress.stage else ""
    remaining_text = f"{bound}{format_duration(progress.seconds_left)} left"
    if progress.seconds_left == math.inf:
        remaining_text = "time left unknown"
    workers = format_count(progress.workers, "worker")
    return f"{activity}, {progress.busy:.1f} of {workers} busy, {remaining_text}"


def format_progress_line(progress: Progress) -> str:
    """Format `progress` as one log line.

    A workload with stages, such as a fit, shows its stage instead of losses.
    """
    losses = []
    for entry in progress.standings[:MAX_STRATEGIES_PER_LINE]:
        prefix = f"{entry.problem}: " if _has_multiple_problems(progress) else ""
        name = prefix + entry.strategy
        losses.append(f"{_truncate_name(name)} {format_number(entry.best_loss, 6)}")
    loss_text = "" if progress.stage else f"best loss: {', '.join(losses)}; "
    return f"{progress.seconds:5.0f} s  {loss_text}{format_progress_status(progress)}"


def _render_sparklines(records: Sequence[Progress], row_count: int, bars: str) -> list[str]:
    """Render a sparkline of the best loss against time for the first `row_count` strategies.

    Samples are evenly spaced in time, and the sparklines of one problem share a scale.
    """
    latest = records[-1]
    times = [record.seconds for record in records]
    sample_times = [latest.seconds * (k + 1) / SPARKLINE_WIDTH for k in range(SPARKLINE_WIDTH - 1)]
    record_indices = [
        *(bisect.bisect(times, sample_time) - 1 for sample_time in sample_times),
        len(records) - 1,
    ]
    entries = latest.standings[:row_count]
    rows = [
        [records[i].standings[k].best_loss if i >= 0 else math.inf for i in record_indices]
        for k in range(len(entries))
    ]
    sparklines = []
    for entry, row in zip(entries, rows, strict=True):
        same_problem_rows = [
            losses
            for other, losses in zip(entries, rows, strict=True)
            if other.problem == entry.problem
        ]
        finite_losses = [loss for losses in same_problem_rows for loss in losses if loss < math.inf]
        lowest = min(finite_losses, default=0.0)
        span = max(finite_losses, default=0.0) - lowest or 1.0
        heights = [
            math.log10(1 + (loss - lowest) / span * (10**SPARKLINE_DECADES - 1)) / SPARKLINE_DECADES
            for loss in row
        ]
        characters = [bars[round(h * (len(bars) - 1))] if h < math.inf else " " for h in heights]
        sparklines.append("".join(characters))
    return sparklines


def render_progress_table(
    records: Sequence[Progress],
    has_unicode: bool = True,
    terminal_size: tuple[int, int] = (100, 100),
) -> str:
    """Render the last of `records` as a table, with a best-loss sparkline per strategy.

    The table fits within `terminal_size`, given as (columns, lines), where possible.
    """
    width, height = terminal_size
    latest = records[-1]
    footer = textwrap.fill(
        f"After {format_duration(latest.seconds)}: {format_progress_status(latest)}", width
    )
    if latest.stage:
        return footer
    has_headings = _has_multiple_problems(latest)
    lines_per_row = 2 if has_headings else 1
    row_count = min(MAX_DISPLAYED_STRATEGIES, max((height - 5) // lines_per_row, 1))
    time_axis = "0" + format_duration(latest.seconds).rjust(SPARKLINE_WIDTH - 1)
    rows = [[time_axis, "best loss", "minima", "evaluations", "done"]]
    sparklines = _render_sparklines(records, row_count, UNICODE_BARS if has_unicode else ASCII_BARS)
    entries = latest.standings[:row_count]
    for entry, sparkline in zip(entries, sparklines, strict=True):
        counts = [f"{entry.minima:,}", f"{entry.evaluations:,}", f"{entry.runs_done}/{entry.runs}"]
        rows.append([sparkline, format_number(entry.best_loss, 6), *counts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *value_rows = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    name_width = min(max(width - len(header) - 2, MIN_NAME_WIDTH), MAX_NAME_WIDTH)
    names = [_truncate_name(entry.strategy, name_width) for entry in entries]
    name_width = max(map(len, ["strategy", *names]))
    lines = [f"{'strategy'.ljust(name_width)}  {header}"]
    for k, entry in enumerate(entries):
        if has_headings and (not k or entry.problem != entries[k - 1].problem):
            lines.append(_truncate_name(entry.problem, width - 1) + ":")
        lines.append(f"{names[k].ljust(name_width)}  {value_rows[k]}")
    ellipsis = ["..."] if len(latest.standings) > row_count else []
    return "\n".join([*lines, *ellipsis, footer])
