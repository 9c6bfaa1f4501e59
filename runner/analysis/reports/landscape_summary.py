"""Text summary of the saddle search of `connect`."""

from lowlands.analysis.landscape import barriers
from lowlands.analysis.result_reader import ResultReader
from lowlands.strategies.common.errors import escape_control_characters
from lowlands.utils.formatting import format_count, format_number

MAX_LISTED_MINIMA = 12  # minimum ids in one summary sentence
FAILURE_DESCRIPTIONS = {
    "lost": "did not converge to a saddle",
    "flat": "ended at an inflection or in a flat region, with no negative curvature",
    "sharp": "ended at an apparently non-differentiable point, where no saddle is defined",
    "open": "found a saddle with no minimum on one side",
    "failed": "reached points where the loss cannot be computed",
    "false": "started at a listed minimum that is itself a saddle (see results.curvature())",
}


def format_barrier_summary(reader: ResultReader, problem: str) -> list[str]:
    """Return the summary lines of `connect` for `problem`, or [] if it has not run."""
    if not barriers.is_connected(reader, problem):
        return []
    metadata = reader.manifest["landscapes"][problem]
    basins = barriers.build_basin_table(reader, problem)
    disconnected_ids = basins.minimum[basins.group != basins.minimum[0]].tolist()
    lines = _format_discoveries(reader, problem)
    if disconnected_ids:
        id_list = ", ".join(map(str, disconnected_ids[:MAX_LISTED_MINIMA]))
        ellipsis = ", ..." if len(disconnected_ids) > MAX_LISTED_MINIMA else ""
        verb = "is" if len(disconnected_ids) == 1 else "are"
        lines.append(
            f"Of {len(basins):,} selected minima, {len(disconnected_ids):,} {verb} not yet "
            f"connected to the lowest: {id_list}{ellipsis}."
        )
    elif len(basins) > 1:
        deepest = basins.loc[basins.barrier.idxmax()]
        lines.append(
            f"All {len(basins):,} selected minima are connected. Minimum {int(deepest.minimum)} "
            "has the highest barrier to a lower minimum: "
            f"{format_number(float(deepest.barrier))}, over the known saddles."
        )
    if advice := format_resume_advice(reader, problem):
        lines.append(advice)
    elif disconnected_ids and metadata["failures"]:
        failure_texts = [
            f"{count:,} {FAILURE_DESCRIPTIONS[reason]}"
            for reason, count in metadata["failures"].items()
        ]
        lines.append(f"Of the failed saddle searches, {'; '.join(failure_texts)}.")
    if disconnected_ids and metadata["message"]:
        lines.append(f"First evaluation error: {escape_control_characters(metadata['message'])}")
    return lines


def _format_discoveries(reader: ResultReader, problem: str) -> list[str]:
    """Return lines on the saddles and additional minima that `connect` found."""
    metadata = reader.manifest["landscapes"][problem]
    minima = reader.minima[reader.minima.problem == problem]
    new_minima = minima[~minima.minimum.isin(reader.searched_minima.minimum)]
    saddle_count = len(barriers.get_saddle_edges(reader, problem))
    lines = [
        f"The saddle search found {format_count(saddle_count, 'saddle')} and "
        f"{format_count(len(new_minima), 'additional minimum', 'additional minima')}, in "
        f"{metadata['seconds']:.1f} s and {format_count(metadata['evaluations'], 'evaluation')}."
    ]
    lowest = minima.iloc[0]
    is_new = lowest.minimum in set(new_minima.minimum)
    if is_new and lowest.loss + lowest.resolution < reader.get_best(problem).loss:
        lines.append(
            f"Minimum {lowest.minimum}, found by the saddle search, is lower than the "
            f"original search's best: {format_number(float(lowest.loss), 7)}."
        )
    return lines


def format_resume_advice(reader: ResultReader, problem: str) -> str:
    """Return advice on resuming `connect` for `problem`, or "" if it is complete."""
    metadata = reader.manifest["landscapes"][problem]
    if (limit := metadata["stop_reason"]) in ("evaluations", "seconds"):
        return f"The budget is exhausted; to resume, run connect with a larger total for {limit}."
    if metadata["stop_reason"] != "finished":
        return "The saddle search was stopped early; run connect again to resume."
    if metadata["is_behind"]:
        return "The search was resumed after connect; run connect again to include its new minima."
    return ""
