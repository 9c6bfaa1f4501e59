"""Test `ReplayLog` and `TaskCheckpoint`."""

import numpy as np
import pytest

from lowlands.strategies.execution import replay
from lowlands.strategies.execution.replay import (
    ReplayLog,
    ReplayMismatch,
    TaskCheckpoint,
    UnfinishedEntry,
)

POINTS = np.array([2.0, 3.0])


def reject_call(_):
    pytest.fail("unexpected call")


def create_resumed_log():
    log = ReplayLog()
    log.evaluate_or_replay(np.square, POINTS)[:] = 0  # the caller owns the result
    return ReplayLog(log.entries)


def test_logged_result_is_replayed_without_computing():
    log = create_resumed_log()
    assert log.evaluate_or_replay(reject_call, POINTS).tolist() == [4, 9]
    assert not log.is_replaying
    assert not log.has_progressed


def test_mutating_a_replayed_result_does_not_change_the_log():
    log = create_resumed_log()
    log.evaluate_or_replay(reject_call, POINTS)[:] = 0
    assert log.entries[0][1].tolist() == [4, 9]


def test_different_request_raises_a_mismatch():
    with pytest.raises(ReplayMismatch):
        create_resumed_log().evaluate_or_replay(reject_call, -POINTS)


def test_unfinished_entry_is_continued_and_replaced():
    log = ReplayLog([(7, [1])])
    result = log.serve_request(7, lambda _: UnfinishedEntry(), lambda entry: ("end", [*entry, 2]))
    assert (result, log.entries) == ("end", [(7, [1, 2])])
    assert log.has_progressed


def test_request_without_an_entry_is_not_logged():
    log = ReplayLog()
    assert log.serve_request(7, reject_call, lambda _: ("end", None)) == "end"
    assert log.entries == []


def test_log_becomes_incomplete_beyond_its_capacity(monkeypatch):
    monkeypatch.setattr(replay, "MAX_REPLAY_ENTRIES", 1)
    log = ReplayLog()
    log.evaluate_or_replay(np.square, POINTS)
    assert (log.is_complete, log.has_capacity) == (True, False)
    log.evaluate_or_replay(np.square, POINTS)
    assert (log.is_complete, len(log.entries)) == (False, 1)


def test_checkpoint_records_distributed_losses_in_a_read_only_entry():
    entry = np.array([1.0, np.nan, np.nan])
    entry.flags.writeable = False
    checkpoint = TaskCheckpoint("", [(7, entry)], [], 1, 10, cpu_seconds=1.0, wall_seconds=2.0)
    checkpoint.record_losses(np.array([2]), np.array([5.0]), cpu_seconds=0.5, wall_seconds=1.0)
    np.testing.assert_array_equal(checkpoint.entries[0][1], [1, np.nan, 5])
    assert (checkpoint.cpu_seconds, checkpoint.wall_seconds) == (1.5, 3.0)
