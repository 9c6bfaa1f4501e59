"""Tests that the installed Ray has each internal name and error text that `ray_compat` uses."""

import importlib.util
import inspect
import mmap
from pathlib import Path

import pytest

from lowlands.cluster import ray_compat


@pytest.fixture
def ray():
    return pytest.importorskip("ray")


@pytest.mark.parametrize("name", ["ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"])
def test_ray_has_the_overridden_constant(name):
    source = inspect.getsource(importlib.import_module("ray._private.ray_constants"))
    assert f"\n{name} = " in source  # `hasattr` would also find the value that Lowlands assigns


def test_ray_has_token_authentication():
    assert importlib.util.find_spec("ray._private.authentication")


def test_ray_has_the_patched_start_api_server_method():
    from ray._private.node import Node

    assert "dashboard" in Node.start_api_server.__doc__


def test_ray_can_reread_its_configuration(ray):
    assert callable(ray._config.initialize)


def test_ray_init_accepts_a_temp_directory(ray):
    assert "_temp_dir" in inspect.getsource(ray.init)


def test_ray_has_the_silenced_modules():
    assert importlib.util.find_spec("ray.widgets")
    assert importlib.util.find_spec("ray.dashboard.modules.dashboard_sdk")


def test_jobs_client_has_the_raw_request_method():
    pytest.importorskip("aiohttp", reason="the Jobs API needs ray[default]")
    from ray.job_submission import JobSubmissionClient

    parameters = list(inspect.signature(JobSubmissionClient._do_request).parameters)
    assert parameters[:3] == ["self", "method", "endpoint"]


def test_ray_authentication_error_is_recognised(ray):
    assert ray_compat.is_authentication_error(ray.exceptions.AuthenticationError("no token"))


@pytest.mark.parametrize("text", ray_compat.NODE_FAILURE_TEXTS)
def test_ray_contains_the_node_failure_text(ray, text):
    (path,) = Path(ray.__file__).parent.glob("core/src/ray/gcs/gcs_server*")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        assert binary.find(text.encode()) >= 0
