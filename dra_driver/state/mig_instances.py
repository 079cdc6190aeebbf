"""Makes a GPU's instances and MIG mode match the records.

Each change starts from a fresh reading of that one GPU, under its lock, so that other GPUs never
wait. An instance is listed as ours before it is created, and only one that is so listed, and that
no record names, is ever destroyed.
"""

import contextlib
from dataclasses import dataclass, field

import structlog

from dra_driver.errors import PluginError
from dra_driver.gpus import mig, nvml
from dra_driver.gpus.created import Created
from dra_driver.gpus.driver import DriverUnavailable
from dra_driver.gpus.gpu import GpuInstance, MigGpu, Placement
from dra_driver.gpus.inventory import Inventory
from dra_driver.host import processes
from dra_driver.plan.claim import DeviceMissing
from dra_driver.state.records import Records

log = structlog.get_logger()

_RESCHEDULE = "Delete the pod, so that it is scheduled again."


@dataclass(frozen=True)
class MigInstances:
    """The caller of each method holds the GPU's lock."""

    inventory: Inventory
    records: Records
    stuck_on: set[str] = field(default_factory=set)
    """The UUIDs of the GPUs whose MIG mode has not been off since a change of it failed."""

    def ensure(self, gpu: MigGpu, name: str, placement: Placement) -> None:
        """If somebody else has made that very instance, it is used as it is and stays theirs."""
        gpu = self._read(gpu)
        there = gpu.instance_at(placement)
        if there and there.uuids and not (there.is_ours and self._is_unfinished(gpu, placement)):
            return
        gpu = self._make_room(
            gpu, name, placement, keeping=there if there and there.is_ours else None
        )
        gpu = self._switch(gpu, True)
        if gpu.name_at(placement) != name:
            raise DeviceMissing(
                f"The claim was allocated {name}, which the GPU, now {gpu.name}, does not have.",
                _RESCHEDULE,
            )
        self._create(gpu, placement)

    def ensure_whole(self, gpu: MigGpu) -> None:
        self._switch(self._make_room(self._read(gpu), gpu.name, None), False)

    def remove_unclaimed(self, gpu: MigGpu, placement: Placement) -> None:
        """Before a claim is recorded: it must not inherit an instance, nor what runs in it."""
        if any(each.placement == placement for each in self.inventory.created.read(gpu.uuid) or []):
            gpu = self._read(gpu)
            if (there := gpu.instance_at(placement)) and self._is_unclaimed(gpu, there):
                self._destroy(gpu, there)

    def tidy(self, gpu: MigGpu, leaving: str = "") -> None:
        """Destroys ours that no claim has, and turns MIG mode off after the last instance."""
        if self.inventory.created.read(gpu.uuid) is None:
            return
        gpu, failures = self._read(gpu), []
        for each in gpu.instances:
            if self._is_unclaimed(gpu, each, leaving):
                try:
                    gpu = self._destroy(gpu, each)
                except DriverUnavailable:  # It would fail for the others too.
                    raise
                except PluginError as error:
                    failures.append(error)
        is_awaited = any(
            device.partition and device.parent == gpu.name
            for record in self.records.other_than(leaving)
            for device in record.plan.held
        )
        entries = self.inventory.created.read(gpu.uuid) or []
        kept = [e for e in entries if any(map(e.is_of, gpu.instances)) or _may_be_under_way(e)]
        with contextlib.suppress(OSError):  # On a full disk. An entry too many does no harm.
            if kept != entries:
                self.inventory.created.write(gpu.uuid, kept)
        if failures:
            raise failures[0]
        if gpu.can_switch and not (gpu.instances or is_awaited):
            self._switch(gpu, False)
        if not (kept or is_awaited):
            self.inventory.created.remove(gpu.uuid)

    def list_profiles(self, gpu: MigGpu) -> None:
        """For a driver that lists them only in MIG mode. The inventory keeps them afterwards."""
        try:
            self._switch(self._read(gpu), True)
        finally:
            self.tidy(gpu)

    def _make_room(
        self,
        gpu: MigGpu,
        name: str,
        placement: Placement | None,
        keeping: GpuInstance | None = None,
    ) -> MigGpu:
        """No placement stands for the whole GPU."""
        for each in gpu.instances:
            if each is keeping or (placement and not placement.overlaps(each.placement)):
                continue
            if not self._is_unclaimed(gpu, each):
                owner = "a claim has" if each.is_ours else "this plugin did not create"
                raise DeviceMissing(
                    f"The claim was allocated {name}, but {gpu.name_at(each.placement)} is in its "
                    f"way, which {owner}.",
                    _RESCHEDULE,
                )
            gpu = self._destroy(gpu, each)
        return gpu

    def _switch(self, gpu: MigGpu, is_on: bool) -> MigGpu:
        driver = self.inventory.last_seen().driver
        if not gpu.is_on:
            self.stuck_on.discard(gpu.uuid)
        if gpu.is_on == is_on and not gpu.is_pending:
            return gpu
        if gpu.can_switch:
            if self.inventory.created.read(gpu.uuid) is None:  # So that the change is tidied up.
                self.inventory.created.write(gpu.uuid, [])
            try:
                mig.set_mode(driver, gpu, is_on)
            except mig.ModePending:
                self.stuck_on.add(gpu.uuid)
                raise
            log.info("Set MIG mode", device=gpu.name, on=is_on)
            return self._read(gpu)
        if gpu.is_pending:
            raise mig.pending_change(driver, gpu)
        raise DeviceMissing(
            f"MIG mode is {'on' if gpu.is_on else 'off'} for {gpu.name}, and on this model only "
            "the operator changes that.",
            _RESCHEDULE,
        )

    def _create(self, gpu: MigGpu, placement: Placement) -> None:
        name, began = gpu.name_at(placement), processes.now()
        self._note(gpu, placement, Created(placement, began))
        try:
            mig.create(self.inventory.last_seen().driver, gpu, placement)
        except DriverUnavailable:
            raise
        except PluginError:
            # NVML has answered, so whatever appears there from now on is not ours.
            half = self._read(gpu).instance_at(placement)
            entry = Created(placement, began, half.id) if half and not half.uuids else None
            self._note(gpu, placement, entry)
            raise
        made = self._read(gpu).instance_at(placement)
        if not (made and (uuid := min(made.uuids, default="")).startswith("MIG-")):
            raise PluginError(f"NVML created {name}, but does not list it.", see_doctor=True)
        self._note(gpu, placement, Created(placement, began, made.id, uuid))
        log.info("Created a MIG device", device=name, uuid=uuid)

    def _destroy(self, gpu: MigGpu, instance: GpuInstance) -> MigGpu:
        mig.destroy(self.inventory.last_seen().driver, gpu, instance.placement)
        log.info("Destroyed a MIG device", device=gpu.name_at(instance.placement))
        return self._read(gpu)

    def _is_unclaimed(self, gpu: MigGpu, instance: GpuInstance, leaving: str = "") -> bool:
        """A damaged record that has lost its devices may have had any."""
        name = gpu.name_at(instance.placement)
        return instance.is_ours and not any(
            name in record.plan.gpus or (record.is_damaged and not record.plan.devices)
            for record in self.records.other_than(leaving)
        )

    def _is_unfinished(self, gpu: MigGpu, placement: Placement) -> bool:
        entries = self.inventory.created.read(gpu.uuid) or []
        return any(each.placement == placement and not each.uuid for each in entries)

    def _note(self, gpu: MigGpu, placement: Placement, entry: Created | None) -> None:
        entries = self.inventory.created.read(gpu.uuid) or []
        others = [each for each in entries if each.placement != placement]
        self.inventory.created.write(gpu.uuid, [*others, entry] if entry else others)

    def _read(self, gpu: MigGpu) -> MigGpu:
        if (gpu := self.inventory.rescan_gpu(gpu)).error:
            raise PluginError(
                f"NVML could not list the instances of {gpu.name}: {gpu.error}.", see_doctor=True
            )
        return gpu


def _may_be_under_way(entry: Created) -> bool:
    """NVML's process can finish a call after the plugin that made it has died or given up."""
    return entry.gpu_instance is None and processes.now() - entry.uptime < nvml.SLOW_TIMEOUT
