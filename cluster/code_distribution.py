"""Distribute code to workers: the package itself, and the user's functions and classes."""

import contextlib
import importlib.machinery
import importlib.util
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from lowlands.cluster.requirements import PYTHON_VERSION
from lowlands.strategies.common.errors import SOURCE_PACKAGES, LowlandsError


def check_ray_support() -> None:
    """Raise LowlandsError if this installation supports only `workers=0`."""
    if sys.version_info < PYTHON_VERSION or not importlib.util.find_spec("ray"):
        raise LowlandsError(
            "workers need Python {}.{} and Ray; pass workers=0 (--workers 0) to compute in this "
            "process".format(*PYTHON_VERSION)
        )


@contextlib.contextmanager
def stage_package() -> Iterator[Path]:
    """Yield a temporary copy of the package as a single `lowlands` directory.

    In a checkout, the package is split across three top-level directories.
    """
    ignore_patterns = shutil.ignore_patterns("__pycache__")
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in SOURCE_PACKAGES:
            source = Path(str(importlib.import_module(name).__file__)).parent
            target = Path(temp_directory, *name.split("."))
            shutil.copytree(
                source,
                target,
                ignore=ignore_patterns,
                dirs_exist_ok=True,
                copy_function=shutil.copyfile,
            )
            for path in [target, *target.rglob("*/")]:
                path.chmod(0o755)
        yield Path(temp_directory, "lowlands")


def _find_unimportable_modules(user_code: Sequence[Any], is_local: bool) -> list[ModuleType]:
    """Return the modules of `user_code` that a worker could not import."""
    install_paths = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    modules = []
    for code in user_code:
        name = str(getattr(getattr(code, "func", code), "__module__", ""))
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name != "__main__" and not file.startswith(tuple(install_paths)):
            spec = importlib.machinery.PathFinder.find_spec(name.split(".")[0])
            if not (is_local and spec and spec.origin):
                modules.append(sys.modules[name])
    return list(dict.fromkeys(modules))


@contextlib.contextmanager
def register_modules_by_value(user_code: Sequence[Any], is_local: bool) -> Iterator[None]:
    """Temporarily pickle by value the modules of `user_code` that workers cannot import."""
    from ray import cloudpickle  # not at module level: workers=0 must run without Ray

    modules = _find_unimportable_modules(user_code, is_local)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def check_serializable(user_code: Sequence[Any], is_local: bool) -> None:
    """Raise LowlandsError, naming the object, if any of `user_code` cannot be pickled."""
    check_ray_support()
    if not user_code:
        return  # before Ray is imported, so that the head process starts sooner
    from lowlands.cluster.serialization import serialize_object

    for code in user_code:
        try:
            with register_modules_by_value(user_code, is_local):
                serialize_object(code)
        except Exception as error:
            name = getattr(code, "__qualname__", type(code).__name__)
            raise LowlandsError(
                f"{name} cannot be sent to Ray's workers ({error}); create what it needs inside "
                "it, or use workers=0"
            ) from None
