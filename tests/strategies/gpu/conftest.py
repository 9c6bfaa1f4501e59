import dataclasses
import importlib.util
import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def _speed_up_interpreter():
    """Remove two overheads of Triton's interpreter, which take two thirds of its time.

    It patches `triton.language` again at each call of a device function, and it computes integer
    overflow checks whose results only a debug build reads.
    """
    if os.environ["TRITON_INTERPRET"] != "1" or not importlib.util.find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    call_with_patching = interpreter.InterpretedFunction.__call__
    patched_modules = set()

    def call_device_function(function, *arguments, **keywords):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **keywords)
        patched_modules.add(function.fn.__module__)
        return call_with_patching(function, *arguments, **keywords)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patch.setattr(builder, "options", options)
        yield
