"""Tests of the Numba internals that the kernels use, and of the fallback without them."""

import numba
import pytest
from numba.core import codegen

from lowlands.strategies.kernels import jit, numba_compat


def add_one(x):
    return x + 1


def compile_internal_kernel():
    """Call an internal kernel from compiled code, and return its code library."""
    kernel = jit.jit_internal(add_one)
    assert numba.njit(lambda x: kernel(x))(1) == 2
    (compile_result,) = kernel.overloads.values()
    return compile_result.library


def test_installed_numba_supports_link_only_compilation():
    assert list(compile_internal_kernel().get_defined_functions()) == []


def test_kernel_compiles_normally_if_a_library_attribute_is_missing(monkeypatch):
    monkeypatch.setattr(numba_compat, "_LIBRARY_ATTRIBUTES", ["_renamed_by_numba"])
    assert list(compile_internal_kernel().get_defined_functions())


def test_there_is_no_link_only_compiler_if_its_base_class_is_missing(monkeypatch):
    monkeypatch.delattr(codegen, "JITCodeLibrary")
    assert numba_compat._define_link_only_compiler() is None


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHE_DIRECTORY", tmp_path)
    return tmp_path


def test_entry_point_is_loaded_from_the_cache_directory(cache_directory):
    first, second = jit.jit_entry_point(add_one), jit.jit_entry_point(add_one)
    assert first(1) == second(1) == 2
    assert second.stats.cache_hits
    assert list(cache_directory.glob("*add_one*.nbc"))


@pytest.mark.usefixtures("cache_directory")
def test_user_function_does_not_get_the_kernel_cache_locator():
    previous_locators = numba.config.CACHE_LOCATOR_CLASSES
    jit.jit_entry_point(add_one)
    assert previous_locators == numba.config.CACHE_LOCATOR_CLASSES


def test_compilation_observer_receives_the_python_function():
    functions = []
    with numba_compat.observe_compilations(functions.append):
        numba.njit(add_one)(1)
    assert functions == [add_one]
