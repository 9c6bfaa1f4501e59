"""The reasons why a task or a run stops."""

from enum import StrEnum


class StopReason(StrEnum):
    """The reason why a task or a run stopped.

    Tables and checkpoints store the value as a plain string, so compare with `==`, not `is`. A run
    that has no tasks left stores its strategy's own `ending` instead.
    """

    EVALUATIONS = "evaluations"  # the evaluation budget is exhausted
    SECONDS = "seconds"  # the time budget is exhausted
    TARGET_LOSS = "target_loss"
    INTERRUPTED = "interrupted"  # by the user, or cancelled by the driver
    FAILED = "failed"
    PAUSED = "paused"  # to take a checkpoint; it ends neither the task nor its run


# A task can resume from its checkpoint after these.
RESUMABLE_STOP_REASONS = (StopReason.PAUSED, StopReason.SECONDS, StopReason.INTERRUPTED)
