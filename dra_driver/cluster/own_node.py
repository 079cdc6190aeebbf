"""This node's Node object."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from dra_driver.cluster.api import CORE, Api, ApiRefusal, Json, path
from dra_driver.cluster.informer import Informer
from dra_driver.errors import PluginError
from dra_driver.problems import Problem
from dra_driver.scheduling import cordons

OLDEST_GOOD_KUBELET = (1, 34, 2)


@dataclass(frozen=True)
class NodeFacts:
    labels: Mapping[str, str]
    kubelet_version: str
    extended_resources: Mapping[str, str]
    """What is allocatable of each."""
    gpu_taints: Mapping[str, str]
    """The effect by key, of NVIDIA's taints that keep pods away."""
    cordons: Mapping[str, str] = field(default_factory=dict)
    """The operator's note, by the UUID of each GPU that is out of service."""


class OwnNode(Informer[NodeFacts]):
    def __init__(self, api: Api, name: str) -> None:
        super().__init__(api, path(CORE, "nodes"), f"metadata.name={name}", _reduce)
        self.name = name

    def labels(self) -> Mapping[str, str]:
        return self.facts().labels

    def facts(self) -> NodeFacts:
        for facts in self.current().values():
            return facts
        raise PluginError(f"The cluster has no node {self.name}.", "Check --node-name.")

    def last_labels(self) -> Mapping[str, str]:
        """Also during an outage."""
        return next((facts.labels for facts in self.by_uid.values()), None) or self.labels()

    def cordons(self) -> Mapping[str, str]:
        """Also during an outage. Raises until the Node has been seen, rather than guess none."""
        return (next(iter(self.by_uid.values()), None) or self.facts()).cordons

    def cluster_has_node(self, label_selector: str) -> bool:
        query = {"labelSelector": label_selector, "limit": "1"}
        try:
            return bool(self._api.request("GET", self._url, query=query)["items"])
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.BAD_REQUEST:  # A label that no node can have.
                raise
            return False

    def kubelet_version(self) -> tuple[int, ...]:
        """Asked again: just after a kubelet upgrade, the copy may still have the old one."""
        node = self._api.request("GET", path(CORE, "nodes", self.name))
        return parse_version(_reduce(node).kubelet_version)


def parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def kubelet_problem(version: str) -> Problem | None:
    if version and parse_version(version) < OLDEST_GOOD_KUBELET:
        return Problem(
            "KubeletTooOld",
            f"Kubelet {version} is too old. With 1.34.0 and 1.34.1, pods hang on start and stop "
            "once a DRA plugin has been idle for 30 minutes.",
            "Upgrade to 1.34.2 or later.",
        )
    return None


def _reduce(node: Json) -> NodeFacts:
    status = node.get("status", {})
    allocatable = status.get("allocatable", {}).items()
    return NodeFacts(
        node["metadata"].get("labels", {}),
        status.get("nodeInfo", {}).get("kubeletVersion", ""),
        {name: amount for name, amount in sorted(allocatable) if "/" in name},
        {
            taint["key"]: taint["effect"]
            for taint in node.get("spec", {}).get("taints", [])
            if taint["key"].startswith("nvidia.com/") and taint["effect"] != "PreferNoSchedule"
        },
        cordons.read(node["metadata"].get("annotations", {})),
    )
