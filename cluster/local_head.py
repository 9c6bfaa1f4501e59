"""The process that hosts a local Ray instance.

It prints the address, and kills all its processes when its standard input closes.
"""

import os
import shutil
import signal
import sys
import threading
from typing import BinaryIO

import psutil

from lowlands.cluster import ray_compat

STATUS_PREFIX = "lowlands-head "
FAILURE_PREFIX = "failed: "
OBJECT_STORE_BYTES = 100 * 2**20  # Ray would otherwise reserve 30% of the memory


def _detach_stdin() -> BinaryIO:
    """Return a duplicate of standard input, and redirect the original to the null device.

    On Windows, loading a library such as NumPy hangs while a thread reads piped standard input.
    """
    pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    with open(os.devnull, "rb") as null_device:
        os.dup2(null_device.fileno(), sys.stdin.fileno())
    return pipe


def _shut_down_on_eof(pipe: BinaryIO, temp_directory: str) -> None:
    pipe.read()
    children = psutil.Process().children(recursive=True)
    for child in children:
        try:
            child.kill()
        except psutil.NoSuchProcess:
            continue
    psutil.wait_procs(children, timeout=0.1)
    shutil.rmtree(temp_directory, ignore_errors=True)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)  # this process, and any child that started in the meantime
    os._exit(0)


def main(cpu_count: int, temp_directory: str) -> None:
    """Start Ray with its files in `temp_directory`, and wait until standard input closes."""
    pipe = _detach_stdin()
    shutdown_thread = threading.Thread(target=_shut_down_on_eof, args=(pipe, temp_directory))
    shutdown_thread.start()
    try:
        address = ray_compat.start_isolated_instance(
            temp_directory,
            num_cpus=cpu_count,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
        )
        print(STATUS_PREFIX + address, flush=True)
    except Exception as error:
        print(f"{STATUS_PREFIX}{FAILURE_PREFIX}{error!r}", flush=True)
    shutdown_thread.join()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
