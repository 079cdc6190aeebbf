"""A GPU as ResourceSlice devices, under the names that NVIDIA's DRA driver uses."""

import re
from collections.abc import Mapping

from dra_driver.cluster.api import Json
from dra_driver.config import quantity
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.cuts import Cut
from dra_driver.plan.layout import WHOLE, Layout

_MAX_STRING = 64


def describe(
    gpu: Gpu, layout: Layout = WHOLE, engines: Mapping[str, int] | None = None
) -> list[Json]:
    """`engines` are more capacities of a whole GPU."""
    if layout.kind == "slices":
        by_cut = {cut: _slice(gpu, layout, cut) for cut in layout.sizes}
        return [{"name": name, **by_cut[cut]} for name, cut in layout.slices(gpu.name).items()]
    device: Json = {"attributes": _attributes(gpu, layout)}
    if capacity := _capacity(gpu, layout, engines or {}):
        device["capacity"] = capacity
    if layout.kind == "consumable":
        device["allowMultipleAllocations"] = True
    return [{"name": name, **device} for name in layout.device_names(gpu.name)]


def counter_sets(gpu: Gpu, layout: Layout) -> list[Json]:
    """What the GPU has, if its devices overlap."""
    counters = _values(memory=layout.memory_mib * quantity.MIB, shares=layout.max_cuts)
    return [{"name": gpu.name, "counters": counters}] if layout.needs_counters else []


def _slice(gpu: Gpu, layout: Layout, cut: Cut) -> Json:
    device: Json = {"attributes": _attributes(gpu, layout, cut.profile)}
    if capacity := _values(memory=cut.memory_mib * quantity.MIB, compute=cut.compute):
        device["capacity"] = capacity
    if layout.needs_counters:
        counters = _values(memory=cut.cost_mib * quantity.MIB, shares=1)
        device["consumesCounters"] = [{"counterSet": gpu.name, "counters": counters}]
    return device


def _values(**amounts: int | None) -> Json:
    return {name: {"value": quantity.show(amount)} for name, amount in amounts.items() if amount}


def _attributes(gpu: Gpu, layout: Layout, profile: str | None = None) -> Json:
    strings = {
        "type": "gpu",
        "uuid": gpu.uuid,
        "productName": gpu.product_name,
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        "addressingMode": gpu.addressing_mode,
        "resource.kubernetes.io/pciBusID": gpu.pci_bus_id,
        "resource.kubernetes.io/pcieRoot": gpu.pcie_root,
    }
    if layout != WHOLE:
        strings |= {"parentUUID": gpu.uuid, "sharing": layout.mode}
    if layout.kind == "slices":
        strings |= {"type": "slice", "profile": profile}
    if gpu.mig:
        strings |= {"type": "mig", "parentUUID": gpu.mig.parent_uuid, "profile": gpu.mig.profile}
    versions = {
        "cudaComputeCapability": gpu.compute_capability,
        "cudaDriverVersion": gpu.cuda_version,
        "driverVersion": tuple(map(int, re.findall(r"\d+", gpu.driver_version))),
    }
    attributes: Json = {
        name: {"string": value[:_MAX_STRING]} for name, value in strings.items() if value
    }
    attributes |= {name: {"version": _semver(parts)} for name, parts in versions.items()}
    attributes["index"] = {"int": gpu.index}  # Older manifests select by it.
    if gpu.numa_node is not None:
        attributes["resource.kubernetes.io/numaNode"] = {"int": gpu.numa_node}
    return attributes


def _capacity(gpu: Gpu, layout: Layout, engines: Mapping[str, int]) -> Json:
    amounts = dict(gpu.mig.capacities if gpu.mig else engines)
    if layout.kind == "consumable":
        # Without a policy, the first consumer would take all of a MIG device's engines.
        return {name: _consumable(n, 0, 0) for name, n in amounts.items() if n} | _amounts(layout)
    if gpu.memory_bytes is not None:
        amounts["memory"] = gpu.memory_bytes
    return {name: {"value": quantity.show(amount)} for name, amount in amounts.items()}


def _amounts(layout: Layout) -> Json:
    memory = layout.memory_mib * quantity.MIB
    if layout.mode == "Counted":
        capacity = {"memory": _consumable(memory, 0, 0, quantity.MIB)}
    else:
        # The API server refuses a default outside the range, so maxShare bounds that too.
        most = layout.max_share_mib * quantity.MIB or memory
        capacity = {
            "memory": _consumable(memory, most, quantity.MIB, quantity.MIB, most),
            "compute": _consumable(100, 0, 0),
        }
    return capacity | ({"shares": _consumable(layout.count, 1, 1)} if layout.count else {})


def _consumable(total: int, default: int, least: int, step: int = 1, most: int = 0) -> Json:
    show, most = quantity.show, most or total
    valid = {"min": show(least), "max": show(most)}
    if least + step <= most:  # The API server refuses a step that leads out of the range.
        valid["step"] = show(step)
    return {"value": show(total), "requestPolicy": {"default": show(default), "validRange": valid}}


def _semver(parts: tuple[int, ...]) -> str:
    return ".".join(map(str, (*parts, 0, 0, 0)[:3]))
