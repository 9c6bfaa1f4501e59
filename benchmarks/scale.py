"""Scaling to many starts, descents and rows. Each case has its own process, to measure memory."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

import lowlands as ll
from benchmarks.common import make_friedman_data, measure_call, print_table
from examples.toy_problems import make_parity_data
from lowlands.driver.run import Run


class PeakMemorySampler:
    """The peak resident memory of a set of processes, in MB, sampled in a background thread."""

    def __init__(self, list_processes: Callable[[], list[psutil.Process]]) -> None:
        self.list_processes, self.peak_megabytes = list_processes, 0.0
        threading.Thread(target=self._poll_memory, daemon=True).start()

    def _poll_memory(self) -> None:
        while True:
            try:
                sizes = [process.memory_info().rss / 1e6 for process in self.list_processes()]
                self.peak_megabytes = max([self.peak_megabytes, *sizes])
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.05)


def measure_many_starts(start_count: int, directory: str) -> dict[str, Any]:
    """Run restarts on parity, whose symmetries give very many minima of equal loss."""
    memory = PeakMemorySampler(lambda: [psutil.Process()])
    progress_samples = []  # (time, descent count) after each task
    receive = Run.receive_result

    def record_progress(run: Run, task_id: Any, task_result: Any) -> None:
        receive(run, task_id, task_result)
        progress_samples.append((time.perf_counter(), run.totals.descents))

    Run.receive_result = record_progress  # type: ignore[method-assign, assignment]
    problem = ll.NetworkProblem(*make_parity_data(5), hidden=4, weight_decay=1e-4, holdout=0)
    results = ll.run(problem, ll.Restarts(starts=start_count), workers=0, out=f"{directory}/starts")
    times, descent_counts = np.array(progress_samples).T
    boundaries = np.array([0, 0.1, 0.9, 1]) * start_count
    first_seconds, _, last_seconds = np.diff(np.interp(boundaries, descent_counts, times)).tolist()
    label = f"{start_count:,} starts ({len(results.minima):,} minima)"
    return {
        f"{label}: final / initial speed": first_seconds / last_seconds,
        "peak driver memory, MB": memory.peak_megabytes,
    }


def measure_many_descents(descent_count: int, directory: str) -> dict[str, Any]:
    problem = ll.NetworkProblem(*make_friedman_data(20, 5), hidden=2, weight_decay=1e-2)
    strategies = [
        ll.Restarts(starts=descent_count // 20, stop_near_known=stop) for stop in (True, False)
    ]
    output_directory = f"{directory}/descents"
    ll.run(problem, strategies, repeats=10, out=output_directory)

    def load_and_compare() -> int:
        results = ll.load(output_directory)
        results.compare()
        return len(results.descents)

    load_seconds, row_count = measure_call(load_and_compare)
    report_seconds, path = measure_call(lambda: ll.load(output_directory).report())
    return {
        f"{row_count:,} descents: load and compare, s": load_seconds,
        "report time, s": report_seconds,
        "report size, MB": Path(path).stat().st_size / 1e6,
    }


def measure_many_rows(row_count: int, directory: str) -> dict[str, Any]:
    x, y = make_friedman_data(row_count, 20)
    columns = {f"x{k}": x[:, k] for k in range(20)} | {"y": y}
    pyarrow.csv.write_csv(pa.table(columns), f"{directory}/t.csv")

    def list_workers() -> list[psutil.Process]:
        descendants = psutil.Process().children(recursive=True)
        return [process for process in descendants if "ray::Worker" in " ".join(process.cmdline())]

    def run_search() -> ll.Results:
        problem = ll.NetworkProblem.from_table(f"{directory}/t.csv", "y")
        return ll.run(problem, seconds=3, workers=2, out=f"{directory}/rows")

    memory = PeakMemorySampler(list_workers)
    seconds, results = measure_call(run_search)
    overhead_seconds = seconds - results.manifest["elapsed_seconds"]
    return {
        f"{row_count:,} rows by 20 columns from CSV: time outside the search, s": overhead_seconds,
        "peak worker memory / array size": memory.peak_megabytes / (x.nbytes / 1e6),
    }


def main(quick: bool) -> None:
    measurements: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as directory:
        for case, size in (
            (measure_many_starts, 100_000),
            (measure_many_descents, 1_000_000),
            (measure_many_rows, 1_000_000),
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                future = executor.submit(case, size // (10 if quick else 1), directory)
                measurements |= future.result()
    print_table("Large experiments", ["measurement", "value"], measurements.items())
