"""Reads what the user may. The whole cluster is listed only for a pod that has no node."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from dra_driver.cli.kubectl_gpu import lists
from dra_driver.cli.kubectl_gpu.lists import Event
from dra_driver.cli.kubectl_gpu.why.claims import is_for_limits
from dra_driver.cli.kubectl_gpu.why.facts import Facts, Source, unclaimed_limits
from dra_driver.cluster.api import CORE, RESOURCE, Api, Json, path
from dra_driver.scheduling import pools
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import Node, Object, Pod
from dra_driver.scheduling.resources import DeviceClass, ResourceClaim

Found = TypeVar("Found")
Named = TypeVar("Named", bound=Object)

_FINISHED = {"fieldSelector": "status.phase!=Pending,status.phase!=Running"}


class Reader:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace = api, namespace
        self.unread: set[Source] = set()

    def get(self, group: str, resource: str, name: str) -> Json | None:
        return self._api.get(self._own(group, resource, name))

    def pods(self, label_selector: str) -> list[Pod]:
        query = {"labelSelector": label_selector}
        return list(self._api.items(self._own(CORE, "pods"), Pod, query))

    def events(self, subject: Object) -> list[Event]:
        query = {"fieldSelector": f"involvedObject.uid={subject.uid}"}
        url = self._own(CORE, "events")
        return self._try(Source.EVENTS, lambda: self._api.items(url, Event, query))

    def facts(self, pod: Pod) -> Facts:
        names = [key.partition("/")[2] for key in pod.claim_keys]
        claims = self._try(Source.CLAIMS, lambda: self._existing("resourceclaims", names))
        names = [each.resource_claim_template_name or "" for each in pod.spec.resource_claims]
        templates = self._try(
            Source.TEMPLATES, lambda: self._existing("resourceclaimtemplates", names)
        )
        own = _by_key(msgspec.convert(claims, list[ResourceClaim]))
        is_waiting = not (pod.spec.node_name or pod.is_deleted or pod.has_finished)
        return Facts(
            pod,
            self._whole_cluster(own)
            if is_waiting
            else Cluster(self._node_of(pod), [], own, {}, {}),
            self.events(pod),
            self._try(Source.NODE_EVENTS, lambda: lists.node_events(self._api, None))
            if is_waiting
            else [],
            {each["metadata"]["name"] for each in templates},
            templates + claims,
            frozenset(self.unread),
        )

    def _whole_cluster(self, own: dict[str, ResourceClaim]) -> Cluster:
        api = self._api
        classes = self._try(
            Source.CLASSES, lambda: api.items(path(RESOURCE, "deviceclasses"), DeviceClass)
        )
        slices = self._try(Source.SLICES, lambda: lists.slices(api, None))
        rules = self._try(Source.TAINT_RULES, lambda: lists.taint_rules(api))
        nodes = self._try(Source.NODES, lambda: lists.nodes(api, None))
        claims = self._try(Source.ALL_CLAIMS, lambda: lists.claims(api))
        if Source.ALL_CLAIMS in self.unread:
            claims = self._try(Source.CLAIMS, lambda: lists.claims(api, self._namespace))
        finished = []
        if any(map(is_for_limits, claims)):  # Only those outlast their pod.
            finished = self._try(Source.ALL_PODS, lambda: self._finished(path(CORE, "pods")))
        if Source.ALL_PODS in self.unread:
            finished = self._try(Source.ALL_PODS, lambda: self._finished(self._own(CORE, "pods")))
        offered = pools.by_node(slices, rules)
        return Cluster(_by_key(nodes), finished, _by_key(claims) | own, _by_key(classes), offered)

    def _finished(self, url: str) -> Iterable[Pod]:
        pods = self._api.items(url, Pod, _FINISHED)
        return (
            pod for pod in pods if pod.has_finished and pod.status.extended_resource_claim_status
        )

    def _node_of(self, pod: Pod) -> dict[str, Node]:
        """Only to see whether a device plugin serves the pod."""
        if not (pod.spec.node_name and unclaimed_limits(pod)):
            return {}
        url = path(CORE, "nodes", pod.spec.node_name)
        found = self._try(Source.NODES, lambda: filter(None, [self._api.get(url)]))
        return _by_key(msgspec.convert(found, list[Node]))

    def _existing(self, resource: str, names: list[str]) -> Iterable[Json]:
        return filter(None, (self.get(RESOURCE, resource, name) for name in names if name))

    def _try(self, source: Source, read: Callable[[], Iterable[Found]]) -> list[Found]:
        if (found := lists.if_allowed(lambda: list(read()))) is None:
            self.unread.add(source)
        return found or []

    def _own(self, group: str, *segments: str) -> str:
        return path(group, "namespaces", self._namespace, *segments)


def _by_key(objects: Iterable[Named]) -> dict[str, Named]:
    return {each.key: each for each in objects}
