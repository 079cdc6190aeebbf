"""MIG as tests change it. src/nvml_gpu_instances.c and its neighbours do the same for NVML."""

from dataclasses import replace
from uuid import uuid4

import pynvml

from hack.simulator import mig_profiles
from hack.simulator.mig_profiles import MigProfile
from hack.simulator.state import Gpu, GpuInstance, MigDevice, State


def new_device(position: int, gpu: Gpu, profile_name: str, start: int) -> MigDevice:
    """One that fills its GPU instance."""
    profiles = _profiles(gpu)
    if (profile := profiles.get(profile_name)) is None:
        raise ValueError(
            f"the {gpu.name} has no MIG profile {profile_name!r}: "
            f"it has {', '.join(profiles) or 'none'}"
        )
    if start not in profile.starts:
        starts = ", ".join(map(str, profile.starts))
        raise ValueError(f"{profile_name} cannot start at {start}: choose one of {starts}")
    memory_slices = max(each.size for each in profiles.values())
    return MigDevice(
        gpu=position,
        uuid=f"MIG-{uuid4()}",
        gpu_instance_id=(memory_slices + start) // profile.size - 1,  # as in nvml_gpu_instances.c
        slices=profile.slices,
        multiprocessors=profile.multiprocessors,
        memory_mib=profile.memory_mib,
        profile=profile.name,
        profile_id=profile.id,
        first_memory_slice=start,
        memory_slices=profile.size,
        decoders=profile.decoders,
        jpeg_engines=profile.jpeg_engines,
        ofa_engines=profile.ofa_engines,
    )


def create(state: State, position: int, profile_name: str, start: int) -> MigDevice:
    gpu = state.gpus[position]
    device = new_device(position, gpu, profile_name, start)
    if not gpu.mig_enabled:
        _destroy_instances(state, position, keep_preset=False)
    ofa_engines = {each.id: each.ofa_engines for each in _profiles(gpu).values()}
    for other in (each for each in state.gpu_instances if each.gpu == position):
        overlaps = other.start - device.memory_slices < start < other.start + other.size
        if overlaps or (device.ofa_engines and ofa_engines.get(other.profile_id)):
            raise ValueError(
                f"{profile_name} at {start} does not fit beside {other.profile} at {other.start}"
            )
    gpu.mig_enabled, gpu.mig_change_pending = True, False
    state.gpu_instances.append(_instance_of(device, gpu))
    state.mig_devices.append(device)
    return device


def reset(state: State, position: int) -> None:
    gpu = state.gpus[position]
    _destroy_instances(state, position, keep_preset=not gpu.mig_change_pending)
    gpu.mig_enabled ^= gpu.mig_change_pending
    gpu.mig_change_pending = False


def reload(state: State, *, keep_preset: bool) -> None:
    for position, gpu in enumerate(state.gpus):
        _destroy_instances(state, position, keep_preset=keep_preset)
        reset(state, position)
        if gpu.architecture >= pynvml.NVML_DEVICE_ARCH_HOPPER:
            gpu.mig_enabled &= any(each.gpu == position for each in state.gpu_instances)


def follow_devices(state: State, before: list[MigDevice]) -> None:
    """Give each MIG device its GPU instance, and remove those whose last device has gone."""
    instances = {each.key: each for each in state.gpu_instances}
    for device in before:
        if all(each.instance_key != device.instance_key for each in state.mig_devices):
            instances.pop(device.instance_key, None)
    for device in (each for each in state.mig_devices if each not in before):
        known = instances.get(device.instance_key)
        instance = _instance_of(device, state.gpus[device.gpu])
        instances[instance.key] = replace(instance, is_preset=not known or known.is_preset)
    state.gpu_instances = list(instances.values())


def _profiles(gpu: Gpu) -> dict[str, MigProfile]:
    return mig_profiles.of_model(gpu.pci_device_id) if gpu.mig_capable else {}


def _instance_of(device: MigDevice, gpu: Gpu) -> GpuInstance:
    names = {each.id: each.name for each in _profiles(gpu).values()}
    return GpuInstance(
        gpu=device.gpu,
        id=device.gpu_instance_id,
        profile=names.get(device.profile_id, device.profile),
        profile_id=device.profile_id,
        start=device.first_memory_slice,
        size=device.memory_slices,
    )


def _destroy_instances(state: State, position: int, *, keep_preset: bool) -> None:
    doomed = {
        each.key
        for each in state.gpu_instances
        if each.gpu == position and not (keep_preset and each.is_preset)
    }
    state.gpu_instances = [each for each in state.gpu_instances if each.key not in doomed]
    state.mig_devices = [each for each in state.mig_devices if each.instance_key not in doomed]
