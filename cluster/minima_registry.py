"""The driver's handle to the registry actor, which is replaced and refilled if it dies."""

import pickle
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lowlands.cluster.actors import RegistryActor, pack_minimum
from lowlands.cluster.executor import RunResources
from lowlands.strategies.common.errors import LowlandsError

MAX_RESTART_ATTEMPTS = 5  # this many consecutive deaths indicate a persistent fault
# Publish up to this multiple of the minima that a task needs, to make fewer calls.
PREFETCH_FACTOR = 2


class RemoteRegistry:
    """The handle to one experiment's registry actor."""

    def __init__(
        self, resources_by_run: dict[int, RunResources], reusable_actor: Any = None
    ) -> None:
        """Attach to `reusable_actor`, or spawn a new actor if it is None.

        Args:
            resources_by_run: The executor's dictionary of open runs, shared and not copied.
        """
        self._resources_by_run = resources_by_run
        # By run index, the number of minima sent to the actor.
        self._published_counts: dict[int, int] = {}
        self.experiment_id = uuid.uuid4().hex
        self._attach_actor(reusable_actor or self._spawn_actor())

    def _attach_actor(self, actor: Any) -> None:
        self.actor = actor
        actor.start_experiment.remote(self.experiment_id)

    @staticmethod
    def _spawn_actor() -> Any:
        node_affinity = NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        options = {
            "num_cpus": 0,
            "max_restarts": 0,
            "enable_task_events": False,
            "scheduling_strategy": node_affinity,
        }
        return ray.remote(RegistryActor).options(**options).remote()

    def open_run(self, run_index: int) -> None:
        """Create the run's list of minima, which stays empty until a task needs it."""
        self._published_counts[run_index] = 0
        self.actor.open_run.remote(run_index)

    def close_run(self, run_index: int) -> None:
        """Discard the minima of `run_index`."""
        del self._published_counts[run_index]
        self.actor.close_run.remote(run_index)

    def publish_minima(self, run_index: int, min_count: int) -> None:
        """Send minima until the actor has at least `min_count` for the run, without waiting.

        A worker that requests them before they arrive returns its task, which is then resubmitted.
        """
        start = self._published_counts[run_index]
        if start < min_count:
            known_minima = self._resources_by_run[run_index].minima_index.minima
            new_minima = known_minima[start : PREFETCH_FACTOR * min_count]
            self._published_counts[run_index] += len(new_minima)
            payload = pickle.dumps([pack_minimum(minimum) for minimum in new_minima])
            self.actor.append_minima.remote(run_index, payload)

    def restart_if_dead(self) -> None:
        """Replace the actor if it is dead. Subsequent tasks refill the new one."""
        for _ in range(MAX_RESTART_ATTEMPTS):
            try:
                ray.get(self.actor.is_run_active.remote(self.experiment_id, 0))
                return
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[0]
                ray.kill(self.actor)
                self._attach_actor(self._spawn_actor())
                for run_index in self._resources_by_run:
                    self.open_run(run_index)
        raise LowlandsError(f"the registry died {MAX_RESTART_ATTEMPTS} times in a row: {reason}")
