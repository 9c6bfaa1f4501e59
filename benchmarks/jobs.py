"""Timing of the cluster commands, on one experiment and on one with ten times the runs."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import LOWLANDS_COMMAND, make_friedman_data, measure_call, print_table
from benchmarks.loopback import LoopbackCluster, start_loopback_cluster

EXPERIMENT_TOML = (
    'evaluations = 2000\n[[problem]]\ndata = "t.csv"\ntarget = 6\nweight_decay = 1e-4\n'
)


def _measure_commands(
    cluster: LoopbackCluster, directory: Path, run_count: int
) -> dict[str, float]:
    def measure_command(*arguments: object) -> float:
        command_line = [*LOWLANDS_COMMAND, *map(str, arguments)]
        options = {"cwd": directory, "env": cluster.env, "capture_output": True}
        return measure_call(subprocess.run, command_line, check=True, **options)[0]

    output_directory = f"{run_count}-runs"
    flags = "--address", cluster.url, "--repeats", run_count, "--out", output_directory
    submit_arguments = "submit", "e.toml", *flags
    seconds = {"`submit`": measure_command(*submit_arguments)}
    seconds["`logs --follow`, until the job ends"] = measure_command(
        "logs", output_directory, "--follow"
    )
    seconds |= {
        f"`{name}`": measure_command(name, output_directory) for name in ("status", "logs", "fetch")
    }
    measure_command(*submit_arguments, "--seconds", 600, "--evaluations", 10**9)
    return seconds | {"`stop`": measure_command("stop", output_directory)}


def main(quick: bool) -> None:
    run_count = 10 if quick else 100
    with tempfile.TemporaryDirectory() as directory, start_loopback_cluster() as cluster:
        table = np.column_stack(make_friedman_data(100, 5))
        np.savetxt(Path(directory, "t.csv"), table, delimiter=",")
        Path(directory, "e.toml").write_text(EXPERIMENT_TOML)
        small = _measure_commands(cluster, Path(directory), run_count)
        large = _measure_commands(cluster, Path(directory), 10 * run_count)
    rows = ([name, small[name], large[name]] for name in small)
    header = ["command", f"{run_count} runs, s", f"{10 * run_count} runs, s"]
    print_table("Jobs on a loopback cluster", header, rows)
