"""Chooses the fewest pods of lower priority whose going makes a Pending pod fit.

Sets of one pod are tried on every node, then sets of two, and so on, the lowest priorities first.
Pods that would free the same things count once. If that is still too many sets, each GPU is
emptied in thought and its pods are put back one by one, which spares all that it can but may miss
a smaller set elsewhere.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from dra_driver.concurrency import deadlines
from dra_driver.errors import PluginError, quoted
from dra_driver.plan import device_names
from dra_driver.scheduling import holds, node_fit
from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.cluster import IMPLICIT_RESOURCE, Cluster
from dra_driver.scheduling.objects import DisruptionBudget, Node, Pod
from dra_driver.scheduling.resources import ResourceClaim, Result

_MAX_SETS = 3000
_MAX_NODES_TO_EMPTY = 10
# A pod that is still there so long after its grace period will not make room soon.
_STUCK = timedelta(minutes=1)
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
    pod: Pod, cluster: Cluster, budgets: Collection[DisruptionBudget], now: datetime
) -> Preemption | None:
    """None if the pod does not wait for our devices, or must only wait a little.

    Raises NotPossible, and what the allocator raises.
    """
    allocators = {name: Allocator(pool, cluster.classes) for name, pool in cluster.pools.items()}
    if not _wants_our_devices(pod, cluster, allocators.values()):
        return None
    if _TIMED_OUT in _verdict(pod):
        raise NotPossible(
            "The scheduler runs out of time on its claims, and might do so with more room too.",
            "Ask for fewer and larger devices.",
        )
    nodes = [
        _NodeTrial(pod, cluster, node, allocators[name], budgets, now)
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
    raise NotPossible("Disruption budgets protect the pods that would have to go.")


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


def _admits(node: Node, pod: Pod, cluster: Cluster) -> bool:
    allocations = (each.status.allocation for each in cluster.claims_of(pod))
    selectors = (each.node_selector for each in allocations if each and each.node_selector)
    return not node_fit.obstacle(pod, node) and all(each.matches(node) for each in selectors)


def _has_implicit_resource(pod: Pod) -> bool:
    """Whether DRA serves such a name depends on the scheduler's version and gates."""
    containers = pod.spec.init_containers + pod.spec.containers
    return any(n.startswith(IMPLICIT_RESOURCE) for c in containers for n in c.resources.requests)


def _confirmed_by_the_scheduler(
    pod: Pod, cluster: Cluster, nodes: list["_NodeTrial"]
) -> list["_NodeTrial"]:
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
    return [each.sparing_companions() for each in nodes if each.name in passing]


def _fewest(nodes: list["_NodeTrial"]) -> Preemption | None:
    for size in range(1, max(len(each.lower) for each in nodes) + 1):
        sets = ((node, victims) for node in nodes for victims in node.sets_of(size))
        options = list(sets if size == 1 else itertools.islice(sets, _MAX_SETS))
        if size > 1 and len(options) == _MAX_SETS:
            break
        for node, victims in sorted(options, key=lambda option: _cost(option[1])):
            if node.may_evict(victims) and node.fits_without(victims):
                return Preemption(node.name, victims)
    return None


def _few(nodes: list["_NodeTrial"]) -> Preemption | None:
    options = (Preemption(node.name, victims) for node in nodes for victims in node.lean_sets())
    return min(options, key=lambda each: _cost(each.victims), default=None)


def _cost(victims: Sequence[Pod]) -> tuple[object, ...]:
    """Among equals the youngest go, as they lose the least work."""
    started = (each.status.start_time or each.metadata.creation_timestamp for each in victims)
    return (
        len(victims),
        sorted((each.spec.priority for each in victims), reverse=True),
        -min(time.timestamp() if time else 0 for time in started),
    )


class _NodeTrial:
    """One node, with some of its pods taken away in thought."""

    def __init__(
        self,
        pod: Pod,
        cluster: Cluster,
        node: Node,
        allocator: Allocator,
        budgets: Collection[DisruptionBudget],
        now: datetime,
    ) -> None:
        self.name, self._pod, self._allocator = node.key, pod, allocator
        self._wanted, self._served = cluster.wanted_by(pod, node), cluster.classes_by_resource(node)
        self._needed = node_fit.requested(pod)
        staying = [each for each in cluster.pods_on(self.name) if not _is_leaving(each, now)]
        self._free = node_fit.free_resources(node, staying)

        self._claims: list[tuple[ResourceClaim, set[str]]] = []
        """Each with the UIDs that keep it allocated."""
        self._held_by: dict[str, list[ResourceClaim]] = defaultdict(list)
        for claim in cluster.claims_on(self.name):
            holders = {
                each.uid
                for each in claim.status.reserved_for
                if each.resource != "pods"
                or ((user := cluster.pod_with(each.uid)) and not _is_leaving(user, now))
            }
            if claim.key in pod.claim_keys or not claim.status.reserved_for:
                holders.add(pod.uid)
            self._claims.append((claim, holders))
            for uid in holders:
                self._held_by[uid].append(claim)

        lacks_more = node_fit.lacking(self._needed, self._free, self._served)
        lower = (each for each in staying if lacks_more or each.uid in self._held_by)
        self.lower = sorted((p for p in lower if _yields_to(pod, p)), key=lambda p: _cost([p]))
        self._budgets = budgets

    def sparing_companions(self) -> "_NodeTrial":
        affinity = self._pod.spec.affinity
        terms = affinity.pod_affinity.required if affinity else []
        selectors = [each.label_selector for each in terms if each.label_selector]
        self.lower = [
            pod for pod in self.lower if not any(s.matches(pod.metadata.labels) for s in selectors)
        ]
        return self

    def fits_without(self, victims: Sequence[Pod]) -> bool:
        free = self._free.copy()
        for each in victims:
            free.update(node_fit.requested(each))
        return not node_fit.lacking(self._needed, free, self._served) and self.has_devices(victims)

    def has_devices(self, victims: Sequence[Pod]) -> bool:
        deadlines.check()
        gone = {each.uid for each in victims}
        held = (
            result for claim, holders in self._claims if holders - gone for result in claim.held
        )
        return self._allocator.allocate(self._wanted, held) is not None

    def may_evict(self, victims: Iterable[Pod]) -> bool:
        disruptions: Counter[str] = Counter()
        for pod in victims:
            budgets = self._budgets_of(pod)
            disruptions.update(each.key for each in budgets)
            # The Eviction API refuses a pod that has several budgets.
            if len(budgets) > 1 or any(
                disruptions[each.key] > each.status.disruptions_allowed for each in budgets
            ):
                return False
        return True

    def sets_of(self, size: int) -> Iterator[list[Pod]]:
        alike: dict[Hashable, list[Pod]] = defaultdict(list)
        for pod in self.lower:
            alike[self._what_it_frees(pod)].append(pod)
        return _selections(list(alike.values()), size)

    def lean_sets(self) -> Iterator[list[Pod]]:
        """Sets of which no pod can be spared: one for each GPU, and one for the node."""
        movable = [each for each in self.lower if self.may_evict([each])]
        gpus = {pod.uid: {_gpu_of(result) for result in self._devices_of(pod)} for pod in movable}
        for gpu in (None, *sorted(set().union(*gpus.values()))):
            victims = [p for p in movable if gpu is None or gpu in (gpus[p.uid] or [gpu])]
            if not self.fits_without(victims):
                continue
            for pod in sorted(victims, key=self._order_of_sparing):
                if self.fits_without(rest := [each for each in victims if each is not pod]):
                    victims = rest
            if self.may_evict(victims):
                yield victims

    def _order_of_sparing(self, pod: Pod) -> tuple[bool, int, int]:
        return not self._budgets_of(pod), len(self._devices_of(pod)), -pod.spec.priority

    def _devices_of(self, pod: Pod) -> list[Result]:
        return [result for claim in self._held_by[pod.uid] for result in claim.held]

    def _budgets_of(self, pod: Pod) -> list[DisruptionBudget]:
        is_exempt = pod.status.phase != "Running"
        return [] if is_exempt else [each for each in self._budgets if each.covers(pod)]

    def _what_it_frees(self, pod: Pod) -> Hashable:
        devices = [
            (id(device.attributes), id(device.capacity), device.consumes_counters, device.taints)
            if (device := self._allocator.pool.devices.get(result.device)) and not result.share_id
            else (result.device, result.consumed_capacity)
            for result in self._devices_of(pod)
        ]
        shared = [each.key for each in self._held_by[pod.uid] if len(each.status.reserved_for) > 1]
        scarce = node_fit.lacking(self._needed, self._free, self._served)
        requests = [node_fit.requested(pod)[name] for name in scarce]
        return repr((devices, shared, requests, [each.key for each in self._budgets_of(pod)]))


def _selections(groups: list[list[Pod]], size: int) -> Iterator[list[Pod]]:
    """Each way to take so many pods, with a group's first ones going first."""
    if size == 0:
        yield []
    elif size <= sum(map(len, groups)):
        first, *others = groups
        for count in range(min(size, len(first)), -1, -1):
            yield from (first[:count] + rest for rest in _selections(others, size - count))


def _yields_to(urgent: Pod, pod: Pod) -> bool:
    """A DaemonSet's pod and a static one would come straight back."""
    is_tied = any(each.kind in ("DaemonSet", "Node") for each in pod.metadata.owner_references)
    return pod.spec.priority < urgent.spec.priority and not (is_tied or pod.is_deleted)


def _is_leaving(pod: Pod, now: datetime) -> bool:
    """A finished pod's claims are freed, except the one that was made for its `limits`."""
    if deadline := pod.metadata.deletion_timestamp:
        return now < deadline + _STUCK
    return pod.has_finished and not pod.status.extended_resource_claim_status


def _gpu_of(result: Result) -> str:
    return device_names.parse(result.device).parent
