"""Compilation and caching of kernels.

No kernel uses fastmath, so newly compiled and cached code give bit-identical results. No kernel
allocates, so reference counting is disabled. Each entry point has one signature and each CPU type
has its own cache directory, so processes that race to fill the cache write identical content.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from llvmlite import binding
from numba.extending import is_jitted

from lowlands.strategies import SOURCE_DIRECTORY
from lowlands.strategies.kernels import numba_compat

_OPTIONS = {"error_model": "numpy"} | numba_compat.KERNEL_OPTIONS
_INTERNAL_OPTIONS = _OPTIONS | numba_compat.INTERNAL_KERNEL_OPTIONS


def _detect_vector_width() -> int:
    """Return the number of float64 values in one SIMD register of the host CPU."""
    features = numba_compat.get_host_cpu_features().split(",")
    if "+avx512f" in features:
        return 8
    return 4 if "+avx" in features else 2


VECTOR_WIDTH = _detect_vector_width()


def list_kernel_sources() -> list[Path]:
    """Return the source files of the kernels and of all their callees and constants."""
    patterns = [
        "kernels/*.py",
        "local/*.py",
        "mcmc/langevin_kernel.py",
        "saddles/implicit_euler.py",
        "objectives/mlp/forward_backward.py",
        "objectives/mlp/curvature.py",
        "objectives/mlp/*_kernel.py",
    ]
    return sorted(path for pattern in patterns for path in SOURCE_DIRECTORY.glob(pattern))


def _create_cache_directory() -> Path | None:
    """Create and return the kernel cache directory, or None if it is not writable.

    Its name hashes all that the machine code depends on, since hosts may share a home directory.
    Numba's own index covers neither the vector width nor the source files of callees and constants,
    and two CPU types that fill it concurrently can load each other's code.
    """
    compiler = numba.__version__, binding.llvm_version_info, sys.implementation.cache_tag
    host = binding.get_process_triple(), binding.get_host_cpu_name()
    features = numba_compat.get_host_cpu_features(), VECTOR_WIDTH
    overrides = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    digest = hashlib.sha256(repr((compiler, host, features, overrides)).encode())
    for path in list_kernel_sources():
        digest.update(path.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("lowlands")
    directory = Path(root, "kernels-" + digest.hexdigest()[:16])
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return directory if os.access(directory, os.W_OK) else None


CACHE_DIRECTORY = _create_cache_directory()


def notify_on_compilation(callback: Callable[[], None]) -> AbstractContextManager[Any]:
    """Return a context manager that calls `callback` before the first uncached kernel compiles."""
    has_notified = False

    def notify_once(function: Any) -> None:
        nonlocal has_notified
        if not has_notified and str(function.__module__).startswith("lowlands."):
            callback()
            has_notified = True

    return numba_compat.observe_compilations(notify_once)


def jit_entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """JIT-compile `function` as a kernel that Python calls, cached on disk."""
    decorator = numba.njit(cache=CACHE_DIRECTORY is not None, nogil=True, **_OPTIONS)
    with numba_compat.use_cache_directory(CACHE_DIRECTORY):
        return cast(Function, decorator(function))


def jit_internal[Function: Callable[..., Any]](function: Function) -> Function:
    """JIT-compile `function` as a kernel that only other kernels call."""
    return cast(Function, numba.njit(**_INTERNAL_OPTIONS)(function))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """JIT-compile `function` as an inlined kernel, where call overhead would exceed its work."""
    return cast(Function, numba.njit(forceinline=True, **_INTERNAL_OPTIONS)(function))


def build_dispatcher(
    kernels: Sequence[Callable[..., Any]],
) -> Callable[[int, tuple[Any, ...]], Any]:
    """Build a kernel that takes (kernel_index, arguments) and calls `kernels[kernel_index]`."""
    first_kernel = kernels[0] if is_jitted(kernels[0]) else jit_inline(kernels[0])
    if len(kernels) == 1:

        def dispatch_kernel(kernel_index: int, arguments: tuple[Any, ...]) -> Any:
            return first_kernel(*arguments)
    else:
        dispatch_remaining = build_dispatcher(kernels[1:])

        def dispatch_kernel(kernel_index: int, arguments: tuple[Any, ...]) -> Any:
            return (
                first_kernel(*arguments)
                if kernel_index == 0
                else dispatch_remaining(kernel_index - 1, arguments)
            )

    # Cached kernels with the same qualified name could collide.
    dispatch_kernel.__qualname__ += kernels[0].__name__
    return jit_inline(dispatch_kernel)
