"""Test the cache of a fit's initial state."""

from unittest.mock import Mock

import pytest

import lowlands as ll
from helpers.problems import make_friedman_frame
from lowlands.problems.ensemble_fit import FitProblem
from lowlands.settings import FitSettings
from lowlands.strategies.ensembling import workload


@pytest.fixture
def objective():
    problem = ll.NetworkProblem.from_table(make_friedman_frame(60), "y", hidden=())
    return FitProblem.from_problem(problem, FitSettings()).objective


def test_model_specs_are_built_once_even_if_the_sampler_cache_is_cleared(objective, monkeypatch):
    build_model_specs = Mock(wraps=workload.build_model_specs)
    monkeypatch.setattr(workload, "build_model_specs", build_model_specs)
    workload.FitWorkload().get_default_budget(objective)
    objective.thread_cache.clear()
    workload.FitWorkload().start(objective)
    assert build_model_specs.call_count == 1


def test_changing_a_started_state_does_not_affect_the_next_one(objective):
    workload.FitWorkload().start(objective).chains.clear()
    assert workload.FitWorkload().start(objective).chains


def test_other_settings_get_their_own_initial_state(objective):
    short_state = workload.FitWorkload(planned_seconds=5).start(objective)
    long_state = workload.FitWorkload(planned_seconds=50).start(objective)
    assert short_state.schedule.total_seconds < long_state.schedule.total_seconds
