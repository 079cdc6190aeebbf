"""The counters of a GPU whose MIG devices are created on demand, under NVIDIA's names."""

import re
from collections import Counter

from dra_driver.cluster.api import Json
from dra_driver.cluster.devices import describe
from dra_driver.config import quantity
from dra_driver.gpus.gpu import Gpu, MigGpu, MigInstance
from dra_driver.plan.layout import WHOLE, Layout


def counter_set(gpu: MigGpu) -> Json:
    """What the largest profiles have, less what other people's instances take."""
    left = _total(gpu)
    theirs = {each.placement for each in gpu.instances if not each.is_ours}
    for each in gpu.possible:
        if each.placement in theirs:
            left.subtract(_consumed(each))
    return {"name": _set_name(gpu), "counters": _counters(left)}


def describe_on(gpu: MigGpu, device: Gpu, layout: Layout = WHOLE) -> list[Json]:
    """One of the GPU's devices. The whole GPU consumes everything."""
    if device.mig and not device.mig.is_dynamic:
        return describe(device, layout)
    consumed = _consumed(device.mig) if device.mig else _total(gpu)
    consumes = [{"counterSet": _set_name(gpu), "counters": _counters(consumed)}]
    engines = None if device.mig else _largest_capacities(gpu)
    return [each | {"consumesCounters": consumes} for each in describe(device, layout, engines)]


def _set_name(gpu: MigGpu) -> str:
    return f"{gpu.name}-counter-set"


def _largest_capacities(gpu: MigGpu) -> dict[str, int]:
    names = gpu.possible[0].capacities
    return {name: max(each.capacities[name] for each in gpu.possible) for name in names}


def _total(gpu: MigGpu) -> Counter[str]:
    total = Counter[str]()
    for consumed in map(_consumed, gpu.possible):
        for name, amount in consumed.items():
            total[name] = max(total[name], amount)
    return total


def _consumed(partition: MigInstance) -> Counter[str]:
    amounts = {
        re.sub("(?=[A-Z])", "-", name).lower(): n for name, n in partition.capacities.items()
    }
    slices = {f"memory-slice-{number}": 1 for number in partition.placement.slices}
    return Counter({"memory": partition.memory_mib * quantity.MIB} | amounts | slices)


def _counters(amounts: Counter[str]) -> Json:
    return {name: {"value": quantity.show(max(amount, 0))} for name, amount in amounts.items()}
