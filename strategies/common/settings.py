"""The base class of all settings: immutable, validated on creation, with one-line errors."""

import inspect
import re
import textwrap
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PydanticUndefinedAnnotation, ValidationError

from lowlands.strategies.common.annotations import UnresolvedType
from lowlands.strategies.common.errors import LowlandsError, suggest_choice

PositiveInt = Annotated[int, Field(ge=1, le=2**62)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(ge=0, le=1)]


def declare_setting(default: Any, description: str) -> Any:
    """Declare a setting with `default`, and a `description` for CLI help and the reference."""
    return Field(default, description=description)


def add_argument_docs(docstring: str, descriptions: dict[str, str]) -> str:
    """Return `docstring` with the entries of `descriptions` that its "Args" section lacks."""
    text = inspect.cleandoc(docstring)
    lines = [
        textwrap.fill(
            f"{name}: {description}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name, description in descriptions.items()
        if f"\n    {name}: " not in text
    ]
    if not lines:
        return text
    if "\nArgs:" not in text:
        before, separator, after = text.partition("\n\nExample:")
        text = f"{before}\n\nArgs:{separator}{after}"
    section = re.search(r"\nArgs:(\n .*)*", text)
    assert section
    return "\n".join([text[: section.end()], *lines]) + text[section.end() :]


class Settings(BaseModel):
    """Immutable values that are validated on creation."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
    )

    def __init__(self, /, **values: Any) -> None:
        if not self.__pydantic_complete__:
            self._resolve_annotations()
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise LowlandsError(self._format_validation_error(error)) from None

    @classmethod
    def _resolve_annotations(cls) -> None:
        """Build the validator, accepting any value for a type imported only under TYPE_CHECKING."""
        placeholders: dict[str, type] = {}
        while not cls.__pydantic_complete__:
            try:
                cls.model_rebuild(_types_namespace=placeholders)
            except PydanticUndefinedAnnotation as error:
                if error.name is None or error.name in placeholders:
                    raise
                placeholders[error.name] = UnresolvedType

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if cls.__doc__:
            cls.__doc__ = add_argument_docs(cls.__doc__, cls.get_descriptions())

    @classmethod
    def get_descriptions(cls) -> dict[str, str]:
        """Return the description of each setting, by name."""
        fields = cls.model_fields.items()
        return {name: field.description for name, field in fields if field.description}

    def replace(self, **changes: object) -> Self:
        """Return a copy with `changes` applied.

        Args:
            **changes: Settings, as the constructor takes them.

        Returns:
            The validated copy. This instance is unchanged.

        Example:
            >>> ll.Islands().replace(islands=16).islands
            16
        """
        explicit_settings = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**explicit_settings | changes)

    @classmethod
    def _format_validation_error(cls, error: ValidationError) -> str:
        errors = error.errors()
        for details in errors:
            if details["type"] == "value_error":
                return str(details["ctx"]["error"])
        first_error = errors[0]
        name = str(first_error["loc"][0])
        if first_error["type"] == "extra_forbidden":
            return f'there is no setting "{name}"; {suggest_choice(name, cls.model_fields, 30)}'
        if first_error["type"] == "missing":
            return f'the setting "{name}" is required'
        # A union produces one error for each of its members.
        constraints = [
            details["msg"].removeprefix("Input should be ")
            for details in errors
            if details["loc"][0] == name
        ]
        received = " ".join(repr(first_error["input"]).split())[:60]
        return (
            f"{name} should be {' or '.join(list(dict.fromkeys(constraints))[:3])}; got {received}"
        )
