"""The GPU's gradients equal those of the CPU's kernels."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from helpers.gpu import compute_gradients, create_rows
from helpers.problems import make_network
from lowlands.strategies.gpu import network_gradient
from lowlands.strategies.gpu.network_gradient import (
    AutodiffGradient,
    FusedGradient,
    create_network_gradient,
)
from lowlands.strategies.gpu.planning import KernelPlan
from lowlands.strategies.networks.activations import ACTIVATIONS
from lowlands.strategies.networks.losses import LOSSES
from lowlands.strategies.objectives.mlp.objective import NetworkObjective

KERNELS = {
    "registers": (KernelPlan(chunk_size=64), torch.float32),
    "tiles": (KernelPlan(chunk_size=64, tile_size=32, warp_count=2), torch.float32),
    "tiles in float64": (KernelPlan(chunk_size=64, tile_size=32, warp_count=2), torch.float64),
}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def assert_matches_cpu(kernel, widths, activation, loss, row_count, spread=1.0):
    plan, dtype = KERNELS[kernel]
    network = make_network(widths, activation, loss, decay=1e-2)
    rows = create_rows(widths, loss, row_count)
    objective = NetworkObjective(network, *rows)
    points = objective.draw(np.random.default_rng(1), 2, spread).astype(np.float32).astype(float)
    actual = compute_gradients(FusedGradient(network, rows, dtype, plan), points, dtype)
    tolerance = 1e-12 if dtype == torch.float64 else 5e-6 * spread
    for part, expected in zip(actual, objective.compute_gradients(points), strict=True):
        np.testing.assert_allclose(part, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@every_kernel
@pytest.mark.parametrize(
    ("activation", "loss"), list(zip(ACTIVATIONS, itertools.cycle(LOSSES), strict=False))
)
@pytest.mark.slow
def test_every_activation_and_loss_matches_on_weighted_rows_in_chunks(kernel, activation, loss):
    assert_matches_cpu(kernel, (2, 3, 2), activation, loss, row_count=70)


@every_kernel
@pytest.mark.parametrize("widths", [(3, 1), (2, 3, 1), (2, 2, 3, 2, 2, 1)], ids=str)
def test_one_output_matches_at_any_depth(kernel, widths):
    assert_matches_cpu(kernel, widths, "tanh", "mse", row_count=33)


@pytest.mark.parametrize("kernel", ["tiles", "tiles in float64"])
def test_layers_wider_than_one_tile_match(kernel):
    assert_matches_cpu(kernel, (17, 33, 5, 18), "sigmoid", "cross_entropy", row_count=40)


@every_kernel
@pytest.mark.parametrize(("activation", "loss"), [("tanh", "mse"), ("relu", "cross_entropy")])
def test_saturated_units_and_large_logits_match(kernel, activation, loss):
    assert_matches_cpu(kernel, (2, 3, 2), activation, loss, row_count=20, spread=100.0)


@settings(max_examples=8)
@given(
    st.sampled_from(list(KERNELS)),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from(list(LOSSES)),
    st.integers(1, 130),
)
@pytest.mark.slow
def test_random_networks_match(kernel, widths, activation, loss, row_count):
    assert_matches_cpu(kernel, (*widths, 3), activation, loss, row_count)


@pytest.mark.parametrize(
    ("widths", "kernel_name"),
    [((8, 8, 1), "compute_register_gradient"), ((8, 16, 16, 1), "compute_tile_gradient")],
)
def test_the_shape_selects_the_kernel(widths, kernel_name):
    rows = create_rows(widths, "mse", 10)
    gradient = create_network_gradient(make_network(widths), rows, torch.float32)
    assert gradient.kernel is getattr(network_gradient, kernel_name)


def test_a_network_too_large_for_the_kernels_uses_pytorch():
    widths = 300, 300, 1
    gradient = create_network_gradient(
        make_network(widths), create_rows(widths, "mse", 10), torch.float32
    )
    assert isinstance(gradient, AutodiffGradient)


def test_a_gpu_with_too_little_shared_memory_uses_pytorch(monkeypatch):
    def fail_launch(*_):
        raise triton.OutOfResources(200_000, 100_000, "shared memory")

    monkeypatch.setattr(FusedGradient, "__call__", fail_launch)
    widths = 8, 16, 16, 1
    rows = create_rows(widths, "mse", 10)
    gradient = create_network_gradient(make_network(widths), rows, torch.float32)
    assert isinstance(gradient, AutodiffGradient)
