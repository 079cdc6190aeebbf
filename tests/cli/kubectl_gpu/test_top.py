"""`kubectl gpu top`, on a real API server."""

import re
import uuid
from pathlib import Path

import pytest
import yaml

from dra_driver.cluster import devices
from dra_driver.plan.layout import Layout
from dra_driver.scheduling import cordons
from tests.harness.api import CLAIMS, NAMESPACE
from tests.harness.configs import DRIVER
from tests.harness.kubectl_gpu import BareNode, gpu, gpus_of, new_user, run
from tests.harness.sharing import configure, node_config, sizes, slice_of
from tests.harness.waiting import eventually

GIB = 1 << 30
GUIDE = Path(__file__).parents[3] / "docs/kubectl-gpu.md"


def may_list(*resources):
    return [{"apiGroups": ["*"], "resources": list(resources), "verbs": ["list"]}]


def test_what_a_plugin_offers_allocates_and_measures_is_shown(make_rig):
    rig = make_rig(gpus=4)
    sliced, cut = ({"select": {"uuids": [rig.gpu(n).uuid]}} for n in ("gpu-0", "gpu-3"))
    configure(rig, node_config(sliced | {"size": "8Gi"}, cut | sizes(8, 16)))
    rig.start()
    pair = rig.prepared([slice_of("gpu-0", n, 8192) for n in range(2)])
    rig.prepared("gpu-1")
    rig.prepared(slice_of("gpu-3", 0, 8192))
    rig.pod(main=pair).wait_until_seen().hold(3072)
    rig.edit_gpu("gpu-2", lost=True)

    def shows_it():
        lines = gpu(rig.api, "top", rig.name, "-n", NAMESPACE).lines
        assert [line.removeprefix(rig.name).partition(" NVIDIA")[0] for line in lines[1:9]] == [
            " all [#========...........] 152Gi 64Gi 3Gi - - -",
            " gpu-0 [##========..........] 32Gi 16Gi 3Gi 2 x 8Gi ok",
            " gpu-1 [====================] 40Gi 40Gi 0Mi nothing ok",
            " gpu-2 [....................] 40Gi 0Mi 0Mi nothing unhealthy",
            " gpu-3 [====................] 40Gi 8Gi 0Mi 16Gi ok",
            "",
            "NAMESPACE CLAIMS ALLOCATED USED",
            f"{NAMESPACE} 3 64Gi 3Gi",
        ]
        return f"{pair.name} {rig.name} gpu-0 16Gi 3Gi -" in lines

    eventually(shows_it, 30)
    assert gpus_of(rig.api, rig.name)["gpu-2"]["taints"] == [f"{DRIVER}/gpu-lost"]


def test_use_that_nobody_has_reported_is_unknown_and_makes_a_sum_a_lower_bound(api):
    node = BareNode(api, gpus=3)
    node.claim("gpu-0", {"memoryUsed": "10Gi"})
    node.claim("gpu-1")
    node.claim("gpu-2", {"memoryUsed": ["not a quantity"]}, adminAccess=True)

    rows, lines = gpus_of(api, node.name), gpu(api, "top", node.name).lines

    assert rows["gpu-0"]["used"] == {"bytes": 10 * GIB, "complete": True}
    assert rows["gpu-1"]["used"] == rows["gpu-2"]["used"] == {"bytes": None, "complete": False}
    assert rows["gpu-2"]["fits"] == {"bytes": 40 * GIB, "count": 1}
    assert " 40Gi 40Gi unknown nothing " in lines[3]
    assert lines[-1] == f"{NAMESPACE} 3 80Gi >=10Gi"


@pytest.mark.parametrize(
    ("held", "fits"),
    [([4], 16), ([16, 10], 6), ([16, 16], None), ([1, 1, 1], None)],
    ids=["maxShare", "what is left", "no memory", "no share"],
)
def test_the_largest_amount_of_a_consumable_gpu(api, held, fits):
    node = BareNode(api, gpus=1)
    layout = Layout("consumable", memory_mib=32 << 10, count=3, max_share_mib=16 << 10)
    node.publish(*node.gpus, layout=layout)
    for gib in held:
        consumed = {"memory": f"{gib}Gi", "shares": "1", "compute": "0"}
        node.claim("gpu-0", shareID=str(uuid.uuid4()), consumedCapacity=consumed)

    row = gpus_of(api, node.name)["gpu-0"]

    assert (row["offered"]["bytes"], row["allocated"]["bytes"]) == (32 * GIB, sum(held) * GIB)
    assert row["fits"] == {"bytes": (fits or 0) * GIB, "count": 1 if fits else 0}


def test_sizes_that_overlap_are_offered_once_and_the_largest_goes_first(api):
    node = BareNode(api, gpus=1)
    layouts = {gib: Layout("slices", memory_mib=gib << 10, count=32 // gib) for gib in (4, 8, 32)}
    node.offer(
        [
            device | {"consumesCounters": [{"counterSet": "gpu-0", "counters": device["capacity"]}]}
            for layout in layouts.values()
            for device in devices.describe(node.gpus[0], layout)
        ],
        sharedCounters=[{"name": "gpu-0", "counters": {"memory": {"value": "32Gi"}}}],
    )
    assert gpus_of(api, node.name)["gpu-0"]["fits"] == {"bytes": 32 * GIB, "count": 1}

    node.claim(slice_of("gpu-0", 0, 4096))

    row = gpus_of(api, node.name)["gpu-0"]
    assert (row["offered"]["bytes"], row["allocated"]["bytes"]) == (32 * GIB, 4 * GIB)
    assert row["fits"] == {"bytes": 8 * GIB, "count": 3}


def test_withdrawn_gpus_are_known_by_their_cordon_their_claims_or_their_event(api):
    node = BareNode(api, gpus=5)
    noted, by_hand, _, _, offered = (each.uuid for each in node.gpus)
    node.publish(node.gpus[4])
    notes = {noted: "gpu-0 (index 4): fan", by_hand: "ask \x1b[2J", offered: ""}
    node.annotate({cordons.annotation(uuid): text for uuid, text in notes.items()})
    node.claim(slice_of("gpu-0", 1), {"uuid": noted, "memory": "2Gi", "memoryUsed": "1Gi"})
    node.claim("gpu-2")
    # The second has recovered, and the third is not the plugin's word.
    for name, source in ("gpu-3", DRIVER), ("gpu-4", DRIVER), ("gpu-5", "other"):
        event = {"reason": "GPUUnhealthy", "message": f"{name} has fallen off the bus."}
        about = {"involvedObject": {"kind": "Node", "name": node.name}}
        about["source"] = {"component": source}
        body = {"metadata": {"generateName": "e"}} | about | event
        api.call("POST", "/api/v1/namespaces/default/events", body)

    rows, outcome = gpus_of(api, node.name), gpu(api, "top", node.name)

    assert {name: row["state"] for name, row in rows.items()} == {
        "": ["cordoned", "withdrawn"],
        "gpu-0": ["cordoned", "withdrawn"],
        "gpu-2": ["withdrawn"],
        "gpu-3": ["unhealthy", "withdrawn"],
        "gpu-4": ["cordoning"],
    }
    assert (rows["gpu-0"]["index"], rows["gpu-0"]["allocated"]["bytes"]) == (4, 2 * GIB)
    assert rows["gpu-2"]["allocated"]["bytes"] is None
    assert " 40Gi 0Mi 0Mi " in outcome.lines[1]  # The node's row.
    assert outcome.lines[-3:] == [
        rf"{node.name}: ({by_hand}) is cordoned: ask \x1b[2J",
        f"{node.name}: gpu-0 ({noted}) is cordoned: fan",
        f"{node.name}: gpu-3 has fallen off the bus.",
    ]


def test_a_cordon_by_name_has_no_effect_and_a_note_cannot_drive_a_terminal_in_json(api):
    node, note = BareNode(api), "\x9b2J\u202e\U000e0001 é"
    node.annotate({cordons.annotation("gpu-0"): "", cordons.annotation(node.gpus[1].uuid): note})

    outcome = gpu(api, "top", node.name, "-o=json")

    assert outcome.out.replace("\n", "").isprintable()
    rows = outcome.json["nodes"][0]["gpus"]
    assert [(r["state"], r["cordonReason"]) for r in rows] == [
        (["ok"], None),
        (["cordoning"], note),
    ]
    assert "dra-driver/cordon-gpu-0 has no effect" in gpu(api, "top", node.name).out


def test_all_namespaces_claims_are_listed_on_request(api):
    node = BareNode(api)
    claim = node.claim("gpu-0")["metadata"]["name"]

    lines = gpu(api, "top", "-A", f"node/{node.name}").lines

    assert lines[-1] == f"{NAMESPACE} {claim} {node.name} gpu-0 40Gi unknown -"


def test_nothing_fits_behind_a_taint_rule_or_on_an_unschedulable_node(api):
    node, rules = BareNode(api), "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
    spec = {
        "deviceSelector": {"pool": node.name, "device": "gpu-0"},
        "taint": {"key": "example.com/repair", "effect": "NoSchedule"},
    }
    api.call("POST", rules, {"metadata": {"name": node.name}, "spec": spec})
    rows = gpus_of(api, node.name)
    api.call("DELETE", f"{rules}/{node.name}")
    node.annotate({}, unschedulable=True)

    assert [(row["state"], row["fits"]["count"]) for row in rows.values()] == [
        (["tainted"], 0),
        (["ok"], 1),
    ]
    assert [row["fits"]["count"] for row in gpus_of(api, node.name).values()] == [0, 0]


def test_each_user_sees_what_they_may_and_is_told_of_the_rest(api, tmp_path):
    node, own = BareNode(api), may_list("resourceclaims")
    claim = node.claim("gpu-0", {"memory": "40Gi", "memoryUsed": "4Gi"})["metadata"]["name"]
    (viewer,) = (
        found
        for block in re.findall(r"```yaml\n(.*?)```", GUIDE.read_text(), re.DOTALL)
        for found in yaml.safe_load_all(block)
        if found["metadata"]["name"] == "gpu-viewer"
    )
    users = {
        "tenant": {"namespace_rules": own},
        "with slices": {"namespace_rules": own, "cluster_rules": may_list("resourceslices")},
        "viewer": {"cluster_rules": viewer["rules"]},
        "stranger": {},
    }
    tenant, with_slices, viewer, stranger = (
        new_user(api, tmp_path / name, **rules) for name, rules in users.items()
    )

    def top(user):
        return run("top", node.name, "--kubeconfig", user)

    eventually(lambda: top(viewer) == gpu(api, "top", node.name))  # RBAC has caught up.
    assert top(tenant).lines[:5] == [
        "NAMESPACE CLAIMS ALLOCATED USED",
        f"{NAMESPACE} 1 40Gi 4Gi",
        "",
        "CLAIM NODE GPU ALLOCATED USED PODS",
        f"{claim} {node.name} gpu-0 40Gi 4Gi -",
    ]
    assert "You may not list ResourceSlices" in top(tenant).out
    partial = top(with_slices)
    assert f"gpu-1 [{'?' * 20}] 40Gi unknown unknown unknown ok" in partial.lines[3]
    assert "You may not list ResourceClaims in all namespaces" in partial.out
    assert (top(stranger).code, partial.code) == (2, 0)
    assert f'ResourceClaims in the namespace "{NAMESPACE}"' in top(stranger).err


def test_a_claim_without_requests_and_a_slice_without_devices_are_no_obstacle(api):
    node = BareNode(api)
    node.publish()
    api.call("POST", CLAIMS, {"metadata": {"name": node.name}, "spec": {}})

    assert gpu(api, "top", node.name) == (0, "No GPU was found.\n", "")


def test_a_node_that_does_not_exist_is_an_error(api):
    outcome = gpu(api, "top", "a,b=c")

    assert (outcome.code, outcome.out) == (2, "")
    assert 'There is no node "a,b=c".' in outcome.err
