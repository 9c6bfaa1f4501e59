"""Test that a time budget is respected, and that a larger one never gives a worse result.

Tests that depend on durations use a fake clock that only evaluations advance.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
from scipy.optimize import rosen

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import make_core_strategies, make_friedman_problem
from helpers.processes import start_forked, wait_until
from lowlands.driver import session
from lowlands.driver.scheduler import Scheduler
from lowlands.strategies.common import clock
from lowlands.strategies.objectives.mlp.objective import NetworkObjective
from lowlands.utils.storage import Storage


class FakeClock:
    """A manually advanced clock that calls `on_advance` after each advance."""

    def __init__(self):
        self.seconds = 0.0
        self.on_advance = lambda: None

    def get_time(self):
        return self.seconds

    def advance(self, seconds):
        self.seconds += seconds
        self.on_advance()


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock on which each network evaluation takes `evaluation_seconds`.

    The default corresponds to a very large dataset.
    """
    fake_clock = FakeClock()
    fake_clock.evaluation_seconds = 0.01
    original_drive = NetworkObjective.run_optimisers
    original_losses = NetworkObjective.compute_losses

    def run_timed_optimisers(objective, optimiser_states, *args):
        before = optimiser_states[0].record["evaluation_count"]
        has_budget = original_drive(objective, optimiser_states, *args)
        fake_clock.advance(
            fake_clock.evaluation_seconds
            * (optimiser_states[0].record["evaluation_count"] - before)
        )
        return has_budget

    def compute_timed_losses(objective, points):
        fake_clock.advance(fake_clock.evaluation_seconds * len(points))
        return original_losses(objective, points)

    monkeypatch.setattr(NetworkObjective, "run_optimisers", run_timed_optimisers)
    monkeypatch.setattr(NetworkObjective, "compute_losses", compute_timed_losses)
    monkeypatch.setattr("lowlands.strategies.execution.optimiser_loop.PAUSE_SECONDS", 2e-5)
    monkeypatch.setattr(clock, "get_time", fake_clock.get_time)
    monkeypatch.setattr(session, "Scheduler", partial(Scheduler, clock=fake_clock.get_time))
    monkeypatch.setattr(session, "compute_commit_interval", lambda *_: 0)
    return fake_clock


def make_float32_fit_problem():
    t = np.linspace(0, 4, 20, dtype="float32")
    return ll.LeastSquaresProblem(lambda b: b[0] * np.exp(-b[1] * t) - 1 / (1 + t), x0=[1, 2])


PROBLEM_FACTORIES = {
    "network": lambda: make_friedman_problem((4,)),
    "kinks": lambda: make_friedman_problem((3,), activation="relu"),
    "function": lambda: ll.FunctionProblem(lambda x: rosen(x) + abs(x[0]), [(-2, 2)] * 3),
    "fit": make_float32_fit_problem,
}


@pytest.mark.parametrize("make_problem", PROBLEM_FACTORIES.values(), ids=PROBLEM_FACTORIES)
@pytest.mark.slow
def test_checkpointing_at_every_opportunity_changes_no_table(make_problem, monkeypatch):
    strategies = [
        *make_core_strategies(),
        ll.Restarts(race=2, local=["adam", "lbfgs"], iterations=60),
    ]
    expected = ll.run(make_problem(), strategies, evaluations=1500, workers=0)
    monkeypatch.setattr("lowlands.driver.run.PAUSE_TIMEOUT_SECONDS", -1)
    assert_same_tables(ll.run(make_problem(), strategies, evaluations=1500, workers=0), expected)


def test_nondeterministic_strategy_still_terminates(monkeypatch):
    class NondeterministicRestarts(ll.Restarts):
        def work(self, task, context):
            context.losses(np.random.default_rng().normal(size=(1, 22)))
            return super().work(task, context)

    monkeypatch.setattr("lowlands.driver.run.PAUSE_TIMEOUT_SECONDS", -1)
    assert (
        ll.run(
            make_friedman_problem(), NondeterministicRestarts(starts=3), workers=0
        ).runs.stop_reason[0]
        == "starts"
    )


@pytest.mark.slow
def test_resume_with_more_seconds_continues_the_running_descent(fake_clock, tmp_path):
    problem = make_friedman_problem((12,), 1e-6)
    strategy = ll.Restarts(polish=False)
    session_results = [ll.run(problem, strategy, seconds=2, workers=0, out=tmp_path)]
    session_results += [ll.resume(tmp_path, seconds=seconds, workers=0) for seconds in (3, 4, 5)]
    assert [len(results.descents) for results in session_results] == [1] * 4
    assert np.all(np.diff([results.best.loss for results in session_results]) < 0)
    assert session_results[-1].runs.evaluations[0] == pytest.approx(500, rel=0.1)
    final_results = ll.resume(tmp_path, evaluations=3000, workers=0)
    assert_same_tables(final_results, ll.run(problem, strategy, evaluations=3000, workers=0))


class SimulatedCrash(BaseException):
    pass


@pytest.mark.slow
def test_crash_in_a_long_descent_repeats_little_work(fake_clock, tmp_path):
    def simulate_crash():
        if fake_clock.seconds > 30:
            fake_clock.on_advance = lambda: None
            raise SimulatedCrash

    fake_clock.on_advance = simulate_crash
    problem = make_friedman_problem((12,), 1e-6)
    with pytest.raises(SimulatedCrash):
        ll.run(problem, evaluations=4000, workers=0, out=tmp_path)
    assert ll.load(tmp_path).runs.evaluations[0] > 2800
    resumed = ll.resume(tmp_path, workers=0)
    assert fake_clock.seconds < 40 + 2
    assert_same_tables(resumed, ll.run(problem, evaluations=4000, workers=0))


@pytest.fixture
def _crash_on_signals():
    """Make SIGTERM and SIGHUP abort the call under test, and not the pytest process.

    This mimics their default action when they arrive before the search starts.
    """

    def raise_crash(*_):
        raise SimulatedCrash

    handlers = {
        signal_number: signal.signal(signal_number, raise_crash)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }
    yield
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.usefixtures("_crash_on_signals")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_budget_changes_signals_and_crashes_never_lose_progress(
    seed, fake_clock, tmp_path, monkeypatch
):
    rng = random.Random(seed)
    fake_clock.evaluation_seconds = rng.choice([0.002, 0.02])
    monkeypatch.setattr(session, "compute_commit_interval", lambda *_: rng.choice([0, 0, 0.01]))
    problem = make_friedman_problem((6,), 1e-5, refit=bool(seed % 2))
    strategies = rng.sample([*make_core_strategies(), ll.Annealing.textbook()], 2)
    before = ll.run(problem, strategies, seconds=3, workers=0, out=tmp_path)
    original_write = Storage.write_file
    for _ in range(9):
        stored_settings = before.manifest["settings"]
        seconds = max(stored_settings["seconds"] or 0, before.manifest["elapsed_seconds"])
        evaluations = max(stored_settings["evaluations"] or 0, before.runs.evaluations.max())
        budget = rng.choice(
            [
                {},
                {"seconds": seconds + rng.choice([0.01, 1, 4])},
                {"evaluations": int(evaluations + rng.choice([1, 30, 400]))},
            ]
        )
        fault = rng.choice([None, "kill", "write", signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        countdown = itertools.count(rng.randrange(12), -1)

        def inject_fault(fault=fault, countdown=countdown):
            if fault and next(countdown) == 0:
                if isinstance(fault, str):
                    raise SimulatedCrash
                signal.raise_signal(fault)

        fake_clock.on_advance = (lambda: None) if fault == "write" else inject_fault
        if fault == "write":
            monkeypatch.setattr(
                Storage,
                "write_file",
                lambda *a, inject_fault=inject_fault: inject_fault() or original_write(*a),
            )
        with contextlib.suppress(SimulatedCrash, KeyboardInterrupt, ll.Terminated):
            ll.resume(tmp_path, workers=0, **budget)
        fake_clock.on_advance = lambda: None
        monkeypatch.setattr(Storage, "write_file", original_write)

        after = ll.load(tmp_path)
        assert (after.runs.evaluations >= before.runs.evaluations).all()
        assert (after.runs.best_loss <= before.runs.best_loss * (1 + 1e-9)).all()
        for run, loss in enumerate(after.runs.best_loss):
            assert problem.loss(after.run_weights(run)) == loss
        if after.manifest["status"] != "running":
            assert list(after.history.groupby("run").best_loss.last()) == list(after.runs.best_loss)
        assert np.isfinite(after.predict(np.full((1, 5), 0.5))).all()
        before = after


def test_slow_function_is_stopped_between_calls(fake_clock):
    problem = ll.FunctionProblem(
        lambda x: time.sleep(0.003) or fake_clock.advance(0.5) or float(x @ x), [(-3, 3)] * 20
    )
    results = ll.run(problem, seconds=3, workers=0)
    assert fake_clock.seconds <= 4
    assert results.runs.evaluations[0] == 2 * fake_clock.seconds
    assert problem.loss(results.best.weights) == results.best.loss


def test_runs_with_almost_no_time_give_no_conclusion(fake_clock):
    results = ll.run(
        make_friedman_problem(), ["restarts", "hopping"], seconds=5, repeats=500, workers=0
    )
    assert fake_clock.seconds < 6
    assert set(results.runs.stop_reason) == {"seconds"}
    comparison = ll.Comparison(results)
    assert comparison.winner("table") is None
    assert comparison.verdicts["table"].startswith("No conclusion")


@pytest.mark.parametrize(("evaluation_seconds", "is_validated"), [(1e-5, True), (1e-2, False)])
@pytest.mark.slow
def test_decay_selection_and_refit_count_toward_the_time_budget(
    fake_clock, evaluation_seconds, is_validated, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "lowlands.strategies.execution.optimiser_loop.PAUSE_SECONDS", 4e-6
    )  # A few iterations.
    fake_clock.evaluation_seconds = evaluation_seconds
    results = ll.run(
        make_friedman_problem(decay="auto", refit=True), seconds=2, workers=0, out=tmp_path
    )
    assert 1.5 < fake_clock.seconds < 2.4
    assert ll.load(tmp_path).problem().is_validated == is_validated
    resumed = ll.resume(
        tmp_path, make_friedman_problem(decay="auto", refit=True), seconds=2.5, workers=0
    )
    assert resumed.runs.weight_decay[0] == results.runs.weight_decay[0]


def test_sys_exit_in_the_objective_fails_only_that_descent():
    problem = ll.FunctionProblem(lambda x: sys.exit(3) if x[0] < 0 else x @ x + 1, [(-1, 1)] * 2)
    results = ll.run(problem, ["restarts", "annealing"], evaluations=1000, workers=0)
    assert set(results.descents.message.dropna()) == {"SystemExit: 3"}
    assert list(results.runs.stop_reason) == ["evaluations"] * 2


HANGING_SCRIPT = """
import itertools, pathlib, signal, time
import lowlands as ll

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, SIG_IGN would be inherited
calls = itertools.count()

def hangs(x):
    if next(calls) > 100:
        pathlib.Path("hung").touch()
        time.sleep(1000)
    return float(x @ x)

ll.run(ll.FunctionProblem(hangs, [(-1, 2)] * 2), workers=0, out="out", **budget)
"""


@pytest.mark.parametrize(
    "stop_cause", ["budget", signal.SIGINT, signal.SIGHUP], ids=["budget", "SIGINT", "SIGHUP"]
)
@pytest.mark.slow
def test_hanging_function_is_terminated_and_results_are_saved(stop_cause, tmp_path, monkeypatch):
    budget = {"seconds": 1} if stop_cause == "budget" else {}
    monkeypatch.chdir(tmp_path)
    with start_forked(exec, HANGING_SCRIPT, {"budget": budget}) as process:
        wait_until((tmp_path / "hung").exists)
        if stop_cause != "budget":
            process.send_signal(stop_cause)
        status = process.wait_for_exit(60)
    results = ll.load(tmp_path / "out")
    assert results.runs.stop_reason[0] == ("seconds" if stop_cause == "budget" else "interrupted")
    assert (status == 0) == (stop_cause == "budget")
    assert results.best.loss < 1e-10


def test_an_ignored_sighup_does_not_interrupt_a_search():
    def compute_loss(x):
        signal.raise_signal(signal.SIGHUP)
        return float(x @ x)

    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As nohup does.
    try:
        results = ll.run(
            ll.FunctionProblem(compute_loss, [(-1, 2)] * 2), evaluations=300, workers=0
        )
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert results.runs.stop_reason[0] == "evaluations"


@pytest.mark.slow
def test_suspended_time_does_not_count_toward_the_budget():
    code = (
        "import os, signal\nfrom lowlands.strategies.common import clock\n"
        "with clock.run_heartbeat():\n start = clock.get_time()\n print(flush=True)\n"
        " os.kill(os.getpid(), signal.SIGSTOP)\n print(clock.get_time() - start)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(1.5)
        os.kill(process.pid, signal.SIGCONT)
        assert float(process.stdout.read()) < 0.75


def make_squared_error(data):
    return lambda x: float(((x[0] - data["y"]) ** 2).sum())


NOISE_RNG = np.random.default_rng(0)
DIFFERENT_FUNCTION_PAIRS = {
    "code": (lambda x: np.sin(x[0]), lambda x: np.cosh(x[0])),
    "data in a dict": (
        make_squared_error({"y": np.array([1, 1.1])}),
        make_squared_error({"y": np.array([1, 1.1001])}),
    ),
    "a factor, with the same minimum of 0": (lambda x: x[0] ** 2, lambda x: 2 * x[0] ** 2),
    "in a corner of a box that is a penalty": (
        lambda x: x[0] ** 2 if x[0] > 2.7 else 1e6,
        lambda x: x[0] ** 2 + 100 if x[0] > 2.7 else 1e6,
    ),
    "with noise added": (lambda x: x[0] ** 2, lambda x: x[0] ** 2 + 1 + NOISE_RNG.normal()),
    "beside a large constant": (lambda x: 1e8 + x[0] ** 2, lambda x: 1e8 + (x[0] - 0.1) ** 2),
}


def make_problem(function):
    return ll.FunctionProblem(function, [(-3, 3)], name="p")


@pytest.mark.parametrize(
    ("first", "second"), DIFFERENT_FUNCTION_PAIRS.values(), ids=DIFFERENT_FUNCTION_PAIRS
)
@pytest.mark.slow
def test_different_function_cannot_be_resumed_or_pooled(first, second, tmp_path):
    pair = [
        ll.run(
            make_problem(function), evaluations=300, seed=seed, workers=0, out=tmp_path / f"{seed}"
        )
        for seed, function in enumerate((first, second))
    ]
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path / "0", make_problem(second), evaluations=600, workers=0)
    in_memory = ll.run(make_problem(second), evaluations=300, seed=2, workers=0)
    for other in (ll.load(pair[1].folder), in_memory):
        with pytest.raises(ll.LowlandsError, match="differ in data, code or bounds"):
            ll.Comparison([ll.load(pair[0].folder), other])


def test_huge_losses_elsewhere_do_not_mask_a_changed_function(tmp_path):
    def make_steep_problem(offset):
        return make_problem(lambda x: np.expm1(40 * abs(x[0] - 1)) ** 2 + offset)

    first = ll.run(make_steep_problem(1), evaluations=3000, workers=0, out=tmp_path)
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path, make_steep_problem(2), evaluations=4000, workers=0)
    with pytest.raises(ll.LowlandsError, match="differ in data, code or bounds"):
        ll.Comparison([first, ll.run(make_steep_problem(2), evaluations=3000, seed=1, workers=0)])


@pytest.mark.slow
def test_resume_accepts_a_function_that_differs_by_rounding_or_noise(tmp_path):
    rng = np.random.default_rng(0)
    for first, second in [
        (lambda x: np.exp(x[0]) - x[0] - 1, lambda x: np.expm1(x[0]) - x[0]),
        [lambda x: x[0] ** 2 + 0.1 * rng.normal()] * 2,
    ]:
        shutil.rmtree(tmp_path)
        ll.run(make_problem(first), evaluations=300, workers=0, out=tmp_path)
        resumed = ll.resume(tmp_path, make_problem(second), evaluations=600, workers=0)
        other = ll.run(make_problem(second), evaluations=600, seed=1, workers=0)
        assert list(ll.Comparison([resumed, other]).table.runs) == [2]


@pytest.mark.slow
def test_resume_accepts_rounding_in_data_but_rejects_a_changed_cell(tmp_path):
    x = np.random.default_rng(0).uniform(1, 2, (5000, 2))

    def make_network_problem(x):
        return ll.NetworkProblem(x, x.prod(1), 2, weight_decay=1e-3, holdout=0)

    ll.run(make_network_problem(x), evaluations=100, workers=0, out=tmp_path)
    assert ll.resume(
        tmp_path, make_network_problem(np.exp(np.log(x))), evaluations=200, workers=0
    ).best.loss
    x[17, 1] += 0.01
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path, make_network_problem(x), evaluations=300, workers=0)


@pytest.mark.parametrize("change", ["target's unit", "input's unit", "labels", "held-out cell"])
def test_data_with_equal_losses_but_other_meaning_is_rejected(change, tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 2))
    y = np.where(x[:, 0] > 0, "a", "b") if change == "labels" else x.prod(1)

    def make_network_problem(x, y):
        return ll.NetworkProblem(x, y, 2, weight_decay=1e-3, split="time")

    first = ll.run(make_network_problem(x, y), evaluations=100, workers=0, out=tmp_path)
    if change == "labels":
        y = np.char.add(y, "x")
    elif change == "target's unit":
        y = 1000 * y + 5
    elif change == "input's unit":
        x = x * [1, 1000]
    else:
        x[-1, 0] += 0.01
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path, make_network_problem(x, y), evaluations=200, workers=0)
    with pytest.raises(ll.LowlandsError, match="differ in data"):
        ll.Comparison(
            [first, ll.run(make_network_problem(x, y), evaluations=100, seed=1, workers=0)]
        )


def test_resume_rejects_a_pytorch_loss_with_other_parameters(tmp_path):
    nn = pytest.importorskip("torch").nn
    x = np.linspace(-1, 1, 9)[:, None]

    def make_torch_problem(delta):
        return ll.TorchProblem(nn.Linear(1, 1), nn.HuberLoss(delta=delta), x, 3 * x**2)

    ll.run(make_torch_problem(1.0), evaluations=100, workers=0, out=tmp_path)
    assert ll.resume(tmp_path, make_torch_problem(1.0), evaluations=150, workers=0).best.loss
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path, make_torch_problem(0.5), evaluations=200, workers=0)
