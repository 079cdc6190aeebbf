"""From an allocation to a plan. Pure: every refusal of bad input comes before any side effect."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from dra_driver.config import opaque, quantity
from dra_driver.config.strict import InvalidConfig, blaming
from dra_driver.errors import PluginError, listed, quoted
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan import device_names, precedence
from dra_driver.plan.allocation import DRIVER_NAME, Allocation, ClaimRef, Result
from dra_driver.plan.layout import WHOLE, Layout
from dra_driver.plan.limits import gpus_of, limits_of
from dra_driver.plan.model import ClaimPlan, Device, MpsGroup, Partition, daemon_name, pool_name
from dra_driver.plan.precedence import Candidate, Options
from dra_driver.plan.shares import check_pooled, check_size, share_of


@dataclass(frozen=True)
class NodeInfo:
    """What planning knows of the node."""

    name: str
    gpus: Mapping[str, Gpu]
    layouts: Mapping[str, Layout]
    """By the name of each device that can be had."""
    max_shm_bytes: int
    bursting: Collection[str] = ()
    """The GPUs that are in Burst mode."""


@dataclass
class _Draft:
    """One allocated device, with the configs that apply to it."""

    device: Device
    gpu: Gpu
    layout: Layout
    chosen: Candidate | None = None
    sharing: opaque.GpuSharing | None = None
    options: Options = field(default_factory=Options)

    @property
    def is_limited_share(self) -> bool:
        return self.device.share is not None and self.layout.mode != "Counted"

    @property
    def origin(self) -> str:
        return self.chosen.origin if self.chosen else f"request {quoted(self.device.request)}"


def plan_claim(claim: ClaimRef, allocation: Allocation, node: NodeInfo) -> ClaimPlan:
    ranked = precedence.candidates(allocation)
    drafts: list[_Draft] = []
    for result in our_results(allocation):
        drafts.append(_draft(claim, result, ranked, node, drafts))

    groups: list[tuple[MpsGroup, str]] = []
    for members in _by_daemon(drafts):
        with blaming(members[0].origin):
            group = _mps_group(daemon_name(claim.uid, len(groups)), members, node)
        groups.append((group, members[0].origin))
        for draft in members:
            draft.device = replace(draft.device, daemon=group.daemon)

    plan = ClaimPlan(
        claim,
        tuple(draft.device for draft in drafts),
        tuple(group for group, _ in groups),
        {d.gpu.name: d.layout for d in drafts if d.layout != WHOLE and not d.device.admin},
    )
    for group, origin in groups:
        check_size(plan, group)
        with blaming(origin):
            limits_of(plan, group, gpus_of(plan, group, node.gpus))
    return plan


def our_results(allocation: Allocation) -> list[Result]:
    return [result for result in allocation.results if result.driver == DRIVER_NAME]


class DeviceMissing(PluginError):
    pass


def missing_device(name: str, node_name: str, gpus: Mapping[str, Gpu]) -> PluginError:
    return DeviceMissing(
        f"The claim was allocated {quoted(name)}, which {node_name} no longer offers (it has "
        f"{listed(list(gpus), 16) or 'no GPU'}).",
        "Delete the pod, so that it is scheduled again.",
    )


def _draft(
    claim: ClaimRef, result: Result, ranked: list[Candidate], node: NodeInfo, earlier: list[_Draft]
) -> _Draft:
    if result.pool != node.name:
        raise missing_device(f"{result.pool}/{result.device}", node.name, node.gpus)
    gpu, layout = (
        node.gpus.get(device_names.parse(result.device).gpu),
        node.layouts.get(result.device),
    )
    if gpu is None or (layout is None and not result.admin_access):
        raise missing_device(result.device, node.name, node.gpus)
    layout = layout or WHOLE
    share = None if result.admin_access else share_of(result, layout)
    # A damaged record is rebuilt from these suffixes.
    repeats = sum(draft.device.name == result.device for draft in earlier)
    role = "_admin" if result.admin_access else "_share" if share else ""
    device = Device(
        name=result.device,
        request=precedence.parent_of(result.request),
        cdi_name=f"{claim.uid}-{result.device}{f'_{repeats}' if repeats else ''}{role}",
        admin=bool(result.admin_access),
        share=share,
        share_id=result.share_id,
    )
    if device.admin:  # It looks at a GPU that is somebody else's, so no config applies.
        return _Draft(device, gpu, layout)
    if gpu.mig and gpu.is_dynamic:
        device = replace(
            device, partition=Partition(device.parent, gpu.mig.profile, *gpu.mig.placement)
        )
    sharing = None
    if chosen := precedence.winner(ranked, result.request, is_mig=gpu.mig is not None):
        with blaming(chosen.origin):
            sharing = opaque.sharing_of(chosen.config)
    if sharing and sharing.strategy == opaque.TIME_SLICING:
        device = replace(device, time_slice=sharing.interval)
    return _Draft(device, gpu, layout, chosen, sharing, precedence.options(ranked, result.request))


def _by_daemon(drafts: list[_Draft]) -> list[list[_Draft]]:
    """The devices that need MPS, in the groups that share a daemon."""
    with_shares = {draft.device.request for draft in drafts if draft.is_limited_share}
    groups: dict[Hashable, list[_Draft]] = defaultdict(list)
    for draft in drafts:
        wants_mps = draft.sharing is not None and draft.sharing.strategy == opaque.MPS
        has_ceiling = draft.options.max_memory_mib or draft.options.max_threads
        instance = draft.gpu.name if draft.gpu.mig else None  # One daemon cannot span two.
        if draft.device.request in with_shares:
            groups[draft.device.request, instance].append(draft)
        elif wants_mps or has_ceiling:
            groups[draft.chosen, draft.options, instance].append(draft)
    return list(groups.values())


def _burst_mib(members: list[_Draft], node: NodeInfo) -> int | None:
    """What the request asks for, under the operator's maxShare and any maxMemory."""
    options = members[0].options
    may_burst = all(each.is_limited_share and each.gpu.name in node.bursting for each in members)
    if not (options.burst_mib and may_burst):
        return None
    caps = (each.layout.max_share_mib for each in members)
    return precedence.lowest(options.burst_mib, options.max_memory_mib, *caps)


def _mps_group(daemon: str, members: list[_Draft], node: NodeInfo) -> MpsGroup:
    sharing, options = members[0].sharing, members[0].options
    mps = (sharing.mps_config if sharing else None) or opaque.MpsConfig()
    if options.shm_mib and options.shm_mib * quantity.MIB > node.max_shm_bytes:
        raise InvalidConfig(
            f"shmSize in MpsOptions is {quantity.show(options.shm_mib * quantity.MIB)}, but "
            f"{node.name} allows at most {node.max_shm_bytes // quantity.MIB}Mi. Lower it."
        )
    group = MpsGroup(
        daemon=daemon,
        # NVIDIA's driver accepts 0, and the daemon takes it as "no change".
        thread_percentage=mps.default_active_thread_percentage or None,
        memory_mib=opaque.optional_mib(opaque.MEMORY_PATH, mps.default_pinned_device_memory_limit),
        memory_mib_by_key={
            key: opaque.whole_mib((*opaque.PER_DEVICE_PATH, key), limit)
            for key, limit in (mps.default_per_device_pinned_memory_limit or {}).items()
        },
        multi_user=bool(mps.multi_user),
        max_memory_mib=options.max_memory_mib,
        max_thread_percentage=options.max_threads,
        shm_mib=options.shm_mib,
        burst_mib=_burst_mib(members, node),
    )
    pooled = next((d for d in members if d.device.share and d.layout.mode == "Pooled"), None)
    if pooled is None:
        return group
    check_pooled(group, {draft.gpu.name for draft in members}, pooled.layout)
    return replace(
        group,
        daemon=pool_name(pooled.gpu.name),
        multi_user=pooled.layout.multi_user,
        pooled_request=pooled.device.request,
    )
