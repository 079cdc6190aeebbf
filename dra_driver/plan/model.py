"""What a claim should have on this node. Records store these structs: see docs/records.md."""

from functools import cached_property
from typing import Annotated, Literal

import msgspec

from dra_driver.gpus.gpu import Placement
from dra_driver.plan import device_names
from dra_driver.plan.allocation import ClaimRef
from dra_driver.plan.layout import WHOLE, Layout

# These end up in paths and commands, so a record that has others there is a damaged one.
Name = Annotated[str, msgspec.Meta(pattern=r"\A[0-9A-Za-z][0-9A-Za-z_.-]{0,199}\Z")]
Interval = Annotated[str, msgspec.Meta(pattern=r"\A(Default|Short|Medium|Long)\Z")]
_POOL = "pool_"  # No UID has an underscore.


class _Stored(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class MpsGroup(_Stored, frozen=True):
    """Devices that a container reaches through one daemon."""

    daemon: Name
    thread_percentage: int | None = None
    memory_mib: int | None = None
    memory_mib_by_key: dict[str, int] = {}
    """Keyed as the user wrote it, since a key's meaning depends on the GPUs' present UUIDs."""
    multi_user: bool = False
    max_memory_mib: int | None = None
    """Per GPU. Like a device's share, it caps the two fields above."""
    max_thread_percentage: int | None = None
    shm_mib: int | None = None
    burst_mib: int | None = None
    """Per GPU: how much a share may use with what it borrows. Only in Burst mode."""
    pooled_request: str | None = None
    """Set if the daemon is a pool's. The limits then go into the clients' environment."""


class Share(_Stored, frozen=True):
    """A part of a GPU. One without limits is only counted."""

    memory_mib: int | None = None
    compute: int | None = None


class Partition(_Stored, frozen=True):
    """A MIG device that is created on demand. Its UUID and IDs change, so they are looked up."""

    parent: Name
    profile: str
    profile_id: int
    start: int
    size: int

    @property
    def placement(self) -> Placement:
        return Placement(self.profile_id, self.start, self.size)


class Device(_Stored, frozen=True):
    name: Name
    request: str
    """Without the subrequest, as pod specs and the kubelet name it."""
    cdi_name: Name
    admin: bool = False
    time_slice: Interval | None = None
    daemon: Name | None = None
    share: Share | None = None
    """None if the claim has the GPU to itself."""
    share_id: str | None = None
    inherited: bool = False
    partition: Partition | None = None

    @property
    def gpu(self) -> str:
        return device_names.parse(self.name).gpu

    @property
    def parent(self) -> device_names.Parent:
        return device_names.parse(self.name).parent

    @property
    def type(self) -> device_names.DeviceType:
        return device_names.parse(self.name).type

    @property
    def sharing(self) -> str:
        """In a word, for reports."""
        if self.admin:
            return "AdminAccess"
        if self.inherited:
            return "Inherited"
        if self.daemon:
            return "Pooled" if pooled_gpu(self.daemon) else "Isolated" if self.share else "MPS"
        return "TimeSlicing" if self.share or self.time_slice else "Exclusive"


class ClaimPlan(_Stored, frozen=True, dict=True):
    claim: ClaimRef
    devices: tuple[Device, ...]
    mps_groups: tuple[MpsGroup, ...] = ()
    layouts: dict[str, Layout] = {}
    """By GPU, for those that are not offered whole."""

    @cached_property
    def held(self) -> list[Device]:
        """Admin access holds nothing."""
        return [device for device in self.devices if not device.admin]

    @cached_property
    def gpus(self) -> set[str]:
        """Those that the claim holds, or holds a part of."""
        return {device.gpu for device in self.held}

    @cached_property
    def daemons(self) -> set[str]:
        return {group.daemon for group in self.mps_groups}

    @property
    def allocated(self) -> list[tuple[object, ...]]:
        """What the scheduler decided, without what configs add."""
        return [(each.name, each.request, each.admin, each.share_id) for each in self.devices]

    def devices_on(self, gpu: str) -> list[Device]:
        return [device for device in self.held if device.gpu == gpu]

    def devices_of(self, group: MpsGroup) -> list[Device]:
        return [
            device
            for device in self.devices
            if device.daemon == group.daemon and group.pooled_request in (None, device.request)
        ]

    def gpus_of(self, group: MpsGroup) -> list[str]:
        return sorted({device.gpu for device in self.devices_of(group)})

    def groups_on(self, gpu: str) -> list[MpsGroup]:
        return [group for group in self.mps_groups if gpu in self.gpus_of(group)]

    def group_of(self, device: Device) -> MpsGroup | None:
        return next((group for group in self.mps_groups if device in self.devices_of(group)), None)


class Inheritance(_Stored, frozen=True):
    boot_id: str
    is_complete: bool = True
    """False if that prepare was cut short."""


class Record(_Stored, frozen=True):
    version: Literal[1]
    plan: ClaimPlan
    earlier_compute_modes: dict[str, int] = {}
    """By GPU, for those whose mode the plan changes."""
    lacks_name: bool = msgspec.field(default=False, name="salvaged")
    """Made from other files, so it has the claim's devices, but neither its name nor limits."""
    inherited: Inheritance | None = None
    """Set if NVIDIA's DRA driver prepared the claim."""

    @property
    def has_name(self) -> bool:
        return not self.lacks_name

    @property
    def is_damaged(self) -> bool:
        return self.lacks_name and not self.inherited

    @property
    def is_partial(self) -> bool:
        """Such a record holds its devices and can be released, but cannot be applied."""
        return self.lacks_name or self.inherited is not None

    def layout_of(self, gpu: str) -> Layout | None:
        """None if that was lost with a damaged record, or was another driver's."""
        if self.is_partial and any(device.share for device in self.plan.devices_on(gpu)):
            return None
        return self.plan.layouts.get(gpu, WHOLE)


def daemon_name(claim_uid: str, number: int) -> str:
    return f"{claim_uid}.{number}"


def pool_name(gpu: str) -> str:
    return _POOL + gpu


def pooled_gpu(daemon: str) -> str | None:
    return daemon.removeprefix(_POOL) if daemon.startswith(_POOL) else None


def owner_of(daemon: str) -> str:
    return daemon.partition(".")[0]
