"""Noise detection and mean loss estimation from repeated evaluations of one point."""

import math
from dataclasses import dataclass

import numpy as np

from lowlands.strategies.common.record_registry import register_record
from lowlands.strategies.common.records import Point

FIRST_NOISE_CHECK_EVALUATIONS = 30  # a shorter run cannot spare an evaluation
INITIAL_SAMPLE_COUNT = 4  # evaluations of a point as soon as it has shown noise
# A count or a fraction may repeat by coincidence, so a round loss at the target is re-evaluated
# this many times.
ROUND_LOSS_CONFIRMATIONS = 5
ROUND_LOSS_DIGITS = 6
RELATIVE_ROUNDING_ERROR = 2e-6  # a few ulps of float32, the variation of a multithreaded sum
ZERO_TOLERANCE = 1e-12  # relative to the loss scale
# Relative to max(|loss|, 1); a first loss may be an arbitrarily large penalty.
MAX_SCALE_RATIO = 1e3
MAX_LOWEST_SAMPLES = 4  # per task, as candidates for re-evaluation
# A target counts as reached when it is this many standard errors above the mean of enough samples.
CONFIDENCE_Z_SCORE = 2.0
MIN_CONFIRMATION_SAMPLES = 30


@register_record(
    "task.stance",
    stored_names={
        "loss_scale": "scale",
        "noise_check_after": "repeat_after",
        "checks_noise_at_end": "repeats_at_end",
    },
)
@dataclass(frozen=True)
class NoisePolicy:
    """What was known about noise when a task was planned, and when the task should test for it."""

    is_noisy: bool = False
    loss_scale: float = 0.0  # the magnitude of the run's first loss
    noise_check_after: float = math.inf  # evaluations after which it re-evaluates its best point
    checks_noise_at_end: bool = False


def exceeds_rounding_error(loss: float, repeated_loss: float, loss_scale: float) -> bool:
    """Return whether `loss` and `repeated_loss` differ by more than rounding error.

    A failed evaluation is no evidence of noise. A loss near 0 results from the cancellation of
    terms as large as `loss_scale`, and retains their rounding error.
    """
    magnitude = abs(loss)
    loss_scale = min(max(loss_scale, magnitude), MAX_SCALE_RATIO * max(magnitude, 1.0))
    tolerance = (
        RELATIVE_ROUNDING_ERROR * math.sqrt(magnitude) * math.sqrt(loss_scale)
        + ZERO_TOLERANCE * loss_scale
    )
    return tolerance < abs(repeated_loss - loss) < math.inf


def get_confirmation_count(loss: float) -> int:
    """Return how many re-evaluations must reproduce a `loss` that reaches the target."""
    return ROUND_LOSS_CONFIRMATIONS if round(loss, ROUND_LOSS_DIGITS) == loss else 1


def compute_mean_estimate(
    weights: np.ndarray, samples: np.ndarray, evaluations: int, loss_range: float = 0.0
) -> Point | None:
    """Return `weights` with the mean of the finite `samples`, or None if there are none.

    Identical samples may have missed a rare event, so their standard error is the one that a single
    outlier of size `loss_range` would have given.
    """
    samples = samples[np.isfinite(samples)]
    if not len(samples):
        return None
    standard_error = samples.std(ddof=1) / math.sqrt(len(samples)) if len(samples) > 1 else math.inf
    if samples.min() == samples.max() and len(samples) > 1:
        standard_error = loss_range / len(samples)
    return Point(
        float(samples.mean()), weights, False, float(standard_error), len(samples), evaluations
    )


def select_lowest_distinct(points: list[Point], count: int) -> list[Point]:
    """Return the `count` distinct `points` with the lowest finite loss; ties keep their order."""
    distinct: dict[bytes, Point] = {}
    for point in sorted(points, key=lambda point: point.loss):
        if point.loss < math.inf:
            distinct.setdefault(point.weights.tobytes(), point)
    return list(distinct.values())[:count]
