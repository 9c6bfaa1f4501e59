"""Capture a task's output on its worker, so that the driver can print it."""

import os
import sys
import tempfile
from typing import IO, NamedTuple

# Per stream and task, so that a verbose function cannot overload the driver.
MAX_CAPTURED_BYTES = 2**16
STDOUT = 1
STDERR = 2


class CapturedOutput(NamedTuple):
    """The text that one task wrote to standard output and standard error."""

    stdout: str = ""
    stderr: str = ""

    def print_streams(self) -> None:
        """Write `stdout` and `stderr` to the corresponding streams of this process."""
        for text, stream in ((self.stdout, sys.stdout), (self.stderr, sys.stderr)):
            if text:
                print(text, end="", file=stream, flush=True)


class OutputCapture:
    """A reusable context manager that stores the text written inside it in `output`.

    It redirects the file descriptors, so it also captures log handlers and compiled code.
    """

    def __init__(self) -> None:
        self.output = CapturedOutput()
        self._original_descriptors = {
            descriptor: os.dup(descriptor) for descriptor in (STDOUT, STDERR)
        }
        self._capture_files = {
            descriptor: tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            for descriptor in (STDOUT, STDERR)
        }

    def __enter__(self) -> None:
        _redirect_descriptors(
            {descriptor: file.fileno() for descriptor, file in self._capture_files.items()}
        )

    def __exit__(self, *_: object) -> None:
        _redirect_descriptors(self._original_descriptors)
        self.output = CapturedOutput(
            _read_and_truncate(self._capture_files[STDOUT]),
            _read_and_truncate(self._capture_files[STDERR]),
        )


def _redirect_descriptors(targets: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor, target in targets.items():
        os.dup2(target, descriptor)


def _read_and_truncate(file: IO[bytes]) -> str:
    """Return up to `MAX_CAPTURED_BYTES` from the start of `file`, and empty the file."""
    size = file.tell()
    if not size:
        return ""
    file.seek(0)
    text = file.read(MAX_CAPTURED_BYTES).decode(errors="replace")
    file.seek(0)
    file.truncate()
    if size > MAX_CAPTURED_BYTES:
        text += (
            f"\n[{size - MAX_CAPTURED_BYTES:,} more bytes of this task's output were truncated]\n"
        )
    return text
