"""The controller's part of the chart, and what its account may change."""

import json

import urllib3

from tests.harness.api import NAMESPACE, PODS
from tests.harness.chart import NVIDIA_VALUES, every, kubectl, only, render
from tests.harness.waiting import eventually

ON = "--set=controller.enabled=true", f"--namespace={NAMESPACE}"
HOLD = {"key": "dra-driver/preemption", "value": "uid", "effect": "NoSchedule"}


def test_it_is_off_by_default_and_preempts_only_when_asked():
    def arguments(*values):
        return only("Deployment", render(*values))["spec"]["template"]["spec"]["containers"][0][
            "args"
        ]

    assert not every("Deployment", render(NVIDIA_VALUES))
    assert "--preemption" not in arguments(*ON)
    assert "--preemption" in arguments(*ON, "--set=controller.preemption=true")


def test_it_and_the_plugin_can_start_on_a_held_node():
    objects = render(*ON, "--set=controller.preemption=true")
    for kind in ("Deployment", "DaemonSet"):
        tolerations = only(kind, objects)["spec"]["template"]["spec"]["tolerations"]
        assert {"key": HOLD["key"], "operator": "Exists"} in tolerations


def test_it_may_change_nothing_but_its_own_taint_and_toleration(api):
    objects = [each for each in render(*ON) if each["metadata"]["name"].endswith("-controller")]
    kubectl(api, "create", "--validate=strict", objects=objects)
    node = f"/api/v1/nodes/{api.new_node()}"
    pod = f"{PODS}/{api.new_pod('none', {'main': []}).name}"
    taints = api.call("GET", node)["spec"]["taints"]
    tolerations = api.call("GET", pod)["spec"]["tolerations"]
    pool = urllib3.PoolManager(ca_certs=str(api.server.ca_file))
    headers = {
        "Authorization": f"Bearer {api.server.token}",
        "Impersonate-User": f"system:serviceaccount:{NAMESPACE}:dra-driver-controller",
        "Content-Type": "application/strategic-merge-patch+json",
    }

    def refusal(url, **patch):
        reply = pool.request(
            "PATCH", f"{api.server.url}{url}?dryRun=All", json.dumps(patch), headers=headers
        )
        return "" if reply.status < 300 else reply.json()["message"]

    for url, patch in [
        (pod, {"spec": {"containers": [{"name": "main", "image": "other"}]}}),
        (pod, {"spec": {"tolerations": [*tolerations, {"operator": "Exists"}]}}),
        (pod, {"metadata": {"labels": {"a": "b"}}}),
        (node, {"spec": {"unschedulable": True}}),
        (node, {"spec": {"taints": []}}),
        (node, {"spec": {"taints": [*taints, HOLD | {"effect": "NoExecute"}]}}),
        (node, {"metadata": {"annotations": {"dra-driver/cordon-x": ""}}}),
    ]:
        eventually(lambda url=url, patch=patch: "may change only" in refusal(url, **patch))
    annotations = {"annotations": {HOLD["key"]: "{}"}}
    assert refusal(node, metadata=annotations, spec={"taints": [*taints, HOLD]}) == ""
    assert refusal(pod, spec={"tolerations": [*tolerations, HOLD]}) == ""
    kubectl(api, "delete", "--wait=false", objects=objects)
