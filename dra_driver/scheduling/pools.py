"""What each node offers. The plugin names its pool after its node."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from msgspec.structs import replace

from dra_driver.config import quantity
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling.resources import Device, DeviceTaintRule, ResourceSlice

_parse = lru_cache(maxsize=4096)(quantity.parse)


@dataclass(frozen=True)
class Pool:
    node: str
    devices: dict[str, Device]
    """By name, in the order in which the scheduler tries them."""
    counters: dict[tuple[str, str], int]
    """By counter set and name."""
    is_complete: bool
    """False while the plugin is replacing its slices."""


def by_node(
    slices: Iterable[ResourceSlice], rules: Sequence[DeviceTaintRule] = ()
) -> dict[str, Pool]:
    grouped = defaultdict(list)
    for each in sorted(slices, key=lambda each: each.metadata.name):
        if each.spec.driver == DRIVER_NAME:
            grouped[each.spec.pool.name].append(each)
    return {node: _pool(node, its_slices, rules) for node, its_slices in grouped.items()}


def _pool(node: str, slices: list[ResourceSlice], rules: Sequence[DeviceTaintRule]) -> Pool:
    generation = max(each.spec.pool.generation for each in slices)
    specs = [each.spec for each in slices if each.spec.pool.generation == generation]
    devices = {each.name: _tainted(each, node, rules) for spec in specs for each in spec.devices}
    counters = {
        (counter_set.name, name): _parse(counter.value)
        for spec in specs
        for counter_set in spec.shared_counters
        for name, counter in counter_set.counters.items()
    }
    for name in _withdrawn_but_for_a_claim(devices.values()) if counters else ():
        del devices[name]
    return Pool(node, devices, counters, len(specs) == specs[0].pool.resource_slice_count)


def _withdrawn_but_for_a_claim(devices: Iterable[Device]) -> list[str]:
    """Without taints, a device on memory slices that is out of service stays while it is held.

    It goes with its claim, so nobody else can have it. Unlike any in service, it overlaps no other.
    """
    slices = {each.name: its for each in devices if (its := each.memory_slices)}
    users = Counter(chain.from_iterable(slices.values()))
    return [name for name, its in slices.items() if all(users[each] == 1 for each in its)]


def _tainted(device: Device, node: str, rules: Sequence[DeviceTaintRule]) -> Device:
    added = [
        rule.spec.taint
        for rule in rules
        if (selector := rule.spec.device_selector)
        and selector.driver in (None, DRIVER_NAME)
        and selector.pool in (None, node)
        and selector.device in (None, device.name)
    ]
    return replace(device, taints=device.taints + added) if added else device
