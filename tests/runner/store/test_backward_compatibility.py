"""Test that stored data stays readable: old formats, changed classes and user-defined records."""

import dataclasses
import importlib
import io
import json
import re
import runpy
import shutil
import sys
import zipfile
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

import pandas as pd
import pyarrow as pa
import pytest

import lowlands as ll
from helpers.problems import ROOT, TABLE_NAMES, assert_same_tables, make_friedman_problem
from lowlands.jobs import result_transfer
from lowlands.store import migrations
from lowlands.store.manifest import FORMAT_VERSION
from lowlands.store.reader import list_committed_files
from lowlands.store.serialization import read_tree, write_tree
from lowlands.strategies.common import record_registry
from lowlands.utils.storage import Storage

FIXTURES = ROOT / "tests/fixtures"
CONNECTED_FIXTURES = [
    "format-2-connected",
    *(f"format-{version}-connected-problems" for version in range(2, FORMAT_VERSION + 1)),
]
MODEL_FIXTURES = [
    f"format-{version}-{name}"
    for version in range(2, FORMAT_VERSION + 1)
    for name in ("fit", "fit-stacking", "compress")
]


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_interrupted_directory_of_every_format_loads_predicts_and_resumes(format_version, tmp_path):
    name = f"format-{format_version}-interrupted"
    directory = shutil.copytree(FIXTURES / name, tmp_path / "old")
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    old = ll.load(directory)
    assert (old.manifest["format"], old.manifest["status"]) == (format_version, "interrupted")
    for table in TABLE_NAMES:
        raw = pd.read_parquet(directory / table)
        raw = raw if table == "minima" else raw.sort_values("run", kind="stable", ignore_index=True)
        assert len(raw)
        pd.testing.assert_frame_equal(raw, getattr(old, table)[raw.columns])
    rows = pd.DataFrame(expected["rows"])
    assert list(old.predict(rows, problem="price")) == pytest.approx(expected["price"], rel=1e-12)
    for label, probabilities in old.predict_proba(rows, problem="band").items():
        assert list(probabilities) == pytest.approx(expected["band"][label], rel=1e-9)
    assert old.coverage().starts.min() > 0
    assert old.plot.islands("price").get_label() != "empty"
    assert old.plot.annealing("price").get_label() != "empty"

    result_transfer.install_commit(
        result_transfer.read_last_commit(Storage(directory)), Storage(tmp_path / "fetched"), None
    )
    assert_same_tables(ll.load(tmp_path / "fetched"), old)
    finished = ll.resume(directory, workers=0)
    extended = ll.resume(directory, evaluations=30_000, workers=0)
    assert set(finished.runs.stop_reason) == {"evaluations"}
    assert (extended.runs.evaluations > finished.runs.evaluations).all()
    assert (extended.runs.best_loss <= old.runs.best_loss).all()
    assert_same_tables(ll.load(directory), extended)


def test_results_of_the_former_device_torch_open_and_resume_on_the_cpu(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-2-torch-device", tmp_path / "old")
    stored_results = ll.load(directory)
    problem, best = stored_results.problem(), stored_results.best
    assert problem.settings.device == "cpu"
    assert problem.loss(best.weights) == pytest.approx(best.loss, rel=1e-12)
    assert ll.resume(directory, evaluations=3000, workers=0).runs.evaluations[0] > 2000


def test_old_directory_keeps_its_split_when_problems_are_passed_to_resume(tmp_path):
    shop = runpy.run_path(FIXTURES / "generators/fixture_helpers.py")["make_shop_table"]()
    directory = shutil.copytree(FIXTURES / "format-1-interrupted", tmp_path / "old")
    y_holdout = ll.load(directory).problem("price").data.y_holdout

    def make_problems(frame):
        make_problem = partial(ll.NetworkProblem.from_table, frame, hidden=2, weight_decay=1e-3)
        return [
            make_problem("price", drop="band", name="price"),
            make_problem("band", drop="price", name="band"),
        ]

    with pytest.raises(ll.LowlandsError, match="changed"):
        ll.resume(directory, make_problems(shop.assign(price=shop.price**2)), workers=0)
    resumed = ll.resume(directory, make_problems(shop), workers=0)
    assert resumed.manifest["status"] == "finished"
    assert resumed.problem("price").data.y_holdout.tolist() == y_holdout.tolist()


@pytest.mark.parametrize("name", MODEL_FIXTURES)
def test_interrupted_fit_or_compress_predicts_as_when_it_was_written(name):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    predictions = ll.load(FIXTURES / name).predict(pd.DataFrame(expected["rows"]))
    assert list(predictions) == pytest.approx(expected["price"], rel=1e-9)


@pytest.mark.parametrize("name", MODEL_FIXTURES)
def test_interrupted_fit_or_compress_resumes_to_an_accurate_model(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / "old")
    old = ll.load(directory)
    assert old.manifest["status"] == "interrupted"
    ll.resume(directory, workers=0)
    resumed = ll.load(directory)
    assert resumed.runs.stop_reason.tolist() == ["evaluations"]
    assert resumed.runs.evaluations[0] > old.runs.evaluations[0]
    # The noise has a standard deviation of 0.1, and a linear model has an RMSE of 0.47.
    assert resumed.runs.holdout_rmse[0] < 0.2


@pytest.fixture(scope="module")
def record_classes():
    """Return each built-in record class by "NAME VERSION", whatever was imported before."""
    for source in ("runner", "strategies", "cluster"):
        for path in (ROOT / source).rglob("*.py"):
            if re.search(r"^\s*@register_record\(", path.read_text(), re.MULTILINE):
                parts = path.relative_to(ROOT).with_suffix("").parts
                importlib.import_module(".".join(["lowlands", *parts]).replace(".runner.", "."))
    return {
        f"{record.name} {record.version}": cls
        for cls, record in record_registry.RECORD_TYPES.items()
        if cls.__module__.startswith("lowlands.")
    }


@pytest.fixture(scope="module")
def listed_fields():
    """Return the stored field names in records.json, by "NAME VERSION".

    Add new records and versions to that file, and never remove one. Prefix a field with "+" if
    it was added, with a default, after its record version was released.
    """
    return json.loads((FIXTURES / "records.json").read_text())


def test_every_listed_record_is_registered(record_classes, listed_fields):
    assert {key.split()[0] for key in listed_fields} == {key.split()[0] for key in record_classes}


def test_every_record_is_written_with_exactly_its_listed_fields(record_classes, listed_fields):
    for key, cls in record_classes.items():
        instance = object.__new__(cls)
        for record_field in dataclasses.fields(cls):
            object.__setattr__(instance, record_field.name, None)
        node = serialize_to_node(instance)
        assert f"{node['record']} {node['version']}" == key
        expected = [name.removeprefix("+") for name in listed_fields[key]]
        assert sorted(node["fields"]) == sorted(expected), key


def test_every_listed_record_version_is_read_with_its_released_fields(
    record_classes, listed_fields
):
    classes_by_name = {key.split()[0]: cls for key, cls in record_classes.items()}
    for key, field_names in listed_fields.items():
        name, version = key.split()
        fields = {field_name: None for field_name in field_names if not field_name.startswith("+")}
        instance = deserialize_node({"record": name, "version": int(version), "fields": fields})
        assert type(instance) is classes_by_name[name]


def serialize_to_node(value):
    write_tree(value, buffer := io.BytesIO())
    return json.loads(zipfile.ZipFile(buffer).read("tree.json"))


def deserialize_node(node):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("tree.json", json.dumps(node))
        archive.writestr("arrays.bin", b"")
    return read_tree(pa.py_buffer(buffer.getvalue()))


def test_record_survives_class_rename_new_field_and_migrated_field_rename(monkeypatch):
    for table in (record_registry.RECORD_CLASSES, migrations.RECORD_MIGRATIONS):
        monkeypatch.setitem(table, "probe", None)

    def register_class(cls, version):
        monkeypatch.setitem(record_registry.RECORD_TYPES, cls, None)
        return record_registry.register_record("probe", version)(cls)

    @dataclass
    class First:
        size: int

    @dataclass
    class Renamed:
        size: int
        notes: list = field(default_factory=list)

    @dataclass
    class Changed:
        count: int

    write_tree(register_class(First, 1)(3), buffer := io.BytesIO())
    content = pa.py_buffer(buffer.getvalue())
    register_class(Renamed, 1)
    assert read_tree(content) == Renamed(3, [])
    register_class(Changed, 2)
    monkeypatch.setitem(
        migrations.RECORD_MIGRATIONS, ("probe", 1), lambda old: {"count": old["size"]}
    )
    assert read_tree(content) == Changed(3)
    with pytest.raises(ll.LowlandsError, match="upgrade Lowlands"):
        deserialize_node({"record": "probe", "version": 3, "fields": {"count": 1}})


class DrawRow(NamedTuple):
    number: int
    loss: float
    note: str | None = None
    worker: str = ""


class CustomTableStrategy(ll.Strategy):
    tables: ClassVar = {"draws": DrawRow}

    def start(self, objective):
        import elsewhere

        return elsewhere.State()

    def plan(self, state, effort):
        state.planned_count += 1
        return state.planned_count

    def work(self, task, context):
        losses = context.losses(context.objective.draw(context.rng, 10))
        context.log.add("draws", DrawRow(task, losses.min()))
        return task

    def absorb(self, state, outcome, rng, log):
        log.add("draws", DrawRow(-outcome, 0.0, "absorbed"))


def test_strategy_with_external_state_class_and_custom_table_resumes(tmp_path, monkeypatch):
    source = "import dataclasses\n@dataclasses.dataclass\nclass State:\n  planned_count: int = 0\n"
    (tmp_path / "elsewhere.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    ll.run(
        make_friedman_problem(),
        CustomTableStrategy(),
        evaluations=200,
        workers=0,
        out=tmp_path / "a",
    )
    del sys.modules["elsewhere"]
    resumed = ll.resume(
        tmp_path / "a", strategies=CustomTableStrategy(), evaluations=400, workers=0
    )
    uninterrupted = ll.run(
        make_friedman_problem(), CustomTableStrategy(), evaluations=400, workers=0
    )
    del sys.modules["elsewhere"]
    assert_same_tables(resumed, uninterrupted)
    assert list(uninterrupted.table("draws").number[:4]) == [1, -1, 2, -2]
    for table in (resumed.table("draws"), pd.read_parquet(tmp_path / "a/draws")):
        pd.testing.assert_frame_equal(table, uninterrupted.table("draws"))
    with pytest.raises(ll.LowlandsError, match='did you mean "draws"'):
        resumed.table("draw")


def test_connected_directory_loads_its_saddles_and_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-2-connected", tmp_path / "old")
    old = ll.load(directory)
    pd.testing.assert_frame_equal(pd.read_parquet(directory / "saddles"), old.saddles)
    losses = [old.problem().loss(old.saddle_weights(k)) for k in old.saddles.saddle]
    assert losses == pytest.approx(old.saddles.loss.tolist(), rel=1e-10)
    assert set(old.connect(4, effort=0.25, workers=0).saddles.loss) > set(old.saddles.loss) != set()


def assert_weights_reproduce_losses(results):
    for row in results.minima.itertuples():
        loss = results.problem(row.problem).loss(results.weights(row.minimum))
        assert loss == pytest.approx(row.loss, rel=1e-10)


def list_connect_minima_losses(results):
    return results.minima.loss[results.minima.found_by == "connect"].tolist()


@pytest.mark.parametrize("name", CONNECTED_FIXTURES)
def test_connected_directory_loads_the_tables_that_it_published(name):
    results = ll.load(FIXTURES / name)
    for table in ("minima", "saddles"):
        published = pd.read_parquet(FIXTURES / name / table)
        pd.testing.assert_frame_equal(getattr(results, table), published, check_exact=True)
    published = pd.read_parquet(FIXTURES / name / "descents").sort_values("run", kind="stable")
    assert results.descents.minimum.equals(published.minimum.reset_index(drop=True))
    assert_weights_reproduce_losses(results)


@pytest.mark.parametrize("name", CONNECTED_FIXTURES)
def test_minima_of_connect_belong_to_no_run(name):
    results = ll.load(FIXTURES / name)
    result_set = results.result_set
    tables = result_set.summary_tables
    is_from_search = (results.minima.found_by != "connect").tolist()
    assert not all(is_from_search)
    assert result_set.get_search_minima_mask().tolist() == is_from_search
    for column in ("first_run", "first_find"):
        assert tables.minima[column].is_valid().to_pylist() == is_from_search
    for table in (tables.links, result_set.get_table("finds")):
        assert set(table["run"].to_pylist()) == set(results.runs.run)


@pytest.mark.parametrize("name", CONNECTED_FIXTURES)
def test_connected_directory_connects_further_and_keeps_its_minima(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / "old")
    old = ll.load(directory)
    old.connect(4, old.problems[0], evaluations=200_000, workers=0)
    new = ll.load(directory)
    assert new.manifest["format"] == FORMAT_VERSION
    assert set(list_connect_minima_losses(new)) >= set(list_connect_minima_losses(old))
    assert set(new.saddles.loss) >= set(old.saddles.loss)
    assert_weights_reproduce_losses(new)


@pytest.mark.parametrize("name", CONNECTED_FIXTURES)
def test_connected_directory_resumes_its_search_and_keeps_its_saddles(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / "old")
    old = ll.load(directory)
    ll.resume(directory, evaluations=2 * old.manifest["settings"]["evaluations"], workers=0)
    new = ll.load(directory)
    assert (new.runs.evaluations > old.runs.evaluations).all()
    columns = ["loss", "barrier_a", "barrier_b"]
    pd.testing.assert_frame_equal(new.saddles[columns], old.saddles[columns], rtol=0, atol=1e-9)
    assert_weights_reproduce_losses(new)


@pytest.mark.parametrize("name", CONNECTED_FIXTURES)
def test_resuming_a_finished_connected_directory_keeps_the_minima_of_connect(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / "old")
    ll.resume(directory, workers=0)
    assert_same_tables(ll.load(directory), ll.load(FIXTURES / name))
    assert_weights_reproduce_losses(ll.load(directory))


@pytest.mark.parametrize("name", CONNECTED_FIXTURES)
def test_commit_deletes_the_previous_file_of_the_minima_of_connect(name, tmp_path):
    directory = shutil.copytree(FIXTURES / name, tmp_path / "old")
    old = ll.load(directory)
    manifest = old.connect(4, old.problems[0], evaluations=1000, workers=0).manifest
    paths = {f"_state/{path.name}" for path in directory.glob("_state/*.parquet")}
    assert paths <= set(list_committed_files(manifest))


def test_renamed_field_keeps_its_stored_name_also_in_a_subclass(monkeypatch):
    @dataclass
    class Base:
        row_count: int

    @dataclass
    class Derived(Base):
        column_count: int

    for cls, stored_names in (Base, {"row_count": "rows"}), (Derived, {"column_count": "width"}):
        monkeypatch.setitem(record_registry.RECORD_CLASSES, cls.__name__, None)
        monkeypatch.setitem(record_registry.RECORD_TYPES, cls, None)
        record_registry.register_record(cls.__name__, stored_names=stored_names)(cls)

    node = serialize_to_node(Derived(3, 4))
    assert node["fields"] == {"rows": 3, "width": 4}
    assert deserialize_node(node) == Derived(3, 4)
