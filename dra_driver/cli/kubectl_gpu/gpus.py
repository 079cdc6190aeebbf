"""A node's GPUs, put together from all that mentions them. Pure.

The slices have most. But without the gate DRADeviceTaints, a GPU that is cordoned or unhealthy is
withdrawn from them, and is then known only by its claims, its cordon, or the event of its fault.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.config import quantity
from dra_driver.plan import device_names
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling import cordons, placements
from dra_driver.scheduling.objects import Taint, untolerated
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import Device, DeviceStatus, ResourceClaim, Result

UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
FAULT_TAINTS = {f"{DRIVER_NAME}/{kind}" for kind in ("xid", "ecc", "needs-reset", "gpu-lost")}

_NOTE = re.compile(
    r"(gpu-[\w-]+)(?: \(index (\d{1,4})(?:, offered ([^)]+))?\))?(?:: (.*))?", re.DOTALL
)
_GPU_NAME = re.compile(r"gpu-\d+(-mig-[\w-]+)?")


class Note(NamedTuple):
    """A cordon's value. One that was written by hand is all reason."""

    name: str = ""
    gpu_index: int | None = None
    reason: str = ""
    offered: tuple[str, ...] = ()
    """The kinds of its devices, of which nothing else tells once it is withdrawn."""

    @classmethod
    def parse(cls, text: str) -> "Note":
        found = _NOTE.fullmatch(text)
        if not (found and _GPU_NAME.fullmatch(found[1])):
            return cls(reason=text)
        index, offered = int(found[2]) if found[2] else None, (found[3] or "").split()
        return cls(found[1], index, found[4] or "", tuple(offered))

    def __str__(self) -> str:
        offered = f", offered {' '.join(self.offered)}" if self.offered else ""
        index = "" if self.gpu_index is None else f" (index {self.gpu_index}{offered})"
        return ": ".join(filter(None, [self.name and self.name + index, self.reason]))


class Holding(NamedTuple):
    """One device of a claim."""

    claim: ResourceClaim
    result: Result
    status: DeviceStatus | None

    def reported(self, name: str) -> str:
        """What the plugin has written about it."""
        data = self.status and self.status.data
        return str(data.get(name, "")) if isinstance(data, dict) else ""

    def reported_bytes(self, name: str) -> int | None:
        with contextlib.suppress(ValueError):
            return quantity.parse(self.reported(name))
        return None


@dataclass
class Gpu:
    """A GPU, or a MIG device. What is not known of it is empty.

    MIG devices that are made on demand are devices of their GPU, as slices are, while published.
    """

    name: str
    uuid: str = ""
    physical_uuid: str = ""
    index: int | None = None
    product: str = ""
    devices: list[Device] = field(default_factory=list)
    """None at all if it is withdrawn."""
    holdings: list[Holding] = field(default_factory=list)
    """With those for admin access."""
    cordons: dict[str, Note] = field(default_factory=dict)
    """By UUID: its own, or that of the GPU that it is a part of."""
    fault: str = ""
    """Only while it is withdrawn. Otherwise it has a taint."""

    @property
    def physical_name(self) -> str:
        return device_names.parse(self.name).parent

    @property
    def taints(self) -> list[Taint]:
        """Those that keep claims away, from any of its devices."""
        found = (each for device in self.devices for each in device.taints)
        return untolerated(list({each.key: each for each in found}.values()), [])

    @property
    def kinds(self) -> list[str]:
        """Of its devices, or of those that it had when it was cordoned."""
        noted = (each for note in self.cordons.values() for each in note.offered)
        return list(dict.fromkeys(map(kind, self.devices) if self.devices else noted))

    @property
    def has_mig_on_demand(self) -> bool:
        return any(map(placements.is_on_demand, self.devices))

    @property
    def is_unidentified(self) -> bool:
        """Whether nothing tells which physical GPU it is, or is on."""
        return not (self.physical_uuid or self.cordons)

    def is_or_is_on(self, uuid: str) -> bool:
        return uuid in (self.uuid, self.physical_uuid)


def kind(device: Device) -> str:
    """What the chart's classes go by, such as `gpu` or `mig/1g.5gb`."""
    return f"{device.text('type')}/{device.text('profile')}".rstrip("/")


def name_for(device: str, pool: Pool | None) -> str:
    """That of the `Gpu` which has the device."""
    parsed = device_names.parse(device)
    published = pool.devices.get(device) if pool and parsed.type == "mig" else None
    return parsed.parent if published and placements.is_on_demand(published) else parsed.gpu


def holdings_by_node(claims: Iterable[ResourceClaim]) -> dict[str, list[Holding]]:
    by_node = defaultdict(list)
    for claim in claims:
        written = {(s.driver, s.device, s.share_id): s for s in claim.status.devices}
        for result in claim.status.allocation.devices.results if claim.status.allocation else []:
            if result.driver == DRIVER_NAME:
                status = written.get((DRIVER_NAME, result.device, result.share_id))
                by_node[result.pool].append(Holding(claim, result, status))
    return by_node


def of_node(
    pool: Pool | None,
    annotations: Mapping[str, str],
    holdings: Iterable[Holding] = (),
    fault_messages: Iterable[str] = (),
) -> list[Gpu]:
    by_name: dict[str, Gpu] = {}

    def named(device: str) -> Gpu:
        name = name_for(device, pool)
        return by_name.get(name) or by_name.setdefault(name, Gpu(name))

    for device in pool.devices.values() if pool else ():
        if not (gpu := named(device.name)).devices:
            _describe(gpu, device)
        gpu.devices.append(device)
    for message in fault_messages:
        if (found := _GPU_NAME.search(message)) and not (gpu := named(found[0])).devices:
            gpu.fault = message
    for holding in holdings:
        (gpu := named(holding.result.device)).holdings.append(holding)
        if not gpu.devices:
            _describe_withdrawn(gpu, holding)
    gpus = list(by_name.values())
    for uuid, text in cordons.read(annotations).items():
        if UUID.fullmatch(uuid) or (uuid and any(gpu.is_or_is_on(uuid) for gpu in gpus)):
            _add_cordon(gpus, uuid, Note.parse(text))
    return sorted(gpus, key=lambda gpu: [part.zfill(8) for part in gpu.name.split("-")])


def _describe(gpu: Gpu, device: Device) -> None:
    gpu.uuid = device.text("uuid") or device.text("parentUUID")
    gpu.physical_uuid = device.text("parentUUID") or gpu.uuid
    gpu.product = device.text("productName")
    gpu.index = index.number if (index := device.attribute("index")) else None


def _describe_withdrawn(gpu: Gpu, holding: Holding) -> None:
    gpu.uuid = gpu.uuid or holding.reported("uuid")
    if gpu.name == gpu.physical_name:
        gpu.physical_uuid = gpu.uuid
    ready = holding.status and holding.status.ready
    if ready and ready.reason in ("GPUUnhealthy", "GPUMissing"):
        gpu.fault = ready.message


def _add_cordon(gpus: list[Gpu], uuid: str, note: Note) -> None:
    """A name can change at a reboot, so it counts only for a GPU whose UUID is not known."""
    for gpu in gpus:
        if not gpu.physical_uuid and note.name and note.name == gpu.physical_name:
            gpu.physical_uuid = uuid
        if not gpu.uuid and note.name and note.name == gpu.name:
            gpu.uuid = uuid
    if not any(gpu.is_or_is_on(uuid) for gpu in gpus):
        gpus.append(Gpu(note.name, uuid, "" if uuid.startswith("MIG-") else uuid))
    for gpu in (each for each in gpus if each.is_or_is_on(uuid)):
        gpu.cordons[uuid] = note
        gpu.index = note.gpu_index if gpu.index is None else gpu.index
