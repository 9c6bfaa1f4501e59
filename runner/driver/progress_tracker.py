"""Measure an experiment's progress."""

import itertools
import math
from collections import deque

from lowlands.driver.run import Run
from lowlands.driver.scheduler import Scheduler
from lowlands.experiments.experiment import Experiment
from lowlands.store.progress_file import Progress, StrategyProgress
from lowlands.strategies.execution.budget import UNLIMITED

BUSY_WINDOW_SECONDS = 1.5  # the number of busy workers is averaged over this window


def _is_completed(run: Run) -> bool:
    return run.is_finished and not run.is_interrupted


class ProgressTracker:
    """The source of `Progress` records, which it derives from a scheduler's state."""

    def __init__(self, experiment: Experiment, scheduler: Scheduler) -> None:
        self._experiment = experiment
        self._scheduler = scheduler
        self._session_start = (
            scheduler.elapsed_seconds,
            self._count_evaluations(),
            self._estimate_fraction_done(),
        )
        self._busy_samples = deque([(scheduler.elapsed_seconds, scheduler.busy_seconds)])

    def _count_evaluations(self) -> int:
        return sum(run.totals.evaluations for run in self._scheduler.runs)

    def _estimate_fraction_done(self) -> float:
        def estimate_run_fraction(run: Run) -> float:
            if run.is_finished:
                return 1.0
            descent_fraction = run.totals.descents / (run.workload.traits.descents or UNLIMITED)
            return max(run.totals.evaluations / run.budget, min(descent_fraction, 1))

        return sum(map(estimate_run_fraction, self._scheduler.runs)) / len(self._scheduler.runs)

    def _measure_busy_workers(self, seconds: float) -> float:
        samples = self._busy_samples
        samples.append((seconds, self._scheduler.busy_seconds))
        while seconds - samples[1][0] > BUSY_WINDOW_SECONDS:
            samples.popleft()
        (window_start, busy_at_start), (_, busy_at_end) = samples[0], samples[-1]
        mean_busy_count = (busy_at_end - busy_at_start) / max(seconds - window_start, 1e-9)
        return min(mean_busy_count, self._scheduler.executor.worker_count)

    def _summarize_runs(self, runs: list[Run]) -> StrategyProgress:
        run_totals = [run.totals for run in runs]
        # Under noise, a single sample is not a valid best loss.
        reevaluated_totals = [totals for totals in run_totals if totals.best.sample_count]
        return StrategyProgress(
            problem=self._experiment.problem_names[runs[0].spec.problem_index],
            strategy=self._experiment.strategy_names[runs[0].spec.strategy_index],
            best_loss=min(totals.best.loss for totals in reevaluated_totals or run_totals),
            minima=max(len(totals.hit_counts) for totals in run_totals),
            evaluations=sum(totals.evaluations for totals in run_totals),
            runs_done=sum(map(_is_completed, runs)),
            runs=len(runs),
        )

    def measure_progress(self, minima_count: int) -> Progress:
        """Return the current progress, given `minima_count` distinct minima."""
        scheduler = self._scheduler
        seconds = scheduler.elapsed_seconds
        run_groups = itertools.groupby(
            scheduler.runs, lambda run: (run.spec.problem_index, run.spec.strategy_index)
        )
        strategy_progress = tuple(self._summarize_runs(list(runs)) for _, runs in run_groups)
        initial_seconds, initial_evaluations, initial_fraction = self._session_start
        session_seconds = max(seconds - initial_seconds, 1e-9)
        evaluations = sum(entry.evaluations for entry in strategy_progress)
        fraction_done = self._estimate_fraction_done()
        seconds_left = 0.0 if fraction_done == 1 else math.inf
        if (session_fraction := fraction_done - initial_fraction) > 1e-9:
            seconds_left = session_seconds * (1 - fraction_done) / session_fraction
        first_run = scheduler.runs[0]
        stage = first_run.workload.get_stage(first_run.checkpoint.workload_state)
        if stage and first_run.is_finished:
            stage = "finished" if _is_completed(first_run) else "stopped"
        return Progress(
            seconds=seconds,
            seconds_left=max(min(seconds_left, scheduler.time_limit - seconds), 0.0),
            evaluations=evaluations,
            evaluations_a_second=(evaluations - initial_evaluations) / session_seconds,
            best_loss=min(entry.best_loss for entry in strategy_progress),
            minima=minima_count,
            workers=scheduler.executor.worker_count,
            busy=self._measure_busy_workers(seconds),
            stage=stage,
            standings=strategy_progress,
        )
