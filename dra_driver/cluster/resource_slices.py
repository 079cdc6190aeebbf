"""Arranges a node's devices and counters into ResourceSlices, within the API's limits. Pure.

The scheduler takes the first device that fits, so the order of the devices is the placement. Before
Kubernetes 1.36 it visits the ResourceSlices at random. So GPUs that serve the same claims share a
ResourceSlice where they fit one, and where they do not, the order within each is right by itself.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from dra_driver.cluster.api import Json

_MAX_DEVICES = 128
_MAX_DEVICES_WITH_TAINTS_OR_COUNTERS = 64  # From 1.35.
_MAX_COUNTER_SETS = 8  # From 1.35, in a ResourceSlice of their own.
_MAX_COUNTERS, _MAX_CONSUMED_COUNTERS = 32, 1024  # On 1.34, beside their devices.

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Offer:
    """The devices of one GPU or more, with the counter sets that they consume."""

    devices: list[Json]
    counter_sets: list[Json] = field(default_factory=list)
    group: Hashable = None
    """GPUs of one group serve the same claims."""
    is_spread: bool = False


def arrange(offers: Sequence[Offer], counters_apart: bool) -> list[Json]:
    """The `devices` and `sharedCounters` of each ResourceSlice.

    `counters_apart` is the shape of Kubernetes 1.35 and later. For that of 1.34, each GPU that has
    counters must fit one ResourceSlice.
    """
    offers = [offer for offer in offers if offer.devices]
    apart = [each for offer in offers for each in offer.counter_sets] if counters_apart else []
    is_limited = apart or any("taints" in each for offer in offers for each in offer.devices)
    most = _MAX_DEVICES_WITH_TAINTS_OR_COUNTERS if is_limited else _MAX_DEVICES

    groups = defaultdict(list)
    for offer in offers:
        gpu = Offer(offer.devices, [] if counters_apart else offer.counter_sets)
        groups[offer.group, offer.is_spread].append(gpu)
    blocks = [
        block for (_, is_spread), gpus in groups.items() for block in _blocks(gpus, is_spread, most)
    ]
    contents = [
        {"devices": each.devices}
        | ({"sharedCounters": sets} if (sets := each.counter_sets) else {})
        for each in map(_joined, _runs(blocks, most))
    ]
    return contents + [{"sharedCounters": sets} for sets in _pieces(apart, _MAX_COUNTER_SETS)]


def _blocks(gpus: list[Offer], is_spread: bool, most: int) -> Iterator[Offer]:
    """A group's devices in order, in parts that each belong in one ResourceSlice."""
    if is_spread and not any(gpu.counter_sets for gpu in gpus):
        yield from map(Offer, _spread(gpus, most))
        return
    for run in _runs(gpus, most):
        joined = _joined(run)
        if joined.counter_sets:
            devices = _spread(run, _MAX_DEVICES)[0] if is_spread else joined.devices
            yield Offer(devices, joined.counter_sets)
        else:
            yield from map(Offer, _pieces(joined.devices, most))


def _spread(gpus: list[Offer], most: int) -> list[list[Json]]:
    """Every GPU's first device of each profile, then every second one, in lists of at most `most`.

    Each list starts at another GPU, so that pods which get to different lists do not meet.
    """
    turns = [
        (turn, position, device)
        for position, gpu in enumerate(gpus)
        for turn, device in _numbered_by_profile(gpu.devices)
    ]
    turns.sort(key=lambda each: each[:2])
    whole_turns = most if len(turns) <= most else most - most % len(gpus) or most
    pieces = _pieces(turns, whole_turns)
    for number, piece in enumerate(pieces):
        first = number * len(gpus) // len(pieces)
        piece.sort(key=lambda each: (each[0], (each[1] - first) % len(gpus)))
    return [[device for _, _, device in piece] for piece in pieces]


def _numbered_by_profile(devices: list[Json]) -> Iterator[tuple[int, Json]]:
    seen = Counter[str]()
    for device in devices:
        profile = device.get("attributes", {}).get("profile", {}).get("string", "")
        seen[profile] += 1
        yield seen[profile], device


def _fit(offers: list[Offer], most: int) -> bool:
    """Whether one ResourceSlice takes them all."""
    joined = _joined(offers)
    consumed = (each for device in joined.devices for each in device.get("consumesCounters", []))
    return len(joined.devices) <= most and (
        not joined.counter_sets
        or (
            _size(joined.counter_sets) <= _MAX_COUNTERS
            and _size(consumed) <= _MAX_CONSUMED_COUNTERS
        )
    )


def _size(counter_sets: Iterable[Json]) -> int:
    return sum(len(each["counters"]) for each in counter_sets)


def _joined(offers: list[Offer]) -> Offer:
    return Offer(
        [device for offer in offers for device in offer.devices],
        [each for offer in offers for each in offer.counter_sets],
    )


def _runs(offers: list[Offer], most: int) -> list[list[Offer]]:
    """In order, each as long as fits a ResourceSlice. An offer that is too large stays alone."""
    runs: list[list[Offer]] = []
    for offer in offers:
        if runs and _fit([*runs[-1], offer], most):
            runs[-1].append(offer)
        else:
            runs.append([offer])
    return runs


def _pieces(items: list[_Item], size: int) -> list[list[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
