"""Convert a caller's arrays X and y to a table."""

from typing import Any

import numpy as np
import pandas as pd

from lowlands.data.parsing.cell_values import MAX_MAGNITUDE
from lowlands.data.raw_table import RawTable
from lowlands.strategies.common.errors import LowlandsError


def build_table_from_arrays(x: Any, y: Any) -> tuple[RawTable, list[str]]:
    """Combine `x` and `y` into one table, and return it with the names of its targets."""
    if isinstance(x, pd.DataFrame):
        inputs = x
    else:
        inputs = pd.DataFrame(_validate_array("X", x, float), copy=False)
    if isinstance(y, pd.Series | pd.DataFrame):
        targets = pd.DataFrame(y.rename(y.name or "y") if isinstance(y, pd.Series) else y)
    else:
        targets = pd.DataFrame(_validate_array("y", y, None)).infer_objects()
        targets.columns = ["y"] if targets.shape[1] == 1 else [f"y{k + 1}" for k in targets]
    if len(inputs) != len(targets):
        raise LowlandsError(f"X has {len(inputs)} rows and y has {len(targets)}")
    if inputs is not x:
        inputs.columns = [f"x{k + 1}" for k in inputs]
    combined = pd.concat([frame.reset_index(drop=True) for frame in (inputs, targets)], axis=1)
    table = RawTable.from_dataframe(combined, "the data")
    table.has_column_names = inputs is x
    table.is_from_arrays = True
    return table, table.names[inputs.shape[1] :]


def _validate_array(name: str, values: Any, dtype: type | None) -> np.ndarray:
    try:
        if np.iscomplexobj(values):
            raise TypeError("it is complex")
        if any(map(np.ma.is_masked, values if isinstance(values, list | tuple) else [values])):
            raise LowlandsError(
                f"{name} has masked values; remove their rows, or pass a DataFrame to "
                "NetworkProblem.from_table, where they count as missing"
            )
        array = np.asarray(values, dtype)
    except LowlandsError:
        raise
    except (TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise LowlandsError(f"{name} should be a rectangular array of numbers: {reason}") from None
    if array.ndim not in (1, 2) or not array.size:
        raise LowlandsError(f"{name} should have the shape (rows, columns); got {array.shape}")
    array = array.reshape(len(array), -1)
    is_float = array.dtype.kind == "f"
    is_invalid = ~(np.abs(array) <= np.float64(MAX_MAGNITUDE)) if is_float else pd.isna(array)
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise LowlandsError(
            f"{name}[{row}, {column}] is {array[row, column]}; arrays must hold no NaN or infinity"
        )
    return array
