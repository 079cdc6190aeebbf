"""What a user and an operator are shown when MPS or a GPU fails under a running pod."""

import re

import pytest

from e2e.harness.manifests import DRIVER, mps, pod_with_claim, request
from e2e.harness.processes import Mps
from e2e.harness.waiting import eventually
from e2e.harness.why import why
from hack.footprint import Footprint


@pytest.fixture
def lose_gpu(driver, plugin):
    def lose(uuid):
        with driver.edit() as state:
            next(gpu for gpu in state.gpus if gpu.uuid == uuid).lost = True

    yield lose
    for gpu in driver.gpus:
        if gpu.lost:
            driver.reset_gpu(gpu.minor)
    eventually(lambda: not tainted(plugin), "the GPU to be back in service")


def tainted(plugin):
    return [name for name, device in plugin.devices().items() if device.get("taints")]


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_shown(namespace, health, ready, reason):
    def pod_health():
        (container,) = namespace.get("pod", "tenant")["status"]["containerStatuses"]
        claims = container.get("allocatedResourcesStatus", [])
        return [device["health"] for claim in claims for device in claim.get("resources", [])]

    def claim_conditions():
        entries = namespace.device_status("tenant")
        return [(c["status"], c["reason"]) for entry in entries for c in entry["conditions"]]

    eventually(lambda: claim_conditions() == [(ready, reason)], f"{reason} in the claim's status")
    eventually(lambda: pod_health() == [health], f"{health} in the pod's status")


def test_a_frozen_daemon_and_a_lost_gpu_show_in_pod_claim_and_events(namespace, plugin, lose_gpu):
    namespace.run(*pod_with_claim("tenant", mps(threads=50, memory="4Gi")))
    wait_shown(namespace, "Healthy", "True", "Prepared")
    (gpu,) = namespace.allocation("tenant")["gpu"]
    (entry,) = namespace.device_status("tenant")
    assert (entry["driver"], entry["device"]) == (DRIVER, gpu)
    assert [entry["data"]["uuid"]] == plugin.uuids([gpu])
    assert (entry["data"]["memoryLimit"], entry["data"]["activeThreadPercentage"]) == ("4Gi", 50)

    # With a client on it, a frozen daemon is not replaced, so the fault lasts.
    client = namespace.container("tenant").start_client().wait_running()
    assert namespace.name in succeeded(plugin.cli("status"))
    Mps(namespace, "tenant").daemon().send("STOP")
    wait_shown(namespace, "Unhealthy", "False", "MPSDaemonFrozen")
    namespace.wait_event("MPSDaemonFrozen", "tenant")
    assert tainted(plugin) == []

    client.stop()
    wait_shown(namespace, "Healthy", "True", "Prepared")
    assert namespace.container("tenant").mps_limits() == ["50.0", "4G"]

    lose_gpu(entry["data"]["uuid"])
    wait_shown(namespace, "Unhealthy", "False", "GPUUnhealthy")
    assert gpu in namespace.wait_event("GPUUnhealthy", "tenant")["message"]
    assert eventually(lambda: tainted(plugin), "a taint") == [gpu]
    why(namespace, "tenant", "DeviceNotReady", "fallen off the bus")
    namespace.apply(*pod_with_claim("all", requests=[request(count=8)]))
    why(namespace, "all", "GPUUnhealthy", f"{gpu} of node1", "gpu-lost")

    status = plugin.cli("status")
    assert status.returncode == 1, status.stdout + status.stderr

    namespace.delete("pod", "tenant", "all")
    eventually(lambda: not namespace.get("resourceclaim", "tenant")["status"], "deallocation")


def test_a_pause_closes_the_driver_until_resume_without_a_restart(namespace, plugin):
    def has_nvml():
        return any("libnvidia-ml" in each.read("maps") for each in plugin.process().tree())

    gpus = plugin.devices().keys()
    namespace.run(*pod_with_claim("before"))
    refusal = plugin.cli("pause")
    assert (refusal.returncode, f"{namespace.name}/before" in refusal.stdout) == (1, True)
    assert has_nvml()
    namespace.delete("pod", "before")

    with plugin.staying_alive():
        try:
            eventually(lambda: plugin.cli("pause").returncode == 0, "the pause to begin")
            assert not has_nvml()
            eventually(lambda: not plugin.devices(), "the GPUs to be withdrawn")
            namespace.apply(*pod_with_claim("after"))
            why(namespace, "after", "NoGPUsPublished")
        finally:
            succeeded(plugin.cli("resume"))
        eventually(lambda: plugin.devices().keys() == gpus, "the GPUs to be published again")
        namespace.wait_ready("after")


def test_doctor_passes_in_the_plugins_pod_and_leaves_nothing(cluster, plugin):
    report = succeeded(plugin.cli("doctor"))

    for check in ("CDI", "kubelet", "MPS claim"):
        assert re.search(rf"^{check} +ok ", report, re.MULTILINE), report
    assert Footprint.of(cluster).held() == {}
