"""Speedup of Lowlands over the fastest baseline, in time to reach the best baseline loss."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import lowlands as ll
from benchmarks.cases import BenchmarkCase
from benchmarks.common import (
    OUTPUT_DIRECTORY,
    compute_geometric_mean,
    iter_available_cases,
    measure_call,
    print_table,
)
from benchmarks.traces import find_fastest_baseline
from lowlands.analysis.plots.style import PALETTE, create_figure, set_log_scale

# Seeds that are slower than this, or miss the target, are plotted at this ratio.
MIN_PLOTTED_RATIO = 0.3


def measure_times_to_target(
    case: BenchmarkCase,
    problem: Any,
    target_loss: float,
    seconds: float,
    seed_count: int,
    strategy: Any = None,
) -> list[float]:
    """Return each seed's `ll.run` time to `target_loss`, or inf if it exceeds `seconds`."""
    ll.run(problem, strategy, evaluations=5000, workers=0)
    times = []
    for seed in range(seed_count):
        elapsed, results = measure_call(
            ll.run,
            problem,
            strategy,
            target_loss=target_loss,
            seconds=seconds,
            seed=seed,
            workers=0,
        )
        best = results.best
        assert math.isclose(case.compute_loss(best.weights), best.loss, rel_tol=1e-10)
        times.append(elapsed if best.loss <= target_loss else math.inf)
    return times


def _compare_with_baselines(quick: bool, measurements: dict[str, Any]) -> Iterator[list[Any]]:
    from benchmarks.peers import run_finalists

    for key, case in iter_available_cases():
        seconds = case.seconds / (6 if quick else 1)
        traces = run_finalists(case, seconds, 1 if quick else 5)
        target_loss, baseline, baseline_seconds = find_fastest_baseline(traces)
        problem, seed_count = case.build_problem(), 5 if quick else 41
        times = measure_times_to_target(case, problem, target_loss, 2 * seconds, seed_count)
        ratios = [baseline_seconds / elapsed for elapsed in times]
        measurements[key] = {"name": case.name, "tuned_on": case.tuned_on, "target": target_loss}
        measurements[key] |= {"peer": baseline, "peer_seconds": baseline_seconds, "ratios": ratios}
        (OUTPUT_DIRECTORY / "race.json").write_text(json.dumps(measurements))
        low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75]).tolist()
        subset = "tuned on" if case.tuned_on else "held out"
        target = f"{target_loss:.5g} in {baseline_seconds:.2g} s"
        quartiles = " to ".join(f"{float(f'{quartile:.2g}'):g}" for quartile in (low, high))
        yield [case.name, case.size, subset, baseline, target, median, quartiles]


def plot_speedups(measurements: dict[str, Any]) -> None:
    """Save a plot of every seed's speedup."""
    colours = {"tuned on": PALETTE[0], "held out": PALETTE[1]}
    figure, (axes,) = create_figure(
        "speedup over the fastest baseline (one dot per seed)", "", colours
    )
    figure.set_size_inches(7, 4.4)
    figure.subplots_adjust(left=0.3)
    axes.axvline(1, color="#888", linewidth=1)
    for index, entry in enumerate(measurements.values()):
        ratios = np.maximum(entry["ratios"], MIN_PLOTTED_RATIO)
        colour = PALETTE[not entry["tuned_on"]]
        axes.plot(ratios, [index] * len(ratios), ".", color=colour, alpha=0.4)
        axes.plot(np.median(ratios), index, "|", color=colour, markersize=16, markeredgewidth=3)
    axes.set_yticks(range(len(measurements)), [entry["name"] for entry in measurements.values()])
    axes.invert_yaxis()
    set_log_scale(axes, "x", MIN_PLOTTED_RATIO, 1000)
    figure.savefig(OUTPUT_DIRECTORY / "race.png", dpi=110)


def main(quick: bool) -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    measurements: dict[str, Any] = {}
    header = ["problem", "weights", "subset", "fastest baseline", "target", "speedup", "quartiles"]
    rows = print_table(
        "Time to the best baseline loss", header, _compare_with_baselines(quick, measurements)
    )
    for subset in ("tuned on", "held out", None):
        mean = compute_geometric_mean(row[5] for row in rows if subset in (row[2], None))
        print(f"\nGeometric mean, {subset or 'all'}: {mean:.3g}")
    plot_speedups(measurements)
