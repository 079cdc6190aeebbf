"""The scheduler's rules for a pod and a node that are not about devices."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from dra_driver.config import quantity
from dra_driver.scheduling.objects import Node, Pod, Taint, untolerated

_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


def obstacle(pod: Pod, node: Node) -> str | None:
    """What keeps the pod off the node even when that is empty, to follow the node's name."""
    spec = pod.spec
    if node.spec.unschedulable and untolerated([_CORDON], spec.tolerations):
        return "is cordoned"
    if taints := untolerated(node.spec.taints, spec.tolerations):
        return f"has the taint {taints[0].key}"
    if not spec.node_selector.items() <= node.metadata.labels.items():
        return "does not match the pod's nodeSelector"
    required = spec.affinity.node_affinity.required if spec.affinity else None
    if required and not required.matches(node):
        return "does not match the pod's node affinity"
    return None


def free_resources(node: Node, pods: Iterable[Pod]) -> Counter[str]:
    free = _amounts(node.status.allocatable)
    for pod in pods:
        free.subtract(requested(pod))
    return free


def lacking(needed: Counter[str], free: Counter[str], served_by_dra: Collection[str]) -> list[str]:
    return [name for name, n in needed.items() if n > free[name] and name not in served_by_dra]


def requested(pod: Pod) -> Counter[str]:
    """In thousandths. Init containers run one at a time, each beside the sidecars before it."""
    if pod.has_finished:
        return Counter()
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod.spec.init_containers:
        with_it = running + _amounts(container.resources.requests)
        peak |= with_it
        running = with_it if container.restart_policy == "Always" else running
    for container in pod.spec.containers:
        running += _amounts(container.resources.requests)
    total = Counter({**(running | peak), **_amounts(pod.spec.resources.requests)})
    return total + _amounts({**pod.spec.overhead, "pods": "1"})


def has_other_rules(pod: Pod, others: Iterable[Pod]) -> bool:
    """Whether more than the rules above may keep the pod off a node."""
    spec = pod.spec
    affinities = (
        [spec.affinity.pod_affinity, spec.affinity.pod_anti_affinity] if spec.affinity else []
    )
    return (
        spec.scheduler_name != "default-scheduler"
        or any(each.required for each in affinities)
        or any(c.when_unsatisfiable == "DoNotSchedule" for c in spec.topology_spread_constraints)
        or any(each.persistent_volume_claim or each.ephemeral for each in spec.volumes)
        or any(port.host_port for c in spec.init_containers + spec.containers for port in c.ports)
        or any(_may_repel(other, pod) for other in others)
    )


def _may_repel(other: Pod, pod: Pod) -> bool:
    terms = other.spec.affinity.pod_anti_affinity.required if other.spec.affinity else []
    return any(t.label_selector and t.label_selector.matches(pod.metadata.labels) for t in terms)


def _amounts(resources: Mapping[str, str]) -> Counter[str]:
    return Counter({name: _thousandths(text) for name, text in resources.items()})


@lru_cache(maxsize=4096)
def _thousandths(text: str) -> int:
    return int(quantity.stored(text) * 1000)
