"""Scaling of every command, strategy, activation, loss and problem type from size n to 10 n.

A ratio well above 10 means that time or memory grows superlinearly.
"""

import contextlib
import gc
import importlib.util
import io
import itertools
import shutil
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

import lowlands as ll
from benchmarks.common import make_friedman_data, measure_call, print_table
from lowlands import cli
from lowlands.strategies.local.optimiser import LocalOptimiserName
from lowlands.strategies.networks.activations import ACTIVATIONS
from lowlands.strategies.registry import STRATEGY_FACTORIES

Action = Callable[[], Any]
Actions = Iterator[tuple[str, Action]]

run_search = partial(ll.run, workers=0, evaluations=10_000)
make_network_problem = partial(ll.NetworkProblem, weight_decay=1e-4)


def make_cosine_problem(size: int = 4) -> ll.FunctionProblem:
    return ll.FunctionProblem(lambda p: float(np.cos(p).sum() + 0.01 * p @ p), [(-30, 30)] * size)


def make_curve_problem(rows: int) -> ll.LeastSquaresProblem:
    x, y = make_friedman_data(rows, 12, seed=7)
    return ll.LeastSquaresProblem(lambda b: b[0] * np.sin(b[1] * x[:, 0]) + b[2] - y, x0=[1, 1, 1])


def make_torch_problem(rows: int) -> ll.TorchProblem:
    from torch import nn

    x, y = make_friedman_data(rows, 12, seed=7)
    layers = nn.Sequential(nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 1))
    return ll.TorchProblem(layers, nn.MSELoss(), x, y[:, None])


FACTORIES: list[Callable[[int], Any]] = [make_curve_problem]
if importlib.util.find_spec("torch"):
    FACTORIES.append(make_torch_problem)


def _compute_policy_loss(policy: ll.Policy, rng: np.random.Generator) -> float:
    return float((policy(rng.normal(size=4))[0] - 1) ** 2)


def _create_pycma(start: np.ndarray, bounds: np.ndarray, seed: int) -> Any:
    import cma

    return cma.CMAEvolutionStrategy(start, 5.0, {"seed": seed, "verbose": -9})


def _iter_gradient_free_actions(n: int, directory: Path) -> Actions:
    noisy_problem = ll.FunctionProblem(lambda p, rng: p @ p + rng.normal(), [(-3, 3)] * 4)
    for kind in ("portfolio", "cma", "differential"):
        yield f"{kind}, parameters", partial(run_search, make_cosine_problem(n // 25), kind)
    yield "noise, evaluations", partial(run_search, noisy_problem, evaluations=20 * n)
    policy_problem = ll.PolicyProblem(_compute_policy_loss, 4, 1, (n // 125 + 1,))
    yield "policy, hidden units", partial(run_search, policy_problem)
    pycma = ll.AskTell(_create_pycma)
    yield "pycma, evaluations", partial(run_search, make_cosine_problem(), pycma, evaluations=4 * n)
    suite = [
        make_cosine_problem(2 + k % 5).as_benchmark(optimum=-7, evaluations=300)
        for k in range(n // 25)
    ]
    results = ll.run(suite, ["cma", "differential", "restarts"], workers=0)

    def export_comparison() -> None:
        comparison = ll.Comparison([results])
        comparison.ecdf()
        comparison.friedman()
        comparison.to_latex()
        comparison.to_ioh(directory / "runs.zip", overwrite=True)

    yield "ECDFs, Friedman, LaTeX and IOH, problems", export_comparison


def _iter_api_actions(n: int, directory: Path) -> Actions:
    x, y = make_friedman_data(n, 12, seed=7)
    large_problem = make_network_problem(x, y, 7)
    small_problem = make_network_problem(x[:99], y[:99], 7)
    for kind in STRATEGY_FACTORIES:
        yield f"{kind}, rows", partial(run_search, large_problem, kind)
        yield f"{kind}, evaluations", partial(run_search, small_problem, kind, evaluations=40 * n)
    for local in get_args(LocalOptimiserName)[1:]:
        yield f"{local}, rows", partial(run_search, large_problem, ll.Restarts(local=local))
    for activation in ACTIVATIONS:
        problem = large_problem.replace(activation=activation)
        yield f"{activation}, rows", partial(run_search, problem)
    problem = make_network_problem(x, y // 6, 7, task="classification")
    yield "cross-entropy, rows", partial(run_search, problem)
    yield "hidden units", partial(run_search, small_problem.replace(hidden=n // 25))
    yield "hidden layers", partial(run_search, small_problem.replace(hidden=[4] * (n // 100)))
    yield "runs", partial(run_search, small_problem, evaluations=200, repeats=n // 10)
    many_chains = ll.Hopping(chains=n // 50)
    yield "chains", partial(run_search, small_problem, many_chains, evaluations=100 * n)
    large_population = ll.Islands.textbook(population=n // 2)
    yield "population", partial(run_search, small_problem, large_population, evaluations=20 * n)
    yield "function, evaluations", partial(run_search, make_cosine_problem(), evaluations=20 * n)
    yield "function, parameters", partial(run_search, make_cosine_problem(n // 100))
    yield from _iter_gradient_free_actions(n, directory)
    for factory in FACTORIES:
        yield f"{factory.__name__}, rows", partial(run_search, factory(n), evaluations=2000)
    wide_data = make_friedman_data(100, n // 2, seed=7)
    yield "from arrays, columns", partial(make_network_problem, *wide_data)
    results = run_search(small_problem, "restarts", evaluations=200_000)
    connect = run_search(large_problem).connect
    yield "`connect`, rows", partial(connect, 3, evaluations=30_000, workers=0)
    connect = run_search(make_cosine_problem(2)).connect
    yield "`connect`, minima", partial(connect, n // 100 + 1, workers=0)
    yield "ensemble, networks", partial(results.predict, x[:99], n // 200 + 1)


def _iter_estimator_actions(n: int, directory: Path) -> Actions:
    x, y = make_friedman_data(n // 2 + 10, 12, seed=7)
    regressor = ll.NetworkRegressor()
    yield "NetworkRegressor, rows", partial(regressor.fit, x, y)
    yield "NetworkRegressor.predict, rows", partial(regressor.predict, np.tile(x, (20, 1)))
    yield "NetworkClassifier, rows", partial(ll.NetworkClassifier().fit, x, y > 14)
    for activation in ACTIVATIONS:
        configured_regressor = ll.NetworkRegressor(8, activation=activation)
        yield f"{activation}, rows", partial(configured_regressor.fit, x, y)
    wide_data = make_friedman_data(100, n // 20 + 5, seed=7)
    yield "columns", partial(ll.NetworkRegressor().fit, *wide_data)


def _run_cli(*arguments: Any) -> None:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            cli.main([str(argument) for argument in arguments])
        except SystemExit as exit_error:
            if exit_error.code:
                raise RuntimeError(output.getvalue()) from None


def _iter_cli_actions(n: int, directory: Path) -> Actions:
    file_counter, last_output = itertools.count(), [directory]

    def run_experiment(*arguments: Any, evaluations: int = 2000) -> None:
        last_output[0] = directory / f"out-{next(file_counter)}"
        if Path(arguments[0]).suffix != ".toml":  # a later --repeats overrides this default
            arguments = ("--repeats", 1, *arguments)
        flags = "--evaluations", evaluations, "--workers", 0, "--out", last_output[0]
        _run_cli("run", *arguments, *flags)

    def make_results_action(name: str, *arguments: Any) -> Action:
        return lambda: _run_cli(name, last_output[0], *arguments)

    def write_dataset(name: str, rows: int, columns: int, classes: int = 2) -> Path:
        x, y = make_friedman_data(rows, columns, seed=7)
        labels = [f"k{k}" for k in y.argsort().argsort() * classes // rows]
        frame = pd.DataFrame(x).add_prefix("x").assign(kind=labels, y=y)
        frame.to_csv(directory / name, index=False)
        return directory / name

    def write_experiment(problem: str, extra: str = "") -> Path:
        path = directory / f"{next(file_counter)}.toml"
        path.write_text(f"[[problem]]\n{problem}\n{extra}")
        return path

    tall, wide = write_dataset("tall.csv", 10 * n, 12), write_dataset("wide.csv", 100, n // 2)
    common_flags = "--target", "y", "--weight-decay", 1e-4
    for kind in STRATEGY_FACTORIES:
        yield (
            f"`run` {kind}, rows",
            partial(run_experiment, tall, *common_flags, "--strategy", kind),
        )
    for name in ACTIVATIONS:
        flags = "--activation", name, "--strategy", "hopping"
        yield f"`run` {name}, rows", partial(run_experiment, tall, *common_flags, *flags)
    class_flags = "--target", "kind", "--drop", "y"
    yield "`run` cross-entropy, rows", partial(run_experiment, tall, *class_flags)
    classes = write_dataset("classes.csv", 1000, 12, max(2, n // 100))
    yield "`run`, classes", partial(run_experiment, classes, "--target", "kind", "--hidden", 8)
    yield "`run --dry-run`, rows", partial(run_experiment, tall, "--target", "y", "--dry-run")
    for factory in FACTORIES:
        file = write_experiment(f'factory = "benchmarks.everything:{factory.__name__}"\nrows = {n}')
        yield f"`run` {factory.__name__}, rows", partial(run_experiment, file)
    exports = "--onnx", directory / "model.onnx", "--numpy", directory / "model.py", "--overwrite"
    budgets = itertools.count(3000, 1000)

    def resume_experiment() -> None:
        _run_cli("resume", last_output[0], "--workers", 0, "--evaluations", next(budgets))

    for dimension, file in (("rows", tall), ("columns", wide)):
        yield f"`run`, {dimension}", partial(run_experiment, file, "--target", "y")
        yield f"`resume`, {dimension}", resume_experiment
        yield f"`predict`, {dimension}", make_results_action("predict", file)
        yield f"`export`, {dimension}", make_results_action("export", *exports)
    fit_directory = directory / "fit"

    def run_with_new_output(*arguments: Any) -> None:
        shutil.rmtree(arguments[-1], ignore_errors=True)
        _run_cli(*arguments[:-2], "--workers", 0, *arguments[-2:])

    medium = write_dataset("some.csv", n // 2, 12)
    fit_flags = "--target", "y", "--effort", 0.3, "--out", fit_directory
    yield "`fit`, rows", partial(run_with_new_output, "fit", medium, *fit_flags)
    predict = partial(_run_cli, "predict", fit_directory, tall, "--interval", 0.9)
    yield "`predict --interval`, rows", predict
    compress_flags = "--max-weights", 60, "--evaluations", 300_000, "--out", directory / "small"
    compress = partial(run_with_new_output, "compress", fit_directory, *compress_flags)
    yield "`compress`, rows", compress
    export_flags = "--c", directory / "m.c", "--model", directory / "m.lowlands", "--overwrite"
    export = partial(_run_cli, "export", fit_directory, *export_flags)
    yield "`export --c --model` of a fit, rows", export
    yield "`watch --once`, rows", partial(_run_cli, "watch", fit_directory, "--once")
    problem_toml = f'data = "{write_dataset("small.csv", 100, 5).name}"\ntarget = "y"\nhidden = 3\n'
    values = [k / 1e5 for k in range(1, n // 25 + 1)]
    fixed_decay_toml = problem_toml + "weight_decay = 1e-4"
    strategy_toml = f'[[strategy]]\nkind = "hopping"\nsweep = {{ move = {values} }}'
    sweeps = {
        "runs": (write_experiment(fixed_decay_toml), "--repeats", n // 10),
        "problems": (write_experiment(problem_toml, f"sweep = {{ weight_decay = {values} }}"),),
        "strategies": (write_experiment(fixed_decay_toml, strategy_toml), "--repeats", 3),
    }
    for dimension, arguments in sweeps.items():
        yield f"`run`, {dimension}", partial(run_experiment, *arguments, evaluations=1000)
        for name in ("compare", "report"):
            yield f"`{name}`, {dimension}", make_results_action(name)
    yield "`minima`, strategies", make_results_action("minima", "--hessian", "--distances")


def _measure_action(action: Action, trace_memory: bool) -> tuple[float, float]:
    """Return the seconds of `action` and, if `trace_memory`, its peak traced bytes."""
    gc.collect()
    gc.freeze()  # otherwise a full collection would dominate the time of small actions
    seconds = measure_call(action)[0]
    if not trace_memory:
        return seconds, float("nan")
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def _measure_scaling(actions: Callable[[int, Path], Actions], quick: bool) -> Iterator[list[Any]]:
    n = 100 if quick else 500
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        pairs = zip(actions(n, Path(a)), actions(10 * n, Path(b)), strict=True)
        for (name, small), (_, large) in pairs:
            small()
            small_seconds, small_bytes = _measure_action(small, not quick)
            large_seconds, large_bytes = _measure_action(large, not quick)
            ratios = large_seconds / small_seconds, large_bytes / small_bytes
            yield [name, small_seconds, large_seconds, *ratios]


def main(quick: bool) -> None:
    warnings.simplefilter("ignore")
    header = ["operation, scaled dimension", "n, s", "10 n, s", "time ratio", "memory ratio"]
    for title, actions in (
        ("Scaling of the Python API", _iter_api_actions),
        ("Scaling of the estimators", _iter_estimator_actions),
        ("Scaling of the command line, excluding start-up", _iter_cli_actions),
    ):
        print_table(title, header, _measure_scaling(actions, quick))
