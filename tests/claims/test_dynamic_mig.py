"""MIG devices that are created on demand."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hack.simulator import ForeignProcess
from tests.harness.configs import mig_mps, mps, result
from tests.harness.plugin import Refused
from tests.harness.reports import WITH_METRICS, metric, problems, readiness, status_entries, taints
from tests.harness.sharing import configure, node_config, published, slice_of
from tests.harness.tools import cleanup_outcomes, report
from tests.harness.waiting import eventually

SMALL, NEXT_SMALL = "gpu-0-mig-1g10gb-19-5", "gpu-0-mig-1g10gb-19-4"
LARGE, MEDIUM = "gpu-0-mig-3g40gb-9-4", "gpu-0-mig-2g20gb-14-0"
OVER_SMALL = {
    *("gpu-0", SMALL, LARGE, "gpu-0-mig-1g10gb-me-20-5", "gpu-0-mig-1g20gb-15-4"),
    *("gpu-0-mig-2g20gb-14-4", "gpu-0-mig-7g80gb-0-0"),
}


@pytest.fixture
def node(make_rig):
    """Makes a rig whose plugin has the gate, and has not started."""

    def make(profile="h100", gpus=1):
        rig = make_rig(gpus=gpus, profile=profile)
        rig.environment["FEATURE_GATES"] = "DynamicMIG=true"
        return rig

    return make


@pytest.fixture
def rig(node):
    rig = node()
    rig.start(WITH_METRICS)
    return rig


def counters(rig):
    (found,) = (s for each in rig.api.slices(rig.name) for s in each["spec"]["sharedCounters"])
    return found["name"], values(found["counters"])


def values(amounts):
    return {name: each["value"] for name, each in amounts.items()}


def is_whole(rig):
    gpu = rig.gpu("gpu-0")
    return not (rig.instances() or gpu.mig_enabled or gpu.mig_change_pending)


def hold_gpu(rig, *pids, mig_uuid=""):
    with rig.driver.edit() as state:
        state.foreign_processes = [ForeignProcess(0, pid, 1, mig_uuid) for pid in pids]


def assert_spares_one_made_by_hand_in_its_place(rig):
    theirs = rig.driver.create_mig_device(0, "1g.10gb", 5)
    rig.plugin.unprepare(rig.prepared(MEDIUM))
    assert rig.driver.mig_devices(0) == [theirs]


def test_devices_and_counters_have_nvidias_names_and_do_not_change_with_claims(rig):
    devices = published(rig)
    name, total = counters(rig)
    consumed = {n: values(d["consumesCounters"][0]["counters"]) for n, d in devices.items()}
    engines = ["copy-engines", "decoders", "encoders", "jpeg-engines", "ofa-engines"]

    assert (len(devices), sum(map(len, consumed.values()))) == (26, 238)
    assert name == "gpu-0-counter-set"
    slices = [f"memory-slice-{number}" for number in range(8)]
    assert total.keys() == {"memory", "multiprocessors", *engines, *slices}
    assert consumed["gpu-0"] == total
    assert devices["gpu-0"]["capacity"]["multiprocessors"] == {"value": "132"}
    assert consumed[SMALL].keys() == {"memory", "multiprocessors", *engines, "memory-slice-5"}
    attributes = {name: each.get("string") for name, each in devices[SMALL]["attributes"].items()}
    expected = {"type": "mig", "profile": "1g.10gb", "parentUUID": rig.gpu("gpu-0").uuid}
    assert expected.items() <= attributes.items()
    assert "uuid" not in attributes
    assert list(devices)[1:9] == [
        *(f"gpu-0-mig-1g10gb-19-{start}" for start in (5, 4, 3, 2, 1, 0, 6)),
        "gpu-0-mig-1g10gb-me-20-5",
    ]

    before, claim = rig.api.slices(rig.name), rig.prepared(SMALL)
    assert readiness(rig, claim) == ("True", "Prepared")
    rig.plugin.unprepare(claim)
    assert rig.api.slices(rig.name) == before
    assert not rig.api.events(claim, "GPUMissing")
    assert problems(rig) == {}


def test_mps_holds_inside_an_instance_and_the_gpu_is_whole_after_the_last(rig):
    small, medium = rig.prepared(SMALL, mig_mps(None, "2Gi")), rig.prepared(MEDIUM)
    made = {each.profile: each.uuid for each in rig.driver.mig_devices(0)}
    client = rig.container(small).hold(2000)

    assert rig.instances() == {SMALL, MEDIUM}
    assert not rig.container(small).can_allocate(2100)
    assert eventually(lambda: status_entries(rig, small))[0]["data"]["uuid"] == made["1g.10gb"]
    assert metric(rig.plugin, "mig_devices", "profile", mig="Dynamic") == dict.fromkeys(made, 1)
    assert metric(rig.plugin, "gpu_healthy", "gpu") == {"gpu-0": 1, SMALL: 1, MEDIUM: 1}
    rows = {
        each["name"]: (each["claims"], each["mig"]) for each in report(rig, "status")[1]["gpus"]
    }
    assert rows == {"gpu-0": (2, "Dynamic"), SMALL: (1, "Dynamic"), MEDIUM: (1, "Dynamic")}

    report(rig, "doctor")  # Its trial claims borrow these devices.
    assert {each.uuid for each in rig.driver.mig_devices(0)} == set(made.values())

    rig.plugin.unprepare(medium)
    assert (rig.instances(), client.poll()) == ({SMALL}, None)
    rig.plugin.unprepare(small)
    assert is_whole(rig)
    assert not list((rig.state / "mig").iterdir())
    assert rig.container(rig.prepared("gpu-0", mps(None, "70Gi"))).can_allocate(60 << 10)


def test_after_a_reboot_the_instance_is_made_again_even_with_the_gate_off(rig):
    claim = rig.prepared(SMALL, mig_mps(None, "2Gi"))
    (before,) = rig.driver.mig_devices(0)
    stored = json.loads(rig.record_file(claim).read_text())
    place = {"parent": "gpu-0", "profile": "1g.10gb", "profileId": 19, "start": 5, "size": 1}
    assert (stored["version"], stored["plan"]["devices"][0]["partition"]) == (1, place)

    rig.power_off()
    assert is_whole(rig)
    del rig.environment["FEATURE_GATES"]
    rig.start().prepare(claim)

    (after,) = rig.driver.mig_devices(0)
    assert after.uuid != before.uuid
    assert after.uuid[4:] in rig.container(claim).cuda("info").stdout
    assert rig.container(claim).limits() == ["100.0", "2G"]
    eventually(lambda: not rig.api.slices(rig.name))
    rig.plugin.unprepare(claim)
    eventually(lambda: published(rig).keys() == {"gpu-0"})


@pytest.mark.parametrize(("first", "second"), [(SMALL, LARGE), (SMALL, "gpu-0"), ("gpu-0", SMALL)])
def test_a_claim_that_overlaps_another_waits_for_it(rig, first, second):
    holder, claim = rig.prepared(first), rig.claim(second)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rig.plugin.prepare, claim)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        assert not rig.record_file(claim).exists()
        rig.plugin.unprepare(holder)
    waiting.result()

    assert rig.instances() == {second} - {"gpu-0"}
    with pytest.raises(Refused, match="which overlap"):
        rig.prepared([first, second])


def test_instances_of_others_are_published_as_they_are_and_never_destroyed(node):
    rig = node()
    theirs = rig.driver.create_mig_device(0, "1g.10gb", 5)
    rig.start()

    devices = published(rig)
    assert devices[SMALL]["attributes"]["uuid"]["string"] == theirs.uuid
    assert "consumesCounters" not in devices[SMALL]
    assert (len(devices), devices.keys() & OVER_SMALL) == (20, {SMALL})
    assert counters(rig)[1].items() >= {"memory-slice-5": "0", "multiprocessors": "116"}.items()
    for name in (SMALL, NEXT_SMALL):
        rig.plugin.unprepare(rig.prepared(name))
    assert rig.driver.mig_devices(0) == [theirs]

    late = rig.driver.create_mig_device(0, "1g.10gb", 0)
    with pytest.raises(Refused, match="19-0 is in its way, which this plugin did not create"):
        rig.prepared(MEDIUM)

    # In the place of one of ours, whose claim it then serves.
    claim = rig.prepared(NEXT_SMALL)
    (ours,) = (each for each in rig.driver.mig_devices(0) if each not in (theirs, late))
    rig.plugin.kill()
    rig.driver.destroy_mig_device(ours.uuid)
    twin = rig.driver.create_mig_device(0, "1g.10gb", 4)
    rig.start().prepare(claim)
    rig.plugin.unprepare(claim)
    assert {e.uuid for e in rig.driver.mig_devices(0)} == {theirs.uuid, late.uuid, twin.uuid}


def test_a_whole_gpu_is_not_handed_out_under_an_instance_that_no_scan_has_seen(rig):
    published(rig)
    rig.driver.create_mig_device(0, "1g.10gb", 5)

    with pytest.raises(Refused, match=f"{SMALL} is in its way"):
        rig.prepared("gpu-0")


def test_an_instance_that_is_held_is_withdrawn_inherited_by_nobody_and_removed_later(rig):
    claim = rig.prepared(SMALL)
    (made,) = rig.driver.mig_devices(0)
    hold_gpu(rig, os.getpid(), mig_uuid=made.uuid)

    rig.plugin.unprepare(claim)

    assert f"(pid {os.getpid()})" in eventually(lambda: problems(rig).get("MIGDeviceNotRemoved"))
    eventually(lambda: published(rig).keys().isdisjoint(OVER_SMALL))
    with pytest.raises(Refused, match=f"could not destroy {SMALL}"):
        rig.prepared(SMALL)
    neighbour = rig.prepared(MEDIUM)

    hold_gpu(rig)
    rig.plugin.unprepare(neighbour)
    assert is_whole(rig)
    eventually(lambda: len(published(rig)) == 26)
    eventually(lambda: "MIGDeviceNotRemoved" not in problems(rig))


def test_a_pending_mode_names_the_holder_and_is_withdrawn(rig):
    # A monitoring agent only has the device open. The simulated one cannot be opened for more.
    script = "import os, sys; os.open(sys.argv[1], os.O_PATH); print(flush=True); input()"
    argv = [sys.executable, "-c", script, rig.driver.root / "dev/nvidia0"]
    agent = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    rig.workloads.append(agent)
    agent.stdout.readline()
    hold_gpu(rig, os.getpid())

    with pytest.raises(Refused, match="MIG mode on for gpu-0: the change stays pending") as error:
        rig.prepared(SMALL)

    assert all(f'" (pid {pid})' in str(error.value) for pid in (agent.pid, os.getpid()))
    assert is_whole(rig)
    hold_gpu(rig)
    assert_spares_one_made_by_hand_in_its_place(rig)


def test_a_mode_that_does_not_go_off_is_reported_and_keeps_a_whole_claim_out(rig):
    claim = rig.prepared(SMALL)
    hold_gpu(rig, os.getpid())

    rig.plugin.unprepare(claim)

    assert "MIG mode off for gpu-0" in eventually(lambda: problems(rig).get("MIGModePending"))
    eventually(lambda: len(published(rig)) == 25 and "gpu-0" not in published(rig))
    later = rig.prepared(MEDIUM)
    theirs = rig.driver.create_mig_device(0, "1g.10gb", 5)  # Only to see a later publication.
    rig.plugin.prepare(later)
    eventually(lambda: len(published(rig)) == 20)
    rig.driver.destroy_mig_device(theirs.uuid)
    rig.plugin.prepare(later)
    eventually(lambda: len(published(rig)) == 25)
    rig.plugin.unprepare(later)
    whole = rig.claim("gpu-0")
    with pytest.raises(Refused, match="stays pending"):
        rig.plugin.prepare(whole)
    eventually(lambda: not rig.gpu("gpu-0").mig_change_pending)
    hold_gpu(rig)
    rig.plugin.prepare(whole)
    assert is_whole(rig)
    eventually(lambda: "gpu-0" in published(rig))


def test_an_instance_that_gets_no_compute_instance_is_rolled_back(rig):
    rig.set_faults(compute_instance_refused=True)

    with pytest.raises(Refused, match=f"could not create {SMALL}"):
        rig.prepared(SMALL)

    assert is_whole(rig)
    rig.set_faults(compute_instance_refused=False)
    assert_spares_one_made_by_hand_in_its_place(rig)


def test_nothing_from_before_a_reboot_is_ours_and_a_damaged_list_is_reported(rig):
    """A real driver may give the same UUID to an instance that mig-parted makes at boot."""
    claim = rig.prepared(SMALL)
    (file,) = (rig.state / "mig").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"driverRun": "an earlier one"}))

    rig.plugin.unprepare(claim)

    assert rig.instances() == {SMALL}
    file.write_text("{")
    rig.restart()
    assert "is damaged" in eventually(lambda: problems(rig).get("MIGDeviceNotRemoved"))


def test_a_destruction_that_hangs_holds_up_no_other_gpu(node):
    rig = node(gpus=3)
    rig.start()
    claim = rig.prepared(SMALL)
    rig.set_faults(mig_destroy_hangs=True)

    with ThreadPoolExecutor() as pool:
        leaving = pool.submit(rig.plugin.unprepare, claim)
        eventually(lambda: not list(rig.cdi.glob(f"*{claim.uid}*")))
        rig.prepared("gpu-1-mig-1g10gb-19-5", mig_mps(50))
        rig.prepared("gpu-2", mps(50))
        assert not leaving.done()
        rig.set_faults(mig_destroy_hangs=False)

    assert rig.instances() == {"gpu-1-mig-1g10gb-19-5"}


def test_an_xid_taints_what_shares_its_memory_and_outlasts_the_instance(rig):
    eventually(lambda: rig.plugin.log("Following Xids"))
    broken, spared = rig.prepared(SMALL), rig.prepared(NEXT_SMALL)
    (small,) = (each for each in rig.driver.mig_devices(0) if each.first_memory_slice == 5)
    rig.set_faults(recovery_action_unsupported=True)

    rig.driver.raise_xid(small.uuid, 95)

    eventually(lambda: taints(rig) == dict.fromkeys(OVER_SMALL, "xid=95"))
    eventually(lambda: readiness(rig, broken) == ("False", "GPUUnhealthy"))
    assert readiness(rig, spared) == ("True", "Prepared")

    rig.plugin.unprepare(broken)
    rig.driver.create_mig_device(0, "1g.10gb", 5)
    theirs = rig.driver.create_mig_device(0, "4g.40gb", 0)
    rig.restart()
    eventually(lambda: rig.plugin.log("Following Xids") and taints(rig) == {SMALL: "xid=95"})

    rig.driver.raise_xid(theirs.uuid, 120)
    eventually(lambda: len(taints(rig)) == 2)
    rig.driver.destroy_mig_device(theirs.uuid)
    rig.restart()
    eventually(lambda: rig.plugin.log("Following Xids") and taints(rig).get(MEDIUM) == "xid=120")

    rig.driver.raise_xid(rig.gpu("gpu-0").uuid, 119)
    eventually(lambda: taints(rig).keys() == published(rig).keys())
    eventually(lambda: readiness(rig, spared) == ("False", "GPUUnhealthy"))


def test_what_a_driver_may_do_otherwise(node):
    """It lists profiles only in MIG mode, counts our subscription, and names a device its way."""
    rig = node()
    rig.set_faults(mig_profiles_need_mode=True, event_sets_hold_gpu=True)
    rig.set_faults(mig_name_lacks_suffix=True)
    rig.start()
    eventually(lambda: len(published(rig)) == 26 and is_whole(rig))

    claim = rig.prepared("gpu-0-mig-1g10gb-me-20-5", mig_mps(50))
    rig.power_off()
    rig.start().prepare(claim)
    assert rig.container(claim).can_allocate(64)
    rig.plugin.unprepare(claim)

    assert is_whole(rig)
    assert len(published(rig)) == 26


def test_on_ampere_the_mode_is_the_operators(node):
    rig = node("a100", gpus=3)
    rig.edit_gpu("gpu-0", mig_enabled=True)
    rig.start()

    devices = published(rig)
    assert [name for name in devices if "-mig-" not in name] == ["gpu-1", "gpu-2"]
    assert (len(devices), devices["gpu-1"].get("consumesCounters")) == (27, None)
    rig.plugin.unprepare(rig.prepared("gpu-0-mig-1g5gb-19-5"))
    assert (rig.instances(), rig.gpu("gpu-0").mig_enabled) == (set(), True)

    def doctor():
        return next(each for each in report(rig, "doctor")[1]["checks"] if each["name"] == "MIG")

    assert f"nvidia-smi -mig 1 --id {rig.gpu('gpu-1').uuid}," in doctor()["fix"]
    assert problems(rig) == {}
    rig.edit_gpu("gpu-0", mig_change_pending=True)
    with pytest.raises(Refused, match="about to go off for gpu-0, but the change is pending"):
        rig.prepared("gpu-0-mig-1g5gb-19-5")
    eventually(lambda: "MIGModePending" in problems(rig))


def test_a_profile_that_can_do_nothing_is_reported(node):
    rig = node("t4")
    configure(rig, node_config({"mig": "Dynamic"}))
    rig.start()

    assert "no effect on gpu-0" in eventually(lambda: problems(rig).get("ConfigIgnored"))


def test_a_profile_chooses_the_gpus_and_slices_in_use_stay(node):
    rig = node(gpus=3)
    select = [{"uuids": [rig.gpu(f"gpu-{minor}").uuid]} for minor in range(3)]
    configure(rig, node_config({"select": select[0], "size": "2Gi"}, {"mig": "Static"}))
    rig.start()
    assert not [name for name in published(rig) if "-mig-" in name]
    share = rig.prepared(slice_of("gpu-0", 0))

    def cut():
        return {name.partition("-mig-")[0] for name in published(rig) if "-mig-" in name}

    del rig.environment["FEATURE_GATES"]
    configure(rig, node_config(*({"select": each, "mig": "Dynamic"} for each in select[:2])))
    rig.restart()
    eventually(lambda: cut() == {"gpu-1"})
    with pytest.raises(Refused, match="no longer offers"):
        rig.prepared("gpu-2-mig-1g10gb-19-5")
    rig.plugin.unprepare(share)
    eventually(lambda: cut() == {"gpu-0", "gpu-1"})


def test_admin_access_looks_at_a_gpu_in_either_mode_and_creates_nothing(rig):
    rig.prepared(SMALL)

    watcher = rig.prepared([result(name, adminAccess=True) for name in ("gpu-0", SMALL, MEDIUM)])

    nodes = [len(each["containerEdits"]["deviceNodes"]) for each in rig.spec(watcher)["devices"]]
    assert (nodes, rig.instances()) == ([1, 3, 1], {SMALL})
    assert readiness(rig, watcher) == ("True", "Prepared")


def test_the_other_plugin_pod_and_cleanup_see_what_one_has_made(rig):
    leader, follower, claim = rig.plugin, rig.start(), rig.claim(SMALL)

    follower.prepare(claim)
    eventually(lambda: status_entries(rig, claim) and "data" in status_entries(rig, claim)[0])
    assert not rig.api.events(claim, "GPUMissing")
    for plugin in (leader, follower):
        plugin.kill()
    rig.record_file(claim).unlink()  # As a release that knows nothing of instances leaves it.
    for file in rig.cdi.glob(f"*{claim.uid}*"):
        file.unlink()

    assert cleanup_outcomes(rig) == {}
    assert is_whole(rig)
