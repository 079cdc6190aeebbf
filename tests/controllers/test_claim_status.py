"""What the plugin writes into a claim's status, on a real API server."""

import json
import re

import pytest
import urllib3

from tests.harness.api import CLAIMS, NAMESPACE
from tests.harness.configs import mps, result, time_slicing
from tests.harness.plugin import Refused
from tests.harness.reports import readiness, status_entries
from tests.harness.sharing import consumed
from tests.harness.waiting import eventually

RBAC = "/apis/rbac.authorization.k8s.io/v1"


def test_status_names_gpu_and_limits_beside_other_drivers_and_is_written_once(make_rig):
    rig = make_rig(gpus=3)
    flag = "--consumable-shares=memory"
    rig.start(flag)
    ours = [consumed("gpu-0", name, memory="4Gi", compute="30", shares="1") for name in "ab"]
    claim = rig.claim([*ours, result("nic-0", "nic", driver="nic.example.com")])
    theirs = {"driver": "nic.example.com", "pool": rig.name, "device": "nic-0", "data": {"a": 1}}
    body = rig.api.get(claim)
    body["status"]["devices"] = [theirs]
    rig.api.call("PUT", f"{CLAIMS}/{claim.name}/status", body)

    rig.plugin.prepare(claim)

    entries = eventually(lambda: status_entries(rig, claim))
    assert {each["shareID"] for each in entries} == {each["shareID"] for each in ours}
    assert entries[0]["data"] == {
        "uuid": rig.gpu("gpu-0").uuid,
        "sharing": "Isolated",
        "memory": "4Gi",
        "memoryUsed": "0",
        "memoryLimit": "4Gi",
        "activeThreadPercentage": 30,
        "budgetMode": "Report",
        "enforcedBy": "None",
        "why": "budgets.mode is Report.",
    }
    assert theirs.items() <= status_entries(rig, claim, "nic.example.com")[0].items()

    rig.processes(claim, "control")[0].kill()
    eventually(lambda: "MPSDaemonRestarted" in str(status_entries(rig, claim)))
    rig.plugin.kill()
    before = status_writes(rig.api)
    rig.start(flag)
    for gpu in ("gpu-1", "gpu-2"):  # By the second, the first pass has been through every claim.
        later = rig.prepared([consumed(gpu, memory="1Gi", compute="0", shares="1")])
        assert readiness(rig, later) == ("True", "Prepared")
    eventually(lambda: status_writes(rig.api) == before + 2)


def test_a_refused_prepare_shows_in_the_status_until_it_succeeds(rig):
    refused = {
        "DeviceMissing": rig.claim("gpu-9"),
        "PrepareFailed": rig.claim("gpu-1", mps(memory="1Gi")),
    }
    rig.set_faults(server_exit_reason="no")
    for reason, claim in refused.items():
        with pytest.raises(Refused):
            rig.plugin.prepare(claim)
        assert readiness(rig, claim) == ("False", reason)

    rig.set_faults(server_exit_reason="")
    rig.plugin.prepare(claim)
    eventually(lambda: readiness(rig, claim) == ("True", "Prepared"))


def test_a_denied_write_fails_no_prepare_and_is_made_up_for_as_is_a_wiped_status(make_rig):
    rig = make_rig(gpus=2)
    everything = ["nodes", "pods", "events", "resourceslices", "resourceclaims"]
    grant = act_as_service_account(rig)
    grant(everything)
    plugin = rig.start()

    claim = rig.prepared("gpu-0", time_slicing("Long"))
    other = rig.prepared("gpu-1", mps(memory="1Gi"))
    eventually(lambda: plugin.log("Could not write a claim's status"))
    assert not status_entries(rig, claim)

    grant(["resourceclaims/status"])
    (entry,) = eventually(lambda: status_entries(rig, claim), 30)
    assert entry["data"]["timeSliceInterval"] == "Long"
    assert eventually(lambda: status_entries(rig, other))[0]["data"]["memoryLimit"] == "1Gi"
    assert [line["level"] for line in plugin.log("Could not write")].count("warning") == 1

    allocation = rig.api.get(claim)["status"]["allocation"]["devices"]
    plugin.unprepare(claim)
    rig.api.allocate(claim, [], [])
    rig.api.allocate(claim, allocation["results"], allocation["config"])
    assert not status_entries(rig, claim)
    plugin.prepare(claim)
    assert readiness(rig, claim) == ("True", "Prepared")


def act_as_service_account(rig):
    """Returns a function that gives the account access to resources."""
    accounts, call = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", rig.api.call
    call("POST", accounts, {"metadata": {"name": rig.name}})
    token = call("POST", f"{accounts}/{rig.name}/token", {"spec": {}})["status"]["token"]
    config = json.loads(rig.api.server.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    (rig.directory / "kubeconfig").write_text(json.dumps(config))
    rig.environment["KUBECONFIG"] = str(rig.directory / "kubeconfig")

    def grant(resources):
        metadata = {"generateName": f"{rig.name}-"}
        rules = [{"apiGroups": ["*"], "resources": resources, "verbs": ["*"]}]
        role = call("POST", f"{RBAC}/clusterroles", {"metadata": metadata, "rules": rules})
        binding = {
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", "name": role["metadata"]["name"]},
            "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": rig.name}],
        }
        call("POST", f"{RBAC}/clusterrolebindings", binding)

    return grant


def status_writes(api):
    """As the API server counts them, so those that changed nothing too."""
    pool = urllib3.PoolManager(ca_certs=str(api.server.ca_file))
    login = {"Authorization": f"Bearer {api.server.token}"}
    text = pool.request("GET", f"{api.server.url}/metrics", headers=login, timeout=30).data.decode()
    series = (
        r'^apiserver_request_total{code="200".*resource="resourceclaims".*verb="PATCH".* (\d+)$'
    )
    return sum(map(int, re.findall(series, text, re.M)))
