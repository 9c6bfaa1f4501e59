"""The plot of the trade-off between size and error that `compress` has found."""

import pandas as pd
from matplotlib import ticker

from lowlands.analysis.evaluation.compression_tradeoff import build_size_table
from lowlands.analysis.plots.search_plots import Figures
from lowlands.analysis.plots.style import (
    REFERENCE_LINE_COLOUR,
    Figure,
    assign_colours,
    create_empty_figure,
    create_figure,
)


class CompressionFigures(Figures):
    """The plots of a compressed model, as returned by `CompressionResults.plot`.

    Args:
        results: The results to plot.

    Example:
        >>> small.plot.sizes().savefig("sizes.pdf")
    """

    def sizes(self) -> Figure:
        """Plot `CompressionResults.sizes`: the error of the best network of each size.

        Returns:
            A figure of the expected and the held-out error, relative to the original model's.

        Example:
            >>> small.plot.sizes().savefig("sizes.svg")
        """
        if not self._reader.has_model():
            return create_empty_figure("There is no trained network.")
        table = build_size_table(self._reader)
        ratios = {"expected": table.expected_ratio}
        if len(holdout_columns := table.filter(like="holdout_").columns):
            original = pd.Series(table.attrs["original"])[holdout_columns]
            ratios["held-out rows"] = (table[holdout_columns] / original).mean(axis=1)
        series_colours = assign_colours(list(ratios))
        figure, (panel,) = create_figure(
            "weights (circled: selected)", "error relative to original", series_colours
        )
        panel.axhline(1, color=REFERENCE_LINE_COLOUR, linewidth=1)
        for name, values in ratios.items():
            panel.plot(table.weights, values, color=series_colours[name], marker="o", markersize=4)
        (selected,) = table[table.chosen].itertuples()
        panel.plot(selected.weights, selected.expected_ratio, "o", color="black", mfc="none", ms=12)
        panel.set(xscale="log", yscale="log")
        for axis in (panel.xaxis, panel.yaxis):
            low, high = axis.get_view_interval()
            steps = (1, 2, 5) if high < 100 * low else (1,)
            axis.set_major_locator(
                ticker.LogLocator(subs=steps)
                if high > 4 * low
                else ticker.MaxNLocator(5, steps=[1, 2, 5])
            )
            axis.set_minor_locator(ticker.NullLocator())
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        return figure
