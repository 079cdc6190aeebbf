"""The time slice of a claim's GPUs."""

from dataclasses import dataclass

from dra_driver.claims.steps import Target
from dra_driver.concurrency.waiting import in_parallel
from dra_driver.gpus import intervals, time_slice
from dra_driver.plan.model import Record
from dra_driver.state.pending_resets import PendingResets, Reset
from dra_driver.state.records import Records


@dataclass(frozen=True)
class TimeSlice:
    records: Records
    resets: PendingResets

    def apply(self, target: Target) -> None:
        driver, gpus = target.hardware.driver, target.hardware.gpus
        wanted = {each.gpu: each.time_slice for each in target.plan.devices if each.time_slice}
        in_parallel(lambda gpu: time_slice.ensure(driver, gpus[gpu], wanted[gpu]), list(wanted))

    def undo(self, record: Record) -> None:
        """The last claim that needs the time slice resets it."""
        self.resets.reset(
            {
                gpu: Reset(default_time_slice=True)
                for gpu in record.plan.gpus
                if _may_have_set(record, gpu)
                and not any(
                    _may_have_set(other, gpu)
                    for other in self.records.other_than(record.plan.claim.uid)
                )
            }
        )


def _may_have_set(record: Record, gpu: str) -> bool:
    return any(
        device.time_slice not in (None, intervals.DEFAULT)
        or (record.is_damaged and not device.daemon and device.type != "mig")
        for device in record.plan.devices_on(gpu)
    )
