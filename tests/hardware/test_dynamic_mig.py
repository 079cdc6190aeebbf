"""What the plugin assumes when it creates MIG devices. Only TestChanges changes a GPU."""

import re
from collections import Counter

import pytest

from dra_driver.cluster import mig_devices
from dra_driver.config import quantity
from dra_driver.errors import PluginError
from tests.hardware import plugin, plugin_mig
from tests.hardware.machine import PATIENCE
from tests.hardware.test_mps import is_limited
from tests.harness import configs
from tests.harness.waiting import eventually

SIMULATED_PROFILE = "h100"
PLUGIN_VARIABLES = {"FEATURE_GATES": "DynamicMIG=true"}


def amounts(counters):
    return Counter({name: quantity.parse(each["value"]) for name, each in counters.items()})


def admitted(gpu, devices):
    """Those that the scheduler would hand out together, in that order."""
    left, found = amounts(mig_devices.counter_set(gpu)["counters"]), []
    for device in devices:
        (described,) = mig_devices.describe_on(gpu, device)
        if (consumed := amounts(described["consumesCounters"][0]["counters"])) <= left:
            left -= consumed
            found.append(device)
    return found


def by_profile(gpu):
    """Each profile's devices, the smallest profile first."""
    found = {}
    for each in sorted(gpu.partitions.values(), key=lambda each: each.memory_bytes):
        found.setdefault(each.mig.placement.profile_id, []).append(each)
    return found


def smallest(gpu):
    return next(iter(by_profile(gpu).values()))


def only(gpus, what):
    if not (found := list(gpus)):
        pytest.skip(f"needs {what}")
    return found


@pytest.fixture
def mig_gpus(machine):
    return machine.ask(plugin_mig.gpus)


class TestListing:
    def test_hopper_lists_its_profiles_with_the_mode_off(self, machine, mig_gpus):
        off = (gpu for gpu in mig_gpus if gpu.can_switch and not gpu.is_on)
        for gpu in only(off, "Hopper or newer, with MIG mode off"):
            found = machine.ask(plugin_mig.as_nvml_has_it, gpu)
            assert (found.error, bool(found.possible)) == ("", True)

    def test_profiles_have_names_of_their_own_and_placements_within_the_largest(self, mig_gpus):
        for gpu in only((gpu for gpu in mig_gpus if gpu.possible), "a GPU that lists MIG profiles"):
            names = [devices[0].mig.profile for devices in by_profile(gpu).values()]
            assert len(set(names)) == len(names)
            assert all(re.fullmatch(r"\d+g\.\d+gb([+-][a-z.]+)?", name) for name in names), names
            largest = max(gpu.possible, key=lambda each: each.memory_mib).placement
            assert all({*each.placement.slices} <= {*largest.slices} for each in gpu.possible)

    def test_the_counters_admit_as_many_of_a_profile_as_the_driver(self, machine, mig_gpus):
        empty = (gpu for gpu in mig_gpus if gpu.possible and not gpu.instances)
        for gpu in only(empty, "a GPU that lists MIG profiles and has no instance"):
            counts = {key: len(admitted(gpu, each)) for key, each in by_profile(gpu).items()}
            assert counts == machine.ask(plugin_mig.instance_counts, gpu)


class Subject:
    """A GPU that had no instance and no process, and what a test has done to it."""

    def __init__(self, machine, gpu):
        self._machine, self.gpu = machine, gpu
        self._placements = set()

    def now(self):
        return self._machine.ask(plugin_mig.as_nvml_has_it, self.gpu)

    def mode(self):
        """Whether it is on, and whether a change is pending."""
        return (now := self.now()).is_on, now.is_pending

    def prepared(self, device, *config):
        self._placements.add(device.mig.placement)
        return self._machine.prepared([configs.result(device.name)], *config)

    def create(self, device):
        self._placements.add(device.mig.placement)
        self._machine.ask(plugin_mig.create, self.gpu, device.mig.placement)

    def destroy(self, device):
        self._machine.ask(plugin_mig.destroy, self.now(), device.mig.placement)

    def put_back(self):
        try:
            self._machine.clear()
        finally:
            for each in self.now().instances:
                if each.placement in self._placements:
                    self._machine.ask(plugin_mig.destroy, self.gpu, each.placement)
            if self.mode() != (self.gpu.is_on, False):
                self._machine.ask(plugin_mig.set_mode, self.gpu, self.gpu.is_on)
        assert (self.now().instances, self.mode()) == ([], (self.gpu.is_on, False))


@pytest.fixture
def subject(machine, mig_gpus):
    if plugin.CHANGE_MIG not in machine.allowed:
        pytest.skip(f"changes MIG mode or creates MIG devices: pass {plugin.CHANGE_MIG}")
    free = (
        gpu
        for gpu in mig_gpus
        if (gpu.is_on or gpu.can_switch)
        and gpu.possible
        and not (gpu.instances or gpu.existing or gpu.is_pending or gpu.error)
        and (gpu.is_on or not machine.ask(plugin.processes_on, gpu.whole))
    )
    what = "an idle GPU that has no MIG instance and lists its profiles, for some only in MIG mode"
    subject = Subject(machine, min(only(free, what), key=lambda gpu: gpu.is_on))
    yield subject
    subject.put_back()


@pytest.fixture
def switchable(subject):
    if subject.gpu.is_on:
        pytest.skip("needs Hopper or newer, with MIG mode off")
    return subject


class TestChanges:
    def test_a_process_keeps_the_mode_pending_and_that_can_be_withdrawn(self, machine, switchable):
        holder = machine.client(None, CUDA_VISIBLE_DEVICES=switchable.gpu.uuid)

        with pytest.raises(PluginError, match=rf"pending.*pid {holder.process.pid}\b"):
            machine.ask(plugin_mig.set_mode, switchable.gpu, True)

        assert switchable.mode() == (False, False)
        assert holder.can_allocate(100)

    def test_a_device_of_each_profile_is_as_listed(self, machine, subject):
        for *_, device in by_profile(subject.gpu).values():
            claim = subject.prepared(device)

            (made,), listed = subject.now().existing, device.mig
            assert made.uuid.startswith("MIG-")
            assert made.profile in (listed.profile, re.split("[+-]", listed.profile)[0])
            assert (made.placement, made.memory_mib) == (listed.placement, listed.memory_mib)
            assert {name: made.capacities[name] for name in listed.capacities} == listed.capacities
            nodes = machine.spec(claim)["devices"][0]["containerEdits"]["deviceNodes"]
            assert sum("nvidia-caps" in node["path"] for node in nodes) == 2
            machine.ask(plugin.unprepare, claim)

    def test_mps_limits_a_client_inside_and_leaves_in_time(self, machine, subject):
        device = smallest(subject.gpu)[0]
        config = configs.mps(memory="2Gi") | {"kind": "MigDeviceConfig"}
        claim = subject.prepared(device, config)
        client = machine.client(claim)

        assert client.device["multiprocessors"] == device.mig.capacities["multiprocessors"]
        assert is_limited(client)
        client.stop()
        machine.ask(plugin.unprepare, claim)
        assert subject.now().instances == []

    def test_a_device_in_use_is_not_destroyed_and_its_neighbours_can_be(self, machine, subject):
        busy, neighbour, *_ = smallest(subject.gpu)
        first = subject.prepared(neighbour)
        claim = subject.prepared(busy)
        (before,) = (each for each in subject.now().devices if each.name == busy.name)
        # The suite's clients have the host's device nodes, and so see every MIG device.
        client = machine.client(claim, CUDA_VISIBLE_DEVICES=before.uuid)

        with pytest.raises(PluginError, match=rf"pid {client.process.pid}\b"):
            subject.destroy(busy)
        machine.ask(plugin.unprepare, first)
        assert subject.now().devices == [before]
        subject.prepared(neighbour)

        assert before in subject.now().devices
        assert client.can_allocate(100)
        client.stop()
        eventually(lambda: not machine.ask(plugin.processes_on, before), PATIENCE)
        subject.destroy(busy)

    def test_what_the_counters_admit_fits_and_an_overlap_does_not(self, subject):
        profiles = list(by_profile(subject.gpu).values())
        one_of_each = [devices[-1] for devices in reversed(profiles[:-1])]
        mix = admitted(subject.gpu, one_of_each + [each for row in profiles for each in row])

        for device in mix:
            subject.prepared(device)

        assert len(subject.now().existing) == len(mix) > 1
        with pytest.raises(PluginError, match="Insufficient Resources"):
            subject.create(profiles[-1][0])

    def test_an_instance_without_a_device_is_found_and_gets_a_new_uuid(self, machine, subject):
        subject.prepared(device := smallest(subject.gpu)[0])
        (first,) = subject.now().existing

        machine.ask(plugin_mig.destroy_compute_instance, subject.gpu, first)
        now = subject.now()
        assert (now.existing, [each.id for each in now.instances]) == ([], [first.gpu_instance])

        subject.destroy(device)
        subject.create(device)
        assert subject.now().existing[0].uuid != first.uuid

    # Last, as each change of mode from here on waits for the thread that follows Xids.
    def test_the_mode_goes_on_and_off_while_the_plugin_follows_xids(self, machine, switchable):
        gpu = switchable.gpu
        assert gpu.name not in machine.ask(plugin.faults)  # That subscribes.

        claim = switchable.prepared(smallest(gpu)[0])
        assert (switchable.mode(), switchable.now().name) == ((True, False), gpu.name)
        assert machine.ask(plugin.reports_xids, gpu.whole)
        machine.ask(plugin.unprepare, claim)
        assert (switchable.mode(), switchable.now().name) == ((False, False), gpu.name)

        whole = machine.prepared([configs.result(gpu.name)])
        assert machine.client(whole, CUDA_VISIBLE_DEVICES=gpu.uuid).device["uuid"] == gpu.uuid
        assert gpu.name not in machine.ask(plugin.faults)
