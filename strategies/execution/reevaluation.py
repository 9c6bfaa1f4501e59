"""The task that finds a noisy run's best point: successive halving, then a loss estimate.

The calls that select the point are optimistically biased, so only later calls estimate its loss.
"""

import math
from dataclasses import dataclass

import numpy as np

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.noise_detection import CONFIDENCE_Z_SCORE, MIN_CONFIRMATION_SAMPLES
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Point
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.evaluator import BudgetedEvaluator

SELECTION_FRACTION = 0.6  # of a task's calls; selecting well matters more than a precise loss
CALLS_PER_CANDIDATE = 8  # on average; with fewer, the first round selects almost at random
MIN_CALLS_FOR_SELECTION = 6  # in the whole task


@register_record(
    "task.check",
    stored_names={"candidates": "challengers", "call_count": "calls", "loss_range": "span"},
)
@dataclass
class ReevaluationTask:
    """The candidate points to compare, and the total number of function calls."""

    candidates: list[np.ndarray]  # the most promising first
    incumbent: Point  # the best point so far, if its mean loss has been estimated
    call_count: int
    loss_range: float = 0.0  # of the search's recent losses


def execute_reevaluation(task: ReevaluationTask, evaluator: BudgetedEvaluator) -> None:
    """Select the best point of `task`, and store its mean loss in the task result.

    Raises:
        TaskTerminated: If the estimate reaches the target loss with confidence, or the budget
            cannot cover its confirmation.
    """
    budget = evaluator.budget
    evaluations_before = budget.evaluation_count
    selected_weights = _select_best_candidate(task, evaluator)
    # A truncated estimate must not replace a far more precise one.
    call_count = (
        task.call_count - (budget.evaluation_count - evaluations_before) // budget.loss_cost
    )
    estimate = evaluator.estimate_mean_loss(
        selected_weights,
        call_count,
        min_calls=task.incumbent.sample_count // 2,
        loss_range=task.loss_range,
    )
    target_loss = evaluator.limits.target_loss
    if not estimate or estimate.loss > target_loss:
        return
    if budget.can_afford_calls(confirmation_calls := max(call_count, MIN_CONFIRMATION_SAMPLES)):
        estimate = (
            evaluator.estimate_mean_loss(
                selected_weights,
                confirmation_calls,
                min_calls=call_count,
                loss_range=task.loss_range,
            )
            or estimate
        )
    elif not _is_target_confirmed(estimate, target_loss):
        raise TaskTerminated(StopReason.EVALUATIONS)
    if _is_target_confirmed(estimate, target_loss):
        raise TaskTerminated(StopReason.TARGET_LOSS)


def _is_target_confirmed(point: Point, target_loss: float) -> bool:
    return (
        point.sample_count >= MIN_CONFIRMATION_SAMPLES
        and point.loss + CONFIDENCE_Z_SCORE * point.standard_error <= target_loss
    )


def _select_best_candidate(task: ReevaluationTask, evaluator: BudgetedEvaluator) -> np.ndarray:
    """Return the weights of the best candidate of `task`, by successive halving.

    The incumbent has won an earlier selection, so it is compared only with the last candidate.
    """
    incumbents = [task.incumbent.weights] if task.incumbent.sample_count else []
    if task.call_count < MIN_CALLS_FOR_SELECTION or not task.candidates:
        return [*task.candidates, *incumbents][0]
    call_count = int(SELECTION_FRACTION * task.call_count)
    points = np.array(task.candidates[: max(call_count // CALLS_PER_CANDIDATE, 1)])
    round_count = math.ceil(math.log2(len(points))) + len(incumbents)
    samples = np.empty((0, len(points)))
    while len(points) > 1:
        samples = np.vstack([samples, _sample_losses(points, call_count // round_count, evaluator)])
        survivor_indices = np.sort(_rank_by_mean_loss(samples)[: (len(points) + 1) // 2])
        points = points[survivor_indices]
        samples = samples[:, survivor_indices]
    if not incumbents:
        return points[0]
    points = np.array([points[0], *incumbents])
    samples = _sample_losses(points, call_count // round_count, evaluator)
    return points[_rank_by_mean_loss(samples)[0]]


def _sample_losses(points: np.ndarray, call_count: int, evaluator: BudgetedEvaluator) -> np.ndarray:
    """Return (repeats, points) losses. A row uses common random numbers where possible."""
    rows = []
    for _ in range(max(call_count // len(points), 1)):
        rows.append(evaluator.evaluate_losses(points, common=True))
    return np.array(rows)


def _rank_by_mean_loss(samples: np.ndarray) -> np.ndarray:
    """Order the columns of `samples` by ascending mean; a failure counts as the worst loss."""
    is_finite = np.isfinite(samples)
    worst_loss = samples[is_finite].max() if is_finite.any() else 0.0
    return np.lexsort([(~is_finite).sum(0), np.where(is_finite, samples, worst_loss).mean(0)])
