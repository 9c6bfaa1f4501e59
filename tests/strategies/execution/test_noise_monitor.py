"""Test `NoiseMonitor`."""

import math

import numpy as np
import pytest

from lowlands.strategies.common.noise_detection import MAX_LOWEST_SAMPLES, NoisePolicy
from lowlands.strategies.execution.noise_monitor import NoiseMonitor


@pytest.mark.parametrize(
    ("repeated_loss", "used_rng", "expected"),
    [(1.1, False, True), (1 + 1e-9, False, False), (1.0, True, True), (math.inf, True, False)],
)
def test_noise_is_a_finite_loss_that_differs_or_used_the_rng(repeated_loss, used_rng, expected):
    assert NoiseMonitor(NoisePolicy()).detect_noise(1.0, repeated_loss, used_rng) == expected


def test_detected_noise_disables_the_target_for_single_evaluations():
    monitor = NoiseMonitor(NoisePolicy(), target_loss=0.5)
    assert monitor.target_loss == 0.5
    monitor.detect_noise(1.0, 2.0, used_rng=False)
    assert monitor.target_loss == -math.inf


def test_declared_noise_disables_the_target_for_single_evaluations():
    assert NoiseMonitor(NoisePolicy(is_noisy=True), target_loss=0.5).target_loss == -math.inf


def test_lowest_and_highest_finite_samples_are_kept_across_calls():
    monitor = NoiseMonitor(NoisePolicy(is_noisy=True))
    for losses in np.array([[9, 0, 2, 4, math.inf], [1, 3, 5, 6, 7]]):
        monitor.record_samples(losses[:, None], losses)
    assert [sample.loss for sample in monitor.lowest_samples] == list(range(MAX_LOWEST_SAMPLES))
    assert monitor.max_sampled_loss == 9
