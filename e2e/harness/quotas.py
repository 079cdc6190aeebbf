"""The ways around the quota that docs/quotas.md sets, tried as an admin of the team's namespace."""

import json

from e2e.harness.manifests import DRIVER, claim, container, pod, request, slices
from e2e.harness.namespace import Namespace
from e2e.harness.waiting import eventually

SLICES = f"gpu-2gb.{DRIVER}"
OVER_QUOTA = "exceeded quota: gpus"


class Team(Namespace):
    def __init__(self, cluster):
        super().__init__(cluster, "research")

    def refusal(self, *args, input=None):
        command = ("kubectl", f"--namespace={self.name}", "--as=member", *args)
        result = self.cluster.exec(*command, input=input, check=False)
        return result.stderr if result.returncode else ""

    def refusal_of(self, *objects, dry_run="server"):
        manifests = "\n".join(map(json.dumps, objects))
        return self.refusal("create", f"--dry-run={dry_run}", "--filename=-", input=manifests)

    def refusal_to_ask(self, *requests):
        return self.refusal_of(claim("trial", requests=list(requests)))

    def wait_pending(self, name, why):
        def conditions():
            return str(self.get("pod", name)["status"].get("conditions"))

        eventually(lambda: why in conditions(), f"{name} to be Pending with: {why}")


def try_the_ways_around(cluster):
    """The page has left a pod with three of the team's four slices."""
    team = Team(cluster)
    team.kubectl("create", "rolebinding", "member", "--clusterrole=admin", "--user=member")
    team.wait_ready("slices")
    _try_claims(team)
    _try_changing_the_rules(team)
    _try_pods(team)


def _alternatives(*requests):
    each = [{"name": f"a{n}", **request["exactly"]} for n, request in enumerate(requests)]
    return {"name": "gpu", "firstAvailable": each}


def _try_claims(team):
    one, other = slices("gpu-2gb"), slices("gpu-half")
    eventually(lambda: "only these classes" in team.refusal_to_ask(other), "the guide's policy")
    huge = request(capacity={"requests": {"memory": "17Gi"}})
    eventually(lambda: "at most 16Gi" in team.refusal_to_ask(huge), "the cap")

    assert team.refusal_to_ask(one) == ""
    assert "only these classes" in team.refusal_to_ask(_alternatives(one, other))
    assert OVER_QUOTA in team.refusal_to_ask(slices("gpu-2gb", 2))
    assert OVER_QUOTA in team.refusal_to_ask(_alternatives(one, slices("gpu-2gb", 2)))
    assert "devices=32" in team.refusal_to_ask(request(allocationMode="All"))
    assert "admin-access" in team.refusal_to_ask(request(adminAccess=True))
    team.kubectl("label", "namespace", team.name, "resource.kubernetes.io/admin-access=true")
    assert OVER_QUOTA in team.refusal_to_ask(request(adminAccess=True, count=2))


def _try_changing_the_rules(team):
    own_class = claim("own") | {"kind": "DeviceClass", "spec": {}}
    assert "cannot create" in team.refusal_of(own_class)
    assert "cannot patch" in team.refusal("label", "namespace", team.name, "dra-driver/max-share-")
    assert "cannot delete" in team.refusal("delete", "quota", "gpus")

    (held,) = (f"resourceclaim/{each['metadata']['name']}" for each in team.list("resourceclaims"))
    assert team.refusal("delete", held, "--wait=false") == ""
    unprotect = '--patch={"metadata": {"finalizers": null}}'
    assert "Delete the claim's pods" in team.refusal("patch", held, "--type=merge", unprotect)
    assert OVER_QUOTA in team.refusal_to_ask(slices("gpu-2gb", 2))


def _try_pods(team):
    def limited(name, resource, count=1):
        return container(name, resources={"limits": {resource: count}})

    privileged = pod("a", container("main", securityContext={"privileged": True}))
    host_path = pod("b", container("main"), volumes=[{"name": "d", "hostPath": {"path": "/dev"}}])
    assert team.refusal_of(privileged, host_path).count("violates PodSecurity") == 2

    slice_, implicit = "nvidia.com/gpu-2gb", f"deviceclass.resource.kubernetes.io/{SLICES}"
    whole = [{"cel": {"expression": f"device.attributes['{DRIVER}'].type == 'gpu'"}}]
    init = limited("init", slice_) | {"command": ["true"]}
    pods = (
        pod("limits", limited("main", slice_, 2)),
        pod("init", limited("main", slice_), initContainers=[init]),
        pod("implicit", limited("main", implicit, 2)),
        pod("placed", limited("main", "nvidia.com/gpu", 2), nodeName="node1"),
        claim("selector", requests=[slices("gpu-2gb", selectors=whole)]),
        pod("selector", container("main", "selector")),
    )
    assert team.refusal_of(*pods[:-2], dry_run="none") == ""
    team.wait_pending("limits", OVER_QUOTA)
    team.wait_pending("init", OVER_QUOTA)
    assert team.refusal_of(*pods[-2:], dry_run="none") == ""
    team.wait_pending("selector", "cannot allocate all claims")
    team.wait_ready("implicit", "placed")
    assert team.container("implicit").gpus() == team.container("placed").gpus() == []


def clean_up(cluster):
    """With the policy still there, which must let Kubernetes free the claims."""
    Team(cluster).clear()
    kinds = "validatingadmissionpolicy,validatingadmissionpolicybinding"
    cluster.kubectl("delete", kinds, "gpu-quota", "--ignore-not-found")
    cluster.kubectl("delete", "namespace", "research", "--ignore-not-found", "--wait=false")
