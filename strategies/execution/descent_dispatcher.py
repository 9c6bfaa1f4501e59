"""The choice between the CPU and the GPU for a task's descents."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.records import Descent, EndPoints
from lowlands.strategies.execution.batch_descents import (
    BatchDescents,
    ClassificationPolicy,
    create_descent_settings,
)
from lowlands.strategies.execution.batch_runner import BatchRequest
from lowlands.strategies.execution.budget import UNLIMITED
from lowlands.strategies.execution.local_search import KnownMinimumFinder, LocalSearchRunner
from lowlands.strategies.execution.optimiser_loop import (
    EarlyStoppingCriteria,
    create_default_criteria,
)
from lowlands.strategies.gpu.device import get_gpu_unavailable_reason
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.minima.classification import Contraction
from lowlands.strategies.minima.task_view import TaskMinimaView

# Iterations between a descent's progress checks, as a fraction of the iterations so far. A check
# takes as long as several iterations of a small network, so checks are rare unless they search for
# known minima.
FREQUENT_CHECK_GROWTH = 0.15
INFREQUENT_CHECK_GROWTH = 1.0


class DescentOptions(NamedTuple):
    """The arguments of `Context.descend` and its variants that apply to every start."""

    optimiser: Optimiser
    loss_threshold: float = math.inf
    known_loss: float = math.nan
    find_known_minimum: KnownMinimumFinder | None = None
    checks_frequently: bool = True
    contraction: Contraction | None = None


class DescentDispatcher:
    """The dispatcher of descents, to `local_search` on the CPU or to `BatchDescents` on a GPU.

    The CPU path takes and returns lists, and the GPU path arrays. Each public method converts to
    the other form where it needs to.
    """

    def __init__(self, local_search: LocalSearchRunner, minima_view: TaskMinimaView) -> None:
        self._local_search = local_search
        self._minima_view = minima_view
        self._objective = local_search.objective

    def run_descent_list(
        self,
        starts: Sequence[np.ndarray] | np.ndarray,
        origins: Sequence[str],
        pinned: Sequence[np.ndarray | None] | None,
        options: DescentOptions,
    ) -> list[Descent]:
        """Descend from each of `starts`, as `Context.descend_all` documents.

        A GPU tests every end point, except those at a known minimum if `options` searches for them.
        """
        if not self._uses_gpu(options.optimiser, len(starts)):
            return self._run_on_cpu(starts, origins, pinned, options)
        start_array = np.array(starts, float, order="C")
        unpinned = np.zeros(self._objective.size, bool)
        masks = np.array([unpinned if mask is None else mask for mask in pinned or []], bool)
        mask_array = masks if masks.any() else None
        self._check_batch_arguments(start_array, options.optimiser, origins, mask_array)
        max_tests = len(starts) if options.find_known_minimum else None
        end_points = self._run_on_gpu(start_array, origins, mask_array, options, max_tests)
        return [
            Descent(weights, float(loss), outcome, int(minimum_index))
            for weights, loss, outcome, minimum_index in zip(*end_points, strict=True)
        ]

    def run_descent_array(
        self,
        starts: np.ndarray,
        origins: Sequence[str],
        pinned: np.ndarray | None,
        options: DescentOptions,
        max_tests: int | None,
    ) -> EndPoints:
        """Descend from each row of `starts` (k, size), as `Context.descend_batch` documents."""
        self._check_batch_arguments(starts, options.optimiser, origins, pinned)
        if self._uses_gpu(options.optimiser, len(starts)):
            return self._run_on_gpu(starts, origins, pinned, options, max_tests)
        masks = None if pinned is None else list(pinned)
        descents = self._run_on_cpu(starts, origins, masks, options)
        return EndPoints(
            np.reshape([descent.weights for descent in descents], (-1, self._objective.size)),
            np.array([descent.loss for descent in descents]),
            np.array([descent.outcome for descent in descents], object),
            np.array([descent.find for descent in descents], int),
        )

    def _run_on_cpu(
        self,
        starts: Sequence[np.ndarray] | np.ndarray,
        origins: Sequence[str],
        pinned: Sequence[np.ndarray | None] | None,
        options: DescentOptions,
    ) -> list[Descent]:
        criteria = self._create_stopping_criteria(options)
        pinned = pinned or [None] * len(starts)
        batch_size = self._objective.traits.descent_batch_size
        descents: list[Descent] = []
        for offset in range(0, len(starts), batch_size):
            batch_slice = slice(offset, offset + batch_size)
            descents += self._local_search.run_descent_batch(
                list(starts[batch_slice]),
                options.optimiser,
                origins[batch_slice],
                pinned[batch_slice],
                options.find_known_minimum,
                criteria,
                options.contraction,
            )
        return descents

    def _run_on_gpu(
        self,
        starts: np.ndarray,
        origins: Sequence[str],
        pinned: np.ndarray | None,
        options: DescentOptions,
        max_tests: int | None,
    ) -> EndPoints:
        settings = create_descent_settings(
            self._objective, options.optimiser, in_float32=len(starts) > 1
        )._replace(loss_threshold=options.loss_threshold, known_loss=options.known_loss)
        max_count = UNLIMITED if max_tests is None else max_tests
        policy = ClassificationPolicy(max_count, matches_known=max_tests is not None)
        request = BatchRequest(starts, pinned, settings)
        batch_descents = BatchDescents(self._local_search, self._minima_view, policy)
        return batch_descents.run_descents(request, np.array(origins, object))

    def _uses_gpu(self, optimiser: Optimiser, descent_count: int) -> bool:
        """Return whether `descent_count` descents use the GPU. A cluster's driver may have none."""
        batch_traits = self._objective.batch_profile
        if not (
            batch_traits and descent_count and self._objective.uses_gpu_descents(optimiser.name)
        ):
            return False
        return descent_count > 1 or not (batch_traits.prefers_cpu or get_gpu_unavailable_reason())

    def _check_batch_arguments(
        self,
        starts: np.ndarray,
        optimiser: Optimiser,
        origins: Sequence[str],
        pinned: np.ndarray | None,
    ) -> None:
        """Raise LowlandsError unless the arguments of `descend_batch` are consistent."""
        size = self._objective.size
        if len(starts) and starts.shape[1:] != (size,):
            raise LowlandsError(f"starts must have the shape (k, {size}), got {starts.shape}")
        if not isinstance(optimiser, Optimiser):
            raise LowlandsError(f"optimiser must be an ll.Optimiser, got {optimiser!r}")
        if len(origins) != len(starts):
            raise LowlandsError(
                f"origins must be one string, or one for each of the {len(starts)} starts, "
                f"got {len(origins)}"
            )
        if pinned is not None and pinned.shape != starts.shape:
            raise LowlandsError(f"pinned must have the shape {starts.shape}, got {pinned.shape}")

    def _create_stopping_criteria(self, options: DescentOptions) -> EarlyStoppingCriteria:
        if not options.find_known_minimum:
            return replace(
                create_default_criteria(self._objective),
                loss_threshold=options.loss_threshold,
                known_loss=options.known_loss,
            )
        growth = FREQUENT_CHECK_GROWTH if options.checks_frequently else INFREQUENT_CHECK_GROWTH
        return EarlyStoppingCriteria(
            loss_threshold=options.loss_threshold,
            known_loss=options.known_loss,
            interval_growth=growth,
        )
