"""What a claim changes on the node. parts.py lists the steps in their order."""

from typing import NamedTuple, Protocol

from dra_driver.gpus.gpu import Gpu
from dra_driver.gpus.inventory import Hardware
from dra_driver.plan.model import ClaimPlan, Device, Record


class Target(NamedTuple):
    plan: ClaimPlan
    hardware: Hardware
    recheck: bool
    """Whether to read back what is in place already, even where that is slow."""

    def gpu_of(self, device: Device) -> Gpu:
        return self.hardware.find(device.gpu, device.admin) or self.hardware.gpus[device.gpu]


class Step(Protocol):
    """Both methods are safe to repeat, and work after a crash at any point of either."""

    def apply(self, target: Target) -> None:
        """Makes the node match the plan, whatever part of it is there already."""

    def undo(self, record: Record) -> None:
        """Works without a driver, and with a record that is partial or names only the claim."""
