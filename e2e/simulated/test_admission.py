"""The admission policies, installed by Helm and met through kubectl."""

import json

import pytest

from e2e.harness.manifests import claim, claim_template, mps, pod_with_claim
from e2e.harness.waiting import eventually

MISSPELT = mps(defaultActiveThreadPercent=50)


@pytest.fixture
def deny(cluster):
    yield lambda: cluster.helm_upgrade("admission.action=Deny", "admission.maxShare=8Gi")
    cluster.helm_upgrade()


def test_a_misspelt_field_is_refused_by_name_under_deny(cluster, namespace, deny):
    def apply(content, *flags):
        command = ("kubectl", f"--namespace={namespace.name}", "apply", "--filename=-", *flags)
        return cluster.exec(*command, input=json.dumps(content), check=False)

    def type_checks():
        listed = json.loads(cluster.kubectl("get", "validatingadmissionpolicies", "--output=json"))
        return [each["status"].get("typeChecking") for each in listed["items"]]

    advice = "ThreadPercent is an unknown field. Did you mean defaultActiveThreadPercentage?"
    template = claim_template(claim("new", MISSPELT))
    warned = apply(claim("old", MISSPELT))
    assert (warned.returncode, advice in warned.stderr) == (0, True)

    deny()
    eventually(lambda: apply(template, "--dry-run=server").returncode, "the policy to deny")

    assert advice in apply(template).stderr
    assert namespace.list("resourceclaimtemplates") == []
    namespace.run(*pod_with_claim("good", mps(threads=50)))
    namespace.delete("resourceclaim", "old")
    eventually(lambda: None not in type_checks(), "the policies to be type-checked")
    assert [each for each in type_checks() if each] == []
