"""All that was read about one pod, and what could not be."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum

from dra_driver.cli.kubectl_gpu.lists import Event
from dra_driver.cluster.api import Json
from dra_driver.scheduling.cluster import IMPLICIT_RESOURCE, Cluster
from dra_driver.scheduling.objects import Pod
from dra_driver.scheduling.room import amount

NO_DEVICES = "cannot allocate all claims"
GPU_RESOURCES = "nvidia.com/", IMPLICIT_RESOURCE

_MAX_WORDS = 700
# What follows is about the scheduler's own preemption, which never frees a device.
_SCHEDULERS_TAIL = re.compile(r" (no new claims to deallocate|still not schedulable|preemption:)")


class Source(StrEnum):
    """What a user may not be allowed to read."""

    EVENTS = "events"
    CLAIMS = "resourceclaims"
    TEMPLATES = "resourceclaimtemplates"
    CLASSES = "deviceclasses"
    SLICES = "resourceslices"
    TAINT_RULES = "devicetaintrules"
    NODES = "nodes"
    NODE_EVENTS = "nodes' events"
    ALL_CLAIMS = "other namespaces' resourceclaims"
    ALL_PODS = "other namespaces' pods"


@dataclass(frozen=True)
class Facts:
    pod: Pod
    cluster: Cluster
    """Of other pods it has only the finished ones that asked through limits."""
    events: Sequence[Event] = ()
    node_events: Sequence[Event] = ()
    """The plugin's."""
    templates: Collection[str] = ()
    """Those of the pod's that exist."""
    manifests: Sequence[Json] = ()
    """The pod's claims and templates, whole."""
    unread: frozenset[Source] = frozenset()

    def has(self, *sources: Source) -> bool:
        return self.unread.isdisjoint(sources)

    @property
    def verdict(self) -> str:
        """Why the scheduler last found no node."""
        condition = self.pod.condition("PodScheduled")
        return _SCHEDULERS_TAIL.split(condition.message)[0] if condition else ""

    @property
    def objections(self) -> list[str]:
        """The verdict's reasons for the nodes, such as "Insufficient cpu"."""
        counted = self.verdict.partition("nodes are available: ")[2].rstrip(".,")
        return re.split(r"(?:^|, )\d+ ", counted)[1:]

    @property
    def scheduler_says(self) -> str:
        if self.verdict:
            return says("The scheduler", self.verdict)
        return f"The scheduler {self.pod.spec.scheduler_name} has given no verdict yet."

    def node_reported(self, *reasons: str) -> str:
        """An event lasts an hour, so its cause may have gone."""
        if (event := latest(self.node_events, *reasons)) is None:
            return ""
        return says(
            f"An event of {event.involved_object.name}, which may be outdated,", event.message
        )


def limits(pod: Pod) -> dict[str, int]:
    """The extended resources, added up over its containers."""
    asked = Counter[str]()
    for container in pod.spec.init_containers + pod.spec.containers:
        requests = container.resources.requests
        asked += Counter({name: amount(requests[name]) for name in requests if "/" in name})
    return asked


def unclaimed_limits(pod: Pod) -> list[str]:
    """Those for GPUs for which the scheduler has made no claim."""
    status = pod.status.extended_resource_claim_status
    claimed = {each.resource_name for each in status.request_mappings} if status else set()
    return [name for name in limits(pod) if name.startswith(GPU_RESOURCES) and name not in claimed]


def latest(events: Sequence[Event], *reasons: str) -> Event | None:
    found = [each for each in events if each.reason in reasons]
    return max(reversed(found), key=lambda each: each.time, default=None)


def says(who: str, words: str) -> str:
    """Passes on another's message, as one sentence."""
    text = " ".join(words.split())
    return f"{who} says: {text[:_MAX_WORDS].rstrip('.,')}{'...' if text[_MAX_WORDS:] else '.'}"
