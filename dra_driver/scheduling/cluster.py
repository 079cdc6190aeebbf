"""The cluster at one moment, and what a pod still needs of it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from dra_driver.scheduling.objects import Node, Pod
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import (
    Choice,
    DeviceClaim,
    DeviceClass,
    Request,
    ResourceClaim,
    Result,
)
from dra_driver.scheduling.room import amount

IMPLICIT_RESOURCE = "deviceclass.resource.kubernetes.io/"
_FIRST_TO_IGNORE_ZERO = [1, 35]


@dataclass(frozen=True)
class Cluster:
    """Each mapping goes by name, with `namespace/` before it if it has one."""

    nodes: Mapping[str, Node]
    pods: Collection[Pod]
    claims: Mapping[str, ResourceClaim]
    classes: Mapping[str, DeviceClass]
    pools: Mapping[str, Pool]

    def pods_on(self, node: str) -> list[Pod]:
        return self._pods_by_node.get(node, [])

    def pod_with(self, uid: str) -> Pod | None:
        return self._pods_by_uid.get(uid)

    def is_reserving_for(self, pod: Pod) -> bool:
        """Whether the scheduler has begun to bind the pod, which may not show that yet."""
        users = (each for claim in self.claims.values() for each in claim.status.reserved_for)
        return any(each.uid == pod.uid for each in users)

    def claims_on(self, node: str) -> list[ResourceClaim]:
        return self._claims_by_node.get(node, [])

    def held_on(self, node: str) -> list[Result]:
        return [result for claim in self.claims_on(node) for result in claim.held]

    def claims_of(self, pod: Pod) -> list[ResourceClaim]:
        """Those that exist."""
        return [self.claims[key] for key in pod.claim_keys if key in self.claims]

    def classes_by_resource(self, node: Node | None = None) -> dict[str, str]:
        """The extended resources that DRA serves. A device plugin's take precedence on its node."""
        taken = _of_device_plugins(node) if node else ()
        return {name: each for name, each in self._classes_by_resource.items() if name not in taken}

    def wanted_by(self, pod: Pod, node: Node | None = None) -> list[DeviceClaim]:
        """What the scheduler has yet to allocate, with the claim that it makes for `limits`."""
        claims = self.claims_of(pod)
        wanted = [each.spec.devices for each in claims if each.status.allocation is None]
        if pod.status.extended_resource_claim_status:
            return wanted
        classes = self.classes_by_resource(node)
        requests = [
            Request(f"{resource} of {container.name}", Choice(classes[resource], count=count))
            for container in pod.spec.init_containers + pod.spec.containers
            for resource, text in container.resources.requests.items()
            if resource in classes and (count := amount(text))
        ]
        return wanted + ([DeviceClaim(requests)] if requests else [])

    @cached_property
    def _classes_by_resource(self) -> dict[str, str]:
        # Of two classes with one resource the newer wins, and then the first by name.
        ordered = sorted(self.classes.values(), key=lambda each: each.key, reverse=True)
        ordered.sort(key=lambda each: str(each.metadata.creation_timestamp))
        named = {name: each.key for each in ordered if (name := each.spec.extended_resource_name)}
        return named | {IMPLICIT_RESOURCE + name: name for name in self.classes}

    @cached_property
    def _pods_by_uid(self) -> dict[str, Pod]:
        return {pod.uid: pod for pod in self.pods}

    @cached_property
    def _pods_by_node(self) -> dict[str, list[Pod]]:
        by_node = defaultdict(list)
        for pod in self.pods:
            by_node[pod.spec.node_name].append(pod)
        return by_node

    @cached_property
    def _claims_by_node(self) -> dict[str, list[ResourceClaim]]:
        by_node = defaultdict(list)
        for claim in self.claims.values():
            if held := claim.held:
                by_node[held[0].pool].append(claim)
        return by_node


def _of_device_plugins(node: Node) -> Collection[str]:
    """A removed one leaves a 0. The scheduler is at least as new as the kubelet."""
    version = list(map(int, re.findall(r"\d+", node.status.node_info.kubelet_version)))
    ignored = "0" if version >= _FIRST_TO_IGNORE_ZERO else None
    return [name for name, text in node.status.allocatable.items() if text != ignored]
