"""Lists, creates and destroys GPU instances. Each call is safe to repeat."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pynvml

TYPE_CHECKING = False  # Importing `typing` would cost the child half a MiB.
if TYPE_CHECKING:
    from typing import Any

    Placement = tuple[int, int, int]

_MAX_LISTED = 64
_NO_SUCH_PROFILE = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)
# By GPU. They do not change, and listing them takes 25 ms.
_known_profiles: dict[str, list[dict[str, Any]]] = {}


def label(profile: str, profile_id: int, start: int) -> str:
    """The end of a MIG device's name, as NVIDIA's DRA driver spells it."""
    return f"{re.sub(r'[^a-z0-9]', '-', profile.lower().replace('.', ''))}-{profile_id}-{start}"


def partitions(gpu: object, uuid: str) -> list[dict[str, Any]]:
    """Each profile at each of its placements. A driver may list none while MIG mode is off."""
    if not _known_profiles.get(uuid):
        ask = partial(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu)
        profiles = _supported(ask, range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT))
        placed = _supported(partial(_partitions_of, gpu, uuid), profiles)
        _known_profiles[uuid] = [each for of_profile in placed for each in of_profile]
    return _known_profiles[uuid]


def instances(gpu: object, profile_ids: set[int]) -> list[dict[str, Any]]:
    """Also those that have no compute instance, and so are no MIG device."""
    return [
        {"id": info.id, "placement": _placement(info)}
        for profile_id in sorted(profile_ids)
        for info in map(pynvml.nvmlGpuInstanceGetInfo, _gpu_instances(gpu, profile_id))
    ]


def set_mig_mode(uuid: str, mode: int) -> str | None:
    """Why the mode is not in effect, if it is not. NVML reports success either way."""
    status = pynvml.nvmlDeviceSetMigMode(pynvml.nvmlDeviceGetHandleByUUID(uuid), mode)
    gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)  # The call may have reset the GPU.
    current, _ = pynvml.nvmlDeviceGetMigMode(gpu)
    if current == mode:
        return None
    pynvml.nvmlDeviceSetMigMode(gpu, current)  # Or it would take effect later, under some claim.
    return str(pynvml.NVMLError(status)) if status else "no reason given"


def create_instance(uuid: str, placement: Placement) -> None:
    """With one compute instance that fills it."""
    gpu, (profile_id, start, size) = pynvml.nvmlDeviceGetHandleByUUID(uuid), placement
    place = ctypes.byref(pynvml.c_nvmlGpuInstancePlacement_t(start, size))
    instance = _find(gpu, placement) or pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
        gpu, profile_id, place
    )
    if not _compute_instances(instance):
        sizes = {(p.sliceCount, p.multiprocessorCount): p.id for p in _compute_profiles(instance)}
        if not sizes:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, sizes[max(sizes)])


def destroy_instance(uuid: str, placement: Placement) -> None:
    """NVML refuses while a process is on it."""
    if instance := _find(pynvml.nvmlDeviceGetHandleByUUID(uuid), placement):
        for each in _compute_instances(instance):
            pynvml.nvmlComputeInstanceDestroy(each)
        pynvml.nvmlGpuInstanceDestroy(instance)


def _partitions_of(gpu: object, uuid: str, profile: Any) -> list[dict[str, Any]]:
    ask = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    places = _listed(ask, pynvml.c_nvmlGpuInstancePlacement_t, gpu, profile.id)
    return [_partition(uuid, profile, each.start, each.size) for each in places]


def _partition(parent_uuid: str, profile: Any, start: int, size: int) -> dict[str, Any]:
    name = profile.name.removeprefix("MIG ")
    return {
        "label": label(name, profile.id, start),
        "uuid": "",
        "parent_uuid": parent_uuid,
        "profile": name,
        "gpu_instance": -1,
        "compute_instance": -1,
        "memory_mib": profile.memorySizeMB,
        "capacities": {
            "multiprocessors": profile.multiprocessorCount,
            "copyEngines": profile.copyEngineCount,
            "decoders": profile.decoderCount,
            "encoders": profile.encoderCount,
            "jpegEngines": profile.jpegCount,
            "ofaEngines": profile.ofaCount,
        },
        "placement": (profile.id, start, size),
        "is_dynamic": True,
    }


def _placement(info: Any) -> Placement:
    return info.profileId, info.placement.start, info.placement.size


def _find(gpu: object, placement: Placement) -> object | None:
    for each in _gpu_instances(gpu, placement[0]):
        try:
            if _placement(pynvml.nvmlGpuInstanceGetInfo(each)) == placement:
                return each
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_INVALID_ARGUMENT:  # Its owner has just removed it.
                raise
    return None


def _gpu_instances(gpu: object, profile_id: int) -> list[object]:
    return _listed(pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t, gpu, profile_id)


def _compute_instances(instance: object) -> list[object]:
    ask, kind = pynvml.nvmlGpuInstanceGetComputeInstances, pynvml.c_nvmlComputeInstance_t
    return [
        each for p in _compute_profiles(instance) for each in _listed(ask, kind, instance, p.id)
    ]


def _compute_profiles(instance: object) -> Iterator[Any]:
    ask = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    count = pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT
    return _supported(lambda index: ask(instance, index, shared), range(count))


def _supported(ask: Callable[[Any], Any], profiles: Iterable[Any]) -> Iterator[Any]:
    """Profiles are asked for by index. Every other call takes their `id`, which differs from it."""
    for profile in profiles:
        try:
            yield ask(profile)
        except pynvml.NVMLError as error:
            if error.value not in _NO_SUCH_PROFILE:
                raise


def _listed(call: Callable[..., object], kind: Any, owner: object, profile_id: int) -> list[Any]:
    items, count = (kind * _MAX_LISTED)(), ctypes.c_uint(_MAX_LISTED)
    call(owner, profile_id, items, ctypes.byref(count))
    return list(items[: count.value])
