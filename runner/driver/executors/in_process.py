"""The executor for workers=0, which runs each task in the calling process, in order."""

from collections.abc import Callable

from lowlands.cluster.executor import RunResources, TaskId, TaskLost
from lowlands.strategies.execution.task_result import TaskResult
from lowlands.strategies.task import TaskRequest, execute_task


class InProcessExecutor:
    """The `Executor` whose only worker is this process."""

    worker_count = 1

    def __init__(self) -> None:
        self._resources_by_run = dict[int, RunResources]()
        self._queued_task: tuple[TaskId, TaskRequest] | None = None

    @property
    def has_idle_worker(self) -> bool:
        """Whether no task is queued."""
        return self._queued_task is None

    @property
    def has_running_task(self) -> bool:
        """Whether a task is queued."""
        return not self.has_idle_worker

    def open_run(self, run_index: int, resources: RunResources) -> None:
        """Register the `resources` that the tasks of `run_index` need."""
        self._resources_by_run[run_index] = resources

    def close_run(self, run_index: int) -> None:
        """Release the resources of the finished run `run_index`."""
        del self._resources_by_run[run_index]

    def submit_task(self, task_id: TaskId, request: TaskRequest) -> None:
        """Queue `request` for `wait_for_results`."""
        self._queued_task = task_id, request

    def wait_for_results(
        self, is_cancelled: Callable[[], bool]
    ) -> list[tuple[TaskId, TaskResult | TaskLost]]:
        """Run the queued task, which stops early once `is_cancelled` returns True."""
        if self._queued_task is None:
            return []
        task_id, request = self._queued_task
        self._queued_task = None
        resources = self._resources_by_run[request.run_index]
        task_result = execute_task(
            request, resources.objective, resources.workload, resources.minima_index, is_cancelled
        )
        task_result.worker = "in-process"
        return [(task_id, task_result)]

    def cancel_tasks(self) -> None:
        """Do nothing: no task runs between calls of `wait_for_results`."""

    def close(self) -> None:
        """Do nothing: there are no workers to release."""
