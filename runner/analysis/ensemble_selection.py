"""Selection of ensemble members from the solutions of a search."""

from operator import itemgetter

import numpy as np

from lowlands.analysis.result_reader import Best, ResultReader
from lowlands.strategies.common.errors import emit_warning

CANDIDATES_PER_MEMBER = 20  # each candidate is aligned with every member, which is slow
MIN_MEMBER_DISTANCE = 0.3  # relative; closer solutions make nearly the same errors


def select_ensemble_members(reader: ResultReader, best: Best, member_count: int) -> np.ndarray:
    """Return the weights of `best` and of distinct solutions within twice its loss.

    Candidates are the minima and each run's best point.

    Returns:
        An array of shape (at most `member_count`, size).
    """
    members = [best.weights]
    if member_count == 1:
        return np.array(members)
    minima = reader.searched_minima
    max_candidates = CANDIDATES_PER_MEMBER * member_count
    minima = minima[minima.problem == best.problem].head(max_candidates)
    candidates = [
        (row.loss, reader.get_minimum(row.minimum).weights) for row in minima.itertuples()
    ]
    candidates += [
        (reader.runs.best_loss[run], reader.get_run_weights(run))
        for run in reader.sort_runs_by_loss(best.problem)[:max_candidates]
    ]
    eligible = [(loss, weights) for loss, weights in candidates if loss <= 2 * best.loss]
    eligible.sort(key=itemgetter(0))  # by loss
    metric = reader.get_problem(best.problem).distance_metric
    for min_distance in (MIN_MEMBER_DISTANCE, metric.distance_tolerance):
        for _, weights in eligible:
            if len(members) < member_count and all(
                metric.compute_distance(m, weights) > min_distance for m in members
            ):
                members.append(weights)
    if len(members) < member_count:
        emit_warning(
            f"the ensemble has {len(members)} networks, not {member_count}: the search found no "
            "more distinct networks within twice the best loss",
        )
    return np.array(members)
