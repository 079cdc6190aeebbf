"""Each plugin speaks for its own node, and cannot speak for another."""

import json
from datetime import UTC, datetime
from urllib.parse import unquote

import pytest

from e2e.harness.manifests import claim, mps, on_node, pod_with_claim
from e2e.harness.waiting import eventually

WRITES = {"create": 201, "update": 200, "delete": 200}


def caller(call):
    (node,) = call["user"]["extra"]["authentication.kubernetes.io/node-name"]
    return node


def test_each_node_publishes_its_own_gpus(cluster, plugins):
    for node, memory in zip(cluster.nodes, ("40Gi", "81559Mi"), strict=True):
        (published,) = plugins[node.name].slices()
        assert published["spec"]["pool"]["name"] == node.name
        assert [owner["name"] for owner in published["metadata"]["ownerReferences"]] == [node.name]
        assert {
            (device["attributes"]["uuid"]["string"], device["capacity"]["memory"]["value"])
            for device in published["spec"]["devices"]
        } == {(gpu.uuid, memory) for gpu in node.simulated_driver().gpus}


def test_the_audit_log_shows_each_plugin_writing_only_its_own_slices(plugin, plugins, label):
    started, owners = datetime.now(UTC), {}
    for value in ("halved", "excluded", None):  # an update, a deletion, a creation
        owners |= {each["metadata"]["name"]: each["spec"]["nodeName"] for each in plugin.slices()}
        label(value, *plugins)
    owners |= {each["metadata"]["name"]: each["spec"]["nodeName"] for each in plugin.slices()}

    def owner(call):
        if call["verb"] == "create":  # The API server chooses the name.
            return call["requestObject"]["spec"]["nodeName"]
        return owners[call["objectRef"]["name"]]

    def writes():
        return {
            (caller(call), verb, owner(call))
            for verb, status in WRITES.items()
            for call in plugin.api_calls(status)
            if call["verb"] == verb
            and call["objectRef"]["resource"] == "resourceslices"
            and datetime.fromisoformat(call["requestReceivedTimestamp"]) > started
        }

    expected = {(node, verb, node) for node in plugins for verb in WRITES}
    eventually(lambda: writes() >= expected, "the audit log to have each write")
    assert writes() == expected


def test_each_plugin_lists_only_its_own_slices_and_pods(plugin, plugins):
    lists = [
        call
        for call in plugin.api_calls(200)
        if call["verb"] in ("list", "watch")
        and call["objectRef"]["resource"] in ("resourceslices", "pods")
        and not call["user"]["username"].endswith("-controller")
    ]

    assert set(map(caller, lists)) == plugins.keys()
    for call in lists:
        assert f"spec.nodeName={caller(call)}" in unquote(call["requestURI"])


@pytest.mark.parametrize(("own", "other"), [("node1", "node2"), ("node2", "node1")])
def test_one_nodes_token_cannot_write_the_others_slices(cluster, plugins, own, other):
    options = (f"--token={plugins[own].token()}", "--dry-run=server", "--filename=-")

    def attempts(node):
        (stored,) = plugins[node].slices()
        stored |= {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
        new = stored | {"metadata": {"name": "extra"}}
        for verb, document in (("create", new), ("replace", stored), ("delete", stored)):
            yield cluster.exec("kubectl", verb, *options, input=json.dumps(document), check=False)

    for allowed in attempts(own):
        assert allowed.returncode == 0, allowed.stderr
    for refused in attempts(other):
        assert f"the plugin on {own} may change only the ResourceSlices of that" in refused.stderr


def test_one_nodes_token_cannot_report_on_the_others_claim(cluster, namespace, plugins):
    namespace.run(*pod_with_claim("there", mps(), **on_node("node2")))
    eventually(lambda: namespace.device_status("there"), "node2 to report on its claim")

    def report(node):
        return cluster.exec(
            *("kubectl", f"--namespace={namespace.name}", f"--token={plugins[node].token()}"),
            *("apply", "--server-side", "--subresource=status", "--dry-run=server", "--filename=-"),
            input=json.dumps(claim("there") | {"spec": {}, "status": {"devices": []}}),
            check=False,
        )

    assert report("node2").stderr == ""
    assert "only on claims that have a GPU of that node" in report("node1").stderr
