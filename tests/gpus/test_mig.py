"""MIG devices that exist on the node."""

from dataclasses import replace

import pytest

from dra_driver.errors import PluginError
from dra_driver.gpus import device_nodes
from dra_driver.gpus.driver import DriverRoot
from dra_driver.gpus.inventory import Inventory
from dra_driver.host.view import Host
from hack.simulator import ComputeMode, build_driver_root
from tests.harness.configs import mig_mps
from tests.harness.plugin import Refused
from tests.harness.reports import taints
from tests.harness.sharing import published
from tests.harness.waiting import eventually

LABELS = ["3g20gb-9-4", "2g10gb-14-0", "1g5gb-19-2", "1g5gb-19-3"]
LARGE, MEDIUM, SMALL, _ = (f"gpu-1-mig-{label}" for label in LABELS)


def test_mig_devices_are_published_shared_and_marked_one_by_one(make_rig):
    rig = make_rig(gpus=2, profile="a100-mig")
    rig.edit_gpu("gpu-0", mig_enabled=False)
    large, medium, small, _ = rig.driver.mig_devices(1)
    plugin = rig.start()

    devices = published(rig)
    assert devices.keys() == {"gpu-0", *(f"gpu-1-mig-{label}" for label in LABELS)}
    expected = {
        "type": "mig",
        "uuid": medium.uuid,
        "parentUUID": rig.gpu("gpu-1").uuid,
        "profile": "2g.10gb",
        "productName": "NVIDIA A100-SXM4-40GB",
    }
    assert {name: devices[MEDIUM]["attributes"][name]["string"] for name in expected} == expected
    assert {name: each["value"] for name, each in devices[MEDIUM]["capacity"].items()} == {
        "memory": "9856Mi",
        "multiprocessors": "28",
        "copyEngines": "2",
        **dict.fromkeys(["decoders", "encoders", "jpegEngines", "ofaEngines"], "0"),
        **dict.fromkeys(["memorySlice0", "memorySlice1"], "1"),
    }

    first = rig.prepared(LARGE, mig_mps(50, "4Gi"))
    second = rig.prepared(MEDIUM, mig_mps(None, "2Gi"))
    parent, *capabilities = rig.spec(second)["devices"][0]["containerEdits"]["deviceNodes"]
    assert parent["path"] == "/dev/nvidia1"
    assert capabilities == [
        {"path": f"/dev/nvidia-caps/nvidia-cap{minor}", "type": "c", "major": 508, "minor": minor}
        for minor in (165, 166)
    ]
    info = rig.container(first, uid=1000).cuda("info").stdout
    assert f"{large.uuid[4:]} multiprocessors=20 total_mib=19968 free_mib=4096" in info
    client, daemon = rig.container(second).hold(2000), rig.daemon(second)
    assert rig.daemon(first) != daemon
    assert not rig.container(second).can_allocate(2100)
    with pytest.raises(Refused, match="has only 4864Mi"):
        rig.prepared(SMALL, mig_mps(None, "5Gi"))

    plugin.unprepare(first)
    assert (client.poll(), rig.daemon(second)) == (None, daemon)
    assert rig.gpu("gpu-1").compute_mode == ComputeMode.DEFAULT

    eventually(lambda: plugin.log("Following Xids"))
    rig.driver.raise_xid(small.uuid, 95)
    eventually(lambda: taints(rig) == {SMALL: "xid=95"})
    rig.driver.raise_xid(rig.gpu("gpu-1").uuid, 119)
    eventually(lambda: taints(rig) == dict.fromkeys(devices.keys() - {"gpu-0"}, "xid=119"))


def test_an_h100_has_its_own_profiles_and_sizes(tmp_path):
    driver = build_driver_root(tmp_path, gpus=1, profile="h100-mig")

    gpus = Inventory(DriverRoot(Host.detect(), driver.root)).current().gpus

    assert {name: gpu.mig.memory_mib for name, gpu in gpus.items()} == {
        "gpu-0-mig-3g40gb-9-4": 40448,
        "gpu-0-mig-2g20gb-14-0": 20096,
        "gpu-0-mig-1g10gb-19-2": 9984,
        "gpu-0-mig-1g10gb-19-3": 9984,
    }


def test_odd_profiles_and_compute_instances_get_valid_and_distinct_names(tmp_path):
    driver = build_driver_root(tmp_path, gpus=1, profile="a100-mig")
    with driver.edit() as state:
        large, _, small, _ = state.mig_devices
        part = replace(large, profile="1c.3g.20gb")
        state.mig_devices = [
            part,
            replace(part, uuid="MIG-other", compute_instance_id=1),
            replace(small, profile="1g.5gb+me", profile_id=20),
        ]

    assert list(Inventory(DriverRoot(Host.detect(), driver.root)).current().gpus) == [
        "gpu-0-mig-1c3g20gb-9-4-ci0",
        "gpu-0-mig-1c3g20gb-9-4-ci1",
        "gpu-0-mig-1g5gb-me-20-2",
    ]


def test_capabilities_are_not_confused_with_block_devices_and_a_missing_one_is_named(tmp_path):
    driver = build_driver_root(tmp_path, gpus=1, profile="a100-mig")
    hardware = Inventory(DriverRoot(Host.detect(), driver.root)).current()
    gpu = hardware.gpus["gpu-0-mig-3g20gb-9-4"]
    majors = "Character devices:\n252 nvidia-caps\n\nBlock devices:\n252 virtblk\n"
    (tmp_path / "proc/devices").write_text(majors)

    assert [*device_nodes.of_mig_device(hardware.driver, gpu).values()] == [(252, 21), (252, 22)]

    (tmp_path / "proc/driver/nvidia-caps/mig-minors").write_text("config 1\n")
    with pytest.raises(PluginError, match="gpu0/gi2/access"):
        device_nodes.of_mig_device(hardware.driver, gpu)
