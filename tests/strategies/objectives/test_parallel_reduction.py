"""Tests of blocked passes over a large dataset, which are bit-identical for any thread count."""

import pickle
import time

import numpy as np
import pytest

import lowlands as ll
from lowlands.strategies.common import thread_pool
from lowlands.strategies.execution.budget import TaskLimits
from lowlands.strategies.execution.context import Context
from lowlands.strategies.objectives.mlp import parallel_reduction

ROW_COUNT = 20_011


def make_objective(hidden=(40, 40), row_count=ROW_COUNT, is_classification=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 6))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    y = np.array(["a", "b", "c"])[np.digitize(y, [-1, 1])] if is_classification else y
    return ll.NetworkProblem(x, y, hidden=hidden, weight_decay=1e-5, holdout=0).objective


def run_descent(objective, method="lbfgs"):
    context = Context(objective, np.random.default_rng(0), TaskLimits(10**6))
    start = objective.draw(context.rng, 1)[0]
    result = context.descend(start, ll.Optimiser(method, iterations=12))
    return result, context.finalize_result()


def test_small_dataset_is_one_block():
    assert make_objective((8,)).block_count == 1
    assert make_objective((300, 300), row_count=2000).block_count == 1


@pytest.mark.parametrize("is_classification", [False, True])
def test_blocked_sums_match_single_pass(is_classification):
    blocked = make_objective(is_classification=is_classification)
    unblocked = make_objective(is_classification=is_classification)
    unblocked.block_count = 1
    assert blocked.block_count == 8
    assert blocked.traits.factor_widths
    points = blocked.draw(np.random.default_rng(1), 2)
    np.testing.assert_allclose(
        blocked.compute_losses(points), unblocked.compute_losses(points), rtol=1e-12
    )
    np.testing.assert_allclose(
        blocked.compute_gradients(points)[1], unblocked.compute_gradients(points)[1], atol=1e-12
    )
    # A descent also exercises the float32 pass and the Kronecker factors.
    np.testing.assert_allclose(
        run_descent(blocked)[0].weights, run_descent(unblocked)[0].weights, atol=1e-6
    )


@pytest.mark.parametrize("thread_count", [2, 3, 50])
def test_descent_is_bit_identical_for_any_thread_count(thread_count):
    objective = make_objective()
    serial, _ = run_descent(objective)
    with thread_pool.limit_threads(thread_count):
        parallel, _ = run_descent(objective)
        assert thread_pool.get_helper_cpu_seconds() > 0
    np.testing.assert_array_equal(parallel.weights, serial.weights)
    assert parallel.loss == serial.loss
    assert thread_pool.get_thread_count() == 1


def test_task_cpu_seconds_include_helper_threads():
    objective = make_objective()
    objective.prepare_kernels()
    with thread_pool.limit_threads(3):
        start_time = time.thread_time()
        _, task_result = run_descent(objective)
        assert task_result.cpu_seconds > 1.5 * (time.thread_time() - start_time)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_error_in_blocked_pass_propagates_to_caller(monkeypatch, error):
    def raise_error(*_):
        raise error

    objective = make_objective()
    points = objective.draw(np.random.default_rng(0), 1)
    expected = objective.compute_losses(points)
    with monkeypatch.context() as patch:
        patch.setattr(parallel_reduction, "sum_blocks", raise_error)
        with pytest.raises(error):
            objective.compute_losses(points)
    assert objective.compute_losses(points) == expected


def test_float32_data_is_pickled_in_out_of_band_buffers():
    buffers = []
    payload = pickle.dumps(make_objective(), 5, buffer_callback=buffers.append)
    memory = [np.frombuffer(buffer.raw().tobytes(), np.uint8) for buffer in buffers]
    for net in pickle.loads(payload, buffers=memory)._get_kernel_networks():
        assert any(np.shares_memory(net.x, array) for array in memory)
        assert any(np.shares_memory(net.y, array) for array in memory)
