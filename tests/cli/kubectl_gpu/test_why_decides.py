"""The causes that take several nodes, a blind user, or a state that a cluster cannot be put in."""

import dataclasses
import json
import re
from pathlib import Path

import msgspec
import pytest

from dra_driver.cli.kubectl_gpu.lists import Event
from dra_driver.cli.kubectl_gpu.why.causes import Why
from dra_driver.cli.kubectl_gpu.why.explain import explain
from dra_driver.cli.kubectl_gpu.why.facts import Facts, Source
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import Node, Pod, PodStatus
from dra_driver.scheduling.resources import DeviceStatus, ResourceClaim
from tests.harness.configs import DRIVER
from tests.harness.offers import (
    ATTRIBUTES,
    CLASSES,
    consumable,
    device_class,
    gpu,
    holding,
    memory,
    pool,
    request,
    selectors,
    slices,
    wanting,
)

NO_ROOM = "0/2 nodes are available: 2 cannot allocate all claims. still not schedulable"
TWO_NODES = {"node1": [gpu(0), gpu(1)], "node2": [gpu(0), gpu(1)]}
ONE_GPU = {"requests": {"nvidia.com/gpu": "1"}}
XID = [{"key": f"{DRIVER}/xid", "value": "79", "effect": "NoSchedule"}]


def claim(name, devices=None, held=()):
    allocation = {"allocation": {"devices": {"results": held}}} if held else {}
    body = {
        "metadata": {"name": name, "namespace": "team"},
        "spec": {"devices": devices or wanting(request())},
        "status": allocation,
    }
    return msgspec.convert(msgspec.to_builtins(body), ResourceClaim)


def event(reason, message, node="", second=0):
    body = {"reason": reason, "message": message, "involvedObject": {"name": node}}
    return msgspec.convert(body | {"lastTimestamp": f"2026-01-01T00:00:{second:02}Z"}, Event)


def facts(own=None, offers=TWO_NODES, held=(), *, verdict=NO_ROOM, nodes=None, spec=None, **more):
    """`own` is the pod's claim, or what that asks for."""
    own = own if own is None or isinstance(own, ResourceClaim) else claim("own", own)
    uses = [{"name": "own", "resourceClaimName": "own"}] if own else []
    body = {
        "metadata": {"name": "pod", "namespace": "team", "uid": "1"},
        "spec": {"containers": [{"name": "main"}], "resourceClaims": uses} | (spec or {}),
        "status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": verdict}]},
    }
    others = [claim(f"other-{number}", held=[each]) for number, each in enumerate(held)]
    unread, shared = frozenset(more.pop("unread", ())), more.pop("counters", [])
    cluster = Cluster(
        {
            name: msgspec.convert({"metadata": {"name": name}} | (nodes or {}).get(name, {}), Node)
            for name in offers
            if Source.NODES not in unread
        },
        [],
        {each.key: each for each in filter(None, [own, *others])},
        CLASSES,
        {name: pool(devices, name, sharedCounters=shared) for name, devices in offers.items()},
    )
    return Facts(msgspec.convert(body, Pod), cluster, unread=unread, **more)


def told(given, reason, *words):
    cause = explain(given)
    assert cause.reason == reason, cause
    assert [each for each in words if each not in f"{cause.what} {cause.fix}"] == [], cause
    return cause


def test_free_gpus_on_different_nodes_are_fragments_only_if_they_add_up():
    one_of_each = holding("gpu-0") + holding("gpu-0", node="node2")
    pair = wanting(request(count=2))

    told(facts(pair, held=one_of_each), "Fragmented", "2 are free", "at most 1 on one node")
    told(facts(pair, held=one_of_each + holding("gpu-1")), "AllTaken", "team (3)")


def test_two_containers_limits_are_added_up():
    spec = {"containers": [{"name": name, "resources": ONE_GPU} for name in "ab"]}
    held = holding("gpu-0") + holding("gpu-0", node="node2")

    told(facts(held=held, spec=spec), "Fragmented", "needs 2")
    told(facts(held=held + holding("gpu-1"), spec=spec), "AllTaken")


def test_free_memory_on_different_gpus_is_fragments():
    offers = {"node1": [consumable(0), consumable(1)]}
    held = holding("gpu-0", size="5Gi") + holding("gpu-1", size="6Gi")
    words = "needs 4Gi", "5Gi are free", "at most 3Gi on one GPU"

    told(facts(wanting(request(size="4Gi")), offers, held), "Fragmented", *words)
    told(facts(wanting(request(size="6Gi")), offers, held), "AllTaken")


def test_free_counters_on_different_gpus_are_fragments():
    def cuts(index, count, size):
        uses = [{"counterSet": f"gpu-{index}", "counters": memory(size)}]
        return slices(index, count, size, consumesCounters=uses)

    devices = [each for n in (0, 1) for each in cuts(n, 2, "4Gi") + cuts(n, 1, "8Gi")]
    counters = [{"name": f"gpu-{n}", "counters": memory("8Gi")} for n in (0, 1)]
    large = selectors(f"device.capacity['{DRIVER}'].memory == quantity('8Gi')")

    def asking(wanted, held=()):
        return facts(wanting(wanted), {"node1": devices}, held, counters=counters)

    halves = holding(devices[0]["name"], devices[3]["name"])
    told(asking(request("slice", selectors=large), halves), "Fragmented", "at most 4Gi on one GPU")
    told(asking(request("slice", count=5)), "TooLarge", "more than 4")


def test_a_full_node_is_the_cause_and_a_free_one_that_is_cordoned_is_mentioned():
    nodes = {"node2": {"spec": {"unschedulable": True}}}
    given = facts(wanting(request()), held=holding("gpu-0", "gpu-1"), nodes=nodes)

    told(given, "AllTaken", "node2 has such devices, but is cordoned")


def test_a_shared_claim_ties_the_pod_to_its_node():
    nodes = {"node2": {"spec": {"unschedulable": True}}}
    given = facts(claim("own", held=holding("gpu-0", node="node2")), nodes=nodes)

    told(given, "NodeRuledOut", "is cordoned", "allocated on node2")


def test_of_several_gpus_out_of_service_one_that_the_pod_could_use_is_named():
    rule = [{"key": "example.com/repair", "effect": "NoExecute"}]
    offers = {"node1": [gpu(0, taints=XID), gpu(1, taints=rule), gpu(2)]}

    def asking(test, held=()):
        return facts(wanting(request(selectors=selectors(f"{ATTRIBUTES}.{test}"))), offers, held)

    told(asking("index > 0", holding("gpu-2")), "GPUTainted", "gpu-1 of", "example.com/repair")
    told(asking("index == 0"), "GPUUnhealthy", "gpu-0 of", "xid=79")
    told(asking("index == 2", holding("gpu-2")), "AllTaken")
    told(asking("index == 3"), "SelectorMatchesNothing", "index is 0, 1, 2")
    second = request(name="second", selectors=selectors(f"{ATTRIBUTES}.index == 1"))
    told(facts(wanting(request(), second), offers), "GPUTainted", "gpu-1 of")


def test_an_old_fault_counts_only_while_its_gpu_is_withdrawn():
    fault = {"node_events": [event("GPUUnhealthy", "gpu-1 has fallen off the bus.", "node1")]}
    one = wanting(request())

    told(facts(one, {"node1": []}, **fault), "GPUUnhealthy", "not published")
    told(facts(one, {"node1": [gpu(0)]}, holding("gpu-0"), **fault), "GPUUnhealthy", "if this one")
    told(facts(one, {"node1": [gpu(1)]}, holding("gpu-1"), **fault), "AllTaken")


def cordoned(*notes):
    keys = (f"dra-driver/cordon-GPU-0000000{n}-0000-0000-0000-000000000000" for n in range(9))
    metadata = {"name": "node1", "annotations": dict(zip(keys, notes, strict=False))}
    return {"nodes": {"node1": {"metadata": metadata}}}


def test_a_class_that_only_a_withdrawn_gpu_may_have_is_not_called_empty():
    def asking(name, devices, **more):
        return facts(wanting(request(name)), {"node1": devices}, **more)

    sliced, whole = (cordoned(f"gpu-0 (index 0, offered {k})") for k in ("slice/a", "gpu"))
    lost = [event("GPUUnhealthy", "gpu-0 has fallen off the bus.", "node1")]

    told(asking("slice", [gpu(1)], **sliced), "GPUCordoned", "offered slice/a", "node1 gpu-0")
    told(asking("whole", slices(1, 2), **whole), "GPUCordoned", "offered gpu")
    told(asking("slice", [gpu(1)], **whole), "ClassHasNoDevices", "Withdrawn")
    told(asking("slice", [gpu(1)], **cordoned("gpu-0")), "Unknown", "is cordoned", "a guess")
    told(asking("slice", [gpu(1)], node_events=lost), "Unknown", "fallen off", "class slice")


def test_a_withdrawn_gpu_may_be_like_any_other_that_its_note_allows():
    def asking(note, count=20):
        offers = {"node1": [gpu(1), *slices(2, 19)]}
        return facts(wanting(request("slice", count=count)), offers, **cordoned(note))

    assert "uncordon" not in told(asking("gpu-0 (index 0, offered gpu)"), "TooLarge").fix
    told(asking("gpu-0 (index 0, offered slice): fan"), "GPUCordoned", "like gpu-2", "fan")
    told(asking("gpu-0"), "GPUCordoned", "like gpu-2", "a guess")


def test_a_withdrawn_gpu_has_all_its_mig_devices_and_a_withdrawn_mig_device_only_its_size():
    def asking(count, **more):
        parts = {"1g5gb-19-0": "5Gi", "3g20gb-9-4": "20Gi"}
        devices = [gpu(1, parts[n], "mig", name=f"gpu-1-mig-{n}") for n in parts]
        return facts(wanting(request("mig", size="20Gi", count=count)), {"node1": devices}, **more)

    def lost(name):
        return {"node_events": [event("GPUUnhealthy", f"{name} reported Xid 79.", "node1")]}

    told(asking(2, **cordoned("gpu-0")), "GPUCordoned", "like gpu-1")
    told(asking(2, **lost("gpu-0")), "GPUUnhealthy", "like gpu-1")
    told(asking(2, **lost("gpu-0-mig-3g20gb-9-0")), "GPUUnhealthy")
    told(asking(2, **lost("gpu-0-mig-1g5gb-19-0")), "Unknown", "no node has more than 1")


def limited(resource):
    return {"containers": [{"name": "main", "resources": {"requests": {resource: "1"}}}]}


def test_a_policy_that_refuses_the_claim_for_limits_is_passed_on_to_any_user():
    verdict = 'running PreBind plugin "DynamicResources": create claim for extended resources a: No'

    for unread in [], Source:
        given = facts(spec=limited("nvidia.com/gpu"), verdict=verdict, unread=unread)
        told(given, "ClaimNotCreated", "the claim for its limits", "a: No")


@pytest.mark.parametrize(
    ("resource", "reason", "is_typo"),
    [
        ("nvidia.com/gpus", "NoSuchResource", True),
        ("nvida.com/gpu", "NoSuchResource", True),
        ("nvidia.com/gpumem", "NoSuchResource", False),
        ("nvidia.com/mig-1g.5gb", "NoSuchResource", False),
        ("amd.com/gpu", "NotAboutGPUs", False),
    ],
)
def test_only_a_typo_of_a_resource_is_corrected(resource, reason, is_typo):
    given = facts(spec=limited(resource))
    large = device_class("large", "slice", extendedResourceName="nvidia.com/gpu-10gb")
    cluster = dataclasses.replace(given.cluster, classes=CLASSES | {"large": large})

    cause = told(dataclasses.replace(given, cluster=cluster), reason)

    assert ("Did you mean" in cause.fix) == is_typo


def test_a_multiple_that_is_not_published_is_told_of_its_gate():
    given = facts(wanting(request("slice.x2")), {"node1": slices(0, 2)})
    classes = CLASSES | {"slice.x2": device_class("slice.x2", "pair")}
    cluster = dataclasses.replace(given.cluster, classes=classes)
    blind = facts(spec=limited("nvidia.com/pooled.x2"), unread=Source)

    told(dataclasses.replace(given, cluster=cluster), "FeatureGateOff", "DRAPartitionableDevices")
    told(blind, "Unknown", "asks for 1 of nvidia.com/pooled.x2", "DRAPartitionableDevices")


def test_a_user_who_sees_no_gpu_is_told_what_the_pod_asks_for():
    given = facts(wanting(request(count=2, size="4Gi")), unread=[Source.SLICES])

    told(given, "Unknown", "It asks for 2 of whole with 4Gi of memory.")


def on_node(spec=None, main=None, init=None, **more):
    """`main` and `init` are the states of its containers."""
    given = facts(spec={"nodeName": "node1"} | (spec or {}), **more)
    status = {
        "phase": "Running" if main else "Pending",
        "conditions": [{"type": "Initialized", "status": str(bool(main))}],
        "containerStatuses": [{"name": "main", "state": main or {}, "restartCount": 2}],
        "initContainerStatuses": [{"name": "first", "state": init}] if init else [],
    }
    given.pod.status = msgspec.convert(status, PodStatus)
    return given


def test_a_container_that_has_ended_or_still_initializes_holds_the_pod_up():
    runs, done, failed = {"running": {}}, *({"terminated": {"exitCode": n}} for n in (0, 3))
    with_init = {"initContainers": [{"name": "first"}]}

    told(on_node(main=failed), "ContainerWaiting", "main has ended with the code 3")
    told(on_node(main=done), "ContainerWaiting", "code 0")
    told(on_node({"restartPolicy": "Never"}, main=done), "Running")
    told(on_node(with_init, init=failed), "ContainerWaiting", "first has ended")
    told(on_node(with_init, init=runs), "ContainerWaiting", "init container first")
    told(on_node(with_init, main=runs, init=done), "Running", "restarted 2 times")


def test_a_limit_that_brought_no_gpu_is_named():
    runs, usual = {"running": {}}, limited("nvidia.com/gpu")
    device_plugin = {"node1": {"status": {"allocatable": {"nvidia.com/gpu": "1"}}}}

    told(on_node(usual, runs), "SchedulerBypassed", "got no GPU")
    told(on_node(usual, runs, nodes=device_plugin), "Running")
    told(on_node(usual, runs, unread=[Source.NODES]), "Unknown", "unless a device plugin")
    told(on_node(limited("deviceclass.resource.kubernetes.io/whole"), runs), "NoSuchResource")


def test_every_alternative_is_explained():
    choices = [{"name": "a", "deviceClassName": "mig"}, request(count=3)["exactly"] | {"name": "b"}]
    given = facts(wanting({"name": "gpu", "firstAvailable": choices}))

    told(given, "ClassHasNoDevices", "any alternative", "class mig", "more than 2")

    choices[1]["count"] = 1
    both = wanting({"name": "gpu", "firstAvailable": choices}, request(name="other", count=3))
    told(facts(both), "TooLarge", '"other"')


@pytest.mark.parametrize(
    ("wanted", "reason", "words"),
    [
        (wanting(request(name="a"), request(name="b", count=2)), "TooLarge", "meet them all"),
        (wanting(request("slice", count=33)), "TooLarge", "32 at most"),
        (wanting(request(), matchAttribute=f"{DRIVER}/uid"), "NoSuchAttribute", "mean uuid?"),
        (wanting(request(selectors=selectors("url('a').getHost() == ''"))), "Unknown", "only the"),
        (
            wanting(request(selectors=selectors(f"{ATTRIBUTES}.indx == 1"))),
            "SelectorFails",
            "index",
        ),
        (wanting(request()), "Unknown", "node1 has the GPUs"),
    ],
)
def test_rarer_requests(wanted, reason, words):
    told(facts(wanted, {"node1": [gpu(0), gpu(1), *slices(2, 40)]}), reason, words)


def test_an_init_container_is_blamed_only_if_the_pod_would_fit_without():
    main, brief = ({"name": name, "resources": ONE_GPU} for name in ("main", "brief"))
    spec, offers = {"containers": [main], "initContainers": [brief]}, {"node1": [gpu(0), gpu(1)]}

    told(facts(None, offers, holding("gpu-0"), spec=spec), "InitContainerHoldsGPU", "brief")
    told(facts(None, {"node1": [gpu(0)]}, spec=spec), "InitContainerHoldsGPU")
    told(facts(None, offers, holding("gpu-0", "gpu-1"), spec=spec), "AllTaken")


def test_limits_that_only_the_scheduler_does_not_know_are_probably_its_gate():
    spec = {"containers": [{"name": "main", "resources": ONE_GPU}]}
    verdict = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."

    told(facts(spec=spec, verdict=verdict), "FeatureGateOff", "probably off in the scheduler")
    told(facts(spec=spec, verdict=verdict, unread=[Source.NODES]), "Unknown", "left behind")


def test_without_others_claims_only_what_can_never_fit_is_certain():
    blind = {"unread": [Source.ALL_CLAIMS, Source.NODES]}
    no_cpu = "0/2 nodes are available: 2 Insufficient cpu."

    told(facts(wanting(request(count=3)), **blind), "TooLarge")
    told(facts(wanting(request()), **blind), "Unknown", "probably taken")
    told(facts(wanting(request()), verdict=no_cpu, **blind), "NotAboutGPUs", "Insufficient cpu")


def test_the_controllers_last_word_on_preemption_is_passed_on():
    began, refused = event("Preempting", "Evicting 1"), event("PreemptionNotPossible", "No", "", 1)
    full = wanting(request()), {"node1": [gpu(0)]}, holding("gpu-0")

    told(facts(*full, events=[began], unread=[Source.NODES]), "Preempting", "Evicting 1")
    told(facts(*full, events=[refused, began]), "AllTaken", "the controller says: No.")


@pytest.mark.parametrize(
    ("written", "said", "reason"),
    [
        ("DeviceMissing", None, "DeviceMissing"),
        (None, "gpu-0 is still held by claim a/b", "DeviceBusy"),
        (None, "no relationship found between node 'node1' and this object", "NodeAuthorizerLags"),
        ("DeviceBusy", f"DRA driver {DRIVER} is not registered", "PluginNotRunning"),
        (None, None, "Starting"),
    ],
)
def test_a_pod_whose_devices_are_not_prepared(written, said, reason):
    ready = {"type": "Ready", "status": "False", "reason": written, "message": "Words."}
    status = {"driver": DRIVER, "pool": "node1", "device": "gpu-0", "conditions": [ready]}
    own = claim("own", held=holding("gpu-0"))
    own.status.devices = msgspec.convert([status] if written else [], list[DeviceStatus])
    events = [event("FailedPrepareDynamicResources", said)] if said else []

    told(facts(own, spec={"nodeName": "node1"}, events=events), reason)


@pytest.mark.parametrize("applied", ["", "[", "[]", "null", '{"spec": 1}', "[" * 100_000], ids=len)
def test_a_tenants_annotation_is_no_evidence_of_a_gate(applied):
    def given(text):
        notes = {"kubectl.kubernetes.io/last-applied-configuration": text}
        stored = {"kind": "ResourceClaim", "metadata": {"name": "own", "annotations": notes}}
        manifests = [stored | {"spec": {"devices": {"requests": [request()]}}}]
        return facts(wanting(request()), {"node1": [gpu(0)]}, holding("gpu-0"), manifests=manifests)

    told(given(applied), "AllTaken")
    told(given(json.dumps({"spec": [request(size="1Gi")]})), "FeatureGateOff", "too little")


def test_the_manual_has_every_reason_and_no_other():
    page = (Path(__file__).parents[3] / "docs/troubleshooting.md").read_text()
    table = page.partition("| `reason` |")[2].partition("\n\n")[0]
    cells = "".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))

    assert sorted(re.findall(r"`(\w+)`", cells)) == sorted(Why)
