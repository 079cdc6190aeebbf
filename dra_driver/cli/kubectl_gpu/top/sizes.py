"""How much memory a GPU offers, a claim holds of it, and a new claim could get. Pure."""

from dra_driver.cli.kubectl_gpu.gpus import Gpu, Holding
from dra_driver.cli.output import Report
from dra_driver.scheduling import placements
from dra_driver.scheduling.objects import untolerated
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import Device, unqualified
from dra_driver.scheduling.room import Room, amount, consumption

_MEMORY = "memory"


class Fit(Report, frozen=True, omit_defaults=True):
    bytes: int | None
    count: int
    profile: str | None = None
    """Only of a MIG device that is made on demand."""


NOTHING = Fit(0, 0)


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


def largest_fit(gpu: Gpu, room: Room) -> Fit:
    """The largest device or amount that is still to be had, and how many of it are."""
    usable = [each for each in gpu.devices if not untolerated(each.taints, [])]
    if consumable := [each for each in usable if each.allow_multiple_allocations]:
        fits = (_largest_amount(each, room) for each in consumable)
        return max(fits, key=lambda fit: (fit.bytes or 0, fit.count))
    # Stable, so that equals are taken in the scheduler's order.
    usable.sort(key=lambda each: (_size(each) or 0, _multiprocessors(each)), reverse=True)
    taken: list[Device] = []
    for device in usable:
        if taken and _looks(device) != _looks(taken[0]):
            continue
        if room.has(device, {}):
            room.take(device, {})
            taken.append(device)
    for device in taken:
        room.give_back(device, {})
    if not taken:
        return NOTHING
    size, profile = _looks(taken[0])
    return Fit(size, len(taken), profile)


def _looks(device: Device) -> tuple[int | None, str | None]:
    return _size(device), device.text("profile") if placements.is_on_demand(device) else None


def _multiprocessors(device: Device) -> int:
    return amount(found.value) if (found := device.capacity.get("multiprocessors")) else 0


def _largest_amount(device: Device, room: Room) -> Fit:
    size, policy = room.left(device, _MEMORY), device.capacity[_MEMORY].request_policy
    if policy and policy.valid_range and policy.valid_range.max:
        size = min(size, amount(policy.valid_range.max))
    needed = consumption(device, {_MEMORY: str(size)})  # It also takes one of the GPU's shares.
    is_free = needed is not None and room.has(device, needed)
    return Fit(size, 1, _looks(device)[1]) if is_free else NOTHING


def _size(device: Device) -> int | None:
    return amount(capacity.value) if (capacity := device.capacity.get(_MEMORY)) else None
