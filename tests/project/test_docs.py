"""The manual's code runs, and its reference agrees with the settings."""

import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from functools import partial

import pytest
from packaging.requirements import Requirement

import lowlands as ll
from docs import make_settings
from helpers.problems import ROOT, extract_code_blocks, make_friedman_frame
from lowlands.experiments.toml_config import ExperimentConfig
from lowlands.settings import ConnectSettings, ExperimentSettings, FitSettings, TableSettings
from lowlands.strategies.registry import BUILT_IN_STRATEGIES

PAGES = ["README.md", "results/README.md", *(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _reduce_default_resources(monkeypatch):
    """Keep searches in this process, and give `fit` a tenth of its default effort."""
    monkeypatch.setattr("lowlands.driver.startup.count_usable_cores", lambda: 1)
    monkeypatch.setattr(ll, "fit", partial(ll.fit, effort=0.1))


def run_script(path):
    """Run the script at `path` as `python path` does, but without a new interpreter."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize(
    "settings_class",
    [
        ExperimentSettings,
        ConnectSettings,
        FitSettings,
        TableSettings,
        *BUILT_IN_STRATEGIES.values(),
    ],
)
def test_every_setting_is_described_and_rendered_in_the_reference(settings_class):
    text = make_settings.render_page()
    for name, field in settings_class.model_fields.items():
        assert field.description, name
        assert re.search(rf"^\| `{name}` \|.*\| {re.escape(field.description)} \|$", text, re.M)


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == make_settings.render_page(), (
        "run `make settings`"
    )


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)])
@pytest.mark.slow
def test_python_snippets_run(page, tmp_path):
    code = "\n".join(extract_code_blocks(page))
    for package in re.findall(r"^import (torch|jax|cma|nevergrad)\b", code, re.M):
        pytest.importorskip(package)
    (tmp_path / "snippets.py").write_text(code)
    run_script(tmp_path / "snippets.py")


def test_reference_and_example_toml_files_are_valid_experiments(tmp_path):
    make_friedman_frame().rename(columns={"y": "strength"}).to_csv("concrete.csv")
    (tmp_path / "e.toml").write_text(extract_code_blocks("docs/settings.md", "toml")[0])
    files = [tmp_path / "e.toml", ROOT / "examples/sweep.toml", ROOT / "examples/methods.toml"]
    assert [
        len(ExperimentConfig.from_file(file).build_experiment().run_specs) for file in files
    ] == [80, 48, 231]


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == ll.__version__


def test_relative_links_resolve():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text()):
            assert ((ROOT / page).parent / link).exists(), f"{page}: {link}"


@pytest.mark.slow
def test_table_to_c_example_and_its_documented_commands_run(run_cli, tmp_path):
    pytest.importorskip("onnxruntime")
    run_script(ROOT / "examples/table_to_c.py")
    assert ll.load("results/patients").problem().data.encoder.excluded_columns == {
        "Patient ID": "identifier"
    }
    (tmp_path / "results").rename(tmp_path / "by-python")
    for name in ("patients.onnx", "patients.c"):
        (tmp_path / name).unlink()
    for line in "".join(extract_code_blocks("docs/journeys.md", "sh")).splitlines():
        arguments = shlex.split(line.partition(" > ")[0])[1:]
        flags = ["--workers", "0"] * (arguments[0] in ("fit", "compress", "run"))
        assert run_cli(*arguments, *flags, *["--effort", "0.05"] * (arguments[0] == "fit"))[0] == 0
    assert "void patients_predict(" in (tmp_path / "patients.c").read_text()
    if compiler := shutil.which("gcc"):
        subprocess.run([compiler, "-std=c99", "-Wall", "-Werror", "-c", "patients.c"], check=True)


@pytest.mark.slow
def test_readme_commands_work_in_a_fresh_clone(run_cli, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    budget_flags = {"fit": "--effort 0.1", "compress": "--seconds 1", "run": "--seconds 1"}
    budget_flags["connect"] = "--evaluations 20000"
    demo, test, install, *lines = "".join(extract_code_blocks("README.md", "sh")).splitlines()
    assert (shlex.split(demo, comments=True), test) == (["make", "demo"], "make test")
    assert install.startswith(f"python{(ROOT / '.python-version').read_text().strip()} -m venv")
    for line in lines:
        _, name, *arguments = shlex.split(line)
        flags = [*budget_flags[name].split(), "--workers", 0] if name in budget_flags else []
        assert run_cli(name, *arguments, *flags)[0] == 0, line
    assert "void wells_predict(" in (tmp_path / "results/wells.c").read_text()


@pytest.mark.slow
def test_lecture_example_writes_results_and_figures(tmp_path, monkeypatch):
    run = ll.run

    def run_briefly(*arguments, **settings):
        return run(*arguments, **settings | {"evaluations": 6000})

    monkeypatch.setattr(ll, "run", run_briefly)
    run_script(ROOT / "examples/lecture.py")
    assert len(ll.load("results/lecture").runs) == 24
    assert (tmp_path / "convergence.pdf").read_bytes().startswith(b"%PDF")


def test_the_cluster_files_parse():
    yaml = pytest.importorskip("yaml")
    job = yaml.safe_load((ROOT / "examples/cluster/rayjob.yaml").read_text())
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (ray,) = (
        requirement for requirement in map(Requirement, dependencies) if requirement.name == "ray"
    )
    version = job["spec"]["rayClusterSpec"]["rayVersion"]
    assert version in ray.specifier
    assert set(re.findall(r"\d+\.\d+\.\d+", str(job))) <= {version, ll.__version__}
    subprocess.run(["bash", "-n", ROOT / "examples/cluster/slurm.sh"], check=True)
    subprocess.run(["sh", "-n", "-c", job["spec"]["entrypoint"]], check=True)
