"""A run's noise handling: when to probe for noise, and when to re-evaluate which points.

Only the final re-evaluation depends on the budget, so a longer run starts exactly as a shorter one
does.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.noise_detection import (
    FIRST_NOISE_CHECK_EVALUATIONS,
    NoisePolicy,
    select_lowest_distinct,
)
from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Point
from lowlands.strategies.execution.reevaluation import ReevaluationTask
from lowlands.strategies.objectives.base import Objective

NOISE_PROBE_GROWTH = 5  # growth of the evaluation count between noise probes: 6 calls in a million
# The same between re-evaluations; bounds how stale an interrupted run's best point is.
REEVALUATION_GROWTH = 1.4
MIN_REEVALUATION_INTERVAL = 100  # in evaluations
REEVALUATION_FRACTION = 0.04  # of the evaluations since the previous re-evaluation
FINAL_REEVALUATION_FRACTION = 0.05  # of the run's evaluations
# At a starting point, so that a run declared noisy has a loss however early it ends.
INITIAL_CALLS = 2
MIN_REEVALUATION_CALLS = 10
MIN_FINAL_CALLS = 40  # or a quarter of the run's evaluations, if that is less
# Enough to estimate the loss to 1/40 of the noise, and small enough for a task checkpoint.
MAX_REEVALUATION_CALLS = 4000
LOSS_RANGE_DECAY = 0.8  # per task; a rare event may be absent from several consecutive tasks
MAX_CANDIDATES = 12  # per list of recommendations or samples


def compute_final_call_count(evaluations: int) -> int:
    """Return the number of calls in the final re-evaluation of a run of `evaluations`."""
    min_calls = min(math.ceil((evaluations - 1) / 4), MIN_FINAL_CALLS)
    call_count = max(int(FINAL_REEVALUATION_FRACTION * evaluations), min_calls)
    return min(call_count, MAX_REEVALUATION_CALLS)


@register_record(
    "run.shortlist",
    stored_names={"lowest_samples": "lowest", "latest_samples": "latest", "loss_range": "span"},
)
@dataclass
class ReevaluationCandidates:
    """The points of a noisy run that have not yet been re-evaluated."""

    recommended: list[np.ndarray] = field(default_factory=list)  # newest first
    lowest_samples: list[Point] = field(default_factory=list)
    # The lowest samples of the last task. If noise hides the differences, recency is more
    # informative than one sampled loss.
    latest_samples: list[Point] = field(default_factory=list)
    loss_range: float = 0.0  # of the recent tasks

    def add_samples(self, samples: list[Point], highest_loss: float) -> None:
        """Add a task's lowest `samples`, and update `loss_range` from its `highest_loss`."""
        task_range = highest_loss - min(sample.loss for sample in samples)
        self.loss_range = max(task_range, LOSS_RANGE_DECAY * self.loss_range)
        self.latest_samples = select_lowest_distinct(samples, MAX_CANDIDATES) or self.latest_samples
        self.lowest_samples = select_lowest_distinct(samples + self.lowest_samples, MAX_CANDIDATES)

    def add_recommendations(self, points: list[np.ndarray], objective: Objective) -> None:
        """Add the `points` that a strategy recommends.

        Older recommendations are thinned, not dropped, so that earlier searches stay represented.
        """
        for point in points:
            if point.shape != (objective.size,):
                raise LowlandsError(
                    f"recommend takes one point ({objective.size},); got the shape {point.shape}"
                )
            if np.isfinite(point).all():
                self.recommended.insert(0, objective.clip(point))
        if len(self.recommended) > MAX_CANDIDATES:
            half = MAX_CANDIDATES // 2
            self.recommended[half:] = self.recommended[half + 1 :: 2]

    def remove_points(self, points: list[np.ndarray]) -> None:
        """Remove `points`, which have been re-evaluated."""
        keys = {point.tobytes() for point in points}
        self.recommended = [point for point in self.recommended if point.tobytes() not in keys]
        self.lowest_samples = [
            point for point in self.lowest_samples if point.weights.tobytes() not in keys
        ]

    def build_reevaluation(
        self, incumbent: Point, call_count: int, objective: Objective
    ) -> ReevaluationTask:
        """Build a task that compares the candidates with `incumbent` in `call_count` calls.

        The three candidate lists are interleaved. The centroid of each list of samples is added,
        because it averages out their noise.
        """
        groups = [self.recommended]
        for samples in (self.lowest_samples, self.latest_samples):
            points = [sample.weights for sample in samples]
            centroids = [objective.clip(np.mean(points, 0))] if len(points) > 1 else []
            groups.append([*points[:1], *centroids, *points[1:]])
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*groups))
        distinct = {point.tobytes(): point for point in interleaved if point is not None}
        distinct.pop(incumbent.weights.tobytes(), None)
        return ReevaluationTask(list(distinct.values()), incumbent, call_count, self.loss_range)


@register_record(
    "run.schedule",
    stored_names={
        "last_noise_probe_at": "repeated_at",
        "last_reevaluation_at": "checked_at",
        "is_reevaluation_pending": "is_checking",
        "loss_scale": "scale",
        "noise_policies": "stances",
    },
)
@dataclass
class ReevaluationSchedule:
    """A run's last noise probe and re-evaluation, and each pending task's noise policy."""

    last_noise_probe_at: int = 0  # in evaluations, as is the next field
    last_reevaluation_at: int = 0
    # The next re-evaluation needs the winner of the pending one.
    is_reevaluation_pending: bool = False
    loss_scale: float = 0.0  # the magnitude of the run's first loss
    noise_policies: dict[int, NoisePolicy] = field(default_factory=dict)  # by task index

    def assign_noise_policy(self, task_index: int, evaluations: int, is_noisy: bool) -> None:
        """Store the noise policy of task `task_index`, which is planned after `evaluations`."""
        if is_noisy:
            noise_policy = NoisePolicy(is_noisy=True)
        elif task_index == 0:
            noise_policy = NoisePolicy(noise_check_after=FIRST_NOISE_CHECK_EVALUATIONS)
        else:
            next_probe_at = NOISE_PROBE_GROWTH * self.last_noise_probe_at
            is_due = evaluations >= max(next_probe_at, FIRST_NOISE_CHECK_EVALUATIONS)
            self.last_noise_probe_at = evaluations if is_due else self.last_noise_probe_at
            noise_policy = NoisePolicy(loss_scale=self.loss_scale, checks_noise_at_end=is_due)
        self.noise_policies[task_index] = noise_policy

    def plan_reevaluation(self, task_index: int, evaluations: int) -> int:
        """Schedule a re-evaluation as task `task_index` and return its calls, or 0 if not due."""
        interval = evaluations - self.last_reevaluation_at
        growth_interval = (REEVALUATION_GROWTH - 1) * self.last_reevaluation_at
        is_due = interval >= max(growth_interval, MIN_REEVALUATION_INTERVAL)
        if self.is_reevaluation_pending or (task_index and not is_due):
            return 0
        self.is_reevaluation_pending = True
        self.last_reevaluation_at = evaluations
        if task_index == 0:
            return INITIAL_CALLS
        call_count = max(int(REEVALUATION_FRACTION * interval), MIN_REEVALUATION_CALLS)
        return min(call_count, MAX_REEVALUATION_CALLS)
