"""The records that a task returns besides its outcome: table rows, and its best point."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.common.record_registry import register_record

NO_MINIMUM = -1
MAX_RECOMMENDATIONS = 3  # per task; earlier recommendations are outdated


@register_record("point", stored_names={"standard_error": "error", "sample_count": "calls"})
@dataclass
class Point:
    """A weight vector and its loss."""

    loss: float = math.inf
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    converged: bool = False  # whether it is a tested minimum
    # Under noise, a reported loss is the mean of independent evaluations made after the point was
    # selected.
    standard_error: float = math.nan  # of the mean; infinite for one sample
    sample_count: int = 0
    measured_at: int = 0  # the evaluation count at the last sample

    def should_replace(self, other: "Point", margin: float = 0.0) -> bool:
        """Return whether this point supersedes `other`.

        If either loss is a mean, the later estimate wins. Otherwise the loss must be lower by more
        than `margin`.
        """
        if self.sample_count or other.sample_count:
            return self.measured_at > other.measured_at
        return self.loss + margin < other.loss


@register_record("descent")
@dataclass(slots=True)
class Descent:
    """The result of one run of a local optimiser, as `Context.descend` returns it.

    Attributes:
        weights: The minimum that it reached, or else its best point.
        loss: The loss at `weights`; infinite if no loss could be computed.
        outcome: As in the table `descents`, such as "converged" or "limit".
        find: The index of its minimum in the run's list, or -1.

    Example:
        >>> context.descend(start).outcome
        'converged'
    """

    weights: np.ndarray
    loss: float
    outcome: str
    find: int = NO_MINIMUM


class EndPoints(NamedTuple):
    """The fields of `Descent` for k descents, as `Context.descend_batch` returns them."""

    weights: np.ndarray  # (k, size)
    losses: np.ndarray  # (k,)
    outcomes: np.ndarray  # (k,)
    minimum_indices: np.ndarray  # (k,)


# The row types of the append-only tables. Each table also gets the columns `problem`, `run` and
# `strategy`, and a field named `worker` is filled in. The store derives its schemas from the
# annotations.


class HistoryRow(NamedTuple):
    """A new best loss. Counts are relative to the task, until the driver adds the run's totals."""

    evaluations: int
    cpu_seconds: float
    best_loss: float
    best_error: float = math.nan  # under noise, where the loss is a mean and may also increase


class DescentRow(NamedTuple):
    """A descent. The driver assigns the index `descent`, and the store fills in `minimum`."""

    descent: int | None
    origin: str
    outcome: str
    loss: float
    gradient_norm: float
    evaluations: int
    minimum: int | None
    find: int | None
    message: str | None
    worker: str = ""


@dataclass
class DescentColumns:
    """The fields of `DescentRow` that a task knows, as columns: a GPU adds thousands at once."""

    origin: list[str] = field(default_factory=list)
    outcome: list[str] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    gradient_norm: list[float] = field(default_factory=list)
    evaluations: list[int] = field(default_factory=list)
    find: list[int | None] = field(default_factory=list)
    message: list[str | None] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.origin)

    def append(self, **row: Any) -> None:
        """Add one descent, given a value for every column."""
        for name, column in vars(self).items():
            column.append(row[name])

    def extend(self, **columns: list[Any]) -> None:
        """Add several descents, given a list for every column."""
        for name, column in vars(self).items():
            column += columns[name]


class GenerationRow(NamedTuple):
    """A generation of an island, a temperature level of a chain, or a hop."""

    island: int
    generation: int
    best_loss: float
    mean_loss: float
    diversity: float
    temperature: float
    acceptance: float
    worker: str = ""


class MigrationRow(NamedTuple):
    """A migrant, or one side of a swap."""

    epoch: int
    source: int
    destination: int
    loss: float
    accepted: bool


class Minimum(NamedTuple):
    """A minimum in a run's list, and the precision of its loss and position."""

    loss: float
    gradient_norm: float
    weights: np.ndarray
    resolution: float = 0.0  # losses that differ by less are indistinguishable here
    # The distance from `weights`, in each embedded coordinate, within which the loss stays within
    # `resolution`; infinite along a flat direction. It is empty where the geometry's distance
    # suffices.
    extent: np.ndarray = np.empty(0)
    # Set for a curve fit's minimum that was the lowest when it was found; otherwise empty.
    standard_errors: np.ndarray = np.empty(0)


TABLES: dict[str, type] = {
    "history": HistoryRow,
    "descents": DescentRow,
    "generations": GenerationRow,
    "migrations": MigrationRow,
}


@dataclass
class Log:
    """A buffer of table rows. `work` has one as `context.log`, and `absorb` receives one.

    Args:
        tables: The row type of each of the strategy's custom tables.

    Example:
        >>> context.log.generation(0, 5, best_loss=0.1, mean_loss=0.3)
    """

    tables: dict[str, type] = field(default_factory=dict)
    history: list[HistoryRow] = field(default_factory=list, init=False)
    descents: DescentColumns = field(default_factory=DescentColumns, init=False)
    rows: dict[str, list[Any]] = field(default_factory=dict, init=False)  # of all other tables
    recommendations: list[np.ndarray] = field(default_factory=list, init=False)
    # For `absorb`: maps the task's indices of its new minima to their indices in the run's list.
    minimum_index_map: dict[int, int] = field(default_factory=dict, init=False)

    def recommend(self, point: np.ndarray) -> None:
        """Report the strategy's current estimate of the best point, which need not be evaluated.

        Under noise, the run compares a task's last few recommendations with its best point by
        re-evaluation. Otherwise this has no effect.

        Args:
            point: (size,), such as the mean of a distribution.

        Example:
            >>> log.recommend(points.mean(axis=0))
        """
        self.recommendations.append(np.array(point, float))
        del self.recommendations[:-MAX_RECOMMENDATIONS]

    def add(self, table: str, row: tuple[Any, ...]) -> None:
        """Add `row` to a table that the strategy declares in its `tables`.

        Args:
            table: The table's name.
            row: An instance of the table's named tuple.

        Example:
            >>> from typing import NamedTuple
            >>> class CloudRow(NamedTuple):
            ...     width: float
            >>> log = ll.Log(tables={"clouds": CloudRow})
            >>> log.add("clouds", CloudRow(width=0.3))
        """
        row_type = self.tables.get(table)
        if row_type is None or getattr(row, "_fields", None) != row_type._fields:  # type: ignore[attr-defined]
            raise LowlandsError(
                f'a row of "{table}" should be the named tuple that the strategy\'s `tables` gives '
                f"for it; got {row!r:.80}"
            )
        self.rows.setdefault(table, []).append(row)

    def generation(
        self,
        island: int,
        generation: int,
        best_loss: float,
        mean_loss: float,
        *,
        diversity: float = math.nan,
        temperature: float = math.nan,
        acceptance: float = math.nan,
    ) -> None:
        """Add a row to the table `generations`.

        Args:
            island: The index of the population or chain.
            generation: The index of the generation within `island`.
            best_loss: The lowest loss in the generation.
            mean_loss: The mean loss.
            diversity: The population's relative spread.
            temperature: A chain's temperature.
            acceptance: The fraction of a chain's moves that were accepted.

        Example:
            >>> losses = context.losses(points)
            >>> context.log.generation(0, 5, losses.min(), losses.mean())
        """
        row = GenerationRow(
            island, generation, best_loss, mean_loss, diversity, temperature, acceptance
        )
        self.rows.setdefault("generations", []).append(row)

    def migration(
        self, epoch: int, source: int, destination: int, loss: float, accepted: bool
    ) -> None:
        """Add a row to the table `migrations`.

        Args:
            epoch: The index of the migration round.
            source: The index of the sending island.
            destination: The index of the receiving island.
            loss: The migrant's loss.
            accepted: Whether `destination` accepted the migrant.

        Example:
            >>> log.migration(3, source=0, destination=1, loss=0.2, accepted=True)
        """
        row = MigrationRow(epoch, source, destination, float(loss), bool(accepted))
        self.rows.setdefault("migrations", []).append(row)
