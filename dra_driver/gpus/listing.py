"""Reads the GPUs from NVML and sysfs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dra_driver.gpus import nvml
from dra_driver.gpus.created import Created, CreatedInstances
from dra_driver.gpus.driver import Driver
from dra_driver.gpus.gpu import PCI_DEVICES, Gpu, MigGpu

Card = Gpu | MigGpu
"""A physical GPU."""


@dataclass(frozen=True)
class _Card:
    gpu: Gpu | None = None
    mig: MigGpu | None = None
    error: str = ""
    is_lost: bool = False


def read_gpus(
    driver: Driver, created: CreatedInstances, before: Mapping[int, Card]
) -> tuple[dict[int, Card], dict[int, str]]:
    """By index, each GPU or else NVML's error. A lost GPU stays as it was, to be tainted."""
    earlier = created.all()
    listed = nvml.call(driver, "list the GPUs", list[_Card], "gpus")
    later = created.all()
    # A lost GPU is known only by its index, and indexes shift when another is removed.
    kept = before if all(index < len(listed) for index in before) else {}
    cards: dict[int, Card] = {}
    errors = {}
    for index, each in enumerate(listed):
        if each.mig:
            uuid = each.mig.uuid
            cards[index] = _completed(each.mig, earlier.get(uuid), later.get(uuid))
        elif each.gpu:
            cards[index] = _with_topology(each.gpu)
        elif each.is_lost and index in kept:
            cards[index] = kept[index]
        else:
            errors[index] = each.error
    return cards, errors


def read_gpu(driver: Driver, created: CreatedInstances, gpu: MigGpu) -> MigGpu:
    earlier = created.read(gpu.uuid)
    found = nvml.call(driver, f"read {gpu.name}", MigGpu, "mig_gpu", gpu.uuid, gpu.whole.index)
    return _completed(found, earlier, created.read(gpu.uuid))


def physical_uuids(driver: Driver) -> list[str | None]:
    """By index. None for a GPU that does not answer."""
    return nvml.call(driver, "count the GPUs", list[str | None], "uuids")


def _completed(gpu: MigGpu, earlier: list[Created] | None, later: list[Created] | None) -> MigGpu:
    """Both lists count, as an instance may have come or gone during the reading."""
    created = (earlier or []) + (later or [])
    instances = [
        replace(each, is_ours=any(entry.is_of(each) for entry in created)) for each in gpu.instances
    ]
    ours = {each.id for each in instances if each.is_ours}
    offered = {each.placement: each for each in gpu.possible}
    # One of ours keeps the name under which it was allocated, whatever NVML calls it.
    existing = [
        replace(
            offered[each.placement],
            uuid=each.uuid,
            gpu_instance=each.gpu_instance,
            compute_instance=each.compute_instance,
        )
        if each.gpu_instance in ours
        else each
        for each in gpu.existing
    ]
    whole, is_changed = _with_topology(gpu.whole), later is not None
    return replace(gpu, whole=whole, instances=instances, existing=existing, is_changed=is_changed)


def _with_topology(gpu: Gpu) -> Gpu:
    if not (bus_id := gpu.pci_bus_id):
        return gpu
    return replace(gpu, pcie_root=_pcie_root(bus_id), numa_node=_numa_node(bus_id))


def _pcie_root(bus_id: str) -> str | None:
    try:
        parts = os.readlink(PCI_DEVICES / bus_id).split("/")
    except OSError:
        return None
    return next((part for part in parts if part.startswith("pci")), None)


def _numa_node(bus_id: str) -> int | None:
    try:
        node = int((PCI_DEVICES / bus_id / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
