import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowlands as ll
from helpers.assertions import assert_same_rows
from helpers.problems import get_dataset_path

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": RNG.normal(0, 900, 40).round(2),
        "count": RNG.integers(0, 9, 40),
        "colour": RNG.choice(["red", "green", "blue"], 40),
        "price": RNG.random(40).round(4),
    }
)
FRAME.loc[[0, 7], "size"] = np.nan


def read_problem(source, target="price", **settings):
    return ll.NetworkProblem.from_table(source, target, weight_decay=0.1, **settings)


def write_file(tmp_path, text, name="t.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@settings(max_examples=150)
@given(
    sep=st.sampled_from([",", ";", "\t", "|", "   ", ", "]),
    comma=st.booleans(),
    header=st.booleans(),
    missing=st.sampled_from(["", "?", "NA", "n/a", "NaN"]),
    top=st.sampled_from(["", "\ufeff", "Prices 2024\n\n", "Prices\n(euros, net)\n", "\n\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    gaps=st.booleans(),
    trailing=st.booleans(),
    case=st.sampled_from([str, str.upper]),
)
@pytest.mark.slow
def test_all_text_formats_of_a_table_give_the_same_problem(
    tmp_path_factory, sep, comma, header, missing, top, newline, gaps, trailing, case
):
    def format_cell(value):
        text = (missing or "?" * sep.startswith(" ")) if pd.isna(value) else case(str(value))
        text = text.replace(".", ",") if comma else text
        return f'"{text}"' if "," in text and "," in sep else text

    rows = [list(FRAME.columns)] * header + FRAME.to_numpy().tolist()
    lines = [sep.join(map(format_cell, row)) + sep * trailing for row in rows]
    if gaps:
        lines[9:9] = ["", sep * (3 + trailing)]
    text = (top + "\n".join(lines) + "\n" * (1 + gaps)).replace("\n", newline)
    problem = read_problem(
        write_file(tmp_path_factory.mktemp("t"), text), " price " if header else 4
    )
    assert_same_rows(problem, read_problem(FRAME))


def test_parquet_gives_the_same_problem(tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    assert_same_rows(read_problem(tmp_path / "t.parquet"), read_problem(FRAME))


@settings(max_examples=300)
@given(
    text=st.text('ab12.,;\t "\n\r-?e', max_size=80),
    head=st.sampled_from(["", "a,b\n1,2\n3,5\n", "a;b\n1;2,5\n"]),
)
@pytest.mark.slow
def test_any_text_gives_a_problem_or_a_clear_error(tmp_path_factory, text, head):
    try:
        problem = read_problem(write_file(tmp_path_factory.mktemp("t"), head + text), 2)
    except ll.LowlandsError as error:
        problem, message = None, str(error)
    assert np.isfinite(problem.loss(np.zeros(problem.size))) if problem else "\n" not in message


@pytest.mark.parametrize(
    ("text", "message", "fixing_settings"),
    [
        (
            "a;b\n1,234;1\n5,678;2\n9,100;4\n",
            r'line 2: column "a" has "1,234".*--decimal',
            {"decimal": ","},
        ),
        (
            "a,b\n" + "1,2\n3,4\n" * 5 + "oops,5\n",
            r'line 12: column "a" has "oops"',
            {"missing": "OOPS"},
        ),
        ("a,b\n1,2\n3,4\ninf,7\n", r'line 4: column "a" has "inf"', {"missing": "inf"}),
        ("a,b\n1,2\n3,4\n5,6,7\n1,9\n", "line 4: 3 cells where the table has 2", None),
        ("a,b\n1,5,2,5\n3,5,4,5\n5,5,6,5\n", "2 column names but 4 cells", None),
        (
            "a,b\n1,2\n3,4\n\xe9,5\n".encode("cp1252"),
            "--encoding",
            {"encoding": "cp1252", "missing": "\xe9"},
        ),
        ("a,b\n1,2\n3,4\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("a,b\n", "no rows of data", None),
        ("", "is empty", None),
    ],
)
def test_ambiguous_or_malformed_file_is_rejected_and_a_setting_fixes_it(
    tmp_path, text, message, fixing_settings
):
    with pytest.raises(ll.LowlandsError, match=message):
        read_problem(write_file(tmp_path, text), "b")
    if fixing_settings:
        assert len(read_problem(tmp_path / "t.csv", "b", **fixing_settings).data.x) >= 2


def test_thousands_and_currency_signs_are_read(tmp_path):
    path = write_file(tmp_path, 'a,b\n"$1,234.50",1\n-$20,2\n"1,000,000",3\n')
    assert read_problem(path, "b", standardize=False).data.x[:, 0].tolist() == [1234.5, -20, 1e6]


@pytest.mark.parametrize(
    ("name", "target", "rows", "widths"),
    [
        ("concrete.csv", "strength", 1030, (8, 1)),
        ("concrete_semicolon.csv", "concrete compressive strength", 1030, (8, 1)),
        ("Concrete_Data.xls", 9, 1030, (8, 1)),
        ("ENB2012_data.xlsx", ["Y1", "y2"], 768, (8, 2)),
        ("auto-mpg.csv", "mpg", 398, (8, 1)),
        ("penguins.csv", "species", 344, (15, 3)),
        ("penguins_raw.csv", "Body Mass (g)", 342, (21, 1)),
        ("sonar.csv", 61, 208, (60, 2)),
        ("winequality-red.csv", "quality", 1599, (11, 1)),
        ("yacht_hydrodynamics.data", 7, 308, (6, 1)),
    ],
)
def test_real_files_need_only_a_target(name, target, rows, widths):
    data = read_problem(get_dataset_path(f"tables/{name}"), target).data
    assert len(data.x) + len(data.x_holdout) == rows
    assert (data.x.shape[1], data.y.shape[1]) == widths


def test_a_wrong_sheet_gets_a_suggestion():
    with pytest.raises(ll.LowlandsError, match='did you mean "Sheet1"'):
        read_problem(get_dataset_path("tables/Concrete_Data.xls"), 9, sheet="Shet1")


@pytest.mark.slow
def test_wide_table_matches_case_insensitively_and_limits_warnings(tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 300)).round(2)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0])
    frame.to_csv(tmp_path / "wide.csv", index=False, sep=";", decimal=",")
    problem = ll.NetworkProblem.from_table(tmp_path / "wide.csv", "y", weight_decay=0.1, holdout=0)
    results = ll.run(problem, evaluations=50, workers=0)
    other = frame.rename(columns=str.upper).iloc[:, ::-1]
    np.testing.assert_array_equal(results.predict(other), results.predict(x))
    with pytest.warns(UserWarning, match="far outside|295 more columns") as caught:
        results.predict(x + 100)
    assert len(caught) == 6
