"""What NVML and sysfs say about each GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
_HOPPER = (9, 0)


class Placement(NamedTuple):
    """A MIG profile, at a place on its GPU."""

    profile_id: int
    start: int
    size: int

    @property
    def slices(self) -> range:
        """Of memory."""
        return range(self.start, self.start + self.size)

    def overlaps(self, other: "Placement") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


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
    placement: Placement
    is_dynamic: bool = False
    """The plugin has created it, or can. Until then it has neither UUID nor IDs."""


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
    def is_dynamic(self) -> bool:
        return bool(self.mig and self.mig.is_dynamic)

    @property
    def parent_name(self) -> str:
        return f"gpu-{self.minor}"

    @property
    def name(self) -> str:
        return self.parent_name + (f"-mig-{self.mig.label}" if self.mig else "")


@dataclass(frozen=True)
class GpuInstance:
    id: int
    placement: Placement
    uuids: frozenset[str]
    """Of its MIG devices. It has none without a compute instance."""
    is_ours: bool = False


@dataclass(frozen=True)
class MigGpu:
    """A physical GPU that has a MIG mode."""

    whole: Gpu
    is_on: bool
    is_pending: bool
    """Whether a change to the other mode has been asked for, and has not taken effect."""
    existing: list[MigInstance]
    possible: list[MigInstance] = field(default_factory=list)
    instances: list[GpuInstance] = field(default_factory=list)
    error: str = ""
    """Why NVML lists neither of the last two."""
    is_changed: bool = False
    """The plugin has something to undo on it."""

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def uuid(self) -> str:
        return self.whole.uuid

    @property
    def can_switch(self) -> bool:
        """Before Hopper, a change of mode takes a reset of the GPU."""
        return self.whole.compute_capability >= _HOPPER

    @property
    def devices(self) -> list[Gpu]:
        """What CUDA can run on now."""
        return list(map(self._device, self.existing)) if self.is_on else [self.whole]

    @cached_property
    def partitions(self) -> dict[str, Gpu]:
        """By name, every MIG device that the GPU could have. They overlap."""
        return {each.name: each for each in map(self._device, self.possible)}

    def can_have(self, name: str) -> bool:
        return name == self.name or name in self.partitions

    def name_at(self, placement: Placement) -> str:
        labels = (each.label for each in self.possible if each.placement == placement)
        return f"{self.name}-mig-{next(labels, f'{placement.profile_id}-{placement.start}')}"

    def instance_at(self, placement: Placement) -> GpuInstance | None:
        return next((each for each in self.instances if each.placement == placement), None)

    def _device(self, mig: MigInstance) -> Gpu:
        memory = mig.memory_mib << 20
        return replace(self.whole, uuid=mig.uuid, memory_bytes=memory, reserved_bytes=0, mig=mig)
