"""What the API server knows of GPUs, in one paged list for each kind of object."""

from collections.abc import Callable
from datetime import datetime
from http import HTTPStatus
from typing import TypeVar

from dra_driver.cluster.api import CORE, RESOURCE, Api, ApiRefusal, path
from dra_driver.errors import PluginError, quoted
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling.objects import Fields, Node
from dra_driver.scheduling.resources import DeviceTaintRule, ResourceClaim, ResourceSlice

Found = TypeVar("Found")


class _Subject(Fields):
    name: str


class FaultEvent(Fields):
    involved_object: _Subject
    message: str = ""
    last_timestamp: datetime | None = None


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


def fault_events(api: Api, node: str | None) -> list[FaultEvent]:
    """Oldest first. The plugin repeats one for as long as the fault lasts."""
    fields = {"reason": "GPUUnhealthy", "involvedObject.kind": "Node", "involvedObject.name": node}
    found = api.items(path(CORE, "namespaces", "default", "events"), FaultEvent, _selecting(fields))
    return sorted(found, key=lambda event: str(event.last_timestamp))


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
