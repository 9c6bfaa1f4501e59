"""Help without Typer's notation for types, such as `<bool>`, `<path>` and `{FILE}`."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption


def _hide_flag_type(option: TyperOption | None) -> TyperOption | None:
    """Clear the metavar of `option` if it is a boolean flag, and return `option`.

    Typer shows the type of every option that has no metavar, even if it takes no value.
    """
    if option is not None and option.is_flag:
        option.metavar = ""
    return option


class Group(TyperGroup):
    """The top-level `lowlands` command."""

    def get_help_option(self, ctx: Any) -> TyperOption | None:
        """Return the --help option, without its type."""
        return _hide_flag_type(super().get_help_option(ctx))


class Command(TyperCommand):
    """A subcommand that describes its arguments below its summary.

    Typer's own panel of arguments always shows their types.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._usage_pieces = ["[OPTIONS]"]
        for parameter in self.params:
            if isinstance(parameter, TyperOption):
                _hide_flag_type(parameter)
            elif isinstance(parameter, TyperArgument) and not parameter.hidden:
                parameter.hidden = True
                self._usage_pieces.append(str(parameter.metavar))
                self.help = f"{self.help}\n\n{parameter.metavar}  {parameter.help}"

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the words that follow the command's name in the usage line."""
        return list(self._usage_pieces)

    def get_help_option(self, ctx: Any) -> TyperOption | None:
        """Return the --help option, without its type."""
        return _hide_flag_type(super().get_help_option(ctx))
