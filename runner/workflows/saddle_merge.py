"""Merging of the results of `connect` into a search's tables.

A minimum that only `connect` found belongs to no run: its `first_run` is null, and its record is in
the summary table `connect_minima`. Minimum ids are ranks, so all minima are renumbered.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowlands.store.result_set import ResultSet, SummaryTables, read_minimum_row
from lowlands.store.schemas import (
    LIFETIME_PERMANENT,
    build_connect_minima_table,
    build_weights_column,
    replace_columns,
)
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.minima.index import MinimaIndex

CONNECT_SOURCE_NAME = "connect"
MAX_MESSAGE_LENGTH = 200
# Times `DistanceMetric.loss_tolerance`; only minima within this loss window are compared.
LOSS_WINDOW_FACTOR = 10


def merge_saddle_results(
    result_set: ResultSet,
    problem_index: int,
    geometry: DistanceMetric,
    saddle_results: ResultSet,
    minima_count: int,
) -> ResultSet:
    """Return `result_set` with the problem's landscape replaced by `saddle_results`."""
    name = result_set.manifest["problems"][problem_index]["name"]
    tables = result_set.summary_tables
    is_other_problem = pc.field("problem") != name
    search_minima = tables.minima.filter(result_set.get_search_minima_mask())
    # Exclude the minima of a truncated task, since a later call may not find them again.
    chunks = [chunk for chunk in saddle_results.chunks if chunk.lifetime == LIFETIME_PERMANENT]
    candidates = replace(saddle_results, chunks=chunks).get_table("finds")
    ids = _match_minima(result_set, search_minima.filter(~is_other_problem), candidates, geometry)

    # The new minima have provisional ids, above all existing ones.
    is_new = ids < 0
    ids[is_new] = len(tables.minima) + np.arange(is_new.sum())
    new_minima = _build_minima_rows(saddle_results, is_new, ids[is_new], tables.minima.schema)
    retained_minima = tables.minima.filter(is_other_problem | pc.field("first_run").is_valid())
    saddles = _build_saddle_table(saddle_results.get_table("crossings"), ids)
    connect_minima = build_connect_minima_table(candidates.filter(is_new), ids[is_new])
    merged_tables = tables._replace(
        minima=pa.concat_tables([retained_minima, new_minima]),
        saddles=_replace_problem_rows(tables.saddles, name, saddles),
        connect_minima=_replace_problem_rows(tables.connect_minima, name, connect_minima),
    )

    problem_names = [entry["name"] for entry in result_set.manifest["problems"]]
    landscapes = result_set.manifest.get("landscapes", {}) | {
        name: _build_landscape_metadata(saddle_results, minima_count)
    }
    manifest = result_set.manifest | {"landscapes": landscapes}
    return ResultSet(manifest, result_set.chunks, _renumber_minima(merged_tables, problem_names))


def _match_minima(
    result_set: ResultSet, search_minima: pa.Table, candidates: pa.Table, geometry: DistanceMetric
) -> np.ndarray:
    """Return the id in `search_minima` that matches each of `candidates`, or -1 if none."""
    losses = candidates["loss"].to_numpy()
    relative_tolerance = LOSS_WINDOW_FACTOR * geometry.loss_tolerance
    max_resolution = search_minima["resolution"].to_numpy().max(initial=0.0)
    tolerances = relative_tolerance * (np.abs(losses) + geometry.loss_floor)
    tolerances += candidates["resolution"].to_numpy() + max_resolution
    window_bounds = [losses - tolerances, losses + tolerances]
    is_near = np.zeros(len(search_minima), bool)
    for start, stop in np.searchsorted(search_minima["loss"].to_numpy(), window_bounds).T:
        is_near[start:stop] = True
    near_ids = search_minima["minimum"].to_numpy()[is_near].tolist()
    index = MinimaIndex(geometry, [result_set.get_minimum(minimum_id) for minimum_id in near_ids])
    matches = [
        index.find_duplicate(read_minimum_row(candidates, row_index), len(index))
        for row_index in range(len(candidates))
    ]
    return np.array([-1 if match is None else near_ids[match] for match in matches], np.int64)


def _build_minima_rows(
    saddle_results: ResultSet, is_new: np.ndarray, new_ids: np.ndarray, schema: pa.Schema
) -> pa.Table:
    """Return rows of the search's `minima`, for the finds of `saddle_results` where `is_new`."""
    tables = saddle_results.summary_tables
    rows = tables.minima.take(tables.links["minimum"][: len(is_new)].filter(is_new))
    row_count = len(rows)
    for name in set(schema.names) - set(rows.column_names):  # the metrics of other problems
        rows = rows.append_column(name, pa.array(np.full(row_count, np.nan)))
    return replace_columns(
        rows.select(schema.names).cast(schema),
        minimum=new_ids,
        hits=[0] * row_count,
        found_by=[CONNECT_SOURCE_NAME] * row_count,
        first_run=[None] * row_count,
        first_find=[None] * row_count,
    )


def _replace_problem_rows(table: pa.Table | None, name: str, rows: pa.Table) -> pa.Table:
    """Return `rows`, followed by the rows of `table` for problems other than `name`."""
    if table is None:
        return rows
    return pa.concat_tables([rows, table.filter(pc.field("problem") != name)])


def _renumber_minima(tables: SummaryTables, problem_names: list[str]) -> SummaryTables:
    """Sort the minima and saddles of `tables`, and replace each id with its rank."""
    minima = _sort_by_problem_and_loss(tables.minima, problem_names)
    old_ids = minima["minimum"].to_numpy()
    id_map = np.zeros(old_ids.max(initial=0) + 1, np.int64)
    id_map[old_ids] = np.arange(len(minima))

    def map_ids(table: pa.Table) -> pa.Table:
        return replace_columns(table, minimum=id_map[table["minimum"].to_numpy()])

    saddles = _sort_by_problem_and_loss(tables.saddles, problem_names)
    return tables._replace(
        minima=map_ids(minima),
        links=map_ids(tables.links),
        saddles=_renumber_saddles(saddles, minima, id_map),
        connect_minima=map_ids(tables.connect_minima).sort_by("minimum"),
    )


def _sort_by_problem_and_loss(table: pa.Table, problem_names: list[str]) -> pa.Table:
    """Sort `table` in the order of `problem_names`, and then by ascending loss."""
    problem_indices = pc.index_in(table["problem"], pa.array(problem_names)).to_numpy()
    return table.take(np.lexsort([table["loss"].to_numpy(), problem_indices]))


def _build_saddle_table(connections: pa.Table, ids: np.ndarray) -> pa.Table:
    """Build the saddle table with the old minimum ids; `_renumber_saddles` completes it."""
    placeholder = np.zeros(len(connections))
    columns = {
        "problem": connections["problem"],
        "saddle": np.arange(len(connections)),
        "loss": connections["loss"],
        "minimum_a": ids[connections["a"].to_numpy()],
        "minimum_b": ids[connections["b"].to_numpy()],
        "barrier_a": placeholder,
        "barrier_b": placeholder,
        "curvature": connections["curvature"],
        "gradient_norm": connections["gradient_norm"],
        "at_bound": connections["at_bound"],
        "weights": build_weights_column(connections["weights"].to_numpy()),
    }
    return pa.table(columns)


def _renumber_saddles(saddles: pa.Table, minima: pa.Table, id_map: np.ndarray) -> pa.Table:
    """Renumber `saddles` and compute their barriers, with the lower minimum first.

    `id_map` holds each minimum's new id, indexed by its old id.
    """
    endpoints = [id_map[saddles[name].to_numpy()] for name in ("minimum_a", "minimum_b")]
    a, b = np.sort(endpoints, axis=0)
    losses = saddles["loss"].to_numpy()
    minimum_losses = minima["loss"].to_numpy()
    return replace_columns(
        saddles,
        saddle=np.arange(len(saddles)),
        minimum_a=a,
        minimum_b=b,
        barrier_a=losses - minimum_losses[a],
        barrier_b=losses - minimum_losses[b],
    )


def _build_landscape_metadata(saddle_results: ResultSet, minima_count: int) -> dict[str, Any]:
    """Return the manifest entry of a saddle search: its request, cost and stop reason."""
    (run,) = saddle_results.summary_tables.runs.select(["stop_reason", "evaluations"]).to_pylist()
    failures = saddle_results.get_table("failures")
    reason_counts = pc.value_counts(failures["reason"]).to_pylist()
    return run | {
        "minima": minima_count,
        "seconds": saddle_results.manifest["elapsed_seconds"],
        "failures": {entry["values"]: entry["counts"] for entry in reason_counts},
        "message": next(filter(None, failures["message"].to_pylist()), "")[:MAX_MESSAGE_LENGTH],
        "is_behind": False,  # whether the search was resumed after `connect`
    }
