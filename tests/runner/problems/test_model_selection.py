"""Test the automatic choice of weight decay and of the number of repeats in a comparison."""

import signal

import numpy as np
import pytest

import lowlands as ll
from helpers.problems import make_friedman_frame, make_friedman_problem
from lowlands.cli.progress_display import TerminalListener
from lowlands.problems.model_selection.cross_validation import CrossValidator


def sample_borehole(sample_count, seed):
    """Sample the borehole water-flow function, a standard benchmark for surrogate models."""
    low = [0.05, 100, 63_070, 990, 63.1, 700, 1120, 9855]
    high = [0.15, 50_000, 115_600, 1110, 116, 820, 1680, 12_045]
    x = np.random.default_rng(seed).uniform(low, high, (sample_count, 8))
    (
        radius,
        influence_radius,
        upper_transmissivity,
        upper_head,
        lower_transmissivity,
        lower_head,
        length,
        conductivity,
    ) = x.T
    log_radius_ratio = np.log(influence_radius / radius)
    resistance = (
        1
        + 2 * length * upper_transmissivity / (log_radius_ratio * radius**2 * conductivity)
        + upper_transmissivity / lower_transmissivity
    )
    return x, 2 * np.pi * upper_transmissivity * (upper_head - lower_head) / (
        log_radius_ratio * resistance
    )


def select_decay(problem):
    problem.resolve_auto_settings()
    return problem.weight_decay


def test_noise_free_data_gets_a_weak_weight_decay():
    problem = ll.NetworkProblem(*sample_borehole(200, 0))
    assert select_decay(problem) <= 1e-8
    x, y = sample_borehole(1000, 1)
    errors = [
        np.std(ll.run(candidate, evaluations=100_000, workers=0).predict(x) - y)
        for candidate in (problem, problem.replace(weight_decay=1e-5))
    ]
    assert errors[0] < 0.6 * errors[1]


def test_slight_noise_keeps_the_weight_decay_strong():
    x, y = sample_borehole(300, 0)
    noisy = y + 0.1 * y.std() * np.random.default_rng(5).normal(size=len(y))
    assert select_decay(ll.NetworkProblem(x, noisy)) >= 1e-4


def test_noisy_data_skips_the_second_round_of_decay_selection(monkeypatch):
    monkeypatch.delattr(CrossValidator, "compute_regularization_path")
    assert select_decay(make_friedman_problem(decay="auto")) >= 1e-4


@pytest.fixture
def run_on_table(run_cli, tmp_path, monkeypatch):
    """A function that calls `lowlands run` on a table, with a default budget of 20,000 per run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lowlands.experiments.experiment.DEFAULT_EVALUATIONS", (2000, 20_000))
    monkeypatch.setattr("lowlands.analysis.results.Results.report", lambda results: "")
    make_friedman_frame().to_csv("t.csv", index=False)

    def run_command(flags, status=0):
        base_arguments = "run t.csv --target y --weight-decay 1e-4 --workers 0 --out r"
        actual_status, output, _ = run_cli(*base_arguments.split(), *flags.split())
        assert actual_status == status
        return output

    return run_command


@pytest.mark.parametrize(
    ("flags", "runs", "evaluations"),
    [
        ("", 32, "2,500"),
        ("--repeats 1", 4, "20,000"),
        ("--repeats 8", 32, "20,000"),
        ("--evaluations 900", 32, "900"),
        ("--strategy hopping", 1, "20,000"),
        ("--strategy hopping --strategy islands", 14, "2,857"),
    ],
)
def test_only_default_repeats_divide_the_budget(run_on_table, flags, runs, evaluations):
    output = run_on_table(f"--dry-run {flags}")
    assert f"\n{runs} run" in output
    assert f" {evaluations} " in output


def test_a_clear_leader_wins_by_default(run_on_table):
    assert "hopping wins" in run_on_table("--strategy hopping --strategy annealing:textbook")


def test_an_interrupted_comparison_resumes_with_its_shared_budget(run_on_table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            TerminalListener, "on_progress", lambda *_: bool(signal.raise_signal(signal.SIGINT))
        )
        run_on_table("--strategy hopping --strategy restarts", status=130)
    assert ll.load("r").runs.evaluations.min() < 2500
    assert ll.resume("r", workers=0).runs.evaluations.between(2500, 2857).all()
