"""Chooses the fewest pods of lower priority whose going makes a Pending pod fit.

Sets of one pod are tried on every node, then sets of two, and so on, the lowest priorities first.
Pods that would free the same things count once, and those on MIG devices that are made on demand
only together with all others in the way of a placement. If that is still too many sets, each GPU is
emptied in thought and its pods are put back one by one, which spares all that it can but may miss
a smaller set elsewhere.
"""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from dra_driver.config.opaque import DRIVER_NAME, check_parameters
from dra_driver.errors import PluginError, quoted
from dra_driver.scheduling import holds, node_fit
from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.clearings import Uids
from dra_driver.scheduling.cluster import IMPLICIT_RESOURCE, Cluster
from dra_driver.scheduling.node_trial import NodeTrial, cost
from dra_driver.scheduling.objects import DisruptionBudget, Node, Pod

_MAX_SETS = 3000
_MAX_LAST_TRIES = 100
_MAX_NODES_TO_EMPTY = 10
_LACK_DEVICES = re.compile(r"(\d+) cannot allocate all claims")
_TIMED_OUT = "timed out trying to allocate devices"


class NotPossible(PluginError):
    pass


class Preemption(NamedTuple):
    node: str
    victims: Sequence[Pod]


def is_waiting(pod: Pod) -> bool:
    """The scheduler has found no node, and is not preempting for CPU or memory itself."""
    verdict = pod.condition("PodScheduled")
    return (
        not (pod.spec.node_name or pod.is_deleted or pod.status.nominated_node_name)
        and pod.spec.preemption_policy != "Never"
        and verdict is not None
        and verdict.reason == "Unschedulable"
    )


def choose(
    pod: Pod,
    cluster: Cluster,
    budgets: Collection[DisruptionBudget],
    now: datetime,
    is_spared: Callable[[Pod], bool],
) -> Preemption | None:
    """None if the pod does not wait for our devices, or must only wait a little.

    Raises NotPossible, and what the allocator raises.
    """
    allocators = {name: Allocator(pool, cluster.classes) for name, pool in cluster.pools.items()}
    if not _wants_our_devices(pod, cluster, allocators.values()):
        return None
    _check_configs(pod, cluster)
    if _TIMED_OUT in _verdict(pod):
        raise NotPossible(
            "The scheduler runs out of time on its claims, and might do so with more room too.",
            "Ask for fewer and larger devices.",
        )
    nodes = [
        NodeTrial(pod, cluster, node, allocators[name], budgets, now).sparing(is_spared)
        for name, node in sorted(cluster.nodes.items())
        if name in allocators and allocators[name].pool.is_complete and _admits(node, pod, cluster)
    ]
    if node_fit.has_other_rules(pod, cluster.pods) or _has_implicit_resource(pod):
        nodes = _confirmed_by_the_scheduler(pod, cluster, nodes)
    if any(each.fits_without([]) for each in nodes):
        return None
    nodes = [each for each in nodes if not each.has_devices([]) and each.fits_without(each.lower)]
    if not nodes and any(map(holds.read, cluster.nodes.values())):
        return None  # That node's turn will come.
    if not nodes:
        raise NotPossible("It would not fit on any node even without the pods of lower priority.")
    if found := _fewest(nodes) or _few(nodes[:_MAX_NODES_TO_EMPTY]):
        return found
    raise NotPossible(
        "Disruption budgets protect the pods that would have to go, or it would get parts of two "
        "GPUs' pools."
    )


def _verdict(pod: Pod) -> str:
    condition = pod.condition("PodScheduled")
    return condition.message if condition else ""


def _wants_our_devices(pod: Pod, cluster: Cluster, allocators: Collection[Allocator]) -> bool:
    expected = len({each.resource_claim_name or each.name for each in pod.spec.resource_claims})
    if len(cluster.claims_of(pod)) < expected or cluster.is_reserving_for(pod):
        return False
    requests = [request for claim in cluster.wanted_by(pod) for request in claim.requests]
    foreign = [
        request
        for request in requests
        if not any(each.selected(choice) for each in allocators for choice in request.choices)
    ]
    if foreign and foreign != requests:
        raise NotPossible(f"Its request {quoted(foreign[0].name)} matches none of the GPUs.")
    return foreign != requests


def _check_configs(pod: Pod, cluster: Cluster) -> None:
    for claim in cluster.claims_of(pod):
        for config in (each.opaque for each in claim.spec.devices.config):
            if config and config.driver == DRIVER_NAME and check_parameters(config.parameters):
                raise NotPossible(
                    f"The config of claim {claim.metadata.name} would be refused on the node.",
                    'Check it with "dra-driver validate".',
                )


def _admits(node: Node, pod: Pod, cluster: Cluster) -> bool:
    allocations = (each.status.allocation for each in cluster.claims_of(pod))
    selectors = (each.node_selector for each in allocations if each and each.node_selector)
    return not node_fit.obstacle(pod, node) and all(each.matches(node) for each in selectors)


def _has_implicit_resource(pod: Pod) -> bool:
    """Whether DRA serves such a name depends on the scheduler's version and gates."""
    containers = pod.spec.init_containers + pod.spec.containers
    return any(n.startswith(IMPLICIT_RESOURCE) for c in containers for n in c.resources.requests)


def _confirmed_by_the_scheduler(
    pod: Pod, cluster: Cluster, nodes: list[NodeTrial]
) -> list[NodeTrial]:
    """Devices are the scheduler's last check, so a node that fails there has passed all others.

    Its message only counts such nodes. If that is all which pass our checks, we know which.
    """
    needed = node_fit.requested(pod)

    def has_resources(node: Node) -> bool:
        free = node_fit.free_resources(node, cluster.pods_on(node.key))
        return not node_fit.lacking(needed, free, cluster.classes_by_resource(node))

    passing = {
        name
        for name, node in cluster.nodes.items()
        if _admits(node, pod, cluster) and has_resources(node)
    }
    counted = _LACK_DEVICES.search(_verdict(pod))
    if not counted or int(counted[1]) != len(passing):
        raise NotPossible(
            "Its volumes, host ports or rules about other pods may keep it off a node, even one "
            "with free GPUs.",
            "Add a nodeSelector for nodes that meet those rules.",
        )
    # An eviction could take away a pod that the affinity asks for.
    terms = pod.spec.affinity.pod_affinity.required if pod.spec.affinity else []
    companions = [each.label_selector for each in terms if each.label_selector]
    return [
        node.sparing(lambda other: any(s.matches(other.metadata.labels) for s in companions))
        for node in nodes
        if node.name in passing
    ]


def _fewest(nodes: list[NodeTrial]) -> Preemption | None:
    placements = sum(each.clearings.placement_count for each in nodes)
    most = _MAX_SETS + placements
    for size in range(1, max(len(each.lower) for each in nodes) + 1):
        sets = ((node, victims) for node in nodes for victims in node.sets_of(size))
        options = list(sets if size == 1 else itertools.islice(sets, most))
        is_cut_short = size > 1 and len(options) == most
        if is_cut_short and not placements:
            break
        options = [
            (n, pods) for n, pods in options if n.clearings.may_do(Uids(p.uid for p in pods))
        ]
        options.sort(key=lambda option: cost(option[1]))
        for node, victims in options[: _MAX_LAST_TRIES if is_cut_short else None]:
            if node.may_evict(victims) and node.starts_without(victims):
                return Preemption(node.name, victims)
        if is_cut_short:
            break
    return None


def _few(nodes: list[NodeTrial]) -> Preemption | None:
    options = (Preemption(node.name, victims) for node in nodes for victims in node.lean_sets())
    return min(options, key=lambda each: cost(each.victims), default=None)
