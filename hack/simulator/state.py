"""What the simulated GPUs are and what is wrong with them.

The C structs are generated from these classes, so a new field needs declaring only here.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated

MAX_GPUS = 32
NO_INSTANCE = 0xFFFFFFFF
TABLE = "table"
"""Marks a list whose entries keep their slots in the state file while others come and go."""


class ComputeMode(IntEnum):
    """With NVML's values."""

    DEFAULT = 0
    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


@dataclass(slots=True)
class Gpu:
    name: str
    brand: int  # NVML_BRAND_*
    architecture: int  # NVML_DEVICE_ARCH_*
    capability_major: int
    capability_minor: int
    multiprocessors: int
    memory_mib: int
    pci_device_id: int
    uuid: str = ""
    minor: int = 0
    pci_bus: int = 0
    numa_node: int = 0
    addressing_mode: int = 0  # NVML_DEVICE_ADDRESSING_MODE_*
    compute_mode: ComputeMode = ComputeMode.DEFAULT
    time_slice: int = 0  # as for nvidia-smi: default, short, medium, long
    mig_capable: bool = False
    mig_enabled: bool = False
    removed: bool = False  # no longer listed; the GPUs after it move up
    lost: bool = False  # still counted, but every call on it fails
    compute_mode_hangs: bool = False  # reading it blocks, for as long as this is set
    compute_mode_crashes: bool = False
    uncorrected_ecc_errors: int = 0  # the volatile count, which a reset clears
    recovery_action: int = 0  # NVML_GPU_RECOVERY_ACTION_*
    leaked_soft_bytes: int = 0  # of the removed cgroups that NVML has noticed
    mig_change_pending: bool = False  # the pending mode is the opposite of mig_enabled
    is_vgpu: bool = False  # a guest, which cannot create or destroy GPU instances


@dataclass(slots=True)
class GpuInstance:
    gpu: int  # position in State.gpus
    id: int
    profile: str
    profile_id: int
    start: int  # in memory slices, like the size
    size: int
    is_preset: bool = False  # it came with the model or through State.mig_devices

    @property
    def key(self) -> tuple[int, ...]:
        return self.gpu, self.id


@dataclass(slots=True)
class MigDevice:
    """A compute instance."""

    gpu: int  # position in State.gpus
    uuid: str
    gpu_instance_id: int
    slices: int
    multiprocessors: int
    memory_mib: int
    profile: str
    profile_id: int
    first_memory_slice: int
    memory_slices: int
    compute_instance_id: int = 0
    first_compute_slice: int = 0
    decoders: int = 0
    jpeg_engines: int = 0
    ofa_engines: int = 0

    @property
    def instance_key(self) -> tuple[int, ...]:
        return self.gpu, self.gpu_instance_id

    @property
    def key(self) -> tuple[int, ...]:
        return *self.instance_key, self.compute_instance_id


@dataclass(slots=True)
class Xid:
    gpu: int  # position in State.gpus
    number: int
    gpu_instance_id: int = NO_INSTANCE
    compute_instance_id: int = NO_INSTANCE


@dataclass(slots=True)
class ForeignProcess:
    """A process that holds a GPU without MPS. It need not exist."""

    gpu: int  # position in State.gpus
    pid: int
    memory_mib: int
    mig_uuid: str = ""
    is_graphics: bool = False


@dataclass(slots=True)
class CgroupLimit:
    """Written by NVML. Read them through SimulatedDriver.memory_limits()."""

    gpu: int  # position in State.gpus
    inode: int  # 0: this entry is free
    parent: int  # the inodes of the parent, and of the mount's top
    top: int
    path: Annotated[str, 512]  # below that top
    account: int  # names its charges, and is not used again when the entry is
    is_set: bool  # else it only holds the soft limits of its descendants
    asked_soft: int
    soft: int  # under dmem, with those of its descendants
    hard: int  # -1: none


@dataclass(slots=True)
class Faults:
    driver_not_loaded: bool = False
    nvml_start_hangs: bool = False  # for as long as this is set
    compute_mode_unsupported: bool = False
    time_slice_unsupported: bool = False
    nvidia_smi_crashes: bool = False
    nvidia_smi_hangs: bool = False
    server_exit_reason: str = ""
    server_never_ready: bool = False
    server_ignores_signals: bool = False
    memory_limit_ignored: bool = False
    memory_limit_command_missing: bool = False
    limit_command_delay_ms: int = 0
    multi_user_missing: bool = False
    recovery_action_unsupported: bool = False
    ecc_unsupported: bool = False
    events_unsupported: bool = False
    pids_of_another_namespace: bool = False
    mps_clients_unlisted: bool = False
    process_calls_missing: bool = False
    process_calls_v3_missing: bool = False
    cgroup_limit_refused: bool = False
    cgroup_limit_ignored: bool = False
    unset_cgroup_limit_unsupported: bool = False
    terminate_client_fails: bool = False
    v3_errors_exit_0: bool = False
    mig_destroy_delay_ms: int = 0
    mig_destroy_hangs: bool = False  # for as long as this is set
    compute_instance_refused: bool = False
    mig_profiles_need_mode: bool = False
    event_sets_hold_gpu: bool = False
    mig_name_lacks_suffix: bool = False


@dataclass(slots=True)
class State:
    """Each list is annotated with its capacity in the state file."""

    driver_version: str
    cuda_version: int
    gpus: Annotated[list[Gpu], MAX_GPUS]
    mig_devices: Annotated[list[MigDevice], 7 * MAX_GPUS, TABLE] = field(default_factory=list)
    foreign_processes: Annotated[list[ForeignProcess], 64] = field(default_factory=list)
    xids: Annotated[list[Xid], 64] = field(default_factory=list)  # only ever appended to
    faults: Faults = field(default_factory=Faults)
    memory_limits: str = "off"  # one of cgroup_limits.BACK_ENDS
    cgroup_limits: Annotated[list[CgroupLimit], 512] = field(default_factory=list)
    last_account: int = 0
    mps_v3: bool = False
    gpu_instances: Annotated[list[GpuInstance], 7 * MAX_GPUS, TABLE] = field(default_factory=list)
