"""Running compiled optimisers, and charging their evaluations to a task's evaluator."""

import math
from collections.abc import Sequence

import numpy as np

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.records import Point
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.budget import UNLIMITED, ceil_evaluations
from lowlands.strategies.execution.evaluator import BudgetedEvaluator
from lowlands.strategies.local.state import BEST_POINT, DONE, POINT, TRIAL_POINT, OptimiserState


def advance_optimisers(
    evaluator: BudgetedEvaluator, states: Sequence[OptimiserState], fractional_evaluations: float
) -> tuple[float, bool]:
    """Serve the requests of the optimisers in `states` until their next progress check.

    Args:
        evaluator: Receives their cost and their improvements of the loss.
        states: The optimisers to advance.
        fractional_evaluations: The task's evaluation count before rounding up.

    Returns:
        The updated `fractional_evaluations`, and whether the budget sufficed.
    """
    objective, budget, history = evaluator.objective, evaluator.budget, evaluator.history
    history.start_trace(fractional_evaluations)
    start_evaluations, start_seconds = fractional_evaluations, evaluator.timer.cpu_seconds
    evaluations_before = _sum_evaluations(states)
    evaluator.set_rng_position(ceil_evaluations(fractional_evaluations))
    try:
        is_within_budget = objective.run_optimisers(
            states,
            budget.limit - fractional_evaluations,
            evaluator.noise_monitor.target_loss,
            evaluator.stop_condition.poll_reason,
            history.trace,
        )
    except TaskTerminated as termination:  # raised inside the user's code
        is_within_budget = True
        evaluator.stop_condition.reason = termination.stop_reason
        budget.discarded_count = objective.function.evaluation_count if objective.function else 0
    fractional_evaluations += _sum_evaluations(states) - evaluations_before
    if sync_from_optimisers(evaluator, states, fractional_evaluations):
        history.record_trace(start_evaluations, start_seconds, budget.total_count)
    return fractional_evaluations, is_within_budget


def _sum_evaluations(states: Sequence[OptimiserState]) -> float:
    return sum(float(state.record["evaluation_count"]) for state in states)


def sync_from_optimisers(
    evaluator: BudgetedEvaluator, states: Sequence[OptimiserState], fractional_evaluations: float
) -> bool:
    """Update the evaluation count and best point; return whether the best loss improved."""
    evaluator.budget.set_fractional_count(fractional_evaluations)
    best_state = min(states, key=lambda state: state.record["best_loss"])
    loss = float(best_state.record["best_loss"])
    if loss >= evaluator.history.best.loss:
        return False
    evaluator.history.best = Point(loss, best_state.get_weights(BEST_POINT))
    return True


def run_auxiliary_optimiser(evaluator: BudgetedEvaluator, state: OptimiserState) -> np.ndarray:
    """Run a short optimisation of a modified loss, and return its final point.

    Only its cost is recorded, and the task cannot pause during it.
    """
    budget, stop_condition = evaluator.budget, evaluator.stop_condition

    def compute_end_point(_: np.ndarray) -> np.ndarray:
        state.record["pause_iteration"] = UNLIMITED
        evaluator.history.start_trace(budget.evaluation_count)
        is_within_budget = evaluator.objective.run_optimisers(
            [state],
            budget.remaining_evaluations,
            -math.inf,
            lambda may_pause=True: stop_condition.poll_reason(may_pause=False),
            evaluator.history.trace,
        )
        cost = state.record["evaluation_count"]
        if state.record["request"] != DONE:
            budget.charge_evaluations(min(ceil_evaluations(cost), budget.remaining_evaluations))
            stop_reason = stop_condition.reason if is_within_budget else None
            raise TaskTerminated(stop_reason or StopReason.EVALUATIONS)
        point = state.get_weights(POINT if state.record["has_started"] else TRIAL_POINT)
        return np.append(point, cost)

    start = state.vectors[TRIAL_POINT, : state.size]
    result = evaluator.replay_log.evaluate_or_replay(compute_end_point, start)
    evaluator.charge_evaluations(ceil_evaluations(result[-1]))
    return result[:-1]
