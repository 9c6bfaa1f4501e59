"""Decorators for public functions whose keyword arguments are settings.

Each setting appears in the signature, and is described only once, in its settings class.
"""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from lowlands.strategies.common.errors import LowlandsError, suggest_choice
from lowlands.strategies.common.settings import Settings, add_argument_docs


def _get_setting_descriptions(
    function: Callable[..., Any], *settings_classes: type[Settings]
) -> dict[str, str]:
    """Return the descriptions of the settings that are parameters of `function`.

    If several of `settings_classes` declare a setting, the first takes precedence.
    """
    names = inspect.signature(function).parameters
    descriptions = ChainMap(*(cls.get_descriptions() for cls in settings_classes))
    return {name: descriptions[name] for name in names if name in descriptions}


def document_settings[**Parameters, Result](
    *settings_classes: type[Settings],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Return a decorator that adds the descriptions in `settings_classes` to a docstring.

    The decorated function also suggests the closest name for an unknown keyword.
    """

    def decorate_function(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        names = [name for name in inspect.signature(function).parameters if name != "self"]

        @functools.wraps(function)
        def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            for name in keywords:
                if name not in names:
                    hint = suggest_choice(name, names, 30)
                    raise LowlandsError(f'there is no setting "{name}"; {hint}')
            return function(*arguments, **keywords)

        if function.__doc__:
            descriptions = _get_setting_descriptions(function, *settings_classes)
            wrapper.__doc__ = add_argument_docs(function.__doc__, descriptions)
        return wrapper

    return decorate_function


def document_init_settings[Class: type](settings_class: type[Settings]) -> Callable[[Class], Class]:
    """Return a class decorator like `document_settings`, for `__init__` and the class."""

    def decorate_class(cls: Any) -> Any:
        descriptions = _get_setting_descriptions(cls.__init__, settings_class)
        cls.__doc__ = add_argument_docs(cls.__doc__ or "", descriptions)
        cls.__init__ = document_settings(settings_class)(cls.__init__)
        return cls

    return decorate_class


def extract_settings(
    arguments: Mapping[str, Any], settings_class: type[Settings]
) -> dict[str, Any]:
    """Return the entries of `arguments`, a function's `locals()`, in `settings_class`."""
    return {name: arguments[name] for name in settings_class.model_fields if name in arguments}
