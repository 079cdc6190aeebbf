"""Which pods must go together to free places for MIG devices that are made on demand."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.placements import is_placed
from dra_driver.scheduling.resources import Choice, Device, DeviceClaim

Uids = frozenset[str]


class Clearings:
    """Any other device has nobody in its way here, and is left to the allocator."""

    def __init__(
        self,
        wanted: Sequence[DeviceClaim],
        allocator: Allocator,
        in_the_way: Callable[[Device], Uids],
        movable: set[str],
    ) -> None:
        self._ways: list[list[Uids]] = []
        """For each device that is wanted, the sets of pods of which one must go."""
        self._slices_behind = defaultdict[Uids, set[tuple[str, str]]](set)
        self._slices_needed = 0
        for request in (each for claim in wanted for each in claim.requests):
            ways: dict[Uids, None] = {}
            for device in (d for choice in request.choices for d in allocator.selected(choice)):
                if (way := in_the_way(device) if is_placed(device) else Uids()) <= movable:
                    ways[way] = None
                    self._slices_behind[way].update(device.memory_slices)
            most = max(
                len(ways) if c.allocation_mode == "All" else c.count for c in request.choices
            )
            self._ways += [list(ways)] * (min(most, len(ways)) or 1)
            self._slices_needed += min(_least(c, allocator.selected(c)) for c in request.choices)
        # Those that take the most pods rule out the most.
        self._ways.sort(key=lambda ways: -min(map(len, ways), default=math.inf))

    @property
    def placement_count(self) -> int:
        return max((sum(map(bool, each)) for each in self._ways), default=0)

    def up_to(self, size: int) -> list[Uids]:
        """For each choice of placements, all in their way. The placements may overlap."""
        found = [Uids()]
        for ways in self._ways:
            joined = (earlier | way for earlier in found for way in ways)
            found = list(dict.fromkeys(each for each in joined if len(each) <= size))
        return found

    def may_do(self, victims: Uids) -> bool:
        """Whether enough memory slices come free. It is far quicker than the allocator."""
        freed = (slices for way, slices in self._slices_behind.items() if way <= victims)
        return len(set().union(*freed)) >= self._slices_needed


def _least(choice: Choice, devices: Iterable[Device]) -> int:
    sizes = (len(each.memory_slices) if is_placed(each) else 0 for each in devices)
    return min(sizes, default=0) * max(choice.count, 1)
