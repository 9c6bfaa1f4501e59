"""Helpers that start, pause and observe other processes."""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import lowlands as ll
import lowlands.__main__
from helpers.search_gate import SearchGate

LOWLANDS_COMMAND = [sys.executable, "-m", "lowlands"]
PROCESS_TIMEOUT_SECONDS = 240


def run_cli_subprocess(*arguments, **options):
    """Run the CLI in a new interpreter. Unless start-up is under test, use `run_cli_forked`."""
    command = [*LOWLANDS_COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PROCESS_TIMEOUT_SECONDS, **options
    )


class ForkedProcess:
    """A child of the fork server, whose standard output and error go to files."""

    def __init__(self, process, output_directory):
        self._process = process
        self._output_directory = output_directory
        self.pid = process.pid

    def read_stdout(self):
        return (self._output_directory / "stdout").read_text()

    def read_stderr(self):
        return (self._output_directory / "stderr").read_text()

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def wait_for_exit(self, timeout=PROCESS_TIMEOUT_SECONDS):
        """Return the exit status, which is negative if a signal terminated the process."""
        self._process.join(timeout)
        assert self._process.exitcode is not None, f"no exit within {timeout} s"
        return self._process.exitcode


def _run_child(output_directory, environment, function, arguments):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with open(output_directory / name, "a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


@contextlib.contextmanager
def start_forked(function, *arguments, env=None):
    """Call `function` in a process that has Lowlands loaded, which saves 3 s of start-up.

    `function` must be importable. The process is killed when the context exits.
    """
    context = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload(["helpers.preload"])
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory)
        for name in ("stdout", "stderr"):
            (output_directory / name).touch()
        child_arguments = output_directory, dict(env or os.environ), function, arguments
        process = context.Process(target=_run_child, args=child_arguments)
        process.start()
        try:
            yield ForkedProcess(process, output_directory)
        finally:
            process.kill()
            process.join()


def _run_cli_main(arguments, gate):
    if gate:
        gate.install_in_driver()
    sys.argv = ["lowlands", *arguments]
    lowlands.__main__.main()


def start_cli_forked(*arguments, env=None, gate: SearchGate | None = None):
    """Start the CLI with `start_forked`. Its search, if any, pauses at `gate`."""
    return start_forked(_run_cli_main, list(map(str, arguments)), gate, env=env)


def run_cli_forked(*arguments, env=None):
    """Run the CLI with `start_forked`, and return a `CompletedProcess`."""
    with start_cli_forked(*arguments, env=env) as process:
        status = process.wait_for_exit()
        return subprocess.CompletedProcess(
            arguments, status, process.read_stdout(), process.read_stderr()
        )


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was not met within {timeout} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@functools.lru_cache(maxsize=1)
def _load_commit(directory, _manifest):
    return ll.load(directory)


def load_last_commit(directory):
    """Load `directory` once per commit, since polling `ll.load` would occupy a core."""
    return _load_commit(directory, (directory / "manifest.json").read_bytes())


def read_committed_evaluations(directory):
    """Return the evaluation count of the last commit in `directory`, or 0 if there is none."""
    try:
        return load_last_commit(directory).runs.evaluations.sum()
    except (FileNotFoundError, ll.LowlandsError):
        return 0
