"""Tests of the local head process, with fake versions of Ray."""

import os
import time

import pytest

import lowlands as ll
from lowlands.cluster import connection, head_process


@pytest.fixture
def start_fake_ray(tmp_path, monkeypatch):
    """A function that starts the head with a fake `ray` package, and returns the error."""

    def start_head(sources):
        for name, source in sources.items():
            (tmp_path / "ray" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "ray" / name).write_text(source)
        connection.disconnect_from_ray()
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        connection.start_local_ray()
        head = connection._ConnectionState.head_process
        with pytest.raises(ll.LowlandsError, match="local Ray did not start") as error:
            head.wait_for_address()
        assert not head.is_running
        return str(error.value)

    return start_head


@pytest.mark.parametrize(
    ("missing_module", "message"),
    [
        ("_private/authentication.py", "has no token authentication"),
        ("_private/ray_constants.py", "cannot be restricted to loopback"),
        ("_private/node.py", "cannot be prevented from making outbound requests"),
    ],
)
def test_head_rejects_ray_without_isolation_features(start_fake_ray, missing_module, message):
    sources = {
        "__init__.py": "__version__ = '2.0'",
        "_private/authentication.py": "",
        "_private/ray_constants.py": "ENABLE_RAY_CLUSTER = False",
        "_private/node.py": "class Node: start_api_server = None",
    }
    sources[missing_module] = "class Node: pass"
    if "authentication" in missing_module:
        del sources[missing_module]
    assert message in start_fake_ray(sources)


def test_head_imports_ray_with_devnull_as_stdin(start_fake_ray):
    source = "import os; raise ImportError(os.path.samestat(os.fstat(0), os.stat(os.devnull)))"
    assert "ImportError(True)" in start_fake_ray({"__init__.py": source})


@pytest.mark.slow
def test_hung_head_times_out_and_is_terminated(start_fake_ray, monkeypatch):
    monkeypatch.setattr(head_process, "START_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(head_process, "STOP_TIMEOUT_SECONDS", 0.2)
    source = "import ctypes; ctypes.PyDLL(None).sleep(60)"  # sleeps while holding the GIL
    start_time = time.monotonic()
    assert "no response within 1 s" in start_fake_ray({"__init__.py": source})
    assert time.monotonic() - start_time < 30
