"""Which pods can never start. The plugin's word and the cluster's state must agree."""

import pytest

from dra_driver.scheduling import stranded
from tests.harness.clusters import DRIVER, NOW, World, device
from tests.harness.mig_offers import at, on_demand


@pytest.fixture
def world():
    world = World()
    world.node("a")
    world.running("late", "a", (0, 0))["status"]["phase"] = "Pending"
    return world


def verdict(world, reason):
    ready = {"type": "Ready", "status": "False", "reason": reason}
    entry = {"driver": DRIVER, "pool": "a", "device": device(0, 0), "conditions": [ready]}
    world.claims["late"]["status"]["devices"] = [entry] if reason else []
    cluster = world.cluster()
    return stranded.check(cluster.pod_with("late"), cluster)


def test_a_device_given_out_twice_unless_the_other_is_leaving(world):
    assert not verdict(world, "DeviceBusy")  # Held by a force-deleted pod's processes.
    first = world.running("first", "a", (0, 0))
    assert "also given to another claim" in verdict(world, "DeviceBusy").cause
    assert not verdict(world, None)
    first["metadata"]["deletionTimestamp"] = NOW
    assert not verdict(world, "DeviceBusy")


@pytest.mark.parametrize("reason", ["DeviceBusy", "DeviceMissing", "GPUMissing", "GPUUnhealthy"])
def test_a_device_that_is_no_longer_offered(world, reason):
    assert not verdict(world, reason)
    del world.slices["a"]["spec"]["devices"][0]
    assert "no longer offers gpu-0" in verdict(world, reason).cause
    assert not verdict(world, "PrepareFailed")
    world.pods["late"]["status"]["containerStatuses"] = [{"state": {"running": {}}}]
    assert not verdict(world, reason)


def test_a_node_without_slices_may_only_be_loading_its_driver(world):
    world.slices.clear()
    assert not verdict(world, "GPUMissing")
    assert verdict(world, "DeviceMissing")


def test_a_failed_gpu_strands_also_a_pod_that_has_run_on_it(world):
    taint = {"key": f"{DRIVER}/cordoned", "effect": "NoSchedule"}
    world.slices["a"]["spec"]["devices"][0]["taints"] = [taint]
    assert not verdict(world, "GPUUnhealthy")
    taint["key"] = f"{DRIVER}/gpu-lost"
    assert "has failed" in verdict(world, "GPUUnhealthy").cause
    world.pods["late"]["status"]["phase"] = "Running"
    assert verdict(world, "GPUUnhealthy")


def test_an_eviction_helps_only_with_an_owner_and_a_claim_of_the_pods_own(world):
    world.slices.clear()
    assert not verdict(world, "DeviceMissing").needs_a_person
    world.pods["late"]["metadata"]["ownerReferences"][0]["kind"] = "Node"
    assert "No owner" in verdict(world, "DeviceMissing").needs_a_person
    world.claims["late"]["metadata"]["ownerReferences"] = []
    assert "Stop all its pods" in verdict(world, "DeviceMissing").needs_a_person


@pytest.mark.parametrize("other", [at("1g@5"), at("7g@0"), "gpu-0"])
def test_a_mig_device_that_overlaps_another_claims(other):
    world = World()
    world.offering("a", on_demand(0), on_demand(1))
    world.running("late", "a", at("3g@4"))["status"]["phase"] = "Pending"
    world.running("beside", "a", at("2g@0"))
    for place in "3g@4", "1g@5":  # Another GPU's conflict.
        world.running(place, "a", at(place, 1))
    assert not verdict(world, "DeviceBusy")

    world.running("first", "a", other)

    assert f"overlaps {other}, which" in verdict(world, "DeviceBusy").cause
