import numpy as np

import lowlands as ll
from helpers.problems import make_friedman_problem, make_xor_problem


def test_restarts_stop_on_starts_target_loss_and_seconds():
    def run_until_stopped(strategy, **budget):
        results = ll.run(make_xor_problem(), strategy, workers=0, **budget)
        return results.runs.stop_reason[0], results

    reason, results = run_until_stopped(ll.Restarts(starts=37))
    assert (reason, (results.descents.origin == "start").sum()) == ("starts", 37)
    reason, results = run_until_stopped(ll.Restarts(), target_loss=0.01)
    assert (reason, len(results.descents)) == ("target_loss", 1)
    assert results.best.loss <= 0.01
    assert run_until_stopped(ll.Restarts(), seconds=0.2)[0] == "seconds"


def test_a_sequential_start_sees_every_earlier_minimum():
    outcomes = ll.run(
        make_xor_problem(), ll.Restarts(starts=6, sequential=True), workers=0
    ).descents.outcome
    assert list(outcomes) == ["converged"] + ["near_known"] * 5


def test_textbook_preset_stops_near_unconverged_end_points():
    strategy = ll.Restarts.textbook(starts=20, polish=False)
    results = ll.run(make_friedman_problem((1,)), strategy.replace(iterations=150), workers=0)
    assert results.descents.outcome[0] == "limit"
    assert (results.descents.outcome == "near_known").sum() > 10


def test_optimiser_and_step_are_sampled_for_each_start():
    mixed = ll.Restarts(starts=20, local=["bfgs", "stochastic"], iterations=5, polish=False)
    assert 3 < ll.run(make_xor_problem(), mixed, workers=0).descents.gradient_norm.isna().sum() < 17
    steps = mixed.replace(local="momentum", step=(1e-4, 1e-2), start_from=np.full((20, 17), 0.3))
    assert ll.run(make_xor_problem(), steps, workers=0).descents.loss.nunique() == 20


def test_successive_halving_keeps_the_better_half_at_each_stage():
    descents = ll.run(
        make_friedman_problem((6,)), ll.Restarts(starts=8, race=8, stop_near_known=False), workers=0
    ).descents
    assert list(descents.origin) == ["start"] * 8 + ["race"] * (4 + 2 + 1)
    assert (np.sort(descents.loss[8:12]) <= np.sort(descents.loss[:8])[:4]).all()
    assert descents.outcome.iloc[-1] == "converged"
