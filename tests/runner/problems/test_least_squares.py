"""Test fitted values and standard errors against NumPy and SciPy, and common input errors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import Bounds, curve_fit

import lowlands as ll

T = np.linspace(0, 8, 40)
NOISE = np.random.default_rng(1).normal(size=40)
Y = 3 * np.exp(-0.7 * T) + 0.02 * NOISE


def compute_decay(b):
    return b[0] * np.exp(-b[1] * T)


def compute_jacobian(b):
    return np.column_stack([np.exp(-b[1] * T), -T * compute_decay(b)])


def fit_parameters(residuals, out=None, **problem_settings):
    problem = ll.LeastSquaresProblem(residuals, **problem_settings)
    return ll.run(problem, evaluations=3000, workers=0, out=out).parameters()


def assert_fit(table, values, covariance):
    errors = np.sqrt(np.diag(covariance))
    assert list(table.standard_error) == pytest.approx(errors, rel=5e-3, abs=0)
    assert (np.abs(table.value - values) < 0.02 * errors).all()


REFERENCE = curve_fit(lambda _, *b: compute_decay(b), T, Y, [3, 1])
POWERS_OF_TEN = st.integers(-12, 12).map(lambda power: 10.0**power)


@settings(max_examples=20)
@given(width=POWERS_OF_TEN, height=POWERS_OF_TEN, origin=st.sampled_from([0, 50, -1e4, 6e9]))
@pytest.mark.slow
def test_peak_fit_is_invariant_to_scale_and_origin(width, height, origin):
    def compute_peak(t, amplitude, centre, half_width):
        return amplitude / (1 + ((t - centre) / half_width) ** 2)

    y = compute_peak(T, 1, 4, 0.8) + 0.02 * NOISE
    values, covariance = curve_fit(compute_peak, T, y, [1, 4, 1])
    scale, shift = np.array([height, width, width]), np.array([0, origin, 0])
    guess = scale * np.add(shift, [1.2, 3.7, 1])
    table = fit_parameters(
        lambda b: compute_peak(width * (origin + T), *b) - height * y,
        x0=guess,
    )
    table = table.div(scale, axis=0)
    assert_fit(table.assign(value=(table.value - shift).abs()), values, covariance)


@pytest.mark.parametrize(("origin", "degree"), [(-4, 1), (1.7e9, 1), (2000, 2)])
def test_polynomial_far_from_the_origin_has_exact_standard_errors(origin, degree):
    y = 3 + 0.1 * NOISE
    centred, covariance = np.polyfit(T, y, degree, cov=True)
    shifts = [(np.poly1d([1, -origin]) ** power).coef for power in range(degree, -1, -1)]
    basis_change = np.array([np.pad(shift, (degree + 1 - len(shift), 0)) for shift in shifts]).T
    table = fit_parameters(lambda b: np.polyval(b, origin + T) - y, x0=np.zeros(degree + 1))
    assert_fit(table, basis_change @ centred, basis_change @ covariance @ basis_change.T)


@pytest.mark.parametrize("baseline", [0, 1e3, 1e6, 1e10])
@pytest.mark.slow
def test_decay_with_a_baseline_has_exactly_one_minimum(baseline):
    values, covariance = curve_fit(lambda _, *b: compute_decay(b) + b[2], T, Y, [3, 1, 0])
    problem = ll.LeastSquaresProblem(
        lambda b: compute_decay(b) + b[2] - (baseline + Y), x0=[2, 1, baseline]
    )
    results = ll.run(problem, evaluations=20_000, workers=0)
    assert_fit(results.parameters(), np.add(values, [0, 0, baseline]), covariance)
    assert len(results.minima) == 1
    assert "noisy" not in set(results.descents.outcome)


def test_values_may_be_far_larger_than_the_guess():
    values, covariance = np.polyfit(T, 1e15 * Y, 1, cov=True)
    problem = ll.LeastSquaresProblem(lambda b: np.polyval(b, T) - 1e15 * Y, x0=[1, 1])
    results = ll.run(problem, evaluations=3000, workers=0)
    assert len(results.minima) == 1
    assert_fit(results.parameters(), values, covariance)


@pytest.mark.slow
def test_float32_data_gives_the_same_fit():
    t, y = pd.Series(T, dtype="float32"), pd.Series(Y, dtype="float32")
    assert_fit(fit_parameters(lambda b: b[0] * np.exp(-b[1] * t) - y, x0=[1, 1]), *REFERENCE)


def test_a_fixed_parameter_is_not_counted_as_free():
    table = fit_parameters(lambda b: compute_decay(b) + b[2] - Y, bounds=[(0, 10), (0, 5), (0, 0)])
    assert_fit(table[:2], *REFERENCE)
    assert table.standard_error[2] == 0


def test_only_unidentifiable_parameters_have_infinite_standard_errors():
    errors = fit_parameters(lambda b: b[2] * compute_decay(b) - Y, x0=[1, 1, 2]).standard_error
    assert list(errors) == pytest.approx([np.inf, REFERENCE[1][1, 1] ** 0.5, np.inf], rel=1e-3)


@pytest.mark.parametrize("jac", [None, lambda b: np.column_stack([np.ones(40), 1j * T])])
def test_complex_residual_counts_as_real_and_imaginary_parts(jac):
    z = 10 + 0.05j * T + 0.1 * (NOISE + 1j * NOISE[::-1])

    def compute_real_and_imaginary(_, resistance, inductance):
        return np.append(np.full(40, resistance), inductance * T)

    reference = curve_fit(compute_real_and_imaginary, T, np.append(z.real, z.imag))
    assert_fit(
        fit_parameters(lambda b: b[0] + 1j * T * b[1] - z, x0=[5, 0.02], jac=jac), *reference
    )


def test_standard_errors_are_unaffected_by_later_changes_to_the_function(tmp_path):
    data = Y.copy()
    problem = ll.LeastSquaresProblem(
        lambda b: compute_decay(b) - data, x0=[1, 1], jac=compute_jacobian
    )
    results = ll.run(problem, evaluations=1000, workers=0, out=tmp_path)
    data *= 2
    assert_fit(results.parameters(), *REFERENCE)
    assert_fit(ll.load(tmp_path).parameters(), *REFERENCE)
    with pytest.raises(ll.LowlandsError, match="has changed since the search"):
        results.curvature()


INVALID_INPUTS = {
    "column": (lambda b: compute_decay(b) - Y[:, None], {}, r"shape \(40, 40\)"),
    "gap": (lambda b: compute_decay(b) - np.where(T[7] == T, np.nan, Y), {}, r"NaN.*\(at 7\)"),
    "mask": (lambda b: compute_decay(b) - np.ma.masked_where(T[7] == T, Y), {}, r"masked \(at 7\)"),
    "mask in a list": (lambda b: [compute_decay(b) - np.ma.masked_less(Y, 0), Y], {}, "masked"),
    "no return": (lambda b: None, {}, "missing return statement"),
    "sign": (
        None,
        {"jac": lambda b: compute_jacobian(b) * [1, -1]},
        "jac is wrong for parameter 1",
    ),
    "factor": (
        None,
        {"jac": lambda b: compute_jacobian(b) * [2, 1]},
        "jac is wrong for parameter 0",
    ),
    "swapped": (None, {"jac": lambda b: compute_jacobian(b)[:, ::-1]}, "jac is wrong"),
    "transposed": (None, {"jac": lambda b: compute_jacobian(b).T}, r"shape \(40, 2\)"),
    "sides": (None, {"bounds": ([0, 0.1], [10, 10]), "x0": None}, "are ambiguous.*Bounds"),
    "sides that exclude x0": (None, {"bounds": ([0, 0], [10, 5])}, r"Bounds\(lows, highs\)"),
    "sides of three": (None, {"bounds": ([0] * 3, [9] * 3), "x0": None}, r"Bounds\(lows, highs\)"),
    "complex guess": (None, {"x0": np.array([1j, 1])}, "real number"),
}


@pytest.mark.parametrize(
    ("residuals", "problem_settings", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS
)
def test_invalid_input_gives_a_specific_error(residuals, problem_settings, message):
    with pytest.raises(ll.LowlandsError, match=message):
        fit_parameters(
            residuals or (lambda b: compute_decay(b) - Y), **{"x0": [1, 1]} | problem_settings
        )


@pytest.mark.parametrize("bounds", [[(0, 4), (0.5, 5)], ((0, 4), (0.5, 5)), Bounds([0, 0], 10)])
def test_unambiguous_bounds_are_accepted(bounds):
    assert_fit(fit_parameters(lambda b: compute_decay(b) - Y, bounds=bounds), *REFERENCE)


def test_complex_loss_is_rejected():
    with pytest.raises(ll.LowlandsError, match="complex"):
        ll.run(ll.FunctionProblem(lambda x: x[0] ** 2 + 1j, x0=[1]), workers=0)


def test_network_rejects_masked_or_complex_data_and_predicts_masked_as_missing():
    masked = np.ma.masked_where(T[7] == T, Y)
    for x, y, message in [
        (T, masked, "masked"),
        (masked, Y, "masked"),
        (T, Y + 1j, "complex"),
        (T, pd.Series(Y + 1j), "complex"),
        (pd.DataFrame({"t": T, "z": Y + 1j}), Y, "complex"),
    ]:
        with pytest.raises(ll.LowlandsError, match=message):
            ll.NetworkProblem(x, y)
    results = ll.run(ll.NetworkProblem(T, Y, 2, weight_decay=1e-4), evaluations=500, workers=0)
    masked_inputs = np.ma.masked_equal([1.0, -999], -999)
    assert list(results.predict(masked_inputs)) == list(
        results.predict(masked_inputs.filled(np.nan))
    )
