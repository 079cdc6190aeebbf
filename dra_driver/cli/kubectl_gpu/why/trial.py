"""Asks the model of the scheduler where a pod's devices would fit, as things are or could be."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dra_driver.cli.kubectl_gpu import gpus
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import Facts, Source
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling import holds, node_fit
from dra_driver.scheduling.allocator import Allocator, Pick
from dra_driver.scheduling.objects import Node, untolerated
from dra_driver.scheduling.resources import (
    Choice,
    Device,
    DeviceClaim,
    DeviceClass,
    ResourceClaim,
    Result,
)
from dra_driver.scheduling.room import Room, amount, consumption

Ignored = Callable[[ResourceClaim], bool]
"""The claims to take as gone."""


def no_claim(_: ResourceClaim) -> bool:
    return False


def every_claim(_: ResourceClaim) -> bool:
    return True


class Fit(NamedTuple):
    node: str
    picks: list[Pick]


class Trial:
    def __init__(self, facts: Facts, wanted: list[DeviceClaim]) -> None:
        self.facts, self.wanted, cluster = facts, wanted, facts.cluster
        self.choices = [
            c for claim in wanted for request in claim.requests for c in request.choices
        ]
        self.allocated = [claim for claim in cluster.claims_of(facts.pod) if claim.held]
        self.allocators = {
            node: Allocator(pool, cluster.classes)
            for node, pool in sorted(cluster.pools.items())
            if (node in cluster.nodes or not facts.has(Source.NODES))
            and all(claim.held[0].pool == node for claim in self.allocated)
        }
        obstacles = {
            n: self._obstacle(each) for n, each in cluster.nodes.items() if n in self.allocators
        }
        self.closed = {node: cause for node, cause in obstacles.items() if cause}
        """The nodes that the pod cannot use whatever is free. `what` follows a node's name."""
        self.open = [node for node in self.allocators if node not in self.closed]

    def fit(
        self,
        nodes: Iterable[str],
        ignored: Ignored = no_claim,
        wanted: Sequence[DeviceClaim] | None = None,
    ) -> Fit | None:
        """The first."""
        claims = self.wanted if wanted is None else wanted
        for node in nodes:
            picks = self.allocators[node].allocate(claims, self.held(node, ignored))
            if picks is not None:
                return Fit(node, picks)
        return None

    def held(self, node: str, ignored: Ignored) -> list[Result]:
        claims = self.facts.cluster.claims_on(node)
        return [result for claim in claims if not ignored(claim) for result in claim.held]

    def free(self, node: str, choice: Choice, ignored: Ignored = no_claim) -> dict[str, float]:
        """How many of the devices asked for each GPU has room for, with fractions of one."""
        allocator = self.allocators[node]
        room, whole = Room(allocator.pool, self.held(node, ignored)), Counter[str]()
        fraction = defaultdict[str, float](float)
        for device in sorted(allocator.selected(choice), key=_memory):
            if room.is_held(device) and not device.allow_multiple_allocations:
                continue
            amounts = consumption(device, choice.capacity.requests)
            if amounts is not None and not untolerated(device.taints, choice.tolerations):
                gpu = gpus.name_for(device.name, allocator.pool)
                if (covered := room.times_covered(device, amounts)) >= 1:
                    whole[gpu] += 1
                    room.take(device, amounts)  # The next may overlap it.
                else:
                    fraction[gpu] = max(fraction[gpu], covered)
        return {gpu: whole[gpu] + fraction[gpu] for gpu in whole.keys() | fraction.keys()}

    def _obstacle(self, node: Node) -> Cause | None:
        pod, name = self.facts.pod, node.metadata.name
        if obstacle := node_fit.obstacle(pod, node):
            if holds.KEY in obstacle:
                what = "is held for another pod while the controller preempts for that one"
                return Cause(Why.NodeHeld, what, "Wait for that to end.")
            fix = "Change the node, or the pod's nodeSelector, affinity or tolerations."
            return Cause(Why.NodeRuledOut, obstacle, fix)
        for resource in self.facts.cluster.classes_by_resource().keys() & node.status.allocatable:
            # From 1.35 the scheduler overlooks a zero.
            if f"Insufficient {resource}" not in self.facts.objections:
                continue
            if amount(node.status.allocatable[resource]):
                return Cause(Why.NodeRuledOut, f"gets its {resource} from a device plugin")
            gone = {resource: None}
            patch = json.dumps({"status": {"capacity": gone, "allocatable": gone}})
            return Cause(
                Why.StaleExtendedResource,
                f"lists {resource} with the amount 0, as a removed device plugin leaves it, so "
                "the scheduler does not try DRA there",
                "Once that plugin has been gone for 5 minutes, run: "
                f"kubectl patch node {name} --subresource=status --type=merge --patch='{patch}'",
            )
        return None


def _memory(device: Device) -> int:
    return amount(found.value) if (found := device.capacity.get("memory")) else 0


def is_ours(device_class: DeviceClass) -> bool:
    return any(DRIVER_NAME in each.cel.expression for each in device_class.spec.selectors)
