"""Checkpointing a task, and resuming it on any worker by replay.

A task is a pure function of its request and of the objective's results. So a checkpoint is only the
log of results so far, the last of which may be a descent in progress. To resume, the task reruns
from its start, and receives the logged results at no cost. This is transparent to strategies.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from lowlands.strategies import SOURCE_DIRECTORY
from lowlands.strategies.common.record_registry import register_record

# A task with more entries consists of small steps, which cost as much to replay as to compute.
MAX_REPLAY_ENTRIES = 5000


@register_record(
    "task.pause",
    stored_names={"source_hash": "engine", "entries": "answers", "evaluation_budget": "allowance"},
)
@dataclass
class TaskCheckpoint:
    """The progress of a paused task. Only identical source code can replay its entries."""

    source_hash: str
    entries: list[tuple[int, Any]]  # (request checksum, result in built-in containers)
    history: list[tuple[int, float, float]]
    evaluations: int
    evaluation_budget: int  # under which the task ran
    cpu_seconds: float
    wall_seconds: float

    def is_valid_for(self, evaluation_budget: int) -> bool:
        """Return whether a task with `evaluation_budget` would have reached this checkpoint."""
        # A float32 descent reserves one evaluation, and fractional evaluations round up.
        fits_budget = (
            self.evaluation_budget <= evaluation_budget or self.evaluations + 2 <= evaluation_budget
        )
        return fits_budget and self.source_hash == compute_source_hash()

    def record_losses(
        self, indices: np.ndarray, losses: np.ndarray, cpu_seconds: float, wall_seconds: float
    ) -> None:
        """Store the `losses` that another worker computed for the paused task, and their time.

        `indices` are their positions in the last entry, where NaN marks a missing loss.
        """
        request_checksum, entry = self.entries[-1]
        entry = entry.copy()  # an array from a worker may be read-only
        entry[indices] = losses
        self.entries[-1] = request_checksum, entry
        self.cpu_seconds += cpu_seconds
        self.wall_seconds += wall_seconds


@cache
def compute_source_hash() -> str:
    """Hash the source code that issues the requests and defines the format of the results."""
    digest = hashlib.sha256()
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class ReplayMismatch(BaseException):
    """A replayed task made a request that differs from the log, as on another CPU type."""


class UnfinishedEntry:
    """The result of replaying an entry whose computation stopped midway, and must continue."""


class ReplayLog:
    """The logged results of one task: the checkpoint's `entries` to replay, then new ones.

    Attributes:
        entries: (request checksum, entry) pairs, in the order of the requests.
        is_complete: Whether every result has been logged, so that a checkpoint is possible.
        is_replaying: Whether entries remain to be replayed.
    """

    def __init__(self, entries: Sequence[tuple[int, Any]] = ()) -> None:
        self.entries = list(entries)
        self.is_complete = True
        self.is_replaying = bool(entries)
        self._replayed_count = 0
        self._has_new_request = False  # that was not replayed

    @property
    def has_progressed(self) -> bool:
        """Whether a checkpoint now would contain more work than the previous one."""
        return self.is_complete and self._has_new_request

    @property
    def has_capacity(self) -> bool:
        """Whether the log can store another entry."""
        return self.is_complete and len(self.entries) < MAX_REPLAY_ENTRIES

    def serve_request[Result](
        self,
        request_checksum: int,
        replay: Callable[[Any], Result | UnfinishedEntry],
        compute: Callable[[Any], tuple[Result, Any]],
    ) -> Result:
        """Return the result of the task's next request, from the log or else by computing it.

        Args:
            request_checksum: Identifies the request.
            replay: Converts a logged entry to its result, or returns an `UnfinishedEntry`.
            compute: Takes the unfinished entry to continue from, or None. Returns the result, and
                the entry to log or None. Nothing may mutate an entry once it is logged.

        Raises:
            ReplayMismatch: If the next entry belongs to another request.
        """
        unfinished_entry = None
        if self.is_replaying:
            entry = self._read_entry(request_checksum)
            replayed = replay(entry)
            if not isinstance(replayed, UnfinishedEntry):
                return replayed
            unfinished_entry = entry
            del self.entries[self._replayed_count - 1 :]
            self.is_replaying = False
        self._has_new_request = True
        result, entry = compute(unfinished_entry)
        if entry is not None:
            if len(self.entries) < MAX_REPLAY_ENTRIES:
                self.entries.append((request_checksum, entry))
            else:
                self.is_complete = False
        return result

    def evaluate_or_replay(
        self, evaluate: Callable[[np.ndarray], np.ndarray], points: np.ndarray
    ) -> np.ndarray:
        """Return `evaluate(points)` or its logged result, for a request that cannot stop midway."""

        def compute(_: None) -> tuple[np.ndarray, np.ndarray]:
            result = evaluate(points)
            return result, result.copy()

        return self.serve_request(compute_checksum(points), np.array, compute)

    def _read_entry(self, request_checksum: int) -> Any:
        recorded_checksum, entry = self.entries[self._replayed_count]
        if recorded_checksum != request_checksum:
            raise ReplayMismatch
        self._replayed_count += 1
        self.is_replaying = self._replayed_count < len(self.entries)
        return entry


def compute_checksum(*arrays: np.ndarray) -> int:
    """Return the CRC-32 of `arrays`, which identifies a request."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return crc
