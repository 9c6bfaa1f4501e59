"""Test `LossHistory`."""

import numpy as np

from lowlands.strategies.execution.loss_history import LossHistory
from lowlands.strategies.execution.task_timer import TaskTimer

LOSSES = np.array([5.0, 6.0, 3.0, 4.0])
POINTS = np.arange(4.0)[:, None]


def list_improvements(history):
    return [(row.evaluations, row.best_loss) for row in history.rows]


def test_improvements_are_recorded_at_their_evaluation_counts():
    history = LossHistory([], TaskTimer())
    history.record_losses(POINTS, LOSSES, evaluations=10, loss_cost=2)
    assert list_improvements(history) == [(12, 5), (16, 3)]
    assert (history.best.loss, history.best.weights.tolist()) == (3, [2])


def test_only_the_last_improvement_in_a_bucket_is_kept():
    history = LossHistory([], TaskTimer())
    history.record_losses(POINTS, LOSSES, evaluations=10**6, loss_cost=1)
    assert list_improvements(history) == [(10**6 + 3, 3)]


def test_replayed_evaluations_update_the_best_point_but_add_no_row():
    history = LossHistory([], TaskTimer(), recorded_evaluations=4)
    history.record_losses(POINTS, LOSSES, evaluations=0, loss_cost=1)
    assert (history.rows, history.best.loss) == ([], 3)


def test_end_points_are_recorded_in_batch_order():
    history = LossHistory([], TaskTimer())
    history.record_end_points(POINTS, LOSSES, evaluations=np.array([10, 20, 30, 40]))
    assert list_improvements(history) == [(10, 5), (30, 3)]
