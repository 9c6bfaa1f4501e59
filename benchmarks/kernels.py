"""One float64 loss and gradient, versus jitted JAX and plain NumPy."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.cases import BenchmarkCase
from benchmarks.common import compute_geometric_mean, measure_min_seconds, print_table
from benchmarks.peers import StartSampler, make_jax_loss

NETWORKS = [
    ((6, 6, 1), 64),
    ((6, 4, 1), 308),
    ((2, 20, 1), 194),
    ((8, 16, 1), 1030),
    ((2, 12, 12, 1), 194),
    ((64, 32, 10), 1797),
    ((32, 64, 64, 1), 10_000),
    ((256, 128, 10), 4000),
    ((784, 512, 10), 2000),
]


def compute_numpy_gradient(case: BenchmarkCase, w: np.ndarray) -> np.ndarray:
    (x, y), layers, offset = case.data, [], 0
    for fan_in, fan_out in itertools.pairwise(case.widths):
        x = np.tanh(x) if offset else x
        bias_offset = offset + fan_in * fan_out
        matrix = w[offset:bias_offset].reshape(fan_out, fan_in)
        layers.append((x, matrix))
        offset = bias_offset + fan_out
        x = x @ matrix.T + w[bias_offset:offset]
    delta, gradient_blocks = 2 * (x - y) / y.size, list[np.ndarray]()
    for depth, (x, matrix) in reversed(list(enumerate(layers))):
        gradient_blocks[:0] = [(delta.T @ x).ravel(), delta.sum(0)]
        delta = (delta @ matrix) * (1 - x * x) if depth else delta
    return np.concatenate(gradient_blocks) + 2 * case.decay * w


def _measure_gradient(widths: tuple[int, ...], row_count: int) -> list[Any]:
    rng = np.random.default_rng(0)
    data = rng.normal(size=(row_count, widths[0])), rng.normal(size=(row_count, widths[-1]))
    case = BenchmarkCase("", lambda: data, widths[1:-1], 1e-5)
    point_count = int(np.clip(3e8 / (case.size * row_count), 2, 256))
    points = np.array([StartSampler(case, seed).sample_start() for seed in range(point_count)])
    problem = case.build_problem()
    loss_and_gradient = jax.value_and_grad(make_jax_loss(case))
    jax_variants = [
        jax.jit(jax.vmap(loss_and_gradient)),
        jax.jit(lambda batch: jax.lax.map(loss_and_gradient, batch)),
    ]
    device_points = jax.numpy.asarray(points)
    for expected in (jax_variants[1](device_points)[1][0], compute_numpy_gradient(case, points[0])):
        np.testing.assert_allclose(problem.loss_and_gradient(points[0])[1], expected, atol=1e-10)
    lowlands_seconds = measure_min_seconds(problem.loss_and_gradient, points)
    jax_seconds = min(
        measure_min_seconds(lambda variant=variant: jax.block_until_ready(variant(device_points)))
        for variant in jax_variants
    )
    numpy_seconds = measure_min_seconds(lambda: [compute_numpy_gradient(case, w) for w in points])
    return [
        f"{case.name.strip()}, {row_count:,}",
        case.size,
        1e6 * lowlands_seconds / point_count,
        jax_seconds / lowlands_seconds,
        numpy_seconds / lowlands_seconds,
    ]


def _measure_networks(quick: bool) -> Iterator[list[Any]]:
    return itertools.starmap(_measure_gradient, NETWORKS[: 6 if quick else None])


def main(quick: bool) -> None:
    header = ["network, rows", "weights", "microseconds", "speedup over JAX", "speedup over NumPy"]
    rows = print_table("One loss and gradient", header, _measure_networks(quick))
    mean = compute_geometric_mean(row[3] for row in rows if row[1] <= 200)
    print(f"\nGeometric mean speedup over JAX, up to 200 weights: {mean:.3g}")
