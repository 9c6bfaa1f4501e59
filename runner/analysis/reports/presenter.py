"""The interface that decides what the summaries and the report of a `Results` object contain."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from lowlands.analysis.result_reader import get_reader

if TYPE_CHECKING:
    from lowlands.analysis.plots.style import Figure
    from lowlands.analysis.results import Results

# These limits keep the report of a large sweep small and fast to render.
MAX_PLOTTED_PROBLEMS = 6
MAX_PROBLEM_SECTIONS = 30
MAX_TABLE_ROWS = 200


class Table(NamedTuple):
    """A table, of which only the first `max_rows` rows are shown."""

    frame: pd.DataFrame
    max_rows: int = MAX_TABLE_ROWS


class CaptionedFigure(NamedTuple):
    """A figure of the report. It is omitted if `figure` is only a placeholder."""

    title: str
    caption: str
    figure: "Figure"


@dataclass
class Section:
    """Lines of text, with an optional table, figures and collapsed tables by title."""

    lines: list[str]
    table: Table | None = None
    figures: list[CaptionedFigure] = field(default_factory=list)
    details: dict[str, Table] = field(default_factory=dict)


@dataclass
class Report:
    """The contents of the HTML report."""

    overview: Section  # across problems
    sections: dict[str, Section]  # by problem name
    footer: str = ""


class Presenter(abc.ABC):
    """The descriptions of `results`. Each results class has its own subclass."""

    def __init__(self, results: "Results") -> None:
        self.results = results
        self.reader = get_reader(results)

    @abc.abstractmethod
    def format_summary(self) -> list[str]:
        """Return the lines of `repr(results)`."""

    @abc.abstractmethod
    def build_notebook_summary(self) -> Section:
        """Return the lines and the table for a notebook cell."""

    @abc.abstractmethod
    def build_terminal_summary(self) -> Sequence[str | pd.DataFrame]:
        """Return the lines and tables that a command prints when it ends."""

    @abc.abstractmethod
    def format_interruption(self) -> list[str]:
        """Return the lines that a command prints when it is interrupted."""

    @abc.abstractmethod
    def build_report(self) -> Report:
        """Return the contents of the HTML report."""
