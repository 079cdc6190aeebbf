"""Metrics of GPUs and claims. They are worked out at each scrape, so they leave with the claim."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.plan.device_names import DeviceType
from dra_driver.status.snapshot import DeviceStatus, NodeStatus, Snapshot

_PREFIX = "nvidia_dra_claim_"
_LABELS = ["claim_namespace", "claim_name", "request", "gpu"]
_PER_CLAIM = {
    "memory_used_bytes": "GPU memory of the claim's processes. Absent where it cannot be told.",
    "memory_limit_bytes": "The MPS memory limit of each of the claim's processes.",
    "memory_budget_bytes": "The claim's share: what its processes together may keep.",
    "memory_over_budget": "1 if they use more than that, and than the claim may borrow.",
    "memory_enforced": "1 if a mechanism holds the claim to its share. Absent in Report mode.",
    "evictions_total": "Processes that this plugin process has ended for the claim's overuse.",
    "mps_clients": "The claim's processes that are on the GPU through MPS.",
    "mps_queued_clients": "Processes that wait for another uid to leave the claim's MPS daemon.",
    "mps_daemon_up": "1 if the claim's MPS daemon runs, answers and can start a server.",
    "mps_daemon_restarts_total": "Deaths of the claim's MPS daemon seen by this plugin process.",
}


class ClaimMetrics(Collector):
    def __init__(self, status: NodeStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        node = self._status.snapshot()
        devices = node.all_devices()
        yield _prepared_devices(node, devices)
        yield _health(node)
        yield _mig_devices(node)
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                _PREFIX + name, description, labels=_LABELS
            )
            for name, description in _PER_CLAIM.items()
        }
        # Of claims that share a name, the one that is not an orphan cannot be told: the last wins.
        rows = {
            (d.plan.claim.namespace, d.plan.claim.name, d.device.request, d.device.gpu): d
            for d in devices
            if node.records[d.plan.claim.uid].has_name and not d.device.admin
        }
        for labels, device in rows.items():
            for name, value in _values(device).items():
                if value is not None:
                    families[name].add_metric(labels, value)
        yield from families.values()


def _values(now: DeviceStatus) -> dict[str, float | None]:
    use = now.use
    values: dict[str, float | None] = {"memory_used_bytes": use.memory_bytes if use else None}
    if now.device.daemon:
        values |= {
            "memory_limit_bytes": now.memory_limit_bytes,
            "memory_budget_bytes": (use or now.idle_use).budget_bytes,
            "memory_over_budget": use.is_over_budget if use and use.budget_bytes else None,
            "mps_clients": use.clients if use else None,
            "mps_queued_clients": now.queued_clients,
            "mps_daemon_up": now.claim_problem is None,
            "mps_daemon_restarts_total": now.restarts,
        }
    if now.device.daemon and (held := now.enforcement) and held.mode != "Report":
        values |= {"memory_enforced": held.mechanism != "None", "evictions_total": now.evictions}
    return values


def _prepared_devices(node: Snapshot, devices: list[DeviceStatus]) -> Metric:
    family = GaugeMetricFamily(
        "nvidia_dra_prepared_devices",
        "Devices that claims have.",
        labels=["node", "driver", "device_type"],
    )
    types = [each.device.type for each in devices]
    for device_type in get_args(DeviceType):
        family.add_metric([node.node_name, DRIVER_NAME, device_type], types.count(device_type))
    return family


def _health(node: Snapshot) -> Metric:
    family = GaugeMetricFamily(
        "nvidia_dra_gpu_healthy",
        "0 after a fatal Xid or ECC error, or if the GPU is lost or needs a reset.",
        labels=["node", "gpu", "uuid"],
    )
    for gpu in node.gpus_with_parents if node.is_health_known else ():
        family.add_metric([node.node_name, gpu.name, gpu.uuid], gpu.name not in node.faults)
    return family


def _mig_devices(node: Snapshot) -> Metric:
    family = GaugeMetricFamily(
        "nvidia_dra_mig_devices",
        "MIG devices that exist. `mig` is Dynamic if the plugin created them, else Static.",
        labels=["node", "gpu", "profile", "mig"],
    )
    counts = Counter(
        (gpu.parent_name, gpu.mig.profile, "Dynamic" if gpu.is_dynamic else "Static")
        for gpu in node.gpus.values()
        if gpu.mig
    )
    for labels, count in counts.items():
        family.add_metric([node.node_name, *labels], count)
    return family
