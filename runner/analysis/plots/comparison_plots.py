"""Plots that summarise a comparison across problems."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib import ticker
from matplotlib.typing import ColorType

from lowlands.analysis.comparison import runtime_distributions
from lowlands.analysis.plots.style import (
    FIGURE_WIDTH,
    MAX_LEGEND_ENTRIES,
    Figure,
    assign_colours,
    create_figure,
    escape_label,
    measure_max_label_width,
    set_log_scale,
)

if TYPE_CHECKING:
    from lowlands.analysis.comparison.comparison import Comparison

# Dimensions of the critical-difference diagram, in inches.
ROW_HEIGHT = 0.22
BAR_SPACING = 0.09
HEADER_HEIGHT = 0.8  # for the rank axis and the critical difference
MIN_AXIS_LENGTH = 2.4
LINE_OVERHANG = 0.15  # of a strategy's line beyond the end of the axis
FONT_SIZE = 9  # points


class ComparisonFigures:
    """The plots across problems, as returned by `Comparison.plot`.

    Args:
        comparison: The comparison to plot.
        palette: A colour for each strategy. By default, colours are assigned in run order.

    Example:
        >>> comparison.plot.ecdf().savefig("ecdf.pdf")
    """

    def __init__(
        self, comparison: "Comparison", palette: Mapping[str, ColorType] | None = None
    ) -> None:
        self._comparison = comparison
        names = [name for ranking in comparison.rankings.values() for name in ranking.runs.strategy]
        self._colours = palette or assign_colours(list(dict.fromkeys(names)))

    def ecdf(
        self,
        per_dimension: bool = False,
        gaps: Sequence[float] | None = None,
        problems: str | Sequence[str] | None = None,
    ) -> Figure:
        """Plot the runtime ECDF: the fraction of targets reached, across problems.

        Args:
            per_dimension: Divide the evaluations by each problem's number of parameters.
            gaps: The target offsets, as in `Comparison.targets`.
            problems: The problems' names. Defaults to all problems that every strategy ran on.

        Returns:
            A figure with one curve for each of the best 16 strategies. If budgets differ, a dotted
            line marks the smallest.

        Example:
            >>> comparison.plot.ecdf(per_dimension=True).savefig("ecdf.pdf")
        """
        rankings = self._comparison.select_rankings(problems)
        steps = self._comparison.ecdf(per_dimension, gaps, list(rankings))
        cost_column = steps.columns[1]
        legend = {
            name: self._colours[name] for name in steps.strategy.unique()[:MAX_LEGEND_ENTRIES]
        }
        figure, (panel,) = create_figure(cost_column.replace("_", " "), "targets reached", legend)
        start = steps[cost_column].min()
        end = steps[cost_column].max()
        for strategy, colour in reversed(legend.items()):
            entry = steps[steps.strategy == strategy]
            panel.step([start, *entry[cost_column]], [0, *entry.share], where="post", color=colour)
        min_budget = min(
            runtime_distributions.get_evaluation_budget(entry, per_dimension)
            for entry in rankings.values()
        )
        if min_budget < end:
            panel.axvline(min_budget, color="#888", linestyle=":", linewidth=1)
            panel.annotate(
                "smallest budget",
                (min_budget, 1),
                (0, 5),
                textcoords="offset points",
                ha="right",
                color="#666",
                fontsize=FONT_SIZE,
            )
        panel.set_ylim(-0.02, 1.02)
        panel.yaxis.set_major_locator(ticker.MultipleLocator(0.2))
        panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        set_log_scale(panel, "x", start, end)
        return figure

    def critical_difference(self, problems: str | Sequence[str] | None = None) -> Figure:
        """Plot the critical-difference diagram of the mean ranks from `Comparison.friedman`.

        Args:
            problems: The problems' names. Defaults to all problems that every strategy ran on.

        Returns:
            A figure in which a bar joins strategies that do not differ significantly.

        Example:
            >>> comparison.plot.critical_difference().savefig("ranks.pdf")
        """
        friedman_result = self._comparison.friedman(problems)
        strategy_count = len(friedman_result.ranks)
        left_count = math.ceil(strategy_count / 2)
        labels = [
            f"{escape_label(name)} ({rank:.2f})" for name, rank in friedman_result.ranks.items()
        ]
        left_margin = measure_max_label_width(labels[:left_count], FONT_SIZE) + 2 * LINE_OVERHANG
        right_margin = measure_max_label_width(labels[left_count:], FONT_SIZE) + 2 * LINE_OVERHANG
        axis_length = max(FIGURE_WIDTH - left_margin - right_margin, MIN_AXIS_LENGTH)
        width = left_margin + axis_length + right_margin
        bars_height = BAR_SPACING * len(friedman_result.groups)
        body_height = bars_height + ROW_HEIGHT * (left_count + 0.7)
        figure = Figure((width, HEADER_HEIGHT + body_height))
        panel = figure.add_axes(
            (
                left_margin / width,
                0,
                axis_length / width,
                body_height / (HEADER_HEIGHT + body_height),
            )
        )
        axis_end = max(strategy_count, 1 + friedman_result.critical_difference)
        # y is in inches below the axis.
        panel.set(xlim=(1, axis_end), ylim=(body_height, 0), yticks=[])
        panel.spines[["left", "right", "bottom"]].set_visible(False)
        panel.spines["top"].set_bounds(1, strategy_count)
        panel.xaxis.tick_top()
        panel.set_xticks(range(1, strategy_count + 1, math.ceil(strategy_count / 10)))
        overhang = LINE_OVERHANG * (axis_end - 1) / axis_length
        for index, (name, rank) in enumerate(friedman_result.ranks.items()):
            is_left = index < left_count
            y = bars_height + ROW_HEIGHT * (index + 1 if is_left else strategy_count - index)
            x = 1 - overhang if is_left else axis_end + overhang
            panel.plot([rank, rank, x], [0, y, y], color=self._colours[name], clip_on=False)
            panel.annotate(
                labels[index],
                (x, y),
                (-3 if is_left else 3, 0),
                textcoords="offset points",
                ha="right" if is_left else "left",
                va="center",
                fontsize=FONT_SIZE,
                annotation_clip=False,
            )
        line_style: dict[str, Any] = {"color": "black", "clip_on": False}
        for row, group in enumerate(friedman_result.groups, 1):
            bar_ends = [
                friedman_result.ranks[group[0]] - overhang / 5,
                friedman_result.ranks[group[-1]] + overhang / 5,
            ]
            panel.plot(bar_ends, [BAR_SPACING * row] * 2, linewidth=3, **line_style)
        panel.plot(
            [1, 1 + friedman_result.critical_difference],
            [-HEADER_HEIGHT / 2] * 2,
            marker="|",
            **line_style,
        )
        title = (
            f"critical difference {friedman_result.critical_difference:.2f}; Friedman's p = "
            f"{friedman_result.p:.2g}"
        )
        panel.text(1, -HEADER_HEIGHT / 2 - BAR_SPACING, title, fontsize=FONT_SIZE)
        return figure
