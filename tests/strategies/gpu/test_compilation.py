"""The kernels compile for real GPUs, which the interpreter alone would not show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.problems import ROOT

pytest.importorskip("torch")
pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("capability", "shared_bytes"), [(90, 227 * 1024), (86, 99 * 1024)], ids=["H100", "RTX 3060"]
)
@pytest.mark.slow
def test_every_kernel_compiles_within_gpu_resource_limits(capability, shared_bytes):
    search_path = [str(ROOT / "tests"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(search_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    output = subprocess.check_output(command, env=environment, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {name for name, _, _ in kernels} == {
        "compute_register_gradient",
        "compute_tile_gradient",
        "sum_chunks",
        "advance_lanes",
        "refill_lanes",
    }
    assert max(shared for _, shared, _ in kernels) <= shared_bytes
    assert not any(spilled for name, _, spilled in kernels if name == "compute_register_gradient")
