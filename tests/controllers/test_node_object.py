"""Problems that the Node object shows."""

import json
import re
import time
from types import SimpleNamespace

from dra_driver.controllers import node_problems
from dra_driver.problems import Problems
from tests.harness.api import PODS
from tests.harness.reports import problems
from tests.harness.sharing import configure, node_config, register_with_device_plugin
from tests.harness.waiting import eventually


def advertise(rig, resources):
    url = f"/api/v1/nodes/{rig.name}"
    node = rig.api.call("GET", url)
    node["status"]["allocatable"] = resources
    rig.api.call("PUT", f"{url}/status", node)


def test_a_device_plugin_is_a_problem_and_so_is_the_zero_that_it_leaves(make_rig):
    rig = make_rig(gpus=2)
    configure(rig, node_config({"mode": "Excluded", "select": {"uuids": [rig.gpu("gpu-1").uuid]}}))
    register_with_device_plugin(rig, "gpu-0", "gpu-1")
    network_card = {"nvidia.com/hostdev": "4"}
    advertise(rig, {"nvidia.com/gpu.shared": "4"} | network_card)
    rig.start()

    (message,) = eventually(lambda: rig.api.node_events(rig.name, "DevicePluginConflict"))
    assert re.search(r"\(nvidia.com/gpu.shared\).*Excluded", message)

    register_with_device_plugin(rig, "gpu-1")
    advertise(rig, {"nvidia.com/gpu.shared": "2", "nvidia.com/gpu": "0"})
    eventually(lambda: problems(rig).keys() == {"StaleExtendedResource"})
    saved = eventually(lambda: problems(rig).get("StaleExtendedResource"))
    patch = json.loads(saved.split("'")[-2])
    assert patch["status"]["capacity"] == {"nvidia.com/gpu": None}

    advertise(rig, {"nvidia.com/mig-1g.5gb": "0"} | network_card)  # No device has that name.
    eventually(lambda: not problems(rig))

    rig.driver.create_mig_device(0, "1g.5gb", 0)
    rig.restart()
    eventually(lambda: "nvidia.com/mig-1g.5gb" in problems(rig).get("StaleExtendedResource", ""))


def test_an_old_kubelet_is_a_problem_and_a_gpu_taint_is_until_a_pod_tolerates_it(make_rig):
    rig = make_rig(gpus=1, kubelet_version="v1.34.1")
    node = rig.api.call("GET", f"/api/v1/nodes/{rig.name}")
    node["spec"]["taints"].append({"key": "nvidia.com/gpu", "effect": "NoSchedule"})
    rig.api.call("PUT", f"/api/v1/nodes/{rig.name}", node)
    pod = rig.api.new_pod(rig.name, {"main": [(rig.claim("gpu-0"), None)]})
    rig.start()

    eventually(lambda: problems(rig).keys() == {"KubeletTooOld", "NodeTainted"})

    body = rig.api.call("GET", f"{PODS}/{pod.name}")
    body["spec"]["tolerations"].append({"key": "nvidia.com/gpu", "operator": "Exists"})
    rig.api.call("PUT", f"{PODS}/{pod.name}", body)
    eventually(lambda: problems(rig).keys() == {"KubeletTooOld"})


def test_watches_and_events_that_stay_broken_are_problems(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(node_problems, "time", clock)
    current = Problems()
    informer = SimpleNamespace(name="node", is_current=False, by_uid={})
    events = SimpleNamespace(forbidden_since=time.monotonic())
    checks, seen = (
        node_problems.ClusterProblems(informer, informer, events, current, None, None),
        [],
    )

    for seconds in (10, 30):
        clock.now = time.monotonic() + seconds
        checks.reconcile()
        seen.append([problem.reason for problem in current.current()])

    assert seen == [[], ["EventsForbidden", "WatchFailed"]]
