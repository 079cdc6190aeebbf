"""What the API server knows of GPUs, in one paged list for each kind of object."""

from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypeVar

import msgspec

from dra_driver.cluster.api import CORE, RESOURCE, Api, ApiRefusal, path
from dra_driver.errors import PluginError, quoted
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling.objects import Fields, Node
from dra_driver.scheduling.resources import DeviceTaintRule, ResourceClaim, ResourceSlice

Found = TypeVar("Found")


class _Subject(Fields):
    name: str = ""


class _Series(Fields):
    last_observed_time: datetime | None = None


class Event(Fields):
    reason: str = ""
    message: str = ""
    type: str = "Warning"
    involved_object: _Subject = msgspec.field(default_factory=_Subject)
    last_timestamp: datetime | None = None
    event_time: datetime | None = None
    series: _Series = msgspec.field(default_factory=_Series)

    @property
    def time(self) -> datetime:
        last = self.series.last_observed_time or self.last_timestamp or self.event_time
        return last or datetime.min.replace(tzinfo=UTC)


def node(api: Api, name: str) -> Node:
    for found in api.items(path(CORE, "nodes"), Node, _selecting({"metadata.name": name})):
        return found
    raise PluginError(f"There is no node {quoted(name)}.", '"kubectl gpu top" lists them.')


def nodes(api: Api, only: str | None) -> list[Node]:
    return [node(api, only)] if only else list(api.items(path(CORE, "nodes"), Node))


def slices(api: Api, node: str | None) -> list[ResourceSlice]:
    query = _selecting({"spec.driver": DRIVER_NAME, "spec.nodeName": node})
    return list(api.items(path(RESOURCE, "resourceslices"), ResourceSlice, query))


def claims(api: Api, namespace: str | None = None) -> list[ResourceClaim]:
    """The allocated ones. No field selector knows their node or driver."""
    scope = ("namespaces", namespace) if namespace else ()
    found = api.items(path(RESOURCE, *scope, "resourceclaims"), ResourceClaim)
    return [claim for claim in found if claim.status.allocation]


def taint_rules(api: Api) -> list[DeviceTaintRule]:
    """Most clusters serve no version of them."""
    for version in api.request("GET", "/apis/resource.k8s.io")["versions"]:
        group = f"/apis/{version['groupVersion']}"
        if any(
            each["name"] == "devicetaintrules" for each in api.request("GET", group)["resources"]
        ):
            return list(api.items(path(group, "devicetaintrules"), DeviceTaintRule))
    return []


def node_events(api: Api, node: str | None, reason: str | None = None) -> list[Event]:
    """The plugin's, oldest first. It repeats that of a fault for as long as the fault lasts."""
    about = {"involvedObject.kind": "Node", "involvedObject.name": node}
    query = _selecting({"source": DRIVER_NAME, "reason": reason, **about})
    found = api.items(path(CORE, "namespaces", "default", "events"), Event, query)
    return sorted(found, key=lambda event: event.time)


def if_allowed(read: Callable[[], Found]) -> Found | None:
    try:
        return read()
    except ApiRefusal as refusal:
        if refusal.status != HTTPStatus.FORBIDDEN:
            raise
        return None


def _selecting(fields: dict[str, str | None]) -> dict[str, str]:
    escapes = str.maketrans({each: f"\\{each}" for each in "\\,="})
    terms = (f"{k}={value.translate(escapes)}" for k, value in fields.items() if value is not None)
    return {"fieldSelector": ",".join(terms)}
