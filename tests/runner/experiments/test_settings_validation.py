import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowlands as ll
from helpers.problems import make_friedman_frame, make_friedman_problem, make_xor_problem
from lowlands.settings import ExperimentSettings, TableSettings

EDGE_CASE_VALUES = st.sampled_from(
    [
        None,
        True,
        False,
        0,
        1,
        2,
        3,
        -1,
        0.5,
        1e-300,
        1e300,
        np.nan,
        np.inf,
        "",
        "auto",
        "a",
        "2",
        [],
        [1, 2],
        [[0, 1]],
        {},
    ]
)
X, Y = np.arange(20.0).reshape(10, 2), np.arange(10.0)


def try_call(function):
    """Return `function()`, or None if it raises a `LowlandsError` with a one-line message."""
    try:
        return function()
    except ll.LowlandsError as error:
        message = str(error)
    assert "\n" not in message, message
    return None


@pytest.mark.parametrize("strategy_class", [ll.Restarts, ll.Islands, ll.Annealing, ll.Hopping])
@settings(max_examples=150)
@given(data=st.data())
@pytest.mark.slow
def test_any_strategy_setting_runs_or_gives_a_one_line_error(strategy_class, data):
    values = data.draw(
        st.dictionaries(
            st.sampled_from(list(strategy_class.model_fields)), EDGE_CASE_VALUES, max_size=2
        )
    )
    results = try_call(
        lambda: ll.run(make_xor_problem(), strategy_class(**values), evaluations=1500, workers=0)
    )
    assert results is None or results.runs.evaluations[0] <= 1500


@settings(max_examples=300)
@given(
    values=st.dictionaries(
        st.sampled_from(sorted(TableSettings.model_fields.keys() - {"device"})),
        EDGE_CASE_VALUES,
        max_size=2,
    )
)
@pytest.mark.slow
def test_any_table_setting_gives_a_problem_or_a_one_line_error(values):
    table_settings = {"target": "y", "weight_decay": 0.1} | values
    problem = try_call(
        lambda: ll.NetworkProblem.from_table(make_friedman_frame(30), **table_settings)
    )
    assert problem is None or np.isfinite(problem.loss(np.zeros(problem.size)))


@given(
    values=st.dictionaries(
        st.sampled_from(list(ExperimentSettings.model_fields)), EDGE_CASE_VALUES, max_size=3
    )
)
def test_any_experiment_setting_is_accepted_or_gives_a_one_line_error(values):
    experiment_settings = try_call(lambda: ExperimentSettings(**values))
    assert experiment_settings is None or experiment_settings.model_fields_set == values.keys()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: ll.NetworkProblem(np.where(X == 7, np.nan, X), Y), r"X\[3, 1\] is nan"),
        (lambda: ll.NetworkProblem(X, np.where(Y == 2, np.inf, Y)), r"y\[2, 0\] is inf"),
        (lambda: ll.NetworkProblem(X, Y[:5]), "X has 10 rows and y has 5"),
        (lambda: ll.NetworkProblem([[1, 2], [3]], [1, 2]), "rectangular"),
        (lambda: ll.NetworkProblem(X, Y, hiden=3), 'did you mean "hidden"'),
        (lambda: ll.NetworkProblem(X, Y, (10**4, 10**4)), "the limit is 10,000,000"),
        (lambda: ll.run(make_xor_problem(), evalutions=5), 'did you mean "evaluations"'),
        (lambda: ll.run(make_xor_problem(), "islnads"), 'did you mean "islands"'),
        (lambda: ll.run(make_xor_problem(), ll.Islands), "call it"),
        (lambda: ll.run(X), "a problem is needed"),
        (
            lambda: ll.run(make_xor_problem(), ["islands"] * 2, repeats=10_000),
            "the limit is 10,000",
        ),
        (
            lambda: ll.grid(ll.Islands(), islands=range(1, 999), migrants=range(1, 999)),
            "the limit is 10,000",
        ),
        (
            lambda: ll.run(make_friedman_problem(decay="auto"), target_loss=0.1),
            "explicit weight_decay",
        ),
        (
            lambda: ll.run(ll.NetworkProblem(X, Y > 3), ll.Restarts(local="lm"), workers=0),
            "squared errors",
        ),
        (lambda: make_xor_problem().loss(np.zeros(3)), r"shape \(17,\)"),
    ],
)
def test_invalid_input_gives_a_specific_error(function, message):
    with pytest.raises(ll.LowlandsError, match=message):
        function()


def test_problem_too_large_for_memory_is_rejected_with_estimate_and_limit(monkeypatch):
    monkeypatch.setattr("lowlands.utils.memory.get_memory_limit", lambda: 10**9)
    with pytest.raises(
        ll.LowlandsError, match=r"needs about 3\.\d GB of memory, and the limit here is 1.0 GB"
    ):
        ll.NetworkProblem(X, Y, (2000, 2000))
