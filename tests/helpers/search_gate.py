"""Pause a search in another process, so that a test can interrupt it without a large budget."""

import math
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class SearchGate:
    """An evaluation count, stored at `path`, above which a driver commits and waits.

    The driver continues when the limit is raised, or when it receives a stop signal.
    """

    path: Path

    def set_limit(self, evaluations=math.inf):
        temporary_path = self.path.with_suffix(".tmp")
        temporary_path.write_text(str(evaluations))
        temporary_path.replace(self.path)

    def read_limit(self):
        return float(self.path.read_text())

    def install_in_driver(self):
        """Make every search in this process observe the limit."""
        from lowlands.driver.session import Session

        commit_if_due = Session._commit_if_due

        def commit_and_wait(session):
            commit_if_due(session)
            evaluations = sum(run.totals.evaluations for run in session.runs)
            if evaluations > self.read_limit():
                session._commit_results("running")
            while evaluations > self.read_limit() and not session.scheduler.stop_signal:
                time.sleep(0.02)

        Session._commit_if_due = commit_and_wait
