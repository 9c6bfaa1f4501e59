"""The schedule that adds chains during a run, so that a long run can use many workers.

The chain count depends only on the absorbed work, never on the workers, the timing or the budget.
"""

import math
from dataclasses import dataclass

from lowlands.strategies.common.record_registry import register_record

# A short run on one core is as fast as with one chain, and can use four cores.
INITIAL_CHAIN_COUNT = 4
# No chain is added until both thresholds are reached, as early improvements come from long chains.
GROWTH_DELAY_SECONDS = 0.75  # estimated CPU seconds
GROWTH_DELAY_GENERATIONS = 32
# After that, each new chain requires both of these amounts.
SECONDS_PER_NEW_CHAIN = 0.125
GENERATIONS_PER_NEW_CHAIN = 5
# Beyond this many new chains, the count grows as the square root of the work, so that each chain
# keeps getting longer.
LINEAR_GROWTH_LIMIT = 96
MAX_CHAIN_COUNT = 2048  # twice the number of workers that one driver can serve
# A chain is added only when an outcome arrives, so short tasks add chains sooner; but the driver
# can process only a few hundred tasks per second.
MIN_TASK_SECONDS = 0.06  # estimated CPU seconds
TASK_SECONDS_PER_CHAIN = 0.0025


@register_record("epochs.widening", stored_names={"evaluation_seconds": "seconds"})
@dataclass
class ChainGrowthSchedule:
    """The work that a run has absorbed, which determines its chain count."""

    evaluation_seconds: float  # from the objective's cost model
    evaluations: int = 0
    generations: int = 0

    @property
    def chain_count(self) -> int:
        """The number of chains that the run should have now."""
        seconds = self.evaluations * self.evaluation_seconds - GROWTH_DELAY_SECONDS
        generations = self.generations - GROWTH_DELAY_GENERATIONS
        count_by_time = seconds / SECONDS_PER_NEW_CHAIN
        count_by_generations = generations / GENERATIONS_PER_NEW_CHAIN
        linear_count = max(min(count_by_time, count_by_generations), 0)
        new_count = int(min(linear_count, math.sqrt(LINEAR_GROWTH_LIMIT * linear_count)))
        return min(INITIAL_CHAIN_COUNT + new_count, MAX_CHAIN_COUNT)

    @property
    def max_task_evaluations(self) -> int:
        """The maximum evaluations per task, at the current chain count."""
        task_seconds = max(MIN_TASK_SECONDS, TASK_SECONDS_PER_CHAIN * self.chain_count)
        return math.ceil(task_seconds / self.evaluation_seconds)
