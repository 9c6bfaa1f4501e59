"""Buffer the rows of task results until they are committed to the tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from lowlands.store.result_set import TableChunk
from lowlands.store.schemas import (
    LIFETIME_INTERRUPTED,
    LIFETIME_PERMANENT,
    LIFETIME_TERMINATION,
    WEIGHTS_TYPE,
    build_weights_column,
)
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.records import DescentRow, Log, Minimum, Point
from lowlands.strategies.execution.task_result import TaskResult

ColumnsByTable = dict[str, list[list[Any]]]  # the first column of each table is the run index


class TaskStartTotals(NamedTuple):
    """A run's totals before a task."""

    evaluations: int
    cpu_seconds: float
    descents: int
    best_loss: float  # only losses below this are added to the history


class RowBuffer:
    """A buffer of uncommitted table rows.

    `problem_names` and `strategy_names` are indexed by run.
    """

    def __init__(
        self, problem_names: pa.Array, strategy_names: pa.Array, schemas: Mapping[str, pa.Schema]
    ) -> None:
        self._problem_names = problem_names
        self._strategy_names = strategy_names
        self._schemas = schemas
        self._tables_by_lifetime: dict[str, ColumnsByTable] = {
            LIFETIME_PERMANENT: {},
            LIFETIME_TERMINATION: {},
            LIFETIME_INTERRUPTED: {},
        }

    def __len__(self) -> int:
        tables = self._tables_by_lifetime.values()
        return sum(len(columns[0]) for table in tables for columns in table.values())

    def _add_columns(
        self, table_name: str, columns: Sequence[Iterable[Any]], lifetime: str = LIFETIME_PERMANENT
    ) -> None:
        tables = self._tables_by_lifetime[lifetime]
        buffered_columns = tables.setdefault(table_name, [[] for _ in columns])
        for column, values in zip(buffered_columns, columns, strict=True):
            column += values

    def _add_rows(self, table_name: str, run_index: int, rows: Sequence[tuple[Any, ...]]) -> None:
        if rows:
            self._add_columns(table_name, [[run_index] * len(rows), *zip(*rows, strict=True)])

    def create_staging_buffer(self) -> "RowBuffer":
        """Return an empty buffer for a run's termination, whose rows are added atomically."""
        return RowBuffer(self._problem_names, self._strategy_names, self._schemas)

    def add_termination_rows(self, staging_buffer: "RowBuffer", is_interrupted: bool) -> None:
        """Add the rows of `staging_buffer`, which came from `create_staging_buffer`."""
        lifetime = LIFETIME_INTERRUPTED if is_interrupted else LIFETIME_TERMINATION
        for table_name, columns in staging_buffer._tables_by_lifetime[LIFETIME_PERMANENT].items():
            self._add_columns(table_name, columns, lifetime)

    def add_task_result(
        self,
        run_index: int,
        task_result: TaskResult,
        minimum_indices: list[int | None],
        start_totals: TaskStartTotals,
    ) -> None:
        """Add the rows of `task_result`.

        Args:
            minimum_indices: For each descent, its permanent index in the run's minima, or None.
        """
        start_evaluations, start_seconds = start_totals.evaluations, start_totals.cpu_seconds
        history = [
            (start_evaluations + evaluations, start_seconds + seconds, loss, error)
            for evaluations, seconds, loss, error in task_result.log.history
            if loss < start_totals.best_loss
        ]
        self._add_rows("history", run_index, history)
        if descent_count := len(minimum_indices):
            columns = vars(task_result.log.descents) | {
                "descent": range(start_totals.descents, start_totals.descents + descent_count),
                "minimum": [None] * descent_count,
                "find": minimum_indices,
                "worker": [task_result.worker] * descent_count,
            }
            ordered_columns = [columns[name] for name in DescentRow._fields]
            self._add_columns("descents", [[run_index] * descent_count, *ordered_columns])
        self.add_log_rows(run_index, task_result.log, task_result.worker)

    def add_history_row(
        self, run_index: int, evaluations: int, cpu_seconds: float, best: Point
    ) -> None:
        """Add a history row for `best` that no task result contains."""
        row = (evaluations, cpu_seconds, best.loss, best.standard_error)
        self._add_rows("history", run_index, [row])

    def add_log_rows(self, run_index: int, log: Log, worker: str = "driver") -> None:
        """Add the rows that a strategy wrote to `log`."""
        for table_name, rows in log.rows.items():
            if "worker" in self._schemas[table_name].names:
                rows = [row._replace(worker=worker) for row in rows]
            self._add_rows(table_name, run_index, rows)

    def add_minimum(self, run_index: int, minimum_index: int, minimum: Minimum) -> None:
        """Add `minimum` as entry `minimum_index` of the run's minima."""
        self._add_rows("finds", run_index, [(minimum_index, *minimum)])

    def take_chunks(self) -> list[TableChunk]:
        """Empty the buffer into chunks, in an order that preserves each run's row order."""
        chunks = []
        for lifetime, tables in self._tables_by_lifetime.items():
            chunks += [
                TableChunk(name, lifetime, self._build_table(name, columns))
                for name, columns in tables.items()
            ]
            tables.clear()
        return chunks

    def _build_table(self, name: str, buffered_columns: list[list[Any]]) -> pa.Table:
        schema = self._schemas[name]
        run_indices, *columns = buffered_columns
        run_column = pa.array(run_indices, pa.int64())
        arrays = [
            self._problem_names.take(run_column),
            run_column,
            self._strategy_names.take(run_column),
        ]
        for column, field in zip(columns, list(schema)[len(arrays) :], strict=True):
            try:
                if field.type == WEIGHTS_TYPE:
                    arrays.append(build_weights_column(column))
                else:
                    arrays.append(pa.array(column, field.type))
            except (pa.ArrowException, TypeError, ValueError) as error:
                raise LowlandsError(f'"{field.name}" of the table "{name}": {error}') from None
        return pa.Table.from_arrays(arrays, schema=schema)
