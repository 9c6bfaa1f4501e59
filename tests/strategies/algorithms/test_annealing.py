import itertools

import numpy as np
import pytest

import lowlands as ll
from helpers.problems import make_friedman_problem
from lowlands.strategies.algorithms.annealing import AnnealingChain, run_metropolis_walk
from lowlands.strategies.algorithms.island_model import IslandModelState
from lowlands.strategies.common.records import Log
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context


def run_walk(function, optimiser, temperature, jac=None, bias=1.0):
    problem = ll.FunctionProblem(function, x0=[1.0], jac=jac)
    context = Context(problem.objective, np.random.default_rng(0), TaskLimits(10**7))
    return run_metropolis_walk(context, np.ones(1), optimiser, temperature, bias)


@pytest.mark.parametrize(("loss_increase", "temperature"), [(0.5, 1), (2, 1), (2, 8), (-1, 1)])
@pytest.mark.slow
def test_loss_increase_is_accepted_with_boltzmann_probability(loss_increase, temperature):
    problem = ll.FunctionProblem(lambda x: 0.0 if x[0] == 1 else loss_increase, x0=[1.0])
    context = Context(problem.objective, np.random.default_rng(0), TaskLimits(10**7))
    walks = [
        run_metropolis_walk(context, np.ones(1), ll.Optimiser("walk", 1), temperature)
        for _ in range(4000)
    ]
    expected = min(1, np.exp(-loss_increase / temperature))
    assert np.mean([w.acceptance_rate for w in walks]) == pytest.approx(expected, abs=0.025)


def test_mean_loss_on_quadratic_is_half_the_temperature():
    result = run_walk(lambda x: x[0] ** 2, ll.Optimiser("walk", 40_000, 1.0), 0.3)
    assert result.mean_loss == pytest.approx(0.15, rel=0.06)


@pytest.mark.parametrize("temperature", [0.5, 1e-300])
def test_guided_moves_follow_the_step_formula_without_overflow(temperature):
    visited = []

    def compute_loss(x):
        visited.append(x[0])
        return x[0] ** 2

    run_walk(
        compute_loss, ll.Optimiser("guided_walk", 3, 0.3), temperature, lambda x: 2 * x, bias=2.0
    )
    loss_decrease = 0.0
    for before, after in itertools.pairwise(visited):
        step_size = 0.3 / (1 + 2 * np.exp(-loss_decrease / temperature))
        assert after == pytest.approx(before - step_size * 2 * before)
        loss_decrease = before**2 - after**2
    assert len(visited) == 4


def test_failed_guided_move_reduces_next_step_size():
    visited = []
    run_walk(
        lambda x: visited.append(x[0]) or x[0] ** 2,
        ll.Optimiser("guided_walk", 2, 6),
        1e-9,
        lambda x: 2 * x,
    )
    assert visited == pytest.approx([1, -5, 1])


def test_schedule_cools_geometrically_descends_and_doubles_length():
    strategy = ll.Annealing.textbook(
        t_max=1, t_min=0.1, cooling=0.5, moves=500, iterations=1, polish=False
    )
    results = ll.run(
        make_friedman_problem(), strategy, evaluations=4 * 501 * (1 + 2) + 200, workers=0
    )
    assert list(results.generations.temperature) == [1, 0.5, 0.25, 0.125] * 2
    assert list(results.descents.origin) == ["annealed"] * 2


def test_automatic_temperature_range_adapts_to_loss_scale():
    for scale in (1e-6, 1e6):
        problem = ll.FunctionProblem(lambda x, s=scale: s * float(x @ x), bounds=[(-1, 1)] * 4)
        levels = ll.run(problem, ll.Annealing.textbook(), evaluations=2700, workers=0).generations
        assert levels.acceptance[:5].mean() > 0.6
        assert levels.mean_loss.iloc[-1] < 0.01 * levels.mean_loss[:10].mean()


def test_tempering_fixes_temperatures_and_swaps_by_metropolis_rule():
    strategy = ll.Annealing(tempering=True, chains=3, t_max=1, t_min=0.2, cooling=0.5)
    results = ll.run(make_friedman_problem(), strategy, evaluations=20_000, workers=0)
    temperatures = results.generations.groupby("island").temperature.unique()
    assert [list(chain_temperatures) for chain_temperatures in temperatures] == [[0.25], [0.5], [1]]
    assert set(zip(results.migrations.source, results.migrations.destination, strict=True)) == {
        (0, 1),
        (1, 0),
        (1, 2),
        (2, 1),
    }
    rng, log = np.random.default_rng(0), Log()
    for _ in range(4000):
        chains = [
            AnnealingChain(k, np.zeros((1, 1)), np.array([1.0 + k]), 0, 1, 0.5 + k / 2)
            for k in (0, 1)
        ]
        strategy.exchange_migrants(IslandModelState(chains), rng, log)
    assert np.mean([row.accepted for row in log.rows["migrations"]]) == pytest.approx(
        np.exp(-1), abs=0.025
    )
