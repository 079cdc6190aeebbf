"""No pod stays Terminating, and none needs the kubelet restarted."""

import pytest

from e2e.harness.manifests import (
    claim,
    container,
    example,
    mps,
    on_gpu,
    pod,
    pod_with_claim,
    request,
)
from e2e.harness.namespace import FAILED_PREPARE, is_ready
from e2e.harness.node import failed_calls, set_faults
from e2e.harness.processes import Mps
from e2e.harness.waiting import eventually
from e2e.harness.why import why
from hack.footprint import Footprint


@pytest.fixture
def decoys(driver):
    """Programs in the driver root that fail, and leave a mark in the returned file if run."""
    directory = driver.program("nvidia-smi").parent
    mark = directory / "a-decoy-ran"
    paths = [directory / name for name in ("mount", "umount", "sh", "chroot", "nsenter")]
    for path in paths:
        path.write_text('#!/bin/sh\n: > "${0%/*}/a-decoy-ran"\nexit 1\n')
        path.chmod(0o755)
    yield mark
    for path in (*paths, mark):
        path.unlink(missing_ok=True)


def test_pods_finish_whatever_state_their_mps_is_in(cluster, namespace, driver, plugin, decoys):
    namespace.apply(*pod_with_claim("unknown", mps(threads=150)))
    names = ("frozen", "stubborn", "busy-mount")
    namespace.run(*(each for name in names for each in pod_with_claim(name, mps(memory="4Gi"))))
    namespace.wait_event(FAILED_PREPARE, "unknown")

    namespace.container("frozen").start_client().wait_running()
    Mps(namespace, "frozen").daemon().send("STOP")
    set_faults(driver, server_ignores_signals=True)
    namespace.container("stubborn").start_client().wait_running()
    stubborn = Mps(namespace, "stubborn")
    with (Mps(namespace, "busy-mount").directory / "shm/held").open("w"):
        namespace.delete("pods", "--all")
        assert Footprint.of(cluster).held() == {}

    assert failed_calls(namespace, "unprepare") == []
    assert not decoys.exists()
    logged = [line for line in plugin.logs(1000).splitlines() if stubborn.uid in line]
    assert any("Cmd:quit -t" in line for line in logged), "it should be asked before it is killed"


def test_a_pod_finishes_without_a_gpu_driver_and_its_gpu_is_restored_later(
    cluster, namespace, driver
):
    namespace.run(*pod_with_claim("tenant", mps(memory="4Gi")))
    its_mps = Mps(namespace, "tenant")

    def delete_pod():
        namespace.delete("pod", "tenant")
        assert its_mps.is_released()
        assert list(Footprint.of(cluster).held()) == ["gpu_modes"]

    cluster.replace_driver_root(driver.root, while_unmounted=delete_pod)

    eventually(lambda: not Footprint.of(cluster).held(), "the compute mode to be restored")
    cluster.wait_for_gpus()


def test_force_deleted_pods_run_again_when_applied_again(namespace):
    limit = mps(memory="10Gi")
    manifests = (
        *example("mps"),
        claim("kept", limit),
        pod("claim-kept", container("first", "kept")),
        claim("replaced", limit),
        pod("claim-replaced", container("first", "replaced")),
    )
    pods = ("mps", "claim-kept", "claim-replaced")
    namespace.run(*manifests)
    for name in pods:
        namespace.container(name, "first").start_client().wait_running()

    namespace.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
    namespace.delete("resourceclaim", "replaced")
    namespace.apply(*manifests)

    def is_forgotten():
        return any("claim info" in e["message"] for e in namespace.events("Failed", "claim-kept"))

    eventually(lambda: is_ready(namespace.get("pod", "claim-kept")) or is_forgotten(), "a verdict")
    if is_forgotten():  # A race in the kubelet: see docs/troubleshooting.md.
        namespace.delete("pod", "claim-kept")
    namespace.run(*manifests)

    for name in pods:
        assert namespace.container(name, "first").is_limited_to(10)


def test_a_container_without_a_cuda_process_keeps_its_gpu_when_its_claim_is_gone(namespace, driver):
    same_gpu = [request(selectors=on_gpu(driver.gpu_by_minor(0).uuid))]
    namespace.run(*pod_with_claim("idle", requests=same_gpu))
    uid = namespace.get("resourceclaim", "idle")["metadata"]["uid"]

    namespace.kubectl("delete", "resourceclaim", "idle", "--wait=false")
    no_finalizers = '--patch={"metadata": {"finalizers": null}}'
    namespace.kubectl("patch", "resourceclaim", "idle", "--type=merge", no_finalizers)
    namespace.apply(*pod_with_claim("next", requests=same_gpu))

    assert uid in namespace.wait_event(FAILED_PREPARE, "next")["message"]
    why(namespace, "next", "DeviceBusy", uid)
    assert namespace.container("idle").gpus() == ["gpu-0"]


def test_what_happens_while_the_plugin_is_down_is_put_right_unaided(namespace, plugin):
    namespace.run(*pod_with_claim("leaving", mps()), *pod_with_claim("staying", mps(memory="4Gi")))
    leaving, staying = Mps(namespace, "leaving"), Mps(namespace, "staying")
    daemon = staying.daemon()

    with plugin.stopped():
        namespace.kubectl("delete", "pod", "leaving", "--wait=false")
        daemon.send("KILL")
        eventually(lambda: failed_calls(namespace, "unprepare"), "a failed unprepare")
        why(namespace, "leaving", "Terminating", "plugin pod")
        namespace.apply(pod("joining", container("main", "leaving"), nodeName="node1"))
        why(namespace, "joining", "PluginNotRunning")
        namespace.kubectl("delete", "resourceslices", "--all")  # As the kubelet does after 30 s.
        namespace.apply(*pod_with_claim("new"))
        why(namespace, "new", "NoGPUsPublished", "plugin's pods")
        namespace.kubectl("delete", "pod", "joining", "new", "--wait=false")

    staying.wait_replaced(daemon)
    eventually(lambda: len(namespace.list("pods")) == 1, "the deleted pod to finish")
    assert leaving.is_released()
    assert namespace.container("staying").is_limited_to(4)
