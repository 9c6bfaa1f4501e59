"""Shared figure style. Figures are created without pyplot, so they need no display."""

import functools
import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure as BareFigure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

# In inches. At this size, labels appear at about their nominal size on a phone.
FIGURE_WIDTH = 4.8
FIGURE_HEIGHT = 3.3
MAX_LEGEND_ENTRIES = 16  # more entries would leave too little space for the axes
MAX_LINE_POINTS = 400  # more points cannot be resolved at this figure size
# Of an axis's upper limit; in a narrower range, labels such as 2.01k are ambiguous.
NARROW_RANGE_FRACTION = 0.2
REFERENCE_LINE_COLOUR = "#888"
PLACEHOLDER_LABEL = "empty"
# The Okabe-Ito colour-blind-safe palette, followed by additional colours.
PALETTE = [
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#444444",
    "#8C564B",
    "#9467BD",
    "#9A9B22",
]


class Figure(BareFigure):
    """A Matplotlib figure that a notebook can display without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def assign_colours(names: Sequence[str]) -> dict[str, Any]:
    """Map each of `names` to a distinct colour."""
    if len(names) <= len(PALETTE):
        return dict(zip(names, PALETTE, strict=False))
    return dict(
        zip(names, matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, len(names))), strict=True)
    )


def escape_label(text: Any, max_length: int = 44) -> str:
    """Return user-supplied `text` as a label, truncated and with mathtext escaped."""
    text = "".join(c if c.isprintable() else " " for c in str(text))
    return (text if len(text) <= max_length else text[: max_length - 3] + "...").replace("$", r"\$")


def measure_max_label_width(labels: Sequence[str], font_size: float) -> float:
    """Return the width in inches of the widest of `labels` at `font_size` points."""
    font = FontProperties(size=font_size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # rendering repeats the warning where it matters
        extents = [
            text_to_path.get_text_width_height_descent(label, font, False) for label in labels
        ]
    return max(width for width, _, _ in extents) / 72


def subsample_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices in `range(count)`."""
    return np.unique(np.linspace(0, count - 1, min(count, max_count)).round().astype(int))


def format_compact_tick(value: float, _position: Any = None) -> str:
    """Format `value` as a tick label with an SI suffix, such as "20k"."""
    for magnitude, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if magnitude <= abs(value) < 1000 * magnitude:
            return f"{value / magnitude:.4g}{suffix}"
    return f"{value:.4g}"


def set_data_unit_ticks(panel: Axes) -> None:
    """Format the ticks of `panel`, with full digits on a narrow range such as years."""

    def format_tick(axis: Axis, value: float, _position: Any) -> str:
        low, high = axis.get_view_interval()
        return (
            f"{value:.8g}"
            if high - low < NARROW_RANGE_FRACTION * abs(high)
            else format_compact_tick(value)
        )

    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(ticker.FuncFormatter(functools.partial(format_tick, axis)))


def create_figure(
    x_label: str,
    y_label: str,
    legend: dict[str, Any] | None = None,
    panel_count: int = 1,
    share_x: bool = True,
) -> tuple[Figure, list[Axes]]:
    """Create a figure and its axes.

    The margins are fixed, which is several times faster than automatic layout.
    """
    entries = list((legend or {}).items())[:MAX_LEGEND_ENTRIES]
    max_label_length = max((len(escape_label(name)) for name, _ in entries), default=0)
    column_count = max(1, min(4, 56 // (max_label_length + 5)))
    top_margin = 0.15 + 0.22 * math.ceil(len(entries) / column_count)
    height = FIGURE_HEIGHT + top_margin + 0.9 * (panel_count - 1)
    figure = Figure((FIGURE_WIDTH, height))
    margins = {
        "left": 0.92 / FIGURE_WIDTH,
        "right": 0.96,
        "bottom": 0.55 / height,
        "top": 1 - top_margin / height,
    }
    margins["hspace"] = 0.15 if share_x else 0.45
    figure.subplots_adjust(**margins)
    axes = list(figure.subplots(panel_count, sharex=share_x, squeeze=False)[:, 0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#e6e6e6")
        panel.set_axisbelow(True)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(format_compact_tick)
    axes[-1].set_xlabel(x_label)
    axes[0].set_ylabel(y_label)
    if entries:
        handles = [Line2D([], [], color=colour, linewidth=3) for _, colour in entries]
        labels = [escape_label(name) for name, _ in entries]
        legend_options = {
            "frameon": False,
            "handlelength": 1,
            "columnspacing": 1,
            "handletextpad": 0.5,
        }
        figure.legend(
            handles,
            labels,
            loc="upper center",
            ncols=column_count,
            borderaxespad=0,
            **legend_options,
        )
    return figure, axes


def set_log_scale(panel: Axes, axis_name: str, low: float, high: float) -> None:
    """Use a log scale with plain labels if `low` is positive and `high` exceeds 4 x `low`."""
    if not 0 < 4 * low < high:
        return
    panel.set(**{f"{axis_name}scale": "log"})
    axis = panel.xaxis if axis_name == "x" else panel.yaxis
    subs = (1, 2, 5) if high < 60 * low else (1,)
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=7))
    axis.set_major_formatter(format_compact_tick)
    axis.set_minor_locator(ticker.NullLocator())


def set_loss_limits(panel: Axes, lowest: float, highest: float) -> None:
    """Limit the y axis to the losses from `lowest` to `highest`, clipping outliers above."""
    margin = 0.06 * (highest - lowest) or 0.01 * abs(lowest) or 1.0
    set_log_scale(panel, "y", lowest, highest)
    if panel.get_yscale() == "log":
        panel.set_ylim(lowest / (highest / lowest) ** 0.05, highest * (highest / lowest) ** 0.05)
    else:
        panel.set_ylim(lowest - margin, highest + margin)


def create_empty_figure(reason: str) -> Figure:
    """Create a placeholder figure that shows `reason`, for results with no data to plot."""
    figure = Figure((FIGURE_WIDTH, 1))
    figure.text(0.5, 0.5, textwrap.fill(reason, 55), ha="center", va="center")
    figure.set_label(PLACEHOLDER_LABEL)
    return figure


def is_placeholder(figure: Figure) -> bool:
    """Return whether `figure` comes from `create_empty_figure`."""
    return figure.get_label() == PLACEHOLDER_LABEL
