"""Run each benchmark in a separate process and print its tables as Markdown."""

import argparse
import importlib
import os
import subprocess
import sys

import psutil

SINGLE_CORE_BENCHMARKS = [
    "race",
    "ablation",
    "kernels",
    "profile",
    "functions",
    "gradient_free",
    "niching",
    "saddles",
    "prediction",
    "compression",
    "everything",
]
MULTI_CORE_BENCHMARKS = ["workers", "start", "scale", "jobs", "effort", "gpu"]


def main() -> None:
    names = SINGLE_CORE_BENCHMARKS + MULTI_CORE_BENCHMARKS
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--quick", action="store_true", help="fewer seeds and smaller inputs")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - set(names):
        parser.error(f"unknown benchmark {unknown_names.pop()}")
    if arguments.in_process:
        (name,) = arguments.names
        if name in SINGLE_CORE_BENCHMARKS and hasattr(process := psutil.Process(), "cpu_affinity"):
            process.cpu_affinity(process.cpu_affinity()[-1:])
        importlib.import_module(f"benchmarks.{name}").main(arguments.quick)
        return
    # Without the OPENBLAS_* variables, OpenBLAS selects its fastest kernels, for the baselines too.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    for name in arguments.names or names:
        options = ["--in-process", "--quick"] if arguments.quick else ["--in-process"]
        command = [sys.executable, "-m", "benchmarks", name, *options]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
