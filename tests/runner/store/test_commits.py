import errno
import itertools
import json
import os
import pickle
import shutil
import signal
import zipfile

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowlands as ll
from helpers.assertions import TABLE_NAMES, assert_same_tables
from helpers.problems import (
    ROOT,
    make_core_strategies,
    make_friedman_frame,
    make_friedman_problem,
    make_xor_problem,
)
from helpers.processes import (
    read_committed_evaluations,
    start_cli_forked,
    wait_until,
)
from helpers.search_gate import SearchGate
from lowlands.store.writer import ResultsWriter
from lowlands.utils.storage import Storage

BUDGET = 16_000


def run_search(**settings):
    return ll.run(
        make_friedman_problem(),
        make_core_strategies(),
        workers=0,
        **{"evaluations": BUDGET} | settings,
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_search(out=tmp_path_factory.mktemp("finished"))


@pytest.fixture
def results_directory(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "copy")


def assert_pandas_reads_same_tables(results_directory, newer_columns=()):
    loaded = ll.load(results_directory)
    for name in TABLE_NAMES:
        raw = pd.read_parquet(results_directory / name)
        raw = raw if name == "minima" else raw.sort_values("run", kind="stable", ignore_index=True)
        pd.testing.assert_frame_equal(
            raw, getattr(loaded, name).drop(columns=list(newer_columns), errors="ignore")
        )


@pytest.mark.slow
def test_stored_tables_match_in_memory_results_and_pandas_reads_them(finished, results_directory):
    assert_same_tables(ll.load(results_directory), run_search())
    assert_pandas_reads_same_tables(results_directory)


@pytest.mark.slow
def test_extending_twice_matches_one_run_with_the_larger_budget(results_directory):
    ll.resume(results_directory, evaluations=BUDGET + 1, workers=0)
    assert_same_tables(
        ll.resume(results_directory, evaluations=2 * BUDGET, workers=0),
        run_search(evaluations=2 * BUDGET),
    )
    assert_pandas_reads_same_tables(results_directory)


@pytest.mark.slow
def test_resume_with_a_lower_target_continues_from_the_reached_one(tmp_path):
    run_search(target_loss=0.2, out=tmp_path)
    assert_same_tables(
        ll.resume(tmp_path, target_loss=0.07, workers=0), run_search(target_loss=0.07)
    )


@pytest.mark.slow
def test_resume_with_more_seconds_extends_the_search(tmp_path):
    first = run_search(evaluations=None, seconds=0.3, out=tmp_path)
    resumed = ll.resume(tmp_path, seconds=1.5, workers=0)
    assert resumed.runs.evaluations.sum() > first.runs.evaluations.sum()


def test_resuming_a_finished_experiment_changes_nothing(finished, results_directory):
    assert ll.resume(results_directory, workers=0).manifest == finished.manifest


@pytest.mark.parametrize(
    "failing_write_index", [0, 3, 9, 10, 11, 12, 14, 16, 18, 19, 20, 21, 22, 23, 24, 25, 26, 150]
)
@pytest.mark.slow
def test_full_disk_at_any_write_is_reported_and_loses_no_commit(
    finished, tmp_path, monkeypatch, failing_write_index
):
    writes = itertools.count()

    def fail_fsync(_descriptor):
        if next(writes) >= failing_write_index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("lowlands.driver.session.compute_commit_interval", lambda *_: 0)
        patch.setattr(os, "fsync", fail_fsync)
        with pytest.raises(ll.LowlandsError, match=r"cannot write to .*No space left"):
            run_search(out=tmp_path)
    has_manifest = (tmp_path / "manifest.json").exists()
    assert_same_tables(
        ll.resume(tmp_path, workers=0) if has_manifest else run_search(out=tmp_path), finished
    )
    assert_pandas_reads_same_tables(tmp_path)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """A CSV path, and the results of an uninterrupted search on it."""
    table = tmp_path_factory.mktemp("uninterrupted") / "t.csv"
    make_friedman_frame().to_csv(table, index=False)
    problem = ll.NetworkProblem.from_table(table, "y", weight_decay=1e-4)
    return table, ll.run(problem, ["islands", "restarts"], evaluations=100_000, workers=0)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
@pytest.mark.slow
def test_signalled_run_is_readable_while_running_and_resumes_identically(
    uninterrupted, tmp_path, signal_number
):
    table, expected = uninterrupted
    flags = "--target y --weight-decay 1e-4 --strategy islands --strategy restarts --workers 0"
    flags += " --evaluations 100000 --repeats 1"
    gate = SearchGate(tmp_path / "gate")
    gate.set_limit(100_000)  # half of the two runs' budget
    arguments = "run", table, *flags.split(), "--out", tmp_path / "a"
    with start_cli_forked(*arguments, gate=gate) as process:
        wait_until(lambda: read_committed_evaluations(tmp_path / "a") > gate.read_limit())
        assert all(pd.read_parquet(tmp_path / "a" / name).size for name in TABLE_NAMES)
        with pytest.raises(ll.LowlandsError, match="another writer"):
            ll.resume(tmp_path / "a", workers=0)
        process.send_signal(signal_number)
        status = process.wait_for_exit()
        output = process.read_stdout()
    assert status == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    if signal_number != signal.SIGKILL:
        assert "best loss so far" in output
        assert f"lowlands resume {tmp_path / 'a'} --workers 0" in output
    assert_same_tables(ll.resume(tmp_path / "a", workers=0), expected)


def test_keyboard_interrupt_carries_the_partial_results():
    calls = itertools.count()

    def evaluate_and_interrupt(x):
        if next(calls) == 500:
            signal.raise_signal(signal.SIGINT)
        return float(x @ x)

    with pytest.raises(KeyboardInterrupt) as interrupt_info:
        ll.run(ll.FunctionProblem(evaluate_and_interrupt, [(-1, 1)] * 2), workers=0)
    assert list(interrupt_info.value.results.runs.stop_reason) == ["interrupted"]
    assert interrupt_info.value.results.best.loss < 1e-9


def test_existing_directory_is_never_overwritten(results_directory, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "thesis.txt").write_text("mine")
    for out, message in (
        (results_directory, "already contains an experiment"),
        (tmp_path / "mine", "already exists"),
    ):
        before = sorted(out.rglob("*"))
        with pytest.raises(ll.LowlandsError, match=message):
            ll.run(make_xor_problem(), out=out)
        assert sorted(out.rglob("*")) == before


def test_second_writer_is_rejected(results_directory):
    first = ResultsWriter(Storage(results_directory), resuming=True)
    with pytest.raises(ll.LowlandsError, match="another writer"):
        ll.resume(results_directory, evaluations=2 * BUDGET, workers=0)
    first.close()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": make_friedman_problem(row_count=121)}, 'data of "table" has changed'),
        ({"problem": make_friedman_problem(decay=0.5)}, "weight_decay was 0.001 and is 0.5"),
        ({"strategies": [ll.Restarts(race=2), *make_core_strategies()[1:]]}, "race was 1 and is 2"),
        ({"evaluations": 100}, "at least 16,000"),
    ],
)
def test_changed_data_or_settings_give_a_specific_error(
    finished, results_directory, changes, message
):
    with pytest.raises(ll.LowlandsError, match=message):
        ll.resume(results_directory, workers=0, **changes)
    assert ll.load(results_directory).manifest == finished.manifest


def test_changed_data_file_is_rejected_and_a_missing_one_is_not_needed(tmp_path):
    make_friedman_frame().to_csv(table := tmp_path / "t.csv", index=False)
    ll.run(ll.NetworkProblem.from_table(table, "y"), evaluations=500, workers=0, out=tmp_path / "a")
    make_friedman_frame(seed=1).to_csv(table, index=False)
    with pytest.raises(ll.LowlandsError, match=r"t\.csv has changed"):
        ll.resume(tmp_path / "a", evaluations=1000, workers=0)
    table.unlink()
    assert ll.resume(tmp_path / "a", evaluations=1000, workers=0).runs.evaluations[0] > 500


def test_newer_format_is_rejected(results_directory):
    manifest = json.loads((results_directory / "manifest.json").read_text())
    (results_directory / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(ll.LowlandsError, match="format version 99, which is newer"):
        ll.load(results_directory)


@pytest.fixture(scope="module")
def extended():
    return run_search(evaluations=BUDGET + 3000)


@settings(max_examples=80)
@given(
    file_index=st.integers(0, 999),
    relative_offset=st.floats(0, 1),
    corruption=st.sampled_from(["flip", "flip", "cut", "delete"]),
)
@pytest.mark.slow
def test_any_file_corruption_is_reported_or_harmless(
    finished, extended, tmp_path_factory, file_index, relative_offset, corruption
):
    results_directory = shutil.copytree(
        finished.folder, tmp_path_factory.mktemp("corrupted") / "copy"
    )
    files = sorted(path for path in results_directory.rglob("*.*") if path.stat().st_size)
    path = files[file_index % len(files)]
    content = bytearray(path.read_bytes())
    content[offset := int(relative_offset * (len(content) - 1))] ^= 0x15
    path.unlink()
    if corruption != "delete":
        path.write_bytes(content[: offset if corruption == "cut" else None])
    message = None
    try:
        assert_same_tables(ll.load(results_directory), finished)
        assert_same_tables(
            ll.resume(results_directory, evaluations=BUDGET + 3000, workers=0), extended
        )
    except ll.LowlandsError as error:
        message = str(error)
    is_training_data_deleted = (corruption, path.name) == ("delete", "problem-0.zip")
    assert (
        message is None
        or ("needs the dataset" if is_training_data_deleted else path.name) in message
    )


def test_results_directory_cannot_trigger_unpickling_or_imports(results_directory, monkeypatch):
    monkeypatch.setattr(pickle, "loads", None)
    tree = json.dumps({"class": "Popen", "fields": {"args": "true"}})
    # A slow search commits twice.
    for checkpoint in (results_directory / "_state").glob("checkpoint-*"):
        with zipfile.ZipFile(checkpoint, "w") as archive:
            archive.writestr("tree.json", tree)
            archive.writestr("arrays.bin", b"")
    with pytest.raises(ll.LowlandsError, match="defines no such dataclass"):
        ll.resume(results_directory, evaluations=2 * BUDGET, workers=0)


@pytest.mark.slow
def test_format_1_directory_loads_completely_and_resumes(tmp_path):
    results_directory = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    old = ll.load(results_directory)
    assert all(len(getattr(old, name)) for name in TABLE_NAMES)
    assert_pandas_reads_same_tables(
        results_directory, newer_columns=["resolution", "best_error", "best_calls"]
    )
    problem = old.problem()
    for row in old.minima.itertuples():
        assert problem.loss(old.weights(row.minimum)) == pytest.approx(row.loss, rel=1e-10)
    assert old.predict(pd.DataFrame({"x": [1.0], "colour": ["red"]}))[0] == pytest.approx(
        2.84, abs=0.1
    )
    assert "<h1>" in (results_directory / old.report()).read_text()
    resumed = ll.resume(
        results_directory, evaluations=2 * old.manifest["settings"]["evaluations"], workers=0
    )
    assert (resumed.runs.evaluations > old.runs.evaluations).all()
