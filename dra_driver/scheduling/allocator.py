"""Finds devices on one node for a pod's claims, by the scheduler's rules.

The scheduler cannot be asked "would it fit if...?", so this answers in its place. Like the
scheduler it tries devices in their order and backtracks. Unlike it, it gives up on all devices that
the claims cannot tell from one that has failed, so that a hundred slices cost no more than one.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from dra_driver.errors import PluginError, quoted
from dra_driver.scheduling import placements, selectors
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
        self._selected: dict[tuple[str, ...], list[Device]] = {}

    def allocate(self, claims: Sequence[DeviceClaim], held: Iterable[Result]) -> list[Pick] | None:
        """None if they do not all fit beside the devices that others hold."""
        search = _Search(self, claims, Room(self.pool, held))
        return search.picks if search.run() else None

    def selected(self, choice: Choice) -> list[Device]:
        """The devices that the class and the selectors match, free or not."""
        if (device_class := self._classes.get(choice.device_class_name)) is None:
            raise NoSuchClass(choice.device_class_name)
        every = device_class.spec.selectors + choice.selectors
        return self._matching(tuple(each.cel.expression for each in every))

    def _matching(self, expressions: tuple[str, ...]) -> list[Device]:
        if not expressions:
            return list(self.pool.devices.values())
        if expressions not in self._selected:
            devices = self._matching(expressions[:-1])
            samples = {_looks(each): each for each in reversed(devices)}
            verdicts = {k: selectors.matches(expressions[-1], each) for k, each in samples.items()}
            self._selected[expressions] = [each for each in devices if verdicts[_looks(each)]]
        return self._selected[expressions]


class _Want:
    """One choice of one request, with the devices that would serve it on an empty node."""

    def __init__(self, claim: int, request: str, choice: Choice, selected: list[Device]) -> None:
        self.claim, self.request, self.choice = claim, request, choice
        samples = {_looks(each): each for each in selected}
        by_looks = {k: consumption(each, choice.capacity.requests) for k, each in samples.items()}
        self.devices = [each for each in selected if by_looks[_looks(each)] is not None]
        self.names = {each.name for each in self.devices}
        self._by_looks = by_looks

    def pick(self, device: Device) -> Pick:
        amounts = self._by_looks[_looks(device)] or {}
        return Pick(self.claim, self.request, self.choice.name, device, amounts)


_Option = tuple[Hashable, Device]
"""A device after its kind. Those of one kind can take each other's place in any solution."""


class _Search:
    def __init__(self, allocator: Allocator, claims: Sequence[DeviceClaim], room: Room) -> None:
        self.picks: list[Pick] = []
        self._claims, self._room, self._steps = claims, room, 0
        self._requests = [
            [
                _Want(number, request.name, each, allocator.selected(each))
                for each in request.choices
            ]
            for number, claim in enumerate(claims)
            for request in claim.requests
        ]
        self._wants = [want for wants in self._requests for want in wants]
        self._constrained = [each.attribute for claim in claims for each in claim.constraints]
        self._kinds: dict[str, Hashable] = {}

    def run(self) -> bool:
        # What lacks its counters now lacks them after every pick.
        for want in self._wants:
            untaken = self._untaken(want)
            want.devices = [
                d for d in untaken if not d.consumes_counters or self._room.covers(d, {})
            ]
        # Else all ways to meet the first requests would be tried for a later one that has none.
        is_possible = all(any(want.devices for want in wants) for wants in self._requests)
        return is_possible and self._from_request(0)

    def _from_request(self, index: int) -> bool:
        if index == len(self._requests):
            return True
        for want in self._requests[index]:
            count = len(want.names) if want.choice.allocation_mode == "All" else want.choice.count
            if not 0 < count <= MAX_DEVICES_PER_CLAIM - len(self._picks_of(want.claim)):
                continue
            options = [(self._kind(each), each) for each in self._untaken(want)]
            if self._pick(index, want, options, count):
                return True
        return False

    def _pick(self, index: int, want: _Want, options: list[_Option], count: int) -> bool:
        if count == 0:
            return self._from_request(index + 1)
        sizes = Counter(kind for kind, _ in options)
        most = {kind: self._most(want, each, sizes[kind]) for kind, each in dict(options).items()}
        if count > 1 and self._most_together(dict(options), most) < count:
            return False
        while sum(most.values()) >= count:
            options = [each for each in options if most[each[0]]]
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise Undecided("The claims can be combined in too many ways to try them all.")
            kind, device = options[0]
            self.picks.append(pick := want.pick(device))
            self._room.take(device, pick.amounts)
            if self._pick(index, want, options[1:], count - 1):
                return True
            self._room.give_back(device, self.picks.pop().amounts)
            most[kind] = 0
        return False

    def _untaken(self, want: _Want) -> list[Device]:
        """Admin access may have what others hold, but no device twice in one claim."""
        if want.choice.admin_access:
            own = {each.device.name for each in self._picks_of(want.claim)}
            return [d for d in want.devices if d.allow_multiple_allocations or d.name not in own]
        return [
            d for d in want.devices if d.allow_multiple_allocations or not self._room.is_held(d)
        ]

    def _kind(self, device: Device) -> Hashable:
        if device.allow_multiple_allocations:
            return device.name
        if device.name not in self._kinds:
            self._kinds[device.name] = (
                tuple(device.name in want.names for want in self._wants),
                _encode((device.consumes_counters, device.taints)),
                _encode([device.attribute(name) for name in self._constrained]),
            )
        return self._room.is_held(device), self._kinds[device.name]

    def _most(self, want: _Want, device: Device, listed: int) -> int:
        """An upper bound on how many more of the device's kind can be picked."""
        pick = want.pick(device)
        is_possible = (
            not untolerated(device.taints, want.choice.tolerations)
            and self._meets_constraints(pick)
            and self._room.covers(device, pick.amounts)
        )
        return (
            int(min(listed, self._room.times_covered(device, pick.amounts))) if is_possible else 0
        )

    def _most_together(self, samples: dict[Hashable, Device], most: dict[Hashable, int]) -> int:
        placed = {k: each for k, each in samples.items() if most[k] and placements.is_placed(each)}
        others = sum(number for kind, number in most.items() if kind not in placed)
        return others + placements.most_together(placed.values(), self._room)

    def _meets_constraints(self, pick: Pick) -> bool:
        for constraint in self._claims[pick.claim].constraints:
            if not _is_among(pick, constraint.requests):
                continue
            if (value := pick.device.attribute(constraint.attribute)) is None:
                return False
            earlier = (e for e in self._picks_of(pick.claim) if _is_among(e, constraint.requests))
            others = (each.device.attribute(constraint.attribute) for each in earlier)
            if any((other == value) != bool(constraint.match_attribute) for other in others):
                return False
        return True

    def _picks_of(self, claim: int) -> list[Pick]:
        return [each for each in self.picks if each.claim == claim]


def _is_among(pick: Pick, requests: list[str]) -> bool:
    names = pick.request, f"{pick.request}/{pick.subrequest}"
    return not requests or any(name in requests for name in names)


def _looks(device: Device) -> Hashable:
    """All that a selector sees. Equal devices of a ResourceSlice share these objects."""
    return id(device.attributes), id(device.capacity), device.allow_multiple_allocations


_encode = msgspec.json.Encoder().encode
