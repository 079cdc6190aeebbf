"""How much memory a GPU offers, a claim holds of it, and a new claim could get. Pure."""

from dra_driver.cli.kubectl_gpu.gpus import Gpu, Holding
from dra_driver.scheduling.objects import untolerated
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import Device, unqualified
from dra_driver.scheduling.room import Room, amount, consumption

_MEMORY = "memory"


def offered(gpu: Gpu, pool: Pool | None) -> int | None:
    """None for a GPU that does not report its memory."""
    if not (pool and gpu.devices):
        return 0
    if not (sizes := [size for device in gpu.devices if (size := _size(device)) is not None]):
        return None
    # Devices that consume one counter overlap.
    counters = {(use.counter_set, _MEMORY) for d in gpu.devices for use in d.consumes_counters}
    shared = sum(pool.counters.get(key, 0) for key in counters)
    return max(*sizes, min(sum(sizes), shared)) if shared else sum(sizes)


def allocated(holding: Holding, pool: Pool | None) -> int | None:
    if holding.result.admin_access:
        return 0
    for name, consumed in holding.result.consumed_capacity.items():
        if unqualified(name) == _MEMORY:
            return amount(consumed)
    device = pool and pool.devices.get(holding.result.device)
    return _size(device) if device else holding.reported_bytes(_MEMORY)


def largest_fit(gpu: Gpu, room: Room) -> tuple[int | None, int]:
    """The size of the largest device or amount that is still to be had, and how many of it are."""
    usable = [each for each in gpu.devices if not untolerated(each.taints, [])]
    if consumable := [each for each in usable if each.allow_multiple_allocations]:
        return _largest_amount(consumable[0], room)
    if not (free := [each for each in usable if room.has(each, {})]):
        return 0, 0
    size, taken = _size(max(free, key=lambda each: _size(each) or 0)), []
    for device in free:
        if _size(device) == size and room.has(device, {}):
            room.take(device, {})
            taken.append(device)
    for device in taken:
        room.give_back(device, {})
    return size, len(taken)


def _largest_amount(device: Device, room: Room) -> tuple[int, int]:
    size, policy = room.left(device, _MEMORY), device.capacity[_MEMORY].request_policy
    if policy and policy.valid_range and policy.valid_range.max:
        size = min(size, amount(policy.valid_range.max))
    needed = consumption(device, {_MEMORY: str(size)})  # It also takes one of the GPU's shares.
    return (size, 1) if needed is not None and room.has(device, needed) else (0, 0)


def _size(device: Device) -> int | None:
    return amount(capacity.value) if (capacity := device.capacity.get(_MEMORY)) else None
