"""Check that every listed minimum is a true one, on random functions, scales and precisions.

Each landscape is an exact smooth function of u, with its gradient. Lowlands sees only a rescaled,
shifted and rounded version, and SciPy verifies the results on the exact function.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import lowlands as ll

STRATEGIES = [
    ll.Restarts(),
    ll.Restarts(local="lbfgs"),
    ll.Restarts(local="stochastic"),
    ll.Restarts.textbook(),
    ll.Hopping(),
    ll.Islands(),
    ll.Islands.textbook(population=20, parents="rank"),
    ll.Annealing(),
    ll.Annealing(guided=True),
    ll.Annealing.textbook(),
]


@dataclass
class Landscape:
    value: object
    gradient: object
    box: np.ndarray  # (size, 2)
    minima_count: int | None  # Number of minima, if known.


def sample_bounds(rng, size):
    return np.column_stack([rng.uniform(-2, -1.2, size), rng.uniform(1.2, 2, size)])


def make_convex_landscape(rng, log_condition_number):
    """Return a rotated quadratic plus a quartic term, whose centre may be out of bounds."""
    size = rng.integers(1, 7)
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    matrix = rotation * 10 ** rng.uniform(0, log_condition_number, size) @ rotation.T
    centre = rng.uniform(-1.7, 1.7, size)
    return Landscape(
        lambda u: (u - centre) @ matrix @ (u - centre) + ((u - centre) ** 4).sum(),
        lambda u: 2 * matrix @ (u - centre) + 4 * (u - centre) ** 3,
        sample_bounds(rng, size),
        1,
    )


def make_separable_landscape(rng, _):
    """Return a sum of polynomials with known stationary points; a bound can be a minimum too."""
    size = rng.integers(1, 3)
    derivatives, minima_count = [], 1
    for _ in range(size):
        root_count = rng.integers(1, 5)
        roots = np.linspace(-0.7, 0.7, root_count) * (root_count > 1) + rng.uniform(
            -0.05, 0.05, root_count
        )
        sign = rng.choice([-1, 1])
        derivatives.append(np.polynomial.Polynomial.fromroots(roots) * sign * 4)
        signs = [-1, *(sign * (-1) ** k for k in range(root_count, -1, -1)), 1]
        minima_count *= sum(a < 0 < b for a, b in itertools.pairwise(signs))
    polynomials = [derivative.integ().coef[::-1] for derivative in derivatives]
    return Landscape(
        lambda u: sum(
            np.polyval(coefficients, x) for coefficients, x in zip(polynomials, u, strict=True)
        ),
        lambda u: np.array([derivative(x) for derivative, x in zip(derivatives, u, strict=True)]),
        sample_bounds(rng, size),
        minima_count,
    )


def make_sinusoidal_landscape(rng, _):
    size = rng.integers(1, 5)
    frequencies = rng.normal(0, 2, (6, size))
    phases = rng.uniform(0, 6, 6)
    return Landscape(
        lambda u: np.cos(frequencies @ u + phases).sum() + 0.3 * u @ u,
        lambda u: 0.6 * u - np.sin(frequencies @ u + phases) @ frequencies,
        sample_bounds(rng, size),
        None,
    )


def make_rescaled_problem(family, precision, has_jac, seed):
    """Return the landscape, the problem, the map from weights to u, and the loss precision.

    The precision is in the units of the exact function.
    """
    rng = np.random.default_rng(seed)
    landscape = family(rng, 7 if precision == "float64" else 2)
    size = len(landscape.box)
    scale = 10 ** rng.uniform(-9, 9, size)
    origin = scale * rng.choice([0, 1, 1e3, 1e8], size) * rng.normal(size=size)
    factor = 10 ** rng.uniform(-12, 12)
    constant = rng.choice([0, 1, 1e6] if precision == "float64" else [0, 1, 30]) * rng.normal()

    def to_u(x):
        return (x - origin) / scale

    def compute_loss(x):
        u = to_u(x)
        if precision == "float32 arguments":
            u = u.astype("float32").astype(float)
        value = landscape.value(u) + constant
        if precision == "float32 values":
            value = float(np.float32(value))
        return factor * (round(value, 6) if precision == "six decimals" else value)

    jac = (lambda x: factor * landscape.gradient(to_u(x)) / scale) if has_jac else None
    bounds = [tuple(pair) for pair in origin[:, None] + scale[:, None] * landscape.box]
    loss_precision = 3e-7 if precision == "float64" else 1e-4
    return landscape, ll.FunctionProblem(compute_loss, bounds, jac=jac), to_u, loss_precision


def verify_minima(family, precision, has_jac, seed, strategy, evaluations=20_000):
    """Verify every listed minimum with SciPy, and return the actual and expected counts."""
    landscape, problem, to_u, loss_precision = make_rescaled_problem(
        family, precision, has_jac, seed
    )
    results = ll.run(problem, strategy, evaluations=evaluations, seed=seed, workers=0)
    rng, reference_minima = np.random.default_rng(seed), []
    radius = 2 * loss_precision**0.5 + 1e-3
    for row in results.minima.itertuples():
        weights = results.weights(row.minimum)
        assert problem.loss(weights) == row.loss
        u = np.clip(to_u(weights), *landscape.box.T)
        local_bounds = np.clip(
            u[:, None] + [-radius, radius], landscape.box[:, :1], landscape.box[:, 1:]
        )
        start = np.clip(u + 1e-4 * rng.normal(size=len(u)), *local_bounds.T)
        options = {"ftol": 0, "gtol": 1e-12}
        reference = minimize(
            landscape.value, start, jac=landscape.gradient, bounds=local_bounds, options=options
        )
        assert landscape.value(u) - reference.fun <= loss_precision * max(1, abs(reference.fun)), (
            "not a local minimum"
        )
        assert all(np.abs(reference.x - other).max() > 1e-3 for other in reference_minima), (
            "duplicate minimum"
        )
        reference_minima.append(reference.x)
    assert set(results.curvature(3)["shape"]) <= {"minimum"}
    return len(reference_minima), landscape.minima_count


PRECISIONS = st.sampled_from(["float64", "float32 arguments", "float32 values", "six decimals"])
SEEDS = st.integers(0, 2**32)


@pytest.mark.parametrize("family", [make_convex_landscape, make_separable_landscape])
@settings(max_examples=12)
@given(precision=PRECISIONS, has_jac=st.booleans(), seed=SEEDS)
@pytest.mark.slow
def test_restarts_list_exactly_the_true_minima(family, precision, has_jac, seed):
    minima_count, expected_count = verify_minima(
        family, precision, has_jac, seed, ll.Restarts(), 10_000
    )
    assert minima_count == expected_count


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.label)
@settings(max_examples=6)
@given(
    family=st.sampled_from(
        [make_convex_landscape, make_separable_landscape, make_sinusoidal_landscape]
    ),
    precision=PRECISIONS,
    has_jac=st.booleans(),
    seed=SEEDS,
)
@pytest.mark.slow
def test_every_strategy_lists_only_minima(strategy, family, precision, has_jac, seed):
    minima_count, true_count = verify_minima(family, precision, has_jac, seed, strategy, 5000)
    if family is not make_sinusoidal_landscape:  # whose number of minima is unknown
        assert minima_count <= true_count
    # The polish alone may not converge in a narrow valley.
    assert minima_count or family is make_convex_landscape
