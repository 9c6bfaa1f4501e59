"""User code whose annotations name types that are imported only under TYPE_CHECKING."""

import importlib.util
import shutil
import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pytest

import lowlands as ll
from helpers.problems import ROOT, assert_same_tables
from lowlands.cluster import connection
from lowlands.store.schemas import infer_column_types

if TYPE_CHECKING:
    from decimal import Decimal

    from jax import Array
    from numpy.typing import NDArray
    from torch import Tensor

USER_MODULE_PATH = ROOT / "tests/fixtures/deferred_annotations.py"


@pytest.fixture(scope="module", autouse=True)
def _disconnect_ray():
    yield
    connection.disconnect_from_ray()


@pytest.fixture(params=["deferred", "strings"])
def user_module(request, tmp_path, monkeypatch):
    """The user's module, outside sys.path, so that workers receive its code by value."""
    header = "from __future__ import annotations\n" if request.param == "strings" else ""
    (path := tmp_path / "user_module.py").write_text(header + USER_MODULE_PATH.read_text())
    spec = importlib.util.spec_from_file_location("user_module", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "user_module", module)
    spec.loader.exec_module(module)
    return module


def test_functions_and_strategies_give_the_same_tables_on_ray(user_module):
    problems, strategies = user_module.make_problems(), user_module.make_strategies()
    on_ray, in_process = (
        ll.run(problems, strategies, evaluations=200, workers=workers) for workers in (1, 0)
    )
    assert set(on_ray.runs.stop_reason) == {"evaluations"}
    assert "failed" not in set(on_ray.descents.outcome)
    assert_same_tables(on_ray, in_process)
    assert on_ray.table("samples").loss.equals(in_process.table("samples").loss)


def test_resume_preserves_workload_state_and_table(user_module, tmp_path):
    problem, strategy = user_module.make_problem(), user_module.make_strategy()
    ll.run(problem, strategy, evaluations=200, workers=0, out=tmp_path / "out")
    resumed = ll.resume(tmp_path / "out", problem, strategy, evaluations=400, workers=0)
    assert_same_tables(resumed, ll.run(problem, strategy, evaluations=400, workers=0))
    assert resumed.table("samples").point[0].shape == (2,)


def test_other_strategy_settings_are_still_validated(user_module):
    with pytest.raises(ll.LowlandsError, match="sample_count should be a valid integer"):
        user_module.RandomSearch(sample_count="many")


def test_a_callback_stops_a_search(user_module):
    problem = user_module.make_problem()
    results = ll.run(problem, evaluations=10**8, workers=0, callback=user_module.stop_search)
    assert results.runs.stop_reason[0] == "interrupted"


def test_toml_factories_run_on_ray(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(USER_MODULE_PATH, tmp_path / "user_factories.py")
    (tmp_path / "e.toml").write_text(
        '[[problem]]\nfactory = "user_factories:make_problem"\nname = "bowl"\n'
        '[[strategy]]\nfactory = "user_factories:make_strategy"\nscale = 0.5\n'
    )
    flags = "--evaluations", 200, "--repeats", 1, "--workers", 1, "--out", tmp_path / "out"
    assert run_cli("run", tmp_path / "e.toml", *flags)[0] == 0
    assert ll.load(tmp_path / "out").best.loss < 1e-10


def test_column_with_undefined_type_raises_with_its_name():
    class Row(NamedTuple):
        price: Decimal | None

    with pytest.raises(ll.LowlandsError, match=r"Row\.price .* outside `if TYPE_CHECKING:`"):
        infer_column_types(Row)


def test_a_recursive_closure_runs_on_ray_and_keeps_its_deferred_annotations():
    def compute_loss(x: NDArray, depth: int = 2) -> float:
        return compute_loss(x, depth - 1) if depth else float((x[0] - 1) ** 2)

    results = ll.run(ll.FunctionProblem(compute_loss, [(-2, 2)]), evaluations=100, workers=1)
    assert results.best.weights == pytest.approx([1])
    with pytest.raises(NameError, match="NDArray"):
        _ = compute_loss.__annotations__


def test_a_torch_module_and_a_jax_function_run_on_ray():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    class Scale(torch.nn.Module):
        factor: Tensor

        def __init__(self) -> None:
            super().__init__()
            self.factor = torch.nn.Parameter(torch.ones(1))

        def forward(self, x: Tensor) -> Tensor:
            return self.factor * x

    def compute_torch_loss(output: Tensor, target: Tensor) -> Tensor:
        return ((output - target) ** 2).mean()

    def compute_jax_loss(x: Array) -> Array:
        return jax.numpy.sum((x - 3) ** 2)

    problems = [
        ll.TorchProblem(Scale(), compute_torch_loss, np.ones((2, 1)), np.full((2, 1), 3.0)),
        ll.JaxProblem(compute_jax_loss, np.ones(1)),
    ]
    results = ll.run(problems, ll.Restarts(starts=1), workers=1)
    assert [results.run_weights(run)[0] for run in (0, 1)] == pytest.approx([3, 3])
