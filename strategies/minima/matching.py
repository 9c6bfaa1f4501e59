"""Match thousands of end points to minima at once, by loss and by sketch."""

from collections.abc import Sequence

import numpy as np

from lowlands.strategies.minima.distance import DistanceMetric

NO_MATCH = -1
# A float32 descent ends this close to its minimum: in relative loss, and in multiples of the
# metric's `distance_tolerance`.
LOSS_TOLERANCE = 2e-5
DISTANCE_TOLERANCE = 3.0


class EndPointMatcher:
    """The end points `weights` (k, size) with the finite `losses` (k,).

    Each becomes a feature vector, scaled so that two points at one minimum are less than 1 apart.
    """

    def __init__(
        self, distance_metric: DistanceMetric, weights: np.ndarray, losses: np.ndarray
    ) -> None:
        self._distance_metric = distance_metric
        self._weights = weights
        self._scaled_losses = self._scale_losses(losses)

    def _scale_losses(self, losses: np.ndarray) -> np.ndarray:
        magnitudes = np.log1p(np.abs(losses) / self._distance_metric.loss_floor)
        return np.copysign(magnitudes, losses) / LOSS_TOLERANCE

    def _compute_features(self, weights: np.ndarray, scaled_losses: np.ndarray) -> np.ndarray:
        metric = self._distance_metric
        points = metric.embed(weights)
        scales = DISTANCE_TOLERANCE * metric.distance_tolerance * metric.compute_scales(points)
        return np.column_stack([scaled_losses, metric.compute_sketch(points) / scales[:, None]])

    def find_matches(
        self, indices: np.ndarray, weights: Sequence[np.ndarray], losses: np.ndarray
    ) -> np.ndarray:
        """Return for each end point in `indices` the index of its minimum, or NO_MATCH.

        Args:
            indices: The end points to look up.
            weights: The minima's weights.
            losses: (len(weights),) their losses.
        """
        from scipy.spatial import KDTree  # slow to import, and only a GPU search needs it

        matches = np.full(len(indices), NO_MATCH)
        scaled_losses = self._scale_losses(losses)
        query_losses = self._scaled_losses[indices]
        # Sketches are expensive, so they are computed only where a loss matches.
        candidates = np.flatnonzero(_has_neighbour(scaled_losses, query_losses))
        if len(candidates):
            rows = np.flatnonzero(_has_neighbour(query_losses, scaled_losses))
            minima = np.array([weights[index] for index in candidates.tolist()])
            tree = KDTree(self._compute_features(minima, scaled_losses[candidates]))
            features = self._compute_features(self._weights[indices[rows]], query_losses[rows])
            _, nearest = tree.query(features, distance_upper_bound=1.0)
            matches[rows] = np.append(candidates, NO_MATCH)[nearest]
        return matches

    def select_distinct(self, indices: np.ndarray, count: int) -> np.ndarray:
        """Return the first `count` of `indices` that do not match an earlier selected one."""
        selected: list[int] = []
        selected_features = None
        # Most of a large batch is never reached, so features are computed in chunks.
        for offset in range(0, len(indices), 4 * count):
            chunk = indices[offset : offset + 4 * count]
            features = self._compute_features(self._weights[chunk], self._scaled_losses[chunk])
            selected_features = features[:0] if selected_features is None else selected_features
            remaining = np.arange(len(chunk))
            for feature in selected_features:
                remaining = _drop_matches(remaining, features, feature)
            while len(remaining):
                selected.append(chunk[remaining[0]])
                if len(selected) == count:
                    return np.array(selected)
                selected_features = np.vstack([selected_features, features[remaining[0]]])
                remaining = _drop_matches(remaining[1:], features, selected_features[-1])
        return np.array(selected, int)


def _drop_matches(rows: np.ndarray, features: np.ndarray, feature: np.ndarray) -> np.ndarray:
    """Return those of `rows` whose `features` are further than 1 from `feature`."""
    differences = features[rows] - feature
    return rows[np.vecdot(differences, differences) > 1]


def _has_neighbour(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return for each of `values` whether one of `others` is within 1 of it."""
    others = np.sort(others)
    return np.searchsorted(others, values + 1, "right") > np.searchsorted(others, values - 1)
