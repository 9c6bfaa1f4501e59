"""Test the NumPy export's template, whose cell parser must agree with `cell_transforms`."""

import datetime
import decimal
import runpy

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from helpers.models import make_model, make_parts_table
from lowlands.data.encoding import cell_transforms

TYPED_NUMBERS = [
    3,
    -0.0,
    np.float32(0.1),
    decimal.Decimal("1.50"),
    datetime.timedelta(hours=2),
    np.timedelta64(90, "m"),
]
OTHER_CELLS = [
    None,
    np.nan,
    pd.NA,
    pd.NaT,
    True,
    datetime.datetime(2020, 1, 2),
    pd.Timestamp("2020-01-02 03:04"),
    " Cre\u0300me \t Stra\u00dfe ",
]


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    path = tmp_path_factory.mktemp("numpy") / "m.py"
    make_model("number").to_numpy(path, with_std=True)
    return runpy.run_path(path)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    text=st.text("0159., '%$()eE+-\u2212\u00a0", max_size=8),
    decimal_mark=st.sampled_from(".,"),
    percent=st.booleans(),
)
@example("2 days 03:04:05.5", ".", False)
@example("($1,234.50)", ".", False)
@example("\u22121.234,5%", ",", True)
@example("1e1%", ".", True)
def test_numbers_are_parsed_as_in_predict(module, text, decimal_mark, percent):
    expected = cell_transforms.parse_number(text, decimal_mark, percent)
    assert module["_parse_number"](text, decimal_mark, percent) == expected


@pytest.mark.parametrize("cell", TYPED_NUMBERS, ids=repr)
def test_typed_numbers_are_converted_as_in_predict(module, cell):
    assert module["_parse_cell"]({}, cell, ".") == cell_transforms.convert_typed_number(cell)


@pytest.mark.parametrize("cell", [*TYPED_NUMBERS, *OTHER_CELLS], ids=ascii)
def test_labels_are_formatted_as_in_predict(module, cell):
    text = cell_transforms.format_cell(cell)
    assert module["_format_cell"](cell) == text
    assert module["_make_lookup_key"](text) == cell_transforms.make_lookup_key(text)


def test_units_are_stripped_as_in_predict(module):
    cells = np.array(["5 m/s", " 5m/s ", "m/s", "5 km/s", 5.0], object)
    expected = [cell_transforms.strip_unit(cell, "m/s") for cell in cells]
    assert module["_strip_units"](cells, "m/s").tolist() == expected


def test_empty_table_gives_empty_predictions(module):
    values, stds = module["predict"](make_parts_table()[:0], return_std=True)
    assert values.shape == stds.shape == (0,)


def test_template_syntax_in_a_column_name_stays_text(tmp_path):
    name = '{{ 1 / 0 }} {% raw %} {# """ \\'
    model = make_model("number")
    model.encoder.inputs[0].name = name
    model.to_numpy(tmp_path / "m.py")
    assert runpy.run_path(tmp_path / "m.py")["MODEL"]["inputs"][0]["name"] == name
