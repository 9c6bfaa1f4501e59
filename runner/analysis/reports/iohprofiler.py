"""Export of runs in IOHprofiler's log format, which IOHanalyzer and iohinspector read."""

import io
import json
import math
import re
import sys
import zipfile
from collections.abc import Sequence
from typing import Any

import pandas as pd

import lowlands
from lowlands.analysis.comparison.run_pooling import (
    make_history_monotone,
    merge_benchmarks,
    pool_runs,
)
from lowlands.analysis.result_reader import ResultReader
from lowlands.settings import MAX_PARAMETERS, BenchmarkSettings
from lowlands.strategies.common.errors import LowlandsError

FORMAT_VERSION = "0.3.18"  # IOHexperimenter version, from which readers choose a parser
# JSON has no infinity, and omitting the run would bias the results.
MISSING_LOSS = sys.float_info.max
# As in bbob_f001_i02_d05.
_FUNCTION_INSTANCE_PATTERN = re.compile(r"(?<![a-z])f=?(\d{1,9})[ _-]i=?(\d{1,9})")


def _assign_function_ids(dimensions: pd.Series) -> dict[str, tuple[int, str, int]]:
    """Map each problem name to (function id, function name, instance)."""
    matches = {name: _FUNCTION_INSTANCE_PATTERN.search(name) for name in dimensions.index}
    parsed_ids = {name: (int(m[1]), f"f{int(m[1])}", int(m[2])) for name, m in matches.items() if m}
    if len({(*parsed_ids[name], dimensions[name]) for name in parsed_ids}) == len(dimensions):
        return parsed_ids
    return {name: (function_id, name, 1) for function_id, name in enumerate(dimensions.index, 1)}


def _sanitize_file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-")


def _extract_improvements(
    history: pd.DataFrame, benchmark: BenchmarkSettings
) -> dict[Any, list[tuple[int, float]]]:
    """Return each run's (evaluations, loss) points, strictly monotone in both values."""
    rows = make_history_monotone(history, benchmark).drop_duplicates(
        ["run", "evaluations"], keep="last"
    )
    rows = rows[rows.loss_upper_bound < math.inf]
    return {
        run: list(
            zip(run_rows.evaluations.tolist(), run_rows.loss_upper_bound.tolist(), strict=True)
        )
        for run, run_rows in rows.drop_duplicates(["run", "loss_upper_bound"]).groupby("run")
    }


def build_ioh_archive(readers: Sequence[ResultReader]) -> bytes:
    """Return a zip archive with one directory per strategy.

    A known optimum is subtracted from the losses, as IOHprofiler's logger does.
    """
    runs, history = pool_runs(readers)
    if runs.empty:
        raise LowlandsError("no run has started, so there is nothing to write")
    benchmark_by_problem = merge_benchmarks(readers)
    improvements: dict[Any, list[tuple[int, float]]] = {}
    for problem, rows in history.groupby(history.run.map(runs.problem)):
        improvements |= _extract_improvements(rows, benchmark_by_problem[str(problem)])
    run_sources = [(reader, run) for reader in readers for run in range(len(reader.runs))]
    function_ids = _assign_function_ids(runs.groupby("problem", sort=False)["size"].first())
    directories = {
        name: f"{number}_{_sanitize_file_name(name)}"
        for number, name in enumerate(runs.strategy.unique(), 1)
    }
    index_entries: dict[str, dict[str, Any]] = {}
    lines_by_path: dict[str, list[str]] = {}
    for run, row in runs.iterrows():
        number, name, instance = function_ids[row.problem]
        stem = f"f{number}_{_sanitize_file_name(name)}"
        directory = directories[row.strategy]
        index_entry = index_entries.setdefault(
            f"{directory}/IOHprofiler_{stem}.json", _build_index_entry(number, name, row.strategy)
        )
        dimension = int(row["size"])
        path = f"data_{stem}/IOHprofiler_f{number}_DIM{dimension}.dat"
        scenario = index_entry["scenarios"].setdefault(
            dimension, {"dimension": dimension, "path": path, "runs": []}
        )
        optimum = benchmark_by_problem[row.problem].optimum or 0.0
        points = [
            (evaluation_count, loss - optimum)
            for evaluation_count, loss in improvements.get(run, [])
        ]
        points = points or [(1, MISSING_LOSS)]
        best_evaluation, best_loss = points[-1]
        total_evaluations = max(int(row.evaluations), best_evaluation)
        if total_evaluations > best_evaluation:  # readers take a run's length from its last line
            points.append((total_evaluations, best_loss))
        reader, source = run_sources[run]
        weights = reader.get_run_weights(source).tolist() if dimension <= MAX_PARAMETERS else []
        best = {"evals": best_evaluation, "y": best_loss, "x": weights}
        scenario["runs"].append({"instance": instance, "evals": total_evaluations, "best": best})
        lines_by_path.setdefault(f"{directory}/{path}", []).extend(
            [
                "evaluations raw_y",
                *(f"{evaluation_count} {loss!r}" for evaluation_count, loss in points),
            ]
        )
    files = {path: "\n".join(source) + "\n" for path, source in lines_by_path.items()}
    for path, index_entry in index_entries.items():
        files[path] = (
            json.dumps(index_entry | {"scenarios": list(index_entry["scenarios"].values())}) + "\n"
        )
    return _build_zip(files)


def _build_index_entry(function_id: int, function_name: str, strategy: str) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "suite": "unknown_suite",
        "function_id": function_id,
        "function_name": function_name,
        "maximization": False,
        "algorithm": {"name": strategy, "info": f"Lowlands {lowlands.__version__}"},
        "attributes": ["evaluations", "raw_y"],
        "scenarios": {},  # keyed by dimension; converted to a list on writing
    }


def _build_zip(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(files):
            # No timestamp, so that identical runs give identical files.
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o644 << 16
            archive.writestr(member, files[path], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
