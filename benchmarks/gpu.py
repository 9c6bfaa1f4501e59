"""One GPU versus JAX, Optimistix and one CPU core: gradients, restarts and the default search."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import lowlands as ll
from benchmarks.cases import CASES, BenchmarkCase, load_airfoil
from benchmarks.common import iter_available_cases, measure_call, measure_min_seconds, print_table
from lowlands.cluster.executor import count_usable_cores
from lowlands.strategies.gpu.device import get_gpu_unavailable_reason, get_torch_device

# By default JAX preallocates 75% of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GRADIENT_SHAPES = [
    ((8, 8, 1), 1030),
    ((2, 20, 1), 194),
    ((5, 6, 6, 1), 1503),
    ((13, 6, 3), 5000),
    ((8, 14, 2), 768),
    ((11, 12, 8, 1), 1599),
    ((8, 16, 16, 1), 1030),
    ((10, 20, 20, 20, 1), 4000),
    ((16, 32, 32, 1), 20_000),
    ((64, 24, 10), 1797),
    ((32, 64, 64, 1), 100_000),
    ((256, 128, 10), 4000),
    ((784, 512, 10), 2000),
]
# The default search was tuned on the first three.
SEARCH_CASES = {
    "concrete": CASES["concrete"],
    "spirals": CASES["spirals"],
    "airfoil": BenchmarkCase("airfoil", load_airfoil, (6, 6), 1e-5),
    "cars": CASES["cars"],
    "energy": CASES["energy"],
}
SEED_COUNT = 3
JAX_BATCH_BYTES = 2**33  # memory for JAX's activations in one batch
MAX_OPTIMISTIX_STEPS = 1000  # per descent; under `vmap`, every descent runs as long as the slowest


def create_jax_loss(case: BenchmarkCase) -> Callable[[Any], Any]:
    """Return the case's loss in float32, with the data as constants on the GPU."""
    import jax.numpy as jnp

    x, y = (jnp.asarray(table, jnp.float32) for table in case.data)
    return lambda w: jnp.mean((case.compute_outputs(w, x, jnp) - y) ** 2) + case.decay * (w @ w)


def measure_gradient(widths: tuple[int, ...], row_count: int) -> list[Any]:
    """Time one float32 loss and gradient.

    Lowlands uses the lane count of a search, and JAX uses its fastest batch size.
    """
    import jax
    import torch

    from lowlands.strategies.gpu.lanes import compute_stride

    rng = np.random.default_rng(0)
    data = rng.normal(size=(row_count, widths[0])), rng.normal(size=(row_count, widths[-1]))
    case = BenchmarkCase("", lambda: data, widths[1:-1], 1e-5)
    objective = case.build_problem(device="cuda").objective
    lane_count = objective.batch_profile.lane_count
    jax_batch_size = int(np.clip(JAX_BATCH_BYTES // (16 * row_count * sum(widths[1:])), 1, 8192))
    points = objective.draw(rng, max(lane_count, jax_batch_size)).astype(np.float32)

    jax_gradient = jax.jit(jax.vmap(jax.value_and_grad(create_jax_loss(case))))
    jax_seconds = math.inf
    for batch_size in jax_batch_size, max(jax_batch_size // 8, 1):
        batch = jax.numpy.asarray(points[:batch_size])
        with jax.default_matmul_precision("highest"):
            seconds = measure_min_seconds(
                lambda b=batch: jax.block_until_ready([jax_gradient(b) for _ in range(10)])
            )
            expected = np.asarray(jax_gradient(batch)[1][0])
        jax_seconds = min(jax_seconds, seconds / batch_size / 10)

    gradient = objective._create_gpu_gradient(torch.float32)
    padded = torch.zeros(lane_count, compute_stride(case.size), device=get_torch_device())
    padded[:, : case.size] = torch.tensor(points[:lane_count])
    jobs, results = padded.new_zeros(lane_count, dtype=torch.int32), padded.clone()

    def launch_kernels() -> None:
        for _ in range(10):
            gradient(padded, jobs, results)

    launch_kernels()
    if gradient.is_capturable:  # as in a search
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch_kernels()
    run_kernels = graph.replay if gradient.is_capturable else launch_kernels

    def run_and_synchronize() -> None:
        run_kernels()
        torch.cuda.synchronize()

    seconds = measure_min_seconds(run_and_synchronize) / lane_count / 10
    actual = results[0, : case.size].cpu().numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    name = f"{case.name.strip()}, {row_count:,}"
    return [name, case.size, 1e9 * seconds, 1e9 * jax_seconds, jax_seconds / seconds]


def measure_optimistix(case: BenchmarkCase, start_count: int) -> tuple[float, float]:
    """Return the descents per second of BFGS under `vmap`, and their median loss."""
    import jax
    import optimistix

    loss = create_jax_loss(case)
    solver = optimistix.BFGS(rtol=1e-7, atol=1e-7)

    @jax.jit
    @jax.vmap
    def run_descent(start: Any) -> Any:
        solution = optimistix.minimise(
            lambda w, _: loss(w), solver, start, max_steps=MAX_OPTIMISTIX_STEPS, throw=False
        )
        return loss(solution.value)

    objective = case.build_problem().objective
    starts = objective.draw(np.random.default_rng(0), start_count).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        run_descent(starts).block_until_ready()
        seconds, losses = measure_call(lambda: np.asarray(run_descent(starts)))
    return start_count / seconds, float(np.nanmedian(losses))


def measure_restarts(case: BenchmarkCase, start_count: int) -> list[Any]:
    problem = case.build_problem(device="cuda")
    ll.run(problem, ll.Restarts(starts=start_count // 5), workers=0)
    start_time = time.perf_counter()
    results = ll.run(problem, ll.Restarts(starts=start_count), seed=1, workers=0)
    descents, minimum_count = results.descents, len(results.minima)
    rate = start_count / (time.perf_counter() - start_time)
    baseline_rate, baseline_loss = max(measure_optimistix(case, count) for count in (2048, 8192))
    losses = [f"{loss:.5f}" for loss in (descents.loss.median(), baseline_loss)]
    return [case.name, rate, baseline_rate, rate / baseline_rate, *losses, minimum_count]


def create_user_problems(case: BenchmarkCase) -> dict[str, Any]:
    import jax.numpy as jnp
    import torch

    class Wrapped(torch.nn.Module):
        """A wrapper that hides the layers, so that autograd replaces the fused kernel."""

        def __init__(self, layers: torch.nn.Module) -> None:
            super().__init__()
            self.layers = layers

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x)

    inputs, hidden, outputs = case.widths
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))
    x, y = case.data
    start = case.build_problem().objective.draw(np.random.default_rng(0), 1)[0]
    return {
        "`NetworkProblem`": case.build_problem(device="cuda"),
        **{
            f"`TorchProblem`, {name}": ll.TorchProblem(
                module, nn.MSELoss(), x, y, "cuda", weight_decay=case.decay
            )
            for name, module in (("a `Sequential`", layers), ("any module", Wrapped(layers)))
        },
        "`JaxProblem`": ll.JaxProblem(lambda w: case.compute_loss(w, jnp), start, device="cuda"),
    }


def measure_throughput(name: str, problem: Any, seconds: float) -> list[Any]:
    rates = []
    for strategy in ll.PopulationHopping(), ll.Restarts(), ll.Islands():
        ll.run(problem, strategy, evaluations=3_000_000, workers=0)
        elapsed, results = measure_call(ll.run, problem, strategy, seconds=seconds, workers=0)
        rates.append(results.runs.evaluations.sum() / elapsed)
    return [name, *(f"{rate:,.0f}" for rate in rates)]


def find_best_loss(problem: Any, seconds: float, seed: int) -> float:
    return ll.run(problem, seconds=seconds, seed=seed, workers=0).best.loss


def search_on_one_core(key: str, seconds: float, seed: int) -> float:
    return find_best_loss(SEARCH_CASES[key].build_problem(), seconds, seed)


def measure_searches(cpu_seconds: float) -> Iterator[list[Any]]:
    """Time the GPU runs while the cores are idle, then run one CPU search per core."""
    gpu_runs = {}
    for key, case in iter_available_cases(SEARCH_CASES):
        problem = case.build_problem(device="cuda")
        ll.run(problem, seconds=1, seed=99, workers=0)
        seeds = range(2 * SEED_COUNT + 1)
        gpu_runs[key] = [measure_call(find_best_loss, problem, 1, seed) for seed in seeds]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count_usable_cores(), context) as executor:
        seeds = range(SEED_COUNT)
        futures = {
            key: [executor.submit(search_on_one_core, key, cpu_seconds, seed) for seed in seeds]
            for key in gpu_runs
        }
        for key, runs in gpu_runs.items():
            seconds, losses = np.transpose(runs)
            cpu_loss = np.median([future.result() for future in futures[key]])
            yield [
                SEARCH_CASES[key].name,
                f"{cpu_loss:.6f}",
                f"{np.median(losses):.6f}",
                f"{np.sum(losses <= cpu_loss * (1 + 1e-6))} of {len(losses)}",
                np.median(seconds),
            ]


def main(quick: bool) -> None:
    if reason := get_gpu_unavailable_reason():
        print(f"Skipping the GPU benchmark: {reason}")
        return
    import torch

    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print_table(
        "One loss and gradient in float32",
        ["network, rows", "weights", "nanoseconds", "`jax.vmap`", "ratio"],
        (measure_gradient(*shape) for shape in GRADIENT_SHAPES[: 3 if quick else None]),
    )
    cases = [case for _, case in iter_available_cases(SEARCH_CASES)]
    header = ["case", "descents/s", "Optimistix descents/s", "speedup"]
    header += ["median loss", "Optimistix median loss", "distinct minima"]
    start_count = 20_000 if quick else 100_000
    rows = (measure_restarts(case, start_count) for case in cases[: 1 if quick else 3])
    print_table("Restarts", header, rows)
    problems = create_user_problems(CASES["concrete"])
    print_table(
        "Evaluations per second on concrete 8-8-1",
        ["problem", "default", "`Restarts`", "`Islands`"],
        (measure_throughput(name, problem, 2.0) for name, problem in problems.items()),
    )
    cpu_seconds = 10.0 if quick else 100.0
    print_table(
        "The default search's median loss",
        ["case", f"one core, {cpu_seconds:.0f} s", "GPU, 1 s", "GPU runs <= CPU", "wall seconds"],
        measure_searches(cpu_seconds),
    )
