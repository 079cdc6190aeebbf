"""GPU models, and nodes made of them."""

from dataclasses import replace
from uuid import uuid4

import pynvml

from hack.simulator import mig, mig_profiles
from hack.simulator.state import Gpu, MigDevice

_A100 = Gpu(
    name="NVIDIA A100-SXM4-40GB",
    brand=pynvml.NVML_BRAND_NVIDIA,
    architecture=pynvml.NVML_DEVICE_ARCH_AMPERE,
    capability_major=8,
    capability_minor=0,
    multiprocessors=108,
    memory_mib=40960,
    pci_device_id=mig_profiles.A100,
    mig_capable=True,
)
_A30 = replace(
    _A100, name="NVIDIA A30", multiprocessors=56, memory_mib=24576, pci_device_id=mig_profiles.A30
)
_H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    brand=pynvml.NVML_BRAND_NVIDIA,
    architecture=pynvml.NVML_DEVICE_ARCH_HOPPER,
    capability_major=9,
    capability_minor=0,
    multiprocessors=132,
    memory_mib=81559,
    pci_device_id=mig_profiles.H100,
    addressing_mode=1,  # HMM
    mig_capable=True,
)

PROFILES = {
    "a100": _A100,
    "a100-mig": replace(_A100, mig_enabled=True),
    "h100": _H100,
    "h100-mig": replace(_H100, mig_enabled=True),
    "a30": _A30,
    "a30-mig": replace(_A30, mig_enabled=True),
    "t4": Gpu(
        name="Tesla T4",
        brand=pynvml.NVML_BRAND_NVIDIA,
        architecture=pynvml.NVML_DEVICE_ARCH_TURING,
        capability_major=7,
        capability_minor=5,
        multiprocessors=40,
        memory_mib=15360,
        pci_device_id=0x1EB8,
    ),
    "v100": Gpu(
        name="Tesla V100-SXM2-16GB",
        brand=pynvml.NVML_BRAND_TESLA,
        architecture=pynvml.NVML_DEVICE_ARCH_VOLTA,
        capability_major=7,
        capability_minor=0,
        multiprocessors=80,
        memory_mib=16384,
        pci_device_id=0x1DB1,
    ),
    "p4": Gpu(
        name="Tesla P4",
        brand=pynvml.NVML_BRAND_TESLA,
        architecture=pynvml.NVML_DEVICE_ARCH_PASCAL,
        capability_major=6,
        capability_minor=1,
        multiprocessors=20,
        memory_mib=7680,
        pci_device_id=0x1BB3,
    ),
}

# Each model's instances in MIG mode: profile and first memory slice.
_MIG_INSTANCES = {
    mig_profiles.A100: [("3g.20gb", 4), ("2g.10gb", 0), ("1g.5gb", 2), ("1g.5gb", 3)],
    mig_profiles.A30: [("2g.12gb", 0), ("1g.6gb", 2), ("1g.6gb", 3)],
    mig_profiles.H100: [("3g.40gb", 4), ("2g.20gb", 0), ("1g.10gb", 2), ("1g.10gb", 3)],
}


def make_gpus(model: Gpu, count: int) -> list[Gpu]:
    """Index, minor and UUID order all differ, so that code which confuses them fails."""
    return [
        replace(
            model,
            uuid=uuid,
            minor=(index + 1) % count,
            pci_bus=0x07 + 7 * index,
            numa_node=2 * index // count,
        )
        for index, uuid in enumerate(new_uuids(count))
    ]


def new_uuids(count: int) -> list[str]:
    return sorted((f"GPU-{uuid4()}" for _ in range(count)), reverse=True)


def make_mig_devices(gpus: list[Gpu]) -> list[MigDevice]:
    """The preset ones of each GPU in MIG mode. They report no media engines."""
    return [
        replace(mig.new_device(position, gpu, *instance), decoders=0, jpeg_engines=0)
        for position, gpu in enumerate(gpus)
        if gpu.mig_enabled
        for instance in _MIG_INSTANCES[gpu.pci_device_id]
    ]
