import collections
import gc
import os
import shutil

# Set before NumPy or PyTorch is imported. Idle threads spin, and the cores are already in use.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

from lowlands.cli import main
from lowlands.cluster import connection

# Triton reads this when it is first imported. Without a GPU, its interpreter runs the kernels.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")
# At Ray's default niceness of 15, workers get almost no CPU time while the other test process
# computes.
os.environ.setdefault("RAY_worker_niceness", "0")

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# The tests with one of these markers share a Ray instance, so they form one group.
SHARED_RAY_MARKERS = ("cluster", "ray")


def get_group_name(item):
    """Return the name of the group of tests that run consecutively in one process with `item`."""
    markers = (name for name in SHARED_RAY_MARKERS if item.get_closest_marker(name))
    return next(markers, f"{item.path.parent.name}/{item.path.stem}")


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in the same hook
def pytest_collection_modifyitems(items):
    """Group the tests, and run the slowest groups first so that all processes finish together."""
    groups = collections.defaultdict(list)
    for item in items:
        group_name = get_group_name(item)
        item.add_marker(pytest.mark.xdist_group(group_name))
        groups[group_name].append(item)

    def get_priority(name):
        slow_count = sum(bool(item.get_closest_marker("slow")) for item in groups[name])
        return name in SHARED_RAY_MARKERS, slow_count

    names = sorted(groups, key=get_priority, reverse=True)
    items[:] = [item for name in names for item in groups[name]]


def pytest_runtest_teardown(nextitem):
    """Stop local Ray unless the next test uses it, since its idle processes consume CPU time."""
    if not (nextitem and nextitem.get_closest_marker("ray")):
        connection.disconnect_from_ray()


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses PyTorch, JAX and Numba


def pytest_unconfigure():
    gc.unfreeze()  # otherwise Triton's bindings report frozen objects as leaks


@pytest.fixture
def run_cli(capsys):
    """A function that runs the CLI in this process, and returns (status, stdout, stderr)."""

    def call_main(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return call_main
