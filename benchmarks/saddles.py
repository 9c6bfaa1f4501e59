"""Time per saddle point of a small network, versus pele.

Both solvers get the same pairs of aligned minima. For each pair they relax a path, refine its
maxima to saddles, and descend from each saddle to both sides. A NumPy gradient then verifies the
results.
"""

import contextlib
import io
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import lowlands as ll
from benchmarks.common import print_table
from lowlands.analysis.result_reader import get_reader
from lowlands.strategies.execution.budget import UNLIMITED, TaskLimits, is_never_cancelled
from lowlands.strategies.minima.index import MinimaIndex
from lowlands.strategies.saddles.planner import SaddleSearchTask
from lowlands.strategies.saddles.workload import ConnectWorkload
from lowlands.strategies.task import TaskRequest, execute_task, limit_blas_threads

# For each pair: (saddle, end point, end point) triples.
SaddlesByPair = list[list[tuple[np.ndarray, ...]]]
GradientFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]

MAX_GRADIENT = 1e-6  # largest gradient component at a stationary point
DUPLICATE_DISTANCE = 0.01
PELE_TOLERANCE = 1e-7  # on the root mean square of the gradient
PELE_IMAGE_COUNTS = (7, 15, 50)  # pele's default is the last
PELE_BAND_TOLERANCES = (1e-2, 1e-3)  # pele's default is the first


def make_xor_problem(hidden: int, decay: float) -> Any:
    x = np.array(list(itertools.product([0.0, 1.0], repeat=2)))
    settings: dict[str, Any] = {"task": "classification", "standardize": False, "holdout": 0}
    return ll.NetworkProblem(x, x.sum(1) == 1, hidden, weight_decay=decay, **settings)


def make_numpy_gradient(problem: Any) -> GradientFunction:
    """Return the loss and gradient of `problem` in NumPy, for one hidden tanh layer."""
    x, y = problem.data.x, problem.data.y
    inputs, hidden, outputs = problem.layout.widths
    offsets = np.cumsum([inputs * hidden, hidden, hidden * outputs]).tolist()
    decay = problem.weight_decay
    is_softmax = problem.data.encoder.task == "classification"

    def compute_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        output_weights = w[offsets[1] : offsets[2]].reshape(outputs, hidden)
        input_weights = w[: offsets[0]].reshape(hidden, inputs)
        activations = np.tanh(x @ input_weights.T + w[offsets[0] : offsets[1]])
        z = activations @ output_weights.T + w[offsets[2] :]
        if is_softmax:
            log_probabilities = z - np.logaddexp.reduce(z, 1, keepdims=True)
            loss = -np.vdot(y, log_probabilities) / len(x)
            delta = (np.exp(log_probabilities) - y) / len(x)
        else:
            errors = z - y
            loss, delta = np.vdot(errors, errors) / y.size, 2 * errors / y.size
        hidden_delta = delta @ output_weights * (1 - activations * activations)
        gradient_blocks = (
            (hidden_delta.T @ x).ravel(),
            hidden_delta.sum(0),
            (delta.T @ activations).ravel(),
            delta.sum(0),
        )
        return loss + decay * (w @ w), np.concatenate(gradient_blocks) + 2 * decay * w

    return compute_gradient


def make_kernel_gradient(problem: Any) -> GradientFunction:
    def compute_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradients = problem.objective.compute_gradients(w[None])
        return losses[0], gradients[0]

    return compute_gradient


def count_verified_saddles(gradient: GradientFunction, saddles_by_pair: SaddlesByPair) -> int:
    """Count the index-1 saddles whose two descents end at minima.

    Duplicates within one pair count once; different pairs may give the same saddle.
    """

    def compute_hessian_index(point: np.ndarray) -> int:
        steps = 1e-5 * np.eye(len(point))
        hessian = [(gradient(point + step)[1] - gradient(point - step)[1]) / 2e-5 for step in steps]
        is_stationary = np.abs(gradient(point)[1]).max() < MAX_GRADIENT
        return int((np.linalg.eigvalsh(hessian) < 0).sum()) if is_stationary else -1

    saddle_count = 0
    for triples in saddles_by_pair:
        verified = [
            points[0] for points in triples if list(map(compute_hessian_index, points)) == [1, 0, 0]
        ]
        saddle_count += sum(
            all(np.linalg.norm(point - other) > DUPLICATE_DISTANCE for other in verified[:k])
            for k, point in enumerate(verified)
        )
    return saddle_count


def find_saddles_with_lowlands(results: Any, pairs: list[tuple[int, int]]) -> SaddlesByPair:
    problem = results.problem()
    minima = [get_reader(results).get_minimum(k) for k in range(max(map(max, pairs)) + 1)]
    minima_index = MinimaIndex(problem.distance_metric, minima)
    workload = ConnectWorkload(
        input_minima=minima, minima_count=len(minima), distance_metric=problem.distance_metric
    )
    saddles_by_pair: SaddlesByPair = []
    for task_index, (lower, higher) in enumerate(pairs):
        task = SaddleSearchTask(higher, lower, 0)
        request = TaskRequest(0, (0, 0, task_index), task, len(minima), TaskLimits(UNLIMITED))
        result = execute_task(
            request, problem.objective, workload, minima_index, is_never_cancelled
        )
        ends = [minimum.weights for minimum in minima + result.new_minima]
        saddles = result.outcome.saddles
        saddles_by_pair.append(
            [(saddle.weights, ends[saddle.a], ends[saddle.b]) for saddle in saddles]
        )
    return saddles_by_pair


def find_saddles_with_pele(
    results: Any,
    pairs: list[tuple[int, int]],
    gradient: GradientFunction,
    image_count: int,
    tolerance: float,
) -> SaddlesByPair:
    from pele.landscape import LocalConnect
    from pele.optimize import lbfgs_cpp
    from pele.potentials import BasePotential
    from pele.storage import Database

    class Potential(BasePotential):
        def getEnergy(self, w: np.ndarray) -> float:
            return gradient(w)[0]

        def getEnergyGradient(self, w: np.ndarray) -> tuple[float, np.ndarray]:
            return gradient(w)

    def align_pair(a: np.ndarray, b: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        b = metric.align_weights(a, b)
        return float(np.linalg.norm(a - b)), a, b

    metric = results.problem().distance_metric
    potential = Potential()
    database = Database(accuracy=-1.0)  # otherwise pele merges minima of equal loss
    ids = range(max(map(max, pairs)) + 1)
    minima = [database.addMinimum(results.minima.loss[k], results.weights(k)) for k in ids]
    settings = {
        "NEBparams": {
            "max_images": image_count,
            "NEBquenchParams": {"tol": tolerance, "maxErise": 100},
        },
        "tsSearchParams": {"orthogZeroEigs": None, "tol": PELE_TOLERANCE},
        "pushoff_params": {"quench": lambda w: lbfgs_cpp(w, potential, tol=PELE_TOLERANCE)},
    }
    saddles_by_pair = []
    for lower, higher in pairs:
        connection = LocalConnect(potential, align_pair, verbosity=0, **settings)
        with contextlib.redirect_stdout(io.StringIO()):
            triples = connection.connect(minima[higher], minima[lower]).new_transition_states
        saddles_by_pair.append([tuple(point.coords for point in triple) for triple in triples])
    return saddles_by_pair


def _measure_time_per_saddle(
    find_saddles: Callable[[], SaddlesByPair], reference_gradient: GradientFunction, repeats: int
) -> tuple[float, int]:
    """Return the milliseconds per verified saddle in the fastest repeat, and their count."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        saddles_by_pair = find_saddles()
        seconds.append(time.perf_counter() - start_time)
    saddle_count = count_verified_saddles(reference_gradient, saddles_by_pair)
    return 1000 * min(seconds) / saddle_count if saddle_count else math.inf, saddle_count


def _compare_with_pele(quick: bool) -> Iterator[list[Any]]:
    problems = {
        "XOR 2-3-2": make_xor_problem(3, 1e-4),
        "XOR 2-5-2": make_xor_problem(5, 1e-5),
    }
    repeats = 1 if quick else 3
    for name, problem in problems.items():
        results = ll.run(problem, ll.Restarts(spread=2), evaluations=200_000, workers=0)
        pairs = list(itertools.combinations(range(3 if quick else 6), 2))
        reference_gradient = make_numpy_gradient(problem)
        lowlands_ms, saddle_count = _measure_time_per_saddle(
            partial(find_saddles_with_lowlands, results, pairs), reference_gradient, repeats
        )
        row = [name, len(pairs), saddle_count, lowlands_ms]
        for gradient in (reference_gradient, make_kernel_gradient(problem)):
            settings = itertools.product(PELE_IMAGE_COUNTS, PELE_BAND_TOLERANCES)
            variants = [
                partial(find_saddles_with_pele, results, pairs, gradient, *setting)
                for setting in settings
            ]
            best = min(
                variants, key=lambda run: _measure_time_per_saddle(run, reference_gradient, 1)
            )
            pele_ms, saddle_count = _measure_time_per_saddle(best, reference_gradient, repeats)
            row += [saddle_count, pele_ms, pele_ms / lowlands_ms]
        yield row


def main(quick: bool) -> None:
    logging.disable(logging.CRITICAL)
    header = ["network", "pairs", "saddles", "ms per saddle"]
    for loss in ("NumPy", "the Lowlands kernel"):
        header += [f"pele's saddles, on {loss}", "ms per saddle", "Lowlands speedup"]
    with limit_blas_threads(), np.errstate(all="ignore"):
        print_table("One saddle with both descents", header, _compare_with_pele(quick))
