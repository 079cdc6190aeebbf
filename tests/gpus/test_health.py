"""Broken GPUs and broken MPS, as the scheduler, the kubelet and a claim's user see them."""

import errno
import signal
from types import SimpleNamespace

import pynvml
import pytest

from dra_driver.config.node_config import Profile
from dra_driver.controllers.wanted_devices import WantedDevices
from dra_driver.gpus import health, nvml
from dra_driver.gpus.driver import DriverRoot
from dra_driver.gpus.inventory import Inventory
from dra_driver.host.locks import LockFile
from dra_driver.host.view import Host
from dra_driver.plan.layout import WHOLE
from dra_driver.problems import Problems
from dra_driver.status.snapshot import NodeStatus
from hack.simulator import build_driver_root
from tests.harness.configs import mps
from tests.harness.reports import (
    WITH_METRICS,
    health_stream,
    metric,
    readiness,
    status_entries,
    taints,
    unhealthy,
)
from tests.harness.sharing import published
from tests.harness.waiting import eventually

RESET = pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET


def test_only_the_broken_gpus_are_marked_across_a_restart_and_until_they_recover(make_rig):
    rig = make_rig(gpus=5)
    plugin = rig.start("--additional-xids-to-ignore=140")
    broken, healthy = rig.prepared("gpu-0"), rig.prepared("gpu-3")
    pod = rig.api.new_pod(rig.name, {"main": [(broken, None)]})
    eventually(lambda: plugin.log("Following Xids"))

    with health_stream(plugin) as new, health_stream(plugin, "v1alpha1") as old:
        assert eventually(lambda: new[-1] == dict.fromkeys(["gpu-0", "gpu-3"], ("HEALTHY", "")))
        rig.driver.raise_xid(rig.gpu("gpu-0").uuid, 119, recovery_action=RESET)
        for name, harmless in [("gpu-0", 43), ("gpu-3", 31), ("gpu-3", 140)]:
            rig.driver.raise_xid(rig.gpu(name).uuid, harmless)
        rig.edit_gpu("gpu-1", uncorrected_ecc_errors=2, recovery_action=RESET)
        rig.edit_gpu("gpu-3", uncorrected_ecc_errors=2)
        marked = {"gpu-0": "xid=119", "gpu-1": "ecc="}
        eventually(lambda: len(plugin.log('"xid":')) == 4 and taints(rig) == marked)
        for reports in (new, old):
            eventually(lambda r=reports: "Xid 119" in unhealthy(r).get("gpu-0", ""))
            assert unhealthy(reports).keys() == {"gpu-0"}
    eventually(lambda: readiness(rig, broken) == ("False", "GPUUnhealthy"))
    assert readiness(rig, healthy) == ("True", "Prepared")
    eventually(lambda: any("Xid 119" in text for text in rig.api.events(pod, "GPUUnhealthy")))
    late = rig.prepared("gpu-1")
    assert "ECC" in eventually(lambda: rig.api.events(late, "GPUUnhealthy"))[0]

    def untouched():
        return rig.api.get(broken), published(rig)["gpu-0"]

    eventually(lambda: "119" in status_entries(rig, broken)[0]["conditions"][0]["message"])
    before = untouched()
    plugin.kill()
    rig.driver.raise_xid(rig.gpu("gpu-4").uuid, 119, recovery_action=RESET)
    plugin = rig.start(WITH_METRICS)
    marked["gpu-4"] = "needs-reset="
    eventually(lambda: taints(rig) == marked and plugin.log("Following Xids"))

    rig.edit_gpu("gpu-2", lost=True)
    rig.driver.raise_xid(rig.gpu("gpu-2").uuid, 79)
    eventually(lambda: taints(rig) == marked | {"gpu-2": "gpu-lost="})
    assert untouched() == before
    healthy = metric(plugin, "gpu_healthy", by="gpu")
    assert healthy == {f"gpu-{minor}": minor == 3 for minor in range(5)}

    for minor in (0, 1, 2, 4):
        rig.driver.reset_gpu(minor)
    eventually(lambda: not taints(rig) and readiness(rig, broken) == ("True", "Prepared"))
    assert not list((rig.state / "xids").iterdir())


def test_broken_mps_shows_on_the_claim_and_leaves_the_gpu_in_service(make_rig):
    rig = make_rig(gpus=2)
    plugin = rig.start(WITH_METRICS)
    claim, bystander = rig.prepared("gpu-0", mps(50)), rig.prepared("gpu-1", mps(50))
    assert readiness(rig, claim) == ("True", "Prepared")

    def of_claims(name):
        values = metric(plugin, f"claim_mps_{name}", by="claim_name")
        return values[claim.name], values[bystander.name]

    with health_stream(plugin) as reports:
        rig.daemon(claim).send_signal(signal.SIGKILL)
        eventually(lambda: readiness(rig, claim) == ("True", "MPSDaemonRestarted"))
        eventually(lambda: "restarted 1 time" in reports[-1]["gpu-0"][1])
        assert of_claims("daemon_restarts_total") == (1, 0)

        rig.set_faults(server_exit_reason="invalid argument")
        assert rig.container(claim).cuda("info").returncode
        eventually(lambda: "invalid argument" in unhealthy(reports).get("gpu-0", ""))
        eventually(lambda: readiness(rig, claim) == ("False", "MPSServerFailed"))
        assert unhealthy(reports).keys() == {"gpu-0"}
        assert of_claims("daemon_up") == (0, 1)
        assert (len(published(rig)), taints(rig)) == (2, {})

        rig.set_faults(server_exit_reason="")
        assert rig.container(claim).can_allocate(1)
        eventually(lambda: not unhealthy(reports) and readiness(rig, claim)[0] == "True")

        rig.edit_gpu("gpu-0", lost=True)
        eventually(lambda: "off the bus" in unhealthy(reports).get("gpu-0", ""))
        eventually(lambda: readiness(rig, claim) == ("False", "GPUUnhealthy"))
        assert eventually(lambda: rig.api.events(claim, "GPUUnhealthy"))
        assert metric(plugin, "claim_memory_used_bytes", by="gpu").keys() <= {"gpu-1"}
        rig.driver.reset_gpu(0)


class Bench:
    """Health in this process, one step at a time."""

    def __init__(self, directory):
        self.driver = build_driver_root(directory / "driver", gpus=2)
        self.inventory = Inventory(DriverRoot(Host.detect(), self.driver.root))
        self.notes = directory / "xids"
        self.notes.mkdir()
        self.health = health.Health(self.inventory, self.notes, LockFile(directory / "lock"), [])
        self.uuids = [gpu.uuid for gpu in self.inventory.current().gpus.values()]

    def hear(self, number):
        self.health._receive(nvml.Xid(number, self.uuids[0], None))

    def faults(self):
        self.health.check()
        return {name: fault.kind for name, fault in self.health.faults.items()}

    def set_faults(self, **faults):
        with self.driver.edit() as state:
            for name, value in faults.items():
                setattr(state.faults, name, value)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_an_xid_for_which_the_driver_asks_no_reset_clears_after_a_while(bench, monkeypatch):
    bench.hear(62)
    assert bench.faults() == {"gpu-0": "xid"}
    monkeypatch.setattr(health, "_RECOVERY_ACTION_DELAY", 0)
    assert bench.faults() == {}


@pytest.mark.parametrize("remedy", ["reboot", "delete the note"])
def test_on_an_old_driver_an_xid_stands_until_its_advice_is_followed(bench, monkeypatch, remedy):
    bench.set_faults(recovery_action_unsupported=True, ecc_unsupported=True)
    monkeypatch.setattr(health, "_RECOVERY_ACTION_DELAY", 0)
    bench.hear(119)
    assert bench.faults() == {"gpu-0": "xid"}
    (note,) = bench.notes.iterdir()
    assert f"delete {note}" in bench.health.faults["gpu-0"].message

    if remedy == "reboot":
        monkeypatch.setattr(health, "driver_run", lambda: "another")
    else:
        note.unlink()
    assert bench.faults() == {}


@pytest.mark.parametrize("number", [8, 11, 13, 31, 43, 45, 63, 68, 92, 93, 94, 109])
def test_an_applications_xid_leaves_the_gpu_in_service(bench, number):
    bench.hear(number)
    assert bench.faults() == {}


@pytest.mark.parametrize("contained", ["never", "before", "after"])
def test_on_an_old_driver_only_new_ecc_errors_that_were_not_contained_count(bench, contained):
    def count(errors):
        with bench.driver.edit() as state:
            next(g for g in state.gpus if g.uuid == bench.uuids[0]).uncorrected_ecc_errors = errors
        return bench.faults()

    bench.set_faults(recovery_action_unsupported=True)
    assert count(2) == {}

    if contained == "before":
        bench.hear(94)
    count(3)
    if contained == "after":
        bench.hear(94)

    assert bench.faults() == ({"gpu-0": "ecc"} if contained == "never" else {})
    assert count(0) == {}


def test_a_gpu_that_no_scan_could_read_is_found_by_the_next_check(tmp_path):
    bench = Bench(tmp_path)
    with bench.driver.edit() as state:
        state.gpus[0].lost = True
    bench.inventory._seen = None  # As in a plugin that starts now.
    assert (bench.faults(), list(bench.inventory.last_seen().gpus)) == ({}, ["gpu-0"])

    bench.driver.reset_gpu(1)

    assert (bench.faults(), list(bench.inventory.last_seen().gpus)) == ({}, ["gpu-0", "gpu-1"])


def test_a_claim_gets_its_settings_back_when_its_gpu_has_been_reset(rig):
    claim = rig.prepared("gpu-0", mps(50))
    rig.edit_gpu("gpu-0", lost=True)
    eventually(lambda: readiness(rig, claim) == ("False", "GPUUnhealthy"))

    rig.driver.reset_gpu(0)

    eventually(lambda: rig.changed_gpus() == ["gpu-0"] and readiness(rig, claim)[0] == "True")


def test_a_lost_gpu_that_fails_in_another_way_has_not_recovered(bench):
    with bench.driver.edit() as state:
        state.gpus[0].lost = True
    assert bench.faults() == {"gpu-1": "gpu-lost"}
    with bench.driver.edit() as state:
        state.gpus[0].removed = True
    assert bench.faults() == {"gpu-1": "gpu-lost"}


def test_an_xid_counts_on_a_full_disk(bench, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(health.files, "write_atomically", refuse)
    bench.hear(119)
    assert bench.faults() == {"gpu-0": "xid"}


def test_an_xid_that_arrives_while_scans_fail_counts_afterwards(bench):
    away = bench.driver.root.rename(bench.driver.root.with_name("away"))
    bench.inventory.rescan()
    bench.hear(119)
    away.rename(bench.driver.root)
    bench.inventory.rescan()
    assert bench.faults() == {"gpu-0": "xid"}


def test_notes_on_gpus_that_were_replaced_are_removed(bench, monkeypatch):
    bench.hear(119)
    bench.driver.replace_gpus()
    bench.inventory.rescan()
    monkeypatch.setattr(health, "driver_run", lambda: "another")
    assert (bench.faults(), list(bench.notes.iterdir())) == ({}, [])


def test_without_taints_in_the_cluster_a_broken_gpu_is_withdrawn(bench):
    offers = SimpleNamespace(
        consumable_shares="",
        to_publish=lambda gpus, *_: (dict.fromkeys(gpus, WHOLE), []),
        profile_of=lambda _: Profile(),
    )
    static = SimpleNamespace(
        gpus=lambda _: {}, wanted=lambda _: [], to_publish=lambda hardware, _: hardware.gpus
    )
    status = NodeStatus("node", bench.inventory, bench.health, None, None, None, None, static)
    features = SimpleNamespace(has_taints=False, usable_shares=lambda asked, _: (asked, []))
    bench.hear(119)
    bench.health.check()

    (content,) = WantedDevices(status, offers, features, Problems(), cordoned=set).devices()
    assert [device["name"] for device in content["devices"]] == ["gpu-1"]
