"""Looks at the driver and the GPUs again whenever they may have changed."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import NoReturn

from pyroute2.netlink.uevent import MONITOR_GROUP_KERNEL, UeventSocket

from dra_driver.concurrency.signals import Signal
from dra_driver.errors import PluginError
from dra_driver.gpus import nvml
from dra_driver.gpus.created import Created
from dra_driver.gpus.inventory import Inventory

# For what no uevent announces, such as a driver root that is mounted or copied into place.
_INTERVAL = 30.0
_INTERVAL_WITHOUT_DRIVER = 3.0
_NVIDIA_PCI_VENDOR = "10DE"


class Rescans:
    def __init__(self, inventory: Inventory) -> None:
        self.on_uevent = Signal()
        self._inventory = inventory
        self._scanned_at = -math.inf
        self._created: dict[str, list[Created]] = {}

    def reconcile(self) -> None:
        """Cheap unless a scan is due."""
        interval = _INTERVAL_WITHOUT_DRIVER if self._inventory.is_stale() else _INTERVAL
        if time.monotonic() - self._scanned_at >= interval:
            self._scanned_at = time.monotonic()
            self._inventory.rescan()

    def follow_created(self) -> None:
        """The other plugin pod of an upgrade creates and destroys MIG devices too."""
        if hardware := self._inventory.known():
            created = self._inventory.created.all()
            for gpu in hardware.mig.values():
                if created.get(gpu.uuid) != self._created.get(gpu.uuid):
                    with contextlib.suppress(PluginError):  # The next scan will tell.
                        self._inventory.rescan_gpu(gpu)
            self._created = created

    def follow_uevents(self) -> NoReturn:
        with UeventSocket() as uevents:
            uevents.bind(MONITOR_GROUP_KERNEL)
            while True:
                if any(map(_may_concern_gpus, uevents.get())):
                    nvml.restart()
                    self._scanned_at = -math.inf
                    self.on_uevent.send()


def _may_concern_gpus(event: Mapping[str, str]) -> bool:
    """Network cards come and go with pods, and no Xid is heard while NVML restarts."""
    if event.get("SUBSYSTEM") == "pci":
        return event.get("PCI_ID", _NVIDIA_PCI_VENDOR).startswith(_NVIDIA_PCI_VENDOR)
    return "nvidia" in event.get("DEVPATH", "")
