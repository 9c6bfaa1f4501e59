"""Command-line options generated from the settings classes, so each is declared once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from lowlands.strategies.common.settings import Settings

# The settings that use each metavar in the help.
_SETTINGS_BY_METAVAR = {
    "N": (
        "minima",
        "evaluations",
        "workers",
        "repeats",
        "seed",
        "split_seed",
        "ensemble",
        "max_weights",
    ),
    "N,...": ("hidden",),
    "SECONDS": ("seconds",),
    "LOSS": ("target_loss",),
    "DECAY": ("weight_decay",),
    "FRACTION": ("holdout", "within"),
    "ADDRESS": ("address",),
    "DIR": ("out",),
    "FILE": ("test",),
    "COLUMN": ("target", "drop", "numeric", "categorical", "group", "time", "weight"),
    "WEIGHTS": ("class_weight",),
    "NAME": ("activation", "loss", "encoding", "name"),
    "CHAR": ("sep", "decimal"),
    "LINE": ("header",),
    "TEXT": ("missing",),
}
_METAVARS = {name: word for word, names in _SETTINGS_BY_METAVAR.items() for name in names}


def add_settings_options(*excluded: str, **panels: type[Settings]) -> Callable[[Any], Any]:
    """Return a decorator that gives a command an option for each setting.

    The command's last parameter must be `**option_values`. Values arrive as text, or as None if
    omitted; the settings classes validate and convert them.

    Args:
        excluded: The names of settings that get no option.
        panels: The settings classes, by the title of their panel in the help.
    """

    def add_options(command: Any) -> Any:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        used_names = {parameter.name for parameter in parameters} | set(excluded)
        for title, settings_class in panels.items():
            for name, field in settings_class.model_fields.items():
                if name not in used_names:
                    used_names.add(name)
                    parameters.append(_build_parameter(name, field, title.capitalize()))
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add_options


def _format_help(name: str, field: FieldInfo) -> str:
    """Return the help text of the setting `name`, including its default.

    The default is part of the text, because the option's own default is None and Typer would show
    any other in brackets.
    """
    default = field.default
    if default is None or default is False:
        return f"{field.description}"
    if default == ():
        return f"{field.description} May be repeated."
    if default is True:
        default = f"--{name.replace('_', '-')}"
    elif isinstance(default, tuple):
        default = ",".join(map(str, default))
    return f"{field.description} Default: {default}."


def _build_parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    value_type: Any = str
    if field.annotation in (bool, bool | None):
        value_type = bool
    elif field.default == ():
        value_type = list[str]
    option = typer.Option(
        help=_format_help(name, field),
        show_default=False,
        metavar=_METAVARS.get(name, name.upper()),
        rich_help_panel=panel,
    )
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def filter_options(settings_class: type[Settings], option_values: dict[str, Any]) -> dict[str, Any]:
    """Return the `option_values` that were specified and belong to `settings_class`."""
    return {
        name: value
        for name, value in option_values.items()
        if name in settings_class.model_fields and value not in (None, [])
    }
