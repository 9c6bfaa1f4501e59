"""Plots of one run's subpopulations: its islands or its chains."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from lowlands.analysis.plots.model_plots import ModelFigures
from lowlands.analysis.plots.style import (
    MAX_LINE_POINTS,
    Figure,
    create_empty_figure,
    create_figure,
    set_log_scale,
    set_loss_limits,
    subsample_indices,
)

# More lines cannot be distinguished at this figure size.
MAX_ISLANDS = 16
MAX_EPOCHS = 25
MAX_CHAINS = 4


class PopulationFigures(ModelFigures):
    """The base class of `Figures` that plots the tables `generations` and `migrations`."""

    def _build_legend(self, table: pd.DataFrame) -> dict[str, Any]:
        present = set(table.strategy.unique())
        return {name: colour for name, colour in self._colours.items() if name in present}

    def _select_run_generations(
        self, problem: str | None, run: int | None, generation_kind: str, *columns: str
    ) -> pd.DataFrame:
        """Return the generations of `run`, or of the best run that logs `generation_kind`."""
        runs = self._reader.runs
        generations = self._reader.generations
        if run is None:
            candidate_runs = runs[
                (runs.problem == self._reader.resolve_problem_name(problem))
                & (self._reader.get_trait_column("generations") == generation_kind)
            ]
            candidate_runs = candidate_runs[candidate_runs.run.isin(generations.run.unique())]
            run = candidate_runs.sort_values("best_loss").run.iloc[0] if len(candidate_runs) else -1
        rows = generations.loc[
            generations.run == run, ["run", "strategy", "island", "generation", *columns]
        ]
        return rows[rows.island < MAX_ISLANDS].dropna()

    def islands(self, problem: str | None = None, run: int | None = None) -> Figure:
        """Plot one run's islands and migrations.

        Args:
            problem: The problem's name, if there are several.
            run: The run's index. Defaults to the best run that has populations.

        Returns:
            A figure of each island's best loss, and below it the migrations by epoch.

        Example:
            >>> results.plot.islands(run=1).savefig("islands.svg")
        """
        rows = self._select_run_generations(problem, run, "populations", "best_loss")
        if rows.empty:
            return create_empty_figure("No islands ran.")
        migrations = self._reader.migrations
        run_migrations = migrations[
            (migrations.run == rows.run.iloc[0]) & (migrations.epoch < MAX_EPOCHS)
        ]
        run_migrations = run_migrations[
            (run_migrations.source < MAX_ISLANDS) & (run_migrations.destination < MAX_ISLANDS)
        ]
        colour = self._colours[rows.strategy.iloc[0]]
        panel_count = 2 if len(run_migrations) else 1
        figure, axes = create_figure(
            "", "island's best loss", self._build_legend(rows), panel_count, share_x=False
        )
        for _, group in rows.groupby("island"):
            group = group.iloc[
                np.unique(np.geomspace(1, len(group), MAX_LINE_POINTS).astype(int) - 1)
            ]
            axes[0].plot(
                group.generation + 1, group.best_loss, color=colour, linewidth=1, alpha=0.8
            )
        axes[0].set_xlabel("generation")
        set_log_scale(axes[0], "x", 1, rows.generation.max() + 1)
        set_loss_limits(axes[0], rows.best_loss.min(), rows.best_loss.max())
        if len(run_migrations):
            for accepted, line_style in ((False, {"color": "#d0d0d0"}), (True, {"color": colour})):
                group = run_migrations[run_migrations.accepted == accepted].drop_duplicates(
                    ["epoch", "source", "destination"]
                )
                separators = np.full(len(group), np.nan)
                x = np.column_stack([group.epoch, group.epoch + 0.8, separators]).ravel()
                y = np.column_stack([group.source, group.destination, separators]).ravel()
                axes[1].plot(
                    x,
                    y,
                    linewidth=1,
                    marker="o",
                    markersize=3,
                    markevery=slice(1, None, 3),
                    **line_style,
                )
            axes[1].set(xlabel="epoch (grey: rejected)", ylabel="destination island")
            for axis in (axes[1].xaxis, axes[1].yaxis):
                axis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        return figure

    def annealing(self, problem: str | None = None, run: int | None = None) -> Figure:
        """Plot one run's annealing chains.

        Args:
            problem: The problem's name, if there are several.
            run: The run's index. Defaults to the best annealing run.

        Returns:
            A figure of each chain's temperature and acceptance rate.

        Example:
            >>> results.plot.annealing().savefig("annealing.svg")
        """
        rows = self._select_run_generations(
            problem, run, "temperatures", "temperature", "acceptance"
        )
        if rows.empty:
            return create_empty_figure("No annealing ran.")
        figure, (temperature_panel, acceptance_panel) = create_figure(
            "temperature level", "temperature", self._build_legend(rows), 2
        )
        line_style = {"color": self._colours[rows.strategy.iloc[0]], "linewidth": 1, "alpha": 0.7}
        for _, chain_rows in rows.groupby("island"):
            sample = chain_rows.iloc[subsample_indices(len(chain_rows), MAX_LINE_POINTS)]
            temperature_panel.plot(sample.generation, sample.temperature, **line_style)
            # A temperature level has few moves, so average over neighbouring levels.
            means = (
                chain_rows[["generation", "acceptance"]]
                .groupby(np.arange(len(chain_rows)) * 60 // len(chain_rows))
                .mean()
            )
            acceptance_panel.plot(means.generation, means.acceptance, **line_style)
        set_log_scale(temperature_panel, "y", rows.temperature.min(), rows.temperature.max())
        acceptance_panel.set(ylabel="acceptance rate", ylim=(0, 1.02))
        acceptance_panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        return figure

    def hops(self, problem: str | None = None, run: int | None = None) -> Figure:
        """Plot the first four chains of one basin-hopping run.

        Args:
            problem: The problem's name, if there are several.
            run: The run's index. Defaults to the best basin-hopping run.

        Returns:
            A figure of each chain's current loss after each hop. The bold chain never restarts; the
            others restart occasionally.

        Example:
            >>> results.plot.hops().savefig("hops.svg")
        """
        rows = self._select_run_generations(problem, run, "hops", "mean_loss")
        rows = rows[(rows.island < MAX_CHAINS) & np.isfinite(rows.mean_loss)]
        if rows.empty:
            return create_empty_figure("No basin hopping ran.")
        figure, (panel,) = create_figure("hop", "chain's loss", self._build_legend(rows))
        colour = self._colours[rows.strategy.iloc[0]]
        for chain_index, chain_rows in rows.groupby("island"):
            chain_rows = chain_rows.iloc[subsample_indices(len(chain_rows), MAX_LINE_POINTS)]
            line_style: dict[str, Any] = {
                "linewidth": 1,
                "marker": "." if len(chain_rows) < 30 else "",
            }
            line_style |= {"alpha": 0.45} if chain_index else {"linewidth": 1.8}
            panel.step(
                chain_rows.generation,
                chain_rows.mean_loss,
                where="post",
                color=colour,
                **line_style,
            )
        panel.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        set_loss_limits(panel, rows.mean_loss.min(), rows.mean_loss.quantile(0.97))
        return figure
