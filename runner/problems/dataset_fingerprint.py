"""Check whether two datasets hold the same table."""

import zlib

import numpy as np

from lowlands.data.dataset import Dataset
from lowlands.data.encoding.column_encoders import CategoricalEncoder, NumericEncoder


def compute_dataset_fingerprint(data: Dataset) -> list[float]:
    """Compute checksums of the scales, labels, weights and holdout rows of `data`.

    The training loss does not reveal changes in these.
    """
    columns = [*data.encoder.inputs, *data.encoder.targets]
    numeric_columns = [column for column in columns if isinstance(column, NumericEncoder)]
    labels = [column.labels for column in columns if isinstance(column, CategoricalEncoder)]
    checksum = zlib.crc32(repr(labels).encode())
    arrays = [
        np.log([column.scale for column in numeric_columns]),
        np.arcsinh([column.mean / column.scale for column in numeric_columns]),
        np.arcsinh(data.x_holdout),
        np.arcsinh(data.y_holdout),
    ]
    arrays += [
        np.log1p(array) for array in (data.weights, data.holdout_weights) if array is not None
    ]
    sums = [float(array.ravel() @ np.sin(np.arange(1, array.size + 1))) for array in arrays]
    return [*divmod(checksum, 2**16), *sums]


def has_same_values(first: Dataset, second: Dataset) -> bool:
    """Return whether two unweighted datasets have the same complete numeric columns.

    The comparison ignores how the datasets are split and scaled.
    """
    if first.weights is not None or second.weights is not None:
        return False
    first_columns = _sort_numeric_columns(first)
    second_columns = _sort_numeric_columns(second)
    return len(first_columns) == len(second_columns) and all(
        a.shape == b.shape and np.allclose(a, b, atol=1e-9 * np.ptp(a))
        for a, b in zip(first_columns, second_columns, strict=True)
    )


def _sort_numeric_columns(data: Dataset) -> list[np.ndarray]:
    columns = [*data.encoder.inputs, *data.encoder.targets]
    encoded = np.block([[data.x, data.y], [data.x_holdout, data.y_holdout]])
    offsets = np.cumsum([0, *(column.width for column in columns)])
    return [
        np.sort(column.decode_values(encoded[:, offset]))
        for column, offset in zip(columns, offsets, strict=False)
        if isinstance(column, NumericEncoder) and not column.missing_count
    ]
