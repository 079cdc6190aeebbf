"""More functions for the plugin's process, like those of the module `plugin`: MIG."""

from contextlib import suppress

import pynvml

from dra_driver.gpus import mig, nvml
from dra_driver.gpus.gpu import MigGpu
from tests.hardware.plugin import own_nvml


def gpus(node):
    """Those that have a MIG mode."""
    node.inventory.rescan()
    return list(node.inventory.current().mig.values())


def as_nvml_has_it(node, gpu):
    """The inventory would name a created device after its profile, and remember profiles."""
    return nvml.call(_driver(node), "read a GPU", MigGpu, "mig_gpu", gpu.uuid, gpu.whole.index)


def instance_counts(node, gpu):
    """By profile ID."""
    counts = {}
    with own_nvml(node, gpu.uuid) as handle:
        for index in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
            with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument):
                profile = pynvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, index)
                counts[profile.id] = profile.instanceCount
    return counts


def set_mode(node, gpu, is_on):
    mig.set_mode(_driver(node), gpu, is_on)


def create(node, gpu, placement):
    """With none of the checks of a prepare."""
    mig.create(_driver(node), gpu, placement)


def destroy(node, gpu, placement):
    mig.destroy(_driver(node), gpu, placement)


def destroy_compute_instance(node, gpu, device):
    """As a destruction that is cut short does."""
    with own_nvml(node, gpu.uuid) as handle:
        instance = pynvml.nvmlDeviceGetGpuInstanceById(handle, device.gpu_instance)
        inner = pynvml.nvmlGpuInstanceGetComputeInstanceById(instance, device.compute_instance)
        pynvml.nvmlComputeInstanceDestroy(inner)


def _driver(node):
    return node.inventory.current().driver
