"""The default search adds chains, and no subpopulation waits for the others."""

import numpy as np
import pytest

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import make_friedman_problem
from lowlands.experiments.manifest_metadata import check_same_experiment
from lowlands.strategies.algorithms import chain_growth
from lowlands.strategies.common.records import Log, Minimum
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.minima.synchronization import MinimaDeduplicator


@pytest.fixture
def _early_chain_growth(monkeypatch):
    monkeypatch.setattr(chain_growth, "GROWTH_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(chain_growth, "SECONDS_PER_NEW_CHAIN", 1e-4)
    monkeypatch.setattr(chain_growth, "GENERATIONS_PER_NEW_CHAIN", 1)


def run_search(strategy, evaluations=40_000, **settings):
    return ll.run(make_friedman_problem(), strategy, evaluations=evaluations, workers=0, **settings)


def test_short_run_keeps_initial_chain_count():
    assert run_search(ll.Hopping()).generations.island.nunique() == chain_growth.INITIAL_CHAIN_COUNT


@pytest.mark.usefixtures("_early_chain_growth")
def test_default_adds_chains_and_explicit_chain_count_is_fixed():
    results = run_search(ll.Hopping())
    assert results.generations.island.nunique() > 2 * chain_growth.INITIAL_CHAIN_COUNT
    assert (
        results.generations.query("island >= @chain_growth.INITIAL_CHAIN_COUNT").generation.min()
        > 0
    )
    assert not results.generations.duplicated(["island", "generation"]).any()
    assert run_search(ll.Hopping(chains=3)).generations.island.nunique() == 3


@pytest.mark.usefixtures("_early_chain_growth")
@pytest.mark.slow
def test_extended_run_with_added_chains_equals_uninterrupted_run(tmp_path):
    run_search(ll.Hopping(), 25_000, out=tmp_path)
    assert_same_tables(ll.resume(tmp_path, evaluations=40_000, workers=0), run_search(ll.Hopping()))


@pytest.mark.parametrize(
    ("strategy", "should_wait"),
    [(ll.Hopping(), False), (ll.Islands(), False), (ll.Islands(interval=2), True)],
)
def test_subpopulation_waits_only_under_synchronous_migration(strategy, should_wait):
    state = strategy.start(make_friedman_problem().objective)
    first_task, *_ = iter(lambda: strategy.plan(state, 10), None)
    first_task.subpopulation.set_point(np.zeros(3), 1.0)
    strategy.absorb(state, first_task.subpopulation, np.random.default_rng(0), Log())
    assert (strategy.plan(state, 10) is None) == should_wait


def test_only_legacy_chain_count_of_four_matches_the_default():
    def describe_experiment(chains):
        strategy = {"name": "hopping", "settings": {"kind": "hopping", "chains": chains}}
        return {"settings": {"repeats": 1, "seed": 0}, "problems": [], "strategies": [strategy]}

    check_same_experiment(describe_experiment(4), describe_experiment(None))
    with pytest.raises(ll.LowlandsError, match="chains was 5 and is None"):
        check_same_experiment(describe_experiment(5), describe_experiment(None))


def test_minima_are_deduplicated_when_tasks_see_a_truncated_index(monkeypatch):
    strategy = ll.Restarts(starts=60, stop_near_known=False)
    expected = run_search(strategy).minima
    monkeypatch.setattr(ll.Restarts, "max_known_minima", 1)
    assert len(expected) > 2
    assert list(run_search(strategy).minima.hits) == list(expected.hits)


def test_incremental_and_one_shot_deduplication_agree():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(12, 2))
    minima_by_run = [
        [Minimum(1.0 + k % 5, 0, points[k]) for k in rng.permutation(12)[:8]] for _ in range(3)
    ]

    def find_representatives(chunk_size):
        deduplicator = MinimaDeduplicator(DistanceMetric(np.asarray), 3)
        for start in range(0, 8, chunk_size):
            deduplicator.add_minima(
                [minima[start : start + chunk_size] for minima in minima_by_run]
            )
        keys = list(
            zip(deduplicator.run_indices.tolist(), deduplicator.positions.tolist(), strict=True)
        )
        return {
            key: keys[first]
            for key, first in zip(keys, deduplicator.canonical_indices, strict=True)
        }

    distinct = {minimum.weights.tobytes() for minima in minima_by_run for minimum in minima}
    assert len(set(find_representatives(8).values())) == len(distinct)
    assert find_representatives(1) == find_representatives(3) == find_representatives(8)
