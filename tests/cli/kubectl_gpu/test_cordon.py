"""`kubectl gpu cordon` and `uncordon`. e2e/real has a plugin without the gate DRADeviceTaints."""

import pytest

from dra_driver.scheduling import cordons
from tests.harness.kubectl_gpu import BareNode, gpu, gpus_of
from tests.harness.reports import taints
from tests.harness.tools import tool
from tests.harness.waiting import eventually

NOTE = "gpu-0 (index 1, offered gpu)"
MIG = [f"gpu-1-mig-{label}" for label in ("3g20gb-9-4", "2g10gb-14-0", "1g5gb-19-2", "1g5gb-19-3")]


def test_a_cordon_taints_a_gpu_or_mig_device_through_a_reboot_until_it_is_lifted(make_rig):
    rig = make_rig(gpus=2, profile="a100-mig")
    rig.edit_gpu("gpu-0", mig_enabled=False)
    rig.start()
    api, node, whole = rig.api, rig.name, rig.gpu("gpu-0")
    assert taints(rig) == {}

    said = gpu(api, "cordon", node, "gpu-0", "--reason=fan")
    assert (said.code, said.out) == (0, f"gpu-0 of {node} is cordoned.\n")
    assert gpu(api, "cordon", node, MIG[0]).code == 0
    assert taints(rig) == dict.fromkeys(["gpu-0", MIG[0]], "cordoned=")

    rig.power_off()
    for each in api.slices(node):  # As the kubelet does when it starts.
        api.call("DELETE", f"/apis/resource.k8s.io/v1/resourceslices/{each['metadata']['name']}")
    rig.start()
    assert taints(rig) == dict.fromkeys(["gpu-0", MIG[0]], "cordoned=")
    again = gpu(api, "cordon", node, whole.uuid, "-o", "json").json
    assert (again["gpu"], again["cordoned"], again["changed"]) == ("gpu-0", True, False)
    rows = gpus_of(api, node)
    assert (rows["gpu-0"]["state"], rows["gpu-0"]["cordonReason"]) == (["cordoned"], "fan")
    assert rows[MIG[1]]["fits"] == {"bytes": 9856 << 20, "count": 1}
    eventually(lambda: tool(rig, "status").stdout.count("ok, cordoned") == 2)

    assert gpu(api, "uncordon", node, "gpu-0").code == 0
    assert gpu(api, "cordon", node, "gpu-1").out == f"gpu-1 of {node} is cordoned.\n"
    assert taints(rig) == dict.fromkeys(MIG, "cordoned=")
    partly = gpu(api, "uncordon", node, "gpu-1")
    assert (partly.code, f"{MIG[0]} has a cordon of its own" in partly.out) == (1, True)
    assert gpu(api, "uncordon", node, MIG[0]).code == 0
    eventually(lambda: taints(rig) == {})


def test_a_plugin_that_does_not_follow_is_named_and_no_pod_is_evicted(api):
    node = BareNode(api)
    pod = node.pod(node.claim("gpu-0"))

    outcome = gpu(api, "drain", node.name, "gpu-0", "--timeout=1s")

    assert outcome.code == 1
    assert f"gpu-0 of {node.name} is still on offer after 1 s" in outcome.out
    assert node.annotations() == {cordons.annotation(node.gpus[0].uuid): NOTE}
    assert node.pods() == {pod}


def test_the_name_of_a_replaced_gpu_means_the_cordoned_one_only_to_uncordon(api):
    node = BareNode(api)
    gone = "GPU-00000000-0000-0000-0000-000000000000"
    node.annotate({cordons.annotation(gone): "gpu-0 (index 1)", "other": "stays"})

    unsure = gpu(api, "drain", node.name, "gpu-0")
    lifted = gpu(api, "uncordon", node.name, "gpu-0", "--timeout=1s")

    assert (unsure.code, gone in unsure.err, node.gpus[0].uuid in unsure.err) == (2, True, True)
    assert (lifted.code, "is not on offer after 1 s" in lifted.out) == (1, True)
    assert node.annotations() == {"other": "stays"}


def test_a_gpu_that_was_withdrawn_as_unhealthy_can_be_cordoned(api):
    node = BareNode(api)
    known, unknown = (each.uuid for each in node.gpus)
    node.publish()
    node.claim("gpu-0", {"uuid": known})
    node.claim("gpu-1")

    assert gpu(api, "cordon", node.name, "gpu-0").code == 0
    assert "does not know its UUID" in gpu(api, "cordon", node.name, "gpu-1").err
    assert gpu(api, "cordon", node.name, unknown).code == 0
    assert node.annotations().keys() == {cordons.annotation(known), cordons.annotation(unknown)}
    assert "may be the same as gpu-1" in gpu(api, "drain", node.name, unknown).err


def test_a_withdrawn_gpu_keeps_its_note_and_its_index_means_it_if_no_name_disagrees(api):
    node = BareNode(api, gpus=3)
    key, note = cordons.annotation(node.gpus[1].uuid), "gpu-1 (index 1, offered slice/a slice/b)"
    node.annotate({key: note})
    node.publish()

    assert gpu(api, "cordon", f"node/{node.name}", "1", "--reason=fan").code == 0
    assert node.annotations() == {key: f"{note}: fan"}


@pytest.mark.parametrize(("lifted", "stays"), [("gpu-1", MIG[0]), (MIG[0], "gpu-1")])
def test_the_cordons_of_a_withdrawn_gpu_and_of_its_mig_device_each_hold(api, lifted, stays):
    node = BareNode(api)
    uuid = node.gpus[1].uuid
    notes = {uuid: "gpu-1", uuid.replace("GPU", "MIG"): MIG[0]}
    node.annotate({cordons.annotation(each): note for each, note in notes.items()})
    node.publish()

    outcome = gpu(api, "uncordon", node.name, lifted, "--timeout=1s")

    assert (outcome.code, f"{stays} has a cordon of its own" in outcome.out) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("cordon gpu-7", 2, 'has no GPU "gpu-7". It has gpu-0, gpu-1.'),
        ("cordon GPU-00000000-0000-0000-0000-000000000000", 2, "has no GPU"),
        ("drain 0", 2, "gpu-1 has the index 0, and gpu-0 is another GPU."),
        ("cordon gpu-1 --timeout=10", 2, '--timeout is "10".'),
        (f"cordon gpu-1 --reason={'x' * 201}", 2, "more than 200 characters"),
        ("cordon gpu-1 --dry-run", 0, "gpu-1 of NODE would be cordoned."),
        ("cordon gpu-1 --dry-run=client", 0, "would be cordoned."),
        ("cordon gpu-1 --dry-run=server", 0, "would be cordoned."),
        ("uncordon gpu-1 --dry-run=none", 0, "gpu-1 of NODE was already uncordoned."),
    ],
)
def test_these_change_nothing(api, arguments, code, message):
    node, (command, *rest) = BareNode(api), arguments.split()

    outcome = gpu(api, command, node.name, *rest)

    assert (outcome.code, node.annotations()) == (code, {})
    assert message.replace("NODE", node.name) in outcome.out + outcome.err
