"""Plots of a search. Each is a Matplotlib figure, whose `savefig` writes SVG, PDF or PNG."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import ticker

from lowlands.analysis.comparison.comparison import Comparison
from lowlands.analysis.landscape import minima_statistics
from lowlands.analysis.plots import disconnectivity
from lowlands.analysis.plots.comparison_plots import ComparisonFigures
from lowlands.analysis.plots.population_plots import PopulationFigures
from lowlands.analysis.plots.style import (
    MAX_LEGEND_ENTRIES,
    MAX_LINE_POINTS,
    Figure,
    create_empty_figure,
    create_figure,
    set_log_scale,
    set_loss_limits,
    subsample_indices,
)
from lowlands.settings import ConnectSettings
from lowlands.strategies.common.errors import LowlandsError, suggest_choice
from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.minima.network_distance import NetworkDistanceMetric

# More markers cannot be distinguished at this figure size.
MAX_MAPPED_MINIMA = 60
COST_LABELS = {"evaluations": "evaluations", "cpu_seconds": "CPU seconds"}


def _resolve_cost_column(against: str) -> str:
    against = "cpu_seconds" if against in ("time", "seconds") else against
    if against not in COST_LABELS:
        raise LowlandsError(
            f'against cannot be "{against}"; {suggest_choice(against, COST_LABELS)}'
        )
    return against


class Figures(PopulationFigures):
    """The report's plots, as returned by `Results.plot`.

    Each method returns a Matplotlib figure, whose `savefig` writes SVG, PDF or PNG. If the results
    have no data for a plot, the figure shows the reason. With more than 16 strategies, the best 16
    by median loss are plotted.

    Args:
        results: The results to plot.

    Example:
        >>> results.plot.waterfall().savefig("waterfall.svg")
    """

    def _select_plotted_runs(self, problem: str | None) -> pd.DataFrame:
        """Return the runs of the best `MAX_LEGEND_ENTRIES` strategies on `problem`."""
        runs = self._reader.runs
        runs = runs[runs.problem == self._reader.resolve_problem_name(problem)]
        best_strategies = (
            runs.groupby("strategy").best_loss.median().sort_values().index[:MAX_LEGEND_ENTRIES]
        )
        return runs[runs.strategy.isin(best_strategies)]

    def _select_plotted_rows(
        self, table: pd.DataFrame, problem: str | None, *columns: str
    ) -> pd.DataFrame:
        return table.loc[
            table.run.isin(self._select_plotted_runs(problem).run), ["run", "strategy", *columns]
        ]

    def convergence(self, against: str = "evaluations", problem: str | None = None) -> Figure:
        """Plot the best loss so far against evaluations or CPU time.

        Args:
            against: The horizontal axis: "evaluations" or "cpu_seconds".
            problem: The problem's name, if there are several.

        Returns:
            A figure with each strategy's median and the interquartile range of its runs.

        Example:
            >>> results.plot.convergence(against="cpu_seconds").savefig("convergence.svg")
        """
        cost_column = _resolve_cost_column(against)
        history = self._select_plotted_rows(self._reader.history, problem, cost_column, "best_loss")
        if history.empty or not self._reader.has_best(problem):
            return create_empty_figure("No loss has been recorded yet.")
        figure, (panel,) = create_figure(
            COST_LABELS[cost_column], "best loss so far", self._build_legend(history)
        )
        total_costs = self._reader.runs[cost_column]
        end = total_costs[history.run.unique()].max()
        start = max(history.groupby("run")[cost_column].min().median(), end / 3000)
        medians = []
        lowest = np.inf
        for strategy, strategy_history in history.groupby("strategy", sort=False):
            first_cost = strategy_history.groupby("run")[cost_column].min().max()
            last_cost = total_costs[strategy_history.run.unique()].max()
            grid = np.geomspace(
                max(min(start, last_cost), first_cost, 1e-9), max(last_cost, first_cost, 1e-9), 150
            )
            curves = [
                run.best_loss.to_numpy()[
                    (np.searchsorted(run[cost_column], grid, "right") - 1).clip(0)
                ]
                for _, run in strategy_history.groupby("run")
            ]
            low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
            colour = self._colours[str(strategy)]
            panel.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
            panel.plot(grid, median, color=colour, marker="o", markevery=[-1], markersize=4)
            medians.append(median)
            lowest = min(lowest, low[-1])
        upper_quartile = np.quantile(np.concatenate(medians), 0.75)
        worst = max(median[-1] for median in medians)
        set_loss_limits(panel, lowest, max(upper_quartile, worst + 0.5 * (worst - lowest)))
        set_log_scale(panel, "x", start, end)
        return figure

    def time_to_target(
        self,
        target_loss: float | None = None,
        against: str = "evaluations",
        problem: str | None = None,
    ) -> Figure:
        """Plot the fraction of runs that have reached `target_loss`.

        Args:
            target_loss: Defaults to the experiment's own target, and otherwise to the median loss
                of the runs.
            against: The horizontal axis: "evaluations" or "cpu_seconds".
            problem: The problem's name, if there are several.

        Returns:
            A figure with one step curve per strategy.

        Example:
            >>> results.plot.time_to_target(target_loss=0.05).savefig("time_to_target.svg")
        """
        cost_column = _resolve_cost_column(against)
        name = self._reader.resolve_problem_name(problem)
        ranking = None
        if self._reader.has_best(name):
            ranking = Comparison(self._results, target_loss).rankings.get(name)
        if ranking is None or ranking.runs[f"hit_{cost_column}"].isna().all():
            return create_empty_figure("No run has reached the target.")
        y_label = f"runs reaching loss {ranking.target:.5g}"
        legend = self._build_legend(self._select_plotted_runs(problem))
        figure, (panel,) = create_figure(COST_LABELS[cost_column], y_label, legend)
        start = ranking.runs[f"hit_{cost_column}"].min() / 2
        end = ranking.runs[cost_column].max()
        for strategy, runs in ranking.runs_by_strategy.items():
            if strategy not in legend:
                continue
            hitting_costs = np.sort(runs[f"hit_{cost_column}"].dropna())
            fractions = np.append(np.arange(len(hitting_costs) + 1), len(hitting_costs)) / len(runs)
            panel.step(
                [start, *hitting_costs, end], fractions, where="post", color=legend[strategy]
            )
        panel.set_ylim(-0.04, 1.04)
        panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        set_log_scale(panel, "x", start, end)
        return figure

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
            problems: The problems' names. Defaults to all problems.

        Returns:
            A figure with one step curve per strategy.

        Example:
            >>> results.plot.ecdf(per_dimension=True).savefig("ecdf.pdf")
        """
        figures = ComparisonFigures(self._results.comparison, self._colours)
        return figures.ecdf(per_dimension, gaps, problems)

    def critical_difference(self, problems: str | Sequence[str] | None = None) -> Figure:
        """Plot the critical-difference diagram of the mean ranks from `Comparison.friedman`.

        Args:
            problems: The problems' names. Defaults to all problems.

        Returns:
            A figure in which a bar joins strategies that do not differ significantly.

        Example:
            >>> ll.load("results/benchmark").plot.critical_difference().savefig("ranks.pdf")
        """
        figures = ComparisonFigures(self._results.comparison, self._colours)
        return figures.critical_difference(problems)

    def waterfall(self, problem: str | None = None) -> Figure:
        """Plot the sorted final losses of the descents.

        Args:
            problem: The problem's name, if there are several.

        Returns:
            A figure in which a plateau is a minimum that many descents reach.

        Example:
            >>> results.plot.waterfall().savefig("waterfall.svg")
        """
        descents = self._select_plotted_rows(self._reader.descents, problem, "loss").dropna()
        if descents.empty:
            return create_empty_figure("No descent has ended yet.")
        figure, (panel,) = create_figure(
            "descents, best first", "final loss", self._build_legend(descents)
        )
        for strategy, losses in descents.groupby("strategy", sort=False).loss:
            ranks = subsample_indices(len(losses), MAX_LINE_POINTS)
            panel.plot(
                (ranks + 0.5) / len(losses),
                np.sort(losses)[ranks],
                color=self._colours[str(strategy)],
                marker="." if len(losses) < 50 else "",
            )
        panel.xaxis.set_major_formatter(ticker.PercentFormatter(1))
        panel.set_xlim(0, 1)
        set_loss_limits(
            panel, descents.loss.min(), descents.groupby("strategy").loss.quantile(0.95).max()
        )
        return figure

    def minima(self, problem: str | None = None) -> Figure:
        """Plot the best minima by multidimensional scaling of their aligned distances.

        Args:
            problem: The problem's name, if there are several.

        Returns:
            A figure in which a marker's shade shows its loss, and its area grows with its `hits`.

        Example:
            >>> results.plot.minima().savefig("minima.svg")
        """
        reader = self._reader
        name = reader.resolve_problem_name(problem)
        minima = reader.minima[reader.minima.problem == name].head(MAX_MAPPED_MINIMA)
        if minima.empty:
            return create_empty_figure("No descent has converged.")
        network = reader.get_network_problem(problem)
        points = [reader.get_minimum(minimum).weights for minimum in minima.minimum]
        metric = network.distance_metric if network else DistanceMetric()
        if architecture := reader.get_policy_architecture(problem):
            metric = NetworkDistanceMetric(architecture.network)
        coordinates = minima_statistics.compute_mds_embedding(
            minima_statistics.compute_distance_matrix(metric, points)
        )
        figure, (panel,) = create_figure("distance", "distance")
        areas = 25 + 225 * (minima.hits - 1) / max(minima.hits.max() - 1, 5)
        markers = panel.scatter(
            coordinates[::-1, 0],
            coordinates[::-1, 1],
            s=areas[::-1],
            c=minima.loss[::-1],
            cmap="gray",
            edgecolors="#333",
        )
        panel.annotate(
            "best", coordinates[0], (8, 8), textcoords="offset points", fontweight="bold"
        )
        panel.margins(0.12)
        colour_bar = figure.colorbar(markers, ticks=ticker.MaxNLocator(4), format="%.4g")
        colour_bar.ax.set_xlabel("loss")
        return figure

    def disconnectivity(self, minima: int | None = None, problem: str | None = None) -> Figure:
        """Plot the disconnectivity graph of the minima. Requires `Results.connect`.

        Args:
            minima: The number of lowest minima to plot. Defaults to those selected for `connect`.
            problem: The problem's name, if there are several.

        Returns:
            A figure with one branch per minimum. A branch joins that of a lower minimum at the loss
            of the highest saddle on the minimax path between them.

        Example:
            >>> results.connect(minima=10).plot.disconnectivity().savefig("tree.svg")
        """
        return disconnectivity.plot_disconnectivity_graph(
            self._reader, problem, ConnectSettings(minima=minima).minima
        )
