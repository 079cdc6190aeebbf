"""`kubectl gpu drain` and the real Eviction API. The plugin has withdrawn gpu-0 already."""

import pytest

from dra_driver.cli.kubectl_gpu.drain import command, occupants
from dra_driver.scheduling import cordons
from tests.harness.api import NAMESPACE, PODS
from tests.harness.kubectl_gpu import BareNode, gpu
from tests.harness.sharing import slice_of

BUDGETS = f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets"


@pytest.fixture
def node(api, monkeypatch):
    monkeypatch.setattr(command, "_SCHEDULER_LAG", 0)
    node = BareNode(api)
    node.annotate({cordons.annotation(node.gpus[0].uuid): "gpu-0 (index 1)"})
    node.publish(node.gpus[1])
    return node


def drain(node, *flags):
    """The exit code, and the outcome of each pod with its reason."""
    outcome = gpu(node.api, "drain", node.name, "gpu-0", "-o=json", "--timeout=30s", *flags)
    assert outcome.json["drained"] == (outcome.code == 0)
    pods = {p["name"]: f"{p['outcome']} {p['why'] or ''}".strip() for p in outcome.json["pods"]}
    return outcome.code, pods


def on_gpu(node, number=0, **fields):
    return node.pod(node.claim(slice_of("gpu-0", number)), **fields)


def after_first_call(monkeypatch, module, name, action):
    original, actions = getattr(module, name), [action]

    def call(*arguments, **options):
        try:
            return original(*arguments, **options)
        finally:
            while actions:
                actions.pop()()

    monkeypatch.setattr(module, name, call)


def protect(node):
    """Returns a function that sets how many of the pods with the node's label may go."""
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": node.name}}}
    node.api.call("POST", BUDGETS, {"metadata": {"name": node.name}, "spec": spec})

    def allow(count):
        health = {"currentHealthy": 1 + count, "desiredHealthy": 1, "expectedPods": 1 + count}
        status = health | {"observedGeneration": 1, "disruptionsAllowed": count}
        budget = node.api.call("GET", f"{BUDGETS}/{node.name}")
        node.api.call("PUT", f"{BUDGETS}/{node.name}/status", budget | {"status": status})

    allow(0)
    return allow


def test_only_the_pods_that_hold_the_gpu_go(node):
    holders = [on_gpu(node), on_gpu(node, 1, owner=None, phase="Succeeded")]
    holders.append(on_gpu(node, 2, nodeName="", phase="Pending"))  # Not bound yet.
    others = {
        node.pod(node.claim("gpu-1")),
        node.pod(node.claim("gpu-10")),
        node.pod(node.claim("gpu-0", adminAccess=True)),
    }
    elsewhere = BareNode(node.api)
    namesake = elsewhere.pod(elsewhere.claim("gpu-0"))

    assert drain(node, "--dry-run") == (0, dict.fromkeys(holders, "evictable"))
    assert drain(node) == (0, dict.fromkeys(holders, "evicted"))
    assert (node.pods(), elsewhere.pods()) == (others, {namesake})
    assert gpu(node.api, "drain", node.name, "gpu-0").lines == [
        f"gpu-0 of {node.name} was already cordoned.",
        f"gpu-0 of {node.name} is drained.",
    ]


@pytest.mark.parametrize(
    ("fields", "flag", "outcome"),
    [
        ({"owner": None}, "--force", "evicted"),
        ({"volumes": [{"name": "v", "emptyDir": {}}]}, "--delete-emptydir-data", "evicted"),
        ({"owner": "DaemonSet"}, "--ignore-daemonsets", "ignored It belongs to a DaemonSet."),
    ],
)
def test_as_with_kubectl_drain_one_such_pod_spares_all_until_its_flag(node, fields, flag, outcome):
    usual, special = on_gpu(node), on_gpu(node, 1, **fields)

    code, pods = drain(node)

    assert (code, node.pods()) == (1, {usual, special})
    assert pods[special].startswith("refused")
    assert flag in pods[special]
    assert drain(node, flag) == (0, {usual: "evicted", special: outcome})
    assert node.pods() == (set() if outcome == "evicted" else {special})


def test_a_disruption_budget_holds_until_it_allows_the_eviction(node, monkeypatch):
    protected, other = on_gpu(node, labels={"app": node.name}), on_gpu(node, 1)
    allow, held = (
        protect(node),
        f"waiting A disruption budget protects pod {NAMESPACE}/{protected}.",
    )

    assert drain(node, "--dry-run") == (1, {protected: held, other: "evictable"})
    assert drain(node, "--timeout=1s") == (1, {protected: held, other: "evicted"})
    assert node.pods() == {protected}

    after_first_call(monkeypatch, command, "evict", lambda: allow(1))
    assert drain(node) == (0, {protected: "evicted"})


def test_a_pod_that_is_still_terminating_is_not_gone(node):
    slow = on_gpu(node, terminationGracePeriodSeconds=600)

    assert drain(node, "--timeout=1s") == (1, {slow: "terminating"})


def test_a_pod_that_takes_the_name_of_one_on_the_gpu_is_left_alone(node, monkeypatch):
    name = on_gpu(node)

    def replace():
        spec = node.api.call("DELETE", f"{PODS}/{name}")["spec"]
        node.api.call("POST", PODS, {"metadata": {"name": name}, "spec": spec})

    after_first_call(monkeypatch, occupants, "find", replace)

    assert drain(node)[0] == 0
    assert node.pods() == {name}


def test_a_pod_that_the_scheduler_had_on_its_way_is_evicted_too(node, monkeypatch):
    monkeypatch.setattr(command, "_SCHEDULER_LAG", 0.3)
    late = []
    after_first_call(monkeypatch, occupants, "find", lambda: late.append(on_gpu(node)))

    assert drain(node) == (0, {late[0]: "evicted"})


@pytest.mark.parametrize("way", ["was still allocated", "tolerates the cordon"])
def test_a_replacement_that_gets_past_the_cordon_ends_the_drain(node, monkeypatch, way):
    claim, tolerant = node.claim("gpu-0"), [{"operator": "Exists"}]
    first, later = node.pod(claim), []

    def come_back():
        is_shared = way == "was still allocated"
        later.append(node.pod(claim if is_shared else node.claim("gpu-0", tolerations=tolerant)))

    after_first_call(monkeypatch, command, "evict", come_back)

    code, pods = drain(node)

    assert (code, pods[first], node.pods()) == (1, "evicted", set(later))
    assert way in pods[later[0]]


def test_a_pod_that_comes_while_a_budget_holds_another_is_counted(node, monkeypatch):
    monkeypatch.setattr(command, "_LOOK_AGAIN", 0)
    protected, later = on_gpu(node, labels={"app": node.name}), []
    protect(node)
    claim = node.claim(slice_of("gpu-0", 1), tolerations=[{"operator": "Exists"}])
    after_first_call(monkeypatch, command, "evict", lambda: later.append(node.pod(claim)))

    code, pods = drain(node, "--timeout=2s")

    assert (code, pods.keys()) == (1, {protected, *later})


def test_a_dry_run_does_not_promise_to_drain_a_pod_that_tolerates_the_cordon(node):
    pod = node.pod(node.claim("gpu-0", tolerations=[{"operator": "Exists"}]))

    outcome = gpu(node.api, "drain", "--dry-run", node.name, "gpu-0")

    assert (outcome.code, f"{pod} tolerates the cordon" in outcome.out) == (1, True)
