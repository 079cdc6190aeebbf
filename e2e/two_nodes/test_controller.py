"""The optional controller, with the real scheduler, kubelet and disruption budgets."""

import pytest

from e2e.harness import api
from e2e.harness.manifests import (
    DRIVER,
    claim,
    claim_template,
    container,
    deployment,
    on_node,
    pod,
    slices,
)
from e2e.harness.namespace import Namespace, is_ready
from e2e.harness.plugin import RELEASE
from e2e.harness.processes import first_process
from e2e.harness.waiting import eventually
from e2e.harness.why import why

HOLD = "dra-driver/preemption"
PRIORITIES = {"urgent": "PreemptLowerPriority", "polite": "Never"}


@pytest.fixture(scope="module", autouse=True)
def controller(cluster):
    """Returns a function that gives its process."""
    for name, policy in PRIORITIES.items():
        options = "--value=1000", f"--preemption-policy={policy}"
        cluster.kubectl("create", "priorityclass", name, *options)

    def pods():
        selector = "app.kubernetes.io/name=dra-driver-controller"
        return Namespace(cluster, RELEASE).list("pods", labelSelector=selector)

    def process():
        (found,) = eventually(lambda: list(filter(is_ready, pods())), "the controller")
        return first_process(cluster, found["status"]["containerStatuses"][0]["containerID"])

    yield process
    cluster.kubectl("delete", "priorityclass", *PRIORITIES)


def with_template(name, template, *, stops_slowly=False, **fields):
    command = {"command": ["sleep", "infinity"]} if stops_slowly else {}
    uses = [{"name": "gpu", "resourceClaimTemplateName": template}]
    return pod(name, container("main", "gpu", **command), resourceClaims=uses, **fields)


def pods_of(namespace, app):
    return namespace.list("pods", labelSelector=f"app={app}")


def ready_pod_of(namespace, app):
    def ready():
        return next(filter(is_ready, pods_of(namespace, app)), None)

    return eventually(ready, f"a Ready pod of {app}")


def test_an_urgent_pod_costs_one_other_even_if_the_controller_is_killed(
    controller, label, namespace
):
    label("halved", "node1")
    namespace.apply(claim_template(claim("half", requests=[slices("half")])))
    running = {}
    for app in ("notebook", "guarded"):  # The younger would go first, but for its budget.
        slow = with_template(app, "half", stops_slowly=True, terminationGracePeriodSeconds=5)
        namespace.apply(deployment(slow))
        running[app] = ready_pod_of(namespace, app)["metadata"]
    namespace.kubectl("create", "pdb", "guarded", "--selector=app=guarded", "--min-available=1")

    def limited(name, count, priority):
        resources = {"limits": {"nvidia.com/half": count}}
        return pod(name, container("main", resources=resources), priorityClassName=priority)

    namespace.apply(limited("polite", 1, "polite"), limited("too-large", 3, "urgent"))
    refusal = namespace.wait_event("PreemptionNotPossible", "too-large")
    assert "would not fit" in refusal["message"]
    why(namespace, "too-large", "TooLarge", "would not fit")
    assert all(is_ready(namespace.get("pod", each["name"])) for each in running.values())
    process = controller()

    namespace.apply(limited("urgent", 1, "urgent"))

    namespace.wait_event("PreemptedForGPU", running["notebook"]["name"])
    process.send("KILL")
    assert HOLD in str(namespace.get("node", "node1")["spec"])
    why(namespace, "urgent", "Preempting", "node1")
    namespace.wait_ready("urgent")
    eventually(lambda: HOLD not in str(namespace.list("nodes")), "the next controller to tidy up")
    assert namespace.events("Preempting", "urgent")
    assert is_ready(namespace.get("pod", running["guarded"]["name"]))
    (replacement,) = pods_of(namespace, "notebook")
    assert not replacement["spec"].get("nodeName")
    assert not namespace.node_of("polite")
    evicted = {each["involvedObject"]["uid"] for each in namespace.events("Killing")}
    assert evicted == {running["notebook"]["uid"]}
    namespace.kubectl("delete", "pod", running["guarded"]["name"], "--now", "--wait=false")


def test_pods_that_can_never_start_are_evicted_or_told(cluster, namespace):
    namespace.apply(claim_template(claim("gpu")))
    namespace.run(with_template("first", "gpu", **on_node("node1")))
    (taken,) = namespace.allocation("first")["gpu"]
    # They wait for a label, so that the test can play a scheduler that makes mistakes.
    gate = {"nodeSelector": {"go": "true"}}
    namespace.apply(*(deployment(with_template(app, "gpu", **gate)) for app in ("twice", "gone")))
    namespace.apply(with_template("bare", "gpu", **gate))
    stranded = {
        app: eventually(lambda a=app: pods_of(namespace, a), app)[0]["metadata"]["name"]
        for app in ("twice", "gone")
    }
    for name, device in {
        stranded["twice"]: taken,
        stranded["gone"]: "gpu-8",
        "bare": "gpu-9",
    }.items():
        allocate(namespace, name, device)

    cluster.kubectl("label", "nodes", "--all", "go=true")
    try:
        for app, cause in (("gone", "no longer offers gpu-8"), ("twice", "also given")):
            assert cause in namespace.wait_event("EvictedToReschedule", stranded[app])["message"]
            assert ready_pod_of(namespace, app)["metadata"]["name"] != stranded[app]
    finally:
        cluster.kubectl("label", "nodes", "--all", "go-")

    assert "No owner" in namespace.wait_event("CannotStart", "bare")["message"]
    why(namespace, "bare", "DeviceMissing", "gpu-9")
    assert "deletionTimestamp" not in namespace.get("pod", "bare")["metadata"]
    assert is_ready(namespace.get("pod", "first"))


def allocate(namespace, name, device):
    def claims():
        return namespace.get("pod", name)["status"].get("resourceClaimStatuses")

    (made,) = eventually(claims, f"the claim of {name}")
    result = {"request": "gpu", "driver": DRIVER, "pool": "node1", "device": device}
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node1"]}]}
    allocation = {"devices": {"results": [result]}, "nodeSelector": {"nodeSelectorTerms": [term]}}
    found = namespace.get("resourceclaim", made["resourceClaimName"])
    url = f"{api.path('resourceclaim', namespace.name)}/{made['resourceClaimName']}/status"
    api.call(namespace.cluster, "PUT", url, found | {"status": {"allocation": allocation}})
