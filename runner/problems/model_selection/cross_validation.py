"""Cross-validation on the training rows."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from lowlands.data.splits import SplitMetadata
from lowlands.strategies.common import clock
from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.records import Point
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.networks.losses import Loss
from lowlands.strategies.networks.network import Network
from lowlands.strategies.objectives.mlp.objective import NetworkObjective
from lowlands.strategies.operators.perturbations import apply_reseed_move
from lowlands.strategies.task import limit_blas_threads

# Strong to weak, in ratios of about 3, and of 10 where the decay has little effect.
DECAYS = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-7)
FOLD_COUNT = 5  # the standard trade-off between time and variance
MAX_SAMPLE_ROWS = 10_000  # larger datasets are subsampled, and the decay is rescaled to all rows
MIN_ITERATIONS = 100  # per descent on a fold, regardless of the time budget
MAX_ITERATIONS = 1000  # per descent on a fold
HOP_ITERATIONS = 400  # enough to show whether a new basin is lower
MAX_WORSE_DECAYS = 2  # consecutive clearly worse decays after which weaker ones are skipped


def train_network(
    objective: NetworkObjective, start: np.ndarray, iterations: int, seconds: float = math.inf
) -> Point:
    """Run one descent outside any run; return its end point, or its best on timeout."""
    if seconds <= 0:
        return Point(weights=start)
    context = Context(objective, np.random.default_rng(0), TaskLimits(2**62, max_seconds=seconds))
    try:
        with limit_blas_threads():
            descent = context.descend(start, Optimiser(iterations=iterations))
    except TaskTerminated:
        return context.best_point if context.best_point.loss < math.inf else Point(weights=start)
    return Point(descent.loss, descent.weights)


def _run_basin_hopping(
    objective: NetworkObjective,
    best: Point,
    hop_count: int,
    rng: np.random.Generator,
    deadline: float,
) -> Point:
    """Repeatedly reinitialise units of `best` and descend, accepting only improvements."""
    context = Context(objective, rng, TaskLimits(2**62))
    for _ in range(hop_count):
        if clock.get_time() > deadline:
            break
        start = apply_reseed_move(context, best.weights)
        end_point = train_network(objective, start, HOP_ITERATIONS, deadline - clock.get_time())
        if end_point.loss < best.loss:
            best = end_point
    return best


@dataclass(frozen=True)
class FoldTrainingConfig:
    """The training effort for each fold."""

    start_count: int  # the descent with the lowest loss is kept
    iterations: int
    hop_count: int = 0  # basin-hopping steps after the descents


@dataclass
class CrossValidationResult:
    """The cross-validation result of one network with one weight decay."""

    network: Network
    decay: float
    training_config: FoldTrainingConfig
    outputs: np.ndarray  # out-of-fold predictions for the validation rows
    errors: np.ndarray
    fold_weights: Sequence[np.ndarray] = ()  # the trained weights (size,) of each fold

    @property
    def error(self) -> float:
        """The mean validation error; infinite if it is NaN."""
        return float(np.nan_to_num(self.errors.mean(), nan=math.inf))

    @property
    def standard_error(self) -> float:
        """The standard error of `error`."""
        return float(self.errors.std() / math.sqrt(len(self.errors)))

    def is_close_to(self, best: "CrossValidationResult", standard_error_count: float) -> bool:
        """Return whether `error` is within `standard_error_count` of `best.error`.

        The unit is the standard error of the paired per-row differences.
        """
        paired_standard_error = (self.errors - best.errors).std() / math.sqrt(len(self.errors))
        return bool(self.error <= best.error + standard_error_count * paired_standard_error)


class CrossValidator:
    """Cross-validation of networks and decays on folds of the training rows."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        split_metadata: SplitMetadata,
        loss: Loss,
        seed: int,
        thread_count: int,
        weights: np.ndarray | None = None,
    ) -> None:
        self.thread_count = thread_count
        self.loss = loss
        self.seed = seed
        self.total_row_count = len(x)
        self.decays: Sequence[float] = DECAYS
        self.deadline = math.inf  # on `clock.get_time`; a result that finishes later is discarded
        self.on_result: Callable[[CrossValidationResult], None] = lambda result: None
        self._full_data = x, y, split_metadata, weights
        self.subsample_rows(MAX_SAMPLE_ROWS)

    def subsample_rows(self, row_count: int, fold_count: int = FOLD_COUNT) -> None:
        """Switch to a sample of `row_count` rows and its last `fold_count` folds."""
        x, y, split_metadata, weights = self._full_data
        sample_indices = np.sort(
            split_metadata.create_rng(self.seed).permutation(len(x))[:row_count]
        )
        self.x = x[sample_indices]
        self.y = y[sample_indices]
        self.weights = None if weights is None else weights[sample_indices]
        self.folds = []
        if len(x) >= FOLD_COUNT:
            sample_metadata = split_metadata.select_rows(sample_indices)
            self.folds = sample_metadata.create_folds(FOLD_COUNT, self.seed)[-fold_count:]
        # The decay is a prior on the weights, so its optimal value shrinks with more rows.
        self.sample_fraction = len(sample_indices) / len(x)

    def split_all_rows(self, fold_count: int) -> None:
        """Switch to all rows, split into `fold_count` folds."""
        self.subsample_rows(self.total_row_count)
        _, _, split_metadata, _ = self._full_data
        self.folds = split_metadata.create_folds(fold_count, self.seed)

    def build_fold_objective(
        self, network: Network, decay: float, fold_index: int
    ) -> NetworkObjective:
        """Build the objective on the training rows of fold `fold_index`."""
        train_indices, _ = self.folds[fold_index]
        weights = None if self.weights is None else self.weights[train_indices]
        return NetworkObjective(
            replace(network, decay=decay), self.x[train_indices], self.y[train_indices], weights
        )

    def cross_validate(
        self,
        network: Network,
        decay: float,
        training_config: FoldTrainingConfig,
        warm_start: CrossValidationResult | None = None,
    ) -> CrossValidationResult:
        """Train on each fold, from scratch or `warm_start`, and predict its validation rows."""

        def fit_fold(fold_index: int) -> np.ndarray:
            objective = self.build_fold_objective(network, decay, fold_index)
            rng = np.random.default_rng([self.seed, fold_index])
            starts = (
                [warm_start.fold_weights[fold_index]]
                if warm_start
                else objective.draw(rng, training_config.start_count)
            )
            end_points = [
                train_network(
                    objective, start, training_config.iterations, self.deadline - clock.get_time()
                )
                for start in starts
            ]
            best = min(end_points, key=lambda end_point: end_point.loss)
            if training_config.hop_count:
                # One random stream per decay, so that a fold does not repeat the same hops.
                rng = np.random.default_rng([self.seed, fold_index, *decay.as_integer_ratio()])
                best = _run_basin_hopping(
                    objective, best, training_config.hop_count, rng, self.deadline
                )
            return best.weights

        def predict_fold(fold_index: int) -> np.ndarray:
            _, validation_indices = self.folds[fold_index]
            return network.predict(fold_weights[fold_index], self.x[validation_indices])

        # The kernels release the GIL.
        with limit_blas_threads(), ThreadPoolExecutor(self.thread_count) as executor:
            map_folds = executor.map if self.thread_count > 1 else map
            fold_weights = list(map_folds(fit_fold, range(len(self.folds))))
            outputs = np.concatenate(list(map_folds(predict_fold, range(len(self.folds)))))
        return CrossValidationResult(
            network, decay, training_config, outputs, self.compute_errors(outputs), fold_weights
        )

    def compute_errors(self, outputs: np.ndarray) -> np.ndarray:
        """Compute per-row errors of the out-of-fold `outputs`, concatenated in fold order.

        With row weights, the errors are transformed so that their mean is the weighted mean and
        their standard deviation gives its standard error.
        """
        validation_indices = np.concatenate([indices for _, indices in self.folds])
        errors = self.loss.row_losses(np, outputs, self.y[validation_indices])
        if self.weights is None:
            return errors
        weights = self.weights[validation_indices]
        mean = np.average(errors, weights=weights)
        return mean + (errors - mean) * weights / weights.mean()

    def estimate_iteration_seconds(self, network: Network) -> float:
        """Estimate the time of one iteration on every fold with every decay."""
        objective = self.build_fold_objective(network, 1.0, 0)
        return 2 * objective.evaluation_seconds * len(self.folds) * len(self.decays)

    def plan_training(self, network: Network, seconds: float) -> FoldTrainingConfig:
        """Return the training configuration that fits all decays in estimated `seconds`."""
        iteration_seconds = self.estimate_iteration_seconds(network)
        start_count = int(
            np.clip(seconds / iteration_seconds // 500, 1, 3 if network.layout.hidden else 1)
        )
        iterations = int(
            np.clip(seconds / iteration_seconds / start_count, MIN_ITERATIONS, MAX_ITERATIONS)
        )
        return FoldTrainingConfig(start_count, iterations)

    def search_decays(
        self, network: Network, decay: float | None, training_config: FoldTrainingConfig
    ) -> list[CrossValidationResult]:
        """Cross-validate `decay` or, if None, decreasing decays until the error worsens."""
        results: list[CrossValidationResult] = []
        for candidate in self.decays if decay is None else [decay / self.sample_fraction]:
            result = self.cross_validate(network, candidate, training_config)
            if clock.get_time() > self.deadline:
                break
            results.append(result)
            self.on_result(result)
            best = min(results, key=lambda result: result.error)
            if not any(result.is_close_to(best, 1) for result in results[-MAX_WORSE_DECAYS:]):
                break
        return results

    def compute_regularization_path(
        self, network: Network, decays: Sequence[float], training_config: FoldTrainingConfig
    ) -> list[CrossValidationResult]:
        """Cross-validate `decays` with warm starts, in order, until the deadline."""
        results: list[CrossValidationResult] = []
        for decay in decays:
            result = self.cross_validate(
                network, decay, training_config, results[-1] if results else None
            )
            if clock.get_time() > self.deadline:
                break
            results.append(result)
            self.on_result(result)
        return results

    def rescale_decay(self, result: CrossValidationResult) -> float:
        """Return the decay of `result`, rescaled from the sample to all rows."""
        return float(f"{result.decay * self.sample_fraction:.12g}")
