"""Turns an MPS group's limits into what its daemon is told, for the GPUs that it has now."""

import contextlib
from collections.abc import Mapping, Sequence

from dra_driver.config import quantity
from dra_driver.config.opaque import MEMORY_FIELD, PER_DEVICE_FIELD
from dra_driver.config.strict import InvalidConfig
from dra_driver.errors import quoted
from dra_driver.gpus.gpu import Gpu
from dra_driver.mps.limits import Limits
from dra_driver.plan.model import ClaimPlan, Device, MpsGroup, Share
from dra_driver.plan.precedence import lowest

_VOLTA = (7, 0)
_MIN_SHM_BYTES = 64 << 20  # What a container gets without us.


def gpus_of(plan: ClaimPlan, group: MpsGroup, gpus: Mapping[str, Gpu]) -> list[Gpu]:
    """Sorted by UUID: the order that per-device keys count in, and that the daemon is given."""
    return sorted((gpus[name] for name in plan.gpus_of(group)), key=lambda gpu: gpu.uuid)


def budget_mib(plan: ClaimPlan, group: MpsGroup, gpu: str) -> int | None:
    """What all of the group's processes together may use of a GPU. No config can raise it."""
    sizes = [share.memory_mib for share in _shares(plan, group, gpu) if share.memory_mib]
    return lowest(sum(sizes) or None, group.max_memory_mib)


def burst_mib(plan: ClaimPlan, group: MpsGroup, gpu: str) -> int | None:
    """The same, with what they may borrow."""
    budget = budget_mib(plan, group, gpu)
    return budget and max(budget, group.burst_mib or 0)


def limits_of(plan: ClaimPlan, group: MpsGroup, gpus: Sequence[Gpu]) -> Limits:
    """What each client is held to. Raises InvalidConfig if these GPUs cannot give what it asks."""
    asked = _asked(gpus, group)
    memory_mib, threads = {}, lowest(group.thread_percentage, group.max_thread_percentage)
    for position, gpu in enumerate(gpus):
        if mib := lowest(asked.get(position), burst_mib(plan, group, gpu.name)):
            memory_mib[position] = mib
        # MPS has one percentage for all of a daemon's GPUs.
        compute = sum(share.compute or 0 for share in _shares(plan, group, gpu.name))
        threads = lowest(threads, min(compute, 100) or None)
    return Limits(threads, memory_mib)


def limits_in_force(
    plan: ClaimPlan, device: Device, gpus: Mapping[str, Gpu]
) -> tuple[int | None, int | None]:
    """The MiB and the thread percentage of each process on a device, for reports."""
    with contextlib.suppress(KeyError, InvalidConfig):  # The GPUs are not what they were.
        if group := plan.group_of(device):
            its_gpus = gpus_of(plan, group, gpus)
            limits = limits_of(plan, group, its_gpus)
            return limits.memory_mib.get(its_gpus.index(gpus[device.gpu])), limits.thread_percentage
    return None, None


def daemon_limits(plan: ClaimPlan, group: MpsGroup, gpus: Sequence[Gpu]) -> Limits:
    if group.pooled_request is None:
        return limits_of(plan, group, gpus)
    return Limits(None, {0: plan.layouts[gpus[0].name].max_share_mib})


def shm_bytes(plan: ClaimPlan, group: MpsGroup, gpus: Sequence[Gpu], ram: int, cap: int) -> int:
    """Half of RAM for a whole GPU or a pool, and in proportion for a share."""
    if group.shm_mib:
        return min(group.shm_mib * quantity.MIB, cap)
    shares = [device.share for device in plan.devices_of(group)]
    sizes = [share.memory_mib for share in shares if share and share.memory_mib]
    size = ram // 2
    if group.pooled_request is None and len(sizes) == len(shares) and gpus[0].memory_bytes:
        size = min(size, size * sum(sizes) * quantity.MIB // gpus[0].memory_bytes)
    return min(max(size, _MIN_SHM_BYTES), cap)


def exceeds_its_caps(plan: ClaimPlan, group: MpsGroup, gpus: Sequence[Gpu]) -> bool:
    """Whether the claim's config asks for more than it gets."""
    limits = limits_of(plan, group, gpus)
    return group.thread_percentage not in (None, limits.thread_percentage) or any(
        mib > limits.memory_mib[position] for position, mib in _asked(gpus, group).items()
    )


def _shares(plan: ClaimPlan, group: MpsGroup, gpu: str) -> list[Share]:
    return [each.share for each in plan.devices_of(group) if each.share and each.gpu == gpu]


def _asked(gpus: Sequence[Gpu], group: MpsGroup) -> dict[int, int]:
    overrides = _by_position(gpus, group.memory_mib_by_key)
    memory_mib = {}
    for position, gpu in enumerate(gpus):
        if group.multi_user and gpu.compute_capability < _VOLTA:
            raise InvalidConfig(
                f"sharing.mpsConfig.multiUser needs compute capability 7.0, and {gpu.name} "
                f"({gpu.product_name}) has {'.'.join(map(str, gpu.compute_capability))}. "
                "Remove multiUser, or select a newer GPU."
            )
        mib = overrides.get(position, group.memory_mib)
        if mib is None:
            continue
        if gpu.memory_bytes is not None and mib * quantity.MIB > gpu.memory_bytes:
            field = PER_DEVICE_FIELD if position in overrides else MEMORY_FIELD
            size = quantity.show(gpu.memory_bytes // quantity.MIB * quantity.MIB)
            raise InvalidConfig(
                f"{field} is {quantity.show(mib * quantity.MIB)}, but {gpu.name} has only {size}. "
                "Lower the limit, or select a larger GPU."
            )
        memory_mib[position] = mib
    return memory_mib


def _by_position(gpus: Sequence[Gpu], by_key: Mapping[str, int]) -> dict[int, int]:
    # A MIG device that is created on demand gets a new UUID each time.
    positions = {"" if gpu.is_dynamic else gpu.uuid: n for n, gpu in enumerate(gpus)}
    by_position: dict[int, int] = {}
    for key, mib in by_key.items():
        is_number = key.isascii() and key.isdecimal() and len(key) < 10
        position = int(key) if is_number else positions.get(key) if key else None
        if position is None or position >= len(gpus):
            valid = ", ".join(
                f'"{number}"' + (f' or "{uuid}"' if uuid else "")
                for uuid, number in positions.items()
            )
            raise InvalidConfig(
                f"{PER_DEVICE_FIELD} has the key {quoted(key, 80)}, which is none of the GPUs "
                f"that this config applies to. Use {valid}. Numbers outlast a change of GPUs."
            )
        if by_position.setdefault(position, mib) != mib:
            raise InvalidConfig(
                f"{PER_DEVICE_FIELD} gives {gpus[position].name} two different limits, by number "
                "and by UUID. Keep one."
            )
    return by_position
