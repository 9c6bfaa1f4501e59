"""The size of a run's tasks and the number pending, as functions of the task index."""

MAX_PENDING_TASKS = 2048  # per run; each is stored in the run's checkpoint
INITIAL_TASK_EVALUATIONS = 200  # about one descent, so that easy runs end immediately
TASKS_PER_DOUBLING = 6
# Estimated CPU seconds. About one task runs alone at the end of a run, so tasks stay short while
# that is a significant part of the run.
SHORT_TASK_SECONDS = 0.2
SHORT_TASK_COUNT = 128
# Later tasks grow, until the driver can keep up with the results of 1,000 workers.
TASKS_PER_EXTRA_SECOND = 256
MAX_TASK_SECONDS = 3.0
OVERRUN_FACTOR = 2.5  # a task may take this multiple of its estimated time before it is paused


def get_max_pending_tasks(absorbed_count: int) -> int:
    """Return how many tasks may be pending once `absorbed_count` have been absorbed."""
    return min(4 + absorbed_count // 2, MAX_PENDING_TASKS)


def get_max_task_seconds(task_index: int) -> float:
    """Return the maximum estimated CPU seconds of task `task_index`."""
    extra_seconds = max(task_index - SHORT_TASK_COUNT, 0) / TASKS_PER_EXTRA_SECOND
    return min(SHORT_TASK_SECONDS + extra_seconds, MAX_TASK_SECONDS)


def get_pause_timeout_factor(task_index: int) -> float:
    """Return the pause timeout of task `task_index`, relative to that of the first tasks."""
    return max(1, OVERRUN_FACTOR * get_max_task_seconds(task_index))


def get_task_evaluations(task_index: int, evaluation_seconds: float) -> int:
    """Return the evaluations for task `task_index`, if each takes `evaluation_seconds`."""
    ramp_evaluations = INITIAL_TASK_EVALUATIONS * 2 ** min(task_index / TASKS_PER_DOUBLING, 32)
    return max(1, int(min(ramp_evaluations, get_max_task_seconds(task_index) / evaluation_seconds)))
