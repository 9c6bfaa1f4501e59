"""Test that stored training rows are readable only by the owner, and optional for the model."""

import os
import shutil
import zipfile

import numpy as np
import pytest

import lowlands as ll
from helpers.problems import make_friedman_frame
from lowlands.jobs import result_transfer
from lowlands.utils.storage import Storage

TRAINING_DATA_PATH = "_state/problem-0.zip"


def make_problem(path, **settings):
    return ll.NetworkProblem.from_table(path, "y", hidden=2, weight_decay=1e-3, **settings)


@pytest.fixture
def table_path(tmp_path):
    make_friedman_frame().to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.fixture
def results_directory(table_path, tmp_path):
    ll.run(make_problem(table_path), "restarts", evaluations=4000, workers=0, out=tmp_path / "out")
    return tmp_path / "out"


def iter_file_contents(directory):
    for path in filter(os.path.isfile, directory.rglob("*")):
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())
        else:
            yield path.read_bytes()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
def test_only_the_owner_can_read_stored_rows_including_fetched_copies(results_directory, tmp_path):
    result_transfer.install_commit(
        result_transfer.read_last_commit(Storage(results_directory)),
        Storage(tmp_path / "fetched"),
        None,
    )
    for directory in (results_directory, tmp_path / "fetched"):
        assert (directory / TRAINING_DATA_PATH).stat().st_mode & 0o777 == 0o600


def test_directory_stores_no_absolute_path_and_still_detects_changed_data(
    results_directory, table_path, tmp_path
):
    ll.load(results_directory).report()
    assert not any(
        os.fsencode(tmp_path) in content for content in iter_file_contents(results_directory)
    )
    table_path.write_text(table_path.read_text() + "\n")
    with pytest.raises(ll.LowlandsError, match="has changed"):
        ll.resume(results_directory, evaluations=5000, workers=0)


@pytest.mark.slow
def test_model_comparison_and_report_work_without_stored_rows(
    results_directory, table_path, tmp_path
):
    before = ll.load(results_directory)
    predictions = before.predict(table_path, ensemble=2)
    x = before.problem().data.x
    (results_directory / TRAINING_DATA_PATH).unlink()
    assert not any(x[0].tobytes() in content for content in iter_file_contents(results_directory))

    result_transfer.install_commit(
        result_transfer.read_last_commit(Storage(results_directory)),
        Storage(tmp_path / "fetched"),
        None,
    )
    after = ll.load(tmp_path / "fetched")
    np.testing.assert_array_equal(after.predict(table_path, ensemble=2), predictions)
    after.model().to_numpy(tmp_path / "model.py")
    assert ll.Comparison([after, ll.load(results_directory)]).table.runs.sum() == 2
    after.report(tmp_path / "report.html")
    rmse = before.errors().value[0]
    assert f"held-out RMSE: {rmse:.4g}" in (tmp_path / "report.html").read_text("utf-8")


def test_missing_rows_give_an_error_and_resume_restores_them_from_the_table(
    results_directory, table_path, tmp_path
):
    intact_directory = shutil.copytree(results_directory, tmp_path / "whole")
    (results_directory / TRAINING_DATA_PATH).unlink()
    results = ll.load(results_directory)
    for operation in (
        results.errors,
        results.curvature,
        lambda: ll.resume(results_directory, evaluations=6000),
    ):
        with pytest.raises(ll.LowlandsError, match="needs the dataset"):
            operation()
    resumed = ll.resume(results_directory, make_problem(table_path), evaluations=6000, workers=0)
    assert resumed.best.loss == ll.resume(intact_directory, evaluations=6000, workers=0).best.loss
