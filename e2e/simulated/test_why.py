"""`kubectl gpu why` on the real scheduler and kubelet. Other tests ask it too, as they go."""

import json

import pytest

from e2e.harness import api
from e2e.harness.kubectl_gpu import kubectl_gpu
from e2e.harness.manifests import (
    DRIVER,
    claim,
    claim_template,
    container,
    deployment,
    mps,
    on_gpu,
    pod,
    pod_with_claim,
    request,
)
from e2e.harness.waiting import eventually
from e2e.harness.why import why

ATTRIBUTES = f"device.attributes['{DRIVER}']"
ONE_GPU = {"nvidia.com/gpu": 1}


def asking(name, **fields):
    return pod_with_claim(name, requests=[request(**fields)])


def selecting(name, *expressions):
    return asking(name, selectors=[{"cel": {"expression": each}} for each in expressions])


def limited(name, limits, **fields):
    return pod(name, container("main", resources={"limits": limits}), **fields)


def from_template(name, template):
    uses = [{"name": "gpu", "resourceClaimTemplateName": template}]
    return pod(name, container("main", "gpu"), resourceClaims=uses)


def test_each_mistake_in_a_manifest_is_named(namespace):
    apart = claim("apart", requests=[request(count=2)])
    apart["spec"]["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/uuid"}]
    greedy = container("main", "greedy")
    greedy["resources"]["requests"] = {"cpu": "1000"}
    namespace.apply_at_once(
        *asking("class", device_class="gpu.nvidia.con"),
        *asking("mig", device_class="mig.nvidia.com"),
        *selecting("selector", f"{ATTRIBUTES}.index < 2", f"{ATTRIBUTES}.brand == 'GeForce'"),
        *selecting("attribute", f"{ATTRIBUTES}.productname == 'A100'"),
        *asking("nine", count=9),
        *asking("huge", capacity={"requests": {"memory": "80Gi"}}),
        *asking("capacity", capacity={"requests": {"memroy": "1Gi"}}),
        apart,
        pod("apart", container("main", "apart")),
        pod("no-claim", container("main", "gone")),
        from_template("no-template", "gone"),
        limited("resource", {"nvidia.com/gpus": 1}),
        *pod_with_claim("elsewhere", nodeSelector={"zone": "b"}),
        *pod_with_claim("bypass", nodeName="node1"),
        claim("greedy"),
        pod("greedy", greedy),
        pod("no-gpu", container("main"), nodeSelector={"zone": "b"}),
        pod("no-image", container("main", image="localhost/none", imagePullPolicy="Never")),
        *pod_with_claim("config", mps(memory="41Gi")),
    )

    why(namespace, "class", "NoSuchClass", "gpu.nvidia.con", f"Did you mean {DRIVER}?")
    why(namespace, "mig", "ClassHasNoDevices", f"has devices ({DRIVER})")
    why(namespace, "selector", "SelectorMatchesNothing", "GeForce", 'Their brand is "Nvidia"')
    why(namespace, "attribute", "SelectorFails", "productname", "Did you mean productName?")
    why(namespace, "nine", "TooLarge", "9 devices", "more than 8")
    why(namespace, "huge", "TooLarge", "80Gi", "more than 40Gi")
    why(namespace, "capacity", "NoSuchCapacity", "Did you mean memory?")
    why(namespace, "apart", "TooLarge", f"constraint on {DRIVER}/uuid")
    why(namespace, "no-claim", "ClaimMissing", "gone")
    why(namespace, "no-template", "TemplateMissing", "gone")
    why(namespace, "resource", "NoSuchResource", "Did you mean nvidia.com/gpu?")
    why(namespace, "elsewhere", "NodeRuledOut", "nodeSelector")
    why(namespace, "bypass", "SchedulerBypassed")
    why(namespace, "greedy", "NotAboutGPUs", "node1 has the GPUs", "Insufficient cpu")
    why(namespace, "no-gpu", "NotAboutGPUs", "didn't match Pod's node affinity")
    why(namespace, "no-image", "ContainerWaiting", "ErrImageNeverPull")
    why(namespace, "config", "PrepareFailed", "defaultPinnedDeviceMemoryLimit")


def test_a_quota_is_named_for_a_template_for_limits_and_for_a_pod_never_created(namespace):
    hard = {f"{DRIVER}.deviceclass.resource.k8s.io/devices": "0", "requests.nvidia.com/gpu": "1"}
    url = f"/api/v1/namespaces/{namespace.name}/resourcequotas"
    api.call(namespace.cluster, "POST", url, {"metadata": {"name": "team"}, "spec": {"hard": hard}})
    eventually(lambda: api.call(namespace.cluster, "GET", f"{url}/team")["status"], "the quota")
    two = limited("two", {"nvidia.com/gpu": 2}, restartPolicy="Never")
    job = {"metadata": {"name": "two"}, "spec": {"template": {"spec": two["spec"]}}}
    api.call(namespace.cluster, "POST", f"/apis/batch/v1/namespaces/{namespace.name}/jobs", job)
    namespace.apply_at_once(
        claim_template(claim("gpu")),
        from_template("templated", "gpu"),
        limited("limits", ONE_GPU),
        deployment(limited("two", {"nvidia.com/gpu": 2})),
    )

    for target in "templated", "limits":
        why(namespace, target, "QuotaExceeded", "team", "deviceclass.resource.k8s.io/devices=0")
    for target in "deployment/two", "job/two":
        assert not why(namespace, target, "QuotaExceeded", "team", "nvidia.com/gpu=2")["pod"]


def test_a_node_that_is_held_for_preemption_is_named_to_both_sides(cluster, namespace):
    namespace.apply(*pod_with_claim("urgent", nodeSelector={"zone": "b"}))
    uid = namespace.get("pod", "urgent")["metadata"]["uid"]
    cluster.kubectl("taint", "node", "node1", f"dra-driver/preemption={uid}:NoSchedule")
    try:
        namespace.apply(*pod_with_claim("other"))

        why(namespace, "urgent", "Preempting", "node1")
        why(namespace, "other", "NodeHeld", "node1")
        namespace.clear()
    finally:
        cluster.kubectl("taint", "node", "node1", "dra-driver/preemption-")


@pytest.fixture
def as_tenant(cluster, namespace, tmp_path):
    """Runs the installed plugin, for somebody who may read only that namespace."""
    resources = "pods,deployments,events,resourceclaims,resourceclaimtemplates"
    namespace.kubectl("create", "role", "read", "--verb=get,list", f"--resource={resources}")
    account = f"--serviceaccount={namespace.name}:default"
    namespace.kubectl("create", "rolebinding", "read", "--role=read", account)
    config = json.loads(cluster.kubectl("config", "view", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "default").strip()}
    config["contexts"][0]["context"]["namespace"] = namespace.name
    (file := tmp_path / "kubeconfig").write_text(json.dumps(config))
    return lambda *words: kubectl_gpu(cluster, "why", *words, f"--kubeconfig={file}", check=False)


def test_a_full_node_and_a_cordoned_gpu_for_an_operator_and_for_a_tenant(
    cluster, namespace, driver, plugin, as_tenant
):
    uuid = driver.gpu_by_minor(0).uuid
    cluster.kubectl("annotate", "node", "node1", f"dra-driver/cordon-{uuid}=fan")
    try:
        plugin.wait_published("gpu-0", lambda device: device.get("taints"))
        namespace.run(*asking("seven", count=7))
        namespace.apply(deployment(limited("two", {"nvidia.com/gpu": 2})))
        namespace.apply(*asking("that", selectors=on_gpu(uuid)), *asking("class", device_class="x"))

        why(namespace, "seven", "Running", "node1")
        why(namespace, "deployment/two", "AllTaken", f"{namespace.name} (1)")
        seen = as_tenant("deployment/two")
        assert (seen.returncode, seen.stdout.count("\n")) == (1, 1), seen.stderr
        for words in ": Unknown. ", "cannot allocate all claims", "may not read deviceclasses":
            assert words in seen.stdout
        assert json.loads(as_tenant("class", "-o", "json").stdout)["reason"] == "NoSuchClass"

        advice = why(namespace, "that", "GPUCordoned", "gpu-0 of node1", "fan")["message"]
        kubectl_gpu(cluster, *advice.partition("run: kubectl gpu ")[2].split())
        namespace.wait_ready("that")
    finally:
        cluster.kubectl("annotate", "node", "node1", f"dra-driver/cordon-{uuid}-")
        plugin.wait_published("gpu-0", lambda device: not device.get("taints"))
