"""Balance two poles on one cart from noisy starts, with a 33-weight controller compiled by Numba.

The task is Wieland's (1991), with velocities. `python examples/double_pole.py` exports the
controller as C. Other programs can import the same loss from `policy_problem` and
`function_problem`.
"""

import math

import numba
import numpy as np

import lowlands as ll

GRAVITY = -9.8
CART_MASS = 1.0  # kg
MASSES = (0.1, 0.01)  # kg
HALF_LENGTHS = (0.5, 0.05)  # m
HINGE_FRICTION = 2e-6
MAX_FORCE = 10.0  # N
TIME_STEP = 0.01  # s; the controller acts every second step
CONTROL_STEP_COUNT = 1000
TRACK_HALF_LENGTH = 2.4  # m
FAILURE_ANGLE = math.radians(36)
INPUTS = ["position", "speed", "long_angle", "long_rate", "short_angle", "short_rate"]
INPUT_SCALES = np.array([4.8, 2.0, 0.52, 2.0, 0.52, 2.0])  # the inputs are divided by these
INITIAL_STATE = np.array([0.0, 0.0, math.radians(4), 0.0, 0.0, 0.0])
INITIAL_NOISE = np.array([0.5, 0.1, 0.02, 0.05, 0.02, 0.05])  # half-widths of uniform noise
WEIGHT_COUNT = 33


@numba.njit
def compute_derivative(state, force, out):
    """Write the time derivative of `state` to `out`."""
    mass = CART_MASS
    for pole in range(2):
        angle = state[2 + 2 * pole]
        angular_velocity = state[3 + 2 * pole]
        cos = math.cos(angle)
        sin = math.sin(angle)
        moment = MASSES[pole] * HALF_LENGTHS[pole]
        pole_term = HINGE_FRICTION * angular_velocity / moment + GRAVITY * sin
        force += moment * angular_velocity**2 * sin + 0.75 * MASSES[pole] * cos * pole_term
        mass += MASSES[pole] * (1 - 0.75 * cos**2)
        out[2 + 2 * pole] = cos  # stored here until the cart's acceleration is known
        out[3 + 2 * pole] = pole_term
    out[0] = state[1]
    out[1] = force / mass
    for pole in range(2):
        cos = out[2 + 2 * pole]
        pole_term = out[3 + 2 * pole]
        out[2 + 2 * pole] = state[3 + 2 * pole]
        out[3 + 2 * pole] = -0.75 * (out[1] * cos + pole_term) / HALF_LENGTHS[pole]


@numba.njit
def advance_state(state, force, scratch):
    """Apply one fourth-order Runge-Kutta step to `state`, in place. `scratch` is (5, 6)."""
    trial_state = scratch[4]
    compute_derivative(state, force, scratch[0])
    for stage, fraction in enumerate((0.5, 0.5, 1.0)):
        for i in range(6):
            trial_state[i] = state[i] + fraction * TIME_STEP * scratch[stage, i]
        compute_derivative(trial_state, force, scratch[stage + 1])
    for i in range(6):
        state[i] += (
            TIME_STEP / 6 * (scratch[0, i] + 2 * (scratch[1, i] + scratch[2, i]) + scratch[3, i])
        )


@numba.njit
def double_pole(policy, rng):
    """Return the negated fraction of steps with both poles up and the cart on its track."""
    state = INITIAL_STATE + INITIAL_NOISE * rng.uniform(-1, 1, 6)
    scratch = np.empty((5, 6))
    for step in range(CONTROL_STEP_COUNT):
        force = MAX_FORCE * policy(state / INPUT_SCALES)[0]
        advance_state(state, force, scratch)
        advance_state(state, force, scratch)
        if abs(state[0]) > TRACK_HALF_LENGTH or max(abs(state[2]), abs(state[4])) > FAILURE_ANGLE:
            return -step / CONTROL_STEP_COUNT
    return -1.0


def policy_problem():
    """Return the task as a `PolicyProblem`."""
    return ll.PolicyProblem(double_pole, INPUTS, ["push"], hidden=(4,), squash=True)


make_policy = policy_problem().policy


def compute_episode_loss(weights, rng):
    """Return one episode's loss as a function of the 33 `weights`."""
    return double_pole(make_policy(weights), rng)


def function_problem():
    """Return the task as a `FunctionProblem`, which hides the network structure."""
    return ll.FunctionProblem(compute_episode_loss, x0=np.zeros(WEIGHT_COUNT), call_seconds=1e-3)


def survival(weights, episodes=200):
    """Return the mean fraction of steps survived, in episodes that no search has used."""
    rng = np.random.default_rng(2**40)
    return -np.mean([compute_episode_loss(weights, rng) for _ in range(episodes)])


if __name__ == "__main__":
    results = ll.run(policy_problem(), evaluations=5000, workers=0)
    best = results.best
    print(f"Survival: {-best.loss:.1%} +- {best.error:.1%}; re-tested {survival(best.weights):.1%}")
    results.model().to_c("double_pole.c", overwrite=True)
