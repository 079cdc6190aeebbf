"""The devices of a GPU whose MIG devices are made on demand, and which of them exclude each other.

Such a GPU has a device for each profile and placement, and may have one for all of it. Each
consumes the counters of the memory slices under it, so where a claim lies decides what else fits.
"""

from collections import defaultdict
from collections.abc import Iterable

from dra_driver.plan import device_names
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import MEMORY_SLICE, Device, ResourceClaim
from dra_driver.scheduling.room import Room, counter_uses


def is_on_demand(device: Device) -> bool:
    """Whether it is a MIG device that exists only while a claim has it."""
    return device.text("type") == "mig" and not device.text("uuid")


def is_offered_on_demand(name: str, pool: Pool) -> bool:
    """Also while it is withdrawn. An instance that was made by hand has no counters under it."""
    if device := pool.devices.get(name):
        return is_on_demand(device)
    parsed, start = device_names.parse(name), name.rpartition("-")[2]
    counter = f"{parsed.parent}-counter-set", MEMORY_SLICE + start
    return parsed.type == "mig" and bool(pool.counters.get(counter))


def is_placed(device: Device) -> bool:
    """Whether it takes certain memory slices of its GPU, as the whole GPU does too."""
    return not device.allow_multiple_allocations and bool(device.memory_slices)


def most_together(devices: Iterable[Device], room: Room) -> int:
    """An upper bound. No two start at one memory slice, or share an engine that there is one of."""
    by_gpu = defaultdict(list)
    for device in devices:
        by_gpu[device.consumes_counters[0].counter_set].append(dict(counter_uses(device)))
    most = 0
    for uses in by_gpu.values():
        starts = {min(name for _, name in use if name.startswith(MEMORY_SLICE)) for use in uses}
        least = {counter: min(use.get(counter, 0) for use in uses) for counter in uses[0]}
        most += min([len(starts), *(room.counter(key) // n for key, n in least.items() if n)])
    return most


class Overlaps:
    def __init__(self, pool: Pool, claims: Iterable[ResourceClaim]) -> None:
        self._left_beside = defaultdict[tuple[str, str], list[tuple[int, str]]](list)
        for claim in claims:
            for device in filter(None, (pool.devices.get(each.device) for each in claim.held)):
                for counter, used in counter_uses(device):
                    left = pool.counters.get(counter, 0) - used
                    self._left_beside[counter].append((left, claim.key))

    def claims_against(self, device: Device) -> set[str]:
        """The keys of those that each rule it out: they have its memory slices, or its engine."""
        return {
            claim
            for counter, needed in counter_uses(device)
            for left, claim in self._left_beside.get(counter, ())
            if needed > left
        }
