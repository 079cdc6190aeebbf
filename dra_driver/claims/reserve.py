"""Reserves GPUs, or parts of them. A claim owns the devices listed in its record."""

from dataclasses import dataclass

from dra_driver.claims.steps.compute_mode import wanted_mode
from dra_driver.errors import PluginError
from dra_driver.gpus import compute_mode
from dra_driver.gpus.inventory import Inventory
from dra_driver.plan.layout import WHOLE, Layout
from dra_driver.plan.model import ClaimPlan, Device, Record
from dra_driver.plan.shares import is_laid_out_as
from dra_driver.state.locks import Locks
from dra_driver.state.mig_instances import MigInstances
from dra_driver.state.pending_resets import PendingResets
from dra_driver.state.records import VERSION, Records


class DeviceBusy(PluginError):
    def __init__(self, device: str, holders: list[ClaimPlan]) -> None:
        claim = holders[0].claim
        more = f" and {len(holders) - 1} more" if len(holders) > 1 else ""
        super().__init__(
            f"{device} is still held by claim {claim} (UID {claim.uid}){more}: a pod has not "
            "finished, or was force-deleted.",
            "This pod starts once that one's processes exit. If that pod is meant to go on, the "
            "scheduler gave the device out twice: delete this pod, so that it is scheduled again.",
        )
        self.holders = holders


@dataclass(frozen=True)
class Reservations:
    records: Records
    locks: Locks
    inventory: Inventory
    resets: PendingResets
    instances: MigInstances

    def add(self, plan: ClaimPlan, replacing: Record | None = None) -> Record:
        """The scheduler can be ahead of the node: this is the last guard against double booking."""
        with self.locks.devices(plan.held):
            others = self.records.other_than(plan.claim.uid)
            check_overlap(plan, others)
            modes = {}
            for gpu in sorted(plan.gpus):
                neighbours = [other for other in others if gpu in other.plan.gpus]
                check_room(plan, gpu, neighbours)
                holders = [*neighbours, *([replacing] if replacing else [])]
                if (mode := self._earlier_compute_mode(plan, gpu, holders)) is not None:
                    modes[gpu] = mode
            for device in plan.held:
                if device.partition and (parent := self.inventory.current().mig.get(device.parent)):
                    self.instances.remove_unclaimed(parent, device.partition.placement)
            record = Record(VERSION, plan, modes)
            self.records.write(record)
        return record

    def _earlier_compute_mode(self, plan: ClaimPlan, gpu: str, holders: list[Record]) -> int | None:
        """While a reset is pending, or a record has a mode, NVML shows the one that a claim set."""
        # A reset would change the GPU under the claims that are on it.
        pending = None if holders else self.resets.retry(gpu).compute_mode
        if pending is not None or wanted_mode(plan, gpu) is None:
            return pending
        for holder in sorted(holders, key=lambda record: record.is_partial):  # Those only guess.
            if gpu in holder.earlier_compute_modes:
                return holder.earlier_compute_modes[gpu]
        hardware = self.inventory.current()  # The GPU may still be in MIG mode.
        return compute_mode.read(hardware.driver, hardware.find(gpu, True) or hardware.gpus[gpu])


def check_overlap(plan: ClaimPlan, others: list[Record]) -> None:
    """MIG devices that are created on demand overlap, and schedulers have had bugs with that."""
    parents = {device.parent for device in plan.held}
    near = [(o.plan, d) for o in others for d in o.plan.held if d.parent in parents]
    for device in plan.held:
        if twin := next((each for each in plan.held if _overlap(device, each)), None):
            raise PluginError(
                f"The scheduler gave the claim {device.name} and {twin.name}, which overlap.",
                "Delete the pod, and check that the scheduler has the gate "
                "DRAPartitionableDevices on.",
            )
        if holders := [other for other, theirs in near if _overlap(device, theirs)]:
            raise DeviceBusy(f"The place of {device.name}", holders)


def _overlap(one: Device, other: Device) -> bool:
    if one.parent != other.parent or one.gpu == other.gpu:
        return False
    if one.partition and other.partition:
        return one.partition.placement.overlaps(other.partition.placement)
    return bool(one.partition or other.partition) and one.type != other.type


def check_room(plan: ClaimPlan, gpu: str, neighbours: list[Record]) -> None:
    """Raises unless the plan fits on the GPU beside the claims that are there."""
    mine, layout = plan.devices_on(gpu), plan.layouts.get(gpu, WHOLE)
    for other in neighbours:
        both = mine + other.plan.devices_on(gpu)
        if not all(device.share for device in both) or not is_laid_out_as(other, gpu, layout):
            raise DeviceBusy(gpu, [other.plan])
        theirs = {device.name for device in other.plan.devices_on(gpu)}
        if layout.kind == "slices" and (same := theirs & {device.name for device in mine}):
            raise DeviceBusy(min(same), [other.plan])
    everyone = mine + [device for other in neighbours for device in other.plan.devices_on(gpu)]
    if layout.kind == "consumable" and neighbours:
        promised = sum(device.share.memory_mib or 0 for device in everyone if device.share)
        if promised > layout.memory_mib or 0 < layout.count < len(everyone):
            raise DeviceBusy(f"The rest of {gpu}", [other.plan for other in neighbours])
    if layout.cuts:
        _check_counters(gpu, layout, everyone, neighbours)
    if len(intervals := {device.time_slice for device in everyone if device.time_slice}) > 1:
        raise PluginError(
            f"The claims on {gpu} ask for the time slices {' and '.join(sorted(intervals))}, but "
            "a GPU has only one.",
            "Use the same sharing.timeSlicingConfig.interval, or none.",
        )


def _check_counters(
    gpu: str, layout: Layout, devices: list[Device], neighbours: list[Record]
) -> None:
    """Slices of several sizes overlap, and schedulers have had bugs in counting them."""
    slices = layout.slices(gpu)
    if layout.holds([slices[device.name] for device in devices]):
        return
    if neighbours:
        raise DeviceBusy(f"The rest of {gpu}", [other.plan for other in neighbours])
    raise PluginError(
        f"The scheduler gave the claim more slices of {gpu} than fit on it together.",
        "Delete the pod, and check that the scheduler has the gate DRAPartitionableDevices on.",
    )
