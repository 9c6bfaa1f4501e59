import math

import numpy as np
import pytest

from lowlands.strategies.common.errors import InvalidObjectiveError
from lowlands.strategies.objectives.black_box.evaluation import Evaluation, reduce_batch


def test_residuals_give_their_sum_of_squares():
    assert Evaluation.from_values(np.array([3.0, 4.0]), has_residuals=True) == Evaluation(25.0)


@pytest.mark.parametrize("loss", [math.nan, math.inf, -math.inf])
def test_non_finite_loss_is_a_failure(loss):
    evaluation = Evaluation.from_values(np.array([loss]), has_residuals=False)
    assert "NaN, infinity or a masked value" in evaluation.error_message


def test_failure_lists_the_first_non_finite_residuals():
    evaluation = Evaluation.from_values(np.array([1.0] + [math.nan] * 6), has_residuals=True)
    assert evaluation.error_message.startswith("6 of the 7 residuals")
    assert "(at 1, 2, 3, 4, 5, ...)" in evaluation.error_message


def test_exception_gives_its_message_and_stack_trace():
    with pytest.raises(ValueError, match="could not convert") as caught:
        float("x")
    evaluation = Evaluation.from_exception(caught.value)
    assert math.isnan(evaluation.loss)
    assert evaluation.error_message == "ValueError: could not convert string to float: 'x'"
    assert 'float("x")' in evaluation.stack_trace


def test_unprintable_exception_gives_its_type_name():
    class UnprintableError(Exception):
        def __str__(self):
            raise TypeError

    assert Evaluation.from_exception(UnprintableError()).error_message == "UnprintableError"


def test_invalid_objective_error_propagates():
    with pytest.raises(InvalidObjectiveError, match="wrong shape"):
        Evaluation.from_exception(InvalidObjectiveError("wrong shape"))


@pytest.mark.parametrize(("has_residuals", "column_count"), [(False, 1), (True, 3)])
def test_batch_gives_the_loss_of_each_row_and_the_last_failure(has_residuals, column_count):
    values = np.random.default_rng(0).normal(size=(5, column_count))
    values[1, 0] = values[3, -1] = math.inf
    expected = [Evaluation.from_values(row, has_residuals) for row in values]
    losses, failure = reduce_batch(values, has_residuals)
    assert losses.tolist() == [evaluation.loss for evaluation in expected]
    assert failure == expected[3]
