"""Objectives that advance many descents in lockstep, with one batch of gradients per round."""

from collections.abc import Sequence

import numpy as np

from lowlands.strategies.common import cost_model
from lowlands.strategies.local.loss_trace import LossTrace, record_improvement
from lowlands.strategies.local.objective_traits import (
    NONSMOOTH_CRITERIA,
    ConvergenceCriteria,
    ObjectiveTraits,
)
from lowlands.strategies.local.state import DONE, LOSS, TRIAL_GRADIENT, TRIAL_POINT, OptimiserState
from lowlands.strategies.local.step import step_optimiser
from lowlands.strategies.objectives.batch import BatchObjective
from lowlands.strategies.objectives.black_box.function_wrapper import StopCallback

MAX_CPU_BATCH_BYTES = 2**27  # for one batch's activations
MAX_CPU_BATCH_SIZE = 8  # descents; a larger batch gives little speedup on a CPU
MAX_BATCH_WEIGHTS = 20_000_000  # over all descents, each of which stores about 50 vectors
MAX_BATCH_SECONDS = 0.25  # estimated; the clock and Ctrl-C are checked only between batches
MAX_DENSE_SIZE = 500  # "auto" is BFGS up to this many weights

# A user's model may be non-smooth, so a stall ends a descent, but later than for a model that is
# known to be non-smooth.
USER_MODEL_CRITERIA = ConvergenceCriteria(stall_tolerance=NONSMOOTH_CRITERIA.stall_tolerance / 100)


class LockstepObjective(BatchObjective):
    """A loss evaluated by an array library, where a batch costs little more than one point."""

    def _set_traits(
        self,
        compute_seconds: float,
        batch_size: int,
        convergence: ConvergenceCriteria,
        divergence_threshold: float,
    ) -> None:
        """Set `evaluation_seconds` and `traits`.

        `compute_seconds` is the time of one loss without overhead, and `batch_size` is the largest
        batch that gives a speedup.
        """
        overhead = cost_model.ARRAY_CALL_SECONDS + cost_model.ARRAY_WEIGHT_SECONDS * self.size
        self.evaluation_seconds = overhead + compute_seconds
        batch_size = min(
            batch_size,
            int(MAX_BATCH_SECONDS / self.evaluation_seconds),
            MAX_BATCH_WEIGHTS // self.size,
        )
        self.traits = ObjectiveTraits(
            default_optimiser="bfgs" if self.size <= MAX_DENSE_SIZE else "lbfgs",
            convergence=convergence,
            descent_batch_size=max(1, batch_size),
            divergence_threshold=divergence_threshold,
        )

    def run_optimisers(
        self,
        optimiser_states: Sequence[OptimiserState],
        evaluation_budget: float,
        target_loss: float,
        stop_condition: StopCallback,
        trace: LossTrace,
    ) -> bool:
        size = self.size
        pending = list(optimiser_states)
        while pending:
            costs = [self.traits.costs[state.record["request"]] for state in pending]
            batch = pending[: np.searchsorted(np.cumsum(costs), evaluation_budget, side="right")]
            if not batch:
                return False
            points = np.array([state.vectors[TRIAL_POINT, :size] for state in batch])
            if all(state.record["request"] == LOSS for state in batch):
                losses = self.compute_losses(points)
                gradients = np.zeros(points.shape)
            else:
                losses, gradients = self.compute_gradients(points)
            pending = pending[len(batch) :]
            for state, loss, gradient, cost in zip(batch, losses, gradients, costs, strict=False):
                state.record["trial_loss"] = loss
                state.vectors[TRIAL_GRADIENT, :size] = gradient
                evaluation_budget -= cost
                record_improvement(trace, cost, loss)
                trace["evaluation_offset"] += cost
                arrays = state.scalars, state.vectors, state.matrix
                if step_optimiser(*arrays, cost, target_loss) != DONE:
                    pending.append(state)
            if any(state.record["best_loss"] <= target_loss for state in batch) or stop_condition():
                break
        return True
