"""A pass over a large data set, as a parallel reduction over blocks of rows.

The blocks depend only on the data set and the network, and their sums are added in order. The
result is therefore bit-identical for any number of threads.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lowlands.strategies.common import thread_pool
from lowlands.strategies.kernels.callback import Callback, NoResultError
from lowlands.strategies.kernels.simd import allocate_aligned_zeros, pad_length
from lowlands.strategies.kernels.tiles import TILE_ROWS
from lowlands.strategies.local import kfac
from lowlands.strategies.local.state import KRONECKER_FACTORS, LOSS
from lowlands.strategies.objectives.mlp.forward_backward import KernelNetwork
from lowlands.strategies.objectives.mlp.reduction_kernel import sum_blocks

# Estimated CPU seconds of a pass. The Python callback takes 2e-5 s, and waking a thread 5e-5 s.
MIN_BLOCKED_PASS_SECONDS = 4e-4
MIN_SECONDS_PER_THREAD = 2e-4
MIN_BLOCK_TILES = 8  # so that reducing a block's sums is cheap relative to computing them
MIN_BLOCKED_ROWS = 2 * MIN_BLOCK_TILES * TILE_ROWS  # a smaller data set always has one block
MAX_BLOCKS = 64
MAX_SUM_ELEMENTS = 2**23  # over all blocks: 64 MB


def count_blocks(row_count: int, pass_seconds: float, sum_count: int) -> int:
    """Return the block count for `sum_count` sums: a power of two, like most core counts."""
    blocks_by_rows = row_count // (MIN_BLOCK_TILES * TILE_ROWS)
    max_blocks = min(MAX_BLOCKS, blocks_by_rows, MAX_SUM_ELEMENTS // sum_count)
    if max_blocks and pass_seconds >= MIN_BLOCKED_PASS_SECONDS:
        return 2 ** int(math.log2(max_blocks))
    return 1


class BlockReducer:
    """Computes the sums that one thread's kernels request, using any available helper threads."""

    def __init__(
        self,
        kernel_networks: tuple[KernelNetwork, KernelNetwork],
        block_count: int,
        pass_seconds: float,
    ) -> None:
        # One pair per thread; only the scratch arrays differ.
        self._thread_networks = [kernel_networks]
        self._max_threads = min(block_count, max(1, int(pass_seconds / MIN_SECONDS_PER_THREAD)))
        self._loss_sums = np.zeros(block_count)
        self._gradients = allocate_aligned_zeros(block_count, pad_length(kernel_networks[0].size))
        self._workspaces: np.ndarray | None = None

    def call_kernel[Result](self, kernel: Callable[..., Result], *arguments: Any) -> Result:
        """Call `kernel`, whose networks have `callback` set to CALLBACK_ADDRESS."""
        _callback_state.reducer = self
        try:
            return kernel(*arguments)
        except NoResultError:  # only KeyboardInterrupt can be raised before the callback's `try`
            raise vars(_callback_state).pop("error", KeyboardInterrupt()) from None
        finally:
            del _callback_state.reducer

    def reduce_blocks(self, request: int, is_float32: bool, address: int) -> float:
        """Return the summed loss, and write the gradient or Kronecker workspace to `address`."""
        network = self._thread_networks[0][0]
        widths = network.widths.tolist()
        sums_factors = request == KRONECKER_FACTORS
        block_sums = self._get_workspaces(widths) if sums_factors else self._gradients
        self._sum_blocks_in_parallel(request, is_float32, block_sums)
        if request != LOSS:
            size = kfac.get_workspace_size(widths) if sums_factors else network.size
            out = np.frombuffer(memoryview((ctypes.c_double * size).from_address(address)))
            np.add.reduce(block_sums[:, :size], axis=0, out=out)
            if sums_factors:
                kfac.write_workspace_header(out, widths)
        return 0.0 if sums_factors else sum(self._loss_sums.tolist())

    def _get_workspaces(self, widths: Sequence[int]) -> np.ndarray:
        if self._workspaces is None:
            size = kfac.get_workspace_size(widths)
            workspaces = allocate_aligned_zeros(len(self._loss_sums), size)
            for workspace in workspaces:
                kfac.write_workspace_header(workspace, widths)
            self._workspaces = workspaces
        return self._workspaces

    def _sum_blocks_in_parallel(
        self, request: int, is_float32: bool, block_sums: np.ndarray
    ) -> None:
        thread_count = min(thread_pool.get_thread_count(), self._max_threads)
        while len(self._thread_networks) < thread_count:
            network, network32 = self._thread_networks[0]
            networks = _copy_with_new_scratch(network), _copy_with_new_scratch(network32)
            self._thread_networks.append(networks)
        block_count = len(self._loss_sums)
        jobs = []
        for k, kernel_networks in enumerate(self._thread_networks[:thread_count]):
            block_range = k * block_count // thread_count, (k + 1) * block_count // thread_count
            arguments = is_float32, request, block_range, self._loss_sums, block_sums
            jobs.append(partial(sum_blocks, kernel_networks, *arguments))
        thread_pool.run_in_parallel(jobs)


def _copy_with_new_scratch(network: KernelNetwork) -> KernelNetwork:
    scratch = allocate_aligned_zeros(*network.scratch.shape, dtype=network.scratch.dtype.type)
    return network._replace(scratch=scratch)


_callback_state = threading.local()


@Callback
def _handle_reduce_callback(request: int, itemsize: int, address: int, result: Any) -> None:
    try:
        result[0] = _callback_state.reducer.reduce_blocks(request, itemsize == 4, address)
    except BaseException as error:  # `call_kernel` re-raises it after the kernel returns
        _callback_state.error = error


CALLBACK_ADDRESS = ctypes.cast(_handle_reduce_callback, ctypes.c_void_p).value or 0
