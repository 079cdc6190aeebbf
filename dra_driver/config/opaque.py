"""The opaque config kinds of claims and classes: NVIDIA's, with the same fields, and ours.

As in NVIDIA's driver, every config of a claim is decoded, but only those that apply are checked.
The admission policy is made from these types and constants (hack/admission.py).
"""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from dra_driver.config import quantity, strict
from dra_driver.config.findings import FieldPath, Finding, spell
from dra_driver.config.strict import InvalidFields, Strict, choose_from, doc, errors_of
from dra_driver.errors import quoted
from dra_driver.gpus import intervals

DRIVER_NAME = "gpu.nvidia.com"
API_VERSION = "resource.nvidia.com/v1beta1"
OUR_API_VERSION = "dra-driver/v1"
MPS = "MPS"
TIME_SLICING = "TimeSlicing"
STRATEGIES = {MPS: "timeSlicingConfig", TIME_SLICING: "mpsConfig"}
"""Each with the field that does not go with it."""
STRATEGY_PATH = ("sharing", "strategy")
INTERVAL_PATH = ("sharing", "timeSlicingConfig", "interval")
THREADS_PATH = ("sharing", "mpsConfig", "defaultActiveThreadPercentage")
MEMORY_PATH = ("sharing", "mpsConfig", "defaultPinnedDeviceMemoryLimit")
PER_DEVICE_PATH = ("sharing", "mpsConfig", "defaultPerDevicePinnedMemoryLimit")
MEMORY_FIELD, PER_DEVICE_FIELD = spell(MEMORY_PATH), spell(PER_DEVICE_PATH)
NOT_A_MAPPING = Finding(("parameters",), "must be a mapping with apiVersion and kind.")
USE_A_PERCENTAGE = "Use a percentage from 1 to 100."
UNSUPPORTED = {
    "VfioDeviceConfig": Finding(
        ("kind",),
        "VfioDeviceConfig asks for VFIO passthrough, which this driver does not offer.",
        "Remove it, or use NVIDIA's DRA driver on the nodes that run VMs.",
    )
}

MAX_GPU_MIB = 1 << 20
"""No GPU has more memory."""

Quantity = str | int | float
_SIZE = r"^\s*\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[eE][+-]?[0-9]+|[numkMGTPE])?\s*$"
# A quantity in our own kinds. The pattern is for editors: `whole_mib` gives better errors.
Size = Annotated[str, Meta(extra_json_schema={"pattern": _SIZE})] | int | float
Percentage = Annotated[int, Meta(ge=1, le=100)]


class MpsConfig(Strict, frozen=True):
    default_active_thread_percentage: Annotated[int | None, doc("1 to 100; 0 is unset.")] = None
    default_pinned_device_memory_limit: Annotated[Quantity | None, doc("On each GPU.")] = None
    default_per_device_pinned_memory_limit: Annotated[
        dict[str, Quantity] | None, doc("By GPU. Overrides the limit above.")
    ] = None
    multi_user: Annotated[bool | None, doc("Lets different uids run at once.")] = None


class TimeSlicingConfig(Strict, frozen=True):
    interval: Annotated[str | None, doc("`Default`, `Short`, `Medium` or `Long`.")] = None


class MigSharing(Strict, frozen=True):
    strategy: Annotated[str | None, doc("`MPS` or `TimeSlicing`. Required.")] = None
    mps_config: MpsConfig | None = None


class GpuSharing(MigSharing, frozen=True):
    time_slicing_config: TimeSlicingConfig | None = None

    @property
    def interval(self) -> str:
        chosen = self.time_slicing_config.interval if self.time_slicing_config else None
        return intervals.DEFAULT if chosen is None else chosen


class _Kind(Strict, frozen=True):
    api_version: str
    kind: str


class GpuConfig(_Kind, frozen=True):
    sharing: GpuSharing | None = None


class MigDeviceConfig(_Kind, frozen=True):
    sharing: MigSharing | None = None


class MpsOptions(Strict, frozen=True):
    """What GpuConfig cannot say. It is a kind of its own, so that GpuConfig stays portable."""

    api_version: Literal["dra-driver/v1"]
    kind: Literal["MpsOptions"]
    shm_size: Annotated[Size | None, doc("The size of /dev/shm, up to maxShmSize.")] = None
    max_memory: Annotated[Size | None, doc("A ceiling on memory, for each GPU.")] = None
    max_thread_percentage: Annotated[Percentage | None, doc("A ceiling on threads.")] = None
    burst_memory: Annotated[Size | None, doc("In Burst mode, borrow up to this in all.")] = None


Config = GpuConfig | MigDeviceConfig | MpsOptions
KINDS: dict[str, tuple[str, type[Config]]] = {
    "GpuConfig": (API_VERSION, GpuConfig),
    "MigDeviceConfig": (API_VERSION, MigDeviceConfig),
    "MpsOptions": (OUR_API_VERSION, MpsOptions),
}


def decode_config(parameters: object, rules: strict.Rules[Config] = lambda _: ()) -> Config:
    if not isinstance(parameters, dict):
        raise InvalidFields(NOT_A_MAPPING)
    version, kind = parameters.get("apiVersion"), parameters.get("kind")
    if isinstance(kind, str) and kind in UNSUPPORTED:
        raise InvalidFields(UNSUPPORTED[kind])
    if not isinstance(kind, str) or kind not in KINDS:
        error = Finding(("kind",), f"{_is(kind)}.", choose_from(kind, KINDS))
        corrected = {"kind": meant} if (meant := strict.nearest(kind, KINDS)) else None
    elif version != (expected := KINDS[kind][0]):
        error = Finding(("apiVersion",), f"{_is(version)}.", f"Use {expected}.")
        corrected = {"apiVersion": expected}
    else:
        return strict.decode(parameters, KINDS[kind][1], rules)
    others = errors_of(decode_config, parameters | corrected, rules) if corrected else ()
    raise InvalidFields(error, *others)


def check_parameters(parameters: object) -> tuple[Finding, ...]:
    """The errors that do not depend on which GPU the claim gets."""
    return errors_of(decode_config, parameters, _errors)


def sharing_of(config: Config) -> GpuSharing | None:
    """Raises InvalidFields if it is invalid."""
    if sharing := _sharing(config):
        strict.raise_any(_sharing_errors(sharing))
    return sharing


def _sharing(config: Config) -> GpuSharing | None:
    """Time-slicing a MIG device is accepted and does nothing, as in NVIDIA's driver."""
    sharing = None if isinstance(config, MpsOptions) else config.sharing
    if sharing is None or isinstance(sharing, GpuSharing):
        return sharing
    is_sliced = sharing.strategy == TIME_SLICING
    return None if is_sliced else GpuSharing(sharing.strategy, sharing.mps_config)


def _errors(config: Config) -> Iterator[Finding]:
    if isinstance(config, MpsOptions):
        yield from errors_of(optional_mib, ("shmSize",), config.shm_size)
        yield from errors_of(optional_mib, ("maxMemory",), config.max_memory)
        yield from errors_of(optional_mib, ("burstMemory",), config.burst_memory)
    elif config.sharing and (mps := config.sharing.mps_config):
        if mps.default_pinned_device_memory_limit is not None:
            yield from errors_of(gpu_mib, MEMORY_PATH, mps.default_pinned_device_memory_limit)
        for key, limit in (mps.default_per_device_pinned_memory_limit or {}).items():
            yield from errors_of(gpu_mib, (*PER_DEVICE_PATH, key), limit)
    if sharing := _sharing(config):
        yield from _sharing_errors(sharing)
    elif isinstance(config, MigDeviceConfig) and config.sharing:
        yield from _thread_errors(config.sharing)


def _sharing_errors(sharing: GpuSharing) -> Iterator[Finding]:
    strategy, interval = sharing.strategy, sharing.interval
    if strategy not in STRATEGIES:
        yield Finding(STRATEGY_PATH, f"{_is(strategy)}.", choose_from(strategy, STRATEGIES))
    elif (sharing.time_slicing_config if strategy == MPS else sharing.mps_config) is not None:
        path, fix = ("sharing", STRATEGIES[strategy]), "Remove it or change the strategy."
        yield Finding(path, f"does not go with strategy {strategy}.", fix)
    if interval not in intervals.INTERVALS:
        fix = choose_from(interval, intervals.INTERVALS)
        yield Finding(INTERVAL_PATH, f"{_is(interval)}.", fix)
    yield from _thread_errors(sharing)


def _thread_errors(sharing: MigSharing) -> Iterator[Finding]:
    percentage = (sharing.mps_config or MpsConfig()).default_active_thread_percentage
    if percentage is not None and not 0 <= percentage <= 100:
        yield Finding(THREADS_PATH, f"{_is(percentage)}.", USE_A_PERCENTAGE)


def optional_mib(path: FieldPath, value: Quantity | None) -> int | None:
    return None if value is None else whole_mib(path, value)


def whole_mib(path: FieldPath, value: Quantity, least: int = 1) -> int:
    try:
        mib = quantity.parse(value) // quantity.MIB
    except ValueError as hint:
        cause = f"{_is(value)}, which is not a quantity."
        raise InvalidFields(Finding(path, cause, f"{hint}.")) from None
    if mib < least:
        cause = f"{_is(value)}, which is less than the least allowed, {least}Mi."
        raise InvalidFields(Finding(path, cause, advice_on_unit(value)))
    return mib


def gpu_mib(path: FieldPath, value: Quantity, least: int = 1) -> int:
    """An amount that must fit on one GPU."""
    if (mib := whole_mib(path, value, least)) > MAX_GPU_MIB:
        cause = f"{_is(value)}, which is larger than any GPU."
        raise InvalidFields(Finding(path, cause, "Write it like 10Gi or 512Mi."))
    return mib


def advice_on_unit(too_small: Quantity) -> str:
    text = str(too_small).strip()
    if not (match := re.fullmatch(r"([1-9][\d.]*|0\.\d+)(m?)", text)):
        return "Write it like 10Gi or 512Mi."
    if match[2]:
        return f"The unit m is a thousandth of a byte: write {match[1]}Mi."
    larger = f" or {text}Gi" if float(text) < 1024 else ""
    return f"Without a unit it counts bytes: write {text}Mi{larger}."


def _is(value: object) -> str:
    return "is missing" if value is None else f"is {quoted(value, 80)}"
