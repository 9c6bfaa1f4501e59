"""The time of the default executor versus `--workers 0`, and the time of a first run."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import lowlands as ll
from benchmarks.common import LOWLANDS_COMMAND, make_friedman_data, measure_call, print_table

JOB_FLAGS = "--target", "6", "--evaluations", "2000", "--repeats", "1"
JOB_COMMAND = [*LOWLANDS_COMMAND, "run", "t.csv", *JOB_FLAGS]
SETUP_CODE = "import numpy as np, lowlands as ll; t = np.loadtxt('t.csv', delimiter=','); "
SETUP_CODE += "x = t[:, :-1]; y = t[:, -1]; "
PROBLEM_CODE = "ll.NetworkProblem(x, y, hidden=8, weight_decay=1e-4)"
# Code to run in a new process; {} is the value of `workers`.
TRIVIAL_CALLS = {
    "`ll.run`": "ll.run(ll.NetworkProblem(x, y), evaluations=2000, workers={})",
    "`ll.run` of a function": (
        "ll.run(ll.FunctionProblem(lambda p: p @ p, [(-1, 1)] * 3), evaluations=2000, workers={})"
    ),
    "`ll.fit`": "ll.fit('t.csv', '6', effort=0.1, workers={})",
}
ESTIMATOR_CODE = "ll.NetworkRegressor(effort=0.1).fit(x, y)"
SEARCH_CODE = f"ll.run({PROBLEM_CODE}, ll.Restarts(), evaluations={{}}, workers={{}})"
CALIBRATION_EVALUATIONS = 500_000
LARGE_ROW_COUNT = 400_000


class CommandTimer:
    """A timer of subprocesses that run in a directory with a small dataset."""

    def __init__(self, directory: str, repeats: int) -> None:
        self.directory = directory
        self.repeats = repeats
        self.x, self.y = make_friedman_data(100, 5)
        np.savetxt(Path(directory, "t.csv"), np.column_stack([self.x, self.y]), delimiter=",")

    def measure_once(self, command: list[str], **environment: str) -> float:
        out = ["--out", tempfile.mkdtemp(dir=self.directory)] if "t.csv" in command else []
        options = {"cwd": self.directory, "env": os.environ | environment, "capture_output": True}
        return measure_call(subprocess.run, [*command, *out], check=True, **options)[0]

    def measure_median(self, command: list[str]) -> float:
        return statistics.median(self.measure_once(command) for _ in range(self.repeats))

    def measure_cold_cache(self, command: list[str]) -> float:
        return self.measure_once(command, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=self.directory))


def build_python_command(call: str) -> list[str]:
    return [sys.executable, "-c", SETUP_CODE + call]


def _build_row(name: str, serial_seconds: float, default_seconds: float) -> list[Any]:
    return [name, serial_seconds, default_seconds, default_seconds / serial_seconds]


def _measure_commands(timer: CommandTimer, quick: bool) -> Iterator[list[Any]]:
    serial_command = [*JOB_COMMAND, "--workers", "0"]
    yield _build_row(
        "a trivial job with its report",
        timer.measure_median(serial_command),
        timer.measure_median(JOB_COMMAND),
    )
    for name, call in TRIVIAL_CALLS.items():
        seconds = [
            timer.measure_median(build_python_command(call.format(workers)))
            for workers in (0, None)
        ]
        yield _build_row(f"a trivial {name}", *seconds)
    yield _build_row(
        "a first run, which compiles",
        timer.measure_cold_cache(serial_command),
        timer.measure_cold_cache(JOB_COMMAND),
    )
    problem = ll.NetworkProblem(timer.x, timer.y, hidden=8, weight_decay=1e-4)
    calibration_seconds, _ = measure_call(
        ll.run, problem, ll.Restarts(), evaluations=CALIBRATION_EVALUATIONS, workers=0
    )
    for duration in (5,) if quick else (5, 10):
        evaluations = int(duration / calibration_seconds * CALIBRATION_EVALUATIONS)
        seconds = [
            timer.measure_once(build_python_command(SEARCH_CODE.format(evaluations, w)))
            for w in (0, None)
        ]
        yield _build_row(f"a search of about {duration} s", *seconds)


def _measure_large_descents(quick: bool) -> Iterator[list[Any]]:
    x, y = make_friedman_data(LARGE_ROW_COUNT)
    for hidden, evaluations in [((8,), 1000), ((16, 16), 400)][: 1 if quick else 2]:
        problem = ll.NetworkProblem(x, y, hidden=hidden, weight_decay=1e-6, holdout=0)
        seconds = {0: np.inf, None: np.inf}
        weights = set()
        for workers in [0, None] * 2:
            elapsed, results = measure_call(
                ll.run, problem, ll.Restarts(starts=1), evaluations=evaluations, workers=workers
            )
            seconds[workers] = min(seconds[workers], elapsed)
            weights.add(results.best.weights.tobytes())
        yield [str(hidden), *seconds.values(), seconds[0] / seconds[None], str(len(weights) == 1)]


def main(quick: bool) -> None:
    with tempfile.TemporaryDirectory() as directory:
        timer = CommandTimer(directory, 1 if quick else 3)
        ll.fit(Path(directory, "t.csv"), "6", effort=0.1, workers=0)  # populates the kernel cache
        two_worker_command = [*JOB_COMMAND, "--workers", "2"]
        estimator_command = build_python_command(ESTIMATOR_CODE)
        rows = {
            "`lowlands --help`": timer.measure_median([*LOWLANDS_COMMAND, "--help"]),
            "`lowlands run --help`": timer.measure_median([*LOWLANDS_COMMAND, "run", "--help"]),
            "a trivial job with `--workers 2`": timer.measure_once(two_worker_command),
            "a trivial estimator, which has `workers=0`": timer.measure_once(estimator_command),
        }
        print_table("Wall time of commands", ["command", "seconds"], rows.items())
        header = ["command", "`--workers 0`, s", "default, s", "ratio"]
        print_table("Default executor versus one core", header, _measure_commands(timer, quick))
    header = ["hidden", "`workers=0`, s", "default, s", "speedup", "bit-identical"]
    print_table(f"One descent on {LARGE_ROW_COUNT:,} rows", header, _measure_large_descents(quick))
