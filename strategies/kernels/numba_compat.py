"""Every use of Numba's internals: `numba.core`, private options and overridden methods.

Review this module before raising the upper bound on Numba in pyproject.toml.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numba
from llvmlite import binding
from numba.core import caching, cgutils, codegen, compiler, event

# The attributes of Numba's `JITCodeLibrary` that link-only compilation overrides or accesses.
_LIBRARY_ATTRIBUTES = (
    "_final_module",
    "_finalize_final_module",
    "_finalized",
    "_get_module_for_linking",
    "_optimize_final_module",
)


def get_host_cpu_features() -> str:
    """Return the CPU features that Numba compiles for, as in "+avx,-avx512f"."""
    return codegen.get_host_cpu_features()


def allocate_on_stack(builder: Any, initial_value: Any) -> Any:
    """Emit a stack variable in the function's entry block, and return its pointer."""
    return cgutils.alloca_once_value(builder, initial_value)


def declare_function(module: Any, function_type: Any, name: str) -> Any:
    """Return the LLVM function `name` of `module`, declaring it if necessary."""
    return cgutils.get_or_insert_function(module, function_type, name)


def build_struct(context: Any, builder: Any, struct_type: Any, **members: Any) -> Any:
    """Emit a value of the Numba type `struct_type` from the LLVM values of its `members`."""
    struct = cgutils.create_struct_proxy(struct_type)(context, builder)
    for name, value in members.items():
        setattr(struct, name, value)
    return struct._getvalue()


def _define_link_only_compiler() -> type | None:
    """Return a `pipeline_class` that emits no machine code, or None if Numba lacks its bases.

    Numba optimises and assembles every function together with all its callees, so a kernel at the
    bottom of a chain of six calls passes through LLVM seven times. Only the copy in an entry point
    ever runs. Without the internals used here, kernels compile normally, which is only slower.
    """
    if not hasattr(codegen, "JITCodeLibrary") or not hasattr(compiler, "Compiler"):
        return None

    class LinkOnlyLibrary(codegen.JITCodeLibrary):
        _final_module: Any

        def _optimize_final_module(self) -> None:
            """Skip optimisation, which the entry point performs after linking."""

        def _finalize_final_module(self) -> None:
            self._finalized = True
            self._get_module_for_linking()  # caches the module that it returns
            self._finalized = False
            # Numba later writes the address of the function's environment into one of these.
            names = [variable.name for variable in self._final_module.global_variables]
            lines = [f'@"{name}" = common global i64 0' for name in names if "NumbaEnv" in name]
            self._final_module = binding.parse_assembly("\n".join(lines))
            super()._finalize_final_module()

    class LinkOnlyCompiler(compiler.Compiler):
        def compile_extra(self, function: Any) -> Any:
            with contextlib.suppress(AttributeError, TypeError):
                arguments = self.state.targetctx.codegen(), function.__qualname__
                default_library = codegen.JITCodeLibrary(*arguments)
                if all(hasattr(default_library, name) for name in _LIBRARY_ATTRIBUTES):
                    self.state.library = LinkOnlyLibrary(*arguments)
            return super().compile_extra(function)

    return LinkOnlyCompiler


# Options of `numba.njit`: no reference counting, and no wrapper for C callers.
KERNEL_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}
# Additional options for a kernel that Python never calls.
INTERNAL_KERNEL_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True}
if _link_only_compiler := _define_link_only_compiler():
    INTERNAL_KERNEL_OPTIONS["pipeline_class"] = _link_only_compiler


class FixedDirectoryLocator(caching.UserProvidedCacheLocator):
    """A cache locator that ignores the source path, which differs for each Ray cluster."""

    active_directory: ClassVar[Path | None] = None  # set by `use_cache_directory`

    def __init__(self, function: Any, path: str) -> None:
        super().__init__(function, path)
        self._directory = str(self.active_directory)

    def get_cache_path(self) -> str:
        """Return the directory in which Numba caches the kernel."""
        return self._directory

    @classmethod
    def from_function(cls, function: Any, path: str) -> "FixedDirectoryLocator":
        """Create a locator for `function`, whether or not the user has set a cache directory."""
        return cls(function, path)


@contextlib.contextmanager
def use_cache_directory(directory: Path | None) -> Iterator[None]:
    """Make `directory` the cache of the functions that are decorated with `cache=True` inside."""
    previous_locators = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{FixedDirectoryLocator.__name__}"
    FixedDirectoryLocator.active_directory = directory
    try:
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous_locators


class _CompilationListener(event.Listener):
    def __init__(self, callback: Callable[[Any], None]) -> None:
        self._callback = callback

    def on_start(self, start_event: event.Event) -> None:
        self._callback(start_event.data["dispatcher"].py_func)

    def on_end(self, end_event: event.Event) -> None:
        pass


def observe_compilations(callback: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Return a context manager that passes each Python function to `callback` as it compiles."""
    return event.install_listener("numba:compile", _CompilationListener(callback))
