"""Reads the config file of NVIDIA's device plugin, with the fields that apply to this driver."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from dra_driver.config.findings import FieldPath, Finding, spell
from dra_driver.config.mig_strategy import Given
from dra_driver.config.node_config import Mode, NodeConfig, Profile, with_profiles
from dra_driver.config.strict import decode, is_typo_of
from dra_driver.errors import quoted

_GPU = "nvidia.com/gpu"
_GPU_NAMES = (_GPU, "gpu")
# The chart names this profile's DeviceClass after it.
_PROFILE = "shared"
# Each is a device in a ResourceSlice, which the scheduler looks at for every pod.
_MAX_REPLICAS = 1024
# It is in no struct, as no value of it is an error. config_file.py reads it.
MIG_STRATEGY = ("flags", "migStrategy")
_KEYS = (
    *("version", "flags", "nvidiaDriverRoot", "migStrategy"),
    *("sharing", "mps", "timeSlicing", "resources", "renameByDefault"),
)


class _Lenient(msgspec.Struct, rename="camel", frozen=True):
    pass


class _Resource(_Lenient, frozen=True):
    name: str
    replicas: Annotated[int, msgspec.Meta(ge=1, le=_MAX_REPLICAS)]


class _Replicated(_Lenient, frozen=True):
    resources: list[_Resource] | None = None
    rename_by_default: bool = False


class _Sharing(_Lenient, frozen=True):
    mps: _Replicated | None = None
    time_slicing: _Replicated | None = None


class _Flags(_Lenient, frozen=True):
    nvidia_driver_root: str | None = None


class DevicePluginConfig(_Lenient, frozen=True):
    version: Literal["v1", ""] | None = None  # The device plugin defaults to v1.
    flags: _Flags | None = None
    sharing: _Sharing | None = None


class OperatorConfig(NamedTuple):
    node: NodeConfig
    driver_root: str | None = None
    findings: Sequence[Finding] = ()
    """None of them is an error."""
    mig_strategy: Given | None = None

    @property
    def warnings(self) -> list[Finding]:
        return [each for each in self.findings if each.type == "Warning"]

    @property
    def ignored_keys(self) -> list[str]:
        return [spell(each.path) for each in self.findings if each.type == "Ignored"]


def decode_device_plugin_config(document: object) -> OperatorConfig:
    file = decode(document, DevicePluginConfig, _errors)
    unread = _unread_keys(document, msgspec.to_builtins(file), ())
    ignored = [path for path in unread if path != MIG_STRATEGY]
    findings = [warning for path in ignored for warning in _about_unread(path)]
    profiles = []
    for path, resource, mode, renamed in _resources(file):
        if resource.name in _GPU_NAMES:
            profiles.append(_profile(resource.replicas, mode, renamed))
            continue
        ignored.append(path)
        if is_typo_of(resource.name, _GPU):
            cause = f"is for {quoted(resource.name, 80)}, and is ignored."
            findings.append(Finding(path, cause, f"Did you mean {_GPU}?", "Warning"))
    cause = "does not apply to this driver, and is ignored."
    findings += [Finding(path, cause, type="Ignored") for path in ignored]
    root = file.flags.nvidia_driver_root if file.flags else None
    return OperatorConfig(with_profiles(*profiles), root, findings)


def _resources(file: DevicePluginConfig) -> Iterator[tuple[FieldPath, _Resource, Mode, bool]]:
    sharing = file.sharing or _Sharing()
    for key, section in (("mps", sharing.mps), ("timeSlicing", sharing.time_slicing)):
        mode: Mode = "Pooled" if key == "mps" else "TimeSliced"
        if section and section.resources:
            for number, each in enumerate(section.resources):
                yield ("sharing", key, "resources", number), each, mode, section.rename_by_default


def _errors(file: DevicePluginConfig) -> Iterator[Finding]:
    if sum(resource.name in _GPU_NAMES for _, resource, _, _ in _resources(file)) > 1:
        yield Finding(("sharing",), f"names {_GPU} more than once.", "Keep one entry.")
    root = file.flags.nvidia_driver_root if file.flags else None
    if root and (not root.startswith("/") or "\0" in root):
        yield Finding(("flags", "nvidiaDriverRoot"), "must be an absolute path.")


def _profile(replicas: int, mode: Mode, renamed: bool) -> Profile:
    return Profile(
        name=_PROFILE,
        count=replicas,
        # The device plugin gives each MPS replica its part of the threads, too.
        compute=max(100 // replicas, 1) if mode == "Pooled" else None,
        mode=mode,
        # The device plugin spreads. A pool's slices are packed, as a request reaches only one pool.
        placement="Spread" if mode == "TimeSliced" else "Pack",
        resource_name=f"{_GPU}.shared" if renamed else _GPU,
    )


def _about_unread(path: FieldPath) -> Iterator[Finding]:
    """Most unread keys matter only to the device plugin. Warn of those that look like mistakes."""
    if meant := next((key for key in _KEYS if is_typo_of(path[-1], key)), None):
        fix = f"Did you mean {meant}?"
        yield Finding(path, "is an unknown field, and is ignored.", fix, "Warning")
    elif path[-1] in _KEYS and path != ("resources",):
        fix = "Check its indentation."
        yield Finding(path, "is in the wrong place, and is ignored.", fix, "Warning")


def _unread_keys(given: object, read: object, path: FieldPath) -> Iterator[FieldPath]:
    if isinstance(given, dict) and isinstance(read, dict):
        for key, value in given.items():
            inner = (*path, str(key))
            yield from _unread_keys(value, read[key], inner) if key in read else [inner]
    elif isinstance(given, list) and isinstance(read, list):
        for number, pair in enumerate(zip(given, read, strict=True)):
            yield from _unread_keys(*pair, (*path, number))
