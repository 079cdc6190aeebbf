"""Slices of several sizes on one GPU. Pure.

Each size is published as often as it would fit alone, so the devices overlap. Counters then keep
the scheduler from giving out more than the GPU has, and the GPU is cut as claims arrive.
"""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from dra_driver.config.node_config import MAX_SLICES, multiple_of


class Cut(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """One size of slice."""

    profile: str | None
    memory_mib: int
    cost_mib: int
    """What a slice takes of the GPU, with its own MPS server if it has one."""
    count: int
    compute: int | None = None


def with_multiples(cut: Cut, most: int) -> Iterator[Cut]:
    """A multiple is one device, and so on one GPU. It costs as much as its slices would."""
    yield cut
    for times in range(2, most + 1):
        yield Cut(
            profile=cut.profile and multiple_of(cut.profile, times),
            memory_mib=cut.memory_mib * times,
            cost_mib=cut.cost_mib * times,
            count=cut.count // times,
            compute=cut.compute and min(cut.compute * times, 100),
        )


def within_device_limit(cuts: Sequence[Cut]) -> list[Cut]:
    """The most numerous sizes give way. On 1.34, a GPU with counters must fit one ResourceSlice."""
    fitting = (
        most
        for most in range(MAX_SLICES, 0, -1)
        if sum(min(cut.count, most) for cut in cuts) <= MAX_SLICES
    )
    most = next(fitting, 0)
    return [replace(cut, count=min(cut.count, most)) for cut in cuts if most]


def fixed_mix(cuts: Sequence[Cut], mib: int, most: int = MAX_SLICES) -> list[Cut]:
    """Slices that all fit at once: one of each size in turn, from the smallest, while any fits."""
    counts = dict.fromkeys(sorted(cuts, key=lambda cut: cut.cost_mib), 0)
    for turn in range(MAX_SLICES):
        for cut in counts:
            if turn < cut.count and cut.cost_mib <= mib and sum(counts.values()) < most:
                counts[cut] += 1
                mib -= cut.cost_mib
    return [replace(cut, count=count) for cut, count in counts.items() if count]
