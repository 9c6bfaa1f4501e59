"""Check that a cluster's nodes have the packages that workers need."""

from collections.abc import Iterable

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lowlands.cluster import requirements
from lowlands.strategies.common.errors import LowlandsError

WORKER_PACKAGES = (
    "numpy",
    "numba",
    "scipy",
    "pydantic",
    "threadpoolctl",
    "platformdirs",
    "lazy-loader",
)


def check_node_packages(extra_packages: Iterable[str]) -> None:
    """Check `WORKER_PACKAGES` and `extra_packages` on every live node that has CPUs.

    Raises:
        LowlandsError: If one is missing or incompatible. The message says what to install.
    """
    local_versions = requirements.get_installed_versions([*WORKER_PACKAGES, *extra_packages])
    remote_function = ray.remote(num_cpus=0, max_retries=0)(requirements.get_installed_versions)
    nodes_by_ref = {}
    cloudpickle.register_pickle_by_value(requirements)  # a node may be unable to import Lowlands
    try:
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                node_affinity = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                pinned_function = remote_function.options(scheduling_strategy=node_affinity)
                nodes_by_ref[pinned_function.remote(list(local_versions))] = node
    finally:
        cloudpickle.unregister_pickle_by_value(requirements)
    for result_ref, node in nodes_by_ref.items():
        try:
            node_versions = ray.get(result_ref, timeout=120)
        except ray.exceptions.RayError:
            # The node is shutting down; any other fault surfaces when a worker starts on it.
            continue
        location = f"the node {node['NodeManagerHostname']}"
        if message := requirements.format_version_error(local_versions, node_versions, location):
            raise LowlandsError(message)
