"""Test the progress publisher and the throttle."""

import types

import pytest

from lowlands.progress import throttle
from lowlands.progress.listener import ProgressListener
from lowlands.progress.publisher import ProgressPublisher
from lowlands.store.progress_file import Progress, ProgressHistory
from lowlands.utils.storage import Storage


class RecordingListener(ProgressListener):
    needs_progress = True

    def __init__(self, requests_stop=False):
        self.requests_stop = requests_stop
        self.record_times = []

    def on_progress(self, history):
        self.record_times = [record.seconds for record in history.records]
        return self.requests_stop


def make_progress(seconds):
    return Progress(seconds, 5.0, 10, 1.0, 0.5, 1, 2, 1.5, "", ())


def test_stop_request_does_not_skip_later_listeners():
    listeners = [RecordingListener(requests_stop=True), RecordingListener()]
    publisher = ProgressPublisher(listeners, ProgressHistory())
    publisher.report_progress(lambda: make_progress(1))
    assert publisher.is_stop_requested
    assert listeners[1].record_times == [1]


def test_progress_is_not_measured_if_no_listener_needs_it():
    publisher = ProgressPublisher.from_listener(ProgressListener(), None)
    publisher.report_progress(lambda: pytest.fail("progress was measured"))
    assert not publisher.is_due()


def test_resumed_session_continues_the_history_of_the_progress_file(tmp_path):
    for seconds in (1, 2):
        listener = RecordingListener()
        publisher = ProgressPublisher.from_listener(listener, Storage(tmp_path))
        publisher.report_progress(lambda seconds=seconds: make_progress(seconds))
    assert listener.record_times == [1, 2]


def test_preparation_step_is_written_to_the_progress_file(tmp_path):
    ProgressPublisher.from_listener(ProgressListener(), Storage(tmp_path)).report_step("Starting")
    assert ProgressHistory.read_file(Storage(tmp_path)).step == "Starting"


@pytest.mark.parametrize(("update_seconds", "due_time"), [(0, 2), (1, throttle.BACKOFF_FACTOR)])
def test_throttle_waits_longer_after_a_slow_update(monkeypatch, update_seconds, due_time):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(throttle, "time", clock)
    timer = throttle.Throttle()
    timer.postpone(2, update_seconds)
    clock.monotonic = lambda: due_time - 0.5
    assert not timer.is_due()
    clock.monotonic = lambda: due_time
    assert timer.is_due()
