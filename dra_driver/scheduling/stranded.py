"""Finds pods that can never start on their node.

It takes two witnesses, neither of them the tenant. The node's plugin must say in the claim's
status that the device is not to be had, and the slices and the other claims must show why.
"""

from typing import NamedTuple

from dra_driver.plan import device_names
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling import cordons, placements
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import Pod
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import ResourceClaim, Result
from dra_driver.scheduling.room import Room, consumed_by

_NOT_TO_BE_HAD = {"DeviceBusy", "DeviceMissing", "GPUMissing", "GPUUnhealthy"}


class Stranded(NamedTuple):
    pod: Pod
    cause: str
    needs_a_person: str
    """What to do, if an eviction would not help."""


def check(pod: Pod, cluster: Cluster) -> Stranded | None:
    if not pod.spec.node_name or pod.is_deleted or pod.has_finished or pod.has_running_container:
        return None
    for claim in cluster.claims_of(pod):
        if cause := _cause_for(claim, pod, cluster):
            return Stranded(pod, cause, _advice(claim, pod))
    return None


def _advice(claim: ResourceClaim, pod: Pod) -> str:
    if not any(each.uid == pod.uid for each in claim.metadata.owner_references):
        return (
            f"Claim {claim.metadata.name} keeps its devices while any pod has it, so a new pod "
            "would fare the same. Stop all its pods at once, and then start them again."
        )
    return "" if pod.is_recreated else "No owner would create it again. Delete it and create it."


def _cause_for(claim: ResourceClaim, pod: Pod, cluster: Cluster) -> str | None:
    node = pod.spec.node_name
    reasons = _NOT_TO_BE_HAD.intersection(
        each.ready.reason
        for each in claim.status.devices
        if (each.driver, each.pool) == (DRIVER_NAME, node)
        and each.ready
        and each.ready.status == "False"
    )
    if not reasons or not claim.held:
        return None
    if (pool := cluster.pools.get(node)) is None:
        # So it looks while the driver loads, too. Only a working driver misses one device.
        return f"{node} no longer offers any GPU" if "DeviceMissing" in reasons else None
    if not pool.is_complete:
        return None
    others = [c for c in cluster.claims_on(node) if c is not claim and _is_staying(c, cluster)]
    for result in claim.held:
        if (device := pool.devices.get(result.device)) is None:
            return f"{node} no longer offers {result.device}"
        if "GPUUnhealthy" in reasons and any(t.key != cordons.TAINT_KEY for t in device.taints):
            return f"{result.device} on {node} has failed"
        if "DeviceBusy" in reasons and (conflict := _conflict(result, pool, others)):
            return f"{result.device} on {node} {conflict}"
    return None


def _conflict(result: Result, pool: Pool, others: list[ResourceClaim]) -> str | None:
    """Only on its own GPU. To the scheduler, a conflict on one GPU leaves no room on any."""
    device, gpu = pool.devices[result.device], device_names.parse(result.device).parent
    held = [r for other in others for r in other.held if device_names.parse(r.device).parent == gpu]
    amounts = consumed_by(result, device)
    if Room(pool, held).has(device, amounts):
        return None
    for other in held if placements.is_placed(device) else ():
        if other.device != device.name and not Room(pool, [other]).has(device, amounts):
            return f"overlaps {other.device}, which was given to another claim"
    return "was also given to another claim"


def _is_staying(claim: ResourceClaim, cluster: Cluster) -> bool:
    users = (cluster.pod_with(each.uid) for each in claim.status.reserved_for)
    return any(pod and not (pod.is_deleted or pod.has_finished) for pod in users)
