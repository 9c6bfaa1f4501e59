"""The batched gradient of a layered network: by a fused kernel, or else by PyTorch."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from lowlands.strategies.gpu import planning
from lowlands.strategies.gpu.device import get_torch_device
from lowlands.strategies.gpu.lanes import BatchGradient, compute_stride
from lowlands.strategies.gpu.register_kernel import WARP_SIZE, compute_register_gradient
from lowlands.strategies.gpu.tile_kernel import compute_tile_gradient, sum_chunks
from lowlands.strategies.networks.network import Network

SUM_BLOCK = 128
AUTODIFF_BYTES = 2**30  # of the activations of one chunk of rows, in all lanes
VALUES_PER_UNIT = 4  # that autograd keeps for each unit and row

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # inputs, targets, and weights of mean 1


def create_network_gradient(network: Network, rows: Rows, dtype: torch.dtype) -> BatchGradient:
    """Return the fastest gradient of `network` on `rows` that this GPU can run."""
    for plan in planning.plan_kernels(network.layout, len(rows[0]), dtype == torch.float32):
        gradient = FusedGradient(network, rows, dtype, plan)
        if gradient.fits_device():
            return gradient
    return AutodiffGradient(network, rows, dtype)


def _to_constants(values: Iterable[int]) -> tuple[tl.constexpr, ...]:
    """Wrap each value, as Triton 3.6 does not treat a constant tuple's elements as constants."""
    return tuple(map(tl.constexpr, values))


class FusedGradient:
    """Launches the register kernel or the tile kernel, as `plan` says."""

    is_capturable = True

    def __init__(
        self, network: Network, rows: Rows, dtype: torch.dtype, plan: planning.KernelPlan
    ) -> None:
        self._dtype = dtype
        self._chunk_results: dict[int, torch.Tensor] = {}  # by lane count
        inputs, targets, row_weights = rows
        row_weights = row_weights[:, None] / (len(inputs) * network.averaged_output_count)
        row_multiple = plan.tile_size or WARP_SIZE.value
        row_count = triton.cdiv(len(inputs), row_multiple) * row_multiple
        self._chunk_count = triton.cdiv(row_count, plan.chunk_size)

        def upload_table(table: np.ndarray, column_count: int) -> torch.Tensor:
            padded = torch.zeros(row_count, column_count, dtype=dtype, device=get_torch_device())
            padded[: len(table), : table.shape[1]] = torch.tensor(table, dtype=dtype)
            return padded

        widths = tuple(map(int, network.layout.widths))
        layer_sizes = [(a + 1) * b for a, b in itertools.pairwise(widths)]
        activation, loss = network.activation_and_loss
        self.parameters: dict[str, Any] = {
            "WIDTHS": _to_constants(widths),
            "OFFSETS": _to_constants(itertools.accumulate(layer_sizes, initial=0)),
            "STRIDE": compute_stride(sum(layer_sizes)),
            "ACTIVATION": activation.name,
            "LOSS": loss.name,
            "num_warps": plan.warp_count,
            "num_stages": plan.stage_count,
        }
        if plan.tile_size:
            self.kernel = compute_tile_gradient
            padded = planning.pad_widths(widths)
            self.parameters |= {"PADDED": _to_constants(padded), "TILE": plan.tile_size}
            tables = [
                upload_table(inputs, padded[0]),
                upload_table(targets, padded[-1]),
                upload_table(row_weights, 1),
            ]
        else:
            self.kernel = compute_register_gradient
            table = np.hstack([inputs, targets, row_weights])
            blocks = upload_table(table, table.shape[1]).reshape(-1, row_multiple, table.shape[1])
            tables = [blocks.transpose(1, 2).contiguous()]
        decay = torch.tensor([network.decay], dtype=dtype, device=get_torch_device())
        self.arguments = *tables, decay, row_count, plan.chunk_size

    def fits_device(self) -> bool:
        """Compile the kernel, and return whether the GPU has enough shared memory for it."""
        device = get_torch_device()
        points = torch.zeros(1, self.parameters["STRIDE"], dtype=self._dtype, device=device)
        try:
            self(points, torch.full((1,), -1, dtype=torch.int32, device=device), points.clone())
        except triton.OutOfResources:
            return False
        return True

    def __call__(
        self, points: torch.Tensor, lane_jobs: torch.Tensor, results: torch.Tensor
    ) -> None:
        lane_count, chunk_count = len(points), self._chunk_count
        if chunk_count > 1 and lane_count not in self._chunk_results:
            self._chunk_results[lane_count] = results.new_zeros(chunk_count, *results.shape)
        output = self._chunk_results.get(lane_count, results)
        self.kernel[lane_count, chunk_count](
            points, lane_jobs, output, *self.arguments, **self.parameters
        )
        if chunk_count > 1:
            size = results.numel()
            grid = (triton.cdiv(size, SUM_BLOCK),)
            sum_chunks[grid](output, results, chunk_count, size, SUM_BLOCK)


class AutodiffGradient:
    """Batched matrix products and autograd, on chunks of rows."""

    is_capturable = False

    def __init__(self, network: Network, rows: Rows, dtype: torch.dtype) -> None:
        self._network = network
        self._columns = [
            torch.tensor(np.ascontiguousarray(table.T), dtype=dtype, device=get_torch_device())
            for table in rows
        ]
        self._row_bytes = dtype.itemsize * VALUES_PER_UNIT * sum(network.layout.widths[1:])

    def __call__(
        self, points: torch.Tensor, lane_jobs: torch.Tensor, results: torch.Tensor
    ) -> None:
        network = self._network
        size, widths = network.layout.size, network.layout.widths
        activation, loss = network.activation_and_loss
        activate = getattr(torch.nn.functional, activation.name, partial(activation.value, torch))
        shapes = [shape for a, b in itertools.pairwise(widths) for shape in ((b, a), (b, 1))]
        weights = points[:, :size]
        pieces = weights.split([a * b for a, b in shapes], 1)
        parameters = [
            piece.reshape(-1, *shape).contiguous().requires_grad_()
            for piece, shape in zip(pieces, shapes, strict=True)
        ]
        row_count = self._columns[0].shape[1]
        chunk_size = max(1, AUTODIFF_BYTES // (self._row_bytes * len(points)))
        losses = network.decay * (weights * weights).sum(1)
        chunks = zip(*(table.split(chunk_size, -1) for table in self._columns), strict=True)
        with torch.enable_grad():
            for inputs, targets, row_weights in chunks:
                # All lanes share the inputs, so their first layers are one matrix product.
                z = torch.addmm(parameters[1].flatten(0, 1), parameters[0].flatten(0, 1), inputs)
                z = z.unflatten(0, (len(points), -1))
                for matrix, biases in zip(parameters[2::2], parameters[3::2], strict=True):
                    z = torch.baddbmm(biases, matrix, activate(z))
                chunk_losses = loss.torch(z, targets) @ row_weights / row_count
                chunk_losses.sum().backward()
                losses += chunk_losses.detach()
        gradients = torch.cat([parameter.grad.flatten(1) for parameter in parameters], 1)
        torch.add(gradients, weights, alpha=2 * network.decay, out=results[:, :size])
        results[:, -1] = losses
