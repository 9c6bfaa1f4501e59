"""Short searches with device="cuda", through every layer down to the kernels."""

import numpy as np
import pandas as pd
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

import lowlands as ll
from helpers.assertions import assert_same_tables
from lowlands.strategies.gpu.network_gradient import FusedGradient

X = np.linspace(-2, 2, 20)[:, None]
Y = np.tanh(2 * X) + 0.1 * np.cos(7 * X)
DECAY = 0.03


def create_network_problem(device):
    return ll.NetworkProblem(X, Y, (1,), weight_decay=DECAY, holdout=0, device=device)


def create_torch_problem(device, loss_fn=None):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh(), torch.nn.Linear(1, 1))
    loss_fn = loss_fn or torch.nn.MSELoss()
    return ll.TorchProblem(module, loss_fn, X, Y, device, weight_decay=DECAY)


def create_custom_torch_problem(device):
    return create_torch_problem(device, lambda z, y: (z - y).cosh().mean())


def create_jax_problem(device):
    jnp = pytest.importorskip("jax.numpy")

    def compute_loss(w):
        return jnp.mean((w[0] * jnp.tanh(w[1] * X) - Y) ** 2) + DECAY * w @ w

    return ll.JaxProblem(compute_loss, jnp.ones(2), device=device)


@pytest.mark.parametrize(
    "create_problem",
    [create_network_problem, create_torch_problem, create_custom_torch_problem, create_jax_problem],
)
@pytest.mark.slow
def test_restarts_find_cpu_minimum_in_float64(create_problem):
    strategy = ll.Restarts(starts=3)
    problem, on_cpu = create_problem("cuda"), create_problem("cpu")
    results = ll.run(problem, strategy)
    assert problem.objective.batch_profile.searches_in_float32
    assert set(results.descents.worker) == {"in-process"}
    assert list(results.minima.hits) == [3]
    assert sorted(results.descents.outcome) == ["converged", "converged", "near_known"]
    assert results.minima.loss[0] == pytest.approx(
        ll.run(on_cpu, strategy, workers=0).best.loss, rel=1e-11
    )
    assert results.best.loss == pytest.approx(on_cpu.loss(results.best.weights), rel=1e-13)


@pytest.mark.slow
def test_the_default_search_lists_its_first_minimum_on_a_small_budget():
    assert len(ll.run(create_jax_problem("cuda"), evaluations=60).minima) == 1


def test_fused_kernel_requires_standard_layers_and_loss():
    gradients = [
        create("cuda").objective._create_gpu_gradient(torch.float32)
        for create in (create_torch_problem, create_custom_torch_problem)
    ]
    assert [isinstance(gradient, FusedGradient) for gradient in gradients] == [True, False]


def test_a_loss_that_float32_cannot_resolve_is_searched_in_float64():
    problem = create_torch_problem("cuda", lambda z, y: (((z + 1e6) - (y + 1e6)) ** 2).mean())
    assert not problem.objective.batch_profile.searches_in_float32


@pytest.mark.slow
def test_the_command_line_searches_a_table_and_resumes(run_cli, tmp_path):
    pd.DataFrame({"x": X[:, 0], "y": Y[:, 0]}).to_csv(tmp_path / "t.csv", index=False)
    flags = f"--target y --hidden 1 --weight-decay {DECAY} --device cuda --repeats 1".split()
    out = tmp_path / "out"
    status, _, errors = run_cli(
        "run", tmp_path / "t.csv", *flags, "--evaluations", 30, "--out", out
    )
    assert status == 0, errors
    assert run_cli("resume", out, "--evaluations", 90)[0] == 0
    runs = ll.load(out).runs
    assert list(runs.strategy) == ["restarts", "islands", "population"]
    assert runs.evaluations.between(78, 90).all()


@pytest.mark.ray
def test_a_ray_worker_gives_the_same_tables():
    pytest.importorskip("ray")
    settings = {"evaluations": 120, "repeats": 2}
    expected = ll.run(create_network_problem("cuda"), workers=0, **settings)
    actual = ll.run(create_network_problem("cuda"), workers=1, **settings)
    assert "in-process" not in set(actual.descents.worker)
    assert_same_tables(actual, expected)
