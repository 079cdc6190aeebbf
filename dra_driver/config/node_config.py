"""The operator's config file: which GPUs are shared, and how."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from dra_driver.config import opaque, quantity
from dra_driver.config.findings import FieldPath, Finding, under
from dra_driver.config.opaque import Percentage, Size, gpu_mib, optional_mib
from dra_driver.config.strict import InvalidFields, Strict, decode, doc, errors_of
from dra_driver.errors import quoted
from dra_driver.gpus.gpu import Gpu

MAX_SLICES = 128
# The API server's rules for a DeviceClass's extended resource. The chart uses them too.
RESOURCE_NAME = (
    r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
    r"/[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"
)
BAD_RESOURCE_NAME = r"^requests\.|kubernetes\.io/|^[^/]{245}|\s"
_UUID = re.compile(r"(GPU|MIG|MIG-GPU)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(/\d+/\d+)?")

Mode = Literal["Isolated", "Pooled", "TimeSliced", "Excluded"]
Placement = Literal["Pack", "Spread"]
MigMode = Literal["Dynamic", "Static"]
BudgetMode = Literal["Report", "Enforce", "Burst"]
Count = Annotated[int, Meta(ge=1, le=MAX_SLICES)]
Multiple = Annotated[int, Meta(ge=2, le=32)]
Index = Annotated[int, Meta(ge=0)]
ProfileName = Annotated[str, Meta(pattern=r"^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$")]


class Selector(Strict, frozen=True):
    """A GPU must match every field that is given."""

    node_labels: Annotated[dict[str, str], doc("Labels that the node must have.")] = {}
    products: Annotated[list[str], doc("Product names; `*` matches anything.")] = []
    indexes: Annotated[list[Index], doc("GPU indexes, as nvidia-smi shows them.")] = []
    uuids: Annotated[list[str], doc("UUIDs, from `nvidia-smi -L`.")] = []

    def matches(self, gpu: Gpu, node_labels: Mapping[str, str]) -> bool:
        uuids = {gpu.uuid, gpu.physical_uuid}
        return (
            self.node_labels.items() <= node_labels.items()
            and any(fnmatchcase(gpu.product_name, pattern) for pattern in self.products or ["*"])
            and (not self.indexes or gpu.index in self.indexes)
            and (not self.uuids or not uuids.isdisjoint(self.uuids))
        )


class Budgets(Strict, frozen=True):
    """What happens to a claim that goes over its share."""

    mode: Annotated[BudgetMode | None, doc("Unset: the Helm value budgets.mode.")] = None


class SliceSize(Strict, frozen=True):
    """One of several sizes that a GPU is cut into."""

    name: Annotated[ProfileName, doc("Names these slices and their DeviceClass. Required.")]
    size: Annotated[Size, doc("The memory of a slice. Required.")]
    compute: Annotated[Percentage | None, doc("Percent of threads per slice.")] = None
    resource_name: Annotated[str | None, doc("The class's extended resource.")] = None


class Profile(Strict, frozen=True):
    """How some GPUs are offered. Without count, size or sizes they are not cut into slices."""

    name: Annotated[ProfileName | None, doc("Names the slices and their DeviceClass.")] = None
    select: Annotated[Selector, doc("Every given field must match. Unset: all GPUs.")] = Selector()
    count: Annotated[Count | None, doc("Cut each GPU into this many slices.")] = None
    size: Annotated[Size | None, doc("Cut each GPU into slices of this size.")] = None
    sizes: Annotated[list[SliceSize], doc("Cut each GPU into these sizes, as claims arrive.")] = []
    compute: Annotated[Percentage | None, doc("Percent of threads per slice.")] = None
    mode: Annotated[Mode, doc("How the GPU is shared.")] = "Isolated"
    placement: Annotated[Placement, doc("Fill one GPU first, or use all in turn.")] = "Pack"
    keep_together: Annotated[
        Multiple | None, doc("A resource limit gets up to this many slices, all of one GPU.")
    ] = None
    max_share: Annotated[Size | None, doc("The most that a request gets, or bursts to.")] = None
    multi_user: Annotated[bool, doc("Start a pool in multi-user mode.")] = False
    resource_name: Annotated[str | None, doc("The class's extended resource.")] = None
    budgets: Annotated[Budgets, doc("What happens to a claim over its share.")] = Budgets()
    mig: Annotated[
        MigMode | None, doc("Dynamic: create MIG devices on demand. Unset: the gate DynamicMIG.")
    ] = None

    @property
    def is_sliced(self) -> bool:
        return self.count is not None or self.size is not None or bool(self.sizes)

    @property
    def needs_counters(self) -> bool:
        return bool(self.sizes or self.keep_together)

    @property
    def by_size(self) -> dict[FieldPath, "Profile"]:
        """A profile of one size for each of its sizes, by where that is written in this one."""
        return {
            ("sizes", number): replace(self, sizes=[], count=None, **asdict(each))
            for number, each in enumerate(self.sizes)
        } or {(): self}

    @property
    def resource(self) -> str | None:
        return self.name and (self.resource_name or f"nvidia.com/{self.name}")

    @property
    def size_mib(self) -> int | None:
        return None if self.size is None else gpu_mib(("size",), self.size)

    @property
    def max_share_mib(self) -> int | None:
        return optional_mib(("maxShare",), self.max_share)


class NodeConfig(Strict, frozen=True):
    """The plugin's config file."""

    api_version: Literal["dra-driver/v1"]
    kind: Literal["NodeConfig"]
    profiles: Annotated[list[Profile], doc("A GPU gets the first profile that matches.")] = []
    server_allowance: Annotated[Size, doc("GPU memory reserved for each MPS server.")] = "32Mi"
    max_shares_per_gpu: Annotated[Count, doc("Requests per GPU with consumableShares=memory.")] = 48
    max_shm_size: Annotated[Size | None, doc("Caps each /dev/shm. Unset: half of RAM.")] = None

    @property
    def server_allowance_mib(self) -> int:
        return gpu_mib(("serverAllowance",), self.server_allowance, least=0)

    @property
    def max_shm_mib(self) -> int | None:
        return optional_mib(("maxShmSize",), self.max_shm_size)

    @property
    def needs_node_labels(self) -> bool:
        return any(profile.select.node_labels for profile in self.profiles)

    def profile_for(self, gpu: Gpu, node_labels: Mapping[str, str]) -> Profile:
        """MIG devices are slices already, and are not cut again."""
        usable = (each for each in self.profiles if not (gpu.mig and each.is_sliced))
        return next((each for each in usable if each.select.matches(gpu, node_labels)), Profile())


def multiple_of(name: str, times: int) -> str:
    """The profile or resource of several slices as one device. The chart spells it the same."""
    return f"{name}.x{times}"


def with_profiles(*profiles: Profile) -> NodeConfig:
    return NodeConfig("dra-driver/v1", "NodeConfig", list(profiles))


def decode_node_config(document: object) -> NodeConfig:
    return decode(document, NodeConfig, _errors)


def warnings_about(config: NodeConfig) -> Iterator[Finding]:
    """Values that are valid, but probably not what the operator meant."""
    if config.server_allowance_mib == 0 and quantity.parse(config.server_allowance):
        fix = opaque.advice_on_unit(config.server_allowance)
        yield Finding(("serverAllowance",), "is less than 1Mi, and counts as 0.", fix, "Warning")
    for number, profile in enumerate(config.profiles):
        yield from under(("profiles", number), _profile_warnings(profile))


def _profile_warnings(profile: Profile) -> Iterator[Finding]:
    if (profile.max_share_mib or 0) > opaque.MAX_GPU_MIB:
        yield Finding(("maxShare",), "is larger than any GPU, and limits nothing.", type="Warning")
    for uuid in itertools.filterfalse(_UUID.fullmatch, profile.select.uuids):
        cause = f"has {quoted(uuid, 80)}, which is not a UUID and selects nothing."
        yield Finding(("select", "uuids"), cause, "Copy it from nvidia-smi -L.", "Warning")
    if profile.mode == "Pooled" and profile.placement == "Spread" and not profile.keep_together:
        cause = "is Spread, so a limit of 2 or more spans pools, and is refused at prepare."
        yield Finding(("placement",), cause, "Add keepTogether, unless all ask for 1.", "Warning")
    for path, each in profile.by_size.items():
        yield from under(path, _name_warnings(each))


def _name_warnings(profile: Profile) -> Iterator[Finding]:
    name = profile.resource_name
    if name and (re.search(BAD_RESOURCE_NAME, name) or not re.search(RESOURCE_NAME, name)):
        cause = f"is {quoted(name)}, which is no extended resource, so its DeviceClass gets none."
        yield Finding(("resourceName",), cause, "Write it like example.com/gpu-2gb.", "Warning")
    if profile.name == "vfio":
        yield Finding(("name",), "is vfio, whose DeviceClass is taken.", "Rename it.", "Warning")


def _errors(config: NodeConfig) -> Iterator[Finding]:
    yield from errors_of(lambda: config.server_allowance_mib)
    yield from errors_of(lambda: config.max_shm_mib)
    owners: dict[str, str] = {}
    for number, profile in enumerate(config.profiles):
        yield from under(("profiles", number), _profile_errors(profile))
        for path, each in profile.by_size.items():
            yield from under(("profiles", number, *path), _size_errors(each))
            yield from under(("profiles", number, *path), _name_errors(each, owners))


def _profile_errors(profile: Profile) -> Iterator[Finding]:
    yield from errors_of(lambda: profile.max_share_mib)
    name, mode, is_sliced, sizes = profile.name, profile.mode, profile.is_sliced, profile.sizes
    lacks_mps, use_mps = mode not in ("Isolated", "Pooled"), "Use mode Isolated or Pooled."
    holds_budgets = profile.budgets.mode in ("Enforce", "Burst")
    add_size = "Add a count or a size."
    has_size, together = profile.size is not None, profile.keep_together
    has_own_size = has_size or profile.count or name or profile.compute
    repeats_name = len({each.name for each in sizes}) < len(sizes)
    conflicts = [
        (profile.count and has_size, "count", "and size are both set.", "Keep one."),
        (mode == "Excluded" and is_sliced, "mode", "is Excluded.", "Remove count and size."),
        (mode == "TimeSliced" and not is_sliced, "mode", "TimeSliced needs a count or a size.", ""),
        (profile.compute and not is_sliced, "compute", "is per slice.", add_size),
        (name and not is_sliced, "name", "is for slices.", add_size),
        (profile.placement == "Spread" and not is_sliced, "placement", "is for slices.", add_size),
        (profile.resource_name and not name, "resourceName", "needs a name.", "Add one."),
        (together and not (name or sizes), "keepTogether", "needs a name.", "Add one."),
        (
            sizes and has_own_size,
            "sizes",
            "replaces name, count, size and compute.",
            "Remove them.",
        ),
        (repeats_name, "sizes", "has a name twice.", "Give each size its own."),
        (profile.multi_user and mode != "Pooled", "multiUser", "needs mode Pooled.", ""),
        (profile.compute and lacks_mps, "compute", "needs MPS.", use_mps),
        (holds_budgets and lacks_mps, "budgets", "needs MPS.", use_mps),
        (profile.max_share is not None and lacks_mps, "maxShare", "needs MPS.", use_mps),
        (sizes and lacks_mps, "sizes", "needs MPS.", use_mps),
        (together and lacks_mps, "keepTogether", "needs MPS.", use_mps),
        (
            profile.mig == "Dynamic" and is_sliced,
            "mig",
            "is Dynamic.",
            "Remove count, size and sizes.",
        ),
        (profile.mig == "Dynamic" and mode == "Excluded", "mig", "is Dynamic.", "Remove mode."),
        (_exceeds_max_share(profile), "maxShare", "is less than size.", "Raise it."),
    ]
    yield from (Finding((key,), why, fix, "Conflict") for met, key, why, fix in conflicts if met)


def _exceeds_max_share(profile: Profile) -> bool:
    with contextlib.suppress(InvalidFields):  # That is an error of its own.
        largest = max(each.size_mib or 0 for each in profile.by_size.values())
        return largest > (profile.max_share_mib or largest)
    return False


def _size_errors(profile: Profile) -> tuple[Finding, ...]:
    return errors_of(lambda: profile.size_mib)


def _name_errors(profile: Profile, owners: dict[str, str]) -> Iterator[Finding]:
    """`owners` has the name of the earlier profile for each extended resource."""
    if not (name := profile.name) or not (resource := profile.resource):
        return
    if (owner := owners.setdefault(resource, name)) != name:
        cause = f"{quoted(resource)} already belongs to profile {owner.strip()}."
        fix = "Give the two profiles one name, or different resource names."
        yield Finding(("resourceName",), cause, fix, "Conflict")
    elif (first := next(each for each in owners if owners[each] == name)) != resource:
        cause = f"{quoted(name)} stands for both {quoted(first)} and {quoted(resource)}."
        fix = "Give the two profiles one resourceName, or different names."
        yield Finding(("name",), cause, fix, "Conflict")
