"""MIG devices on demand, with the real scheduler and kubelet."""

from dataclasses import replace

import pytest

from e2e.harness import guides
from e2e.harness.manifests import DRIVER, config, container, pod, pod_with_claim, request
from e2e.harness.namespace import Namespace
from e2e.harness.node import failed_calls
from e2e.harness.waiting import eventually
from e2e.mig.conftest import OPTIONS
from hack.released import last_release

LIMITED = config(
    kind="MigDeviceConfig",
    sharing={"strategy": "MPS", "mpsConfig": {"defaultPinnedDeviceMemoryLimit": "2Gi"}},
)


def mig_pod(name, profile, *configs):
    selector = {"cel": {"expression": f"device.attributes['{DRIVER}'].profile == '{profile}'"}}
    asked = request(device_class="mig.nvidia.com", selectors=[selector])
    return pod_with_claim(name, *configs, requests=[asked])


def profiles(driver):
    return sorted(each.profile for each in driver.gpu_instances(0))


def wait_at_scheduler(namespace, *objects):
    namespace.apply(*objects)
    assert namespace.node_of(objects[-1]["metadata"]["name"]) is None


def test_the_guides_claim_is_held_to_its_limit_and_then_the_gpu_is_whole(
    cluster, namespace, tmp_path
):
    default = Namespace(cluster, "default")
    try:
        shell = guides.Shell(cluster, tmp_path)
        for step in guides.steps(next(page for page in guides.GUIDES if page.name == "mig.md")):
            shell.run(step)
        assert default.container("mig-on-demand").is_limited_to(2)
        wait_at_scheduler(namespace, *pod_with_claim("whole"))
    finally:
        default.clear()

    namespace.wait_ready("whole")
    assert namespace.container("whole").can_allocate(70 * 1024)


def test_seven_fill_the_gpu_and_the_eighth_waits_at_the_scheduler(namespace, driver):
    names = [f"small-{number}" for number in range(7)]
    limits = {"limits": {"nvidia.com/mig-1g.10gb": 1}}  # As under the device plugin.
    namespace.run(
        pod(names[0], container("main", resources=limits)),
        *(each for name in names[1:] for each in mig_pod(name, "1g.10gb")),
    )

    seen = {f"MIG-{namespace.container(name).view().uuid[4:]}" for name in names}
    assert (len(seen), seen) == (7, {each.uuid for each in driver.mig_devices(0)})
    wait_at_scheduler(namespace, *mig_pod("eighth", "1g.10gb"))

    namespace.delete("pod", names[3])
    namespace.wait_ready("eighth")
    assert failed_calls(namespace, "prepare") == []


def test_mixed_sizes_come_and_go(namespace, driver):
    namespace.run(*mig_pod("a", "1g.10gb"), *mig_pod("b", "4g.40gb"), *mig_pod("c", "1g.20gb"))
    client = namespace.container("c").start_client().wait_running()
    wait_at_scheduler(namespace, *mig_pod("d", "3g.40gb", LIMITED))

    namespace.delete("pod", "b")
    namespace.wait_ready("d")
    wait_at_scheduler(namespace, *mig_pod("e", "2g.20gb"))
    namespace.delete("pod", "a")
    namespace.wait_ready("e")

    assert profiles(driver) == ["1g.20gb", "2g.20gb", "3g.40gb"]
    assert client.is_running()
    assert namespace.container("d").is_limited_to(2)
    assert failed_calls(namespace, "prepare") == []


@pytest.mark.usefixtures("roles_go_missing")
def test_after_a_reboot_the_same_pod_runs_on_a_new_instance(cluster, namespace, driver, plugin):
    namespace.run(*mig_pod("tenant", "2g.20gb", LIMITED))
    before = namespace.container("tenant").view()

    cluster.nodes[0].reboot()

    def runs_again():
        (status,) = namespace.get("pod", "tenant")["status"]["containerStatuses"]
        return status["restartCount"] > 0 and status["ready"]

    eventually(runs_again, "the pod to run again", 120)
    after = namespace.container("tenant").view()
    assert (after.uuid != before.uuid, after.free_mib) == (True, 2048)
    assert profiles(driver) == ["2g.20gb"]
    plugin.pod()


@pytest.mark.timeout(600, func_only=True)
def test_the_last_release_hands_out_nothing_of_a_live_instance(cluster, namespace, driver, plugin):
    namespace.run(*mig_pod("stays", "3g.40gb", LIMITED), *mig_pod("goes", "1g.10gb"))
    held = {namespace.allocation(name)["gpu"][0] for name in ("stays", "goes")}
    client = namespace.container("stays").start_client().wait_running()

    try:
        values = ("featureGates.DynamicMIG=true",)
        cluster.up(replace(OPTIONS, plugin_from=last_release().commit, helm_values=values))
        eventually(lambda: plugin.devices().keys() == held, "only the instances to be published")
        wait_at_scheduler(namespace, *pod_with_claim("whole"))
        wait_at_scheduler(namespace, *mig_pod("rival", "3g.40gb"))
        namespace.delete("pods", "goes", "rival", "whole")
        assert profiles(driver) == ["1g.10gb", "3g.40gb"]
    finally:
        cluster.up(OPTIONS)

    eventually(lambda: profiles(driver) == ["3g.40gb"], "what was left to be destroyed")
    assert client.is_running()
    assert namespace.container("stays").is_limited_to(2)
