"""Writes each device's GPU, limits, use and readiness, or its refusal, into its claim's status."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import structlog

from dra_driver.cluster.allocations import ClaimReader
from dra_driver.cluster.api import RESOURCE, ApiRefusal, Json, path
from dra_driver.concurrency.queue import NotYet
from dra_driver.concurrency.waiting import Throttle
from dra_driver.config import quantity
from dra_driver.controllers.used_memory import UsedMemory
from dra_driver.plan import device_names
from dra_driver.plan.allocation import DRIVER_NAME, ClaimRef
from dra_driver.plan.model import Record
from dra_driver.problems import Problem
from dra_driver.status.snapshot import DeviceStatus, NodeStatus, Snapshot

log = structlog.get_logger()

_RESTARTED = "MPSDaemonRestarted"

# From the node's entries and its results in the allocation, to its new entries.
_Revise = Callable[[list[Json], list[Json]], list[Json]]


class _Written(NamedTuple):
    record: Record
    entries: list[Json]


class ClaimStatusWriter:
    def __init__(
        self,
        reader: ClaimReader,
        status: NodeStatus,
        used: UsedMemory,
        refusals: Mapping[str, tuple[ClaimRef, Problem]],
    ) -> None:
        self._reader, self._status, self._refusals = reader, status, refusals
        self._used = used
        self._adopted = status.records.uids()
        self._written: dict[str, _Written] = {}
        self._was_refused = False
        # Unpaced, a backlog of writes slows the prepares beside it by half.
        self._throttle = Throttle(per_second=10, burst=20)

    def uids(self) -> set[str]:
        return self._status.records.uids().union(list(self._refusals))

    def reconcile(self, uid: str) -> None:
        node = self._status.snapshot()
        # A repeated prepare that fails takes nothing from the pods that run on the claim.
        if (refusal := self._refusals.get(uid)) and not self._status.records.specs.exists(uid):
            self._written.pop(uid, None)
            claim, why = refusal
            self._write(claim, lambda before, results: _refused(results, why, node, before))
        elif (record := node.records.get(uid)) is None:
            self._written.pop(uid, None)
            self._adopted.discard(uid)
        elif record.has_name and node.is_health_known:  # The first health check is a trigger.
            self._update(record, _distinct(node.devices(record.plan)))

    def _update(self, record: Record, devices: list[DeviceStatus]) -> None:
        claim = record.plan.claim

        def entries_after(before: list[Json], _results: object = None) -> list[Json]:
            return [_entry(device, before, self._used) for device in devices]

        known = self._written.get(claim.uid)
        # A new record may be a new allocation, and a deallocation wipes the status.
        if known and known.record is record:
            if entries_after(known.entries) == known.entries:
                return
        elif not self._is_prepared(record):
            return
        self._written[claim.uid] = _Written(record, self._write(claim, entries_after))

    def _write(self, claim: ClaimRef, revise: _Revise) -> list[Json]:
        self._throttle.wait()
        try:
            entries = self._patch(claim, revise)
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.CONFLICT:
                report = log.debug if self._was_refused else log.warning
                report("Could not write a claim's status", reason=str(refusal), **claim.log_fields)
                self._was_refused = True
            raise NotYet from refusal
        self._was_refused = False
        return entries

    def _is_prepared(self, record: Record) -> bool:
        """A record comes first, and also exists while its prepare is under way or failing."""
        uid = record.plan.claim.uid
        return uid in self._adopted or record.is_partial or self._status.records.specs.exists(uid)

    def _patch(self, claim: ClaimRef, revise: _Revise) -> list[Json]:
        """Not by server-side apply. That sorts the keys of the allocation's opaque config, and
        the API server then refuses the write, since an allocation must not change.
        """
        found = self._reader.get(claim.namespace, claim.name, timeout=0) or {}
        status = found.get("status", {})
        if not status.get("allocation") or found["metadata"]["uid"] != claim.uid:
            return revise([], [])
        ours = list(filter(self._is_ours, status.get("devices") or []))
        theirs = [each for each in status.get("devices") or [] if not self._is_ours(each)]
        results = filter(self._is_ours, status["allocation"].get("devices", {}).get("results", []))
        if (entries := revise(ours, list(results))) != ours:
            patch = {
                "metadata": {"resourceVersion": found["metadata"]["resourceVersion"]},
                "status": {"devices": theirs + entries},
            }
            url = path(RESOURCE, "namespaces", claim.namespace, "resourceclaims", claim.name)
            self._reader.api.request("PATCH", f"{url}/status", patch)
        return entries

    def _is_ours(self, entry: Json) -> bool:
        return (entry["driver"], entry["pool"]) == (DRIVER_NAME, self._status.node_name)


def _distinct(devices: list[DeviceStatus]) -> list[DeviceStatus]:
    """A device that a claim both holds and has admin access to gets one entry, as the holder."""
    by_key: dict[tuple[str, str | None], DeviceStatus] = {}
    for each in sorted(devices, key=lambda each: each.device.admin):
        by_key.setdefault((each.device.name, each.device.share_id), each)
    return list(by_key.values())


def _entry(now: DeviceStatus, before: list[Json], used: UsedMemory) -> Json:
    device = now.device
    entry: Json = {"driver": DRIVER_NAME, "pool": now.node.node_name, "device": device.name}
    entry |= {"shareID": device.share_id} if device.share_id else {}
    earlier, was = _earlier(entry, before)
    if problem := now.problem:
        status, reason, message = "False", problem.reason, problem.message
    elif device.inherited:
        status, reason = "True", "Inherited"
        message = "NVIDIA's DRA driver prepared the device. Its limits are not verified."
    elif now.restarts:
        status, reason, message = "True", _RESTARTED, now.restart_notice
    elif was.get("reason") == _RESTARTED:  # Counted by an earlier plugin process.
        status, reason, message = "True", _RESTARTED, was["message"]
    else:
        status, reason, message = "True", "Prepared", "The device is prepared and verified."
    entry["conditions"] = [_ready(status, reason, message, was)]
    data = dict(earlier.get("data") or {})
    memory_used = used.of(now.node, now.plan, device, data.pop("memoryUsed", None))
    if device.gpu in now.node.gpus:  # What is known of a GPU that has gone stays.
        data = _data(now)
    data |= {"memoryUsed": memory_used} if memory_used else {}
    return entry | ({"data": data} if data else {})


def _refused(results: list[Json], why: Problem, node: Snapshot, before: list[Json]) -> list[Json]:
    entries: list[Json] = []
    for result in results:
        entry: Json = {
            key: result[key] for key in ("driver", "pool", "device", "shareID") if key in result
        }
        has_failed = device_names.parse(result["device"]).gpu in node.faults
        reason = "GPUUnhealthy" if has_failed else why.reason
        _, was = _earlier(entry, before)
        entry["conditions"] = [_ready("False", reason, why.message, was)]
        entries += [] if entry in entries else [entry]
    return entries


def _earlier(entry: Json, before: list[Json]) -> tuple[Json, Json]:
    """The same device's entry, and its Ready condition."""
    earlier = next((each for each in before if entry.items() <= each.items()), {})
    return earlier, next((c for c in earlier.get("conditions") or [] if c["type"] == "Ready"), {})


def _ready(status: str, reason: str, message: str, was: Json) -> Json:
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    since = was["lastTransitionTime"] if was.get("status") == status else time
    ready = {"type": "Ready", "status": status, "reason": reason, "message": message}
    return ready | {"lastTransitionTime": since}


def _data(now: DeviceStatus) -> Json:
    gpu, share = now.node.gpus[now.device.gpu], now.device.share
    memory = (share.memory_mib or 0) * quantity.MIB if share else gpu.memory_bytes
    data: Json = {
        "uuid": gpu.uuid,
        "sharing": now.device.sharing,
        "memory": memory and not now.device.admin and quantity.show(memory),
        "memoryLimit": now.memory_limit_bytes and quantity.show(now.memory_limit_bytes),
        "activeThreadPercentage": now.thread_percentage,
        "timeSliceInterval": now.device.time_slice,
    }
    if held := now.enforcement:
        data |= {"budgetMode": held.mode, "enforcedBy": held.mechanism, "why": held.reason}
    return {name: value for name, value in data.items() if value}
