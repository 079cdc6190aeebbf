"""What is left of a node's devices, their capacities and their counters."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from dra_driver.config import quantity
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import Capacity, Device, Result, unqualified

Amounts = Mapping[str, int]


@lru_cache(maxsize=4096)
def amount(text: str) -> int:
    return int(quantity.stored(text))


class Room:
    def __init__(self, pool: Pool, held: Iterable[Result]) -> None:
        self._counters = dict(pool.counters)
        self._holders: Counter[str] = Counter()
        self._consumed: Counter[tuple[str, str]] = Counter()
        for result in held:
            device = pool.devices.get(result.device)
            if device and (device.allow_multiple_allocations or not self.is_held(device)):
                self.take(device, consumed_by(result, device))

    def has(self, device: Device, amounts: Amounts) -> bool:
        is_taken = self.is_held(device) and not device.allow_multiple_allocations
        return not is_taken and self.covers(device, amounts)

    def covers(self, device: Device, amounts: Amounts) -> bool:
        """Whether counters and capacities are enough. Admin access needs that too."""
        if (uses := self._counters_for(device)) and (
            any(self._counters.get(key, 0) < used for key, used in uses)
            # One counter that is overdrawn stops every device of the pool that has counters.
            or min(self._counters.values(), default=0) < 0
        ):
            return False
        return all(wanted <= self.left(device, name) for name, wanted in amounts.items())

    def times_covered(self, device: Device, amounts: Amounts) -> float:
        """0.5 if the scarcest counter or capacity has half of what it takes."""
        ratios = [self._counters.get(key, 0) / n for key, n in self._counters_for(device) if n]
        ratios += [self.left(device, name) / n for name, n in amounts.items() if n]
        return max(min(ratios, default=math.inf), 0)

    def is_held(self, device: Device) -> bool:
        return bool(self._holders.get(device.name))

    def counter(self, key: tuple[str, str]) -> int:
        return self._counters.get(key, 0)

    def left(self, device: Device, capacity: str) -> int:
        return amount(device.capacity[capacity].value) - self._consumed[device.name, capacity]

    def take(self, device: Device, amounts: Amounts) -> None:
        self._consume(device, amounts, 1)
        self._holders[device.name] += 1

    def give_back(self, device: Device, amounts: Amounts) -> None:
        self._holders[device.name] -= 1
        self._consume(device, amounts, -1)

    def _consume(self, device: Device, amounts: Amounts, sign: int) -> None:
        for key, used in self._counters_for(device):
            self._counters[key] = self._counters.get(key, 0) - sign * used
        for name, used in amounts.items():
            self._consumed[device.name, name] += sign * used

    def _counters_for(self, device: Device) -> list[tuple[tuple[str, str], int]]:
        """What one more holder consumes. Of a device's shares, only the first does."""
        if device.allow_multiple_allocations and self.is_held(device):
            return []
        return counter_uses(device)


def counter_uses(device: Device) -> list[tuple[tuple[str, str], int]]:
    """By counter set and name."""
    return [
        ((use.counter_set, name), amount(counter.value))
        for use in device.consumes_counters
        for name, counter in use.counters.items()
    ]


def consumption(device: Device, requests: Mapping[str, str]) -> Amounts | None:
    """What a request consumes of the device's capacities. None if the device can never give it."""
    asked = {unqualified(name): amount(value) for name, value in requests.items()}
    if not asked.keys() <= device.capacity.keys():
        return None
    if not device.allow_multiple_allocations:
        is_enough = all(amount(device.capacity[name].value) >= n for name, n in asked.items())
        return {} if is_enough else None
    amounts = {}
    for name, capacity in device.capacity.items():
        rounded = _rounded(asked.get(name), capacity)
        if rounded is None or rounded > amount(capacity.value):
            return None
        amounts[name] = rounded
    return amounts


def _rounded(asked: int | None, capacity: Capacity) -> int | None:
    policy = capacity.request_policy
    if asked is None:
        return amount(policy.default if policy and policy.default else capacity.value)
    if policy and policy.valid_values:
        return min((n for n in map(amount, policy.valid_values) if n >= asked), default=None)
    if policy and (valid := policy.valid_range):
        least, step = amount(valid.min), amount(valid.step or "1")
        asked = max(asked, least)
        asked += -(asked - least) % step
        return None if valid.max and asked > amount(valid.max) else asked
    return asked


def consumed_by(result: Result, device: Device) -> Amounts:
    if not device.allow_multiple_allocations:
        return {}
    if result.share_id is None:  # It was allocated while the device was offered whole.
        return {name: amount(each.value) for name, each in device.capacity.items()}
    return {unqualified(name): amount(used) for name, used in result.consumed_capacity.items()}
