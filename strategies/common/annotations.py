"""Inspecting user code whose annotations name types that are imported only under TYPE_CHECKING.

Python 3.14 evaluates annotations on first access, which raises NameError for such names. The
branches for older versions serve `workers=0` on Python 3.12.
"""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import core_schema

if sys.version_info >= (3, 14):
    from annotationlib import Format


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function` without evaluating its annotations."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def get_field_types(cls: type, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the types of the fields of `cls`, looking up forward references in `namespace` first.

    A name that is defined nowhere stays a `ForwardRef`, or raises NameError before Python 3.14.
    """
    if sys.version_info >= (3, 14):
        return typing.get_type_hints(cls, localns=namespace, format=Format.FORWARDREF)
    return typing.get_type_hints(cls, localns=namespace)


class _UnresolvedTypeMeta(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):  # typing and Pydantic probe for their own protocols
            raise AttributeError(name)
        return cls

    def __getitem__(cls, _arguments: object) -> type:
        return cls


class UnresolvedType(metaclass=_UnresolvedTypeMeta):
    """Placeholder for a type or module that is undefined at run time. Pydantic accepts any value.

    Its attributes and subscripts are the class itself, so `npt.NDArray[np.float64]` evaluates.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: Any) -> core_schema.CoreSchema:
        return core_schema.any_schema()
