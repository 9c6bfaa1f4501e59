"""What a task knows about the noise in its loss, and when it tests for noise."""

import math

import numpy as np

from lowlands.strategies.common.noise_detection import (
    MAX_LOWEST_SAMPLES,
    NoisePolicy,
    exceeds_rounding_error,
    select_lowest_distinct,
)
from lowlands.strategies.common.records import Point


class NoiseMonitor:
    """The noise state of one task. It evaluates nothing: the evaluator reports losses to it.

    Attributes:
        is_noisy: Whether `policy` declares noise, or the task has detected it.
        target_loss: The loss at which a single evaluation stops the task; -inf under noise.
        check_after: The evaluation count from which a test for noise is due.
        lowest_samples: The lowest distinct samples, as candidates for re-evaluation.
        max_sampled_loss: The highest finite sample.
        loss_estimate: The latest mean of independent evaluations of one point.
    """

    def __init__(self, policy: NoisePolicy, target_loss: float = -math.inf) -> None:
        self.is_noisy = policy.is_noisy
        self.target_loss = -math.inf if policy.is_noisy else target_loss
        self.check_after = policy.noise_check_after
        self.lowest_samples: list[Point] = []
        self.max_sampled_loss = -math.inf
        self.loss_estimate: Point | None = None
        self._loss_scale = policy.loss_scale

    def clear_scheduled_check(self) -> None:
        """Record that the scheduled test for noise has started. A task has at most one."""
        self.check_after = math.inf

    def detect_noise(
        self, loss: float, repeated_loss: float, used_rng: bool, first_loss: float = 0.0
    ) -> bool:
        """Compare two evaluations of one point, and return the updated `is_noisy`.

        Args:
            loss: The result of the first evaluation.
            repeated_loss: The result of the second.
            used_rng: Whether the second drew from the generator that Lowlands passes.
            first_loss: The task's first loss, which sets the scale if the policy has none.
        """
        loss_scale = self._loss_scale or abs(first_loss)
        is_random = used_rng and math.isfinite(repeated_loss)
        if is_random or exceeds_rounding_error(loss, repeated_loss, loss_scale):
            self.is_noisy = True
            self.target_loss = -math.inf
        return self.is_noisy

    def record_samples(self, points: np.ndarray, losses: np.ndarray) -> None:
        """Update the lowest and highest samples with the (k,) `losses` of `points` (k, size)."""
        max_loss = losses.max(initial=self.max_sampled_loss, where=losses < math.inf)
        self.max_sampled_loss = float(max_loss)
        samples = self.lowest_samples
        threshold = samples[-1].loss if len(samples) == MAX_LOWEST_SAMPLES else math.inf
        indices = [k for k in losses.argsort()[:MAX_LOWEST_SAMPLES] if losses[k] <= threshold]
        if new_samples := [Point(float(losses[k]), np.array(points[k], float)) for k in indices]:
            self.lowest_samples = select_lowest_distinct(new_samples + samples, MAX_LOWEST_SAMPLES)
