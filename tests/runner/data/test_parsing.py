"""Test the parsing of cells as numbers, labels and missing-value markers."""

import datetime
import runpy
import unicodedata

import numpy as np
import pandas as pd
import pytest

import lowlands as ll
from helpers.problems import assert_same_rows
from lowlands.data.encoding.column_encoders import CategoricalEncoder, NumericEncoder
from lowlands.data.raw_table import RawTable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROW_COUNT = 60


def make_frame(cells, rows=ROW_COUNT):
    rng = np.random.default_rng(1)
    cycled = [cells[row % len(cells)] for row in range(rows)]
    return pd.DataFrame({"c": cycled, "x": rng.normal(size=rows), "y": rng.normal(size=rows)})


def read_problem(source, target="y", **settings):
    merged_settings = {"weight_decay": 0.1, "holdout": 0, "standardize": False} | settings
    return ll.NetworkProblem.from_table(source, target, **merged_settings)


def get_column_treatment(cells, target="y", **settings):
    return read_problem(make_frame(cells), target, **settings).columns.treatment[0]


def test_typed_cells_keep_their_value_among_text_with_decimal_commas():
    cells = [6.101, "2,5", 7, "1.035", None, datetime.timedelta(minutes=2), 0.1 + 0.2]
    values = RawTable.from_dataframe(make_frame(cells, 7)).get_numbers("c")
    np.testing.assert_array_equal(values, [6.101, 2.5, 7, 1035, np.nan, 120, 0.1 + 0.2])


def test_dataframe_dtypes_are_read_like_the_equivalent_csv(tmp_path):
    n = np.arange(ROW_COUNT)
    frame = pd.DataFrame(
        {
            "shop": pd.Categorical(10 * (n % 3)),
            "wait": pd.to_timedelta(n % 7, "min").where(n != 3),
            "count": pd.Series(n % 5, dtype="Int64").where(n != 4),
            "paid": pd.Series(n % 4 == 0, dtype="boolean").where(n != 6),
            "sold": np.where(n == 5, np.nan, n % 2),
        }
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame_problem = read_problem(frame, "sold")
    csv_problem = read_problem(tmp_path / "t.csv", "sold", categorical="shop")
    assert_same_rows(frame_problem, csv_problem)
    assert [column.width for column in frame_problem.data.encoder.inputs] == [3, 2, 2, 3]
    assert (
        frame_problem.data.encoder.classes.labels
        == csv_problem.data.encoder.classes.labels
        == [0, 1]
    )


def test_percentage_is_parsed_as_a_fraction():
    text_problem = read_problem(make_frame(["12.3%", "85 %", "(7%)", "1e1%"]))
    assert_same_rows(text_problem, read_problem(make_frame([0.123, 0.85, -0.07, 0.1])))
    model = text_problem.build_model(np.ones((1, text_problem.size)))
    assert model.predict([["50%", 0]]) == model.predict([[0.5, 0]])
    with pytest.warns(UserWarning, match='"85" among percentages'):
        read_problem(make_frame(["12%", "85", "40%"]))


def test_ambiguous_decimal_point_is_rejected_and_the_setting_is_stored(tmp_path):
    (tmp_path / "t.tsv").write_text("cost\ty\n439\t1\n1.035\t2\n2.610\t4\n")
    with pytest.raises(ll.LowlandsError, match=r'line 3: column "cost" has "1.035".*--decimal'):
        read_problem(tmp_path / "t.tsv")
    problem = read_problem(tmp_path / "t.tsv", decimal=",")
    assert problem.data.x[:, 0].tolist() == [439, 1035, 2610]
    assert problem.data.encoder.read_rows(tmp_path / "t.tsv").get_numbers("cost")[1] == 1035


@pytest.mark.parametrize(
    "date_format",
    [
        "%d/%m/%y",
        "%m/%d/%y %I:%M %p",
        "%y-%m-%d",
        "%d.%m.%Y %H:%M",
        "%Y-%m-%d %I:%M:%S %p",
        "%Y-%m-%dT%H:%M:%SZ",
        "%d-%b-%y",
        "%B %d, %Y %I %p",
    ],
)
def test_dates_are_ordered_when_the_format_is_unambiguous(date_format):
    step = "7h" if "%I" in date_format or "%H" in date_format else "D"
    order = np.random.default_rng(1).permutation(ROW_COUNT)
    dates = pd.date_range("2021-01-20", periods=ROW_COUNT, freq=step)[order].strftime(date_format)
    assert (
        RawTable.from_dataframe(pd.DataFrame({"c": dates})).get_time_keys("c") == order + 1
    ).all()


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["NA", "EU", "APAC"], ["APAC", "EU", "NA"]),
        (["Na", "K", "Ca", ""], ["Ca", "K", "Na"]),
        (["++", "+", "-", "--"], ["+", "++", "-", "--"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["mW", "MW", "kW"], ["kW", "MW", "mW"]),
        (["3.10", "3.1", "beta"], ["3.1", "3.10", "beta"]),
        (["Yes", "no", "YES ", "No", "?"], ["no", "Yes"]),
        (["Café", unicodedata.normalize("NFD", "CAFÉ"), "a  b", "A b"], ["a b", "Café"]),
        (["0", "1", "1.0", "NA"], [0, 1]),
    ],
)
def test_distinct_labels_stay_separate_and_spelling_variants_merge(cells, classes):
    data = read_problem(make_frame(cells), "c").data
    assert data.encoder.classes.labels == classes
    assert set(data.y.ravel()) == {0, 1}


def test_categorical_setting_disables_label_merging():
    assert (
        get_column_treatment(["3.1", "3.10", "3.9"], categorical="c")
        == "3 categories: 3.1, 3.10, 3.9"
    )
    data = read_problem(make_frame(["red", "Red", "1", "1.0"]), categorical="c").data
    assert data.x[:, :4].sum(0).tolist() == [15] * 4


def test_missing_setting_overrides_the_default_markers():
    assert (
        get_column_treatment(["NA", "Asia", "Peru", ""], "c", missing="")
        == "3 categories: Asia, NA, Peru"
    )
    assert get_column_treatment(["NA", "EU", "UK"], "c", missing="na") == "2 categories: EU, UK"


@pytest.mark.parametrize(
    ("cells", "target", "message"),
    [
        (["NA", "Asia", "Peru"], "c", '"NA", treated as missing.*--missing ""'),
        (["x", ""], "c", "empty cells are the other class"),
        (["a", "A", "b"], "y", "one label; --categorical"),
        (["3.1", "3.10", "3.9"], "y", "same number; --categorical"),
        ([1.5, -999, 3, 20], "y", "--missing -999"),
        ([1.5, 9999, 3, 20], "c", "--missing 9999"),
        ([2, 4], "c", "only the values 2 and 4"),
    ],
)
def test_ambiguous_cells_give_a_warning(cells, target, message):
    with pytest.warns(UserWarning, match=message):
        read_problem(make_frame(cells), target)


@pytest.mark.parametrize("cells", [["x", ""], ["+", "-"], [1, None], ["a", "?", "b"], [1, None, 3]])
def test_missing_values_have_a_distinct_encoding(cells):
    encoded = read_problem(make_frame(cells), drop="x").data.x
    assert len(np.unique(encoded, axis=0)) == len(cells)


def test_high_cardinality_and_sparse_columns_are_used():
    countries = make_frame([f"Land of {k}" for k in range(41)], rows=200)
    assert read_problem(countries).columns.treatment[0].startswith("41 categories")
    assert get_column_treatment(["good", *[""] * 5, "poor", *[""] * 5]).endswith(
        "good, poor, (missing)"
    )


def test_encoders_stored_without_newer_fields_keep_their_encoding():
    table = RawTable.from_dataframe(
        pd.DataFrame({"n": ["5%", "NA", "7"], "c": ["aa", "NA", "3.10"]})
    )
    numeric_encoder = NumericEncoder("n", 2.0, 0.0, 1.0, 0.0, 9.0, 1, False)
    assert numeric_encoder.encode_column(table, "n", []).tolist() == [[5], [2], [7]]
    categorical_encoder = CategoricalEncoder("c", ["3.1", "aa"], ["3.1", "AA"], [0.25, 0.75])
    assert categorical_encoder.encode_column(table, "c", []).tolist() == [
        [0, 1],
        [0.25, 0.75],
        [1, 0],
    ]


@pytest.mark.parametrize(
    ("date_format", "first", "step"),
    [
        ("%m/%d/%y", "1955-12-31", "YE"),
        ("%d-%b-%y", "1955-01-15", "380D"),
        ("%d%b%y", "1998-03-01", "17D"),
        ("%b-%y", "1997-01-01", "MS"),
        ("%m.%Y", "2015-01-01", "MS"),
        ("%m/%Y", "2015-01-01", "MS"),
        ("%d%m%Y", "2015-01-01", "17D"),
        ("%m%d%y", "2015-01-01", "17D"),
        ("%y%m%d", "1999-01-01", "17D"),
        ("%Y%m%d", "1999-01-01", "17D"),
    ],
)
def test_short_and_compact_dates_are_ordered(date_format, first, step):
    order = np.random.default_rng(0).permutation(ROW_COUNT)
    dates = pd.date_range(first, periods=ROW_COUNT, freq=step)[order].strftime(date_format)
    assert (
        RawTable.from_dataframe(pd.DataFrame({"c": dates})).get_time_keys("c").argsort()
        == order.argsort()
    ).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["Jan-15", "Feb-15", "Jan-16"], "year, day or month first"),
        ([f"31/12/{year:02}" for year in range(100)], "century"),
        (["spring", "summer"], "neither a date nor a number"),
    ],
)
def test_times_with_an_ambiguous_order_are_rejected(cells, message):
    with pytest.raises(ll.LowlandsError, match=message):
        RawTable.from_dataframe(pd.DataFrame({"c": cells})).get_time_keys("c")


def test_leading_zero_codes_warn_and_declared_categories_are_kept():
    with pytest.warns(UserWarning, match='"01" and "1", parsed as the same number'):
        get_column_treatment(["01", "1", "2"])
    frame = make_frame(["NA", "north", "south"]).astype({"c": "category"})
    assert read_problem(frame, "c").data.encoder.classes.labels == ["NA", "north", "south"]


def test_totals_row_of_a_dataframe_is_dropped():
    frame = make_frame([1, 2, 3]).astype({"c": "Int64"})
    frame.loc["Total"] = frame.sum()
    with pytest.warns(UserWarning, match="holds totals"):
        assert len(read_problem(frame).data.x) == ROW_COUNT


def test_trailing_period_and_full_width_letters_are_spelling_variants():
    assert get_column_treatment(["male", "male.", "\uff4d\uff41\uff4c\uff45", "female"]).startswith(
        "2 cat"
    )


def test_unit_suffix_is_stripped_and_a_different_unit_is_rejected(tmp_path):
    without_units = make_frame(np.arange(ROW_COUNT) * 1.25 + 3)
    with_units = without_units.assign(
        c=[f"{value} mm" for value in without_units.c], y=[f"{y}kg" for y in without_units.y]
    )
    np.testing.assert_array_equal(
        read_problem(with_units).data.x, read_problem(without_units).data.x
    )
    np.testing.assert_array_equal(
        read_problem(with_units).data.y, read_problem(without_units).data.y
    )
    assert with_units.c[0] == "3.0 mm"
    assert get_column_treatment(["5 mg", "10 mg", "20 mg"]).startswith("3 categories")

    model = ll.run(read_problem(with_units), evaluations=200, workers=0).model()
    model.to_numpy(tmp_path / "model.py")
    exported = runpy.run_path(tmp_path / "model.py")["predict"]
    for predict in (model.predict, exported):
        np.testing.assert_allclose(predict(with_units), model.predict(without_units))
        with pytest.raises((ll.LowlandsError, ValueError), match="not a number"):
            predict(with_units.assign(c="3 cm"))


def test_prediction_rows_are_never_dropped_as_totals():
    model = ll.run(read_problem(make_frame([1, 2, 3])), evaluations=200, workers=0).model()
    rows = np.full((6, 2), 0.2)
    rows[-1] = rows[:-1].sum(0)
    assert len(model.predict(rows)) == 6
    assert len(model.predict(pd.DataFrame(rows, columns=["c", "x"]))) == 6
