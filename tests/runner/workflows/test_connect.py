"""Test saddles, barriers and paths against known landscapes and independent calculations."""

import itertools
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import lowlands as ll
from benchmarks.saddles import make_numpy_gradient, make_xor_problem
from helpers.executors import make_shuffling_executor
from helpers.problems import ROOT, make_friedman_frame, make_friedman_problem
from lowlands.analysis.result_reader import get_reader
from lowlands.driver import run, startup
from lowlands.strategies.saddles import graph

CAMEL_SADDLE_LOSSES = [0, 0.543718600978, 0.543718600978, 2.229357197531, 2.229357197531]
CAMEL_SADDLE_LOSSES += [2.229470818030, 2.229470818030]
BOUNDS = [(-3, 3), (-2, 2)]


def evaluate_camel(p):
    x, y = p[:2]
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


def run_restarts(problem, evaluations=10_000, **settings):
    return ll.run(problem, ll.Restarts(), evaluations=evaluations, workers=0, **settings)


def assert_same_landscape(a, b):
    pd.testing.assert_frame_equal(a.saddles, b.saddles, check_exact=True)
    pd.testing.assert_frame_equal(a.minima, b.minima, check_exact=True)


@pytest.fixture(scope="module")
def search_results():
    return run_restarts(make_friedman_problem((3,), 1e-3), 3000)


@pytest.fixture(scope="module")
def connected(search_results):
    return search_results.connect(minima=5, workers=0)


@pytest.mark.slow
def test_schwefel_function_has_49_interior_minima_and_84_saddles():
    problem = ll.FunctionProblem(
        lambda x: 837.9658 - x @ np.sin(np.sqrt(np.abs(x))), [(-500, 500)] * 2
    )
    search_results = run_restarts(problem, 2000)
    connected = search_results.connect(effort=0.5, workers=0)
    assert len(search_results.minima) < 49  # `connect` discovers the remaining minima.
    interior_minima = [
        k for k in connected.minima.minimum if np.abs(connected.weights(k)).max() < 500
    ]
    saddles = connected.saddles
    interior_saddles = saddles[
        saddles.minimum_a.isin(interior_minima) & saddles.minimum_b.isin(interior_minima)
    ]
    assert (len(interior_minima), len(interior_saddles)) == (49, 84)
    assert interior_saddles.loss.min() == pytest.approx(422.92821, abs=1e-4)
    assert (len(connected.minima), len(saddles), saddles.at_bound.sum()) == (64, 112, 14)


@pytest.mark.parametrize(
    ("problem", "scale", "offset", "tolerance"),
    [
        (ll.FunctionProblem(evaluate_camel, BOUNDS), 1, 0, 1e-9),
        (ll.FunctionProblem(evaluate_camel, [(-1e4, 1e4), (-20, 30)]), 1, 0, 1e-9),
        (ll.FunctionProblem(evaluate_camel, [*BOUNDS, (0, 1), (2, 2)]), 1, 0, 1e-9),
        (ll.FunctionProblem(lambda p: evaluate_camel(p.astype(np.float32)), BOUNDS), 1, 0, 1e-4),
        (
            ll.FunctionProblem(
                lambda p: 1e6 + 1e3 * evaluate_camel(p / [1e5, 1e-4]), [(-3e5, 3e5), (-2e-4, 2e-4)]
            ),
            1e3,
            1e6,
            1e-8,
        ),
        (
            ll.FunctionProblem(lambda p: evaluate_camel(p) if p @ p < 5 else math.nan, BOUNDS),
            1,
            0,
            1e-9,
        ),
    ],
    ids=["plain", "wide box", "unused and fixed", "float32", "rescaled", "NaN regions"],
)
@pytest.mark.slow
def test_camel_function_has_seven_saddles(problem, scale, offset, tolerance):
    connected = run_restarts(problem).connect(effort=0.5, workers=0)
    saddle_losses = (connected.saddles.loss - offset) / scale
    np.testing.assert_allclose(saddle_losses, CAMEL_SADDLE_LOSSES, atol=tolerance)
    assert len(connected.minima) == 6
    assert connected.barrier(0, 1) / scale == pytest.approx(1.031628453, abs=10 * tolerance)


def evaluate_lennard_jones(x):
    displacements = x.reshape(-1, 1, 3) - x.reshape(-1, 3)
    squared_distances = (displacements * displacements).sum(-1) + np.diag(np.full(6, np.inf))
    inverse_sixth_powers = squared_distances**-3
    force_factors = (24 * inverse_sixth_powers - 48 * inverse_sixth_powers**2) / squared_distances
    return 2 * (inverse_sixth_powers**2 - inverse_sixth_powers).sum(), (
        force_factors[..., None] * displacements
    ).sum(1).ravel()


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.slow
def test_uphill_search_skips_rigid_motions_and_finds_a_missed_minimum(seed):
    problem = ll.FunctionProblem(evaluate_lennard_jones, [(-2, 2)] * 18, jac=True)
    results = ll.run(problem, ll.Restarts(starts=1), seed=seed, workers=0)
    np.testing.assert_allclose(results.minima.loss, [-12.302928], atol=1e-6)
    connected = results.connect(workers=0)
    np.testing.assert_allclose(connected.minima.loss, [-12.712062, -12.302928], atol=1e-6)


@pytest.mark.slow
def test_lennard_jones_cluster_has_its_published_saddle_despite_zero_modes():
    problem = ll.FunctionProblem(evaluate_lennard_jones, [(-2, 2)] * 18, jac=True)
    connected = run_restarts(problem, 15_000).connect(effort=0.25, workers=0)
    np.testing.assert_allclose(connected.minima.loss, [-12.712062, -12.302928], atol=1e-6)
    assert connected.path(1, 0).loss[1] == pytest.approx(-12.079, abs=1e-3)
    assert connected.saddles.loss.round(6).is_unique


def test_one_dimensional_saddles_are_the_maxima_between_adjacent_minima():
    problem = ll.FunctionProblem(lambda x: math.sin(3 * x[0]) + 0.1 * x[0] ** 2, [(-4, 4)])
    connected = run_restarts(problem, 3000).connect(workers=0)
    order = sorted(connected.minima.minimum, key=lambda k: connected.weights(k)[0])
    path = connected.path(order[0], order[-1])
    assert path.id[::2].tolist() == order
    for (a, b), saddle in zip(itertools.pairwise(order), path.id[1::2], strict=True):
        bracket = connected.weights(a)[0] + 0.1, connected.weights(b)[0] - 0.1
        maximum = brentq(lambda x: 3 * math.cos(3 * x) + 0.2 * x, *bracket)
        assert connected.saddle_weights(saddle)[0] == pytest.approx(maximum, abs=1e-7)


@pytest.mark.slow
def test_network_saddles_have_index_one_and_flow_to_their_listed_minima(connected):
    problem = connected.problem()
    compute_loss_and_gradient = make_numpy_gradient(problem)

    def compute_hessian(w):
        steps = 1e-5 * np.eye(len(w))
        return np.array(
            [
                (compute_loss_and_gradient(w + m)[1] - compute_loss_and_gradient(w - m)[1]) / 2e-5
                for m in steps
            ]
        )

    assert len(connected.saddles) >= 8
    for row in connected.saddles.head(12).itertuples():
        weights = connected.saddle_weights(row.saddle)
        loss, saddle_gradient = compute_loss_and_gradient(weights)
        eigenvalues, eigenvectors = np.linalg.eigh(compute_hessian(weights))
        assert loss == pytest.approx(row.loss, rel=1e-12)
        assert np.linalg.norm(saddle_gradient) < 1e-8
        assert eigenvalues[0] == pytest.approx(row.curvature, rel=1e-2)
        assert eigenvalues[0] < 0 < eigenvalues[1]
        reached = []
        for start in (weights + 1e-3 * eigenvectors[:, 0], weights - 1e-3 * eigenvectors[:, 0]):
            flow = solve_ivp(
                lambda _, w: -compute_loss_and_gradient(w)[1], (0, 1e8), start, "LSODA", rtol=1e-6
            )
            distances = [
                problem.distance_metric.compute_distance(flow.y[:, -1], connected.weights(k))
                for k in row[4:6]
            ]
            assert min(distances) < 1e-3
            reached.append(row[4 + np.argmin(distances)])
        assert sorted(reached) == [row.minimum_a, row.minimum_b]
    saddle_points = [connected.saddle_weights(k) for k in connected.saddles.saddle]
    assert (
        min(
            itertools.starmap(
                problem.distance_metric.compute_distance, itertools.combinations(saddle_points, 2)
            )
        )
        > 0.01
    )


@pytest.mark.slow
def test_connect_adds_new_minima_and_leaves_search_tables_unchanged(search_results, connected):
    problem = search_results.problem()
    new_minima = connected.minima[connected.minima.found_by == "connect"]
    assert len(new_minima) == len(connected.minima) - len(search_results.minima) > 0
    assert (new_minima.hits == 0).all()
    assert new_minima.holdout_rmse.notna().all()
    assert connected.minima.loss.is_monotonic_increasing
    assert connected.minima.minimum.tolist() == list(range(len(connected.minima)))
    losses = [problem.loss(connected.weights(k)) for k in connected.minima.minimum]
    np.testing.assert_allclose(losses, connected.minima.loss, rtol=1e-12)
    assert connected.distances(len(losses)).to_numpy()[np.triu_indices(len(losses), 1)].min() > 0.01
    converged = connected.descents[connected.descents.outcome == "converged"]
    np.testing.assert_allclose(converged.loss, connected.minima.loss[converged.minimum], rtol=1e-7)
    pd.testing.assert_frame_equal(connected.compare(), search_results.compare())
    pd.testing.assert_frame_equal(connected.coverage(), search_results.coverage())
    rows = make_friedman_frame()
    np.testing.assert_array_equal(connected.predict(rows, 3), search_results.predict(rows, 3))
    with pytest.raises(ll.LowlandsError, match="no saddles yet"):
        _ = search_results.saddles


@pytest.mark.slow
def test_a_search_of_symmetric_data_lists_no_saddle_as_a_minimum():
    strategies = [ll.Restarts(spread=2), ll.Hopping()]
    results = ll.run(make_xor_problem(3, 1e-4), strategies, evaluations=200_000, workers=0)
    assert set(results.curvature(20)["shape"]) == {"minimum"}
    assert results.connect(workers=0).basins().group.nunique() == 1


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 6), st.integers(0, 6)), max_size=12))
def test_minimax_path_minimizes_the_highest_saddle(edges):
    graph_edges = [graph.Edge(loss, k, a, b) for k, (loss, a, b) in enumerate(edges)]
    minimax_losses = np.full((7, 7), math.inf)
    for loss, _, a, b in graph_edges:
        minimax_losses[[a, b], [b, a]] = min(loss, minimax_losses[a, b])
    for via in range(7):
        minimax_losses = np.minimum(
            minimax_losses, np.maximum(minimax_losses[:, [via]], minimax_losses[[via]])
        )
    for start, end in itertools.permutations(range(7), 2):
        path = graph.find_minimax_path(graph_edges, start, end)
        assert (max(graph_edges[k].loss for _, k in path) if path else math.inf) == minimax_losses[
            start, end
        ]
        path_minima = [start, *(minimum for minimum, _ in path or [])]
        for pair, (_, saddle) in zip(itertools.pairwise(path_minima), path or [], strict=True):
            assert set(pair) == set(graph_edges[saddle][2:])
    for edge, lower, higher in graph.iter_merge_events(graph_edges, {k: k for k in (0, 2, 3, 5)}):
        assert (
            edge.loss
            == minimax_losses[lower, higher]
            == min(minimax_losses[higher, k] for k in (0, 2, 3) if k < higher)
        )


@pytest.mark.ray
def test_landscape_is_independent_of_workers_and_checkpoints(
    search_results, connected, monkeypatch
):
    assert_same_landscape(search_results.connect(minima=5, workers=2), connected)
    monkeypatch.setattr(startup, "InProcessExecutor", make_shuffling_executor(7, seed=1))
    monkeypatch.setattr(run, "PAUSE_TIMEOUT_SECONDS", 0.01)
    assert_same_landscape(search_results.connect(minima=5, workers=0), connected)


def test_connect_counts_every_call_and_respects_bounds_and_budget():
    calls = []

    def record_call(p):
        calls.append(p.copy())
        return evaluate_camel(p)

    search_results = run_restarts(ll.FunctionProblem(record_call, [(-1.9, 1.2), (-0.75, 2)]))
    calls.clear()
    connected = search_results.connect(evaluations=3000, workers=0)
    evaluation_count = connected.manifest["landscapes"]["record_call"]["evaluations"]
    assert 2900 < evaluation_count <= 3000
    # The margin covers the preliminary validation calls.
    assert evaluation_count <= len(calls) < evaluation_count + 150
    assert (np.clip(calls, [-1.9, -0.75], [1.2, 2]) == calls).all()
    assert "budget is exhausted" in repr(connected)


@pytest.mark.slow
def test_connect_saves_its_progress_and_resumes(connected, tmp_path):
    search_results = run_restarts(make_friedman_problem((3,), 1e-3), 3000, out=tmp_path)
    stopped = search_results.connect(
        minima=5, workers=0, callback=lambda progress: progress.evaluations > 5000
    )
    assert "stopped early" in repr(stopped)
    short = search_results.connect(minima=5, evaluations=40_000, workers=0)
    assert len(stopped.saddles) <= len(short.saddles) < len(connected.saddles)
    assert_same_landscape(ll.load(tmp_path).connect(minima=5, workers=0), connected)
    assert_same_landscape(ll.load(tmp_path), connected)
    for name in ("saddles", "minima"):
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / name), getattr(connected, name))
    assert pd.read_parquet(tmp_path / "descents").minimum.equals(connected.descents.minimum)
    assert len(list(tmp_path.rglob("problem-*.zip"))) == 1

    longer = ll.resume(tmp_path, evaluations=30_000, workers=0)
    assert len(get_reader(longer).searched_minima) > len(search_results.minima)
    for column in ("loss", "barrier_a", "barrier_b"):
        np.testing.assert_allclose(longer.saddles[column], connected.saddles[column], atol=1e-9)
    wider = longer.connect(minima=8, workers=0)
    assert set(wider.saddles.loss) > set(connected.saddles.loss)
    assert wider.basins().group.nunique() == 1


@pytest.mark.slow
def test_each_problem_keeps_its_own_saddles(tmp_path):
    wells = ll.FunctionProblem(lambda x: np.cos(x[0]) + 0.01 * x[0], [(0, 20)], name="wells")
    problems = [make_friedman_problem((3,), 1e-3), wells]
    results = run_restarts(problems, 3000, out=tmp_path)
    with pytest.raises(ll.LowlandsError, match="several problems"):
        results.connect(workers=0)
    with pytest.raises(ll.LowlandsError, match="your own code"):
        ll.load(tmp_path).connect(problem="wells", workers=0)
    first = ll.load(tmp_path).connect(problem=wells, workers=0)
    both = first.connect(3, "table", workers=0)
    assert len(both.minima) > len(first.minima)
    wells_saddles = both.saddles[both.saddles.problem == "wells"]
    np.testing.assert_array_equal(wells_saddles.barrier_a, first.saddles.barrier_a)
    assert set(both.minima.problem[wells_saddles.minimum_b]) == {"wells"}
    with pytest.raises(ll.LowlandsError, match="different problems"):
        both.barrier(0, len(both.minima) - 1)


def test_format_1_directory_can_be_connected(tmp_path):
    source = ROOT / "tests/fixtures/format-1"
    results = ll.load(shutil.copytree(source, tmp_path / "old"))
    name = results.problems[0]
    results.connect(2, name, effort=0.25, workers=0)
    assert len(ll.load(tmp_path / "old").saddles)
    pd.testing.assert_frame_equal(ll.load(tmp_path / "old").runs, results.runs)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (make_friedman_problem(activation="relu"), "non-differentiable.*tanh"),
        (
            ll.FunctionProblem(lambda x: np.abs(x * x - 1).sum(), [(-2, 2)] * 2),
            "is not differentiable at its minimum",
        ),
        (ll.FunctionProblem(lambda x, rng: x @ x + rng.normal(), [(-2, 2)] * 2), "is noisy"),
        (ll.FunctionProblem(lambda x: 1.0, [(-2, 2)] * 2), "no minimum"),
    ],
)
def test_unsuitable_loss_is_rejected_with_the_reason(problem, message):
    with pytest.raises(ll.LowlandsError, match=message):
        ll.run(problem, evaluations=3000, workers=0).connect(workers=0)


def test_minima_separated_by_a_nonsmooth_ridge_are_reported_as_disconnected():
    problem = ll.FunctionProblem(lambda x: min((x - 1) @ (x - 1), (x + 1) @ (x + 1) + 0.1), BOUNDS)
    connected = run_restarts(problem, 2000).connect(workers=0)
    assert connected.saddles.empty
    assert connected.barrier(1, 0) == math.inf
    assert "not yet connected to the lowest: 1." in repr(connected)
    assert "non-differentiable" in repr(connected)
    with pytest.raises(ll.LowlandsError, match="no path"):
        connected.path(1, 0)
    assert connected.plot.disconnectivity().legends


@pytest.mark.slow
def test_disconnectivity_graph_joins_each_minimum_at_its_barrier(connected):
    lines = connected.plot.disconnectivity().axes[0].collections[0].get_segments()
    drawn = sorted((line[0, 1], line[1, 1] - line[0, 1]) for line in lines if len(line) == 3)
    basins = connected.basins().dropna()
    np.testing.assert_allclose(drawn, basins[["loss", "barrier"]])
    assert [connected.barrier(*pair) for pair in basins[["minimum", "leads_to"]].to_numpy(int)] == (
        basins.barrier.tolist()
    )


@pytest.mark.slow
def test_connect_and_path_commands_work_and_the_report_has_the_graph(run_cli, tmp_path):
    run_restarts(make_friedman_problem((3,), 1e-3), 3000, out=tmp_path)
    assert "no saddles yet" in run_cli("path", tmp_path, 1, 0)[2]
    status, out, _ = run_cli("connect", tmp_path, "--minima", 3, "--workers", 0)
    assert status == 0
    assert "selected minima are connected" in out
    assert "Disconnectivity graph" in (tmp_path / "report.html").read_text()
    barrier = ll.load(tmp_path).barrier(1, 0)
    assert f"The barrier is {barrier:.6g} from minimum 1" in run_cli("path", tmp_path, 1, 0)[1]
    assert "minima should be" in run_cli("connect", tmp_path, "--minima", 0)[2]


def test_objective_error_that_prevents_a_connection_is_reported():
    def evaluate_or_raise(p):
        if abs(p[0]) < 0.2:
            raise ValueError("the solver broke")
        return (p[0] ** 2 - 1) ** 2 + 0.1 * p[0] + p[1] ** 2

    connected = run_restarts(ll.FunctionProblem(evaluate_or_raise, BOUNDS), 2000).connect(workers=0)
    assert "ValueError: the solver broke" in repr(connected)


@pytest.mark.slow
def test_saddles_on_a_bound_list_the_endpoints_of_the_projected_flow():
    rng = np.random.default_rng(3)
    frequencies = 1.3 * rng.normal(size=(8, 3))
    phases = rng.uniform(0, 6, 8)

    def compute_loss(x):
        return np.cos(frequencies @ x + phases).sum() + 0.2 * x @ x

    def compute_gradient(x):
        return 0.4 * x - np.sin(x @ frequencies.T + phases) @ frequencies

    problem = ll.FunctionProblem(compute_loss, [(-2, 2.3)] * 3, jac=compute_gradient)
    connected = ll.run(problem, evaluations=6000, workers=0).connect(workers=0)
    saddles = connected.saddles[connected.saddles.at_bound]
    points = np.array([connected.saddle_weights(k) for k in saddles.saddle])[:, None]
    perturbations = 1e-4 * rng.normal(size=(len(saddles), 1, 3)) * (np.abs(points - 0.15) < 2.15)
    points = points + perturbations * [[1], [-1]]
    for _ in range(20_000):
        points = np.clip(points - 0.005 * compute_gradient(points), -2, 2.3)
    minima = np.array([connected.weights(k) for k in connected.minima.minimum])
    endpoint_indices = np.linalg.norm(points[:, :, None] - minima, axis=-1).argmin(-1)
    assert len(saddles) > 10
    np.testing.assert_array_equal(np.sort(endpoint_indices), saddles[["minimum_a", "minimum_b"]])
