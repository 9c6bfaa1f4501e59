import io
import json
import os

import pandas as pd
import pytest

import lowlands as ll
from helpers.assertions import assert_same_tables
from helpers.problems import make_friedman_frame
from helpers.processes import run_cli_forked

EXPERIMENT_TOML = """
evaluations = 3000
workers = 0
[[problem]]
data = "t.csv"
target = "y"
weight_decay = 1e-3
sweep = { hidden = [[2], [3]] }
[[strategy]]
kind = "annealing:textbook"
[[strategy]]
kind = "islands"
sweep = { islands = [1, 2] }
"""


@pytest.fixture(autouse=True)
def _working_directory_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lowlands.cluster.connection.start_local_ray", None)
    make_friedman_frame().to_csv("t.csv", index=False)
    (tmp_path / "e.toml").write_text(EXPERIMENT_TOML)


@pytest.mark.slow
def test_run_and_every_command_on_its_results_directory(run_cli):
    status, output, _ = run_cli(
        "run", "t.csv", "--target", " Y", "--evaluations", 5000, "--workers", 0
    )
    assert status == 0
    assert all(
        word in output
        for word in ("restarts", "islands", "annealing", "hopping", "RMSE", "results/t")
    )
    assert os.path.exists("results/t/report.html")
    results = ll.load("results/t")
    rows = json.loads(run_cli("compare", "results/t", "--format", "json")[1])
    assert [row["median_loss"] for row in rows] == list(results.compare().median_loss)
    assert "p_holm" in run_cli("compare", "results/t", "--tests")[1]
    assert "lowest_eigenvalue" in run_cli("minima", "results/t", "--hessian", "--distances")[1]
    predicted = pd.read_csv(io.StringIO(run_cli("predict", "results/t", "t.csv")[1]))
    assert list(predicted.y) == pytest.approx(results.predict(make_friedman_frame()))
    assert run_cli("export", "results/t", "--numpy", "m.py")[:2] == (0, "m.py\n")
    assert run_cli("resume", "results/t", "--evaluations", 9000, "--workers", 0)[0] == 0
    assert (ll.load("results/t").runs.evaluations > 8000).all()


@pytest.mark.slow
def test_flags_toml_and_python_settings_are_equivalent(run_cli):
    assert run_cli("run", "e.toml", "--seed", 3)[0] == 0
    problem = ll.NetworkProblem.from_table("t.csv", "y", weight_decay=1e-3)
    strategies = [ll.Annealing.textbook(), ll.grid(ll.Islands(), islands=[1, 2])]
    expected = ll.run(
        ll.grid(problem, hidden=[2, 3]), strategies, evaluations=3000, seed=3, workers=0
    )
    assert_same_tables(ll.load("results/e"), expected)
    flags = (
        "t.csv --target y --weight-decay 1e-3 --hidden 3,2 --evaluations 900 --workers 0 --out f"
    )
    run_cli("run", *flags.split(), "--strategy", "islands topology=[[0, 1]] parents=rank")
    strategy = ll.Islands(topology=[(0, 1)], parents="rank")
    assert_same_tables(
        ll.load("f"), ll.run(problem.replace(hidden=(3, 2)), strategy, evaluations=900, workers=0)
    )


def test_a_dry_run_lists_the_runs_and_writes_nothing(run_cli):
    status, output, _ = run_cli("run", "e.toml", "--dry-run", "--repeats", 5)
    assert (status, output.count("3,000")) == (0, 6)
    assert "30 runs, estimated at" in output
    assert not os.path.exists("results")


@pytest.mark.slow
def test_toml_factory_runs_and_resume_requires_it_again(run_cli, tmp_path):
    (tmp_path / "bowls.py").write_text(
        "import lowlands as ll\n"
        "def make(centre):\n"
        "    return ll.FunctionProblem(lambda x: (x[0] - centre) ** 2, [(0, 9)], names=['where'])"
    )
    (tmp_path / "b.toml").write_text(
        "evaluations = 300\n[[problem]]\nfactory = 'bowls:make'\ncentre = 4.5"
    )
    assert "where = 4.5" in run_cli("run", "b.toml", "--workers", 0)[1].replace("4.4999999", "4.5")
    resume_arguments = ["resume", "results/b", "--evaluations", 600, "--workers", 0]
    assert "--experiment" in run_cli(*resume_arguments)[2]
    assert run_cli(*resume_arguments, "--experiment", "b.toml")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nope.csv --target y", "nope.csv: No such file"),
        ("run t.csv --target yy", 'column "yy" is not in t.csv; did you mean "y"?'),
        ("run t.csv", "with --target"),
        ("run t.csv --target y --hiden 3", "--hidden"),
        ("run t.csv --target y --hidden 0", "hidden should be"),
        ("run t.csv --target y --seconds soon", "seconds should be"),
        ("run t.csv --target y --strategy anealing", 'did you mean "annealing"?'),
        ("run t.csv --target y --out .", "already exists"),
        ("run t.csv --target y --out t.csv/below", "t.csv/below"),
        ("run t.csv --target y --address nowhere", "HOST:PORT"),
        ("run e.toml --hidden 3", "in its [[problem]]"),
        ("compare .", "contains no experiment"),
        ("report nope", "contains no experiment"),
        ("resume .", "contains no experiment"),
        ("status .", "receipt.json"),
    ],
)
def test_invalid_arguments_give_a_one_line_error_before_ray_starts(run_cli, arguments, message):
    status, _, errors = run_cli(*arguments.split())
    assert status
    assert errors.splitlines()[-1].startswith("error: ")
    assert message in errors.splitlines()[-1]
    assert not os.path.exists("results/t/manifest.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("evaluations", "evalutions", 'did you mean "evaluations"?'),
        ("weight_decay", "wieght_decay", 'did you mean "weight_decay"?'),
        ("islands = [", "ilands = [", 'did you mean "islands"?'),
        ("= 3000", "= = 3", "line 2"),
        ("[1, 2]", "2", "a list of values"),
        ('data = "t.csv"', 'factory = "absent:make"', "cannot load absent:make"),
    ],
)
def test_invalid_toml_gives_a_specific_error(run_cli, tmp_path, old, new, message):
    (tmp_path / "e.toml").write_text(EXPERIMENT_TOML.replace(old, new))
    status, _, errors = run_cli("run", "e.toml")
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.slow
def test_progress_uses_ansi_codes_only_on_a_terminal(is_terminal):
    environment = os.environ | {"TTY_COMPATIBLE": str(int(is_terminal)), "TERM": "xterm"}
    arguments = "run t.csv --target y --weight-decay 0.001 --seconds 2 --workers 0"
    output = run_cli_forked(*arguments.split(), env=environment).stderr
    assert all(text in output for text in ("best loss", "minima", "evaluations/s", "s left"))
    assert ("\x1b[" in output) == is_terminal
