"""The registry of the records that a results directory may contain, by name and version.

A registered class can be renamed or moved, and can gain a field with a default, without breaking
existing directories. Any other change to its stored fields requires the next version, and a
migration in `runner/store/migrations.py`.
"""

from collections.abc import Callable
from typing import NamedTuple


class RecordType(NamedTuple):
    """The name and version of a stored record."""

    name: str
    version: int
    stored_names: dict[str, str]  # by Python name, for each field whose two names differ


RECORD_TYPES: dict[type, RecordType] = {}
RECORD_CLASSES: dict[str, type] = {}  # by record name


def register_record[Class: type](
    name: str, version: int = 1, *, stored_names: dict[str, str] | None = None
) -> Callable[[Class], Class]:
    """Return a decorator that registers a dataclass as the stored record `name`."""

    def register_class(cls: Class) -> Class:
        all_stored_names: dict[str, str] = {}
        for base in reversed(cls.__mro__[1:]):
            all_stored_names |= RECORD_TYPES[base].stored_names if base in RECORD_TYPES else {}
        RECORD_TYPES[cls] = RecordType(name, version, all_stored_names | (stored_names or {}))
        RECORD_CLASSES[name] = cls
        return cls

    return register_class
