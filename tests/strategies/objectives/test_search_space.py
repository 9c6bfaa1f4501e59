import numpy as np
import pytest

import lowlands as ll
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.objectives.black_box.policy import PolicySearchSpace
from lowlands.strategies.objectives.black_box.search_space import FunctionSearchSpace
from lowlands.strategies.objectives.search_space import ModelSearchSpace, NetworkSearchSpace

LAYOUT = Layout((4, 3, 1))
GUESS = np.array([0.5, 200.0, -3.0])
BOUNDS = np.array([[0, 0, -np.inf], [1, np.inf, np.inf]])
SPACES = {
    "function": FunctionSearchSpace(BOUNDS, GUESS),
    "model": ModelSearchSpace(GUESS, GUESS, np.ones(3)),
    "network": NetworkSearchSpace(LAYOUT),
    "policy": PolicySearchSpace(LAYOUT),
}


@pytest.fixture(params=SPACES)
def space(request):
    return SPACES[request.param]


def sample_points(space, point_count=50, spread=1.0, distribution="normal"):
    return space.sample_points(np.random.default_rng(0), point_count, spread, distribution)


def test_sampled_points_are_valid(space):
    points = sample_points(space)
    assert points.shape == (50, space.size)
    np.testing.assert_array_equal(space.clip_points(points), points)


def test_perturbing_a_batch_equals_perturbing_each_point(space):
    points = sample_points(space)
    noise = np.random.default_rng(1).standard_normal(points.shape)
    expected = list(map(space.perturb_points, points, noise))
    np.testing.assert_array_equal(space.perturb_points(points, noise), expected)


def test_perturbation_is_in_step_scales_and_is_clipped():
    point = SPACES["function"].perturb_points(GUESS, np.array([10.0, 1.0, -1.0]))
    assert point.tolist() == [1, 200 + 256, -3 - 4]


def test_bounds_are_none_if_all_are_infinite():
    assert FunctionSearchSpace(np.outer([-np.inf, np.inf], np.ones(3)), GUESS).bounds is None


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize("kind", ["network", "policy"])
def test_network_weights_are_sampled_by_fan_in(kind, distribution):
    points = sample_points(SPACES[kind], 20_000, 2.0, distribution)
    np.testing.assert_allclose(points.std(0), 2 * LAYOUT.initial_stds, rtol=0.03)


def test_objective_delegates_to_a_subclass_of_its_space():
    class RoundedSpace(FunctionSearchSpace):
        def clip_points(self, points):
            return super().clip_points(points).round()

    objective = ll.FunctionProblem(lambda x: x[0], [(0, 4)]).objective
    objective.search_space = RoundedSpace(objective.bounds, None)
    assert objective.nudge(np.array([1.0]), np.array([0.7])).tolist() == [2]
    assert objective.compute_losses(np.array([[2.8]])).tolist() == [3]
