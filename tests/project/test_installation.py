"""Tests of installation into clean environments outside the checkout.

`make installs` runs the full matrix, which takes minutes and reinstalls every dependency.
"""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers.problems import ROOT, extract_code_blocks, make_friedman_frame
from lowlands.cluster.requirements import get_version_bounds

PYTHONS = os.environ.get("LOWLANDS_PYTHONS", "").split()
# A command prefix for the jobs.
SANDBOX_COMMAND = shlex.split(os.environ.get("LOWLANDS_SANDBOX", ""))
UV_COMMAND = [sys.executable, "-m", "uv", "--quiet"]
SCRIPT = """
import lowlands as ll
def loss(x):
    return float(((x - 1) ** 2).sum())
results = ll.run(ll.FunctionProblem(loss, [(-2, 2)] * 2), evaluations=2000, workers=2)
assert results.best.loss < 1e-10 and "in-process" not in set(results.descents.worker)
"""
NOTEBOOK = f"""
import nbclient, nbformat
cells = [{SCRIPT!r}, "results", "results.plot.convergence()"]
cells.append("ll.run(results.problem(), seconds=2, workers=0);")
book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
nbclient.NotebookClient(book, kernel_name="python3").execute()
search, table, figure, (progress,) = (cell.outputs for cell in book.cells)
assert all(out.get("text", "lowlands: ").startswith("lowlands: ") for out in search), search
assert "After 2 s" in progress.data["text/plain"]
assert "text/html" in table[0].data and "image/png" in figure[0].data
"""

requires_install_matrix = pytest.mark.skipif(not PYTHONS, reason="`make installs` runs this")


def run_checked(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The working tree as a git URL, a source distribution, and a wheel built from that."""
    directory = tmp_path_factory.mktemp("sources")
    ignored = shutil.ignore_patterns(".*", "build", "results", "*.egg-info", "__pycache__")
    tree = shutil.copytree(ROOT, directory / "tree", ignore=ignored)
    git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        run_checked(*git, *arguments)
    run_checked(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, tree, cwd=directory
    )
    (wheel,), (sdist,) = directory.glob("*.whl"), directory.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{tree.as_uri()}"}


@pytest.fixture
def install_directory(tmp_path):
    """A directory with a long, non-ASCII path."""
    (directory := tmp_path / ("\u00fcn\u00ef code " + "x" * 90)).mkdir()
    yield directory
    shutil.rmtree(directory)


def install_in_venv(install_directory, python, installer, *requirements):
    run_checked(python, "-m", "venv", install_directory / "venv")
    venv_python = install_directory / "venv/bin/python"
    if installer == "uv":
        run_checked(
            *UV_COMMAND,
            "pip",
            "install",
            "--python",
            venv_python,
            *requirements,
            cwd=install_directory,
        )
    else:
        run_checked(
            venv_python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            *requirements,
            cwd=install_directory,
        )


def run_installed_program(install_directory, program, *arguments):
    """Run an installed `program`, and assert that it does not write to the installation.

    An installation may be read-only.
    """

    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in (install_directory / "venv").rglob("*")}

    (directory := install_directory / "work").mkdir(exist_ok=True)
    for name in ("runner", "cluster", "strategies"):
        (directory / f"{name}.py").write_text("raise SystemExit('the user\\'s own file')")
    make_friedman_frame().to_csv(directory / "table.csv", index=False)
    (directory / "unguarded.py").write_text(SCRIPT)
    bin_directory, initial_mtimes = install_directory / "venv/bin", read_mtimes()
    environment = {"TMPDIR": str(directory), "PYTHONDONTWRITEBYTECODE": "1"}
    environment["PATH"] = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
    output = run_checked(
        *SANDBOX_COMMAND,
        bin_directory / program,
        *arguments,
        cwd=directory,
        env=os.environ | environment,
    )
    assert read_mtimes() == initial_mtimes
    return output


def check_search_command(install_directory):
    flags = "--target", "y", "--seconds", 1, "--workers", 2
    output = run_installed_program(install_directory, "lowlands", "run", "table.csv", *flags)
    assert "RMSE" in output
    assert (install_directory / "work/results/table/report.html").exists()
    run_installed_program(install_directory, "python", "unguarded.py")


@pytest.mark.slow
def test_wheel_contains_exactly_the_three_source_directories(distributions):
    actual = {
        name for name in zipfile.ZipFile(distributions["wheel"]).namelist() if "-info/" not in name
    }
    expected = {
        Path("lowlands", *path.relative_to(ROOT).parts[directory == "runner" :]).as_posix()
        for directory in ("runner", "cluster", "strategies")
        for path in (ROOT / directory).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert actual == expected


@requires_install_matrix
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("python", PYTHONS)
def test_cli_and_script_without_main_guard_run_on_ray(
    distributions, install_directory, python, installer, source
):
    install_in_venv(install_directory, python, installer, distributions[source])
    check_search_command(install_directory)


@requires_install_matrix
@pytest.mark.parametrize("python", PYTHONS)
def test_a_notebook_searches_quietly_and_shows_tables_and_figures(
    distributions, install_directory, python
):
    install_in_venv(
        install_directory, python, "uv", distributions["wheel"], "nbclient", "ipykernel"
    )
    run_installed_program(install_directory, "python", "-c", NOTEBOOK)


@requires_install_matrix
def test_documented_python_312_install_searches_and_fits_without_ray(
    distributions, install_directory
):
    run_checked(ROOT / "scripts/create-venv", "3.12", install_directory / "venv")
    pip = install_directory / "venv/bin/python", "-m", "pip"
    _, *arguments = shlex.split(
        extract_code_blocks("docs/cluster.md", "sh")[0].replace("[gpu]", "")
    )
    run_checked(*pip, *arguments, "--no-compile", cwd=distributions["wheel"].with_name("tree"))
    run_checked(*pip, "uninstall", "--yes", "ray")
    for name in ("run", "fit"):
        flags = "--target", "y", "--seconds", 2, "--workers", 0, "--out", name
        assert "RMSE" in run_installed_program(
            install_directory, "lowlands", name, "table.csv", *flags
        )


@requires_install_matrix
def test_minimum_dependency_versions_work(distributions, install_directory):
    tree = distributions["wheel"].with_name("tree")
    install_in_venv(install_directory, PYTHONS[0], "uv", "--resolution", "lowest-direct", tree)
    min_ray_version = get_version_bounds("ray").split(",")[0].removeprefix(">=")
    assert list(
        install_directory.glob(f"venv/lib/*/site-packages/ray-{min_ray_version}.*.dist-info")
    )
    check_search_command(install_directory)
    usage_error = subprocess.run(
        [install_directory / "venv/bin/lowlands", "run", "--no"], capture_output=True
    )
    assert usage_error.stderr.startswith(b"error: No such option")
