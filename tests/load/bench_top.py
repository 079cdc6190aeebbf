"""The part of `make bench` about `kubectl gpu top`, in an API server that holds a large cluster."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import urllib3

from dra_driver.cluster import devices
from dra_driver.plan.layout import WHOLE, Layout
from tests.harness.api import RESOURCE
from tests.harness.configs import DRIVER, entry, mps, result
from tests.harness.kubectl_gpu import a100, slice_object
from tests.load.bench_node import save

pytestmark = pytest.mark.timeout(3600)

PROGRAM = Path(sys.executable).with_name("kubectl-gpu")
NODES, NAMESPACES, GPUS, DEVICES_PER_SLICE, RUNS = 1000, 100, 8, 64, 3
MOST_SECONDS, MOST_MIB = 10, 500
LARGE = Layout("slices", memory_mib=4096, count=9, profile="gpu-4gb")
SMALL = Layout("slices", memory_mib=2048, count=17, profile="gpu-2gb")
# In turn: a node's layout, and the claims on each of its GPUs.
KINDS = [(WHOLE, 1), (LARGE, 3), (LARGE, 3), (SMALL, 3)]
NOW = "2026-01-01T00:00:00Z"


def add_node(api, number):
    """Returns the number of its devices, and the sizes of its claims in MiB."""
    name, (layout, claims) = f"gpu-node-{number:04}", KINDS[number % len(KINDS)]
    labels = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{n}": "true" for n in range(60)}
    images = [{"names": [f"example.com/image{n}@sha256:{'0' * 64}"]} for n in range(50)]
    node = {"metadata": {"name": name, "labels": labels}, "status": {"images": images}}
    api.call("POST", "/api/v1/nodes", node)
    place = {"pcie_root": "pci0000:64", "numa_node": 0, "addressing_mode": "HMM"}
    gpus = [a100(n, pci_bus_id=f"0000:{n:02}:00.0", **place) for n in range(GPUS)]
    listed = [device for gpu in gpus for device in devices.describe(gpu, layout)]
    starts = range(0, len(listed), DEVICES_PER_SLICE)
    for index, start in enumerate(starts):
        body = slice_object(name, listed[start : start + DEVICES_PER_SLICE], index, len(starts))
        api.call("POST", f"{RESOURCE}/resourceslices", body)
    held = [(gpu, device) for gpu in gpus for device in layout.device_names(gpu.name)[:claims]]
    for index, (gpu, device) in enumerate(held):
        add_claim(api, f"team-{(number + index) % NAMESPACES}", name, gpu, device)
    return len(listed), [layout.memory_mib or 40960] * len(held)


def add_claim(api, namespace, node, gpu, device):
    url = f"{RESOURCE}/namespaces/{namespace}/resourceclaims"
    pod, config = {"name": f"{node}-{device}", "uid": str(uuid.uuid4())}, entry(mps(50, "2Gi"))
    metadata = {
        "generateName": f"{pod['name']}-",
        "annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"},
        "finalizers": ["resource.kubernetes.io/delete-protection"],
        "ownerReferences": [pod | {"apiVersion": "v1", "kind": "Pod", "controller": True}],
    }
    requests = [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]
    spec = {"devices": {"requests": requests, "config": [{"opaque": config["opaque"]}]}}
    claim = api.call("POST", url, {"metadata": metadata, "spec": spec})
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    ready = {"type": "Ready", "status": "True", "reason": "Prepared", "lastTransitionTime": NOW}
    data = {"uuid": gpu.uuid, "sharing": "Isolated", "memoryLimit": "2Gi", "memoryUsed": "1Gi"}
    written = {
        "conditions": [ready | {"message": "The device is prepared and verified."}],
        "data": data | {"budgetMode": "Report", "enforcedBy": "None", "why": "It is Report."},
    }
    claim["status"] = {
        "allocation": {
            "devices": {"results": [result(device, pool=node)], "config": [config]},
            "nodeSelector": {"nodeSelectorTerms": [here]},
        },
        "reservedFor": [pod | {"resource": "pods"}],
        "devices": [{"driver": DRIVER, "pool": node, "device": device} | written],
    }
    api.call("PUT", f"{url}/{claim['metadata']['name']}/status", claim)


def lists_served(api):
    """By resource, as the API server counts them."""
    pool = urllib3.PoolManager(ca_certs=str(api.server.ca_file))
    login = {"Authorization": f"Bearer {api.server.token}"}
    text = pool.request("GET", f"{api.server.url}/metrics", headers=login, timeout=60).data.decode()
    ours = "nodes|resourceslices|resourceclaims|devicetaintrules|events"
    series = rf'^apiserver_request_total{{.*,resource="({ours})".*verb="(?:LIST|GET)".* (\d+)$'
    served = Counter()
    for resource, count in re.findall(series, text, re.MULTILINE):
        served[resource] += int(count)
    return served


def server_seconds():
    servers = (p for p in psutil.Process().children() if p.name() in ("etcd", "kube-apiserver"))
    return sum(sum(each.cpu_times()[:2]) for each in servers)


def measure(api, output, file):
    argv = [PROGRAM, "top", "--kubeconfig", api.server.kubeconfig, "--output", output]
    started, served = time.perf_counter(), server_seconds()
    with file.open("w") as printed, subprocess.Popen(argv, stdout=printed) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {
        "seconds": time.perf_counter() - started,
        "MiB": usage.ru_maxrss / 1024,
        "its CPU seconds": usage.ru_utime + usage.ru_stime,
        "the API server's and etcd's": server_seconds() - served,
    }


def test_1000_nodes_and_20000_claims(api, tmp_path):
    for number in range(NAMESPACES):
        api.call("POST", "/api/v1/namespaces", {"metadata": {"name": f"team-{number}"}})
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda number: add_node(api, number), range(NODES)))
    sizes = [mib for _, claims in added for mib in claims]

    runs, before = [], lists_served(api)
    for output in ("text", "json"):
        samples = [measure(api, output, tmp_path / output) for _ in range(RUNS)]
        medians = {key: statistics.median(each[key] for each in samples) for key in samples[0]}
        runs.append({"output": output} | medians)
    pages = {name: count / (2 * RUNS) for name, count in (lists_served(api) - before).items()}

    top = json.loads((tmp_path / "json").read_text())
    assert sum(node["allocated"]["bytes"] for node in top["nodes"]) == sum(sizes) << 20
    assert sum(each["used"]["bytes"] for each in top["namespaces"]) == len(sizes) << 30
    size = {"nodes": NODES, "devices": sum(count for count, _ in added), "claims": len(sizes)}
    assert all(run["seconds"] <= MOST_SECONDS and run["MiB"] <= MOST_MIB for run in runs), runs
    save("top", size | {"runs": runs, "pages": pages})
