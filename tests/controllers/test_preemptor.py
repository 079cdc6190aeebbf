"""The controller's writes, on a real API server. The test takes the turns of its work queue."""

import contextlib
import itertools
import json
import uuid
from types import SimpleNamespace

import pytest

from dra_driver.cluster.api import Api, ApiRefusal
from dra_driver.cluster.events import EventSender
from dra_driver.cluster.eviction import EvictionRefused, evict
from dra_driver.cluster.watch import ClusterWatch
from dra_driver.concurrency.queue import NotYet
from dra_driver.concurrency.waiting import Throttle
from dra_driver.controllers import held_nodes, preemptor
from dra_driver.scheduling import holds
from tests.harness.api import CLAIMS, NAMESPACE, PODS, RESOURCE
from tests.harness.configs import result

NO_QUEUE = SimpleNamespace(add=lambda *_: None)
BUDGETS = f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets"


class Killed(BaseException):
    pass


class MortalApi(Api):
    writes_left = -1

    def request(self, method, url, body=None, query=None):
        if method != "GET" and not query:
            self.writes_left -= 1
            if self.writes_left == -1:
                raise Killed
        return super().request(method, url, body, query)


class FullNode:
    """Three GPUs, each with a running pod, and an urgent pod that wants two."""

    def __init__(self, api, *other_nodes):
        self.api, self.node, self.name = api, api.new_node(), f"x{uuid.uuid4().hex[:8]}"
        self.client = MortalApi(str(api.server.kubeconfig), Throttle(0, 0))
        self.url, self.made = f"/api/v1/nodes/{self.node}", []
        node = api.call("GET", self.url)
        api.call("PUT", f"{self.url}/status", node | {"status": {"allocatable": {"pods": "9"}}})
        pool = {"name": self.node, "resourceSliceCount": 1}
        devices = [{"name": f"gpu-{n}"} for n in range(3)]
        offer = {
            "driver": "gpu.nvidia.com",
            "nodeName": self.node,
            "pool": pool,
            "devices": devices,
        }
        self.create(f"{RESOURCE}/resourceslices", spec=offer)
        resource = f"example.com/{self.name}"
        self.create(f"{RESOURCE}/deviceclasses", spec={"extendedResourceName": resource})
        self.create("/apis/scheduling.k8s.io/v1/priorityclasses", value=1000)
        self.others = [self.run(f"gpu-{n}") for n in range(3)]
        main = {"name": "main", "image": "none", "resources": {"limits": {resource: "2"}}}
        terms = [
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
            for name in (self.node, *other_nodes)
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec = {
            "containers": [main],
            "priorityClassName": self.name,
            "affinity": {"nodeAffinity": required},
            "tolerations": [{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}],
        }
        self.urgent = self.create(PODS, spec=spec)
        verdict = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        self.set_status(self.urgent, conditions=[verdict])

    def create(self, url, **fields):
        self.api.call("POST", url, {"metadata": {"name": self.name}, **fields})
        self.made.append(f"{url}/{self.name}")
        return self.made[-1]

    def run(self, gpu):
        claim = self.api.new_claim([result(gpu) | {"pool": self.node}], [])
        pod = self.api.new_pod(self.node, {"main": [(claim, None)]})
        user = {"resource": "pods", "name": pod.name, "uid": pod.uid}
        self.set_status(f"{CLAIMS}/{claim.name}", reservedFor=[user])
        ready = [{"type": "Ready", "status": "True"}]
        self.set_status(f"{PODS}/{pod.name}", phase="Running", conditions=ready)
        return pod

    def set_status(self, url, **fields):
        found = self.api.call("GET", url)
        self.api.call("PUT", f"{url}/status", found | {"status": found["status"] | fields})

    def lead(self, writes=-1):
        """A new leader's first turns. Returns its events, or None if it was killed."""
        self.client.writes_left = writes
        self.watch, events = ClusterWatch(self.client), EventSender(self.client, "test")
        held = held_nodes.HeldNodes(self.client, self.watch, events)
        choose = preemptor.Preemptor(self.client, self.watch, held, events, NO_QUEUE, "own/")
        try:
            for turn in (choose.reconcile, lambda: held.reconcile(self.node)):
                for informer in self.watch.informers:
                    informer._list()
                with contextlib.suppress(NotYet):
                    turn()
        except Killed:
            return None
        return [each.reason for each in events.waiting]

    def evicted(self):
        found = {pod: self.api.call("GET", f"{PODS}/{pod.name}") for pod in self.others}
        return [pod for pod in found if "deletionTimestamp" in found[pod]["metadata"]]

    def is_held(self):
        node = self.api.call("GET", self.url)
        return holds.KEY in json.dumps([node["spec"], node["metadata"].get("annotations")])

    def edit_hold(self, **fields):
        node = self.api.call("GET", self.url)
        annotations = node["metadata"]["annotations"]
        annotations[holds.KEY] = json.dumps(json.loads(annotations[holds.KEY]) | fields)
        self.api.call("PUT", self.url, node)

    def close(self):
        for url in self.made:
            self.api.call("DELETE", url)
        self.made.clear()


@pytest.fixture
def full_node(api, monkeypatch):
    monkeypatch.setattr(held_nodes, "_WATCH_TIMEOUT", 0)
    with contextlib.ExitStack() as stack:
        yield lambda *others: stack.enter_context(contextlib.closing(FullNode(api, *others)))


def test_a_kill_before_any_write_costs_no_further_pod(full_node):
    for writes in itertools.count():
        full = full_node()
        has_survived = full.lead(writes) is not None

        assert "PreemptionNotPossible" not in full.lead()

        assert len(full.evicted()) == 2
        assert full.is_held()
        assert holds.KEY in str(full.api.call("GET", full.urgent)["spec"]["tolerations"])
        full.close()
        full.lead()
        assert not full.is_held()
        if has_survived:
            break
    assert writes == 4  # The hold, two evictions and the toleration.


def test_a_pod_that_has_a_hold_gets_none_on_another_node(full_node):
    spare = full_node()
    spare.api.call("DELETE", spare.made.pop())  # Its own urgent pod.
    full = full_node(spare.node)
    for _ in range(2):
        full.lead(writes=1)
    assert full.is_held() != spare.is_held()


def test_a_pod_that_loses_its_room_gets_no_second_turn(full_node):
    full = full_node()
    assert full.lead() == ["Preempting", "PreemptedForGPU", "PreemptedForGPU"]
    for pod in full.evicted():
        full.api.delete_pod(pod)
        full.others.remove(pod)
    full.others += [full.run(f"gpu-{n}") for n in range(3)]
    assert full.lead() == []
    full.edit_hold(until="2001-01-01T00:00:00Z")

    assert full.lead() == ["PreemptionFailed"]

    assert full.lead() == []
    assert (full.is_held(), full.evicted()) == (False, [])


@pytest.mark.parametrize("is_forged", [True, False])
def test_a_hold_that_is_old_or_lacks_its_taint_evicts_nobody(full_node, monkeypatch, is_forged):
    full = full_node()
    full.lead(writes=1)
    monkeypatch.setattr(preemptor.Preemptor, "reconcile", lambda _: None)
    if is_forged:
        full.api.call("PUT", full.url, full.api.call("GET", full.url) | {"spec": {}})
    else:
        full.edit_hold(until="2001-01-01T00:00:00Z")
    full.lead()
    assert (full.is_held(), full.evicted()) == (False, [])


def test_nobody_goes_for_a_pod_that_may_not_tolerate_the_hold(full_node):
    full = full_node()
    request = full.client.request

    def refusing(method, url, *rest, **more):
        if (method, url) == ("PATCH", full.urgent):
            raise ApiRefusal(403, "No.")
        return request(method, url, *rest, **more)

    full.client.request = refusing
    assert full.lead() == ["PreemptionNotPossible"]
    assert (full.is_held(), full.evicted()) == (False, [])


def test_a_choice_that_takes_too_long_is_given_up(full_node, monkeypatch):
    monkeypatch.setattr(preemptor, "_CHOICE_SECONDS", 0)
    assert full_node().lead() == ["PreemptionNotPossible"]


def test_a_budget_refuses_an_eviction_and_a_namesake_is_not_evicted(full_node):
    full = full_node()
    budget = full.create(BUDGETS, spec={"selector": {}, "maxUnavailable": 0})
    full.set_status(budget, observedGeneration=1)
    assert full.lead() == ["PreemptionNotPossible"]
    pod = full.watch.pods.by_uid[full.others[0].uid]
    with pytest.raises(EvictionRefused):
        evict(full.client, pod)

    full.close()
    pod.metadata.uid = "an-earlier-pod"
    evict(full.client, pod)
    assert (full.is_held(), full.evicted()) == (False, [])
