"""Detect duplicate rows, which must not be split between training and test sets.

Equal rows are not duplicates if low-cardinality columns make them equal by chance, as in a truth
table. Grouping those would hold out all instances of common cases.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd


def find_duplicate_rows(row_count: int, columns: Iterable[np.ndarray]) -> np.ndarray | None:
    """Return an ID per row that its duplicates share, or None if there are no duplicates.

    `columns` is consumed lazily, only while two rows may still be equal.
    """
    candidate_indices = np.arange(row_count)  # rows that equal another row in the columns so far
    group_ids = np.zeros(row_count, np.int64)
    # Logarithm of the expected number of equal rows if each column were shuffled independently.
    log_expected_matches = np.full(row_count, np.log(row_count))
    for column in columns:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        log_expected_matches += np.log(np.bincount(codes)[codes[candidate_indices]] / row_count)
        group_ids, _ = pd.factorize(group_ids * len(values) + codes[candidate_indices])
        has_match = np.bincount(group_ids)[group_ids] > 1
        if not has_match.any():
            return None
        candidate_indices = candidate_indices[has_match]
        group_ids = group_ids[has_match]
        log_expected_matches = log_expected_matches[has_match]
    is_duplicate = log_expected_matches < 0
    if not is_duplicate.any():
        return None
    duplicate_ids = np.arange(row_count)
    duplicate_ids[candidate_indices[is_duplicate]] = row_count + group_ids[is_duplicate]
    return duplicate_ids
