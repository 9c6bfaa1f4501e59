import re

import numpy as np
import pytest
from scipy.optimize import Bounds, rosen, rosen_der

import lowlands as ll
from benchmarks.functions import make_relu_student_problem
from helpers.problems import get_dataset_path

exp = np.exp
NIST_MODELS = {
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "Gauss1": lambda b, x: (
        b[0] * exp(-b[1] * x) + sum(b[k] * exp(-(((x - b[k + 1]) / b[k + 2]) ** 2)) for k in (2, 5))
    ),
    "Lanczos3": lambda b, x: sum(b[k] * exp(-b[k + 1] * x) for k in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Thurber": lambda b, x: np.polyval(b[3::-1], x) / np.polyval([*b[:3:-1], 1], x),
}


def evaluate_camel(p):
    x, y = p.T
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


def evaluate_himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


def evaluate_shubert(p, j=np.arange(1, 6)):  # noqa: B008
    return (np.cos(np.outer(p, j + 1) + j) @ j).prod()


def run_search(problem, *strategies, **settings):
    return ll.run(problem, list(strategies), workers=0, **settings)


@pytest.mark.parametrize("name", NIST_MODELS)
@pytest.mark.slow
def test_nist_certified_values_from_the_far_start(name):
    text = get_dataset_path(f"nist/{name}.dat").read_text()
    start, _, values, errors = np.array(
        re.findall(r"b\d+ = +(\S+) +(\S+) +(\S+) +(\S+)", text), float
    ).T
    y, x = np.loadtxt(text.splitlines()[60:]).T
    problem = ll.LeastSquaresProblem(lambda b: NIST_MODELS[name](b, x) - y, x0=start)
    results = run_search(problem, evaluations=20_000)
    assert results.best.loss == pytest.approx(
        float(re.search(r"Sum of Squares: +(\S+)", text)[1]), rel=1e-6
    )
    # Compared in sorted order, because the terms can be permuted.
    parameters = results.parameters()
    assert sorted(parameters.value.abs()) == pytest.approx(sorted(abs(values)), rel=1e-4)
    assert sorted(parameters.standard_error) == pytest.approx(sorted(errors), rel=1e-3)


@pytest.mark.parametrize(
    ("function", "bounds", "minima_count", "optimum"),
    [
        (evaluate_camel, [(-3, 3), (-2, 2)], 6, -1.031628453),
        (evaluate_himmelblau, [(-5, 5)] * 2, 4, 0),
    ],
)
@pytest.mark.slow
def test_all_minima_are_found_and_no_others(function, bounds, minima_count, optimum):
    minima = run_search(ll.FunctionProblem(function, bounds), evaluations=30_000).minima
    assert len(minima) == minima_count
    assert list(minima.loss[:2]) == pytest.approx([optimum] * 2, abs=1e-9)


@pytest.mark.parametrize(
    ("function", "bounds", "optimum", "expected_counts"),
    [
        (evaluate_shubert, (-10, 10), -186.7309088, {18}),
        (lambda p: -np.sin(10 * np.log(p)).sum() / 2, (0.25, 10), -1, {35, 36}),
    ],
    ids=["shubert", "vincent"],
)
@pytest.mark.slow
def test_niching_functions(function, bounds, optimum, expected_counts):
    minima = run_search(ll.FunctionProblem(function, [bounds] * 2), evaluations=80_000).minima
    assert (minima.loss < optimum + 1e-5).sum() in expected_counts


@pytest.mark.parametrize(("k", "level"), [(8, 0.02150804), (9, 0.02001418)])
@pytest.mark.slow
def test_safran_and_shamirs_spurious_minima(k, level):
    minima = run_search(make_relu_student_problem(k), ll.Restarts(starts=60)).minima
    assert np.abs(minima.loss - level).min() < 5e-9
    assert abs(minima.loss[0]) < 1e-12


@pytest.mark.parametrize("jac", [None, "3-point", rosen_der, True])
def test_call_count_matches_the_reported_evaluations(jac):
    calls = []

    def count_calls(function):
        return lambda x: calls.append(1) or function(x)

    value, gradient = count_calls(rosen), count_calls(rosen_der)
    fun = (lambda x: (value(x), gradient(x))) if jac is True else value
    problem = ll.FunctionProblem(fun, Bounds(-2, [2, 2, 2]), jac=gradient if callable(jac) else jac)
    results = run_search(problem, evaluations=3001)
    assert len(calls) == results.runs.evaluations[0] <= 3001
    assert results.best.loss < 1e-8


def test_vectorized_function_receives_batches_and_gives_the_same_search():
    shapes = set()

    def evaluate_quadratic(p):
        shapes.add(p.shape)
        return (p * p - p + 1).sum(-1)

    problems = [
        ll.FunctionProblem(evaluate_quadratic, [(-3, 3)] * 2, vectorized=v) for v in (True, False)
    ]
    a, b = (run_search(p, ll.Restarts(), ll.Islands.textbook(), evaluations=2000) for p in problems)
    assert list(a.descents.loss) == list(b.descents.loss)
    assert list(a.generations.mean_loss) == list(b.generations.mean_loss)
    assert {(2,), (3, 2), (200, 2)} <= shapes


def test_search_around_x0_spans_orders_of_magnitude():
    def evaluate_double_well(x):
        return (
            1
            - np.exp(-(np.log(abs(x[0]) / 3e-3) ** 2)) / 2
            - np.exp(-4 * np.log(abs(x[0]) / 0.9) ** 2) * (x[0] > 0)
        )

    assert run_search(
        ll.FunctionProblem(evaluate_double_well, x0=[2e-3]), evaluations=5000
    ).best.weights == pytest.approx([0.9], rel=1e-4)


def test_x0_on_a_saddle_is_not_listed_as_a_minimum():
    problem = ll.FunctionProblem(evaluate_camel, [(-3, 3), (-2, 2)], x0=[0, 0], jac="3-point")
    results = run_search(problem, evaluations=20_000)
    assert (results.descents.loss[0], results.descents.outcome[0]) == (0, "saddle")
    assert len(results.minima) == 6


def test_a_canonical_form_merges_equivalent_minima():
    def count_minima(**settings):
        problem = ll.FunctionProblem(
            lambda x: ((np.sort(x) - [1, 2]) ** 2).sum(), [(0, 3)] * 2, **settings
        )
        return len(run_search(problem, evaluations=2000).minima)

    assert (count_minima(), count_minima(canonical=np.sort)) == (2, 1)


def test_exception_fails_one_descent_and_mutating_the_argument_is_safe():
    def evaluate_and_mutate(x):
        if x[0] < 0:
            raise ValueError("negative mass")
        value = float(((x - 0.5) ** 2).sum())
        x[:] = 99
        return value

    results = run_search(ll.FunctionProblem(evaluate_and_mutate, [(-1, 1)] * 2), evaluations=1000)
    assert set(results.descents.message[results.descents.outcome == "failed"]) == {
        "ValueError: negative mass"
    }
    assert results.best.weights == pytest.approx([0.5, 0.5], abs=1e-6)


def test_a_function_that_always_fails_stops_with_its_traceback():
    with pytest.raises(
        ll.LowlandsError, match=r"(?s)Traceback.*test_reference_functions\.py.*ZeroDivisionError"
    ):
        run_search(ll.FunctionProblem(lambda x: 1 / 0, x0=[1]), evaluations=10**9)


@pytest.mark.slow
def test_resume_rejects_a_function_with_other_data(tmp_path):
    def make_problem(data):
        return ll.LeastSquaresProblem(lambda b: b[0] - data, x0=[1])

    run_search(make_problem(np.arange(3.0)), evaluations=100, out=tmp_path)
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(tmp_path, make_problem(np.arange(4.0)), evaluations=200, workers=0)
    assert ll.resume(
        tmp_path, make_problem(np.arange(3.0)), evaluations=200, workers=0
    ).best.loss == pytest.approx(2)
    assert "The best point is" in open(ll.load(tmp_path).report()).read()  # noqa: SIM115


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give bounds, an initial guess"),
        ({"bounds": [(1, 0)]}, r"bounds\[0\] should be \(low, high\)"),
        ({"bounds": [(0, 1)], "x0": [2]}, "outside its bounds"),
        ({"bounds": [(0, 1)] * 3, "x0": [0, 0]}, "pair for each parameter"),
        ({"x0": [np.nan]}, "finite"),
        ({"x0": [1], "names": ["a", "b"]}, "2 names for 1"),
    ],
)
def test_invalid_search_space_gives_a_specific_error(settings, message):
    with pytest.raises(ll.LowlandsError, match=message):
        ll.FunctionProblem(rosen, **settings)
