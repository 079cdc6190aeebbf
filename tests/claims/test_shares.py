"""Several claims on one GPU, through gRPC."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from hack.simulator import ComputeMode
from tests.harness.configs import mps, time_slicing
from tests.harness.plugin import Refused
from tests.harness.reports import problems
from tests.harness.sharing import (
    configure,
    consumed,
    mps_options,
    node_config,
    pool_of,
    published,
    sizes,
    slice_of,
)
from tests.harness.waiting import eventually


def test_isolated_slices_add_up_and_keep_their_own_limit_and_uid(make_rig):
    rig = make_rig(gpus=2)
    configure(rig, node_config({"name": "gpu-2gb", "size": "2Gi"}))
    rig.edit_gpu("gpu-0", compute_mode=ComputeMode.EXCLUSIVE_PROCESS)
    rig.start()
    assert published(rig)[slice_of("gpu-0", 18)]["capacity"] == {"memory": {"value": "2Gi"}}

    small = rig.prepared(slice_of("gpu-0", 0), mps(memory="10Gi"))
    large = rig.prepared([slice_of("gpu-0", 1), slice_of("gpu-0", 2)])
    client = rig.container(large, uid=1001).hold(4000)

    assert [rig.container(small, uid=1000).can_allocate(n) for n in (2000, 2100)] == [True, False]
    assert eventually(lambda: rig.api.events(small, "MPSLimitCapped"))
    rig.plugin.unprepare(small)
    assert client.poll() is None
    assert rig.container(large).limits() == ["100.0", "4G"]
    assert rig.gpu("gpu-0").compute_mode == ComputeMode.DEFAULT
    rig.plugin.unprepare(large)
    assert rig.gpu("gpu-0").compute_mode == ComputeMode.EXCLUSIVE_PROCESS


def test_a_pool_lives_from_its_first_claim_to_its_last(make_rig):
    rig = make_rig(gpus=2)
    configure(rig, node_config({"size": "2Gi", "mode": "Pooled"}))
    rig.start()
    first = rig.prepared(slice_of("gpu-0", 0))
    second = rig.prepared([slice_of("gpu-0", 1), slice_of("gpu-0", 2)])
    client = rig.container(second).hold(4000)

    assert rig.cgroup_names() == {"pool_gpu-0"}
    assert [rig.container(first).can_allocate(n) for n in (2000, 2100)] == [True, False]
    with pytest.raises(Refused, match=r"gpu-0 and gpu-1.*matchAttribute"):
        rig.prepared([slice_of("gpu-0", 3), slice_of("gpu-1", 0)])
    rig.restart().unprepare(first)
    assert client.poll() is None
    assert rig.changed_gpus() == ["gpu-0"]
    rig.plugin.unprepare(second)
    assert not rig.leftovers()
    assert not rig.changed_gpus()


def test_several_sizes_share_a_pool_and_keep_their_counters_through_a_change_of_config(make_rig):
    rig = make_rig(gpus=2)
    configure(rig, node_config(sizes(4, 10, 20) | {"mode": "Pooled"}))
    rig.start()
    before = published(rig)
    claims = {gib: rig.prepared(slice_of("gpu-0", 0, gib << 10)) for gib in (4, 10, 20)}

    assert rig.cgroup_names() == {"pool_gpu-0"}
    for gib in (4, 20):
        container = rig.container(claims[gib])
        assert [container.can_allocate((gib << 10) + n) for n in (-50, 50)] == [True, False]

    configure(rig, node_config())
    rig.restart()
    eventually(lambda: "gpu-1" in published(rig))
    kept = {name: device for name, device in published(rig).items() if name != "gpu-1"}
    assert kept == {name: each for name, each in before.items() if name.startswith("gpu-0")}
    assert all(each["consumesCounters"] for each in kept.values())


def test_any_amount_is_held_to_what_was_consumed_and_no_amount_is_the_whole_gpu(make_rig):
    rig = make_rig(gpus=1)
    rig.start("--consumable-shares=memory")
    everything = published(rig)["gpu-0"]["capacity"]["memory"]["requestPolicy"]["default"]

    share = rig.prepared([consumed("gpu-0", memory="4Gi", compute="30", shares="1")])
    assert rig.container(share).limits() == ["30.0", "4G"]
    rig.plugin.unprepare(share)

    allocated = consumed("gpu-0", memory=everything, compute="0", shares="1")
    (device,) = rig.plugin.prepare(rig.claim([allocated]))
    assert device.share_id == allocated["shareID"]
    assert not rig.mounts()


def test_a_gpu_in_use_keeps_its_layout_until_its_claims_are_gone(make_rig):
    rig = make_rig(gpus=2)
    configure(rig, node_config({"size": "16Gi"}))
    rig.start()
    claim = rig.prepared(slice_of("gpu-0", 0, 16384))

    configure(rig, node_config())
    rig.restart()

    old = {slice_of("gpu-0", number, 16384) for number in (0, 1)}
    eventually(lambda: published(rig).keys() == old | {"gpu-1"})
    eventually(lambda: "does not apply yet to gpu-0." in problems(rig).get("ConfigPending", ""))
    rig.plugin.unprepare(claim)
    eventually(lambda: published(rig).keys() == {"gpu-0", "gpu-1"})
    eventually(lambda: not problems(rig))


@pytest.mark.parametrize("mode", ["Isolated", "Pooled"])
def test_a_gpu_in_use_is_withdrawn_at_once_when_excluded_and_its_pods_go_on(make_rig, mode):
    rig = shared_rig(make_rig, {"size": "16Gi", "mode": mode}, gpus=2)
    claim = rig.prepared(slice_of("gpu-0", 0, 16384))
    client, spec = rig.container(claim).hold(), rig.spec(claim)

    configure(rig, node_config({"mode": "Excluded", "select": {"uuids": [rig.gpu("gpu-0").uuid]}}))
    rig.restart()

    eventually(lambda: published(rig).keys() == {"gpu-1"})
    rig.plugin.prepare(claim)
    assert (client.poll(), rig.spec(claim)) == (None, spec)

    configure(rig, node_config())
    rig.restart()
    eventually(lambda: slice_of("gpu-0", 1, 16384) in published(rig))


def shared_rig(make_rig, *profiles, gpus=1, **fields):
    rig = make_rig(gpus=gpus)
    configure(rig, node_config(*profiles, **fields))
    rig.start()
    return rig


def test_gpus_are_selected_by_index_product_and_the_nodes_present_labels(make_rig):
    rig = make_rig(gpus=4)
    with rig.driver.edit() as state:
        state.gpus[1].name = "Tesla T4"  # gpu-2, and index 0 is gpu-1.
    profiles = [
        {"select": {"indexes": [0]}, "mode": "Excluded"},
        {"select": {"products": ["*T4"]}, "name": "half", "size": "16Gi", "mode": "Pooled"},
        {"select": {"nodeLabels": {"shared": "yes"}}, "size": "30Gi"},
    ]
    configure(rig, node_config(*profiles))
    rig.start("--consumable-shares=memory")

    halves = {slice_of("gpu-2", number, 16384) for number in (0, 1)}
    devices = published(rig)
    assert devices.keys() == halves | {"gpu-0", "gpu-3"}
    assert "allowMultipleAllocations" not in devices["gpu-0"]
    assert eventually(lambda: rig.api.node_events(rig.name, "ConsumableSharesRefused"))
    assert "shared=yes" in eventually(lambda: problems(rig).get("ProfileMatchesNoGPU"))
    attributes = devices[min(halves)]["attributes"]
    found = [attributes[name]["string"] for name in ("type", "profile", "sharing", "parentUUID")]
    assert found == ["slice", "half", "Pooled", rig.gpu("gpu-2").uuid]

    node = rig.api.call("GET", f"/api/v1/nodes/{rig.name}")
    node["metadata"]["labels"] = {"shared": "yes"}
    rig.api.call("PUT", f"/api/v1/nodes/{rig.name}", node)

    labelled = {slice_of(gpu, 0, 30720) for gpu in ("gpu-0", "gpu-3")}
    eventually(lambda: published(rig).keys() == halves | labelled)
    eventually(lambda: problems(rig).keys() == {"ConsumableSharesRefused"})


def test_a_server_that_fails_beside_another_share_suggests_pooling(make_rig):
    rig = shared_rig(make_rig, {"size": "2Gi"}, gpus=2)
    neighbour = rig.prepared(slice_of("gpu-0", 0))
    before = sorted(rig.leftovers())
    rig.set_faults(server_exit_reason="device busy")

    for gpu, is_suggested in (("gpu-0", True), ("gpu-1", False)):
        with pytest.raises(Refused, match="device busy") as refusal:
            rig.prepared(slice_of(gpu, 1))
        assert ("mode: Pooled" in str(refusal.value)) == is_suggested

    assert sorted(rig.leftovers()) == before
    assert rig.container(neighbour).limits() == ["100.0", "2G"]


def test_each_share_has_the_shm_that_it_asks_for_under_the_operators_cap(make_rig):
    rig = shared_rig(make_rig, {"size": "2Gi"}, maxShmSize="32Mi")
    options = ([mps_options(shmSize="2Mi")], [mps_options(shmSize="8Mi")], [])
    claims = [rig.prepared(slice_of("gpu-0", n), *each) for n, each in enumerate(options)]

    sizes = [os.statvfs(rig.state / f"daemons/{claim.uid}.0/shm") for claim in claims]
    assert [size.f_blocks * size.f_frsize >> 20 for size in sizes] == [2, 8, 32]
    fill = ("/bin/sh", "-c", "/usr/bin/head -c 4M /dev/zero > /dev/shm/file")
    assert [rig.container(claim).run(*fill).returncode for claim in claims] == [1, 0, 0]
    with pytest.raises(Refused, match="at most 32Mi"):
        rig.prepared(slice_of("gpu-0", 3), mps_options(shmSize="33Mi"))


def test_a_pools_members_may_come_and_go_at_once_through_two_plugins(make_rig):
    rig = shared_rig(make_rig, {"size": "2Gi", "mode": "Pooled"})
    published(rig)
    configure(rig, node_config({"count": 3}))
    rig.start()

    def come_and_go(number):
        claim = rig.claim(slice_of("gpu-0", number))
        for turn in range(3):
            rig.plugins[(number + turn) % 2].prepare(claim)
            assert not rig.container(claim).can_allocate(2100)
            assert rig.changed_gpus() == ["gpu-0"]
            rig.plugins[turn % 2].unprepare(claim)

    rig.container(first := rig.prepared(slice_of("gpu-0", 9))).can_allocate(1)
    with ThreadPoolExecutor(4) as pool:
        leaving = pool.submit(rig.plugin.unprepare, first)
        list(pool.map(come_and_go, range(3)))
    leaving.result()

    assert (rig.leftovers(), rig.changed_gpus()) == ([], [])


def test_a_pool_is_repaired_for_all_its_members_and_outlives_a_damaged_record(make_rig):
    rig = shared_rig(make_rig, {"size": "2Gi", "mode": "Pooled", "maxShare": "8Gi"})
    first, second = (rig.prepared(slice_of("gpu-0", number)) for number in (0, 1))

    rig.daemon(pool_of("gpu-0")).kill()

    for claim in (first, second):
        eventually(lambda claim=claim: rig.api.events(claim, "MPSDaemonExited"))
    eventually(lambda: rig.container(first).limits() == ["100.0", "8G"])
    client = rig.container(second).hold(2000)
    assert not rig.container(first).can_allocate(2100)

    rig.plugin.kill()
    rig.record_file(second).write_text("damaged")
    configure(rig, node_config({"size": "2Gi"}))
    rig.start().unprepare(first)
    assert rig.container(second).can_allocate(1)
    rig.plugin.prepare(second)
    assert rig.cgroup_names() == {"pool_gpu-0"}
    assert client.poll() is None


def test_an_orphaned_share_is_released_once_its_own_processes_are_gone(make_rig):
    pooled = {"select": {"indexes": [1]}, "size": "2Gi", "mode": "Pooled"}
    rig = shared_rig(make_rig, pooled, {"size": "2Gi", "mode": "TimeSliced"}, gpus=2)
    busy, idle = (rig.prepared(slice_of("gpu-0", number)) for number in (0, 1))
    counted = rig.prepared(slice_of("gpu-1", 0))
    clients = [rig.container(claim).hold() for claim in (busy, counted)]
    for claim in (busy, counted, idle):
        rig.api.delete(claim)

    with ThreadPoolExecutor() as pool:
        heirs = [rig.claim(slice_of(gpu, 0)) for gpu in ("gpu-0", "gpu-1")]
        waiting = [pool.submit(rig.plugin.prepare, heir) for heir in heirs]
        eventually(lambda: not rig.record_file(idle).exists())
        assert not any(each.done() for each in waiting)
        assert [client.poll() for client in clients] == [None, None]
        for client in clients:
            client.kill()

    assert all(each.result() for each in waiting)
    assert not any(rig.record_file(claim).exists() for claim in (busy, counted))


def test_a_time_slice_stays_until_the_last_claim_that_asked_for_it_leaves(make_rig):
    rig = shared_rig(make_rig, {"size": "2Gi", "mode": "TimeSliced"})
    asking = [rig.prepared(slice_of("gpu-0", n), time_slicing("Short")) for n in (0, 1)]
    # A reset that an earlier claim still owes must not hit them when another joins.
    (rig.state / "owed/gpu-0").write_text('{"defaultTimeSlice": true}')
    rig.prepared(slice_of("gpu-0", 2))

    for claim in asking:
        assert rig.gpu("gpu-0").time_slice == 1
        rig.plugin.unprepare(claim)
    assert not rig.changed_gpus()


def test_time_sliced_tenants_all_get_in_whatever_mode_the_gpu_was_left_in(make_rig):
    rig = make_rig(gpus=1)
    configure(rig, node_config({"size": "2Gi", "mode": "TimeSliced"}))
    rig.edit_gpu("gpu-0", compute_mode=ComputeMode.EXCLUSIVE_PROCESS)
    rig.start()
    first, last = (rig.prepared(slice_of("gpu-0", number)) for number in (0, 1))

    rig.plugin.unprepare(first)
    assert rig.gpu("gpu-0").compute_mode == ComputeMode.DEFAULT
    rig.plugin.unprepare(last)
    assert rig.gpu("gpu-0").compute_mode == ComputeMode.EXCLUSIVE_PROCESS
