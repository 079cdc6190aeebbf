"""Reads each GPU and MIG device, as the fields of a `Gpu` or a `MigGpu`."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable

import pynvml

from dra_driver.gpus.nvml import mig

TYPE_CHECKING = False  # Importing `typing` would cost the child half a MiB.
if TYPE_CHECKING:
    from typing import Any, TypeVar

    Answer = TypeVar("Answer")

_READINGS = 3
_NOT_SUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
# Spelled as NVIDIA's DRA driver publishes them, since users' selectors compare these strings.
_BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    7: "NvidiaVApps",
    8: "NvidiaVPC",
    9: "NvidiaVCS",
    10: "NvidiaVWS",
    11: "NvidiaCloudGaming",
    12: "QuadroRTX",
    13: "NvidiaRTX",
    14: "Nvidia",
    15: "GeForceRTX",
    16: "TitanRTX",
}
_ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}


def if_supported(call: Callable[..., Answer], *arguments: object) -> Answer | None:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_SUPPORTED:
            return None
        raise


def gpus() -> list[dict[str, object]]:
    return list(map(_card, range(pynvml.nvmlDeviceGetCount())))


def mig_gpu(uuid: str, index: int) -> dict[str, object]:
    return _mig_gpu(pynvml.nvmlDeviceGetHandleByUUID(uuid), index)


def _card(index: int) -> dict[str, object]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        if if_supported(pynvml.nvmlDeviceGetMigMode, handle):
            return {"mig": _mig_gpu(handle, index)}
        return {"gpu": _gpu(handle) | {"index": index}}
    except pynvml.NVMLError as error:
        return {"error": str(error), "is_lost": error.value == pynvml.NVML_ERROR_GPU_IS_LOST}


def _mig_gpu(handle: object, index: int) -> dict[str, object]:
    """A reading fails, or is of no one moment, if an instance comes or goes during it."""
    for _ in range(_READINGS - 1):
        with contextlib.suppress(pynvml.NVMLError):
            if "error" not in (found := _read_mig_gpu(handle, index)):
                return found
    return _read_mig_gpu(handle, index)


def _read_mig_gpu(handle: object, index: int) -> dict[str, object]:
    whole, (current, pending) = _gpu(handle), pynvml.nvmlDeviceGetMigMode(handle)
    existing = _mig_devices(handle) if current else []
    found = {
        "whole": whole | {"index": index},
        "is_on": bool(current),
        "is_pending": pending != current,
        "existing": existing,
    }
    try:
        virtual = if_supported(pynvml.nvmlDeviceGetVirtualizationMode, handle)
        if virtual == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
            return found | {"error": "it is a vGPU"}
        possible = mig.partitions(handle, str(whole["uuid"]))
        profile_ids = {each["placement"][0] for each in possible}
        instances = mig.instances(handle, profile_ids) if current else []
    except pynvml.NVMLError as error:  # The devices that exist can be used all the same.
        return found | {"error": str(error)}
    for instance in instances:
        instance["uuids"] = [e["uuid"] for e in existing if e["gpu_instance"] == instance["id"]]
    if sum(len(each["uuids"]) for each in instances) != len(existing):
        return found | {"error": "a MIG device is of none of its profiles"}
    return found | {"possible": possible, "instances": instances}


def _gpu(handle: object) -> dict[str, object]:
    memory = if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    addressing = if_supported(pynvml.nvmlDeviceGetAddressingMode, handle)
    pci = if_supported(pynvml.nvmlDeviceGetPciInfo, handle)
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    try:
        reserved = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).reserved
    except pynvml.NVMLError:  # Drivers before 510 do not report it.
        reserved = 0
    return {
        "minor": pynvml.nvmlDeviceGetMinorNumber(handle),
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "product_name": pynvml.nvmlDeviceGetName(handle),
        "brand": _BRANDS.get(pynvml.nvmlDeviceGetBrand(handle), "Unknown"),
        "architecture": _ARCHITECTURES.get(pynvml.nvmlDeviceGetArchitecture(handle), "Unknown"),
        "compute_capability": pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        "memory_bytes": memory.total if memory else None,
        "driver_version": pynvml.nvmlSystemGetDriverVersion(),
        "cuda_version": (cuda // 1000, cuda % 1000 // 10),
        "addressing_mode": None if addressing is None else _ADDRESSING_MODES.get(addressing),
        "pci_bus_id": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
        "reserved_bytes": reserved,
    }


def _mig_devices(parent: object) -> list[dict[str, Any]]:
    found = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:
                raise
        else:
            found.append(_mig_device(parent, handle))
    # A GPU instance may be divided into compute instances, which would all have its label.
    labels = Counter(each["label"] for each in found)
    for each in found:
        if labels[each["label"]] > 1:
            each["label"] += f"-ci{each['compute_instance']}"
    return found


def _mig_device(parent: object, handle: object) -> dict[str, Any]:
    gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
    info = pynvml.nvmlGpuInstanceGetInfo(pynvml.nvmlDeviceGetGpuInstanceById(parent, gpu_instance))
    attributes = pynvml.nvmlDeviceGetAttributes(handle)
    profile = pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")[2]
    first, size = info.placement.start, info.placement.size
    return {
        "label": mig.label(profile, info.profileId, first),
        "placement": (info.profileId, first, size),
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "parent_uuid": pynvml.nvmlDeviceGetUUID(parent),
        "profile": profile,
        "gpu_instance": gpu_instance,
        "compute_instance": pynvml.nvmlDeviceGetComputeInstanceId(handle),
        "memory_mib": attributes.memorySizeMB,
        "capacities": {
            "multiprocessors": attributes.multiprocessorCount,
            "copyEngines": attributes.sharedCopyEngineCount,
            "decoders": attributes.sharedDecoderCount,
            "encoders": attributes.sharedEncoderCount,
            "jpegEngines": attributes.sharedJpegCount,
            "ofaEngines": attributes.sharedOfaCount,
        }
        | {f"memorySlice{number}": 1 for number in range(first, first + size)},
    }
