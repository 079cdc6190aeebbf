"""Each test here runs on the simulator and, marked `gpu`, on real GPUs. See docs/hardware.md."""

import os
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from dra_driver.gpus import compute_mode
from hack.isolate import is_isolated
from hack.simulator import build_driver_root
from tests.hardware import plugin
from tests.hardware.machine import Machine

KINDS = [
    pytest.param("simulated", marks=pytest.mark.root),
    pytest.param("real", marks=[pytest.mark.root, pytest.mark.gpu]),
]
NEEDED_BYTES = 7 << 30


@contextmanager
def machine_of(request, profile):
    is_real, root = request.param == "real", Path(os.environ.get("NVIDIA_DRIVER_ROOT", "/"))
    # In our own /dev, NVIDIA's MPS server makes that node although there is no GPU.
    has_gpus = not is_isolated() and any(
        (at / "dev/nvidiactl").exists() for at in (root, Path("/"))
    )
    if is_real and not has_gpus:
        why = "this run hides them: use -m gpu" if is_isolated() else "there is no /dev/nvidiactl"
        pytest.skip(f"needs NVIDIA GPUs, and {why}")
    allowed = [each for each in plugin.CHANGES if not is_real or request.config.getoption(each)]
    variables = getattr(request.module, "PLUGIN_VARIABLES", {})
    with tempfile.TemporaryDirectory(dir="/run") as name:
        (directory := Path(name)).chmod(0o755)
        if not is_real:
            driver = build_driver_root(
                directory / "driver", gpus=2, profile=profile, memory_limits="dmem", mps_v3=True
            )
            with driver.edit() as state:
                state.faults.event_sets_hold_gpu = True  # A real driver may.
            root = driver.root
        with closing(Machine(directory, root, allowed, variables)) as machine:
            yield machine


@pytest.fixture(scope="module", params=KINDS)
def machine(request):
    with machine_of(request, getattr(request.module, "SIMULATED_PROFILE", "a100")) as machine:
        yield machine


@pytest.fixture
def idle_devices(machine):
    """Those that nobody else uses. The test must leave them as they were."""
    devices = [gpu for gpu in machine.ask(plugin.gpus) if not machine.ask(plugin.processes_on, gpu)]
    whole = [gpu for gpu in devices if not gpu.mig]
    modes = [machine.ask(plugin.mode_of, gpu) for gpu in whole]
    yield devices
    machine.clear()
    assert [machine.ask(plugin.mode_of, gpu) for gpu in whole] == modes


@pytest.fixture
def gpus(machine, idle_devices):
    """In the compute mode that isolated shares need anyway, so that they change nothing."""
    fit = [
        gpu
        for gpu in idle_devices
        if not gpu.mig
        and gpu.compute_capability >= (7, 0)
        and (gpu.memory_bytes or 0) >= NEEDED_BYTES
        and machine.ask(plugin.mode_of, gpu) == compute_mode.DEFAULT
    ]
    if not fit:
        pytest.skip("needs an idle 8 GB GPU, Volta or newer, in the default compute mode")
    return fit


@pytest.fixture
def gpu(gpus):
    """The one that is least likely to be the node's device 0."""
    return max(gpus, key=lambda gpu: gpu.index)


@pytest.fixture
def changes_settings(machine):
    if plugin.CHANGE_SETTINGS not in machine.allowed:
        pytest.skip("changes a GPU setting: pass --change-gpu-settings")
