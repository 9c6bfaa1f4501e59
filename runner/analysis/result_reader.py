"""Lookups in an experiment's stored tables, problems and weights.

Analysis functions take a `ResultReader`. `Results` is its public facade.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lowlands.models.policy_architecture import POLICY_KIND, PolicyArchitecture
from lowlands.problems import registry
from lowlands.problems.base import Problem
from lowlands.problems.dataset_problem import DatasetProblem
from lowlands.settings import BenchmarkSettings
from lowlands.store.reader import read_saved_problem
from lowlands.store.result_set import ResultSet, drop_private_columns
from lowlands.store.serialization import read_tree
from lowlands.strategies.common.errors import LowlandsError, suggest_choice
from lowlands.strategies.common.records import Minimum
from lowlands.strategies.networks.ensemble import Ensemble, RunEnsembles, merge_ensembles
from lowlands.utils.storage import Storage

if TYPE_CHECKING:
    from lowlands.analysis.results import Results

NO_SADDLES_MESSAGE = (
    "these results have no saddles yet; results.connect() or `lowlands connect` finds them"
)


@dataclass(frozen=True)
class Best:
    """The lowest loss of a problem, from `Results.best`. It need not be a converged minimum.

    Args:
        loss: The training loss, including any weight decay.
        weights: The weights or parameters with that loss, shape (size,).
        problem: The problem's name.
        run: The index in `Results.runs` of the run that found it.
        strategy: The name of that run's strategy.
        error: Under noise, the standard error of `loss`, which is then a mean of independent
            re-evaluations; otherwise 0.
        calls: The number of re-evaluations in that mean; 0 without noise.

    Example:
        >>> best = results.best
        >>> best.problem
        'concrete'
        >>> best.weights.shape == (problem.size,)
        True
    """

    loss: float
    weights: np.ndarray
    problem: str
    run: int
    strategy: str
    error: float = 0.0
    calls: int = 0


class ResultReader:
    """The reader of a search's results, which caches the tables and problems that it loads.

    Args:
        result_set: The stored tables and manifest.
        storage: The storage of the results directory, if there is one.
        loaded_problems: The problem objects by index. Others are loaded from `storage` on demand.
    """

    def __init__(
        self, result_set: ResultSet, storage: Storage | None, loaded_problems: Mapping[int, Problem]
    ) -> None:
        self.result_set = result_set
        self.storage = storage
        self.loaded_problems = dict(loaded_problems)
        self.manifest = result_set.manifest
        self.directory = storage.display_uri if storage else None
        self.problem_names: list[str] = [entry["name"] for entry in self.manifest["problems"]]
        self.strategy_names: list[str] = [entry["name"] for entry in self.manifest["strategies"]]
        self._ensembles: dict[str, tuple[Ensemble, Ensemble] | None] = {}

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The table `runs`, without its private columns."""
        return drop_private_columns(self.result_set.summary_tables.runs).to_pandas()

    @cached_property
    def minima(self) -> pd.DataFrame:
        """The table `minima`, without its private columns."""
        return drop_private_columns(self.result_set.summary_tables.minima).to_pandas()

    @cached_property
    def searched_minima(self) -> pd.DataFrame:
        """The rows of `minima` that the runs found, excluding those discovered by `connect`."""
        return self.minima[self.result_set.get_search_minima_mask()]

    @cached_property
    def saddles(self) -> pd.DataFrame:
        """The table `saddles`, without its private columns."""
        if (table := self.result_set.summary_tables.saddles) is None:
            raise LowlandsError(NO_SADDLES_MESSAGE)
        return drop_private_columns(table).to_pandas()

    @cached_property
    def history(self) -> pd.DataFrame:
        """The table `history`."""
        return self.result_set.get_table("history").to_pandas()

    @cached_property
    def descents(self) -> pd.DataFrame:
        """The table `descents`."""
        return self.result_set.get_table("descents").to_pandas()

    @cached_property
    def generations(self) -> pd.DataFrame:
        """The table `generations`."""
        return self.result_set.get_table("generations").to_pandas()

    @cached_property
    def migrations(self) -> pd.DataFrame:
        """The table `migrations`."""
        return self.result_set.get_table("migrations").to_pandas()

    def read_custom_table(self, name: str) -> pd.DataFrame:
        """Read the table `name`, which a strategy declares in its `tables`."""
        if name not in (table_names := self.manifest["tables"]):
            hint = suggest_choice(name, table_names) if table_names else "none"
            raise LowlandsError(f'"{name}" is not among the strategies\' own tables; {hint}')
        return self.result_set.get_table(name).to_pandas()

    def get_trait_column(self, name: str) -> pd.Series:
        """Return the field `name` of the strategy's `traits` for each row of `runs`."""
        traits = {entry["name"]: entry["traits"][name] for entry in self.manifest["strategies"]}
        return pd.Series([traits[strategy] for strategy in self.runs.strategy], dtype=object)

    def resolve_problem_name(self, problem: str | None) -> str:
        """Validate and return the name `problem`. None selects the only problem."""
        if problem is None and len(self.problem_names) > 1:
            raise LowlandsError(
                "the experiment has several problems, so name one (best_of(NAME), problem=NAME "
                f"or --problem NAME); {suggest_choice('', self.problem_names)}"
            )
        if problem is not None and problem not in self.problem_names:
            raise LowlandsError(
                f'there is no problem "{problem}"; {suggest_choice(problem, self.problem_names)}'
            )
        return problem or self.problem_names[0]

    def get_problem_index(self, problem: str | None = None) -> int:
        """Return the index of `problem` in the manifest."""
        return self.problem_names.index(self.resolve_problem_name(problem))

    def get_problem_entry(self, problem: str | None = None) -> dict[str, Any]:
        """Return the manifest entry of `problem`."""
        return self.manifest["problems"][self.get_problem_index(problem)]

    def get_problem(self, problem: str | None = None) -> Problem:
        """Return the object for `problem`, loading it from the results directory if necessary."""
        index = self.get_problem_index(problem)
        if index not in self.loaded_problems:
            assert self.storage
            entry = self.get_problem_entry(problem)
            saved = read_saved_problem(self.storage, entry)
            restored = registry.restore_problem(entry["kind"], saved, self.storage.local_directory)
            restored.benchmark = BenchmarkSettings.from_manifest_entry(entry)
            self.loaded_problems[index] = restored
        return self.loaded_problems[index]

    def get_network_problem(self, problem: str | None = None) -> DatasetProblem | None:
        """Return the object for `problem` if it is a DatasetProblem, or else None."""
        is_network = self.get_problem_entry(problem)["kind"] in registry.PROBLEM_CLASSES
        source_problem = self.get_problem(problem) if is_network else None
        return source_problem if isinstance(source_problem, DatasetProblem) else None

    def get_policy_architecture(self, problem: str | None = None) -> PolicyArchitecture | None:
        """Return the policy architecture of `problem`, or None if it is not a PolicyProblem."""
        entry = self.get_problem_entry(problem)
        if entry["kind"] != POLICY_KIND:
            return None
        return PolicyArchitecture.from_settings(entry["settings"])

    def require_search(self, purpose: str) -> None:
        """Raise LowlandsError unless the runs have losses and minima, which `purpose` needs."""

    def sort_runs_by_loss(self, problem: str | None) -> np.ndarray:
        """Return the indices of the runs of `problem` with a finite loss, best first.

        Under noise, runs that did not detect the noise come last.
        """
        runs = self.result_set.summary_tables.runs
        losses = runs["best_loss"].to_numpy()
        is_problem_run = np.array(runs["problem"].to_pylist()) == self.resolve_problem_name(problem)
        order = np.lexsort([losses, runs["best_calls"].to_numpy() == 0])
        return order[(is_problem_run & np.isfinite(losses))[order]]

    def has_best(self, problem: str | None = None) -> bool:
        """Return whether any run of `problem` has a finite loss."""
        return len(self.sort_runs_by_loss(problem)) > 0

    def get_best(self, problem: str | None = None) -> Best:
        """Return the lowest loss of `problem`, with its weights and run."""
        self.require_search("best")
        name = self.resolve_problem_name(problem)
        if not len(order := self.sort_runs_by_loss(name)):
            raise LowlandsError(f'no run of "{name}" has a finite loss yet')
        runs = self.result_set.summary_tables.runs
        run = int(order[0])
        calls = runs["best_calls"][run].as_py()
        return Best(
            loss=runs["best_loss"][run].as_py(),
            weights=self.get_run_weights(run),
            problem=name,
            run=run,
            strategy=runs["strategy"][run].as_py(),
            error=runs["best_error"][run].as_py() if calls else 0.0,
            calls=calls,
        )

    def get_run_weights(self, run: int) -> np.ndarray:
        """Return the weights at the `best_loss` of `run`; empty if it has no loss."""
        return np.array(self.result_set.summary_tables.runs["weights"][run].values)

    def get_minimum(self, minimum_id: int) -> Minimum:
        """Return the full stored record of the minimum `minimum_id`."""
        self.check_minimum_id(minimum_id)
        return self.result_set.get_minimum(int(minimum_id))

    def check_minimum_id(self, minimum_id: int) -> None:
        """Raise LowlandsError unless `minimum_id` is an id in `minima`."""
        minima_count = len(self.result_set.summary_tables.minima)
        if not isinstance(minimum_id, int | np.integer) or not 0 <= minimum_id < minima_count:
            raise LowlandsError(
                f"there is no minimum {minimum_id!r}; the minima table has {minima_count} rows"
            )

    def has_model(self, problem: str | None = None) -> bool:
        """Return whether a model can be built for `problem` yet."""
        if self.get_network_problem(problem) is None:
            return self.get_policy_architecture(problem) is not None and self.has_best(problem)
        return bool(self.get_ensembles(problem)) or self.has_best(problem)

    def require_model(self, problem: str | None = None) -> None:
        """Raise LowlandsError if `problem` has neither an ensemble nor a best point yet."""
        if not self.get_ensembles(problem):
            self.get_best(problem)

    def get_ensembles(self, problem: str | None = None) -> tuple[Ensemble, Ensemble] | None:
        """Return the (measured, final) ensembles from `fit` or `Sampling`, or None.

        The measured ensemble was trained without the holdout, and the final one makes predictions.
        Repeats are merged. In a comparison with other strategies the result is None, and the lowest
        loss determines the model.
        """
        name = self.resolve_problem_name(problem)
        if name not in self._ensembles:
            self._ensembles[name] = self._merge_run_ensembles(name)
        return self._ensembles[name]

    def read_run_ensembles(self, problem: str | None = None) -> list[RunEnsembles]:
        """Read the stored ensembles of each run of `problem` that has any."""
        runs = self.result_set.summary_tables.runs
        name = self.resolve_problem_name(problem)
        cells = zip(runs["problem"].to_pylist(), runs["ensembles"], strict=True)
        return [
            read_tree(cell.as_buffer())
            for problem_name, cell in cells
            if problem_name == name and cell.is_valid
        ]

    def _predicts_with_ensembles(self) -> bool:
        return all(entry["traits"]["averages"] for entry in self.manifest["strategies"])

    def _merge_run_ensembles(self, name: str) -> tuple[Ensemble, Ensemble] | None:
        run_ensembles = self.read_run_ensembles(name) if self._predicts_with_ensembles() else []
        if not run_ensembles:
            return None
        final = merge_ensembles([entry.final for entry in run_ensembles])
        return run_ensembles[0].before_refit or final, final


class FitReader(ResultReader):
    """The reader of the results of `fit` or `compress`, whose runs produce a model and no loss.

    Some directories store a `best_loss` for such a run. It says nothing about the model, so it is
    ignored.
    """

    def require_search(self, purpose: str) -> None:
        raise LowlandsError(
            f"{purpose} needs the results of a search (`run`): `fit` and `compress` produce a "
            "model, and record no loss and no minima. Use results.model() for the model, and "
            "results.errors() for its accuracy"
        )

    def sort_runs_by_loss(self, problem: str | None) -> np.ndarray:
        return np.empty(0, int)

    def require_model(self, problem: str | None = None) -> None:
        if not self.get_ensembles(problem):
            raise LowlandsError(f"this fit has no model yet; {format_resume_hint(self)}")

    def _predicts_with_ensembles(self) -> bool:
        return True


def format_resume_hint(reader: ResultReader) -> str:
    """Return the clause that tells the user how to complete a fit that stopped early."""
    if reader.directory is None:
        return "it has no results directory to resume from, so repeat the call with a larger budget"
    return "resume it with `lowlands resume DIR` (ll.resume), and raise its budget if exhausted"


def get_reader(results: "Results") -> ResultReader:
    """Return the reader behind `results`, which is not part of the public API."""
    return results._reader
