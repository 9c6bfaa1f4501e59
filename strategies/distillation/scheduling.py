"""The choice of the next architecture to train, which favours the most promising."""

import math

import numpy as np

from lowlands.strategies.distillation.state import (
    CandidateArchitecture,
    CompressionState,
    find_smallest_acceptable,
)

# Multipliers of an architecture's scheduling cost. The first applies outside the target size range.
# The second applies per doubling of its distance from the teacher, relative to the best
# architecture of similar size.
OFF_TARGET_COST_FACTOR = 12.0
LAG_COST_FACTOR = 8.0
SIMILAR_SIZE_RATIO = 0.7  # the smallest ratio of two sizes that count as similar


def select_candidate(state: CompressionState, within: float | None) -> CandidateArchitecture | None:
    """Return the candidate with the lowest scheduling cost, or None if none can run now.

    The target sizes are the largest ones, until a student's error increase is at most `within`.
    From then on they are those just below the size of that student.
    """
    candidates = state.candidates
    sizes = np.array([candidate.size for candidate in candidates])
    acceptable = find_smallest_acceptable(state.compute_pareto_front(), within)
    if acceptable:
        min_size = SIMILAR_SIZE_RATIO**2 * acceptable.size
        is_target_size = (sizes >= min_size) & (sizes < acceptable.size)
    else:
        is_target_size = sizes >= SIMILAR_SIZE_RATIO * sizes[-1]
    costs = _compute_scheduling_costs(candidates, sizes, is_target_size)
    if acceptable:
        costs[sizes > acceptable.size] = math.inf
    elif not within:  # a small budget is best spent on the target sizes
        costs[(costs == 0) & ~is_target_size] = 0.5
    return None if costs.min() == math.inf else candidates[int(costs.argmin())]


def _compute_scheduling_costs(
    candidates: list[CandidateArchitecture], sizes: np.ndarray, is_target_size: np.ndarray
) -> np.ndarray:
    """Return each candidate's task count, scaled up the less promising the candidate is.

    The cost is infinite while a candidate's first task is pending.
    """
    task_counts = np.array([candidate.task_count for candidate in candidates])
    students = [candidate.student for candidate in candidates]
    error_increases = np.array(
        [student.relative_error_increase if student else math.inf for student in students]
    )
    distances = np.sqrt(np.clip(error_increases * (2 + error_increases), 1e-12, 1e12))
    best_target_distance = distances[is_target_size].min(initial=distances.max())
    last_indices = np.searchsorted(sizes, sizes, "right") - 1  # among candidates of equal size
    best_smaller_distance = np.minimum.accumulate(distances)[last_indices]
    lag = distances / np.where(is_target_size, best_target_distance, best_smaller_distance)
    size_factors = np.where(is_target_size, 1.0, OFF_TARGET_COST_FACTOR)
    costs = task_counts * size_factors * LAG_COST_FACTOR ** np.log2(lag)
    has_no_student = np.array([student is None for student in students])
    costs[(task_counts > 0) & has_no_student] = math.inf
    return costs
