"""Calls, crashes, reboots and daemon deaths, in an order that Hypothesis chooses and shrinks."""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import grpc
import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from tests.harness.forked import KillablePlugin
from tests.harness.rig import Rig
from tests.harness.shapes import (
    ALL_GPUS,
    ISOLATED_SHARE,
    MIG_SHAPES,
    POOLED_GPU,
    SHAPES,
    WHOLE_GPUS,
    share_the_last_gpus,
)
from tests.harness.waiting import eventually

shapes, gpu_orders = st.sampled_from(SHAPES), st.permutations(WHOLE_GPUS)
# How many side effects a call gets to make. Few for the short calls, many for the long ones.
lifetimes = st.none() | st.integers(0, 8) | st.integers(0, 50)


class Node(RuleBasedStateMachine):
    """Plays the kubelet, and a scheduler that may be ahead of it."""

    claims = Bundle("claims")
    """Released ones stay in it. Races decide about those, and must not change what is drawn."""

    def __init__(self, api):
        super().__init__()
        self.rig = Rig(api, gpus=len(ALL_GPUS), profile="h100", plugin=KillablePlugin)
        self.held = []
        """Prepare has been called, and no unprepare has succeeded since."""
        self.prepared = set()
        """The last call was a prepare, and it succeeded."""
        self.released = []
        self.within_share = {}
        """By claim, the processes that fit its share."""

    @initialize(
        target=claims,
        running=st.lists(st.tuples(shapes, gpu_orders), max_size=3),
        driver_limits=st.sampled_from(["off", "misc", "dmem"]),
    )
    def boot(self, running, driver_limits):
        with self.rig.driver.edit() as state:
            state.memory_limits = driver_limits
        self.rig.environment["BUDGETS_MODE"] = "Enforce"
        share_the_last_gpus(self.rig)
        self.rig.start()
        return multiple(*(self.start_a_pod(shape, gpus, None) for shape, gpus in running))

    def teardown(self):
        with self.rig:
            for allocated in list(self.held):
                self._unprepare(allocated)
            assert not self.rig.changed_gpus()
            self.no_mig_device_or_mode_is_leaked()

    @rule(target=claims, shape=shapes, gpus=gpu_orders, lifetime=lifetimes)
    def start_a_pod(self, shape, gpus, lifetime):
        """Whoever has its GPUs keeps it out at first, and is then unprepared at the same time."""
        new = shape.allocate(self.rig, gpus)
        rivals = [each for each in self.held if each.conflicts_with(new)]
        if holders := [each for each in rivals if each in self.prepared]:
            self._prepare_in_vain(new, holders[0])
        self.held.append(new)
        self._at_once([(self._prepare, new), *((self._unprepare, e) for e in rivals)], lifetime)
        # The kubelet goes on with these until they succeed.
        self._at_once([(self._unprepare, each) for each in rivals if each in self.held])
        return new

    @rule(target=claims, gpus=gpu_orders, skips_mps=st.booleans(), restarts=st.booleans())
    def go_over_a_share(self, gpus, skips_mps, restarts):
        """Of 2Gi, with a third process."""
        new = self.start_a_pod(ISOLATED_SHARE, gpus, None)
        pod = self.rig.pod(main=new.claim).wait_until_seen()
        env = {"CUDA_MPS_PIPE_DIRECTORY": "/nowhere"} if skips_mps else {}
        assert pod.passes_gate(new.claim)
        self.within_share[new] = [pod.hold(1000, **env), pod.hold(1000, **env)]
        third = pod.start(1000, **env)
        if restarts:
            self.rig.restart()
        assert third.wait(30) != 0
        return new

    @rule(target=claims, shapes=st.permutations(MIG_SHAPES), gpus=gpu_orders, lifetime=lifetimes)
    def cut_one_gpu(self, shapes, gpus, lifetime):
        """Two of the three overlap."""
        return multiple(*(self.start_a_pod(shape, gpus, lifetime) for shape in shapes))

    @rule(claim=claims, times=st.integers(1, 3), lifetime=lifetimes)
    def prepare_again(self, claim, times, lifetime):
        if claim in self.held:
            self._at_once([(self._prepare, claim)] * times, lifetime)

    @rule(claim=claims, times=st.integers(1, 2), lifetime=lifetimes)
    def unprepare(self, claim, times, lifetime):
        self._at_once([(self._unprepare, claim)] * times, lifetime)

    @rule(claim=claims, unwatched=st.booleans())
    def kill_daemons(self, claim, unwatched):
        if claim in self.prepared:
            claim.use()
        if unwatched:
            self.rig.plugin.kill()
        for daemon in claim.daemons():
            with suppress(psutil.NoSuchProcess):
                daemon.kill()
            eventually(lambda daemon=daemon: not daemon.is_running())
        if unwatched:
            self.rig.start()

    @rule(other_gpus=st.booleans())
    def reboot(self, other_gpus):
        for claim in list(self.within_share):
            self._end_processes(claim)
        self.rig.power_off()
        if other_gpus:
            self.rig.driver.replace_gpus()
        self.rig.start()
        self._at_once([(self._prepare, each) for each in self.held if each in self.prepared])

    @invariant()
    def no_device_has_two_exclusive_owners(self):
        given_out = {file.name for file in self.rig.cdi.glob("*.json")}
        owners = [a for a in self.held if any(a.claim.uid in name for name in given_out)]
        assert len(owners) == len(given_out)
        assert not [(a, b) for a, b in itertools.combinations(owners, 2) if a.conflicts_with(b)]

    @invariant()
    def no_prepared_claim_lacks_its_limits(self):
        for allocated in self.prepared:
            eventually(allocated.is_in_force, 45)  # A daemon that keeps dying is held back.

    @invariant()
    def nothing_within_its_share_is_ended(self):
        for processes in self.within_share.values():
            assert [each.poll() for each in processes] == [None] * len(processes)

    @invariant()
    def no_mig_device_or_mode_is_leaked(self):
        wanted = {device for each in self.held for device in each.devices}
        assert self.rig.instances() <= wanted
        for gpu in (each for each in self.rig.driver.gpus if each.mig_enabled):
            assert [each for each in wanted if each.startswith(f"gpu-{gpu.minor}-mig-")]

    @invariant()
    def nothing_is_left_after_release(self):
        uids = [each.claim.uid for each in self.released]
        assert not [each for each in self.rig.leftovers() if any(uid in each for uid in uids)]
        in_use = {gpu for each in self.held for gpu in each.gpus}
        assert set(self.rig.changed_gpus()) <= in_use
        assert POOLED_GPU in in_use or not [e for e in self.rig.leftovers() if "pool_" in e]

    def _prepare(self, allocated):
        self.rig.plugin.prepare(allocated.claim)
        self.prepared.add(allocated)
        assert allocated.is_in_force()

    def _prepare_in_vain(self, new, holder):
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(self.rig.plugin.prepare, new.claim)
            self._prepare(holder)
            wait([waiting], timeout=0.2)
            self.rig.restart()  # Spares us the wait for its refusal.
        assert not self.rig.record_file(new.claim).exists(), f"{new} got in beside {holder}"

    def _unprepare(self, allocated):
        self.prepared.discard(allocated)
        self._end_processes(allocated)
        self.rig.plugin.unprepare(allocated.claim)
        with suppress(ValueError):
            self.held.remove(allocated)
            self.released.append(allocated)

    def _end_processes(self, allocated):
        for process in self.within_share.pop(allocated, []):
            assert process.poll() is None
            process.kill()
            process.wait(15)

    def _at_once(self, calls, lifetime=None):
        plugin, effects = self.rig.plugin, itertools.count()
        with plugin.killed_when(lambda _: next(effects) == lifetime), ThreadPoolExecutor() as pool:
            outcomes = [pool.submit(*call) for call in calls]
        if plugin.killed_at:
            self.rig.start()
        for outcome in outcomes:
            with suppress(grpc.RpcError if plugin.killed_at else ()):
                outcome.result()


@pytest.mark.timeout(900)  # Shrinking a failure takes five minutes.
def test_the_node_stays_consistent_whatever_happens_in_whatever_order(api):
    run_state_machine_as_test(
        lambda: Node(api),
        settings=settings(
            max_examples=settings().max_examples // 20,
            stateful_step_count=12,
            suppress_health_check=list(HealthCheck),
        ),
    )
