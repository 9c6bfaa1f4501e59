import numpy as np
import pytest

import lowlands as ll
from helpers.problems import make_friedman_problem

NO_VARIATION_SETTINGS = {
    "population": 4,
    "mutation_probability": 0,
    "crossover_probability": 0,
    "polish": False,
}


def run_with_seeded_elite(topology, **settings):
    """Run islands without variation, with the optimum seeded on island 0."""
    problem = ll.FunctionProblem(lambda x: float(x @ x) + 1, bounds=[(-9, 9)] * 6)
    strategy = ll.Islands.textbook(
        islands=5,
        topology=topology,
        interval=1,
        start_from=np.zeros(6),
        **NO_VARIATION_SETTINGS | settings,
    )
    return ll.run(problem, strategy, evaluations=60, workers=0)


def test_elite_migrates_one_island_per_epoch_on_a_ring():
    results = run_with_seeded_elite("ring")
    migrations = results.migrations.query("loss == 1 and accepted")
    assert migrations[["epoch", "source", "destination"]].to_numpy().tolist() == [
        [k, k, k + 1] for k in range(4)
    ]
    arrivals = results.generations.query("best_loss == 1").groupby("island").generation.min()
    assert list(arrivals) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("topology", "arrivals"),
    [
        ("full", {0: 0, 1: 1, 2: 1, 3: 1, 4: 1}),
        ("none", {0: 0}),
        ([(0, 3), (3, 1)], {0: 0, 3: 1, 1: 2}),
    ],
)
def test_elite_reaches_only_islands_connected_by_topology(topology, arrivals):
    reached = (
        run_with_seeded_elite(topology)
        .generations.query("best_loss == 1")
        .groupby("island")
        .generation.min()
    )
    assert reached.to_dict() == arrivals


def test_migrant_count_and_interval_are_respected():
    strategy = ll.Islands.textbook(
        islands=3, population=10, interval=4, migrants=2, replacement="random"
    )
    results = ll.run(make_friedman_problem(), strategy, evaluations=2000, workers=0)
    assert set(results.migrations.groupby("epoch").size()) == {6}
    epoch_count = results.migrations.epoch.nunique()
    assert 4 * epoch_count <= results.generations.generation.max() + 1 <= 4 * (epoch_count + 1)


def test_best_loss_is_monotone_only_with_elitism():
    def has_loss_increase(elites):
        strategy = ll.Islands.textbook(population=8, elites=elites, mutation_probability=1)
        return (
            ll.run(
                make_friedman_problem(), strategy, evaluations=2000, workers=0
            ).generations.best_loss.diff()
            > 0
        ).any()

    assert not has_loss_increase(1)
    assert has_loss_increase(0)


def test_custom_operators_grow_population_to_its_maximum():
    sizes = []

    def shrink_weights(weights, losses, context):
        sizes.append(len(weights))
        return weights[:1] * context.rng.random()

    problem = ll.FunctionProblem(lambda x: float(x @ x), bounds=[(-1, 1)] * 3)
    strategy = ll.Islands.textbook(
        max_population=7, operators=[shrink_weights], **NO_VARIATION_SETTINGS
    )
    assert ll.run(problem, strategy, evaluations=60, workers=0).best.loss < 1e-12
    assert sizes[:6] == [4, 5, 6, 7, 7, 7]


def test_best_individual_is_trained_only_below_train_below():
    strategy = ll.Islands.textbook(population=20, train_below=0.6, polish=False)
    results = ll.run(make_friedman_problem(), strategy, evaluations=5000, workers=0)
    losses = results.generations.best_loss
    assert set(results.descents.origin) == {"best"}
    assert losses[0] > 0.6
    assert not losses.between(results.descents.loss[0] * 1.001, 0.6).any()


def test_masked_connections_stay_zero_through_descents_and_the_polish():
    results = ll.run(
        make_friedman_problem((6,)),
        ll.Islands(masks=True, slopes=True),
        evaluations=1500,
        workers=0,
    )
    assert (results.best.weights == 0).any()
    assert results.best.loss < 0.3


def test_islands_of_different_kinds_exchange_migrants():
    strategy = ll.Islands(islands=3, kinds=[ll.Islands(), "annealing", {"kind": "hopping"}])
    results = ll.run(make_friedman_problem(), strategy, evaluations=40_000, workers=0)
    has_values = results.generations.groupby("island")[["diversity", "temperature"]].count() > 0
    assert has_values.to_numpy().tolist() == [[True, False], [False, True], [False, True]]
    assert results.migrations.query("destination == 1").accepted.any()
