"""Test that the holdout error is unbiased and reported clearly.

The split is independent of the data's seed, and keeps duplicate rows on one side.
"""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowlands as ll
from lowlands.analysis.reports.search_summary import format_best_result
from lowlands.analysis.result_reader import get_reader
from lowlands.models.evaluation.bootstrap import Bootstrap


def make_problem(frame, target="y", **settings):
    return ll.NetworkProblem.from_table(frame, target, weight_decay=1e-6, **settings)


def find_common_rows(first, second):
    return {row.tobytes() for row in first} & {row.tobytes() for row in second}


@pytest.mark.parametrize("seed", [0, 1, 7])
def test_split_is_independent_of_the_seed_that_generated_the_data(seed):
    x = np.random.default_rng(seed).uniform(-3, 3, 500)
    data = ll.NetworkProblem(x, np.sin(x), split_seed=seed, standardize=False).data
    assert abs(data.x_holdout.mean()) < 0.5
    for _, validation_indices in data.split_metadata.create_folds(5, seed):
        assert abs(data.x[validation_indices].mean()) < 0.7


@given(st.integers(0, 999), st.integers(30, 80), st.integers(2, 5), st.booleans())
def test_duplicates_stay_on_one_side_of_the_split_and_of_every_fold(
    seed, distinct_count, max_copies, has_classes
):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(distinct_count, 3)), columns=["a", "b", "y"])
    frame["shade"] = rng.choice(["dark", "light"], distinct_count)
    frame.loc[:3, "a"] = np.nan
    if has_classes:
        frame["y"] = np.where(np.arange(distinct_count) % 3, "usual", "rare")
    frame = frame.loc[frame.index.repeat(rng.integers(1, max_copies + 1, distinct_count))]
    frame = frame.sample(frac=1, random_state=seed).assign(id=np.arange(len(frame)))
    data = make_problem(frame).data
    assert not find_common_rows(data.x, data.x_holdout)
    assert abs(len(data.x_holdout) - len(frame) / 5) <= max_copies + 1
    assert data.y_holdout.any(0).all()
    for train_indices, validation_indices in data.split_metadata.create_folds(5, 0):
        assert not find_common_rows(data.x[train_indices], data.x[validation_indices])


def test_duplicated_noise_does_not_leak_into_the_holdout():
    noise = pd.DataFrame(np.random.default_rng(3).normal(size=(40, 4)), columns=[*"abcy"])
    problem = make_problem(pd.concat([noise] * 5), hidden=16)
    errors = (
        ll.run(problem, evaluations=5000, workers=0)
        .errors()
        .query("metric == 'rmse'")
        .set_index("model")
    )
    assert errors.value["network"] > 0.5


def test_coincidentally_equal_rows_are_not_treated_as_duplicates():
    a, b = np.random.default_rng(0).integers(2, size=(2, 400))
    data = make_problem(pd.DataFrame({"a": a, "b": b, "y": a ^ b})).data
    assert len(find_common_rows(data.x, data.x_holdout)) == 4


def test_a_perfect_accuracy_on_groups_still_has_an_interval():
    _, low, _ = Bootstrap(30, None, np.arange(30) // 2).estimate_proportion(np.ones(30))
    assert low == pytest.approx(30 / (30 + 1.96**2))


def test_test_label_unseen_in_training_is_rejected():
    frame = pd.DataFrame({"x": np.arange(40) / 7, "y": ["pass", "fail"] * 20})
    test = pd.DataFrame({"x": [0.1, 0.2, 0.3], "y": ["pass", None, "retry"]})
    with pytest.raises(ll.LowlandsError, match=r"retry.*not in the training set"):
        make_problem(frame, test=test)
    assert len(make_problem(frame, test=test[:2]).data.x_holdout) == 1


def test_summary_reports_when_the_linear_model_is_better():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(rng.normal(size=(80, 4)), columns=[*"abcd"])
    summaries = {}
    for name, y in {"line": frame.a + rng.normal(size=80), "curve": frame.a**2}.items():
        results = ll.run(make_problem(frame.assign(y=y), name=name), evaluations=5000, workers=0)
        summaries[name] = " ".join(format_best_result(get_reader(results), name))
    assert 'worse than the linear model at "y"' in summaries["line"]
    assert "worse" not in summaries["curve"]
