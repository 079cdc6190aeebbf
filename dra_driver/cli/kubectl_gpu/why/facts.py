"""All that was read about one pod, and what could not be."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

import msgspec

from dra_driver.cluster.api import Json
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import Fields, Pod

NO_DEVICES = "cannot allocate all claims"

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


class Subject(Fields):
    name: str = ""


class _Series(Fields):
    last_observed_time: datetime | None = None


class Event(Fields):
    reason: str = ""
    message: str = ""
    type: str = "Warning"
    involved_object: Subject = msgspec.field(default_factory=Subject)
    last_timestamp: datetime | None = None
    event_time: datetime | None = None
    series: _Series = msgspec.field(default_factory=_Series)

    @property
    def time(self) -> datetime:
        last = self.series.last_observed_time or self.last_timestamp or self.event_time
        return last or datetime.min.replace(tzinfo=UTC)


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


def latest(events: Sequence[Event], *reasons: str) -> Event | None:
    found = [each for each in events if each.reason in reasons]
    return max(reversed(found), key=lambda each: each.time, default=None)


def says(who: str, words: str) -> str:
    """Passes on another's message, as one sentence."""
    text = " ".join(words.split())
    return f"{who} says: {text[:_MAX_WORDS].rstrip('.,')}{'...' if text[_MAX_WORDS:] else '.'}"
