"""Helpers for the tests of device="cuda", which run on a GPU or else in Triton's interpreter."""

import math
from dataclasses import replace

import numpy as np

from helpers.problems import make_network
from lowlands.strategies.gpu import interface
from lowlands.strategies.local import state as codes
from lowlands.strategies.local.loss_trace import create_trace
from lowlands.strategies.local.optimiser import Optimiser
from lowlands.strategies.objectives.mlp.objective import NetworkObjective


def create_rows(widths, loss, row_count, seed=0):
    """Return random inputs, targets valid for `loss`, and sample weights of mean 1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, widths[0]))
    if loss == "cross_entropy":
        y = np.eye(widths[-1])[rng.integers(widths[-1], size=row_count)]
    else:
        y = rng.poisson(1.5, (row_count, widths[-1])).astype(float)
    weights = rng.random(row_count)
    return x, y, weights / weights.mean()


def compute_gradients(gradient, points, dtype):
    """Return the losses and gradients that a `BatchGradient` gives for `points`."""
    import torch

    from lowlands.strategies.gpu.device import get_torch_device
    from lowlands.strategies.gpu.lanes import compute_stride

    point_count, size = points.shape
    padded = torch.zeros(point_count, compute_stride(size), dtype=dtype, device=get_torch_device())
    padded[:, :size] = torch.tensor(points)
    results = torch.full_like(padded, math.nan)
    gradient(padded, padded.new_zeros(point_count, dtype=torch.int32), results)
    results = results.cpu().double().numpy()
    return results[:, -1], results[:, :size]


def compute_autodiff_gradients(objective, points):
    """Evaluate a CPU network `objective` with the GPU's PyTorch fallback, in float64."""
    import torch

    from lowlands.strategies.gpu.network_gradient import AutodiffGradient

    gradient = AutodiffGradient(objective.network, objective.rows.get_all_rows(), torch.float64)
    return compute_gradients(gradient, points, torch.float64)


def create_objective(widths=(1, 2, 1), row_count=20, decay=1e-2):
    """Return a network on the GPU whose descents take a few dozen iterations."""
    from lowlands.strategies.objectives.mlp.gpu_objective import GpuNetworkObjective

    x = np.random.default_rng(0).normal(size=(row_count, widths[0]))
    y = np.tanh(2 * x[:, :1]) + np.zeros(widths[-1])
    return GpuNetworkObjective(make_network(widths, decay=decay), x, y)


class CpuBackend:
    """A `DescentBackend` on the CPU's optimisers, a thousand times faster than the interpreter.

    As on a GPU, a float32 descent stops short of its minimum, and a batch can be suspended.
    """

    def __init__(self, objective):
        self.objective = objective

    def compile_kernels(self):
        pass

    def run_batch(self, starts, pinned, settings, should_stop, snapshot=None):
        rows = [(start, math.inf, math.nan, interface.UNFINISHED, 0) for start in starts]
        done_count = int(snapshot["done_count"][0]) if snapshot else 0
        new_snapshot = None
        for index, start in enumerate(starts):
            rows[index] = self.run_descent(
                start, None if pinned is None else pinned[index], settings
            )
            if done_count <= index < len(starts) - 1 and should_stop(True):
                new_snapshot = {"done_count": np.array([index + 1])}
                break
        weights, losses, norms, outcomes, evaluations = map(np.array, zip(*rows, strict=True))
        batch = interface.DescentBatch(weights, losses, norms, outcomes.astype(object), evaluations)
        return batch, new_snapshot

    def run_descent(self, start, pinned, settings):
        objective = self.objective
        optimiser = Optimiser("lbfgs", settings.max_iterations)
        uniform_objective = UniformCostObjective(objective, settings.in_float32)
        optimiser_state = optimiser.start(
            uniform_objective, start, np.random.default_rng(0), pinned
        )
        optimiser_state.record["pause_iteration"] = 2**62
        optimiser_state.record["loss_threshold"] = settings.loss_threshold
        evaluation_budget = 2 * (settings.max_gradients - settings.in_float32)
        has_ended = NetworkObjective.run_optimisers(
            objective, [optimiser_state], evaluation_budget, -math.inf, None, create_trace()
        )
        outcome = (
            codes.OUTCOMES[optimiser_state.record["outcome"]] if has_ended else interface.UNFINISHED
        )
        weights = optimiser_state.get_weights(codes.POINT)
        (loss,), (gradient,) = objective.compute_gradients(weights[None])
        evaluations = int(optimiser_state.record["evaluation_count"]) + 2 * settings.in_float32
        return weights, loss, np.linalg.norm(gradient), outcome, evaluations


class UniformCostObjective:
    """An objective for `Optimiser.start` whose requests all cost 2 evaluations."""

    bounds = None

    def __init__(self, objective, in_float32):
        convergence = objective.traits.convergence
        self.size = objective.size
        self.get_step_scale, self.clip = objective.get_step_scale, objective.clip
        self.traits = replace(
            objective.traits,
            convergence=convergence._replace(gradient_tolerance=1e-4)
            if in_float32
            else convergence,
            factor_widths=(),
            starts_in_float32=False,
        )
