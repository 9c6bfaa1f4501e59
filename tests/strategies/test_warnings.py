"""Tests of the source location to which a warning is attributed."""

import importlib
import os

import pytest

from lowlands.strategies.common.errors import SOURCE_PACKAGES, emit_warning


def get_warning_filename(caller_filename):
    """Return the file of a warning that code in `caller_filename` emits."""
    code = compile("emit_warning('message')", caller_filename, "exec")
    with pytest.warns(UserWarning, match="message") as warnings:
        exec(code, {"emit_warning": emit_warning})
    return warnings[0].filename


@pytest.mark.parametrize("package", SOURCE_PACKAGES)
def test_warning_skips_frames_in_each_source_package(package, monkeypatch, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "source")
    module = importlib.import_module(package)
    monkeypatch.setattr(module, "__path__", [*module.__path__, str(tmp_path / "link")])
    assert get_warning_filename(str(tmp_path / "link/module.py")) == __file__


def test_warning_stops_at_a_directory_whose_name_only_starts_like_the_package():
    (directory,) = importlib.import_module("lowlands").__path__
    filename = os.path.join(directory + "_experiments", "script.py")
    assert get_warning_filename(filename) == filename
