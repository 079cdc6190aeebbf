"""How one GPU is offered: whole, in slices, or in any amount. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from dra_driver.config.node_config import MAX_SLICES, NodeConfig, Profile
from dra_driver.config.quantity import MIB
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.cuts import Cut, fixed_mix, with_multiples, within_device_limit

DISABLED, MEMORY, UNLIMITED = "disabled", "memory", "unlimited"


class Layout(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Records store it, so that a GPU keeps its layout for as long as it is in use."""

    kind: Literal["whole", "slices", "consumable", "excluded"] = "whole"
    mode: Literal["Isolated", "Pooled", "Counted"] = "Isolated"
    memory_mib: int = 0
    """Of a slice, or of all that can be consumed or cut."""
    count: int = 0
    """Of slices, or of consumers. 0 is any number."""
    compute: int | None = None
    max_share_mib: int = 0
    multi_user: bool = False
    profile: str | None = None
    cuts: tuple[Cut, ...] = ()
    """Slices of several sizes. `count` is then 0, so a release that lacks this publishes none."""
    max_cuts: int = 0
    """How many of those can be had at once."""

    @property
    def sizes(self) -> tuple[Cut, ...]:
        only = Cut(self.profile, self.memory_mib, self.memory_mib, self.count, self.compute)
        return self.cuts or ((only,) if self.kind == "slices" else ())

    @property
    def max_shares(self) -> int:
        return self.max_cuts or self.count

    @property
    def needs_counters(self) -> bool:
        """Whether its devices overlap."""
        return not self.holds([cut for cut in self.cuts for _ in range(cut.count)])

    def holds(self, cuts: Sequence[Cut]) -> bool:
        return len(cuts) <= self.max_cuts and sum(cut.cost_mib for cut in cuts) <= self.memory_mib

    def slices(self, gpu_name: str) -> dict[str, Cut]:
        """By device name. With the size in it, no config can give a name a new meaning."""
        numbers, slices = Counter[int](), {}
        for cut in self.sizes:
            for _ in range(cut.count):
                slices[f"{gpu_name}-slice-{cut.memory_mib}mi-{numbers[cut.memory_mib]}"] = cut
                numbers[cut.memory_mib] += 1
        return slices

    def device_names(self, gpu_name: str) -> list[str]:
        return [gpu_name] if self.kind in ("whole", "consumable") else list(self.slices(gpu_name))


WHOLE = Layout()


def layout_for(
    gpu: Gpu, profile: Profile, config: NodeConfig, consumable: str, lacks_counters: bool = False
) -> Layout:
    """`consumable` is the value of --consumable-shares. Raises if the profile does not fit."""
    if profile.mode == "Excluded":
        return Layout("excluded")
    if profile.sizes or (profile.keep_together and not lacks_counters):
        return _several_sizes(gpu, profile, config, lacks_counters)
    if profile.is_sliced:
        return _slices(gpu, profile, config)
    if consumable == DISABLED or gpu.memory_bytes is None:
        return WHOLE
    if consumable != MEMORY:
        count = 0 if consumable == UNLIMITED else int(consumable)
        return Layout("consumable", "Counted", gpu.memory_bytes // MIB, count)
    count = config.max_shares_per_gpu
    offered = _offered(gpu, profile, config, count)
    return _layout("consumable", gpu, profile, offered, count, offered)


def unused_memory_warning(gpu: Gpu, profile: Profile, config: NodeConfig) -> str | None:
    """If the GPU is cut into fewer devices than it has room for, or than the profile asks."""
    if profile.needs_counters:
        cuts = _cuts(gpu, profile, config, profile.keep_together or 1)
        if not profile.sizes and len(cuts) < (profile.keep_together or 0):
            return (
                f"a request can have at most {len(cuts)} slices of {gpu.name}, so a larger limit "
                "stays Pending there. Lower keepTogether, unless other GPUs have more room."
            )
        if (count := sum(cut.count for cut in cuts)) <= MAX_SLICES:
            return None
        most = max(cut.count for cut in within_device_limit(cuts))
        return (
            f"{gpu.name} would have {count} devices and may have {MAX_SLICES}, so it offers at "
            f"most {most} slices of one size. Use larger or fewer sizes, or lower keepTogether."
        )
    size, more = profile.size_mib, MAX_SLICES + 1
    if not size or more * size > _offered(gpu, profile, config, more):
        return None
    unused = _offered(gpu, profile, config, MAX_SLICES) - MAX_SLICES * size
    return (
        f"{gpu.name} gets {MAX_SLICES} slices of {size}Mi, the most that a GPU may have, so "
        f"{unused}Mi of it are not offered. Raise size."
    )


def _several_sizes(gpu: Gpu, profile: Profile, config: NodeConfig, lacks_counters: bool) -> Layout:
    total = _offered(gpu, profile, config, 0)
    multiples = None if lacks_counters else profile.keep_together
    if not (cuts := within_device_limit(_cuts(gpu, profile, config, multiples or 1))):
        raise PluginError(
            f"{gpu.name} would have more than {MAX_SLICES} sizes of slice.",
            "Use fewer sizes, or lower keepTogether.",
        )
    if lacks_counters:
        cuts = fixed_mix(cuts, total)
    return Layout(
        kind="slices",
        mode="Pooled" if profile.mode == "Pooled" else "Isolated",
        memory_mib=total,
        max_share_mib=min(profile.max_share_mib or total, total),
        multi_user=profile.multi_user,
        cuts=tuple(cuts),
        max_cuts=min(sum(cut.count for cut in cuts), total // min(cut.cost_mib for cut in cuts)),
    )


def _cuts(gpu: Gpu, profile: Profile, config: NodeConfig, multiples: int) -> list[Cut]:
    """A size that is too large for this GPU is left out. Raises if all are."""
    server = config.server_allowance_mib if profile.mode == "Isolated" else 0
    by_size = sorted(profile.by_size.values(), key=lambda each: each.size_mib or 0)
    room = _offered(gpu, profile, config, 1)
    fitting = [each for each in by_size if (each.size_mib or 0) <= room] or by_size[:1]
    return [
        cut
        for each in fitting
        for alone in _slices(gpu, each, config).sizes
        for cut in with_multiples(replace(alone, cost_mib=alone.memory_mib + server), multiples)
        if cut.count and cut.memory_mib <= (profile.max_share_mib or room)
    ]


def _slices(gpu: Gpu, profile: Profile, config: NodeConfig) -> Layout:
    if gpu.memory_bytes is None:
        if profile.mode == "TimeSliced" and profile.count:
            return Layout("slices", "Counted", count=profile.count, profile=profile.name)
        raise PluginError(
            f"{gpu.name} ({gpu.product_name}) does not report its memory, so that cannot be "
            "divided.",
            "Use mode TimeSliced with a count, or select other GPUs.",
        )
    if size := profile.size_mib:
        fitting = (
            n for n in range(MAX_SLICES, 0, -1) if n * size <= _offered(gpu, profile, config, n)
        )
        count = next(fitting, 0)
    else:
        count = profile.count or 1
        size = _offered(gpu, profile, config, count) // count
    return _layout("slices", gpu, profile, size, count, size * count)


def _offered(gpu: Gpu, profile: Profile, config: NodeConfig, shares: int) -> int:
    """What is left for tenants when the driver and every MPS server have theirs."""
    servers = {"Isolated": shares, "Pooled": 1}.get(profile.mode, 0)
    usable = ((gpu.memory_bytes or 0) - gpu.reserved_bytes) // MIB
    return usable - servers * config.server_allowance_mib


def _layout(
    kind: Literal["slices", "consumable"],
    gpu: Gpu,
    profile: Profile,
    mib: int,
    count: int,
    total: int,
) -> Layout:
    if mib < 1 or count < 1:
        raise PluginError(
            f"{gpu.name} ({gpu.product_name}) has too little memory for the shares that the "
            "config asks for.",
            "Lower size, count or maxSharesPerGpu, or select other GPUs.",
        )
    if kind == "slices" and (most := profile.max_share_mib or mib) < mib:
        raise PluginError(
            f"A slice of {gpu.name} has {mib}Mi, which is above maxShare ({most}Mi), so no claim "
            "could use it.",
            "Raise maxShare, or make the slices smaller.",
        )
    return Layout(
        kind=kind,
        mode=profile.mode if profile.mode in ("Isolated", "Pooled") else "Counted",
        memory_mib=mib,
        count=count,
        compute=profile.compute,
        max_share_mib=min(profile.max_share_mib or total, total),
        multi_user=profile.multi_user,
        profile=profile.name,
    )
