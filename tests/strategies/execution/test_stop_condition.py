"""Test `StopCondition` with a simulated clock."""

import types

import numpy as np
import pytest

from lowlands.strategies.common.stop_reason import StopReason
from lowlands.strategies.execution.budget import TaskLimits, is_never_cancelled
from lowlands.strategies.execution.replay import ReplayLog
from lowlands.strategies.execution.stop_condition import HANG_TIMEOUT_SECONDS, StopCondition


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("lowlands.strategies.common.clock.get_time", lambda: clock.seconds)
    return clock


def test_task_times_out_after_max_seconds(clock):
    condition = StopCondition(TaskLimits(1, max_seconds=1), is_never_cancelled, ReplayLog())
    assert condition.poll_reason() is None
    clock.seconds = 1.1
    assert condition.poll_reason() is StopReason.SECONDS


def test_first_stop_reason_is_kept(clock):
    condition = StopCondition(TaskLimits(1, max_seconds=1), lambda: True, ReplayLog())
    assert condition.poll_reason() is StopReason.INTERRUPTED
    clock.seconds = 1.1
    assert condition.poll_reason() is StopReason.INTERRUPTED


def test_task_does_not_stop_during_replay():
    condition = StopCondition(TaskLimits(1), lambda: True, ReplayLog([(0, np.zeros(1))]))
    assert condition.poll_reason() is None


def test_task_pauses_only_after_new_work_and_where_it_may(clock):
    replay_log = ReplayLog()
    condition = StopCondition(TaskLimits(1, pause_after_seconds=1), is_never_cancelled, replay_log)
    clock.seconds = 1.1
    assert condition.poll_reason() is None
    replay_log.evaluate_or_replay(np.square, np.ones(1))
    assert condition.poll_reason(may_pause=False) is None
    assert condition.poll_reason() is StopReason.PAUSED


@pytest.mark.parametrize(
    ("max_seconds", "evaluation_seconds", "expected"),
    [(1, 0, StopReason.SECONDS), (100, 0, None), (1, HANG_TIMEOUT_SECONDS, None)],
)
def test_task_is_hung_only_if_timed_out_and_slower_than_expected(
    clock, max_seconds, evaluation_seconds, expected
):
    limits = TaskLimits(1, max_seconds=max_seconds)
    condition = StopCondition(limits, is_never_cancelled, ReplayLog(), evaluation_seconds)
    clock.seconds = 2 * HANG_TIMEOUT_SECONDS
    assert condition.get_hang_reason() is expected
