"""The driver's handle to the process that hosts a local Ray instance, `local_head.py`."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time

import psutil

from lowlands.cluster import local_head
from lowlands.cluster.local_head import FAILURE_PREFIX, STATUS_PREFIX
from lowlands.strategies.common.errors import LowlandsError

# Ray's sockets are below this directory, and socket paths have a length limit.
MAX_TEMP_PATH_BYTES = 40
START_TIMEOUT_SECONDS = 180  # start-up takes 4 s, but far longer from a cold network file system
STOP_TIMEOUT_SECONDS = 10  # shutdown takes 0.3 s


def _create_temp_directory() -> str:
    """Create a directory whose path is short enough for Ray's sockets."""
    root = tempfile.gettempdir()
    is_short = root.isascii() and len(root) + len("/ll-12345678") <= MAX_TEMP_PATH_BYTES
    return tempfile.mkdtemp(prefix="ll-", dir=root if is_short or os.name == "nt" else "/tmp")


def _build_environment(overrides: dict[str, str]) -> dict[str, str]:
    environment = os.environ | overrides
    environment.pop("RAY_ADDRESS", None)
    # The head process has a different working directory.
    if python_path := environment.get("PYTHONPATH"):
        absolute_paths = map(os.path.abspath, python_path.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(absolute_paths)
    return environment


class HeadProcess:
    """A local Ray instance with `cpu_count` CPUs and `env_vars`, which starts in the background."""

    def __init__(self, cpu_count: int, env_vars: dict[str, str]) -> None:
        temp_directory = _create_temp_directory()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", local_head.__name__, str(cpu_count), temp_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_build_environment(env_vars),
            cwd=temp_directory,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._address: str | None = None
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()  # read until `_address` is set
        threading.Thread(target=self._read_output, daemon=True).start()

    def _read_output(self) -> None:
        """Queue the head's start-up message, and finally its last line of output.

        Reading continues after start-up, so that the pipe never fills.
        """
        line = ""
        for line in self._process.stdout or ():
            if line.startswith(STATUS_PREFIX):
                self._messages.put(line.removeprefix(STATUS_PREFIX).strip())
        self._messages.put(FAILURE_PREFIX + line.strip())

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited."""
        return self._process.poll() is None

    @property
    def has_responded(self) -> bool:
        """Whether the head has reported its address or a failure."""
        return self._address is not None or not self._messages.empty()

    def wait_for_address(self) -> str:
        """Return the head's address. If start-up fails, stop the head and raise LowlandsError."""
        if self._address:
            return self._address
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self._messages.empty() and time.monotonic() < deadline:
            time.sleep(0.01)  # on Windows, Ctrl-C does not interrupt a blocking queue read
        if self._messages.empty():
            reason = f"no response within {START_TIMEOUT_SECONDS} s"
        elif (message := self._messages.get()).startswith(FAILURE_PREFIX):
            reason = message.removeprefix(FAILURE_PREFIX)
        else:
            self._address = message
            return message
        self.stop_and_wait()
        raise LowlandsError(f"local Ray did not start ({reason}); workers=0 computes without it")

    def request_stop(self) -> None:
        """Close the head's standard input, on which it kills all its processes."""
        if self._process.stdin:
            self._process.stdin.close()

    def stop_and_wait(self) -> None:
        """Stop the head, and kill its processes if it has not exited within the timeout."""
        self.request_stop()
        try:
            self._process.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
            self._process.wait()
