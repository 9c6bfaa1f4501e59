"""Statistics of the minima: search coverage, curvature and pairwise distances."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lowlands.analysis.problem_identity import resolve_problem
from lowlands.analysis.result_reader import ResultReader
from lowlands.problems.base import Problem
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.minima.distance import DistanceMetric


def estimate_coverage(reader: ResultReader) -> pd.DataFrame:
    """Compute the Good-Turing estimate: the fraction of starts whose minimum was seen once.

    The estimate needs independent starts, so it counts only the descents of restarts, and none from
    successive halving. An end point that a GPU left untested matched no listed minimum, so it
    counts as seen once.
    """
    reader.require_search("listing minima")
    descents = reader.descents
    independent_runs = reader.runs.run[reader.get_trait_column("independent_starts").astype(bool)]
    starts = descents.loc[descents.run.isin(independent_runs) & (descents.origin == "start")]
    rows = []
    for problem in reader.problem_names:
        reached_minima = starts.minimum[starts.problem == problem]
        start_count = len(reached_minima)
        converged_count = int(reached_minima.notna().sum())
        singleton_count = int((reached_minima.value_counts() == 1).sum())
        minima_count = int((reader.searched_minima.problem == problem).sum())
        untested_count = int((starts.outcome[starts.problem == problem] == "untested").sum())
        unseen_mass = (
            (singleton_count + untested_count) / start_count if converged_count else math.nan
        )
        rows.append(
            (problem, minima_count, start_count, converged_count, singleton_count, unseen_mass)
        )
    columns = ["problem", "minima", "starts", "converged", "seen_once", "chance_of_new"]
    return pd.DataFrame(rows, columns=columns)


def _resolve_minima(
    reader: ResultReader, minima: int | Sequence[int], problem: str | Problem | None
) -> tuple[Problem, list[int]]:
    """Return the problem object, and the ids of `minima`, which is a count or a list of ids."""
    source_problem, name = resolve_problem(reader, problem)
    known_ids = reader.minima.minimum[reader.minima.problem == name].tolist()
    ids = known_ids[:minima] if isinstance(minima, int) else list(minima)
    if unknown_ids := set(ids) - set(known_ids):
        raise LowlandsError(f'"{name}" has no minimum {min(unknown_ids)}')
    return source_problem, ids


def compute_curvature_table(
    reader: ResultReader, minima: int | Sequence[int], problem: str | Problem | None
) -> pd.DataFrame:
    """Compute the table of `Results.curvature`."""
    from lowlands.analysis.landscape import curvature

    source_problem, ids = _resolve_minima(reader, minima, problem)
    objective = source_problem.objective
    rows = []
    for minimum_id in ids:
        minimum = reader.get_minimum(minimum_id)
        with np.errstate(all="ignore"):
            source_problem.check_loss_unchanged(minimum.weights, minimum.loss)
            if not objective.has_exact_gradients:
                is_isolated = len(minimum.extent) > 0 and bool(np.isfinite(minimum.extent).all())
                row = curvature.compute_function_curvature(objective, minimum.weights, is_isolated)
            else:
                row = curvature.compute_gradient_curvature(objective, minimum.weights)
        rows.append((minimum_id, minimum.loss, *row))
    return pd.DataFrame(rows, columns=["minimum", "loss", *curvature.Curvature._fields])


def compute_distance_table(
    reader: ResultReader, minima: int | Sequence[int], problem: str | Problem | None
) -> pd.DataFrame:
    """Compute the table of `Results.distances`."""
    source_problem, ids = _resolve_minima(reader, minima, problem)
    points = [reader.get_minimum(minimum_id).weights for minimum_id in ids]
    return pd.DataFrame(compute_distance_matrix(source_problem.distance_metric, points), ids, ids)


def compute_distance_matrix(metric: DistanceMetric, points: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (n, n) aligned distances of `points`, relative to each pair's larger scale."""
    embedded = [metric.embed(point) for point in points]
    scales = [metric.compute_scale(point) for point in embedded]
    matrix = np.zeros((len(points), len(points)))
    for a, b in itertools.combinations(range(len(points)), 2):
        distance = metric.compute_embedded_distance(embedded[a], embedded[b])
        matrix[a, b] = matrix[b, a] = distance * scales[a] / max(scales[a], scales[b])
    return matrix


def compute_mds_embedding(distance_matrix: np.ndarray) -> np.ndarray:
    """Return (n, 2) coordinates from `distance_matrix` by classical multidimensional scaling."""
    centring = np.eye(len(distance_matrix)) - 1 / len(distance_matrix)
    eigenvalues, eigenvectors = np.linalg.eigh(-centring @ distance_matrix**2 @ centring / 2)
    coordinates = (eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, :-3:-1]
    return np.pad(coordinates, ((0, 0), (0, 2 - coordinates.shape[1])))
