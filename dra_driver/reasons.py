"""The reasons of the plugin's events. `make generate` copies each comment into the manual."""

from enum import StrEnum, auto


class Word(StrEnum):
    """Its values are its names."""

    __repr__ = str.__repr__  # For the log.

    @staticmethod
    def _generate_next_value_(name: str, *_: object, **__: object) -> str:
        return name


class Reason(Word):
    """Of an event."""


class ClaimEvent(Reason):
    """Warnings on a claim and on the pods that use it."""

    BurstNotGranted = auto()  # A `burstMemory` is ignored, or lowered to the operator's cap.
    ClaimStuckDeleting = auto()  # A claim was deleted before its pod, and stays allocated.
    ComputeModeUnsupported = auto()  # The GPU refused EXCLUSIVE_PROCESS mode.
    ConfigForAnotherDriver = auto()  # A config is ignored, as its `driver` is not this one.
    FinishedPodHoldsGPU = auto()  # A finished pod that used resource limits keeps its GPU.
    GPUEvictionFailed = auto()  # A pool's daemon did not stop a process that has to be evicted.
    GPUMemoryOverBudget = auto()  # The processes together exceed the share or `maxMemory`.
    GPUMemoryTakenByNeighbour = auto()  # Another claim on the GPU is over its share.
    GPUMissing = auto()  # The GPU or the driver is gone from the node.
    GPUProcessEvicted = auto()  # Processes were ended to bring the claim back within its share.
    GPUUnhealthy = auto()  # The GPU had a fatal Xid or ECC error, needs a reset, or is lost.
    GPUUsedOutsideMPS = auto()  # A process uses the GPU without MPS, and so without limits.
    MemoryWithoutUnit = auto()  # A request's `memory` is under 1Mi: a bare number is bytes.
    MPSClientQueued = auto()  # A CUDA process waits while the server serves another uid.
    MPSDaemonCrashLoop = auto()  # The control daemon keeps exiting, so restarts are delayed.
    MPSDaemonExited = auto()  # The control daemon exited, and was restarted with its limits.
    MPSDaemonFrozen = auto()  # The control daemon does not answer, so new CUDA processes hang.
    MPSLimitCapped = auto()  # A limit was lowered to the share or to a ceiling.
    MPSLogBroken = auto()  # A process wrote to /tmp/nvidia-mps/log, which ends MPS's logging.
    MPSPreflightInconclusive = auto()  # The trial server neither got ready nor exited in time.
    MPSServerFailed = auto()  # An MPS server exited, at start or while it had clients.
    RecordRebuilt = auto()  # The claim's damaged record was rebuilt from the API server.
    RepairFailed = auto()  # The plugin cannot restore a prepared claim, and keeps trying.


class PodEvent(Reason):
    """Warnings on a pod only."""

    EnvReplaced = auto()  # The claim replaces a `CUDA_MPS_*` variable in a container's `env`.
    GPUMemoryLimitFailed = auto()  # The driver refused the pod's limit, so no container starts.
    InitContainerHoldsGPU = auto()  # An init container's resource limit took a GPU of its own.
    MultipleMPSGroups = auto()  # A container has requests of two MPS daemons, and reaches one.
    VolumeHidden = auto()  # An MPS mount hides a volume at /dev/shm or /tmp/nvidia-mps.


class ControllerEvent(Reason):
    """Warnings on a pod, from the optional controller."""

    CannotStart = auto()  # The pod can never start on its node, and is not evicted.
    EvictedToReschedule = auto()  # The pod could never start on its node, and was evicted.
    PreemptedForGPU = auto()  # The pod was evicted for one of higher priority.
    Preempting = auto()  # Pods of lower priority are being evicted for this one.
    PreemptionFailed = auto()  # A node was held for the pod, which was not scheduled in time.
    PreemptionNotPossible = auto()  # No eviction that is allowed is sure to make the pod fit.


class NodeProblem(Reason):
    """Warnings on the Node, about what the plugin refuses, ignores or cannot do."""

    BudgetsNotWatched = auto()  # NVML's pids are not the node's, so memory is not measured.
    CDIFileOutdated = auto()  # The driver's files changed, and a CDI file cannot be rewritten.
    ClaimsNotInherited = auto()  # NVIDIA's checkpoint.json is damaged: some claims have no record.
    ComputeModeNotDefault = auto()  # A free GPU is in EXCLUSIVE_PROCESS or PROHIBITED mode.
    ConfigIgnored = auto()  # A part of the config file has no effect.
    ConfigPending = auto()  # A GPU in use keeps its old devices after a change of config.
    ConfigWarning = auto()  # The config file is valid, but probably has a mistake.
    ConsumableSharesRefused = auto()  # The cluster or a GPU does not support `consumableShares`.
    ContainerHookUnavailable = auto()  # The plugin cannot install or run its container hook.
    DevicePluginConflict = auto()  # A device plugin offers the same GPUs as this plugin.
    DriverUnavailable = auto()  # The NVIDIA driver is missing or does not answer.
    EventsForbidden = auto()  # RBAC refuses events, so only the metric and commands show this.
    ForeignMPSDaemon = auto()  # An MPS control daemon runs that belongs to no claim.
    GPUNotPublished = auto()  # NVML cannot list or read a GPU, or a MIG GPU has no MIG device.
    GPUSettingsNotRestored = auto()  # A freed GPU's compute mode or time slice cannot be reset.
    GPUUnhealthy = auto()  # As on a claim, whether or not the GPU has one.
    GPUUsedWithoutClaim = auto()  # A process uses a GPU that has no claim.
    KubeletTooOld = auto()  # The kubelet is 1.34.0 or 1.34.1, which can deadlock.
    MIGDeviceNotRemoved = auto()  # A MIG device whose claim is gone cannot be destroyed yet.
    MIGModePending = auto()  # A change of a GPU's MIG mode does not take effect.
    NodeTainted = auto()  # No pod with a claim has tolerated the node's `nvidia.com/` taint.
    NvidiaHookUnavailable = auto()  # The optional `nvidia-cdi-hook` cannot run, and is left out.
    OtherDRADriver = auto()  # NVIDIA's DRA driver still serves GPUs on the node.
    PartitionableDevicesOff = auto()  # `sizes`, `keepTogether` or dynamic MIG lacks its gate.
    PoolTooLarge = auto()  # A pool has more shares than its MPS server takes clients.
    ProfileDoesNotFit = auto()  # A GPU is not published: its slices do not fit it or `maxShare`.
    ProfileMatchesNoGPU = auto()  # A profile applies to no GPU, or its `nodeLabels` to no node.
    RegistrationRefused = auto()  # The kubelet refused the plugin, which keeps trying.
    SlicesAltered = auto()  # The API server dropped fields of the ResourceSlices.
    SlicesNotPublished = auto()  # The API server refuses the ResourceSlices, or is unreachable.
    StaleExtendedResource = auto()  # A removed device plugin left `nvidia.com/gpu: 0` in the Node.
    StateDirectoryNotWritable = auto()  # The state or CDI directory is full or read-only.
    WatchFailed = auto()  # For 20 s the plugin could not watch its Node or the node's pods.
