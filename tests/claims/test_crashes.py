"""SIGKILL at each side effect of prepare and unprepare in turn."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import psutil
import pytest

from hack.simulator import ComputeMode
from tests.harness.forked import KillablePlugin
from tests.harness.shapes import (
    ALL_GPUS,
    BASIC_SHAPES,
    ISOLATED_GPU,
    ISOLATED_SHARE,
    OTHER_MIG,
    POOLED_SHARE,
    SMALL_MIG,
    WHOLE_GPUS,
    share_the_last_gpus,
)
from tests.harness.waiting import eventually


def crashes(rig, call, claim, identify=str):
    """Makes the call over and over, and kills the plugin at an effect that it has not died at.

    Yields with a new plugin running. Ends with a call that had no new effect, and so succeeded.
    """
    fatal = {}
    while True:
        plugin = rig.plugin
        with (
            plugin.killed_when(lambda effect: identify(effect) not in fatal),
            suppress(grpc.RpcError),
        ):
            getattr(plugin, call)(claim)
        if not plugin.killed_at:
            assert plugin.is_running()
            assert [effect for effect in fatal.values() if " records:" in effect]
            return
        print(f"{rig.name}: {call} killed at {plugin.killed_at}")
        fatal[identify(plugin.killed_at)] = plugin.killed_at
        rig.start()
        yield


def prepare_and_check(rig, allocated):
    rig.plugin.prepare(allocated.claim)
    assert allocated.is_in_force()
    daemons = [each for each in mps_processes(rig) if each.info["ppid"] == 1]
    assert len(daemons) == sum(bool(each.limits) for each in allocated.shape.requests)


def unprepare_and_check(rig, allocated):
    rig.plugin.unprepare(allocated.claim)
    assert not rig.leftovers()
    assert not rig.changed_gpus()
    eventually(lambda: not mps_processes(rig))


def mps_processes(rig):
    """Found by their environment, so that one outside its cgroup counts too."""
    uuids = {gpu.uuid for gpu in rig.driver.gpus}
    return [
        process
        for process in psutil.process_iter(["environ", "ppid"])
        if uuids & set((process.info["environ"] or {}).get("CUDA_VISIBLE_DEVICES", "").split(","))
    ]


def retry_prepare(rig, allocated):
    for _ in crashes(rig, "prepare", allocated.claim):
        prepare_and_check(rig, allocated)
        unprepare_and_check(rig, allocated)


def give_up_prepare(rig, allocated):
    for _ in crashes(rig, "prepare", allocated.claim):
        unprepare_and_check(rig, allocated)


def retry_unprepare(rig, allocated):
    prepare_and_check(rig, allocated)
    allocated.use()
    for _ in crashes(rig, "unprepare", allocated.claim):
        unprepare_and_check(rig, allocated)
        rig.plugin.prepare(allocated.claim)
        allocated.use()


def give_up_unprepare(rig, allocated):
    prepare_and_check(rig, allocated)
    allocated.use()
    for _ in crashes(rig, "unprepare", allocated.claim):
        prepare_and_check(rig, allocated)
        allocated.use()


@pytest.mark.parametrize("shape", BASIC_SHAPES, ids=str)
def test_either_call_may_follow_a_crash_at_any_side_effect_of_either(make_rig, shape):
    recoveries = (retry_prepare, give_up_prepare, retry_unprepare, give_up_unprepare)
    with ThreadPoolExecutor(len(recoveries)) as pool:
        runs = []
        for recovery in recoveries:
            rig = make_rig(plugin=KillablePlugin, gpus=len(shape.requests))
            rig.start()
            gpus = [f"gpu-{gpu.minor}" for gpu in rig.driver.gpus]
            runs.append(pool.submit(recovery, rig, shape.allocate(rig, gpus)))
    for run in runs:
        run.result()


def step_of(effect):
    """The line that decided on it. Within one step, a share's effects are those of any claim."""
    files = "prepare|reserve|cdi|mps|compute_mode|time_slice|pending_resets|mig|mig_instances"
    return tuple(
        re.findall(
            rf" (?:{files}):\d+",
            effect,
        )
    )


@pytest.mark.parametrize(
    ("shape", "is_alone"),
    [(POOLED_SHARE, True), (POOLED_SHARE, False), (ISOLATED_SHARE, False)],
    ids=["a pool's first and last", "a pool's other member", "beside another isolated share"],
)
def test_a_crash_at_any_step_of_a_share_spares_its_neighbour(make_rig, shape, is_alone):
    rig = make_rig(plugin=KillablePlugin, gpus=len(ALL_GPUS))
    share_the_last_gpus(rig)
    rig.edit_gpu(ISOLATED_GPU, compute_mode=ComputeMode.EXCLUSIVE_PROCESS)
    rig.start()
    untouched = rig.driver.gpus
    share, neighbour = shape.allocate(rig, WHOLE_GPUS), shape.allocate(rig, WHOLE_GPUS[1:])
    if not is_alone:
        rig.plugin.prepare(neighbour.claim)
        rig.container(neighbour.claim).hold()

    def node():
        working = [client.poll() is None for client in rig.workloads]
        return sorted(rig.leftovers()), rig.driver.gpus, neighbour.daemons(), working

    def prepare():
        rig.plugin.prepare(share.claim)
        assert share.is_in_force()

    def unprepare():
        rig.plugin.unprepare(share.claim)
        assert node() == before

    before = node()
    for _ in crashes(rig, "prepare", share.claim, step_of):
        unprepare()
    for _ in crashes(rig, "unprepare", share.claim, step_of):
        prepare()
    assert node() == before
    rig.plugin.unprepare(neighbour.claim)
    assert (rig.leftovers(), rig.driver.gpus) == ([], untouched)


@pytest.mark.parametrize("is_alone", [True, False], ids=["the first and last", "beside another"])
def test_a_crash_at_any_step_of_a_mig_device_leaks_none_and_spares_its_neighbour(
    make_rig, is_alone
):
    rig = make_rig(plugin=KillablePlugin, gpus=1, profile="h100")
    rig.environment["FEATURE_GATES"] = "DynamicMIG=true"
    rig.start()
    device, neighbour = (each.allocate(rig, ["gpu-0"]) for each in (SMALL_MIG, OTHER_MIG))
    if not is_alone:
        rig.plugin.prepare(neighbour.claim)
        rig.container(neighbour.claim).hold()

    def node():
        working = [client.poll() is None for client in rig.workloads]
        devices = rig.driver.mig_devices(0)
        return sorted(rig.leftovers()), rig.instances(), devices, rig.driver.gpus, working

    def prepare():
        rig.plugin.prepare(device.claim)
        assert device.is_in_force()
        device.use()

    def unprepare():
        rig.plugin.unprepare(device.claim)
        assert node() == before

    before = node()
    for _ in crashes(rig, "prepare", device.claim, step_of):
        unprepare()
    for _ in crashes(rig, "unprepare", device.claim, step_of):
        prepare()
    assert node() == before
