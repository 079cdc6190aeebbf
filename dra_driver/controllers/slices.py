"""Keeps the node's ResourceSlices equal to its devices, and writes nothing while they are."""

import contextlib
from collections.abc import Callable, Iterator
from http import HTTPStatus
from itertools import zip_longest

import structlog

from dra_driver.cluster.api import CORE, RESOURCE, Api, ApiRefusal, Json, path
from dra_driver.cluster.informer import Informer
from dra_driver.config import quantity
from dra_driver.errors import PluginError
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.problems import Problems

log = structlog.get_logger()

_SLICES = path(RESOURCE, "resourceslices")
_MAX_NODE_NAME_IN_PREFIX = 36
_FAILURES_TO_REPORT, _FAILURES_BETWEEN_REPORTS = 3, 30


class SlicePublisher:
    def __init__(
        self, api: Api, node_name: str, contents: Callable[[], list[Json]], problems: Problems
    ) -> None:
        """`contents` gives the devices and counters of each ResourceSlice."""
        self._api, self._node_name, self._contents = api, node_name, contents
        self._problems, self._failures = problems, 0
        self._selector = f"spec.driver={DRIVER_NAME},spec.nodeName={node_name}"
        # What the API server made of our last write. Writing it again would change nothing.
        self._accepted: tuple[list[Json], object] | None = None
        self._last_wanted: list[Json] | None = None
        # The watch is only a trigger. It may lag behind a write, so each pass lists again.
        self.informer = Informer(api, _SLICES, self._selector, lambda found: found["spec"])
        self.on_outdated = self.informer.on_change

    def check(self) -> None:
        """Every prepare may change the devices, and nearly none does: spare the API server."""
        if self._contents() != self._last_wanted:
            self.on_outdated.send()

    def reconcile(self) -> None:
        try:
            self._publish()
        except PluginError as error:
            self._failures += 1
            # Not at each failure: the text may differ each time, as it has a generated name.
            if self._failures % _FAILURES_BETWEEN_REPORTS == _FAILURES_TO_REPORT:
                self._problems.note(
                    "SlicesNotPublished",
                    f"The node's GPUs cannot be published: {error}",
                    "Check the API server, the plugin's RBAC, and admission policies for "
                    "ResourceSlices.",
                )
            raise
        self._failures = 0
        self._problems.clear("SlicesNotPublished")

    def _publish(self) -> None:
        self._last_wanted = None  # A change during this pass must not be compared with the last.
        wanted = self._last_wanted = self._contents()
        listing = self._api.request("GET", _SLICES, query={"fieldSelector": self._selector})
        present = sorted(listing["items"], key=lambda found: str(found["metadata"]["name"]))
        # A slice's pool cannot be changed, and under two pools a GPU would be booked twice.
        for found in [each for each in present if each["spec"]["pool"]["name"] != self._node_name]:
            self._delete(found)
            present.remove(found)
            log.info("Deleted a ResourceSlice of another pool", name=found["metadata"]["name"])
        generation = max((found["spec"]["pool"]["generation"] for found in present), default=0)
        has = _comparable([found["spec"] for found in present])
        if has == _comparable(self._specs(wanted, generation)):
            self._problems.clear("SlicesAltered")
            return
        if (wanted, has) == self._accepted:
            return

        # The scheduler ignores older generations, so it never sees half of a change.
        specs = self._specs(_with_taint_times(wanted, present), generation + 1)
        stored = []
        for index, (found, spec) in enumerate(zip_longest(present, specs)):
            if spec is None:
                self._delete(found)
            elif found is None:
                stored.append(self._create(index, spec)["spec"])
            else:
                url = path(_SLICES, found["metadata"]["name"])
                stored.append(self._api.request("PUT", url, found | {"spec": spec})["spec"])
        self._accepted = (wanted, _comparable(stored))
        count = sum(len(spec.get("devices", [])) for spec in specs)
        log.info("Published devices", devices=count, generation=generation + 1)
        if altered := sorted(set(_lost_fields(_comparable(specs), _comparable(stored), "spec"))):
            self._problems.note(
                "SlicesAltered",
                f"The API server dropped or changed {', '.join(altered)} in the node's "
                "ResourceSlices.",
                "Check its DRA feature gates and mutating admission, and restart the plugin.",
            )
        else:
            self._problems.clear("SlicesAltered")

    def _specs(self, contents: list[Json], generation: int) -> list[Json]:
        pool = {
            "name": self._node_name,
            "generation": generation,
            "resourceSliceCount": len(contents),
        }
        return [
            {"driver": DRIVER_NAME, "nodeName": self._node_name, "pool": pool, **content}
            for content in contents
        ]

    def _create(self, index: int, spec: Json) -> Json:
        node = self._api.request("GET", path(CORE, "nodes", self._node_name))["metadata"]
        owner = {"apiVersion": "v1", "kind": "Node", "name": node["name"], "uid": node["uid"]}
        short_name = self._node_name[:_MAX_NODE_NAME_IN_PREFIX].rstrip(".-")
        metadata = {
            # The index keeps the slices in order when they are sorted by name.
            "generateName": f"{index:05x}-{DRIVER_NAME}-{short_name}-",
            "ownerReferences": [owner | {"controller": True}],
        }
        return self._api.request("POST", _SLICES, {"metadata": metadata, "spec": spec})

    def _delete(self, found: Json) -> None:
        metadata = found["metadata"]
        unchanged = {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]}
        try:
            url = path(_SLICES, metadata["name"])
            self._api.request("DELETE", url, {"preconditions": unchanged})
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise


def _with_taint_times(contents: list[Json], present: list[Json]) -> list[Json]:
    """The API server would date a taint again with each change to another device."""
    dated = {
        device["name"]: device["taints"]
        for found in present
        for device in found["spec"].get("devices", [])
        if "taints" in device
    }

    def keep_time(device: Json) -> Json:
        earlier = dated.get(device["name"])
        is_same = earlier and _comparable(earlier) == device.get("taints")
        return device | {"taints": earlier} if is_same else device

    return [
        each | {"devices": list(map(keep_time, each["devices"]))} if "devices" in each else each
        for each in contents
    ]


def _lost_fields(sent: object, stored: object, field: str) -> Iterator[str]:
    """What the API server adds, such as defaults, is no loss."""
    if isinstance(sent, dict) and isinstance(stored, dict):
        for key, value in sent.items():
            yield from _lost_fields(value, stored.get(key), f"{field}.{key}")
    elif isinstance(sent, list) and isinstance(stored, list) and len(sent) == len(stored):
        for pair in zip(sent, stored, strict=True):
            yield from _lost_fields(*pair, field)
    elif sent != stored:
        yield field


def _comparable(value: object, is_amount: bool = False) -> object:
    """Without what the API server does to it: it respells quantities, and dates taints."""
    if isinstance(value, dict):
        return {
            key: _comparable(v, is_amount or key in ("capacity", "counters"))
            for key, v in value.items()
            if key != "timeAdded"
        }
    if isinstance(value, list):
        return [_comparable(item, is_amount) for item in value]
    if is_amount and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return quantity.parse(value)
    return value
