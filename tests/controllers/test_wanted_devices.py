"""GPUs with MIG devices on demand, on clusters that the tests' API server cannot stand for."""

from types import SimpleNamespace

import pytest

from dra_driver.cluster.api import OfflineApi
from dra_driver.config.config_file import read_config_file
from dra_driver.controllers.wanted_devices import WantedDevices
from dra_driver.parts import Parts
from dra_driver.plan.allocation import ClaimRef
from dra_driver.plan.model import ClaimPlan, Device, Partition, Record
from dra_driver.settings import Settings
from hack.simulator import build_driver_root

SMALL = "gpu-0-mig-1g10gb-19-5"


@pytest.fixture
def parts(tmp_path):
    driver = build_driver_root(tmp_path / "driver", gpus=9, profile="h100")
    driver.create_mig_device(8, "7g.80gb", 0)
    settings = Settings(
        read_config_file(None),
        nvidia_driver_root=driver.root,
        kubelet_plugins_directory_path=tmp_path,
        feature_gates={"DynamicMIG": "true"},
    )
    parts = Parts(settings, OfflineApi())
    parts.records.directory.mkdir(parents=True)
    parts.health.has_checked = True
    return parts


def contents(parts, cordoned=(), **features):
    has = {"has_counters": True, "has_counters_apart": False, "has_taints": True} | features
    cluster = SimpleNamespace(usable_shares=lambda asked, _: (asked, []), **has)
    wanted = WantedDevices(parts.status, parts.layouts, cluster, parts.problems, lambda: cordoned)
    return wanted.devices()


def names(slices):
    return [device["name"] for each in slices for device in each.get("devices", [])]


@pytest.mark.parametrize(
    ("are_apart", "sizes"),
    [(False, [(52, 2)] * 3 + [(53, 2)]), (True, [(52, 0)] * 3 + [(53, 0), (0, 8)])],
    ids=["1.34", "1.35"],
)
def test_a_gpu_stays_in_one_slice_of_the_clusters_shape(parts, are_apart, sizes):
    slices = contents(parts, has_counters_apart=are_apart)

    found = [(len(s.get("devices", [])), len(s.get("sharedCounters", []))) for s in slices]
    assert found == sizes


def test_without_partitionable_devices_all_is_as_before_and_the_node_says_why(parts):
    slices = contents(parts, has_counters=False)

    assert names(slices) == [*(f"gpu-{n}" for n in range(8)), "gpu-8-mig-7g80gb-0-0"]
    assert "ounters" not in str(slices)
    assert [each.reason for each in parts.problems.current()] == ["PartitionableDevicesOff"]


def test_without_taints_a_cordoned_gpu_keeps_only_what_the_scheduler_must_count(parts):
    device = Device(SMALL, "gpu", "name", partition=Partition("gpu-0", "1g.10gb", 19, 5, 1))
    parts.records.write(Record(1, ClaimPlan(ClaimRef("ns", "claim", "uid"), (device,))))
    cordoned = [parts.inventory.current().gpus["gpu-0"].uuid]

    published = names(contents(parts, cordoned, has_taints=False))

    assert [name for name in published if name.startswith("gpu-0")] == [SMALL]
