"""Tests of how `make` finds Python, with only the test's own programs on PATH."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.problems import ROOT

FAILING_SHIM = "echo 'pyenv: command not found' >&2; exit 127"


def write_program(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)


@pytest.fixture
def create_venv(tmp_path):
    """Run the script where python3 is 3.15, and python3.14 and uv are shims that fail."""
    write_program(tmp_path / "shims/python3", "echo 3.15")
    for name in ("python3.14", "uv"):
        write_program(tmp_path / "shims" / name, FAILING_SHIM)

    def run_script():
        command = [shutil.which("bash"), ROOT / "scripts/create-venv", "3.14", "venv"]
        environment = {"PATH": f"{tmp_path}/shims:{tmp_path}/bin"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run_script


@pytest.mark.slow
def test_an_interpreter_behind_a_failing_shim_is_used(create_venv, tmp_path):
    write_program(tmp_path / "bin/python3.14", f'exec "{Path(sys.executable).resolve()}" "$@"')
    assert create_venv().returncode == 0
    assert "version = 3.14." in (tmp_path / "venv/pyvenv.cfg").read_text()


def test_uv_is_used_without_an_interpreter(create_venv, tmp_path):
    write_program(tmp_path / "shims/uv", 'echo "$@"')
    result = create_venv()
    assert result.returncode == 0
    assert result.stdout.startswith("venv ")
    assert result.stdout.endswith("--python 3.14 venv\n")


def test_missing_python_and_uv_gives_one_line_install_hint(create_venv):
    result = create_venv()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Python 3.14 with venv was not found; install it" in result.stderr


def test_venv_of_other_python_version_is_reported_and_kept(create_venv, tmp_path):
    write_program(tmp_path / "venv/bin/python", "echo 3.11")
    (tmp_path / "venv/pyvenv.cfg").touch()
    result = create_venv()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "venv is not a Python 3.14 environment; remove it" in result.stderr
    assert (tmp_path / "venv/pyvenv.cfg").exists()
