"""Test the members of `Context` that give strategies the state of their task."""

import io
import re

import numpy as np
import pyarrow as pa
import pytest

import lowlands as ll
from lowlands.store.serialization import read_tree, write_tree
from lowlands.strategies import SOURCE_DIRECTORY
from lowlands.strategies.common.errors import TaskTerminated
from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context

POINTS = np.array([[2.0], [1.0], [3.0]])


def create_context(function=lambda x: x @ x, **arguments):
    objective = ll.FunctionProblem(function, [(-3, 3)]).objective
    return Context(objective, np.random.default_rng(0), TaskLimits(100), **arguments)


def test_best_point_is_the_lowest_evaluated():
    context = create_context()
    context.losses(POINTS)
    assert (context.best_point.loss, context.best_point.weights.tolist()) == (1, [1])


def test_detected_noise_does_not_change_is_noisy():
    rng = np.random.default_rng(0)
    context = create_context(lambda x: x @ x + rng.normal())
    assert context.detect_noise(POINTS[0], context.losses(POINTS)[0])
    assert (context.has_detected_noise, context.is_noisy) == (True, False)


def test_raise_if_stopped_terminates_a_cancelled_task():
    with pytest.raises(TaskTerminated) as raised:
        create_context(is_cancelled=lambda: True).raise_if_stopped()
    assert raised.value.stop_reason is StopReason.INTERRUPTED


def test_stop_reason_of_a_result_is_stored_as_a_plain_string():
    file = io.BytesIO()
    write_tree(create_context().finalize_result(StopReason.SECONDS).stop_reason, file)
    stored = read_tree(pa.py_buffer(file.getvalue()))
    assert (type(stored), stored) == (str, "seconds")


def test_no_workload_uses_the_evaluator_directly():
    paths = [path for path in SOURCE_DIRECTORY.glob("*/**/*.py") if path.parent.name != "execution"]
    assert paths
    assert [path for path in paths if re.search(r"context\.evaluator\b", path.read_text())] == []
