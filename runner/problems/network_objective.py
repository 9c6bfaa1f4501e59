"""Build a network's objective on a dataset, for the configured device, and check its size."""

from typing import TYPE_CHECKING

import numpy as np

from lowlands.data.dataset import Dataset
from lowlands.settings import MAX_WEIGHTS
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.networks.network import Network
from lowlands.utils.memory import check_memory

if TYPE_CHECKING:
    from lowlands.strategies.objectives.mlp.objective import NetworkObjective

REFIT_ITERATIONS = 1000  # rarely reached, because refitting starts near a minimum


def check_weight_count(layout: Layout) -> None:
    """Raise LowlandsError if `layout` has more than MAX_WEIGHTS weights."""
    if layout.size > MAX_WEIGHTS:
        raise LowlandsError(
            f"the network has {layout.size:,} weights; the limit is {MAX_WEIGHTS:,}"
        )


def check_training_memory(layout: Layout, data: Dataset, name: str, worker_count: int) -> None:
    """Raise LowlandsError if `worker_count` workers that train `layout` would exceed the memory."""
    data_bytes = data.x.nbytes + data.y.nbytes
    # A worker holds about 100 weight vectors, plus four tiles and a sample for every unit.
    worker_bytes = 8 * (100 * layout.size + 8000 * sum(layout.widths))
    # The rows and their float32 and float64 tiles; workers share one more copy of the tiles.
    copy_count = 4 if worker_count else 3
    required_bytes = copy_count * data_bytes + (worker_count + 1) * worker_bytes
    advice = "; use fewer workers, rows or hidden units"
    check_memory(required_bytes, f'the problem "{name}"', advice)


def build_network_objective(
    network: Network, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, device: str
) -> "NetworkObjective":
    """Build the objective of `network` on `x` and `y`, for `device`."""
    from lowlands.strategies.objectives.mlp.gpu_objective import GpuNetworkObjective
    from lowlands.strategies.objectives.mlp.objective import NetworkObjective

    return (NetworkObjective if device == "cpu" else GpuNetworkObjective)(network, x, y, weights)


def refit_on_all_rows(
    network: Network, network_weights: np.ndarray, data: Dataset, device: str, seconds: float
) -> np.ndarray:
    """Continue training `network_weights` (k, size) on all rows of known classes."""
    from lowlands.problems.model_selection.cross_validation import train_network

    objective = build_network_objective(network, *data.concatenate_splits(), device)
    seconds_per_network = seconds / len(network_weights)
    return np.array(
        [
            train_network(objective, start, REFIT_ITERATIONS, seconds_per_network).weights
            for start in network_weights
        ]
    )
