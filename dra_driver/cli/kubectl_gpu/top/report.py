"""The report: memory by GPU, node, namespace and claim. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dra_driver.cli.kubectl_gpu import gpus
from dra_driver.cli.kubectl_gpu.gpus import Gpu, Holding
from dra_driver.cli.kubectl_gpu.top import sizes
from dra_driver.cli.kubectl_gpu.top.reading import Seen
from dra_driver.cli.kubectl_gpu.top.sizes import Fit
from dra_driver.cli.output import Report
from dra_driver.scheduling import cordons, pools
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.room import Room


class Sum(Report, frozen=True):
    bytes: int | None
    """Of the parts that are known. Null if none is."""
    complete: bool


class Memory(Report, frozen=True):
    name: str
    offered: Sum
    allocated: Sum
    used: Sum


class GpuMemory(Memory, frozen=True):
    uuid: str | None
    index: int | None
    product: str | None
    fits: Fit | None
    state: list[str]
    taints: list[str]
    cordon_reason: str | None
    fault: str | None
    mig_on_demand: bool


class NodeMemory(Memory, frozen=True):
    unschedulable: bool
    gpus: list[GpuMemory]
    ignored_annotations: list[str]
    """Cordons that name no UUID."""


class NamespaceMemory(Report, frozen=True):
    name: str
    claims: int
    allocated: Sum
    used: Sum


class ClaimMemory(Report, frozen=True):
    """What one claim has of one GPU."""

    namespace: str
    name: str
    node: str
    gpu: str
    allocated: Sum
    used: Sum
    pods: list[str]
    devices: list[str]


class Top(Report, frozen=True):
    nodes: list[NodeMemory]
    namespaces: list[NamespaceMemory]
    claims: list[ClaimMemory]
    """Those that were asked for, or those of the only namespace that may be read."""
    missing: list[str]


_UNKNOWN = Sum(None, complete=False)


def report(seen: Seen, only_node: str | None, namespace: str | None) -> Top:
    """Lists the claims of `namespace`, or of all if that is empty, as in Kubernetes."""
    by_node, holdings = pools.by_node(seen.slices, seen.rules), gpus.holdings_by_node(seen.claims)
    objects = {node.key: node for node in seen.nodes}
    faults = defaultdict(list)
    for event in seen.faults:
        faults[event.involved_object.name].append(event.message)
    nodes: list[NodeMemory] = []
    claims: list[ClaimMemory] = []
    for name in [only_node] if only_node else sorted({*by_node, *holdings, *objects}):
        pool, node = by_node.get(name), objects.get(name)
        annotations = node.metadata.annotations if node else {}
        found = gpus.of_node(pool, annotations, holdings.get(name, []), faults[name])
        held = [list(_claims(name, gpu, pool)) for gpu in found]
        claims += (claim for on_gpu in held for claim in on_gpu)
        if found and seen.has_slices:
            unschedulable = bool(node and node.spec.unschedulable)
            fits = _fits(found, None if unschedulable else pool, seen)
            rows = [_gpu(*each, pool, seen) for each in zip(found, held, fits, strict=True)]
            ignored = cordons.read(annotations).keys() - {u for gpu in found for u in gpu.cordons}
            nodes.append(_node(name, unschedulable, rows, sorted(map(cordons.annotation, ignored))))
    listed = [each for each in claims if namespace in ("", each.namespace)]
    listed.sort(key=lambda each: (each.namespace, each.name))
    return Top(nodes, _namespaces(claims), listed, seen.missing)


def _claims(node: str, gpu: Gpu, pool: Pool | None) -> Iterator[ClaimMemory]:
    by_claim: dict[str, list[Holding]] = defaultdict(list)
    for holding in gpu.holdings:
        by_claim[holding.claim.uid].append(holding)
    for holdings in by_claim.values():
        claim = holdings[0].claim
        yield ClaimMemory(
            namespace=claim.metadata.namespace,
            name=claim.metadata.name,
            node=node,
            gpu=gpu.name,
            allocated=_total(_exactly(sizes.allocated(each, pool)) for each in holdings),
            used=_total(_exactly(each.reported_bytes("memoryUsed")) for each in holdings),
            pods=[each.name for each in claim.status.reserved_for if each.resource == "pods"],
            devices=list(dict.fromkeys(each.result.device for each in holdings)),
        )


def _fits(found: list[Gpu], pool: Pool | None, seen: Seen) -> list[Fit | None]:
    if pool is None:
        return [sizes.NOTHING] * len(found)
    results = (each.result for gpu in found for each in gpu.holdings)
    room = Room(pool, (each for each in results if not each.admin_access))
    fits = (sizes.largest_fit(gpu, room) for gpu in found)
    # What looks free may be held in another namespace.
    return [None if fit.count and seen.only_namespace else fit for fit in fits]


def _gpu(
    gpu: Gpu, claims: list[ClaimMemory], fits: Fit | None, pool: Pool | None, seen: Seen
) -> GpuMemory:
    others, taints = [_UNKNOWN] if seen.only_namespace else [], gpu.taints
    keys = {taint.key for taint in taints}
    states = {
        "cordoning": gpu.cordons and gpu.devices and cordons.TAINT_KEY not in keys,
        "cordoned": cordons.TAINT_KEY in keys or (gpu.cordons and not gpu.devices),
        "unhealthy": gpu.fault or keys & gpus.FAULT_TAINTS,
        "tainted": keys - gpus.FAULT_TAINTS - {cordons.TAINT_KEY},
        "withdrawn": not gpu.devices,
    }
    return GpuMemory(
        name=gpu.name,
        offered=_exactly(sizes.offered(gpu, pool)),
        allocated=_total([*(claim.allocated for claim in claims), *others]),
        used=_total([*(claim.used for claim in claims), *others]),
        uuid=gpu.uuid or None,
        index=gpu.index,
        product=gpu.product or None,
        fits=fits,
        state=[name for name, holds in states.items() if holds] or ["ok"],
        taints=[f"{taint.key}={taint.value}".removesuffix("=") for taint in taints],
        cordon_reason=next((note.reason for note in gpu.cordons.values() if note.reason), None),
        fault=gpu.fault or None,
        mig_on_demand=gpu.has_mig_on_demand,
    )


def _node(name: str, unschedulable: bool, rows: list[GpuMemory], ignored: list[str]) -> NodeMemory:
    offering = [row for row in rows if "withdrawn" not in row.state]
    return NodeMemory(
        name=name,
        offered=_total(row.offered for row in offering),
        allocated=_total(row.allocated for row in offering),
        used=_total(row.used for row in offering),
        unschedulable=unschedulable,
        gpus=rows,
        ignored_annotations=ignored,
    )


def _namespaces(claims: list[ClaimMemory]) -> list[NamespaceMemory]:
    grouped = defaultdict(list)
    for claim in claims:
        grouped[claim.namespace].append(claim)
    return [
        NamespaceMemory(
            name=name,
            claims=len({claim.name for claim in its_claims}),
            allocated=_total(claim.allocated for claim in its_claims),
            used=_total(claim.used for claim in its_claims),
        )
        for name, its_claims in sorted(grouped.items())
    ]


def _exactly(amount: int | None) -> Sum:
    return Sum(amount, complete=amount is not None)


def _total(sums: Iterable[Sum]) -> Sum:
    parts = list(sums)
    known = [part.bytes for part in parts if part.bytes is not None]
    return Sum(sum(known) if known or not parts else None, all(part.complete for part in parts))
