"""Tests of the GPU optimisers against NumPy reference formulas and the CPU's minima."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

import lowlands as ll
from helpers.gpu import create_objective
from lowlands.problems.model_selection.cross_validation import train_network
from lowlands.strategies.gpu import backend, lanes
from lowlands.strategies.gpu.interface import UNFINISHED, BatchTraits, DescentSettings
from lowlands.strategies.gpu.user_gradient import UserGradient
from lowlands.strategies.local.objective_traits import ConvergenceCriteria
from lowlands.strategies.objectives.mlp.objective import NetworkObjective

# The interpreter evaluates both branches of tl.where with NumPy, which warns of the unused one.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_methods = pytest.mark.parametrize("is_dense", [True, False], ids=["bfgs", "lbfgs"])


def should_never_stop(_may_pause):
    return False


def create_backend(loss, size, lane_count=2):
    """Return a backend for `loss`, which maps a tensor (k, size) to its (k,) losses."""

    def compute_gradients(points):
        points = points.clone().requires_grad_()
        losses = loss(points)
        return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]

    batch_traits = BatchTraits(lane_count, 8, 1e-3, is_dense=True, searches_in_float32=True)
    return backend.GpuBackend(
        size,
        batch_traits,
        ConvergenceCriteria(),
        lambda dtype: UserGradient(compute_gradients, np.ones(size), dtype),
    )


def compute_quartic(points):
    """Compute a convex loss whose minimum, 1, is where all coordinates are 1."""
    errors = (points - 1) * torch.linspace(1, 2, points.shape[1]).to(points)
    return 1 + (errors**2 + 0.1 * errors**4).sum(1) + errors.sum(1) ** 2 / points.shape[1]


def draw_starts(count, size):
    return np.random.default_rng(0).uniform(0, 2, (count, size))


def assert_same_batch(actual, expected):
    for name, column in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), column, err_msg=name)


def compute_inverse_hessian(pairs, is_dense):
    """Return the matrix that BFGS or L-BFGS holds after the (step, change of gradient) `pairs`."""
    s, y = pairs[0] if is_dense else pairs[-1]
    identity = np.eye(len(s))
    matrix = identity * (s @ y) / (y @ y)
    for index, (s, y) in enumerate(pairs if is_dense else pairs[-16:]):
        if is_dense and index:
            scale = s @ np.linalg.solve(matrix, s) / (s @ y)
            matrix = matrix * np.clip(scale, 1, backend.MAX_SELF_SCALING)
        projection = identity - np.outer(s, y) / (s @ y)
        matrix = projection @ matrix @ projection.T + np.outer(s, s) / (s @ y)
    return matrix


@pytest.mark.parametrize(("is_dense", "size", "iterations"), [(True, 21, 6), (False, 21, 19)])
@pytest.mark.slow
def test_each_step_follows_the_quasi_newton_direction(is_dense, size, iterations, monkeypatch):
    """Vectors span two blocks, and L-BFGS wraps around its ring buffer of 16 pairs."""
    monkeypatch.setattr(lanes, "MAX_DENSE_BLOCK", 16)
    monkeypatch.setattr(lanes, "MAX_LIMITED_BLOCK", 16)
    scales = torch.logspace(0, 1, size, dtype=torch.float64)

    def compute_loss(points):
        return ((points * scales.to(points)) ** 2).sum(1) + (points**4).sum(1)

    accepted = []
    advance = lanes.LanePool.take_steps

    def record_point(pool):
        has_finished = advance(pool)
        point = pool.read_jobs()[0][0].cpu().numpy().copy()
        if not accepted or (point != accepted[-1]).any():
            accepted.append(point)
        return has_finished

    monkeypatch.setattr(lanes.LanePool, "take_steps", record_point)
    settings = DescentSettings(is_dense, in_float32=False, max_iterations=iterations)
    create_backend(compute_loss, size).run_batch(
        draw_starts(1, size), None, settings, should_never_stop
    )
    points = np.array(accepted)
    gradients = 2 * points * scales.numpy() ** 2 + 4 * points**3
    pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))
    assert len(pairs) == iterations
    for index, (step, _) in enumerate(pairs[1:], 1):
        direction = -compute_inverse_hessian(pairs[:index], is_dense) @ gradients[index]
        np.testing.assert_allclose(
            step / np.linalg.norm(step), direction / np.linalg.norm(direction), atol=1e-7
        )


@pytest.mark.parametrize(("in_float32", "tolerance"), [(True, 1e-6), (False, 1e-12)])
@pytest.mark.slow
def test_network_reaches_cpu_minimum_with_float64_loss(in_float32, tolerance):
    objective = create_objective((1, 1, 1))
    on_cpu = NetworkObjective(objective.network, *objective.rows.get_all_rows()[:2])
    start = np.array([0.5, 0.1, 0.5, 0.0])
    settings = DescentSettings(True, in_float32, max_iterations=200)
    batch, _ = objective.get_backend().run_batch(start[None], None, settings, should_never_stop)
    assert list(batch.outcomes) == ["converged"]
    assert batch.losses[0] == pytest.approx(train_network(on_cpu, start, 200).loss, rel=tolerance)
    assert batch.losses[0] == pytest.approx(on_cpu.compute_losses(batch.weights)[0], rel=1e-13)


@pytest.mark.slow
def test_descent_results_do_not_depend_on_lane_count():
    starts = draw_starts(5, 2)
    starts[1] = 1  # converges immediately, so that the lanes finish at different steps
    settings = DescentSettings(True, True, max_iterations=4)
    two_lanes, _ = create_backend(compute_quartic, 2).run_batch(
        starts, None, settings, should_never_stop
    )
    one_lane, _ = create_backend(compute_quartic, 2, 1).run_batch(
        starts, None, settings, should_never_stop
    )
    assert_same_batch(two_lanes, one_lane)
    assert two_lanes.evaluations[1] == 4
    assert (two_lanes.losses < 1.01).all()


@both_methods
def test_pinned_weights_stay_at_zero(is_dense):
    pinned = np.array([[True, False], [False, True]])
    settings = DescentSettings(is_dense, False, max_iterations=50)
    squares = create_backend(lambda points: ((points - 1) ** 2).sum(1) + points.prod(1), 2)
    batch, _ = squares.run_batch(draw_starts(2, 2), pinned, settings, should_never_stop)
    assert (batch.weights[pinned] == 0).all()
    np.testing.assert_allclose(batch.weights[~pinned], 1, atol=1e-6)


@both_methods
@pytest.mark.slow
def test_snapshot_resumes_in_another_backend_with_the_same_result(is_dense, monkeypatch):
    monkeypatch.setattr(backend, "SNAPSHOT_BYTES_PER_SECOND", np.inf)
    request = draw_starts(3, 2), None, DescentSettings(is_dense, True, max_iterations=3)
    expected, _ = create_backend(compute_quartic, 2).run_batch(*request, should_never_stop)
    stop_flags = iter([False, False, True])
    stopped, snapshot = create_backend(compute_quartic, 2).run_batch(
        *request, lambda _: next(stop_flags)
    )
    assert list(stopped.evaluations) == [8, 8, 0]
    polls = []
    actual, _ = create_backend(compute_quartic, 2).run_batch(*request, polls.append, snapshot)
    assert_same_batch(actual, expected)
    assert len(polls) < (expected.evaluations[0] + expected.evaluations[2]) // 2 - 3


@pytest.mark.parametrize(
    ("loss", "changes", "outcome"),
    [
        (compute_quartic, {"max_gradients": 3}, UNFINISHED),
        (compute_quartic, {"max_iterations": 1}, "limit"),
        (lambda points: 1 + (points**8).sum(1), {"loss_threshold": 0.5}, "limit"),
        (lambda points: points.sum(1) * np.nan, {}, "failed"),
        (lambda points: -points.sum(1).log(), {"max_weight": 10.0}, "diverged"),
    ],
)
@pytest.mark.slow
def test_each_stopping_rule_gives_its_outcome(loss, changes, outcome):
    settings = DescentSettings(True, False, max_iterations=100)._replace(**changes)
    starts = np.array([[4.0, 3.0]])
    batch, _ = create_backend(loss, 2).run_batch(starts, None, settings, should_never_stop)
    assert list(batch.outcomes) == [outcome]
    assert np.isinf(batch.losses[0]) == (outcome == "failed")
    assert batch.evaluations[0] <= 2 * min(settings.max_gradients, 50)


@pytest.mark.slow
def test_line_search_backtracks_from_non_finite_loss():
    barrier = create_backend(lambda points: (points - 0.1 * points.log()).sum(1), 1)
    settings = DescentSettings(True, False, max_iterations=100)
    batch, _ = barrier.run_batch(np.array([[0.5]]), None, settings, should_never_stop)
    assert batch.weights[0, 0] == pytest.approx(0.1, rel=1e-6)


@pytest.mark.slow
def test_out_of_memory_halves_lane_count_without_changing_results():
    def compute_in_little_memory(points):
        if len(points) > 1:
            raise torch.OutOfMemoryError
        return compute_quartic(points)

    request = draw_starts(3, 2), None, DescentSettings(True, True, max_iterations=2)
    expected, _ = create_backend(compute_quartic, 2, 4).run_batch(*request, should_never_stop)
    actual, _ = create_backend(compute_in_little_memory, 2, 4).run_batch(
        *request, should_never_stop
    )
    assert_same_batch(actual, expected)


def test_out_of_memory_with_one_lane_raises_clear_error():
    def raise_out_of_memory(_points):
        raise torch.OutOfMemoryError

    with pytest.raises(ll.LowlandsError, match="too small for one descent of 2 weights"):
        create_backend(raise_out_of_memory, 2).evaluate_points(np.ones((3, 2)))
