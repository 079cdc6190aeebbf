"""The files in /dev. A missing one fails the claim before anything has been changed."""

from dra_driver.cdi import contents
from dra_driver.claims.steps import Target
from dra_driver.gpus import device_nodes
from dra_driver.plan.model import Record


class DeviceNodes:
    def apply(self, target: Target) -> None:
        device_nodes.require_common(target.hardware.driver)
        for device in {each.gpu: each for each in target.plan.devices}.values():
            contents.for_gpu(target.hardware.driver, target.gpu_of(device))

    def undo(self, record: Record) -> None:
        """They belong to the driver."""
