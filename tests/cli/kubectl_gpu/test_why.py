"""The command around the answer: its arguments, its output, and users who may read little."""

import uuid

import pytest

from tests.harness.api import CLAIMS, NAMESPACE, PODS
from tests.harness.kubectl_gpu import gpu, new_user, run
from tests.harness.waiting import eventually

JOBS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
DEPLOYMENTS = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments"
SPEC = {"containers": [{"name": "main", "image": "none"}]}


@pytest.fixture
def create(api):
    urls = []

    def create(url, labels=None, **fields):
        metadata = {"name": f"why-{uuid.uuid4().hex[:8]}", "labels": labels}
        urls.append(f"{url}/{metadata['name']}")
        return api.call("POST", url, {"metadata": metadata, **fields})["metadata"]

    yield create
    for url in urls:
        api.call("DELETE", url, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})


def why(api, *arguments):
    return gpu(api, "why", "-n", NAMESPACE, *arguments)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("none", 'no pod "none" in the namespace "tenants"'),
        ("deploy/none", 'no deployment "none"'),
        ("deploy -o=text none", 'no deployment "none"'),
        ("cronjob/a", "one of: pod, deployment"),
        ("pod/", "names no pod"),
        ("..", "names no pod"),
    ],
)
def test_a_name_of_nothing_is_an_error(api, target, words):
    outcome = why(api, *target.split())

    assert (outcome.code, outcome.out, words in outcome.err) == (2, "", True), outcome


def test_a_refusal_is_passed_on_as_one_line_that_cannot_drive_a_terminal(api, create):
    job = create(JOBS, spec={"template": {"spec": SPEC | {"restartPolicy": "Never"}}})
    subject = {"kind": "Job", "namespace": NAMESPACE, "name": job["name"], "uid": job["uid"]}
    events = f"/api/v1/namespaces/{NAMESPACE}/events"
    create(events, involvedObject=subject, reason="FailedCreate", message="no\n\x1b[2Jway")

    outcome = why(api, f"job.batch/{job['name']}")

    told = r"PodNotCreated. Kubernetes cannot create a pod. It says: no \x1b[2Jway."
    assert outcome == (1, f"job/{job['name']}: {told}\n", "")

    later = create(PODS, {"batch.kubernetes.io/controller-uid": job["uid"]}, spec=SPEC)
    assert why(api, f"job/{job['name']}").out.startswith(f"pod/{later['name']}: ")


def test_of_a_deployments_pods_the_one_without_a_node_is_explained(api, create):
    labels = {"app": uuid.uuid4().hex}
    among = [{"key": "app", "operator": "In", "values": [labels["app"]]}]
    selector = {"matchExpressions": [*among, {"key": "old", "operator": "DoesNotExist"}]}
    template = {"metadata": {"labels": labels}, "spec": SPEC}
    deployment = create(DEPLOYMENTS, spec={"selector": selector, "template": template})
    create(PODS, labels | {"old": "true"}, spec=SPEC)
    bound = create(PODS, labels, spec=SPEC | {"nodeName": "somewhere"})

    fine = why(api, f"deployment/{deployment['name']}", "-o", "json")
    gated = create(PODS, labels, spec=SPEC | {"schedulingGates": [{"name": "queue"}]})
    held_up = why(api, f"deployment/{deployment['name']}", "-o", "json")

    assert (fine.code, held_up.code, held_up.json["pod"]) == (0, 1, gated["name"])
    assert fine.json == {
        "namespace": NAMESPACE,
        "pod": bound["name"],
        "node": "somewhere",
        "reason": "Starting",
        "message": "It is starting on somewhere, which has reported no problem.",
        "unread": [],
    }


def test_a_claim_that_may_not_be_read_is_not_called_missing(api, create, tmp_path):
    wanted = [{"name": "gpu", "exactly": {"deviceClassName": "none"}}]
    claim = create(CLAIMS, spec={"devices": {"requests": wanted}})
    uses = [{"name": "gpu", "resourceClaimName": claim["name"]}]
    pod = create(PODS, spec=SPEC | {"resourceClaims": uses})
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
    kubeconfig = new_user(api, tmp_path / "kubeconfig", namespace_rules=[rule])

    def ask():
        outcome = run("--kubeconfig", kubeconfig, "why", pod["name"], "-o", "json")
        return outcome.out and outcome.json

    answer = eventually(ask)

    assert answer["reason"] == "Unknown"
    assert {"resourceclaims", "events", "deviceclasses", "nodes"} <= set(answer["unread"])
    assert "other namespaces' pods" not in answer["unread"]  # No claim for limits needs them.
    assert "events, resourceclaims and " in answer["message"]
    assert why(api, pod["name"], "-o", "json").json["reason"] == "NoSuchClass"


def test_the_node_of_a_pod_with_limits_and_no_claim_is_read(api, create):
    main = SPEC["containers"][0] | {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod = create(PODS, spec={"containers": [main], "nodeName": api.new_node()})

    assert why(api, pod["name"], "-o", "json").json["reason"] == "SchedulerBypassed"
