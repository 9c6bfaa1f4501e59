"""Tests of budgets, resuming, determinism and the minima table for batched searches.

Without a GPU the batches run on `CpuBackend`, since these searches would take hours in the
interpreter. `test_end_to_end.py` has short searches on the real kernels.
"""

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.executors import make_shuffling_executor
from helpers.gpu import CpuBackend
from helpers.problems import make_friedman_problem
from lowlands.driver import session, startup
from lowlands.strategies.algorithms import restarts
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.gpu import planning
from lowlands.strategies.objectives.mlp.gpu_objective import GpuNetworkObjective

STRATEGIES = {
    "restarts": ll.Restarts(),
    "race": ll.Restarts(race=3, local="lbfgs"),
    "islands": ll.Islands(islands=2),
    "masks": ll.Islands(islands=1, masks=True, slopes=True, family=3),
    "hopping": ll.Hopping(chains=2),
    "population": ll.PopulationHopping(population=8),
}
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
LANE_COUNT = 8


@pytest.fixture(autouse=True)
def batch_sizes(monkeypatch):
    """Give every problem LANE_COUNT lanes, and return the sizes of the batches that are run."""
    sizes = []
    get_backend = GpuNetworkObjective.get_backend

    class RecordingBackend:
        def __init__(self, objective):
            is_real = not planning.is_interpreted()
            self.backend = get_backend(objective) if is_real else CpuBackend(objective)
            self.compile_kernels = self.backend.compile_kernels

        def run_batch(self, starts, *arguments):
            sizes.append(len(starts))
            return self.backend.run_batch(starts, *arguments)

    def plan_batches(size, _seconds, searches_in_float32):
        return planning.BatchTraits(LANE_COUNT, 4 * LANE_COUNT, 1e-6, True, searches_in_float32)

    monkeypatch.setattr(planning, "plan_batches", plan_batches)
    monkeypatch.setattr(
        GpuNetworkObjective,
        "get_backend",
        lambda problem_objective: RecordingBackend(problem_objective),
    )
    return sizes


def create_problem():
    return make_friedman_problem(device="cuda")


def run_search(strategy, **settings):
    return ll.run(create_problem(), strategy, workers=0, **settings)


@every_strategy
@pytest.mark.parametrize("budget", [3, 47, 1001, 12_345])
@pytest.mark.slow
def test_budget_is_respected_and_stored_losses_match_weights(strategy, budget):
    results = run_search(strategy, evaluations=budget)
    on_cpu = make_friedman_problem()
    assert 0.9 * budget - 30 <= results.runs.evaluations[0] <= budget
    assert results.descents.evaluations.sum() <= results.runs.evaluations[0]
    assert results.best.loss == results.history.best_loss.iloc[-1]
    assert results.best.loss == pytest.approx(on_cpu.loss(results.best.weights), rel=1e-13)
    assert results.best.loss <= results.descents.loss.min()
    for row in results.minima.itertuples():
        assert row.loss == pytest.approx(on_cpu.loss(results.weights(row.minimum)), rel=1e-13)


@every_strategy
def test_batches_grow_until_they_fill_the_lanes(strategy, batch_sizes):
    run_search(strategy, evaluations=40_000)
    assert max(batch_sizes) >= LANE_COUNT


@every_strategy
def test_tables_do_not_depend_on_task_completion_order(strategy, monkeypatch):
    expected = run_search(strategy, evaluations=30_000)
    monkeypatch.setattr(startup, "InProcessExecutor", make_shuffling_executor(5, seed=1))
    assert_same_tables(run_search(strategy, evaluations=30_000), expected)


@every_strategy
@pytest.mark.slow
def test_extended_run_equals_uninterrupted_run(strategy, tmp_path):
    run_search(strategy, evaluations=9000, out=tmp_path)
    extended = ll.resume(tmp_path, evaluations=30_000, workers=0)
    assert_same_tables(extended, run_search(strategy, evaluations=30_000))


@every_strategy
@pytest.mark.slow
def test_checkpointing_at_every_opportunity_does_not_change_tables(strategy, monkeypatch):
    expected = run_search(strategy, evaluations=6000)
    monkeypatch.setattr("lowlands.driver.run.PAUSE_TIMEOUT_SECONDS", -1)
    assert_same_tables(run_search(strategy, evaluations=6000), expected)


@pytest.mark.parametrize("poll_count", [5, 30])
def test_a_run_stopped_inside_a_batch_resumes_to_the_same_tables(poll_count, tmp_path, monkeypatch):
    expected = run_search(ll.Restarts(starts=60))
    polls = iter(range(poll_count, -(10**9), -1))
    with monkeypatch.context() as patch:
        patch.setattr("lowlands.strategies.execution.evaluator.MIN_SECONDS_TO_CHECKPOINT", 0)
        patch.setattr(session.Scheduler, "_is_stopping", property(lambda _: next(polls) <= 0))
        run_search(ll.Restarts(starts=60), out=tmp_path)
    assert ll.load(tmp_path).runs.stop_reason[0] == "interrupted"
    assert 0 < len(ll.load(tmp_path).descents) < 60
    assert_same_tables(ll.resume(tmp_path, workers=0), expected)


def test_a_target_ends_the_run_at_the_descent_that_reaches_it():
    losses = run_search(ll.Restarts(starts=40, polish=False)).descents.loss
    target = losses.min() * (1 + 1e-4)
    results = run_search(ll.Restarts(), target_loss=target)
    assert results.runs.stop_reason[0] == "target_loss"
    assert len(results.descents) == np.flatnonzero(losses <= target)[0] + 1


@pytest.mark.parametrize("stop_near_known", [True, False])
@pytest.mark.slow
def test_restarts_list_cpu_minima_with_hit_counts(stop_near_known):
    strategy = ll.Restarts(starts=100, stop_near_known=stop_near_known, polish=False)
    results = run_search(strategy)
    expected = ll.run(
        make_friedman_problem(), strategy.replace(starts=400), workers=0
    ).minima.loss.to_numpy()
    minima, descents = results.minima, results.descents
    assert np.abs(minima.loss.to_numpy()[:3, None] / expected - 1).min(1).max() < 1e-8
    assert (np.diff(minima.loss) > 1e-8).all()
    assert (results.curvature(len(minima)).lowest_eigenvalue > 0).all()
    assert minima.hits.sum() == descents.minimum.notna().sum() > 90
    assert ("near_known" in set(descents.outcome)) == stop_near_known
    hits = descents.dropna(subset="minimum")
    np.testing.assert_allclose(hits.loss, minima.loss[hits.minimum.astype(int)], rtol=3e-5)


def test_a_saddle_in_a_batch_is_not_listed():
    problem = make_friedman_problem(holdout=0, device="cuda")
    starts = problem.objective.draw(np.random.default_rng(0), 3)
    starts[2] = 0
    results = ll.run(problem, ll.Restarts(starts=3, start_from=starts), workers=0)
    assert results.descents.outcome[2] == "saddle"
    assert (results.minima.loss < 0.9).all()


def test_untested_end_points_are_unlisted_and_count_as_new_in_coverage(monkeypatch):
    monkeypatch.setattr(restarts, "MAX_TESTS", 2)
    results = ll.run(
        make_friedman_problem((6,), 1e-4, device="cuda"), ll.Restarts(starts=41), workers=0
    )
    descents = results.descents.query("origin == 'start'")
    untested = descents[descents.outcome == "untested"]
    assert len(untested) > 10
    assert untested.minimum.isna().all()
    assert results.coverage().chance_of_new[0] >= len(untested) / 41
    assert results.minima.loss[0] <= descents.loss.min()


def test_successive_halving_halves_each_group_at_each_stage():
    descents = run_search(ll.Restarts(starts=24, race=4, polish=False)).descents
    assert descents.origin.value_counts().to_dict() == {"start": 24, "race": 12 + 6}


def test_the_default_is_population_hopping_with_a_budget_for_a_gpu(monkeypatch):
    monkeypatch.setattr("lowlands.experiments.experiment.DEFAULT_SECONDS", 0.02)
    runs = ll.run(create_problem(), workers=0).runs
    assert runs.strategy[0] == "population"
    assert 18_000 <= runs.evaluations[0] <= 20_000


@pytest.mark.parametrize("strategy", [ll.Annealing(), ll.Restarts(local="adam"), ll.CMA()])
def test_unbatched_optimisers_match_cpu_results(strategy):
    actual = run_search(strategy, evaluations=3000)
    assert (
        actual.best.loss
        == ll.run(make_friedman_problem(), strategy, evaluations=3000, workers=0).best.loss
    )


def test_connect_on_gpu_results_needs_no_gpu(monkeypatch):
    results = run_search(ll.Restarts(starts=30))
    monkeypatch.setattr("lowlands.driver.startup.check_gpu", pytest.fail)
    assert len(results.connect(3, evaluations=20_000, workers=0).saddles) > 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"starts": np.zeros((3, 5))}, r"starts must have the shape \(k, 22\), got \(3, 5\)"),
        ({"starts": np.zeros(22)}, r"starts must have the shape \(k, 22\), got \(22,\)"),
        ({"optimiser": "bfgs"}, "optimiser must be an ll.Optimiser, got 'bfgs'"),
        ({"origins": ["start"] * 6}, "one for each of the 3 starts, got 6"),
        ({"pinned": np.zeros(22)}, r"pinned must have the shape \(3, 22\)"),
    ],
)
def test_descend_batch_errors_name_the_invalid_argument(device, changes, message):
    context = ll.Context(
        make_friedman_problem(device=device).objective, np.random.default_rng(0), TaskLimits(1000)
    )
    arguments = {"starts": np.zeros((3, 22)), "optimiser": ll.Optimiser(), "origins": "start"}
    with pytest.raises(ll.LowlandsError, match=message):
        context.descend_batch(**arguments | changes)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("scale", [1e7, 1e10, 1e13, 1e15, 1e30])
def test_huge_starting_weights_give_no_false_minimum(device, scale):
    problem = make_friedman_problem((1,), device=device)
    starts = scale * problem.objective.draw(np.random.default_rng(0), 4)
    results = ll.run(problem, ll.Restarts(starts=8, start_from=starts), workers=0)
    assert results.minima.loss.max() < 2
