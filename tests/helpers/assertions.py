"""Assertions shared by several test files."""

import numpy as np
import pandas as pd

TABLE_NAMES = ("runs", "history", "descents", "minima", "generations", "migrations")


def assert_same_tables(a, b):
    for name in TABLE_NAMES:
        left, right = (
            table.loc[:, ~table.columns.str.contains("^worker$|seconds")]
            for table in (getattr(a, name), getattr(b, name))
        )
        pd.testing.assert_frame_equal(left, right, check_exact=True, obj=name)
    for run in a.runs.run:
        np.testing.assert_array_equal(a.run_weights(run), b.run_weights(run))


def assert_same_rows(a, b):
    np.testing.assert_array_equal(a.data.x, b.data.x)
    np.testing.assert_array_equal(a.data.y, b.data.y)
