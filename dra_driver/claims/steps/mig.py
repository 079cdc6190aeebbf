"""The claim's MIG devices, if they are created on demand, and the MIG mode that its GPUs need."""

from dataclasses import dataclass

import structlog

from dra_driver.claims.steps import Target
from dra_driver.concurrency import deadlines
from dra_driver.concurrency.waiting import in_parallel
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import MigGpu
from dra_driver.plan.model import Device, Record
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.locks import Locks
from dra_driver.state.mig_instances import MigInstances

log = structlog.get_logger()


@dataclass(frozen=True)
class MigDevices:
    instances: MigInstances
    dynamic: DynamicMig
    locks: Locks

    def apply(self, target: Target) -> None:
        gpus = target.hardware.mig
        devices = {each.gpu: each for each in target.plan.held if each.parent in gpus}
        in_parallel(lambda d: self._ensure(target, gpus[d.parent], d), list(devices.values()))

    def undo(self, record: Record) -> None:
        """What fails is left to the leader, as unprepare may not wait for the driver."""
        inventory, parents = self.instances.inventory, {each.parent for each in record.plan.held}
        try:
            if any(each.type == "mig" for each in record.plan.held):
                gpus = [gpu for gpu in inventory.last_seen().mig.values() if gpu.name in parents]
                in_parallel(lambda gpu: self.instances.tidy(gpu, record.plan.claim.uid), gpus)
        except PluginError as error:
            log.warning("A MIG device will be removed later", reason=str(error))

    def _ensure(self, target: Target, gpu: MigGpu, device: Device) -> None:
        if device.partition and (target.recheck or device.gpu not in target.hardware.gpus):
            with self.locks.gpu(gpu.name):
                deadlines.check()
                self.instances.ensure(gpu, device.gpu, device.partition.placement)
        elif device.type != "mig" and self._may_be_in_mig_mode(target, gpu):
            with self.locks.gpu(gpu.name):
                self.instances.ensure_whole(gpu)

    def _may_be_in_mig_mode(self, target: Target, gpu: MigGpu) -> bool:
        """And that mode is the plugin's to change."""
        if self.instances.inventory.created.read(gpu.uuid) is not None:
            return True
        may_be = target.recheck or gpu.is_on or gpu.is_pending  # The last scan may be old.
        return may_be and gpu.can_switch and gpu.name in self.dynamic.gpus(target.hardware)
