"""Test noisy objectives.

The best loss is a mean of independent re-evaluations, and the same seed gives the same tables.
"""

import os
import signal

import numpy as np
import pytest

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import make_core_strategies
from lowlands.analysis.reports.search_summary import format_best_result
from lowlands.analysis.result_reader import get_reader
from lowlands.driver import run as driver

BOUNDS = [(-3, 3)] * 3


def evaluate_noisy_sphere(x, rng):
    return x @ x + rng.normal()


class CountingFunction:
    """A call-counting objective with a private generator, so only its values reveal noise."""

    def __init__(self, function=lambda x, rng: x @ x + rng.normal(), interrupt_at=None):
        self.function = function
        self.interrupt_at = interrupt_at
        self.rng = np.random.default_rng(0)
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        if self.calls == self.interrupt_at:
            os.kill(os.getpid(), signal.SIGINT)
        return self.function(x, self.rng)


class RandomSearch(ll.Strategy):
    """A user-defined random search that can recommend the optimum without evaluating it."""

    polish: bool = False
    hint: str = ""

    def start(self, objective):
        return []

    def plan(self, state, effort):
        return 40

    def work(self, task, context):
        context.losses(context.objective.draw(context.rng, task))
        if self.hint == "work":
            context.recommend(np.zeros(context.objective.size))
        return context.is_noisy

    def absorb(self, state, outcome, rng, log):
        log.generation(0, len(state), float(outcome), 0)
        state.append(outcome)
        if self.hint == "absorb":
            log.recommend(np.zeros(8))


def run_search(function, strategy=None, bounds=BOUNDS, noisy="auto", **settings):
    problem = ll.FunctionProblem(function, bounds, noisy=noisy, name="f")
    return ll.run(problem, strategy or RandomSearch(), **{"workers": 0} | settings)


def assert_unbiased_best_loss(results):
    best = results.best
    assert abs(best.loss - best.weights @ best.weights) < 4 / best.calls**0.5
    assert 0 < best.error < np.inf
    assert results.history.best_error.notna().all()
    assert results.history.best_loss.iloc[-1] == best.loss == results.runs.best_loss[0]


@pytest.mark.parametrize(
    "strategy", [*make_core_strategies(), RandomSearch()], ids=lambda s: s.label
)
@pytest.mark.parametrize("noisy", [True, "auto"])
@pytest.mark.slow
def test_every_strategy_reports_a_reevaluated_mean_within_its_budget(strategy, noisy):
    function = CountingFunction()
    results = run_search(function, strategy, noisy=noisy, evaluations=2000)
    assert_unbiased_best_loss(results)
    assert results.best.calls >= 30
    assert function.calls == results.runs.evaluations[0] == 2000
    assert results.minima.empty
    assert "standard error" in format_best_result(get_reader(results), "f")[0]
    assert "standard error" in repr(results)


@pytest.mark.slow
def test_standard_errors_are_calibrated_and_means_are_unbiased():
    results = run_search(evaluate_noisy_sphere, evaluations=500, repeats=60)
    true_losses = np.array([(results.run_weights(run) ** 2).sum() for run in range(60)])
    z_scores = (results.runs.best_loss - true_losses) / results.runs.best_error
    assert abs(z_scores.mean()) < 0.4
    assert 0.75 < z_scores.std() < 1.4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rng: x @ x,
        lambda x, rng: (1 + x @ x) * (1 + 2e-7 * rng.normal()),
        lambda x, rng: ((x + 1e-7 * rng.normal(size=3)) ** 2).sum(),
    ],
    ids=["exact", "float32's sum", "float32's terms, near 0"],
)
def test_rounding_error_is_not_detected_as_noise(function):
    best = run_search(CountingFunction(function), ll.Restarts(), evaluations=3000).best
    assert (best.calls, best.error) == (0, 0)


@pytest.mark.parametrize(("evaluations", "max_repeat_count"), [(25, 0), (5000, 6)])
def test_noise_detection_uses_few_calls(evaluations, max_repeat_count):
    evaluated_points = []
    run_search(lambda x: evaluated_points.append(x.tobytes()) or x @ x, evaluations=evaluations)
    assert (
        max_repeat_count // 2
        <= len(evaluated_points) - len(set(evaluated_points))
        <= max_repeat_count
    )


@pytest.mark.parametrize(("noise_start_call", "polish"), [(100, False), (1300, True)])
def test_late_detected_noise_leaves_no_biased_history_row(noise_start_call, polish, tmp_path):
    function = CountingFunction(
        lambda x, rng: x @ x + (function.calls > noise_start_call) * rng.normal()
    )
    run_search(function, RandomSearch(polish=polish), evaluations=1500, out=tmp_path)
    assert_unbiased_best_loss(ll.load(tmp_path))


@pytest.mark.parametrize("strategy", [ll.Restarts(), RandomSearch()], ids=lambda s: s.label)
def test_single_low_sample_does_not_reach_the_target(strategy):
    function = CountingFunction(lambda x, rng: 1 + rng.normal())
    results = run_search(function, strategy, evaluations=1500, target_loss=0.3)
    assert results.runs.stop_reason[0] == "evaluations"
    assert function.calls == 1500
    assert results.compare().success_rate[0] == 0


def test_bernoulli_loss_with_repeated_values_does_not_reach_the_target():
    bernoulli_loss = CountingFunction(lambda x, rng: float(rng.random() < 0.7))
    assert set(
        run_search(bernoulli_loss, evaluations=300, target_loss=0, repeats=20).runs.stop_reason
    ) == {"evaluations"}


def test_mean_significantly_below_the_target_reaches_it():
    results = run_search(evaluate_noisy_sphere, evaluations=20_000, target_loss=1.5)
    assert results.runs.stop_reason[0] == "target_loss"
    assert results.best.weights @ results.best.weights < 1.5
    assert_unbiased_best_loss(results)


def test_time_limit_and_interrupt_also_report_a_mean(tmp_path):
    assert_unbiased_best_loss(run_search(CountingFunction(), ll.Hopping(), seconds=0.3))
    with pytest.raises(ll.Interrupted):
        run_search(CountingFunction(interrupt_at=700), evaluations=1500, out=tmp_path)
    assert_unbiased_best_loss(ll.load(tmp_path))
    problem = ll.FunctionProblem(CountingFunction(), BOUNDS, name="f")
    assert_unbiased_best_loss(ll.resume(tmp_path, problem, RandomSearch(), workers=0))


def test_noise_is_detected_during_a_descent():
    with pytest.raises(ll.Interrupted) as interrupt_info:
        run_search(
            CountingFunction(interrupt_at=700), ll.Restarts(local="momentum"), evaluations=10**5
        )
    assert_unbiased_best_loss(interrupt_info.value.results)
    assert interrupt_info.value.results.history.evaluations[0] < 100


@pytest.mark.parametrize("hint", ["work", "absorb"])
def test_recommendation_wins_under_noise_and_is_ignored_otherwise(hint):
    bounds = [(-3, 3)] * 8
    noisy = run_search(evaluate_noisy_sphere, RandomSearch(hint=hint), bounds, evaluations=1000)
    assert not noisy.best.weights.any()
    is_noisy_flags = noisy.generations.best_loss.tolist()
    assert is_noisy_flags == [0] * 4 + [1] * (len(is_noisy_flags) - 4)
    assert (
        run_search(lambda x: x @ x, RandomSearch(hint=hint), bounds, evaluations=1000).best.loss > 1
    )


FUNCTIONS_WITH_RNG = {
    "positional": (lambda x, generator: x @ x + generator.normal(), {}),
    "keyword": (lambda x, *, rng=None: x @ x + rng.spawn(1)[0].normal(), {"noisy": True}),
    "vectorized": (lambda x, rng: (x**2).sum(1) + rng.normal(size=len(x)), {"vectorized": True}),
    "jac": (evaluate_noisy_sphere, {"jac": lambda x, rng: 2 * x + rng.normal(size=3)}),
}


@pytest.mark.parametrize(
    ("function", "settings"), FUNCTIONS_WITH_RNG.values(), ids=FUNCTIONS_WITH_RNG
)
@pytest.mark.slow
def test_checkpoints_and_a_resumed_budget_change_no_table(
    function, settings, tmp_path, monkeypatch
):
    problem = ll.FunctionProblem(function, BOUNDS, **settings)
    strategies = [ll.Restarts(), RandomSearch()]
    uninterrupted = ll.run(problem, strategies, evaluations=900, workers=0, target_loss=-0.5)
    assert uninterrupted.best.calls
    monkeypatch.setattr(driver, "PAUSE_TIMEOUT_SECONDS", 0.001)
    ll.run(problem, strategies, evaluations=400, workers=0, target_loss=-0.5, out=tmp_path)
    assert_same_tables(
        uninterrupted, ll.resume(tmp_path, problem, strategies, evaluations=900, workers=0)
    )


def test_common_random_numbers_are_shared_within_one_call_only():
    rows = []

    class CommonRandomNumberSearch(RandomSearch):
        def work(self, task, context):
            rows.extend(context.losses(np.zeros((3, 3)), common) for common in (True, True, False))
            return 0

    run_search(evaluate_noisy_sphere, CommonRandomNumberSearch(), noisy=True, evaluations=100)
    assert [len(set(row)) for row in rows[:3]] == [1, 1, 3]
    assert len(set(np.concatenate(rows[:6]))) == 10


def test_problem_resamples_each_loss_and_resume_detects_a_changed_function(tmp_path):
    results = run_search(evaluate_noisy_sphere, evaluations=300, out=tmp_path)
    problem = results.problem()
    samples = [
        problem.loss(np.zeros(3)),
        *problem.loss(np.zeros((500, 3))),
        problem.loss([0, 0, 0]),
    ]
    assert len(set(samples)) == 502
    assert abs(np.std(samples) - 1) < 0.15
    other = ll.FunctionProblem(lambda x, rng: evaluate_noisy_sphere(x, rng) + 30, BOUNDS, name="f")
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path, other, RandomSearch(), evaluations=600, workers=0)


def test_a_noisy_curve_fit_has_parameters():
    t = np.linspace(0, 1, 20)
    fit = ll.LeastSquaresProblem(lambda b, rng: (b[0] - 2) * t + rng.normal(0, 0.01, 20), x0=[1])
    results = ll.run(fit, evaluations=1000, workers=0)
    assert results.best.loss == pytest.approx(20 * 0.01**2, rel=0.3)
    assert results.parameters().value[0] == pytest.approx(2, abs=0.02)
