"""The compute mode of a claim's GPUs. The record has the mode to go back to."""

from dataclasses import dataclass

from dra_driver.claims.steps import Target
from dra_driver.cluster.events import EventRecorder
from dra_driver.gpus import compute_mode
from dra_driver.plan.model import ClaimPlan, Record, pooled_gpu
from dra_driver.state.pending_resets import PendingResets, Reset
from dra_driver.state.records import Records


@dataclass(frozen=True)
class ComputeMode:
    records: Records
    resets: PendingResets
    events: EventRecorder

    def apply(self, target: Target) -> None:
        for name in sorted(target.plan.gpus):
            gpu = target.hardware.gpus[name]
            mode = wanted_mode(target.plan, name)
            is_set = mode is None or compute_mode.ensure(target.hardware.driver, gpu, mode)
            if not is_set and mode == compute_mode.EXCLUSIVE_PROCESS:
                self.events.warn(
                    target.plan.claim,
                    "ComputeModeUnsupported",
                    f"{name} does not support the EXCLUSIVE_PROCESS compute mode. MPS works, but a "
                    "process that bypasses it is not kept off the GPU.",
                )

    def undo(self, record: Record) -> None:
        """The last claim that needs the mode resets it."""
        uid = record.plan.claim.uid
        self.resets.reset(
            {
                gpu: Reset(compute_mode=mode)
                for gpu, mode in record.earlier_compute_modes.items()
                if not any(gpu in o.earlier_compute_modes for o in self.records.other_than(uid))
            }
        )


def wanted_mode(plan: ClaimPlan, gpu: str) -> int | None:
    """None leaves the mode as it is. A MIG device has none, and its parent is not the claim's."""
    shared = [each for each in plan.devices_on(gpu) if each.daemon or each.share]
    if not shared or shared[0].type == "mig":
        return None
    # One server per GPU may keep everybody else off it. Several tenants must all be let in.
    has_one_server = all(not each.share or pooled_gpu(each.daemon or "") for each in shared)
    return compute_mode.EXCLUSIVE_PROCESS if has_one_server else compute_mode.DEFAULT
