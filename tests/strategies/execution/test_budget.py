"""Test `EvaluationBudget`."""

import pytest

from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.budget import EvaluationBudget


def test_fractional_charge_is_rounded_up():
    budget = EvaluationBudget(10)
    budget.charge_evaluations(2.1)
    assert (budget.evaluation_count, budget.remaining_evaluations) == (3, 7)


def test_charge_over_the_limit_terminates_the_task_and_is_not_counted():
    budget = EvaluationBudget(10)
    budget.charge_evaluations(10)
    with pytest.raises(TaskTerminated) as raised:
        budget.charge_evaluations(1)
    assert raised.value.stop_reason is StopReason.EVALUATIONS
    assert budget.evaluation_count == 10


def test_affordable_calls_depend_on_the_loss_cost():
    budget = EvaluationBudget(10, loss_cost=2)
    assert [budget.can_afford_calls(count) for count in (5, 6)] == [True, False]


@pytest.mark.parametrize(("fractional", "expected"), [(3.2, 4), (3 + 1e-9, 3), (10.5, 10)])
def test_fractional_count_is_rounded_up_to_at_most_the_limit(fractional, expected):
    budget = EvaluationBudget(10)
    budget.set_fractional_count(fractional)
    assert budget.evaluation_count == expected


def test_cap_applies_only_inside_its_block():
    budget = EvaluationBudget(10)
    budget.charge_evaluations(2)
    with budget.limit_evaluations(3):
        assert budget.remaining_evaluations == 3
        assert budget.is_stopped_by_cap(StopReason.EVALUATIONS)
        assert not budget.is_stopped_by_cap(StopReason.SECONDS)
    assert budget.remaining_evaluations == 8
    assert not budget.is_stopped_by_cap(StopReason.EVALUATIONS)


def test_cap_above_the_limit_has_no_effect():
    budget = EvaluationBudget(10)
    with budget.limit_evaluations(11):
        budget.exhaust_cap()
        assert budget.remaining_evaluations == 10
        assert not budget.is_stopped_by_cap(StopReason.EVALUATIONS)


def test_exhausting_a_cap_leaves_the_rest_of_the_budget():
    budget = EvaluationBudget(10)
    with budget.limit_evaluations(5):
        budget.exhaust_cap()
        assert budget.remaining_evaluations == 0
    assert budget.remaining_evaluations == 10
