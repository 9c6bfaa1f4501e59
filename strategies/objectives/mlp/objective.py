"""The built-in network as an objective."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowlands.strategies.common import cost_model
from lowlands.strategies.kernels import activations, losses
from lowlands.strategies.kernels.simd import WIDE, allocate_aligned_zeros
from lowlands.strategies.kernels.tiles import PADDING_UNITS, TILE_ROWS
from lowlands.strategies.local import kfac
from lowlands.strategies.local.loss_trace import LossTrace, create_trace, record_improvement
from lowlands.strategies.local.objective_traits import (
    NONSMOOTH_CRITERIA,
    ConvergenceCriteria,
    ObjectiveTraits,
    RequestCosts,
)
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.local.state import GRADIENT, LOSS, OptimiserState
from lowlands.strategies.networks.losses import SOFTMAX
from lowlands.strategies.networks.network import Network
from lowlands.strategies.objectives.batch import BatchObjective
from lowlands.strategies.objectives.black_box.function_wrapper import StopCallback
from lowlands.strategies.objectives.mlp import (
    curvature,
    descent_kernel,
    forward_backward,
    parallel_reduction,
)
from lowlands.strategies.objectives.mlp.reduction_kernel import sum_blocks
from lowlands.strategies.objectives.mlp.tiled_data import TiledRows
from lowlands.strategies.objectives.search_space import NetworkSearchSpace

# Dense BFGS is faster up to this many weights. The limit is lower with many inputs, whose
# correlations the Kronecker factors of L-BFGS capture immediately.
MAX_BFGS_SIZE = 700
MAX_BFGS_SIZE_MANY_INPUTS = 200
MANY_INPUTS_THRESHOLD = 25
# Refreshing the BFGS matrix helps up to this many weights, but not for classification or non-smooth
# activations.
MAX_HESSIAN_REFRESH_SIZE = 200

MAX_FLOAT32_MAGNITUDE = 300  # sums of larger, unscaled values have too much rounding error
MIN_FLOAT32_ROWS = 33  # fewer rows fit in one vector in either precision
# Times the targets' magnitude; no fit with finite slopes needs such a weight.
DIVERGENCE_FACTOR = 1e4


class NetworkObjective(BatchObjective):
    """A network's loss on `x` (rows, inputs) and `y` (rows, outputs), one-hot for classification.

    With `row_weights` (rows,), the loss is the weighted mean over the rows.
    """

    network: Network
    rows: TiledRows

    def __init__(
        self, network: Network, x: np.ndarray, y: np.ndarray, row_weights: np.ndarray | None = None
    ) -> None:
        self.network = network
        self.rows = TiledRows(x, y, row_weights)
        self.search_space = NetworkSearchSpace(network.layout)
        self._threads = threading.local()

        widths = network.layout.widths
        max_dense_size = (
            MAX_BFGS_SIZE_MANY_INPUTS if widths[0] >= MANY_INPUTS_THRESHOLD else MAX_BFGS_SIZE
        )
        is_dense = self.size <= max_dense_size
        row_seconds = cost_model.NETWORK_MULTIPLICATION_SECONDS * self.size
        row_seconds += cost_model.NETWORK_UNIT_SECONDS * sum(widths[1:])
        self._pass_seconds = len(x) * row_seconds
        self.evaluation_seconds = cost_model.NETWORK_CALL_SECONDS + self._pass_seconds
        if is_dense:
            self.evaluation_seconds += cost_model.BFGS_ENTRY_SECONDS * self.size**2
        else:
            self.evaluation_seconds += cost_model.LBFGS_WEIGHT_SECONDS * self.size
        # Kronecker factors at least halve the iteration count, so they may double an iteration's
        # time.
        factor_multiplications = kfac.count_multiplications(widths)
        factor_seconds = cost_model.NETWORK_MULTIPLICATION_SECONDS * factor_multiplications
        has_factors = factor_seconds < 1.5 * self.evaluation_seconds
        if has_factors and not is_dense:
            self.evaluation_seconds += factor_seconds

        _, loss = network.activation_and_loss
        is_smooth_fit = not network.is_nonsmooth and loss.link is not SOFTMAX
        sample_row_count = curvature.count_refresh_rows(self.size, len(x))
        sum_count = kfac.get_workspace_size(widths) if has_factors else self.size
        self.block_count = parallel_reduction.count_blocks(len(x), self._pass_seconds, sum_count)
        minibatch_count = math.ceil(len(x) / forward_backward.MINIBATCH_ROWS)
        factor_cost = math.ceil(kfac.count_multiplications_per_row(widths) / self.size)
        max_weight = math.inf
        if not network.decay:
            max_weight = DIVERGENCE_FACTOR * max(1.0, float(np.abs(y).max()))
        self.traits = ObjectiveTraits(
            default_optimiser="bfgs" if is_dense else "lbfgs",
            costs=RequestCosts(
                minibatch=2 / minibatch_count,
                normal_equations=2.0 + math.ceil(widths[-1] * self.size / 8),
                hessian_refresh=2.0 + math.ceil(self.size * sample_row_count / len(x) / 8),
                kronecker_factors=4.0 + factor_cost,
            ),
            convergence=NONSMOOTH_CRITERIA if network.is_nonsmooth else ConvergenceCriteria(),
            divergence_threshold=max_weight,
            minibatch_count=minibatch_count,
            has_residuals=loss.is_sum_of_squares,
            supports_hessian_refresh=self.size <= MAX_HESSIAN_REFRESH_SIZE and is_smooth_fit,
            hessian_scratch_size=(self.size + PADDING_UNITS) * TILE_ROWS,
            factor_widths=widths if has_factors else (),
            starts_in_float32=(
                len(x) >= MIN_FLOAT32_ROWS and self.rows.max_magnitude < MAX_FLOAT32_MAGNITUDE
            ),
        )

    @property
    def runs_user_code(self) -> bool:
        return False

    def _get_kernel_network(self, dtype: type) -> forward_backward.KernelNetwork:
        """Return this thread's `KernelNetwork` in the precision `dtype`."""
        cache = vars(self._threads)
        if dtype.__name__ not in cache:
            has_rows = dtype is np.float64 or self.traits.starts_in_float32
            kernel_network = create_kernel_network(self.network, self.rows, dtype, has_rows)
            cache[dtype.__name__] = kernel_network._replace(
                callback=parallel_reduction.CALLBACK_ADDRESS if self.block_count > 1 else 0
            )
        return cache[dtype.__name__]

    def _get_kernel_networks(
        self,
    ) -> tuple[forward_backward.KernelNetwork, forward_backward.KernelNetwork]:
        return self._get_kernel_network(np.float64), self._get_kernel_network(np.float32)

    def _call_kernel(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Call `kernel`, through this thread's `BlockReducer` if the data has several blocks."""
        if self.block_count == 1:
            return kernel(*arguments)
        if not hasattr(self._threads, "reducer"):
            self._threads.reducer = parallel_reduction.BlockReducer(
                self._get_kernel_networks(), self.block_count, self._pass_seconds
            )
        return self._threads.reducer.call_kernel(kernel, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        if self.traits.starts_in_float32:
            self.rows.get_tiles(np.float32)  # otherwise each worker makes its own copy
        return super().__getstate__()

    @property
    def thread_cache(self) -> dict[Any, Any]:
        """A cache of what a strategy derives from the rows, for this thread's later tasks."""
        return vars(self._threads).setdefault("cache", {})

    def _evaluate_points(self, request: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = np.require(points, np.float64, ["C", "W", "A"])
        if points.ndim != 2 or points.shape[1] != self.size:  # the kernels do not check shapes
            raise ValueError(f"points must have the shape (k, {self.size}); got {points.shape}")
        values = np.empty(len(points))
        gradients = np.empty(points.shape) if request == GRADIENT else points
        self._call_kernel(
            forward_backward.evaluate_points,
            self._get_kernel_network(np.float64),
            request,
            points,
            values,
            gradients,
        )
        return values, gradients

    def run_optimisers(
        self,
        optimiser_states: Sequence[OptimiserState],
        evaluation_budget: float,
        target_loss: float,
        stop_condition: StopCallback,
        trace: LossTrace,
    ) -> bool:
        (optimiser_state,) = optimiser_states
        state_arrays = optimiser_state.scalars, optimiser_state.vectors, optimiser_state.matrix
        limits = tuple(self.traits.costs), float(evaluation_budget), target_loss
        return self._call_kernel(
            descent_kernel.run_optimiser,
            self._get_kernel_networks(),
            state_arrays,
            *limits,
            trace,
        )

    def prepare_kernels(self) -> None:
        self.compute_losses(np.empty((0, self.size)))
        optimiser_state = Optimiser("momentum").start(
            self, np.zeros(self.size), np.random.default_rng(0)
        )
        trace = create_trace()
        record_improvement(trace, 0.0, math.inf)
        self.run_optimisers([optimiser_state], 0, -math.inf, lambda may_pause=True: None, trace)
        if self.rows.row_count >= parallel_reduction.MIN_BLOCKED_ROWS:
            sum_blocks(
                self._get_kernel_networks(), False, LOSS, (0, 0), np.zeros(1), np.zeros((1, 1))
            )


def create_kernel_network(
    network: Network, rows: TiledRows, dtype: type, has_rows: bool = True
) -> forward_backward.KernelNetwork:
    """Create the `KernelNetwork` of `network` and `rows` in `dtype`, with one thread's scratch."""
    activation, loss = network.activation_and_loss
    input_count, *layer_widths = network.layout.widths
    if rows.is_weighted:
        scratch_row_count = forward_backward.WEIGHTED_INPUTS + 1
        unit_count = max(input_count, sum(layer_widths))
    else:
        scratch_row_count = forward_backward.PREACTIVATIONS + 1
        unit_count = sum(layer_widths)
    x, y = rows.get_tiles(dtype) if has_rows else np.empty((2, 0), dtype)
    return forward_backward.KernelNetwork(
        widths=np.array(network.layout.widths, np.int64),
        x=_make_read_only_view(x),
        y=_make_read_only_view(y),
        scratch=allocate_aligned_zeros(
            scratch_row_count, (unit_count + PADDING_UNITS) * TILE_ROWS, dtype=dtype
        ),
        weights=allocate_aligned_zeros(network.layout.size + 2 * WIDE, dtype=dtype),
        row_count=rows.row_count,
        size=network.layout.size,
        activation=list(activations.KERNELS).index(activation.name),
        keeps_preactivations=activation.name in activations.NEEDS_PREACTIVATIONS,
        loss=list(losses.KERNELS).index(loss.name),
        is_softmax=loss.link is SOFTMAX,
        is_weighted=rows.is_weighted,
        averaged_output_count=network.averaged_output_count,
        decay=float(network.decay),
    )


def _make_read_only_view(array: np.ndarray) -> np.ndarray:
    """Return a read-only view of `array`.

    Ray delivers read-only arrays, and Numba would compile a second version for writable ones.
    """
    view = array.view()
    view.flags.writeable = False
    return view
