"""Select the weight decay and the network size by cross-validation, within a time budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowlands.problems.model_selection.cross_validation import (
    HOP_ITERATIONS,
    MAX_ITERATIONS,
    MIN_ITERATIONS,
    CrossValidationResult,
    CrossValidator,
)
from lowlands.strategies.common import clock
from lowlands.strategies.networks.network import Network

# Times are cost-model estimates, so without a time budget the selection is the same on every
# machine.
SECONDS_PER_SIZE = 2.5  # provided that this allows a full descent on every fold
MAX_SELECTION_SECONDS = 30.0  # for all sizes together
# Wall-clock over estimated time; most machines are slower than the cost model.
WALL_CLOCK_SAFETY_FACTOR = 2.0

MIN_SAMPLE_ROWS = 300  # for a sample to be informative about the decay; also at least 5 per output
MIN_USEFUL_ITERATIONS = 30  # with fewer, training stops before the decay has any effect
FALLBACK_DECAY = 1e-3  # without enough rows or time to validate; above 1,000 rows, 1 / rows is used
REPORT_INTERVAL_SECONDS = 2.0

# For low-noise targets, such as simulator outputs.
# Of the mean predictor's error; 100 simulator runs leave 2%, noisy tables 10%.
LOW_NOISE_THRESHOLD = 0.03
# Weaker decays gain little on simulator data.
WEAK_DECAYS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9)
MAX_HOPS = 12  # per decay and fold; doubling it rarely changes the selection
MIN_ROWS_PER_WEIGHT = 2  # below this, training on 80% of the rows fits far worse than on all rows
SMALL_DATA_FOLD_COUNT = 20  # used below MIN_ROWS_PER_WEIGHT


class NetworkSelection(NamedTuple):
    """The selected network with its decay, and whether they were cross-validated."""

    network: Network
    is_validated: bool


def select_network(
    validator: CrossValidator,
    networks: list[Network],
    decay: float | None,
    seconds: float = math.inf,
    on_progress: Callable[[str], None] | None = None,
    max_estimated_seconds: float = MAX_SELECTION_SECONDS,
) -> NetworkSelection:
    """Select the smallest of `networks` within one standard error of the best.

    Args:
        decay: A fixed weight decay, or None to select one.
        seconds: Wall-clock time limit.
        on_progress: Receives progress messages if the selection is slow.
        max_estimated_seconds: Limit on the time that the cost model estimates.
    """
    validator.deadline = clock.get_time() + seconds
    if on_progress:
        validator.on_result = _create_progress_callback(on_progress)
    estimated_seconds = min(max_estimated_seconds, seconds / WALL_CLOCK_SAFETY_FACTOR)
    max_iterations = (
        _reduce_validation_cost(validator, networks, estimated_seconds) if validator.folds else 0
    )
    fallback_decay = min(FALLBACK_DECAY, 1 / validator.total_row_count)
    finalists = []
    for network in networks if max_iterations >= MIN_USEFUL_ITERATIONS else []:
        seconds_per_network = min(SECONDS_PER_SIZE, estimated_seconds / len(networks))
        config = validator.plan_training(network, seconds_per_network)
        config = replace(config, iterations=int(min(config.iterations, max_iterations)))
        results = validator.search_decays(network, decay, config)
        if not results:
            break
        best = min(results, key=lambda result: result.error)
        timed_out_while_improving = best is results[-1] and clock.get_time() > validator.deadline
        is_above_fallback = validator.rescale_decay(best) > fallback_decay
        if decay is None and timed_out_while_improving and is_above_fallback:
            break
        # A global search overfits more than these few descents, so prefer a stronger decay whose
        # error is nearly as low.
        finalists.append(
            next((result for result in results if result.is_close_to(best, 0.5)), best)
        )
    if not finalists:  # too few rows: use the smallest network; too little time: use the middle one
        default_network = networks[len(networks) // 2 if validator.folds else 0]
        return NetworkSelection(
            replace(default_network, decay=fallback_decay if decay is None else decay), False
        )
    best = min(finalists, key=lambda result: result.error)
    selected = next(
        (finalist for finalist in finalists if finalist.error <= best.error + best.standard_error),
        best,
    )
    if decay is None:
        if selected.network.layout.hidden and _has_low_noise(validator, selected):
            selected = _search_weaker_decays(
                validator, selected, min(SECONDS_PER_SIZE, estimated_seconds)
            )
        decay = validator.rescale_decay(selected)
    return NetworkSelection(replace(selected.network, decay=decay), True)


def _has_low_noise(validator: CrossValidator, result: CrossValidationResult) -> bool:
    """Return whether the task is regression and `result` explains nearly all variance."""
    if validator.loss.task != "regression":
        return False
    mean = np.average(validator.y, axis=0, weights=validator.weights)
    baseline_errors = validator.compute_errors(np.broadcast_to(mean, result.outputs.shape))
    return result.error < LOW_NOISE_THRESHOLD * baseline_errors.mean()


def _search_weaker_decays(
    validator: CrossValidator, selected: CrossValidationResult, seconds: float
) -> CrossValidationResult:
    """Cross-validate all weaker decays with a short global search of about `seconds`.

    `seconds` is estimated time. On noise-free data, the error of single descents is dominated by
    their poor local minima. That masks the benefit of a weak decay in the far lower minima that a
    global search finds.
    """
    network = selected.network
    decays = [selected.decay, *(decay for decay in WEAK_DECAYS if decay < selected.decay / 2)]

    def compute_iteration_budget() -> float:
        """Return the iteration budget per decay and fold."""
        iteration_seconds = validator.estimate_iteration_seconds(network) / len(validator.decays)
        return seconds / (iteration_seconds * len(decays))

    has_few_rows = validator.total_row_count < MIN_ROWS_PER_WEIGHT * network.layout.size
    required_iterations = SMALL_DATA_FOLD_COUNT / len(validator.folds) * MAX_ITERATIONS
    if has_few_rows and compute_iteration_budget() > required_iterations:
        validator.split_all_rows(SMALL_DATA_FOLD_COUNT)
    spare_iterations = compute_iteration_budget() - selected.training_config.iterations
    hop_count = int(np.clip(spare_iterations // HOP_ITERATIONS, 0, MAX_HOPS))
    results = validator.compute_regularization_path(
        network, decays, replace(selected.training_config, start_count=1, hop_count=hop_count)
    )
    return min(results, key=lambda result: result.error, default=selected)


def _reduce_validation_cost(
    validator: CrossValidator, networks: list[Network], seconds: float
) -> float:
    """Drop decays, then folds, then rows until full descents fit in estimated `seconds`.

    Returns:
        The maximum number of iterations per descent.
    """

    def compute_iteration_budget() -> float:
        return seconds / sum(map(validator.estimate_iteration_seconds, networks))

    if compute_iteration_budget() >= MIN_ITERATIONS:
        return math.inf
    validator.decays = validator.decays[::2]
    min_row_count = max(MIN_SAMPLE_ROWS, 5 * validator.y.shape[1])
    row_count = len(validator.x)
    # One fold has enough validation rows.
    if compute_iteration_budget() < MIN_ITERATIONS and row_count >= 5 * min_row_count:
        validator.subsample_rows(row_count, fold_count=1)
    if (fraction := compute_iteration_budget() / MIN_ITERATIONS) < 1 and row_count > min_row_count:
        validator.subsample_rows(
            max(int(row_count * fraction), min_row_count), len(validator.folds)
        )
    return compute_iteration_budget()


def _create_progress_callback(
    on_progress: Callable[[str], None],
) -> Callable[[CrossValidationResult], None]:
    next_report_time = clock.get_time() + REPORT_INTERVAL_SECONDS

    def on_result(result: CrossValidationResult) -> None:
        nonlocal next_report_time
        if clock.get_time() > next_report_time:
            next_report_time = clock.get_time() + REPORT_INTERVAL_SECONDS
            shape = "-".join(map(str, result.network.layout.widths))
            on_progress(f"  {shape} with decay {result.decay:g} has an error of {result.error:.4g}")

    return on_result
