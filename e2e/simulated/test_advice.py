"""Where Kubernetes itself is in the way, the plugin says so, and what it advises works."""

import json

from e2e.harness.manifests import container, pod, pod_with_claim, request
from e2e.harness.waiting import eventually
from e2e.harness.why import why

LIMITS = {"limits": {"nvidia.com/gpu": 1}}


def follow_advice(cluster, event):
    cluster.exec("sh", "-c", event["message"].partition("run: ")[2] or "false")


def test_pods_with_limits_are_told_what_keeps_their_gpus(cluster, namespace):
    main, brief = (container(name, resources=LIMITS) for name in ("main", "brief"))
    brief["command"] = ["true"]
    namespace.apply(pod("deleted", main), pod("done", brief, restartPolicy="Never"))
    namespace.wait_ready("deleted")
    namespace.kubectl("delete", "pod", "deleted", "--cascade=foreground", "--wait=false")
    namespace.apply(pod("double", main, initContainers=[brief]))

    assert "brief" in namespace.wait_event("InitContainerHoldsGPU", "double")["message"]
    assert len(namespace.allocation("double")) == 2
    why(namespace, "double", "InitContainerHoldsGPU", "brief")

    namespace.wait_event("FinishedPodHoldsGPU", "done")
    why(namespace, "done", "FinishedPodHoldsGPU")
    why(namespace, "deleted", "ClaimStuckDeleting")
    namespace.apply(pod("six", container("main", resources={"limits": {"nvidia.com/gpu": 6}})))
    told = why(namespace, "six", "ClaimStuckDeleting", "would fit on node1")["message"]
    event = namespace.wait_event("ClaimStuckDeleting", "deleted")
    assert told.endswith(event["message"].partition("run: ")[2])
    follow_advice(cluster, event)
    why(namespace, "six", "FinishedPodHoldsGPU", "/done", "would fit on node1")
    namespace.kubectl("delete", "pod", "six", "done", "double", "--wait=false")
    eventually(lambda: not namespace.list("pods,resourceclaims"), "pods and claims to go")


def test_the_zero_that_a_device_plugin_left_is_named_with_a_command_that_helps(cluster, namespace):
    def set_amount(amount):
        entry = {"nvidia.com/gpu": amount}
        patch = json.dumps({"status": {"capacity": entry, "allocatable": entry}})
        cluster.kubectl("patch", "node/node1", "--subresource=status", "--type=merge", "-p", patch)

    def events():
        selector = "--field-selector=reason=StaleExtendedResource"
        return json.loads(cluster.kubectl("get", "events", selector, "--output=json"))["items"]

    set_amount("0")
    try:
        namespace.apply(pod("waiting", container("main", resources=LIMITS)))
        assert "Insufficient" in namespace.wait_event("FailedScheduling", "waiting")["message"]
        event = eventually(events, "an event on the node")[0]
        assert "StaleExtendedResource" in cluster.kubectl("describe", "node", "node1")
        why(namespace, "waiting", "StaleExtendedResource", event["message"].partition("run: ")[2])

        follow_advice(cluster, event)

        namespace.wait_ready("waiting")
    finally:
        set_amount(None)


def test_an_older_manifest_gets_the_gpu_of_its_index(namespace, driver):
    selector = {"cel": {"expression": "device.attributes['gpu.nvidia.com'].index == 1"}}

    namespace.apply(*pod_with_claim("second", requests=[request(selectors=[selector])]))

    assert namespace.allocation("second") == {"gpu": [f"gpu-{driver.gpus[1].minor}"]}
