"""An experiment's results as Arrow tables, from memory or from a results directory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowlands.store.schemas import build_schemas
from lowlands.strategies.common.records import Minimum

# Columns that only Lowlands reads.
PRIVATE_COLUMNS = ("weights", "refitted", "ensembles", "first_run", "first_find")


class TableChunk(NamedTuple):
    """The rows that one commit adds to a table. `lifetime` says if resuming keeps them."""

    table: str
    lifetime: str
    rows: pa.Table


class SummaryTables(NamedTuple):
    """The tables that are rebuilt at each commit."""

    runs: pa.Table
    # `first_run` and `first_find` identify a row of `finds`; they are null if no run found it.
    minima: pa.Table
    links: pa.Table  # run, find, minimum; a row for each row of `finds`, in (run, find) order
    saddles: pa.Table | None = None  # once `connect` has run
    # The minima that only `connect` found: problem, minimum and the fields of `Minimum`, by id.
    connect_minima: pa.Table | None = None


def drop_private_columns(table: pa.Table) -> pa.Table:
    """Return `table` without the columns that only Lowlands reads."""
    return table.drop_columns([name for name in PRIVATE_COLUMNS if name in table.column_names])


def fill_minimum_ids(descents: pa.Table, links: pa.Table | None) -> pa.Table:
    """Return `descents` with the column `minimum` filled in through `links`.

    `minimum` is the id that all runs of a problem share, and `find` is an index within one run.
    """
    minimum_ids = pa.nulls(len(descents), pa.int64())
    if links is not None:
        find_indices = descents["find"].fill_null(-1).to_numpy()
        run_offsets = np.searchsorted(links["run"].to_numpy(), descents["run"].to_numpy())
        row_indices = pa.array(run_offsets + find_indices, mask=find_indices < 0)
        minimum_ids = links["minimum"].take(row_indices)
    return descents.set_column(descents.schema.get_field_index("minimum"), "minimum", minimum_ids)


def read_minimum_row(table: pa.Table, row_index: int) -> Minimum:
    """Return the minimum in row `row_index` of `table`, which is `finds` or `connect_minima`."""
    cells = [table[name][row_index] for name in Minimum._fields]
    return Minimum._make(
        np.array(cell.values) if isinstance(cell, pa.ListScalar) else cell.as_py() for cell in cells
    )


def drop_noisy_samples(history: pa.Table, runs: pa.Table) -> pa.Table:
    """Drop the single samples that a noisy run added to `history` before detecting noise."""
    is_noisy = runs["best_calls"].to_numpy()[history["run"].to_numpy()] > 0
    is_single_sample = is_noisy & np.isnan(history["best_error"].to_numpy())
    return history.filter(~is_single_sample) if is_single_sample.any() else history


@dataclass
class ResultSet:
    """The complete results of an experiment, as of one commit."""

    manifest: dict[str, Any]
    chunks: list[TableChunk]
    summary_tables: SummaryTables

    @cached_property
    def _finds(self) -> pa.Table:
        return self.get_table("finds")

    def get_minimum(self, minimum_id: int) -> Minimum:
        """Return the record of row `minimum_id` of `minima`, with its weights."""
        tables = self.summary_tables
        run_index = tables.minima["first_run"][minimum_id].as_py()
        if run_index is None:
            assert tables.connect_minima is not None
            row_index = np.searchsorted(tables.connect_minima["minimum"].to_numpy(), minimum_id)
            return read_minimum_row(tables.connect_minima, int(row_index))
        run_offset = int(np.searchsorted(tables.links["run"].to_numpy(), run_index))
        find_index = tables.minima["first_find"][minimum_id].as_py()
        return read_minimum_row(self._finds, run_offset + find_index)

    def get_search_minima_mask(self) -> np.ndarray:
        """Return, for each row of `minima`, whether a run found it, and not only `connect`."""
        return self.summary_tables.minima["first_run"].is_valid().to_numpy()

    def get_table(self, name: str) -> pa.Table:
        """Return the chunked table `name`, concatenated and sorted by run."""
        schema = build_schemas(self.manifest["tables"])[name]
        chunk_tables = [chunk.rows for chunk in self.chunks if chunk.table == name]
        table = pa.concat_tables([schema.empty_table(), *chunk_tables])
        run_indices = table["run"].to_numpy()
        if (np.diff(run_indices) < 0).any():
            table = table.take(np.argsort(run_indices, kind="stable"))
        if name == "history":
            return drop_noisy_samples(table, self.summary_tables.runs)
        return fill_minimum_ids(table, self.summary_tables.links) if name == "descents" else table
