"""The metrics of a running plugin, and the manual's table of them."""

import re
import secrets
from pathlib import Path

import pytest

from tests.harness.api import PODS
from tests.harness.configs import mps
from tests.harness.plugin import Refused
from tests.harness.reports import WITH_METRICS, metric, metric_families, scrape
from tests.harness.sharing import configure, node_config, slice_of
from tests.harness.waiting import eventually

GIB = 1 << 30
MANUAL = Path(__file__).parents[2] / "docs/reference/metrics.md"


def run_in_pod(rig, claim, *clients):
    """Puts the processes into a cgroup that is named after the container of a pod's status."""
    container_id = secrets.token_hex(32)
    cgroup = rig.cgroup.child(container_id)
    for entrance in cgroup.create():
        for client in clients:
            entrance.write_text(str(client.pid))
    url = f"{PODS}/{rig.api.new_pod(rig.name, {'main': [(claim, None)]}).name}"
    pod = rig.api.call("GET", url)
    pod["status"]["containerStatuses"] = [
        {"name": "main", "containerID": f"containerd://{container_id}", "image": "none"}
    ]
    rig.api.call("PUT", f"{url}/status", pod)
    return cgroup


def documented():
    rows = re.findall(r"^\| `(nvidia_dra_\w+)` \| (\w+) \|(.*?)\|", MANUAL.read_text(), re.M)
    return {name: (kind, set(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows}


def exported(plugin):
    return {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in metric_families(plugin)
        if family.name.startswith("nvidia_dra_")
    }


def test_each_claim_on_a_gpu_has_its_own_series_until_it_is_unprepared(make_rig):
    rig = make_rig(gpus=1)
    configure(rig, node_config({"size": "4Gi"}))
    plugin = rig.start(WITH_METRICS)
    assert metric(plugin, "requests_total", by="operation") == {"prepare": 0, "unprepare": 0}
    assert scrape(plugin, "/").status == 404
    small, large = (rig.prepared(slice_of("gpu-0", number, 4096)) for number in (0, 1))
    with pytest.raises(Refused):
        rig.prepared(slice_of("gpu-0", 2, 4096), mps(memory="nonsense"))

    def by_claim(name):
        values = metric(plugin, f"claim_{name}", "claim_name", gpu="gpu-0", request="gpu")
        return [values.get(claim.name) for claim in (small, large)]

    cgroups = [
        run_in_pod(rig, small, rig.container(small).hold(1024)),
        run_in_pod(rig, large, *(rig.container(large).hold(3072) for _ in range(2))),
    ]
    try:
        waiting = rig.container(small, uid=1000).start_client()
        eventually(lambda: by_claim("memory_used_bytes") == [GIB, 6 * GIB])
        assert by_claim("memory_limit_bytes") == [4 * GIB, 4 * GIB]
        assert by_claim("memory_budget_bytes") == [4 * GIB, 4 * GIB]
        assert by_claim("memory_over_budget") == [0, 1]
        assert by_claim("mps_clients") == [1, 2]
        assert eventually(lambda: rig.api.events(large, "GPUMemoryOverBudget"))
        eventually(lambda: by_claim("mps_queued_clients") == [1, 0])
        waiting.kill()
        waiting.wait(10)
        eventually(lambda: by_claim("mps_queued_clients") == [0, 0])
        without_series = {
            "nvidia_dra_node_problems": ("gauge", set()),
            "nvidia_dra_mig_devices": ("gauge", set()),
            "nvidia_dra_claim_memory_enforced": ("gauge", set()),  # The mode is Report.
            "nvidia_dra_claim_evictions_total": ("counter", set()),
        }
        assert exported(plugin) == documented() | without_series

        plugin.unprepare(small)
        assert f'"{small.name}"' not in scrape(plugin).data.decode()
        assert by_claim("mps_daemon_up") == [None, 1]
    finally:
        for cgroup in cgroups:
            cgroup.destroy(10)

    assert metric(plugin, "prepared_devices", by="device_type") == {"gpu": 0, "mig": 0, "slice": 1}
    assert metric(plugin, "requests_total", by="operation") == {"prepare": 2, "unprepare": 1}
    assert metric(plugin, "requests_inflight", by="operation") == {"prepare": 0, "unprepare": 0}
    assert metric(plugin, "node_prepare_errors_total", by="error_type")["prepare_devices"] == 1
    buckets = metric(plugin, "request_duration_seconds_bucket", by="le", operation="prepare")
    nvidias = ["0.05", "0.1", "0.2", "0.4", "0.8", "1.6", "3.2", "6.4", "12.8"]
    assert buckets.keys() > {"0.001", *nvidias}
    assert buckets["+Inf"] == 2
