"""Changes a GPU's MIG mode and its instances. The caller holds the GPU's lock."""

import contextlib

import psutil

from dra_driver.errors import PluginError, listed, quoted
from dra_driver.gpus import nvml, usage
from dra_driver.gpus.driver import Driver, DriverUnavailable
from dra_driver.gpus.gpu import Gpu, MigGpu, Placement
from dra_driver.host import processes


class ModePending(PluginError):
    """Something keeps a change of MIG mode from taking effect."""


def set_mode(driver: Driver, gpu: MigGpu, is_on: bool) -> None:
    """Reads it back. A change that does not take effect at once is withdrawn."""
    what = f"turn MIG mode {'on' if is_on else 'off'} for {gpu.name}"
    if reason := nvml.call(driver, what, str | None, "set_mig_mode", gpu.uuid, int(is_on)):
        raise ModePending(
            f"Cannot {what}: the change stays pending ({reason}). {holders(driver, gpu)}",
            "Stop what holds it, or reset the GPU if the driver asks for that.",
        )


def pending_change(driver: Driver, gpu: MigGpu) -> ModePending:
    """For a change that somebody else asked for."""
    return ModePending(
        f"MIG mode is about to go {'off' if gpu.is_on else 'on'} for {gpu.name}, but the change is "
        f"pending. {holders(driver, gpu)}",
        'Drain the node, stop what holds the GPU, and run "dra-driver pause", '
        '"nvidia-smi --gpu-reset --id '
        f'{gpu.uuid}" and "dra-driver resume" there. Or reboot it.',
    )


def create(driver: Driver, gpu: MigGpu, placement: Placement) -> None:
    what = f"create {gpu.name_at(placement)}"
    nvml.call(driver, what, None, "create_instance", gpu.uuid, tuple(placement))


def destroy(driver: Driver, gpu: MigGpu, placement: Placement) -> None:
    name = gpu.name_at(placement)
    try:
        nvml.call(driver, f"destroy {name}", None, "destroy_instance", gpu.uuid, tuple(placement))
    except DriverUnavailable:
        raise
    except PluginError as error:
        devices = [each for each in gpu.devices if each.name == name]
        if pids := _pids_on(driver, devices):
            raise PluginError(f"{error.cause} It is held by {_named(pids)}.", "End that.") from None
        raise


def holders(driver: Driver, gpu: MigGpu) -> str:
    """A sentence. Monitoring agents hold a GPU without being among NVML's processes."""
    node = f"/dev/nvidia{gpu.whole.minor}"
    pids = {pid for pid in psutil.pids() if processes.has_open(pid, node)} - nvml.pids()
    pids |= _pids_on(driver, gpu.devices if gpu.is_on else [gpu.whole])
    return f"The GPU is held by {_named(pids)}." if pids else "No other process has the GPU open."


def _pids_on(driver: Driver, devices: list[Gpu]) -> set[int]:
    with contextlib.suppress(PluginError):
        return {pid for each in devices for pid in usage.pids_on(driver, each)}
    return set()


def _named(pids: set[int]) -> str:
    programs = {pid: processes.program_of(pid) for pid in sorted(pids)}
    return listed([f"{quoted(p, 40)} (pid {n})" if p else f"pid {n}" for n, p in programs.items()])
