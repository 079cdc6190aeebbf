"""What the plugin can ask of NVML. Answers are plain values, in the shape of its structs."""

import contextlib

import pynvml

from dra_driver.gpus.nvml.devices import gpus, if_supported, mig_gpu
from dra_driver.gpus.nvml.mig import create_instance, destroy_instance

# The other recovery actions concern the links between GPUs.
_NO_RESET = (pynvml.NVML_GPU_RECOVERY_ACTION_NONE, 3, 5)  # DRAIN_P2P, RECOVER_IMEX_DOMAIN
_NO_LIMITS = (
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NOT_FOUND,  # The cgroup lacks the dmem controller.
)
_UNLIMITED = 2**64 - 1


def uuids() -> list[str | None]:
    """By index. None for a GPU that does not answer."""
    found: list[str | None] = [None] * pynvml.nvmlDeviceGetCount()
    for index in range(len(found)):
        with contextlib.suppress(pynvml.NVMLError):
            found[index] = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    return found


def vitals(physical_uuids: set[str]) -> dict[str, object]:
    return {uuid: _vitals_of(uuid) for uuid in physical_uuids}


def _vitals_of(uuid: str) -> tuple[bool | None, int | None, bool | None]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        errors = if_supported(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind)
        wanted = [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
        fields = if_supported(pynvml.nvmlDeviceGetFieldValues, handle, wanted)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
            return False, None, True
        return True if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else None, None, None
    if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return False, errors, None
    return False, errors, fields[0].value.uiVal not in _NO_RESET


def compute_mode(uuid: str) -> int | None:
    return if_supported(pynvml.nvmlDeviceGetComputeMode, pynvml.nvmlDeviceGetHandleByUUID(uuid))


def set_compute_mode(uuid: str, mode: int) -> bool:
    def ensure() -> bool:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        if pynvml.nvmlDeviceGetComputeMode(handle) != mode:
            pynvml.nvmlDeviceSetComputeMode(handle, mode)
        return True

    return bool(if_supported(ensure))


def processes(uuids: list[str]) -> dict[str, object]:
    """For a GPU that fails, the error: one lost GPU must not hide the others' processes."""
    found: dict[str, object] = {}
    for uuid in uuids:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            drawing = if_supported(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2, handle) or []
            by_pid = {
                each.pid: (each.pid, each.usedGpuMemory or 0, False, True) for each in drawing
            }
            found[uuid] = list((by_pid | _compute_processes(handle)).values())
        except pynvml.NVMLError as error:
            found[uuid] = str(error)
    return found


def _compute_processes(handle: object) -> dict[int, tuple[int, int, bool | None, bool]]:
    """The `_v2` calls work on every driver.

    Drivers 535.43 to 535.86 overrun pynvml's buffer in the `_v3` ones, and 535.98 lacks them.
    """
    plain = pynvml.nvmlDeviceGetComputeRunningProcesses_v2(handle)
    clients = if_supported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v2, handle)
    # A client may be in both lists.
    listings = ((plain, None if clients is None else False), (clients, True))
    return {
        each.pid: (each.pid, each.usedGpuMemory or 0, is_client, False)
        for listing, is_client in listings
        for each in listing or []
    }


def pids(uuid: str, is_mig: bool) -> set[int]:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    found = set(_compute_processes(handle))
    try:
        found |= {each.pid for each in pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2(handle)}
    except pynvml.NVMLError as error:
        if not (is_mig and error.value == pynvml.NVML_ERROR_NOT_SUPPORTED):  # Most cannot draw.
            raise
    return found


def has_limits(uuid: str) -> bool:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    try:
        _limits(handle, "/sys/fs/cgroup")
    except pynvml.NVMLError as error:
        # A cgroup with no limit may answer that they are not supported.
        return bool(error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return True


def set_limits(uuid: str, cgroup: str, soft: int, hard: int) -> tuple[int, int] | None:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t(cgroup.encode(), soft, hard)
    try:
        pynvml.nvmlDeviceSetMemoryLimits_v1(handle, limits)
    except pynvml.NVMLError as error:
        if error.value in _NO_LIMITS:
            return None
        raise
    return _limits(handle, cgroup) if hard != _UNLIMITED else (soft, hard)


def _limits(handle: object, cgroup: str) -> tuple[int, int]:
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t(cgroup.encode())
    pynvml.nvmlDeviceGetMemoryLimits_v1(handle, limits)
    return limits.softLimit, limits.hardLimit


ON_THE_HOST = (has_limits, set_limits)
"""They are given paths of the host."""
_MIG = (mig_gpu, create_instance, destroy_instance)
ALL = (gpus, uuids, vitals, compute_mode, set_compute_mode, processes, pids, *_MIG, *ON_THE_HOST)
