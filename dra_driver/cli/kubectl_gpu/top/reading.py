"""Reads as much as the user may, and says what that leaves out."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dra_driver.cli.kubectl_gpu import lists
from dra_driver.cluster.api import Api
from dra_driver.concurrency.waiting import in_parallel
from dra_driver.errors import PluginError, quoted
from dra_driver.scheduling.objects import Node
from dra_driver.scheduling.resources import DeviceTaintRule, ResourceClaim, ResourceSlice

_ASK = "docs/kubectl-gpu.md has a ClusterRole that shows everything."
# What each list is of, and what is lost without it.
_LISTS = {
    "claims": ("ResourceClaims in all namespaces", "what others hold, and so what is free"),
    "slices": ("ResourceSlices", "the nodes' GPUs"),
    "nodes": ("nodes", "unschedulable nodes, and GPUs that were withdrawn by a cordon"),
    "rules": ("DeviceTaintRules", "the taints that they set"),
    "faults": ("events in the namespace default", "idle GPUs that were withdrawn as unhealthy"),
}


@dataclass
class Seen:
    claims: list[ResourceClaim] = field(default_factory=list)
    slices: list[ResourceSlice] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    rules: list[DeviceTaintRule] = field(default_factory=list)
    faults: list[lists.Event] = field(default_factory=list)
    has_slices: bool = True
    only_namespace: str | None = None
    """Set if the claims of other namespaces are not among `claims`."""
    missing: list[str] = field(default_factory=list)


def read(api: Api, namespace: str, node: str | None) -> Seen:
    readers: dict[str, Callable[[], object]] = {
        "claims": lambda: lists.claims(api),
        "slices": lambda: lists.slices(api, node),
        "nodes": lambda: lists.nodes(api, node),
        "rules": lambda: lists.taint_rules(api),
        "faults": lambda: lists.node_events(api, node, "GPUUnhealthy"),
    }
    found = dict(zip(readers, in_parallel(lists.if_allowed, list(readers.values())), strict=True))
    refused = [name for name, items in found.items() if items is None]
    seen = Seen(**{name: items for name, items in found.items() if items is not None})  # type: ignore[arg-type]
    if "slices" in refused:  # The other lists only add to the slices.
        seen.has_slices, refused = False, [n for n in refused if n in ("claims", "slices")]
    seen.missing = ["You may not list {}. Not shown: {}.".format(*_LISTS[n]) for n in refused]
    if "claims" in refused:
        _read_own_claims(api, namespace, seen)
    seen.missing += [_ASK] if seen.missing else []
    return seen


def _read_own_claims(api: Api, namespace: str, seen: Seen) -> None:
    seen.only_namespace = namespace
    if (own := lists.if_allowed(lambda: lists.claims(api, namespace))) is not None:
        seen.claims = own
        return
    refusal = f"You may not list ResourceClaims in the namespace {quoted(namespace)}."
    if not seen.has_slices:
        raise PluginError(refusal, f"Pass your own with -n. {_ASK}")
    seen.missing.append(f"{refusal} Pass your own with -n.")
