"""Finds devices on one node for a pod's claims, by the scheduler's rules.

The scheduler cannot be asked "would it fit if...?", so this answers in its place. Like the
scheduler it tries devices in their order and backtracks. Unlike it, it skips a device that equals
one which has just failed, so that a hundred equal slices cost no more than one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dra_driver.errors import PluginError, quoted
from dra_driver.scheduling import selectors
from dra_driver.scheduling.objects import untolerated
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import Choice, Device, DeviceClaim, DeviceClass, Result
from dra_driver.scheduling.room import Amounts, Room, consumption
from dra_driver.scheduling.selectors import Undecided

MAX_DEVICES_PER_CLAIM = 32
_MAX_STEPS = 20_000


class NoSuchClass(PluginError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no DeviceClass {quoted(name)}.")
        self.name = name


class Pick(NamedTuple):
    claim: int
    """Its place among the claims that were asked for."""
    request: str
    subrequest: str
    device: Device
    amounts: Amounts


class Allocator:
    """Its methods raise NoSuchClass, SelectorError or Undecided."""

    def __init__(self, pool: Pool, classes: Mapping[str, DeviceClass]) -> None:
        self.pool, self._classes = pool, classes
        self._verdicts: dict[tuple[str, int, int], bool] = {}

    def allocate(self, claims: Sequence[DeviceClaim], held: Iterable[Result]) -> list[Pick] | None:
        """None if they do not all fit beside the devices that others hold."""
        search = _Search(self, claims, Room(self.pool, held))
        return search.picks if search.from_request(0) else None

    def selected(self, choice: Choice) -> list[Device]:
        """The devices that the class and the selectors match, free or not."""
        if (device_class := self._classes.get(choice.device_class_name)) is None:
            raise NoSuchClass(choice.device_class_name)
        expressions = [s.cel.expression for s in device_class.spec.selectors + choice.selectors]
        devices = self.pool.devices.values()
        return [each for each in devices if all(self._matches(e, each) for e in expressions)]

    def _matches(self, expression: str, device: Device) -> bool:
        key = expression, id(device.attributes), id(device.capacity)  # Equal ones are shared.
        if key not in self._verdicts:
            self._verdicts[key] = selectors.matches(expression, device)
        return self._verdicts[key]


class _Search:
    def __init__(self, allocator: Allocator, claims: Sequence[DeviceClaim], room: Room) -> None:
        self.picks: list[Pick] = []
        self._claims, self._room, self._steps = claims, room, 0
        self._requests = [
            [
                (choice, list(_options(number, request.name, choice, allocator)))
                for choice in request.choices
            ]
            for number, claim in enumerate(claims)
            for request in claim.requests
        ]

    def from_request(self, index: int) -> bool:
        if index == len(self._requests):
            return True
        for choice, options in self._requests[index]:
            count = len(options) if choice.allocation_mode == "All" else choice.count
            if 0 < count <= MAX_DEVICES_PER_CLAIM and self._pick(index, choice, options, count):
                return True
        return False

    def _pick(self, index: int, choice: Choice, options: list[Pick], count: int) -> bool:
        if count == 0:
            return self.from_request(index + 1)
        failed: Device | None = None
        for number, pick in enumerate(options[: max(len(options) - count + 1, 0)]):
            if (failed and _are_alike(failed, pick.device)) or not self._is_possible(pick, choice):
                continue
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise Undecided("The claims can be combined in too many ways to try them all.")
            self.picks.append(pick)
            if not choice.admin_access:
                self._room.take(pick.device, pick.amounts)
            if self._pick(index, choice, options[number + 1 :], count - 1):
                return True
            if not choice.admin_access:
                self._room.give_back(pick.device, pick.amounts)
            failed = self.picks.pop().device
        return False

    def _is_possible(self, pick: Pick, choice: Choice) -> bool:
        if untolerated(pick.device.taints, choice.tolerations):
            return False
        if not (choice.admin_access or self._room.has(pick.device, pick.amounts)):
            return False
        earlier = [each for each in self.picks if each.claim == pick.claim]
        return len(earlier) < MAX_DEVICES_PER_CLAIM and self._meets_constraints(pick, earlier)

    def _meets_constraints(self, pick: Pick, earlier: list[Pick]) -> bool:
        for constraint in self._claims[pick.claim].constraints:
            if not _is_among(pick, constraint.requests):
                continue
            name = constraint.match_attribute or constraint.distinct_attribute or ""
            if (value := pick.device.attribute(name)) is None:
                return False
            others = (
                e.device.attribute(name) for e in earlier if _is_among(e, constraint.requests)
            )
            if any((other == value) != bool(constraint.match_attribute) for other in others):
                return False
        return True


def _options(claim: int, request: str, choice: Choice, allocator: Allocator) -> Iterator[Pick]:
    for device in allocator.selected(choice):
        if (amounts := consumption(device, choice.capacity.requests)) is not None:
            yield Pick(claim, request, choice.name, device, amounts)


def _is_among(pick: Pick, requests: list[str]) -> bool:
    names = pick.request, f"{pick.request}/{pick.subrequest}"
    return not requests or any(name in requests for name in names)


def _are_alike(one: Device, other: Device) -> bool:
    return (
        one.attributes is other.attributes
        and one.capacity is other.capacity
        and (one.consumes_counters, one.taints) == (other.consumes_counters, other.taints)
        and not one.allow_multiple_allocations
    )
