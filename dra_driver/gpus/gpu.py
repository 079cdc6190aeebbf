"""What NVML and sysfs say about each GPU."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.gpus import nvml
from dra_driver.gpus.driver import Driver

PCI_DEVICES = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class MigInstance:
    label: str
    """The end of the device's name: profile, profile id and first memory slice."""
    uuid: str
    parent_uuid: str
    profile: str
    gpu_instance: int
    compute_instance: int
    memory_mib: int
    capacities: Mapping[str, int]


@dataclass(frozen=True)
class Gpu:
    """A GPU, or one MIG device of a GPU that is in MIG mode."""

    minor: int
    uuid: str
    product_name: str
    brand: str
    architecture: str
    compute_capability: tuple[int, int]
    memory_bytes: int | None
    driver_version: str
    cuda_version: tuple[int, int]
    addressing_mode: str | None = None
    pci_bus_id: str | None = None
    pcie_root: str | None = None
    numa_node: int | None = None
    index: int = 0
    """As nvidia-smi counts. It serves only to select GPUs, and can change at a reboot."""
    reserved_bytes: int = 0
    mig: MigInstance | None = None

    @property
    def physical_uuid(self) -> str:
        return self.mig.parent_uuid if self.mig else self.uuid

    @property
    def name(self) -> str:
        return f"gpu-{self.minor}" + (f"-mig-{self.mig.label}" if self.mig else "")


@dataclass(frozen=True)
class _Listing:
    gpus: list[Gpu]
    errors: dict[int, str | None]
    lost: set[int]


def read_gpus(driver: Driver, before: Collection[Gpu]) -> tuple[list[Gpu], dict[int, str | None]]:
    """By minor number. A lost GPU stays as it was before, so that it can be tainted."""
    listing = nvml.call(driver, "list the GPUs", _Listing, "gpus")
    gpus = [
        replace(gpu, pcie_root=_pcie_root(bus_id), numa_node=_numa_node(bus_id))
        if (bus_id := gpu.pci_bus_id)
        else gpu
        for gpu in listing.gpus
    ]
    # A lost GPU is known only by its index, and indexes shift when another is removed.
    if all(gpu.index < len(listing.errors) for gpu in before):
        gpus += [gpu for gpu in before if gpu.index in listing.lost]
    for gpu in gpus:
        listing.errors.pop(gpu.index, None)
    return sorted(gpus, key=lambda gpu: (gpu.minor, gpu.name)), listing.errors


def physical_uuids(driver: Driver) -> list[str | None]:
    """By index. None for a GPU that does not answer."""
    return nvml.call(driver, "count the GPUs", list[str | None], "uuids")


def _pcie_root(bus_id: str) -> str | None:
    try:
        parts = os.readlink(PCI_DEVICES / bus_id).split("/")
    except OSError:
        return None
    return next((part for part in parts if part.startswith("pci")), None)


def _numa_node(bus_id: str) -> int | None:
    try:
        node = int((PCI_DEVICES / bus_id / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
