"""Consumable capacity and counters against the real API server, which is of Kubernetes 1.34."""

import tempfile
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from dra_driver.cluster.api import Api, Throttle
from dra_driver.cluster.devices import describe
from dra_driver.cluster.features import Features
from hack.localcluster.control_plane import control_plane
from tests.harness.api import RESOURCE, TestApi
from tests.harness.configs import DRIVER
from tests.harness.planning import A100, layout
from tests.harness.rig import Rig
from tests.harness.sharing import configure, node_config, published, sizes, slice_of
from tests.harness.waiting import eventually


def features(server):
    return Features(Api(str(server.kubeconfig), Throttle(0, 10)), "node")


def as_stored(api, offered):
    spec = {
        "driver": DRIVER,
        "nodeName": "node",
        "pool": {"name": "node", "resourceSliceCount": 1},
        "devices": describe(A100, offered),
    }
    body = {"metadata": {"name": "trial"}, "spec": spec}
    (device,) = api.call("POST", f"{RESOURCE}/resourceslices?dryRun=All", body)["spec"]["devices"]
    return device


def verdicts(features, gpu_count):
    """What is usable, and what is said about it when asked twice."""
    with capture_logs() as lines:
        _, (usable, problems) = (features.usable_shares("memory", gpu_count) for _ in range(2))
    logged = [line["event"] for line in lines if line["log_level"] == "warning"]
    return usable, logged + [problem.message for problem in problems]


@pytest.mark.parametrize(
    ("mode", "totals", "defaults"),
    [
        ("memory", ["100", "39424Mi", "48"], {"compute": "0", "memory": "39424Mi", "shares": "1"}),
        ("unlimited", ["40Gi"], {"memory": "0"}),
        ("4", ["40Gi", "4"], {"memory": "0", "shares": "1"}),
        ("1", ["40Gi", "1"], {"memory": "0", "shares": "1"}),
    ],
)
def test_the_api_server_keeps_each_modes_capacities(api, mode, totals, defaults):
    device = as_stored(api, layout({}, mode))

    capacity = dict(sorted(device["capacity"].items()))
    assert device["allowMultipleAllocations"]
    assert [each["value"] for each in capacity.values()] == totals
    assert {name: each["requestPolicy"]["default"] for name, each in capacity.items()} == defaults


@pytest.mark.parametrize(("asked", "most"), [("8Gi", "8Gi"), ("1Mi", "1Mi"), ("1Ti", "39424Mi")])
def test_max_share_bounds_what_the_scheduler_allocates(api, asked, most):
    memory = as_stored(api, layout({"maxShare": asked}, "memory"))["capacity"]["memory"]

    policy = memory["requestPolicy"]
    assert (policy["validRange"]["max"], policy["default"]) == (most, most)
    assert memory["value"] == "39424Mi"


def test_before_1_35_only_a_node_with_one_gpu_may_use_it(api):
    usable, (warning,) = verdicts(features(api.server), gpu_count=1)
    assert (usable, "is on, as this node has one GPU" in warning) == ("memory", True)

    usable, (warning,) = verdicts(features(api.server), gpu_count=2)
    assert (usable, "Upgrade to 1.35" in warning) == ("disabled", True)

    newer = features(api.server)
    newer._version = (1, 35, 0)
    assert verdicts(newer, gpu_count=2) == ("memory", [])


def test_counters_go_apart_from_1_35_also_if_the_cluster_is_upgraded_under_the_plugin(api):
    found = features(api.server)
    assert (found.has_counters, found.has_counters_apart) == (True, False)

    found._version = (1, 35, 0)
    assert found.has_counters_apart
    found._version_expiry = 0
    assert not found.has_counters_apart  # It has asked again.


@pytest.fixture(scope="module")
def without_gates():
    with (
        tempfile.TemporaryDirectory(dir="/run") as directory,
        control_plane(Path(directory), alpha_gates=False) as server,
    ):
        yield server


@pytest.mark.root
def test_it_is_refused_if_the_cluster_drops_its_fields(without_gates):
    usable, (warning,) = verdicts(features(without_gates), gpu_count=1)

    assert (usable, "feature gate DRAConsumableCapacity" in warning) == ("disabled", True)


@pytest.mark.root
def test_without_counters_sizes_are_fixed_and_a_gpu_in_use_with_counters_is_withheld(without_gates):
    with Rig(TestApi(without_gates), gpus=2) as rig:
        configure(rig, node_config(sizes(4, 10, 20)))
        rig.start()

        (event,) = eventually(lambda: rig.api.node_events(rig.name, "PartitionableDevicesOff"))
        assert "a fixed mix of its sizes" in event
        assert "gate DRAPartitionableDevices" in event
        offered = [each["capacity"]["memory"]["value"] for each in published(rig).values()]
        assert offered == ["4Gi", "4Gi", "10Gi", "20Gi"] * 2
        rig.prepared([slice_of("gpu-0", 0, 20480), slice_of("gpu-0", 1, 4096)])

        # The scheduler gave this out while the gate was on.
        rig.prepared(slice_of("gpu-1", 8, 4096))
        eventually(lambda: {name[:5] for name in published(rig)} == {"gpu-0"})
