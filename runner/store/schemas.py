"""The schemas of the chunked tables, derived from the named tuples of their rows."""

import re
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lowlands.strategies.common.annotations import get_field_types
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.records import TABLES, Minimum

WEIGHTS_TYPE = pa.large_list(pa.float64())
_ARROW_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "str": pa.string(),
    "ndarray": WEIGHTS_TYPE,
}
# What a row's annotations may name although its module imports it only under TYPE_CHECKING.
_COLUMN_TYPE_NAMESPACE = {
    "np": np,
    "numpy": np,
    "npt": npt,
    "ndarray": np.ndarray,
    "NDArray": npt.NDArray,
    "Any": Any,
    "Optional": typing.Optional,
}
_RUN_COLUMNS = {"problem": "str", "run": "int", "strategy": "str"}

ColumnTypes = dict[str, str]  # column name -> a key of _ARROW_TYPES

# A chunk is kept permanently, until the budget grows, or until the next resume.
LIFETIME_PERMANENT = "kept"
LIFETIME_TERMINATION = "ending"
LIFETIME_INTERRUPTED = "interrupted"

RESERVED_TABLE_NAMES = ("runs", "minima", "links", "saddles")  # in addition to BUILT_IN_TABLES
TABLE_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*")  # the name is also a directory name


def _get_type_name(hint: Any) -> str:
    name = getattr(hint, "__name__", "")
    return "ndarray" if name == "NDArray" else name


def infer_column_types(row_class: type) -> ColumnTypes:
    """Return the column types of the named tuple `row_class`.

    Each field must be an int, float, bool, str or array, and may be optional.
    """
    columns = {}
    for name, hint in get_field_types(row_class, _COLUMN_TYPE_NAMESPACE).items():
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        options = typing.get_args(hint) if is_union else [hint]
        if any(isinstance(option, typing.ForwardRef) for option in options):
            raise LowlandsError(
                f"the annotation of {row_class.__name__}.{name} sets the column's type, so it "
                "must be defined at run time; import it outside `if TYPE_CHECKING:`"
            )
        type_names = [_get_type_name(option) for option in options if option is not type(None)]
        if len(type_names) != 1 or type_names[0] not in _ARROW_TYPES or name in _RUN_COLUMNS:
            raise LowlandsError(
                f"{row_class.__name__}.{name} cannot be a column: it should be an int, float, "
                "bool, str or np.ndarray, and not be named problem, run or strategy"
            )
        columns[name] = type_names[0]
    return columns


BUILT_IN_TABLES: dict[str, ColumnTypes] = {
    name: infer_column_types(row) for name, row in TABLES.items()
}
BUILT_IN_TABLES["finds"] = {"find": "int"} | infer_column_types(Minimum)


def declare_tables(tables: dict[str, ColumnTypes], row_classes: Mapping[str, type]) -> None:
    """Add a strategy's custom `row_classes` to the `tables` of the other strategies."""
    for name, row_class in row_classes.items():
        is_reserved = name in BUILT_IN_TABLES or name in RESERVED_TABLE_NAMES
        if is_reserved or not TABLE_NAME_PATTERN.fullmatch(name):
            raise LowlandsError(f'a custom table needs a new, lower-case name; got "{name}"')
        column_types = infer_column_types(row_class)
        if tables.setdefault(name, column_types) != column_types:
            raise LowlandsError(f'two strategies give the table "{name}" different columns')


def build_schemas(custom_tables: Mapping[str, ColumnTypes]) -> dict[str, pa.Schema]:
    """Return the Arrow schemas of the built-in tables and of `custom_tables`."""
    return {
        table: pa.schema(
            {name: _ARROW_TYPES[type_name] for name, type_name in (_RUN_COLUMNS | columns).items()}
        )
        for table, columns in (BUILT_IN_TABLES | dict(custom_tables)).items()
    }


def build_weights_column(rows: Any) -> pa.Array:
    """Return an Arrow list column that holds each array of `rows`."""
    offsets = np.cumsum([0, *map(len, rows)])
    values = np.concatenate([np.empty(0), *rows])
    return pa.LargeListArray.from_arrays(offsets, values, WEIGHTS_TYPE)


def replace_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Return `table` with new values in `columns`, which keep their positions and types."""
    for name, values in columns.items():
        field = table.field(name)
        table = table.set_column(
            table.column_names.index(name), field, pa.array(values, field.type)
        )
    return table


def build_connect_minima_table(finds: pa.Table, minimum_ids: Any) -> pa.Table:
    """Return rows of `connect_minima` for the rows of `finds`, whose ids are `minimum_ids`."""
    records = finds.select(["problem", *Minimum._fields])
    return records.add_column(1, "minimum", pa.array(minimum_ids, pa.int64()))
