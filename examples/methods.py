"""Run methods.toml, and write the table and figures of results/example/."""

import subprocess
import sys
import tempfile
from pathlib import Path

import lowlands as ll

output_directory = Path("results/example")
output_directory.mkdir(parents=True, exist_ok=True)
config_path = Path(__file__).with_name("methods.toml")

with tempfile.TemporaryDirectory() as results_directory:
    command = [sys.executable, "-m", "lowlands", "run", config_path, "--out", results_directory]
    subprocess.run(command, check=True)
    results = ll.load(results_directory)
    results.compare().to_csv(output_directory / "comparison.csv", index=False)
    for problem in results.problems:
        figure = results.plot.convergence(problem=problem)
        figure.savefig(output_directory / f"{problem.split()[-1]}.png", dpi=120)
    print(*ll.Comparison(results).verdicts.values(), sep="\n")
