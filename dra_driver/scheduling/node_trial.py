"""Whether a pod would fit on one node without some of its pods, and which sets to try."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property

from dra_driver.concurrency import deadlines
from dra_driver.plan import device_names
from dra_driver.scheduling import holds, node_fit, placements
from dra_driver.scheduling.allocator import Allocator, Pick
from dra_driver.scheduling.clearings import Clearings, Uids
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import DisruptionBudget, Node, Pod
from dra_driver.scheduling.resources import Device, ResourceClaim, Result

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
        """The pods in the way of one placement for each device, and others that free something."""
        for core in self.clearings.up_to(size):
            in_the_way = [pod for pod in self.lower if pod.uid in core] if core else []
            groups = [[pod for pod in group if pod.uid not in core] for group in self._alike]
            yield from (in_the_way + rest for rest in _selections(groups, size - len(core)))

    def lean_sets(self) -> Iterator[list[Pod]]:
        """Sets of which no pod can be spared: one for each GPU, and one for the node."""
        movable = [each for each in self.lower if self.may_evict([each])]
        gpus = {pod.uid: {_gpu_of(result) for result in self._devices_of(pod)} for pod in movable}
        names = sorted(set().union(*gpus.values()))
        for gpu in (None, *names):
            victims = [p for p in movable if gpu is None or gpu in (gpus[p.uid] or [gpu])]
            if not self.fits_without(victims):
                continue
            # It is slow to find that MIG devices fit none of many half-empty GPUs.
            whole = [[p for p in victims if each in gpus[p.uid]] for each in names]
            whole = sorted(filter(None, whole), key=cost) if self.clearings.placement_count else []
            for spared in *whole[::-1], *([p] for p in sorted(victims, key=self._order_of_sparing)):
                rest = [each for each in victims if not any(each is pod for pod in spared)]
                if len(rest) < len(victims) and self.fits_without(rest):
                    victims = rest
            if self.may_evict(victims) and self.starts_without(victims):
                yield victims

    @cached_property
    def clearings(self) -> Clearings:
        overlaps = placements.Overlaps(self._allocator.pool, (claim for claim, _ in self._claims))
        holders = {claim.key: uids for claim, uids in self._claims}

        def in_the_way(device: Device) -> Uids:
            return Uids(uid for key in overlaps.claims_against(device) for uid in holders[key])

        return Clearings(self._wanted, self._allocator, in_the_way, {p.uid for p in self.lower})

    @cached_property
    def _alike(self) -> list[list[Pod]]:
        """The pods that may help wherever they lie, grouped by what they free."""
        choices = (c for claim in self._wanted for each in claim.requests for c in each.choices)
        wanted = (device for choice in choices for device in self._allocator.selected(choice))
        gpus = {device_names.parse(d.name).parent for d in wanted if not placements.is_placed(d)}
        alike: dict[Hashable, list[Pod]] = defaultdict(list)
        for pod in self.lower:
            if self._scarce or any(_gpu_of(result) in gpus for result in self._devices_of(pod)):
                alike[self._what_it_frees(pod)].append(pod)
        return list(alike.values())

    def _order_of_sparing(self, pod: Pod) -> tuple[bool, int, int]:
        devices = (self._allocator.pool.devices.get(r.device) for r in self._devices_of(pod))
        size = sum(len(each.memory_slices if each else ()) or 1 for each in devices)
        return not self._budgets_of(pod), size, -pod.spec.priority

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
