"""A task's descents on a GPU: running batches, testing the end points, and recording them.

Python cannot examine tens of thousands of end points per second. So end points that match a known
minimum count as its hits, and only a limited number of the others are refined in float64 and
tested. The rest keep the outcome "untested".
"""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.records import NO_MINIMUM, EndPoints
from lowlands.strategies.execution.batch_runner import BatchRequest, BatchRunner
from lowlands.strategies.execution.local_search import NON_FINITE_LOSS_MESSAGE, LocalSearchRunner
from lowlands.strategies.gpu.interface import DescentBatch, DescentSettings
from lowlands.strategies.local.optimiser import Optimiser, get_default_iterations
from lowlands.strategies.minima.classification import (
    LocalSearchResult,
    iter_classification_descents,
)
from lowlands.strategies.minima.matching import NO_MATCH, EndPointMatcher
from lowlands.strategies.minima.task_view import TaskMinimaView
from lowlands.strategies.objectives.base import Objective

UNTESTED = "untested"
# The second pass tests end points that resembled a tested one, but did not match its minimum.
TEST_PASSES = 2
RELATIVE_TEST_COST = 0.6  # relative to the preceding descent
MIN_DISPLACEMENT = 1e-6  # relative; rounding to float32 displaces a start by less than this


class ClassificationPolicy(NamedTuple):
    """The rule for which converged end points of a batch are tested."""

    max_count: int
    matches_known: bool = True  # whether an end point at a known minimum counts without a test


@dataclass
class _ChargedBatch:
    """Descents charged to the budget, whose entries change as their end points are tested."""

    request: BatchRequest
    batch: DescentBatch
    minimum_indices: np.ndarray  # (k,) indices in the run's list of minima


def create_descent_settings(
    objective: Objective, optimiser: Optimiser, in_float32: bool
) -> DescentSettings:
    """Translate `optimiser` for the backend; float32 is used only if `objective` allows it."""
    assert objective.batch_profile
    default_name = "bfgs" if objective.batch_profile.is_dense else "lbfgs"
    name = default_name if optimiser.name == "auto" else optimiser.name
    return DescentSettings(
        is_dense=name == "bfgs",
        in_float32=in_float32 and objective.batch_profile.searches_in_float32,
        max_iterations=optimiser.iterations or get_default_iterations(name),
        first_step=optimiser.step or objective.traits.first_step,
        max_weight=objective.traits.divergence_threshold,
    )


class BatchDescents:
    """The descents of one `Context.descend_batch` call.

    `local_search` performs the evaluations that classify end points, and new minima are added to
    `minima_view`.
    """

    def __init__(
        self,
        local_search: LocalSearchRunner,
        minima_view: TaskMinimaView,
        policy: ClassificationPolicy,
    ) -> None:
        self._local_search = local_search
        self._evaluator = local_search.evaluator
        self._budget = local_search.evaluator.budget
        self._minima_view = minima_view
        self._policy = policy
        self._runner = BatchRunner(self._evaluator)

    def run_descents(self, request: BatchRequest, origins: np.ndarray) -> EndPoints:
        """Run and record a descent from each start; raise `TaskTerminated` if the task stops."""
        assert self._evaluator.objective.batch_profile
        batch_size = self._evaluator.objective.batch_profile.batch_size
        parts = []
        for offset in range(0, len(origins), batch_size):
            batch_slice = slice(offset, offset + batch_size)
            parts += self._descend_batch(request.select_rows(batch_slice), origins[batch_slice])
            if stop_reason := self._runner.stop_reason or self._evaluator.get_stop_reason(True):
                if not self._budget.is_stopped_by_cap(stop_reason):
                    raise TaskTerminated(stop_reason)
                break
        return EndPoints(*map(np.concatenate, zip(*parts, strict=True)))

    def _descend_batch(self, request: BatchRequest, origins: np.ndarray) -> list[EndPoints]:
        """Run, classify and record one batch.

        If the budget ends within the batch, enough is reserved to test the first descents.
        """
        runner = self._runner
        batch = runner.compute_batch(request)
        cumulative_costs = batch.evaluations.cumsum()
        remaining_evaluations = self._budget.remaining_evaluations
        split_index = len(batch)
        if not runner.stop_reason and cumulative_costs[-1] > remaining_evaluations:
            test_counts = np.minimum(np.arange(1, split_index + 1), self._policy.max_count)
            reserves = RELATIVE_TEST_COST * batch.evaluations.mean() * test_counts
            split_index = max(
                1, int(np.searchsorted(cumulative_costs + reserves, remaining_evaluations))
            )
        parts = []
        for batch_slice, max_tests in (
            (slice(split_index), self._policy.max_count),
            (slice(split_index, None), 0),
        ):
            part_request = request.select_rows(batch_slice)
            descents = runner.charge_batch(part_request, batch.select_rows(batch_slice))
            minimum_indices = np.full(len(descents), NO_MINIMUM)
            charged_batch = _ChargedBatch(part_request, descents, minimum_indices)
            try:
                self._classify_end_points(charged_batch, max_tests)
            except TaskTerminated as termination:
                runner.stop_reason = termination.stop_reason
            parts.append(self._record_descents(charged_batch, origins[batch_slice]))
            if runner.stop_reason or split_index == len(batch):
                break
        return parts

    def _classify_end_points(self, charged_batch: _ChargedBatch, max_tests: int) -> None:
        """Match or test the end points at which the optimiser has converged."""
        batch = charged_batch.batch
        is_converged = batch.outcomes == "converged"
        batch.outcomes[is_converged] = UNTESTED
        if charged_batch.request.pinned is not None:  # a minimum of the masked network only
            is_masked = charged_batch.request.pinned[: len(batch)].any(1)
            batch.outcomes[is_converged & is_masked] = "limit"
        matcher = EndPointMatcher(self._minima_view.distance_metric, batch.weights, batch.losses)
        self._match_known_minima(charged_batch, matcher, 0)
        for _ in range(TEST_PASSES):
            is_candidate = batch.losses <= charged_batch.request.settings.loss_threshold
            candidates = np.flatnonzero((batch.outcomes == UNTESTED) & is_candidate)
            if not len(candidates) or not max_tests or self._runner.stop_reason:
                return
            if self._policy.matches_known:
                candidates = matcher.select_distinct(
                    _rank_candidates(candidates, batch.losses), max_tests
                )
            known_minima_count = len(self._minima_view)
            max_tests -= len(candidates)
            self._test_end_points(charged_batch, candidates)
            self._match_known_minima(charged_batch, matcher, known_minima_count)

    def _match_known_minima(
        self, charged_batch: _ChargedBatch, matcher: EndPointMatcher, first_index: int
    ) -> None:
        """Count untested end points as hits of the known minima from `first_index` on."""
        indices = np.flatnonzero(charged_batch.batch.outcomes == UNTESTED)
        if not self._policy.matches_known or not len(indices):
            return
        minima = self._minima_view.get_all()[first_index:]
        losses = np.array([minimum.loss for minimum in minima])
        matches = matcher.find_matches(indices, [minimum.weights for minimum in minima], losses)
        matched_indices = indices[matches != NO_MATCH]
        charged_batch.minimum_indices[matched_indices] = first_index + matches[matches != NO_MATCH]
        charged_batch.batch.outcomes[matched_indices] = "near_known"

    def _continue_descents(
        self, charged_batch: _ChargedBatch, indices: list[int], starts: list[np.ndarray]
    ) -> dict[int, LocalSearchResult]:
        """Descend in float64 from `starts`, and add the cost to the rows at `indices`."""
        if self._runner.stop_reason:
            return {}
        settings = create_descent_settings(self._evaluator.objective, Optimiser(), in_float32=False)
        batch = self._runner.run_batch(BatchRequest(np.array(starts), None, settings))
        charged_batch.batch.evaluations[indices[: len(batch)]] += batch.evaluations
        # An unfinished descent is no evidence for a classification.
        is_usable = (batch.outcomes != "limit") | (self._runner.stop_reason is None)
        return {indices[k]: _get_result(batch, k) for k in np.flatnonzero(is_usable).tolist()}

    def _test_end_points(self, charged_batch: _ChargedBatch, candidates: np.ndarray) -> None:
        """Refine `candidates` in float64, and classify them with their descents batched."""
        batch = charged_batch.batch
        indices = candidates.tolist()
        results = {
            index: _get_result(batch, index).replace_outcome("converged") for index in indices
        }
        if charged_batch.request.settings.in_float32:
            results = self._continue_descents(charged_batch, indices, list(batch.weights[indices]))
        classifiers: dict[int, Generator[np.ndarray, LocalSearchResult, LocalSearchResult]] = {}
        for index, result in results.items():
            if result.outcome == "converged":
                start = charged_batch.request.starts[index]
                has_moved = (
                    np.abs(result.weights - start).max() > MIN_DISPLACEMENT * np.abs(start).max()
                )
                classifiers[index] = iter_classification_descents(
                    result, self._local_search, has_moved
                )
            else:
                self._store_result(charged_batch, index, result)
        responses: dict[int, LocalSearchResult | None] = dict.fromkeys(classifiers)
        while responses:
            starts = {}
            for index, response in responses.items():
                evaluations_before = self._budget.evaluation_count
                try:
                    starts[index] = classifiers[index].send(response)  # type: ignore[arg-type]
                except StopIteration as finished:
                    self._store_result(charged_batch, index, finished.value)
                batch.evaluations[index] += self._budget.evaluation_count - evaluations_before
            if not starts:
                return
            responses = dict(
                self._continue_descents(charged_batch, list(starts), list(starts.values()))
            )

    def _store_result(
        self, charged_batch: _ChargedBatch, index: int, result: LocalSearchResult
    ) -> None:
        batch = charged_batch.batch
        batch.weights[index] = result.weights
        batch.losses[index] = result.loss
        batch.gradient_norms[index] = result.gradient_norm
        batch.outcomes[index] = result.outcome
        if result.outcome == "converged":
            charged_batch.minimum_indices[index] = self._local_search.register_minimum(result)

    def _record_descents(self, charged_batch: _ChargedBatch, origins: np.ndarray) -> EndPoints:
        """Add the descents that have started to the log, and return all end points."""
        batch = charged_batch.batch
        started_indices = np.flatnonzero(batch.evaluations)
        outcomes, losses = batch.outcomes[started_indices], batch.losses[started_indices]
        self._evaluator.log.descents.extend(
            origin=origins[started_indices].tolist(),
            outcome=outcomes.tolist(),
            loss=np.where(losses < math.inf, losses, math.nan).tolist(),
            gradient_norm=batch.gradient_norms[started_indices].tolist(),
            evaluations=batch.evaluations[started_indices].tolist(),
            find=[
                None if minimum_index == NO_MINIMUM else minimum_index
                for minimum_index in charged_batch.minimum_indices[started_indices].tolist()
            ],
            message=[
                NON_FINITE_LOSS_MESSAGE if outcome == "failed" else None for outcome in outcomes
            ],
        )
        return EndPoints(batch.weights, batch.losses, batch.outcomes, charged_batch.minimum_indices)


def _get_result(batch: DescentBatch, index: int) -> LocalSearchResult:
    loss, gradient_norm = float(batch.losses[index]), float(batch.gradient_norms[index])
    return LocalSearchResult(
        batch.outcomes[index], loss, batch.weights[index].copy(), gradient_norm
    )


def _rank_candidates(indices: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Order `indices` for testing, alternating between order of loss and batch order.

    The batch order is a random sample, which reaches the frequent minima whatever their loss.
    """
    by_loss = indices[losses[indices].argsort(kind="stable")]
    alternating = np.column_stack([by_loss, indices]).ravel()
    _, first_positions = np.unique(alternating, return_index=True)
    return alternating[np.sort(first_positions)]
