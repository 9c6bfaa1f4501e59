"""Connectivity, minimax paths and barrier heights between minima, from the saddle table."""

import math

import numpy as np
import pandas as pd

from lowlands.analysis.result_reader import ResultReader
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.saddles import graph


def is_connected(reader: ResultReader, problem: str | None = None) -> bool:
    """Return whether `connect` has run on `problem`."""
    is_listed = reader.resolve_problem_name(problem) in reader.manifest.get("landscapes", {})
    return is_listed and reader.result_set.summary_tables.saddles is not None


def get_saddle_edges(reader: ResultReader, problem: str | None = None) -> list[graph.Edge]:
    """Return the saddles of `problem` as edges between minima."""
    name = reader.resolve_problem_name(problem)
    saddles = reader.saddles[reader.saddles.problem == name]
    if not is_connected(reader, name):
        raise LowlandsError(f'"{name}" has no saddles yet; connect it with problem="{name}"')
    columns = [saddles[column].tolist() for column in ("loss", "saddle", "minimum_a", "minimum_b")]
    return list(map(graph.Edge, *columns))


def get_selected_minima(reader: ResultReader, problem: str | None = None) -> list[int]:
    """Return the sorted ids of the minima that `connect` was asked to connect.

    They are the search's lowest minima, plus any equally low minima that `connect` discovered.
    """
    name = reader.resolve_problem_name(problem)
    minima_count = reader.manifest["landscapes"][name]["minima"]
    ids: set[int] = set()
    for table in (reader.minima, reader.searched_minima):
        ids.update(table.minimum[table.problem == name].head(minima_count).tolist())
    return sorted(ids)


def get_saddle_weights(reader: ResultReader, saddle: int) -> np.ndarray:
    """Return the weights of the saddle with the id `saddle`."""
    saddle_count = len(reader.saddles)
    if not isinstance(saddle, int | np.integer) or not 0 <= saddle < saddle_count:
        raise LowlandsError(
            f"there is no saddle {saddle!r}; the saddles table has {saddle_count} rows"
        )
    table = reader.result_set.summary_tables.saddles
    assert table is not None
    return np.array(table["weights"][int(saddle)].values)


def _find_minimax_path(reader: ResultReader, start: int, end: int) -> list[tuple[int, int]] | None:
    """Return the (minimum, saddle) steps from `start` to `end`, or None if no path is known."""
    reader.check_minimum_id(start)
    reader.check_minimum_id(end)
    problem_names = reader.minima.problem
    if problem_names[start] != problem_names[end]:
        raise LowlandsError(f"the minima {start} and {end} belong to different problems")
    edges = get_saddle_edges(reader, problem_names[start])
    return graph.find_minimax_path(edges, int(start), int(end))


def compute_barrier(reader: ResultReader, start: int, end: int) -> float:
    """Return the height above `start` of the minimax path to `end`; infinite if none is known."""
    if (steps := _find_minimax_path(reader, start, end)) is None:
        return math.inf
    start_loss = float(reader.minima.loss[start])
    saddle_losses = [float(reader.saddles.loss[saddle]) for _, saddle in steps]
    return max(saddle_losses, default=start_loss) - start_loss


def build_path_table(reader: ResultReader, start: int, end: int) -> pd.DataFrame:
    """Build the table of `LandscapeResults.path`."""
    if (steps := _find_minimax_path(reader, start, end)) is None:
        raise LowlandsError(
            f"no path between the minima {start} and {end} is known yet; run connect with "
            "more minima or a larger budget"
        )
    rows = [("minimum", start, reader.minima.loss[start])]
    for minimum, saddle in steps:
        rows.append(("saddle", saddle, reader.saddles.loss[saddle]))
        rows.append(("minimum", minimum, reader.minima.loss[minimum]))
    return pd.DataFrame(rows, columns=["kind", "id", "loss"])


def build_basin_table(reader: ResultReader, problem: str | None = None) -> pd.DataFrame:
    """Build the table of `LandscapeResults.basins`."""
    edges = get_saddle_edges(reader, problem)
    selected_minima = get_selected_minima(reader, problem)
    merge_events = {
        merge.higher: merge
        for merge in graph.iter_merge_events(edges, {k: k for k in selected_minima})
    }
    groups: dict[int, int] = {}
    rows = []
    for minimum in selected_minima:
        loss = reader.minima.loss[minimum]
        merge = merge_events.get(minimum)
        groups[minimum] = groups[merge.lower] if merge else minimum
        barrier_columns = (
            (merge.edge.loss - loss, merge.edge.saddle, merge.lower)
            if merge
            else (math.nan, None, None)
        )
        rows.append((minimum, loss, groups[minimum], *barrier_columns))
    table = pd.DataFrame(
        rows, columns=["minimum", "loss", "group", "barrier", "saddle", "leads_to"]
    )
    return table.astype({"saddle": "Int64", "leads_to": "Int64"})
