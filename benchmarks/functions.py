"""User-defined functions: per-call overhead versus SciPy, and Safran and Shamir's experiment."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import optimize

import lowlands as ll
from benchmarks.common import measure_call, print_table

# Hits per 1,000 descents for each k and loss, from Safran and Shamir (ICML 2018).
PUBLISHED_HIT_COUNTS = {8: {0.02150804: 126}, 9: {0.02001418: 213, 0.03748896: 5}}


def make_relu_student_problem(k: int) -> ll.FunctionProblem:
    """Build half the expected squared error of `k` ReLUs against sum_i relu(x_i), x normal."""

    def compute_kernel(a: np.ndarray, b: np.ndarray) -> tuple[float, np.ndarray]:
        a_norms, b_norms = np.linalg.norm(a, axis=1)[:, None], np.linalg.norm(b, axis=1)
        angle = np.arccos((a @ b.T / a_norms / b_norms).clip(-1, 1))
        radial_term = (np.sin(angle) @ b_norms)[:, None] * a / a_norms
        gradient = (radial_term + (np.pi - angle) @ b) / (2 * np.pi)
        return (gradient * a).sum(), gradient

    teacher = np.eye(k)
    constant = compute_kernel(teacher, teacher)[0] / 2

    def compute_loss_and_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        w = w.reshape(k, k)
        self_term, self_gradient = compute_kernel(w, w)
        cross_term, cross_gradient = compute_kernel(w, teacher)
        return self_term / 2 - cross_term + constant, (self_gradient - cross_gradient).ravel()

    def sort_units(w: np.ndarray) -> np.ndarray:
        units = w.reshape(k, k)
        return units[units.argmax(1).argsort()].ravel()

    return ll.FunctionProblem(
        compute_loss_and_gradient, x0=np.zeros(k * k), jac=True, canonical=sort_units
    )


def _count_spurious_minima(start_count: int) -> Iterator[list[Any]]:
    """Reproduce the protocol of Safran and Shamir.

    The first start is at the teacher's weights, so that later descents can stop early near them.
    """
    for k, levels in PUBLISHED_HIT_COUNTS.items():
        starts = np.random.default_rng(k).normal(0, k**-0.5, (start_count, k * k))
        start_points = np.vstack([np.eye(k).ravel() + 0.01, starts])
        strategy = ll.Restarts(
            starts=start_count + 1,
            start_from=tuple(map(tuple, start_points.tolist())),
            sequential=True,
            local="gradient",
            step=0.1,
            iterations=30_000,
            radius=0.5,
        )
        minima = ll.run(make_relu_student_problem(k), strategy, workers=0).minima
        for level, published_count in levels.items():
            matching_minima = minima[(minima.loss - level).abs() < 1e-6]
            fractions = (
                f"{published_count / 1000:.1%}",
                f"{matching_minima.hits.sum() / start_count:.1%} of {start_count}",
            )
            yield [k, f"{level:.8f}", f"{matching_minima.loss.min():.8f}", *fractions]


def _measure_overheads(size: int, has_gradient: bool, evaluations: int) -> list[Any]:
    """Return a row with the microseconds that Lowlands and SciPy add to each function call."""
    call_count = 0

    def compute_loss(x: np.ndarray) -> float:
        nonlocal call_count
        call_count += 1
        return float(np.cos(x).sum() + 0.01 * (x @ x))

    def compute_gradient(x: np.ndarray) -> np.ndarray:
        nonlocal call_count
        call_count += 1
        return 0.02 * x - np.sin(x)

    jac = compute_gradient if has_gradient else None
    rng = np.random.default_rng(0)
    point, functions = np.ones(size), [compute_loss, jac or compute_loss]
    seconds, _ = measure_call(lambda: [f(point) for _ in range(10_000) for f in functions])
    call_seconds = seconds / call_count

    def run_scipy(method: str) -> None:
        while call_count < evaluations:
            optimize.minimize(compute_loss, rng.uniform(-9, 9, size), method=method, jac=jac)

    def measure_overhead(action: Any, *arguments: Any, **options: Any) -> float:
        nonlocal call_count
        call_count = 0
        seconds, _ = measure_call(action, *arguments, **options)
        return 1e6 * (seconds / call_count - call_seconds)

    problem = ll.FunctionProblem(compute_loss, [(-9, 9)] * size, jac=jac)
    ll.run(problem, evaluations=1000, workers=0)
    overhead = measure_overhead(ll.run, problem, evaluations=evaluations, workers=0)
    scipy_overhead = min(measure_overhead(run_scipy, method) for method in ("BFGS", "L-BFGS-B"))
    gradient_label = "analytic" if has_gradient else "finite differences"
    return [size, gradient_label, overhead, scipy_overhead, overhead / scipy_overhead]


def main(quick: bool) -> None:
    header = ["parameters", "gradient", "Lowlands", "SciPy's faster method", "ratio"]
    evaluations = 20_000 if quick else 100_000
    cases = itertools.product((2, 20), (False, True))
    rows = (_measure_overheads(size, has_gradient, evaluations) for size, has_gradient in cases)
    print_table("Overhead per function call, in microseconds", header, rows)
    header = ["k", "published loss", "measured loss", "published hit rate", "measured hit rate"]
    rows_by_minimum = _count_spurious_minima(30 if quick else 300)
    print_table("Safran and Shamir's spurious minima", header, rows_by_minimum)
