"""Connect this process to a private local Ray instance or to a running cluster."""

import atexit
import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from lowlands.cluster import ray_compat
from lowlands.cluster.code_distribution import check_ray_support, stage_package
from lowlands.cluster.executor import count_usable_cores
from lowlands.cluster.head_process import HeadProcess
from lowlands.strategies.common.errors import LowlandsError

IN_JOB_ENV_VAR = "LOWLANDS_JOB"  # set in a submitted job, whose upload already includes the package
SINGLE_THREAD_ENV = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "1"
)
_COMMON_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # The default in newer Ray versions; older ones warn if unset.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# One token for the lifetime of the process, because Ray rejects a second one.
_LOCAL_RAY_ENV = _COMMON_RAY_ENV | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}

ray_compat.silence_widget_hint()


class _ConnectionState:
    head_process: HeadProcess | None = None
    connected_to: str | None = None  # "local", or the address that Lowlands connected to
    has_used_local = False
    has_used_remote = False


@contextlib.contextmanager
def patch_environment(values: dict[str, str | None]) -> Iterator[None]:
    """Temporarily set the environment variables in `values`; None unsets one."""

    def apply_values(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    previous_values = {name: os.environ.get(name) for name in values}
    apply_values(values)
    try:
        yield
    finally:
        apply_values(previous_values)


def _is_initialized_by_user() -> bool:
    """Return whether user code called `ray.init`; that instance is then used as it is."""
    return (
        _ConnectionState.connected_to is None
        and "ray" in sys.modules
        and sys.modules["ray"].is_initialized()
    )


def is_local_execution(workers: int | None, address: str | None) -> bool:
    """Return whether tasks are certain to run on this machine, not on a cluster."""
    return workers == 0 or not (address or _is_initialized_by_user())


def check_local_ray_usable() -> None:
    """Raise LowlandsError if this process can no longer use a local Ray instance."""
    _check_single_token(_ConnectionState.has_used_remote)


def is_connected_to_local_ray() -> bool:
    """Return whether this process is already connected to its local Ray instance."""
    return _ConnectionState.connected_to == "local"


def has_head_responded() -> bool:
    """Return whether the head has reported its address or a failure.

    Call `start_local_ray` first. Once this is true, `connect_to_ray` does not wait for the head.
    """
    head = _ConnectionState.head_process
    return head is not None and head.has_responded


def start_local_ray() -> None:
    """Start a local Ray instance in the background, unless one is running."""
    if not _is_initialized_by_user():
        _ensure_head_process()


def _ensure_head_process() -> HeadProcess:
    """Return the running head process, starting one if necessary."""
    if (head := _ConnectionState.head_process) and head.is_running:
        return head
    check_ray_support()
    check_local_ray_usable()
    disconnect_from_ray()
    head = HeadProcess(count_usable_cores(), _LOCAL_RAY_ENV | SINGLE_THREAD_ENV)
    _ConnectionState.head_process = head
    atexit.register(_clean_up_at_exit)
    return head


def _clean_up_at_exit() -> None:
    """Shut down Ray at interpreter exit.

    A head that was never used exits when its standard input closes, so it is not waited for.
    """
    if _ConnectionState.connected_to:
        disconnect_from_ray()
    elif _ConnectionState.head_process:
        _ConnectionState.head_process.request_stop()


def _check_single_token(has_other_token: bool) -> None:
    if has_other_token:
        raise LowlandsError(
            "one process cannot use both local Ray and a cluster, as Ray keeps its first token; "
            "start a new process, or use workers=0 for the local work"
        )


def _check_reachable(address: str) -> None:
    """Raise LowlandsError if `address` is malformed or refuses a connection.

    Ray itself would retry for minutes.
    """
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise LowlandsError(
            f'address should be HOST:PORT of a Ray head, or auto; got "{address}" '
            "(a URL of the Jobs API goes to `lowlands submit`)"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise LowlandsError(f"no Ray cluster answers at {address}: {error}") from None


def _init_ray(address: str, env_vars: dict[str, str], **options: Any) -> None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with patch_environment(dict(env_vars)):
        import ray

        ray_compat.reapply_import_settings(is_local="RAY_AUTH_TOKEN" in env_vars)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            ray.shutdown()
            reason = " ".join(str(error).split())
            hint = ""
            if ray_compat.is_version_mismatch_error(error):
                hint = "; install the cluster's versions of Ray and Python here"
            raise LowlandsError(f"cannot connect to Ray at {address}: {reason}{hint}") from None
    if is_main_thread and sigterm_handler is not None:
        signal.signal(signal.SIGTERM, sigterm_handler)


def connect_to_ray(address: str | None) -> bool:
    """Connect to Ray at `address`, or to a local instance if None, unless already connected.

    Returns:
        Whether the workers belong to a local instance that this process started.
    """
    if _is_initialized_by_user():
        return False
    if address is None:
        head = _ensure_head_process()
        if _ConnectionState.connected_to != "local" or not sys.modules["ray"].is_initialized():
            _ConnectionState.has_used_local = True
            _init_ray(head.wait_for_address(), _LOCAL_RAY_ENV)
            _ConnectionState.connected_to = "local"
            atexit.register(disconnect_from_ray)  # runs before Ray's own exit handler, which sleeps
        return True
    _check_reachable(address)
    _check_single_token(_ConnectionState.has_used_local)
    if _ConnectionState.connected_to != address:
        disconnect_from_ray()
        _ConnectionState.has_used_remote = True
        with stage_package() as package_path:
            runtime_env = {"py_modules": [str(package_path)]}
            is_in_job = os.environ.get(IN_JOB_ENV_VAR)
            _init_ray(address, _COMMON_RAY_ENV, runtime_env=None if is_in_job else runtime_env)
        _ConnectionState.connected_to = address
    return False


def disconnect_from_ray() -> None:
    """Disconnect from Ray, and stop the local instance with all its processes."""
    if _ConnectionState.connected_to:
        sys.modules["ray"].shutdown()
    head_process = _ConnectionState.head_process
    _ConnectionState.head_process = None
    _ConnectionState.connected_to = None
    if head_process:
        head_process.stop_and_wait()
