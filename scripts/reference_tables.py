"""Record the tables of fixed seeds, or compare them with a recording, to check a refactoring.

Tables are bit for bit the same only on one kind of CPU, so no recording is committed.

    python scripts/reference_tables.py record DIRECTORY     # before the change
    python scripts/reference_tables.py compare DIRECTORY    # after it
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import lowlands as ll

SEARCH_TABLES = ("runs", "history", "descents", "minima", "generations", "migrations")
UNREPEATABLE_COLUMNS = "^worker$|seconds"
type Tables = dict[str, pd.DataFrame]


def create_dataset() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.random((150, 4)) + 0.1
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 5 * x[:, 2] ** 2 + rng.normal(size=len(x))
    frame = pd.DataFrame(x, columns=list("abcd")).assign(site=rng.choice(list("pqr"), len(x)))
    return frame.assign(y=y, grade=np.where(y > 7, "high", "low"))


def compute_rastrigin(x: np.ndarray) -> float:
    return float(np.sum((x - 0.3) ** 2 + 10 - 10 * np.cos(2 * np.pi * (x - 0.3))))


def compute_noisy_sphere(x: np.ndarray, rng: np.random.Generator) -> float:
    return float(x @ x + rng.normal(scale=0.1))


def compute_camel(x: np.ndarray) -> float:
    a, b = x
    return float((4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2)


def compute_decay_residuals(x: np.ndarray) -> np.ndarray:
    times = np.linspace(0, 3, 20)
    return x[0] * np.exp(-x[1] * times) - 2 * np.exp(-times) + 0.01 * np.sin(40 * times)


def get_search_tables(results: ll.Results) -> Tables:
    weights = [results.run_weights(run) for run in results.runs.run]
    tables = {name: getattr(results, name) for name in SEARCH_TABLES}
    return tables | {"weights": pd.DataFrame(weights).rename(columns=str)}


def run_search(problem: object, strategies: list, evaluations: int) -> Tables:
    """Run half the budget and resume, so that the tables also depend on the checkpoint."""
    with tempfile.TemporaryDirectory() as directory:
        ll.run(problem, strategies, evaluations=evaluations // 2, workers=0, out=directory)
        results = ll.resume(directory, problem, strategies, evaluations=evaluations, workers=0)
        return get_search_tables(results)


def run_connect() -> Tables:
    problem = ll.FunctionProblem(compute_camel, [(-3, 3), (-2, 2)])
    results = ll.run(problem, "restarts", evaluations=3000, workers=0).connect(workers=0)
    return {"minima": results.minima, "saddles": results.saddles}


def run_fit(target: str, unused_column: str) -> Tables:
    dataset = create_dataset().drop(columns=unused_column)
    inputs = dataset.drop(columns=target)
    fitted = ll.fit(dataset, target, effort=0.1, workers=0)
    compressed = ll.compress(fitted, max_weights=30, evaluations=20_000, workers=0)
    method = "predict" if target == "y" else "predict_proba"
    predictions = {
        name: np.asarray(getattr(results.model(), method)(inputs)).ravel()
        for name, results in (("fit", fitted), ("compress", compressed))
    }
    return {"predictions": pd.DataFrame(predictions), "errors": fitted.errors()}


def iter_cases() -> Iterator[tuple[str, Callable[[], Tables]]]:
    dataset = create_dataset()
    general = ["restarts", "islands", "annealing", "hopping", "population"]
    black_box = [*general, ll.CMA(), ll.DifferentialEvolution(), ll.Portfolio()]
    create_network = partial(ll.NetworkProblem.from_table, dataset, hidden=(4,))
    searches = {
        "regression": (create_network("y", drop="grade"), [*general, ll.Sampling()], 20_000),
        "classification": (
            create_network("grade", drop="y", activation="relu", weight_decay=1e-3),
            general,
            10_000,
        ),
        "rastrigin": (ll.FunctionProblem(compute_rastrigin, [(-5, 5)] * 4), black_box, 4000),
        "noisy": (ll.FunctionProblem(compute_noisy_sphere, [(-2, 2)] * 3), black_box, 3000),
        "residuals": (ll.LeastSquaresProblem(compute_decay_residuals, [(0, 5)] * 2), general, 1000),
    }
    for name, arguments in searches.items():
        yield name, partial(run_search, *arguments)
    yield "connect", run_connect
    yield "fit_regression", partial(run_fit, "y", "grade")
    yield "fit_classification", partial(run_fit, "grade", "y")


def serialize_table(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return each repeatable column as `repr` strings, which keep every bit of a float."""
    table = table.loc[:, ~table.columns.str.contains(UNREPEATABLE_COLUMNS)]
    return {name: list(map(repr, column.tolist())) for name, column in table.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    differences = []
    for case, compute_tables in iter_cases():
        actual = {
            f"{case}.{name}.{column}": values
            for name, table in compute_tables().items()
            for column, values in serialize_table(table).items()
        }
        path = arguments.directory / f"{case}.json"
        if arguments.action == "record":
            arguments.directory.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(actual))
        else:
            expected = json.loads(path.read_text())
            differences += [
                key for key in expected | actual if expected.get(key) != actual.get(key)
            ]
    if differences:
        sys.exit("These columns differ:\n" + "\n".join(differences))


if __name__ == "__main__":
    main()
