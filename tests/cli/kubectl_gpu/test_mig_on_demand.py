"""`top`, `cordon` and `drain` on GPUs whose MIG devices are made on demand."""

import pytest

from dra_driver.cli.kubectl_gpu.drain import command
from dra_driver.scheduling import cordons
from tests.harness.api import NAMESPACE
from tests.harness.configs import DRIVER
from tests.harness.kubectl_gpu import BareNode, gpu, gpus_of
from tests.harness.mig_offers import SEVEN, at, on_demand, uuid_of

MIB = 1 << 20
INSTANCE = uuid_of(9).replace("GPU", "MIG")


def publish(node, *offers, taints=None, withdrawn=()):
    """`taints` has a key for each of some devices."""
    devices = [
        each | ({"taints": [{"key": key, "effect": "NoSchedule"}]} if key else {})
        for offer in offers
        for each in offer.devices
        for key in [(taints or {}).get(each["name"])]
        if each["name"] not in withdrawn
    ]
    node.offer(devices, sharedCounters=[each for offer in offers for each in offer.counter_sets])


def test_a_gpu_has_one_row_with_the_largest_device_that_still_has_a_place(api):
    node = BareNode(api)
    publish(node, on_demand(0), on_demand(1))

    def row():
        return gpu(api, "top", node.name).lines[2].partition("] ")[2].partition(" NVIDIA")[0]

    seen = [row()]
    for place in "1g@5", "1g@1", "2g@2":
        claim = node.claim(at(place), {"uuid": INSTANCE, "memoryUsed": "1Gi"})["metadata"]["name"]
        seen.append(row())

    assert seen == [
        "79.6Gi 0Mi 0Mi 79.6Gi ok",
        "79.6Gi 9.8Gi 1Gi 39.5Gi (4g.40gb) ok",
        "79.6Gi 19.5Gi 2Gi 19.6Gi (2g.20gb) ok",
        "79.6Gi 39.1Gi 3Gi 19.6Gi (1g.20gb) ok",
    ]
    for place in SEVEN:
        node.claim(at(place, 1), {"memoryUsed": "0"})
    top = gpu(api, "top", node.name, "-A", "-o=json").json
    first, second = top["nodes"][0]["gpus"]
    assert (first["name"], first["uuid"], first["migOnDemand"]) == ("gpu-0", uuid_of(0), True)
    assert first["fits"] == {"bytes": 20096 * MIB, "count": 1, "profile": "1g.20gb"}
    assert second["fits"] == {"bytes": 0, "count": 0}
    assert [(c["gpu"], c["devices"]) for c in top["claims"] if c["name"] == claim] == [
        ("gpu-0", [at("2g@2")])
    ]
    lines = gpu(api, "top", node.name, "-n", NAMESPACE).lines
    assert " 159.3Gi 107.4Gi 3Gi " in lines[1]
    assert f"{NAMESPACE} 10 107.4Gi 3Gi" in lines
    assert f"{claim} {node.name} {at('2g@2')} 19.6Gi 1Gi -" in lines


def test_instances_made_by_hand_keep_their_rows_and_ampere_has_one_without_a_whole_device(api):
    node = BareNode(api)
    publish(node, on_demand(0, by_hand="4g@0"), on_demand(1, has_whole=False))
    node.claim(at("1g@6"))

    rows = gpus_of(api, node.name)

    assert {
        name: (row["offered"]["bytes"] // MIB, row["migOnDemand"], row["fits"].get("profile"))
        for name, row in rows.items()
    } == {
        "gpu-0": (81152 - 40448, True, "2g.20gb"),
        at("4g@0"): (40448, False, None),
        "gpu-1": (81152, True, "7g.80gb"),
    }
    assert rows["gpu-1"]["uuid"] == uuid_of(1)


def test_a_fault_in_one_instance_leaves_what_does_not_overlap_it(api):
    node = BareNode(api)
    faulty = [at(place) for place in ("4g@0", "3g@0", "7g@0")] + ["gpu-0"]
    publish(node, on_demand(0), taints=dict.fromkeys(faulty, f"{DRIVER}/xid"))

    (row,) = gpus_of(api, node.name).values()

    assert (row["state"], row["fits"]["profile"]) == (["unhealthy"], "3g.40gb")


@pytest.mark.parametrize("has_taints", [True, False])
def test_a_drain_takes_all_devices_of_a_gpu_that_publishes_no_uuid(api, monkeypatch, has_taints):
    monkeypatch.setattr(command, "_SCHEDULER_LAG", 0)
    node, (own, other) = BareNode(api), (on_demand(n, has_whole=False) for n in (0, 1))
    publish(node, own, other)
    for place in "3g@4", "1g@0":
        node.pod(node.claim(at(place), {"uuid": INSTANCE}))
    stays = node.pod(node.claim(at("3g@4", 1)))
    assert gpu(api, "cordon", node.name, "0", "--dry-run", "-o=json").json["uuid"] == uuid_of(0)
    node.annotate({} if has_taints else {cordons.annotation(uuid_of(0)): "gpu-0 (index 0)"})
    names = {each["name"] for each in own.devices}
    if has_taints:
        publish(node, own, other, taints=dict.fromkeys(names, cordons.TAINT_KEY))
    else:  # The scheduler must go on counting those in use.
        publish(node, own, other, withdrawn=names - {at("3g@4"), at("1g@0")})

    assert gpu(api, "drain", node.name, "gpu-0").code == 0
    assert node.pods() == {stays}
    assert "cordoned" in next(iter(gpus_of(api, node.name).values()))["state"]

    publish(node, own, other)
    assert gpu(api, "uncordon", node.name, uuid_of(0)).out.endswith("is uncordoned.\n")


def test_only_an_instance_that_was_made_by_hand_has_a_cordon_of_its_own(api):
    node, offer = BareNode(api), on_demand(0, by_hand="3g@4")
    publish(node, offer, withdrawn=[at("1g@1")])
    node.claim(at("1g@0"), {"uuid": INSTANCE})
    node.claim(at("1g@1"), {"uuid": INSTANCE.replace("9", "8")})

    for name in at("2g@2"), INSTANCE, at("1g@1"):
        outcome = gpu(api, "cordon", node.name, name)
        assert (outcome.code, "made on demand" in outcome.err) == (2, True), outcome
        assert "Pass its GPU, gpu-0," in outcome.err

    publish(node, offer, taints={at("3g@4"): cordons.TAINT_KEY})
    assert gpu(api, "cordon", node.name, at("3g@4")).code == 0
    assert [row["state"] for row in gpus_of(api, node.name).values()] == [["ok"], ["cordoned"]]

    publish(node, on_demand(0))  # It is destroyed, and its name is now that of a placement.
    assert gpu(api, "cordon", node.name, at("3g@4")).code == 2
    assert "would be uncordoned" in gpu(api, "uncordon", node.name, at("3g@4"), "--dry-run").out
