"""The policies that keep a resource limit's slices on one GPU, on a real API server."""

import json
from contextlib import contextmanager

import pytest
import urllib3

from tests.harness.api import PODS
from tests.harness.chart import every, kubectl, render
from tests.harness.sharing import node_config, sizes
from tests.harness.waiting import eventually

CONFIG = node_config(
    {"name": "small", "size": "2Gi", "keepTogether": 5, "resourceName": "example.com/small"},
    sizes(10, 20) | {"keepTogether": 2},
    {"name": "loose", "size": "4Gi"},
)
VALUES = f"--set-json=config={json.dumps(CONFIG)}"
CAN_MUTATE = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"
SMALL, LARGE, LOOSE = "example.com/small", "nvidia.com/gpu-10gb", "nvidia.com/loose"


def policies(*args):
    found = render(VALUES, *args)
    return [each for each in found if each["metadata"]["name"].endswith("-keep-together")]


def pod(*limits, init=(), name="kept"):
    def containers(prefix, every_limit):
        return [
            {"name": f"{prefix}{number}", "image": "none"}
            | ({"resources": {"limits": each}} if each else {})
            for number, each in enumerate(every_limit)
        ]

    spec = {"containers": containers("main", limits), "initContainers": containers("init", init)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def admitted(api, body):
    """Each container's limits, or the refusal."""
    with urllib3.PoolManager(ca_certs=str(api.server.ca_file)) as pool:
        headers = {"Authorization": f"Bearer {api.server.token}"}
        url = f"{api.server.url}{PODS}?dryRun=All"
        reply = pool.request("POST", url, json=body, headers=headers, timeout=30).json()
    if reply["kind"] == "Status":
        return reply["message"]
    containers = [*reply["spec"].get("initContainers", []), *reply["spec"]["containers"]]
    assert all(c["resources"].get("limits") == c["resources"].get("requests") for c in containers)
    return [each["resources"].get("limits") for each in containers]


@contextmanager
def installed(api, objects, outcome):
    """`outcome` is a part of what a limit of 2 leads to once they are in force."""
    kubectl(api, "create", objects=objects)
    try:
        eventually(lambda: outcome in str(admitted(api, pod({SMALL: 2}))))
        yield
    finally:
        kubectl(api, "delete", "--wait=false", objects=objects)


@pytest.fixture(scope="module")
def older_pod(api):
    """Made before the policy, which is then in force."""
    api.call("POST", PODS, pod({SMALL: 3}, name="older"))
    with installed(api, policies(), "denied"):
        yield f"{PODS}/older"
    api.call("DELETE", f"{PODS}/older")


def test_a_cluster_that_cannot_mutate_tells_the_user_what_to_write(api, older_pod):
    assert f"Write {SMALL}.x5: 1, which is" in admitted(api, pod({}, {SMALL: 5}))
    assert admitted(api, pod({f"{SMALL}.x5": 1})) == [{f"{SMALL}.x5": "1"}]


class TestWithMutation:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _mutating(cls, api, older_pod):
        objects = [each for each in policies(CAN_MUTATE) if each not in policies()]
        with installed(api, objects, f"[{{'{SMALL}.x2'"):
            yield

    def test_each_limit_of_several_slices_becomes_one_device(self, api):
        body = pod({SMALL: 5, LARGE: "2", "cpu": 2}, {}, {SMALL: 1, LOOSE: 2}, init=[{SMALL: 2}])

        assert admitted(api, body) == [
            {f"{SMALL}.x2": "1"},
            {f"{SMALL}.x5": "1", f"{LARGE}.x2": "1", "cpu": "2"},
            None,
            {SMALL: "1", LOOSE: "2"},
        ]

    @pytest.mark.parametrize(
        ("limits", "advice"),
        [
            ({SMALL: 6}, f"Ask for at most 5 of {SMALL}"),
            ({SMALL: 1000}, f"Ask for at most 5 of {SMALL}"),
            ({f"{LARGE}.x2": 2}, f"Ask for at most 2 of {LARGE}"),
            ({SMALL: 2, f"{SMALL}.x2": 1}, "could get slices of several GPUs"),
        ],
    )
    def test_what_could_still_span_gpus_is_refused(self, api, limits, advice):
        assert advice in admitted(api, pod(limits))

    def test_pods_can_be_applied_again_and_changed(self, api, older_pod):
        again = pod({SMALL: 3}, name="again")
        again["metadata"]["namespace"] = "tenants"
        kubectl(api, "apply", objects=[again])
        kubectl(api, "apply", objects=[again])
        api.call("DELETE", f"{PODS}/again")

        older = api.call("GET", older_pod)
        older["metadata"]["labels"] = {"changed": "true"}
        (container,) = api.call("PUT", older_pod, older)["spec"]["containers"]
        assert container["resources"]["limits"] == {SMALL: "3"}


def test_each_size_and_each_multiple_has_a_class_and_a_resource():
    classes = {
        each["metadata"]["name"]: each["spec"] for each in every("DeviceClass", render(VALUES))
    }

    assert classes["gpu-20gb.gpu.nvidia.com"]["extendedResourceName"] == "nvidia.com/gpu-20gb"
    assert classes["small.x5.gpu.nvidia.com"]["extendedResourceName"] == f"{SMALL}.x5"
    assert "profile == 'small.x5'" in str(classes["small.x5.gpu.nvidia.com"]["selectors"])
    assert sum(".x" in name for name in classes) == 4 + 1 + 1
