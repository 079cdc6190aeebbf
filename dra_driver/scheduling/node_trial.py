"""Whether a pod would fit on one node without some of its pods, and which sets to try."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from dra_driver.concurrency import deadlines
from dra_driver.plan import device_names
from dra_driver.scheduling import holds, node_fit
from dra_driver.scheduling.allocator import Allocator, Pick
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import DisruptionBudget, Node, Pod
from dra_driver.scheduling.resources import ResourceClaim, Result

# A pod that is still there so long after its grace period will not make room soon.
_STUCK = timedelta(minutes=1)


def cost(victims: Sequence[Pod]) -> tuple[object, ...]:
    """A finished pod loses nothing, and the youngest the least."""
    started = (each.status.start_time or each.metadata.creation_timestamp for each in victims)
    return (
        len(victims),
        sorted((each.spec.priority for each in victims if not each.has_finished), reverse=True),
        sum(map(holds.gets_past, victims)),  # Its replacement could take the room back.
        -min(time.timestamp() if time else 0 for time in started),
    )


class NodeTrial:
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

        self._scarce = node_fit.lacking(self._needed, self._free, self._served)
        lower = (each for each in staying if self._scarce or each.uid in self._held_by)
        self.lower = sorted((p for p in lower if _yields_to(pod, p)), key=lambda p: cost([p]))
        self._budgets = budgets

    def fits_without(self, victims: Sequence[Pod]) -> bool:
        free = self._free.copy()
        for each in victims:
            free.update(node_fit.requested(each))
        return not node_fit.lacking(self._needed, free, self._served) and self.has_devices(victims)

    def starts_without(self, victims: Sequence[Pod]) -> bool:
        """It must also be prepared, which a request fails that gets parts of two pools."""
        gpus = defaultdict(set)
        for pick in self._picks(victims) or ():
            if pick.device.text("sharing") == "Pooled":
                gpus[pick.claim, pick.request].add(pick.device.text("parentUUID"))
        return all(len(each) == 1 for each in gpus.values()) and self.fits_without(victims)

    def has_devices(self, victims: Sequence[Pod]) -> bool:
        return self._picks(victims) is not None

    def sparing(self, is_needed: Callable[[Pod], bool]) -> "NodeTrial":
        self.lower = [pod for pod in self.lower if not is_needed(pod)]
        return self

    def _picks(self, victims: Sequence[Pod]) -> list[Pick] | None:
        deadlines.check()
        gone = {each.uid for each in victims}
        held = (
            result for claim, holders in self._claims if holders - gone for result in claim.held
        )
        return self._allocator.allocate(self._wanted, held)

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
            if self.may_evict(victims) and self.starts_without(victims):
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
        requests = [node_fit.requested(pod)[name] for name in self._scarce]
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
