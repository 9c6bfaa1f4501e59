"""Rendering of the self-contained HTML report, and of the summary for a notebook."""

import base64
import io
import warnings
from importlib import resources
from typing import Any

import jinja2
import matplotlib

from lowlands.analysis.plots.style import Figure, assign_colours, is_placeholder
from lowlands.analysis.reports.presenter import Presenter, Table
from lowlands.utils.formatting import format_number

MAX_TITLE_PROBLEMS = 3


def _to_svg_data_uri(figure: Figure) -> str:
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lowlands"}),
        warnings.catch_warnings(),
    ):
        # The browser renders the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _format_rows(table: Table) -> list[list[str]]:
    rows = table.frame.head(table.max_rows).astype(object).itertuples(index=False)
    return [[format_number(cell, 6) for cell in row] for row in rows]


def _load_template(presenter: Presenter) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"svg_data_uri": _to_svg_data_uri, "formatted_rows": _format_rows}
    environment.tests |= {"placeholder": is_placeholder}
    colours = assign_colours(presenter.reader.strategy_names)
    hex_colours = {name: matplotlib.colors.to_hex(colour) for name, colour in colours.items()}
    source = resources.files("lowlands.analysis.reports").joinpath("report.html").read_text("utf-8")
    return environment.from_string(source, {"strategy_colours": hex_colours})


def render_report(presenter: Presenter) -> str:
    """Render the full HTML report that `presenter` builds."""
    names = presenter.reader.problem_names
    ellipsis = ", ..." if len(names) > MAX_TITLE_PROBLEMS else ""
    return _load_template(presenter).render(
        title=", ".join(names[:MAX_TITLE_PROBLEMS]) + ellipsis,
        report=presenter.build_report(),
        manifest=presenter.reader.manifest,
    )


def render_notebook_summary(presenter: Presenter) -> str:
    """Render the short HTML summary for a notebook cell that `presenter` builds."""
    macros: Any = _load_template(presenter).module
    return str(macros.render_summary(presenter.build_notebook_summary()))
