"""The loop that advances optimisers between progress checks, with checkpointing and replay."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.records import NO_MINIMUM
from lowlands.strategies.common.stop_reason import RESUMABLE_STOP_REASONS, StopReason
from lowlands.strategies.execution.budget import UNLIMITED
from lowlands.strategies.execution.evaluator import BudgetedEvaluator
from lowlands.strategies.execution.optimiser_execution import (
    advance_optimisers,
    sync_from_optimisers,
)
from lowlands.strategies.execution.replay import ReplayMismatch, UnfinishedEntry, compute_checksum
from lowlands.strategies.local.state import (
    BEST_POINT,
    DONE,
    OUTCOMES,
    POINT,
    TRIAL_POINT,
    OptimiserState,
)
from lowlands.strategies.objectives.base import PAUSE_SECONDS, Objective

FIRST_CHECK_ITERATION = 10


@dataclass(frozen=True)
class EarlyStoppingCriteria:
    """The early-stopping criteria that a descent's progress checks apply."""

    # Returns the index of the known minimum that the descent approaches.
    find_known_minimum: Callable[[OptimiserState], int | None] | None = None
    loss_threshold: float = math.inf
    known_loss: float = math.nan  # the loss of a minimum that need not be found again
    # Iterations between checks, as a fraction of the iterations so far.
    interval_growth: float = 1.0
    first_check_iteration: int = FIRST_CHECK_ITERATION


def create_default_criteria(objective: Objective) -> EarlyStoppingCriteria:
    """Create the criteria for a descent that does not search for known minima.

    Progress checks are then needed only to detect noise or diverging weights.
    """
    needs_no_checks = objective.noisy is False and objective.traits.divergence_threshold == math.inf
    return (
        EarlyStoppingCriteria(first_check_iteration=UNLIMITED)
        if needs_no_checks
        else EarlyStoppingCriteria()
    )


class OptimiserTermination(NamedTuple):
    """The reason why an optimiser was stopped."""

    outcome: str = "limit"
    minimum_index: int = NO_MINIMUM


class OptimiserLoop:
    """A loop that runs several optimisers to termination.

    Progress checks occur at fixed iterations, so no result depends on timing.
    """

    def __init__(
        self,
        states: list[OptimiserState],
        criteria: EarlyStoppingCriteria,
        evaluator: BudgetedEvaluator,
    ) -> None:
        self._states = states
        self._criteria = criteria
        self._evaluator = evaluator
        self.terminations = [OptimiserTermination()] * len(states)
        self._running_indices = list(range(len(states)))
        for state in states:
            state.record["loss_threshold"] = criteria.loss_threshold
            state.record["known_loss"] = criteria.known_loss
        self._fractional_evaluations = float(evaluator.budget.evaluation_count)
        self._is_within_budget = True  # false once an evaluation cap has ended the descents
        self._max_check_interval = 0  # in iterations
        self._next_check_iteration = 0
        self._check_interval = 0  # iterations since the previous check; 0 until scheduled

    def run_optimisers(self) -> StopReason | None:
        """Run the optimisers, and return the task's stop reason, or None."""
        request_checksum = compute_checksum(
            *(state.vectors[TRIAL_POINT, : state.size] for state in self._states)
        )
        stop_reason = None
        while self._running_indices and not stop_reason:
            stop_reason = self._evaluator.replay_log.serve_request(
                request_checksum, self._replay_entry, self._run_until_noise_check
            )
            stop_reason = self._check_for_noise(stop_reason)
        return stop_reason

    @property
    def _needs_noise_check(self) -> bool:
        """Whether all optimisers have stopped, or are at a check where a noise test is due."""
        return not self._running_indices or (
            not self._check_interval and self._evaluator.is_noise_check_due
        )

    def _replay_entry(self, entry: dict[str, Any]) -> StopReason | UnfinishedEntry | None:
        """Restore the state in `entry`, and return the stop reason if it is at a noise check."""
        self._restore_state(entry)
        if not self._needs_noise_check:
            return UnfinishedEntry()
        return self._evaluator.get_stop_reason(self._is_within_budget)

    def _run_until_noise_check(self, _: object) -> tuple[StopReason | None, dict[str, Any] | None]:
        """Advance to the next noise check; return the stop reason and the replay log entry."""
        stop_reason = None
        while not self._needs_noise_check and not stop_reason:
            stop_reason = self._advance_optimisers()
        is_capped = self._evaluator.budget.is_stopped_by_cap(stop_reason)
        self._is_within_budget = not is_capped
        # After the target loss, the task continues if noise caused that loss.
        if is_capped or stop_reason == StopReason.TARGET_LOSS:
            self._running_indices = []
        if stop_reason == StopReason.EVALUATIONS and not is_capped:
            return stop_reason, None
        entry = self._serialize_state()
        if self._running_indices and not stop_reason:  # continuing would mutate the entry
            entry = copy.deepcopy(entry)
        return stop_reason, entry

    def _check_for_noise(self, stop_reason: StopReason | None) -> StopReason | None:
        """Test for noise if due, and return the resulting stop reason.

        The reason is returned instead of raised, so that the descents are still logged.
        """
        budget = self._evaluator.budget
        evaluations_before = budget.evaluation_count
        try:
            return self._evaluator.check_for_noise(stop_reason)
        except TaskTerminated as termination:
            return termination.stop_reason
        finally:
            self._fractional_evaluations += budget.evaluation_count - evaluations_before

    def _advance_optimisers(self) -> StopReason | None:
        """Advance the optimisers to the next check, or until a timeout, cancellation or pause."""
        evaluator = self._evaluator
        running_states = [self._states[k] for k in self._running_indices]
        if not self._check_interval:
            self._schedule_next_check(running_states)
        pending_states = [state for state in running_states if self._needs_iterations(state)]
        self._fractional_evaluations, is_within_budget = advance_optimisers(
            evaluator, pending_states, self._fractional_evaluations
        )
        stop_reason = evaluator.get_stop_reason(is_within_budget)
        if stop_reason in RESUMABLE_STOP_REASONS and any(
            map(self._needs_iterations, running_states)
        ):
            return stop_reason
        for k in self._running_indices[:]:
            if termination := self._check_termination(k, is_within_budget):
                self.terminations[k] = termination
                self._running_indices.remove(k)
        self._check_interval = 0
        return stop_reason

    def _schedule_next_check(self, running_states: list[OptimiserState]) -> None:
        objective = self._evaluator.objective
        if not self._next_check_iteration:
            iteration_cost = int(objective.traits.costs[running_states[0].record["request"]])
            self._max_check_interval = max(
                1, int(PAUSE_SECONDS / objective.evaluation_seconds) // iteration_cost
            )
        requested_interval = max(
            self._criteria.first_check_iteration,
            int(self._criteria.interval_growth * self._next_check_iteration),
        )
        self._check_interval = min(requested_interval, self._max_check_interval)
        self._next_check_iteration += self._check_interval
        for state in running_states:
            state.record["pause_iteration"] = self._next_check_iteration

    def _needs_iterations(self, state: OptimiserState) -> bool:
        return (
            state.record["request"] != DONE
            and state.record["iteration"] < self._next_check_iteration
        )

    def _check_termination(self, index: int, is_within_budget: bool) -> OptimiserTermination | None:
        state = self._states[index]
        record = state.record
        max_weight = self._evaluator.objective.traits.divergence_threshold
        if max_weight < math.inf and np.abs(state.get_weights(POINT)).max() > max_weight:
            return OptimiserTermination("diverged")
        if record["request"] == DONE:
            return OptimiserTermination(OUTCOMES[record["outcome"]])
        if not (self._criteria.find_known_minimum and is_within_budget):
            return None
        minimum_index = self._criteria.find_known_minimum(state)
        return None if minimum_index is None else OptimiserTermination("near_known", minimum_index)

    def _serialize_state(self) -> dict[str, Any]:
        """Return the loop's state in built-in containers.

        For an optimiser that has stopped, only its points are included.
        """
        serialized_states = []
        for index, state in enumerate(self._states):
            is_running = index in self._running_indices
            vectors = state.vectors if is_running else state.vectors[: BEST_POINT + 1].copy()
            matrix = state.matrix if is_running else None
            scalars = state.scalars.view(np.uint8)
            serialized_states.append((scalars, vectors, matrix, state.error_message))
        return {
            "states": serialized_states,
            "terminations": [tuple(termination) for termination in self.terminations],
            "running": self._running_indices,
            "is_within_budget": self._is_within_budget,
            "counts": (
                self._fractional_evaluations,
                self._next_check_iteration,
                self._check_interval,
                self._max_check_interval,
            ),
        }

    def _restore_state(self, entry: dict[str, Any]) -> None:
        for state, components in zip(self._states, entry["states"], strict=True):
            scalars, vectors, matrix, state.error_message = components
            if vectors.shape[1] != state.vectors.shape[1]:  # padded for another CPU
                raise ReplayMismatch
            state.scalars.view(np.uint8)[:] = scalars
            state.vectors[: len(vectors)] = vectors
            if matrix is not None:
                state.matrix[:] = matrix
        self.terminations = [
            OptimiserTermination(*termination) for termination in entry["terminations"]
        ]
        self._running_indices = list(entry["running"])
        self._is_within_budget = entry["is_within_budget"]
        (
            self._fractional_evaluations,
            self._next_check_iteration,
            self._check_interval,
            self._max_check_interval,
        ) = entry["counts"]
        sync_from_optimisers(self._evaluator, self._states, self._fractional_evaluations)
