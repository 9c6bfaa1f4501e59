"""Tests that only the two compatibility modules use the internals of Ray and Numba."""

import ast
import re

import pytest

from helpers.problems import ROOT

COMPAT_FILES = {"ray": "cluster/ray_compat.py", "numba": "strategies/kernels/numba_compat.py"}
# The parts of each library that its documentation presents as API, besides its top-level names.
PUBLIC_MODULES = {
    "ray": {"cloudpickle", "exceptions", "job_submission", "util"},
    "numba": {"config", "extending", "types"},
}
# Private names that are not reached through the library's module: methods, options and error text.
INDIRECT_NAMES = {
    "ray": {"_do_request", "_temp_dir", "start_api_server", "node has died", "node was terminated"},
    "numba": {"_nrt", "_getvalue", "_final_module", "pipeline_class", "CACHE_LOCATOR_CLASSES"},
}


def iter_names(source):
    """Yield the imported names, attribute chains, keywords and strings in `source`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            case ast.Attribute():
                yield from (node.attr, ast.unparse(node))
            case ast.keyword(arg=str(name)) | ast.Constant(value=str(name)):
                yield name


def is_private_name(name, library):
    if not re.fullmatch(rf"{library}(\.\w+)+", name):
        return name in INDIRECT_NAMES[library]
    _, first, *rest = name.split(".")
    has_underscore = any(re.match("_(?!_)", part) for part in (first, *rest))
    is_internal_module = first == "core" or (bool(rest) and first not in PUBLIC_MODULES[library])
    return has_underscore or is_internal_module


@pytest.mark.parametrize("library", COMPAT_FILES)
@pytest.mark.slow
def test_only_the_compat_module_uses_private_names(library):
    files = {
        path.relative_to(ROOT).as_posix()
        for directory in ("runner", "cluster", "strategies")
        for path in (ROOT / directory).rglob("*.py")
        if any(is_private_name(name, library) for name in iter_names(path.read_text()))
    }
    assert files == {COMPAT_FILES[library]}


@pytest.mark.parametrize(
    ("library", "source"),
    [
        ("ray", "from ray._private import node"),
        ("ray", "from ray import _config"),
        ("ray", "ray._config.initialize('')"),
        ("ray", "import_module('ray.dashboard.modules')"),
        ("ray", "ray.init(_temp_dir=path)"),
        ("numba", "from numba.core import cgutils"),
        ("numba", "from numba import core"),
        ("numba", "options = {'_nrt': False}"),
    ],
)
def test_private_name_is_detected(library, source):
    assert any(is_private_name(name, library) for name in iter_names(source))
