"""Creating and destroying MIG devices, through pynvml and through the simulator's own functions."""

import ctypes
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pynvml
import pytest

from hack.simulator import ForeignProcess
from tests.simulator.harness import TIMEOUT, wait_for

SMALL, SMALL_ME, DOUBLE, MEDIUM, LARGE, WHOLE = 19, 20, 15, 14, 9, 0  # profile IDs
IN_USE = pynvml.NVML_ERROR_IN_USE


def supported(query, indexes):
    found = {}
    for index in range(indexes):
        with suppress(pynvml.NVMLError_NotSupported):
            found[index] = query(index)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        query(indexes)
    return found


def profiles(gpu, version=2):
    return supported(lambda i: pynvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, i, version), 0x12)


def compute_profiles(instance, version=2):
    query = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    return supported(lambda index: query(instance, index, 0, version), 9)


def listed(call, parent, profile_id, kind):
    items, count = (kind * 8)(), ctypes.c_uint()
    call(parent, profile_id, items, ctypes.byref(count))
    return items[: count.value]


def placements(gpu, profile_id):
    call = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    found = listed(call, gpu, profile_id, pynvml.c_nvmlGpuInstancePlacement_t)
    return {each.start: each.size for each in found}


def create_instance(gpu, profile_id, start):
    size = placements(gpu, profile_id)[0]
    placement = ctypes.byref(pynvml.c_nvmlGpuInstancePlacement_t(start, size))
    return pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, placement)


def create(gpu, profile_id, start):
    """A GPU instance, and the compute instance that fills it."""
    instance = create_instance(gpu, profile_id, start)
    largest = max(compute_profiles(instance).values(), key=lambda each: each.multiprocessorCount)
    return instance, pynvml.nvmlGpuInstanceCreateComputeInstance(instance, largest.id)


def destroy(instance, compute_instance):
    pynvml.nvmlComputeInstanceDestroy(compute_instance)
    pynvml.nvmlGpuInstanceDestroy(instance)


def churn(gpu, start):
    """Compete for one placement, and end with a device at `start`."""
    for _ in range(150):
        with suppress(pynvml.NVMLError_InsufficientResources):
            destroy(*create(gpu, SMALL, 6))
        destroy(*create(gpu, SMALL, start))
    create(gpu, SMALL, start)


def set_faults(driver, **faults):
    with driver.edit() as state:
        for name, value in faults.items():
            setattr(state.faults, name, value)


def layout(driver, minor=0):
    return [(each.profile, each.start) for each in driver.gpu_instances(minor)]


def kill(process):
    process.kill()
    process.wait()


@pytest.fixture
def one_gpu(make_node, open_nvml):
    def make(profile):
        node = make_node(gpus=1, profile=profile)
        return node, node.driver, open_nvml(node.driver)[0]

    return make


@pytest.fixture
def h100(one_gpu):
    """In MIG mode."""
    node, driver, gpu = one_gpu("h100")
    pynvml.nvmlDeviceSetMigMode(gpu, 1)
    return node, driver, gpu


class TestProfiles:
    @pytest.mark.parametrize(
        ("model", "expected"),
        [
            (
                "h100",
                {
                    0: ("MIG 1g.10gb", 19, 7, "0123456", 1),
                    1: ("MIG 2g.20gb", 14, 3, "024", 2),
                    2: ("MIG 3g.40gb", 9, 2, "04", 4),
                    3: ("MIG 4g.40gb", 5, 1, "0", 4),
                    4: ("MIG 7g.80gb", 0, 1, "0", 8),
                    7: ("MIG 1g.10gb+me", 20, 1, "0123456", 1),
                    9: ("MIG 1g.20gb", 15, 4, "0246", 2),
                },
            ),
            (
                "a30-mig",
                {
                    0: ("MIG 1g.6gb", 14, 4, "0123", 1),
                    1: ("MIG 2g.12gb", 5, 2, "02", 2),
                    3: ("MIG 4g.24gb", 0, 1, "0", 4),
                    7: ("MIG 1g.6gb+me", 21, 1, "0123", 1),
                    8: ("MIG 2g.12gb+me", 6, 1, "02", 2),
                },
            ),
        ],
    )
    def test_are_asked_for_by_index_and_placed_by_id(self, one_gpu, model, expected):
        *_, gpu = one_gpu(model)
        assert {
            index: (each.name, each.id, each.instanceCount, placements(gpu, each.id))
            for index, each in profiles(gpu).items()
        } == {
            index: (*row, dict.fromkeys(map(int, starts), size))
            for index, (*row, starts, size) in expected.items()
        }
        for old, new in zip(profiles(gpu, 1).values(), profiles(gpu).values(), strict=True):
            assert all(getattr(old, name) == getattr(new, name) for name, _ in old._fields_)

    @pytest.mark.parametrize(("model", "fault"), [("a100", False), ("h100", True)])
    def test_may_need_the_mode_while_placements_do_not(self, one_gpu, model, fault):
        _, driver, gpu = one_gpu(model)
        set_faults(driver, mig_profiles_need_mode=fault)
        assert profiles(gpu) == profiles(gpu, 1) == {}
        assert placements(gpu, LARGE) == {0: 4, 4: 4}
        with pytest.raises(pynvml.NVMLError_NotSupported):
            create_instance(gpu, LARGE, 0)

    @pytest.mark.parametrize("model", ["a100", "a30", "h100"])
    def test_each_fits_as_often_as_it_says_and_its_devices_are_as_it_says(self, one_gpu, model):
        _, driver, gpu = one_gpu(model)
        with driver.edit() as state:
            state.gpus[0].mig_enabled = True
        for profile in profiles(gpu).values():
            made = []
            for start in placements(gpu, profile.id):
                with suppress(pynvml.NVMLError_InsufficientResources):
                    made.append(create(gpu, profile.id, start))
            assert len(made) == profile.instanceCount
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, len(made) - 1)
            assert pynvml.nvmlDeviceGetName(device).endswith(profile.name)
            has = pynvml.nvmlDeviceGetAttributes(device)
            assert has.memorySizeMB == profile.memorySizeMB
            assert has.multiprocessorCount == profile.multiprocessorCount
            for engine in ["CopyEngine", "Decoder", "Encoder", "Jpeg", "Ofa"]:
                count = getattr(profile, f"{engine[0].lower()}{engine[1:]}Count")
                assert getattr(has, f"shared{engine}Count") == count
            for each in made:
                destroy(*each)

    @pytest.mark.parametrize(
        ("profile_id", "multiprocessors"),
        [
            (SMALL, {0: 16}),
            (DOUBLE, {0: 16, 7: 26}),
            (LARGE, {0: 16, 1: 32, 2: 60}),
            (WHOLE, {0: 16, 1: 32, 2: 48, 3: 64, 4: 132}),
        ],
    )
    def test_an_instance_has_only_some_compute_profiles(self, h100, profile_id, multiprocessors):
        instance = create_instance(h100[2], profile_id, 0)
        for version in (1, 2):
            found = compute_profiles(instance, version).values()
            assert {each.id: each.multiprocessorCount for each in found} == multiprocessors
        for each in multiprocessors:
            created = pynvml.nvmlGpuInstanceCreateComputeInstance(instance, each)
            assert pynvml.nvmlComputeInstanceGetInfo(created).profileId == each
            pynvml.nvmlComputeInstanceDestroy(created)
        with pytest.raises(pynvml.NVMLError_NotSupported):
            pynvml.nvmlGpuInstanceCreateComputeInstance(instance, 8)

    def test_a_devices_name_may_lack_the_suffix(self, h100):
        _, driver, gpu = h100
        create(gpu, SMALL_ME, 0)
        set_faults(driver, mig_name_lacks_suffix=True)
        device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
        assert pynvml.nvmlDeviceGetName(device).endswith("MIG 1g.10gb")


class TestInstances:
    def test_a_gpu_instance_has_a_mig_device_only_with_a_compute_instance(self, h100):
        _, driver, gpu = h100
        create_instance(gpu, LARGE, 4)
        (instance,) = listed(pynvml.nvmlDeviceGetGpuInstances, gpu, LARGE, ctypes.c_void_p)
        instance = ctypes.c_void_p(instance)
        info = pynvml.nvmlGpuInstanceGetInfo(instance)
        assert (info.profileId, info.placement.start, info.placement.size) == (LARGE, 4, 4)
        set_faults(driver, compute_instance_refused=True)
        with pytest.raises(pynvml.NVMLError_InsufficientResources):
            pynvml.nvmlGpuInstanceCreateComputeInstance(instance, 2)
        with pytest.raises(pynvml.NVMLError_NotFound):
            pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
        assert (layout(driver), driver.mig_devices(0)) == ([("3g.40gb", 4)], [])

        set_faults(driver, compute_instance_refused=False)
        for profile_id in (1, 0):
            pynvml.nvmlGpuInstanceCreateComputeInstance(instance, profile_id)
        with pytest.raises(pynvml.NVMLError_InsufficientResources):
            pynvml.nvmlGpuInstanceCreateComputeInstance(instance, 0)
        assert [each.profile for each in driver.mig_devices(0)] == ["2c.3g.40gb", "1c.3g.40gb"]
        by_id = pynvml.nvmlDeviceGetGpuInstanceById(gpu, info.id)
        second = pynvml.nvmlGpuInstanceGetComputeInstanceById(by_id, 1)
        found = listed(pynvml.nvmlGpuInstanceGetComputeInstances, instance, 0, ctypes.c_void_p)
        assert found == [ctypes.cast(second, ctypes.c_void_p).value]
        second = pynvml.nvmlComputeInstanceGetInfo(second)
        assert (second.id, second.placement.start) == (1, 2)
        assert pynvml.nvmlDeviceGetUUID(second.device) == driver.gpus[0].uuid

    def test_overlap_and_a_placement_that_does_not_exist_are_refused(self, h100):
        _, driver, gpu = h100
        create_instance(gpu, MEDIUM, 2)
        for profile_id, start in [(MEDIUM, 2), (SMALL, 3), (LARGE, 0), (WHOLE, 0)]:
            with pytest.raises(pynvml.NVMLError_InsufficientResources):
                create_instance(gpu, profile_id, start)
        for profile_id, start in [(SMALL, 7), (MEDIUM, 6), (MEDIUM, 5)]:
            with pytest.raises(pynvml.NVMLError_InvalidArgument):
                create_instance(gpu, profile_id, start)
        assert layout(driver) == [("2g.20gb", 2)]

    def test_a_device_made_again_has_a_new_uuid_and_none_of_the_old_handles(self, h100):
        _, driver, gpu = h100
        instance, compute_instance = create(gpu, SMALL, 0)
        device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
        uuid = pynvml.nvmlDeviceGetUUID(device)
        destroy(instance, compute_instance)
        create(gpu, SMALL, 0)

        assert driver.mig_devices(0)[0].uuid != uuid
        for call, handle in [
            (pynvml.nvmlDeviceGetUUID, device),
            (pynvml.nvmlGpuInstanceDestroy, instance),
            (pynvml.nvmlComputeInstanceDestroy, compute_instance),
        ]:
            with pytest.raises(pynvml.NVMLError_InvalidArgument):
                call(handle)
        with pytest.raises(pynvml.NVMLError_NotFound):
            pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def test_an_mps_server_holds_its_instance_and_outlasts_its_neighbours(self, h100):
        node, driver, gpu = h100
        neighbour, (instance, compute_instance) = create(gpu, MEDIUM, 0), create(gpu, SMALL, 5)
        uuid = driver.mig_devices(0)[1].uuid
        device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        daemon = node.start_daemon(CUDA_VISIBLE_DEVICES=uuid)
        node.control("set_default_device_pinned_mem_limit 0 2G")
        client = node.hold(2000)

        destroy(*neighbour)
        create(gpu, LARGE, 0)

        info = node.client("info").stdout
        assert f"{uuid[4:]} multiprocessors=16 total_mib=9984 free_mib=2048" in info
        (process,) = pynvml.nvmlDeviceGetMPSComputeRunningProcesses(device)
        assert process.pid == client.pid
        assert re.findall(r"MIG (\S+)", node.run("nvidia-smi", "-L").stdout) == [
            "3g.40gb",
            "1g.10gb",
        ]
        kill(client)
        with pytest.raises(pynvml.NVMLError_InUse):
            pynvml.nvmlComputeInstanceDestroy(compute_instance)
        with pytest.raises(pynvml.NVMLError_InUse):
            pynvml.nvmlGpuInstanceDestroy(instance)
        node.control("quit")
        daemon.wait(TIMEOUT)
        wait_for(lambda: not pynvml.nvmlDeviceGetComputeRunningProcesses(device))
        destroy(instance, compute_instance)
        assert layout(driver) == [("3g.40gb", 0)]

    def test_a_vgpu_guest_can_neither_create_nor_destroy(self, h100):
        _, driver, gpu = h100
        instance = create_instance(gpu, SMALL, 0)
        with driver.edit() as state:
            state.gpus[0].is_vgpu = True
        mode = pynvml.nvmlDeviceGetVirtualizationMode(gpu)
        assert mode == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
        with pytest.raises(pynvml.NVMLError_NotSupported):
            create_instance(gpu, SMALL, 1)
        with pytest.raises(pynvml.NVMLError_NotSupported):
            pynvml.nvmlGpuInstanceDestroy(instance)

    def test_an_xid_names_the_instance(self, h100):
        _, driver, gpu = h100
        instance, _ = create(gpu, SMALL, 5)
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
        driver.raise_xid(driver.mig_devices(0)[0].uuid, 95)
        heard = pynvml.nvmlEventSetWait(events, 0)
        pynvml.nvmlEventSetFree(events)
        assert heard.gpuInstanceId == pynvml.nvmlGpuInstanceGetInfo(instance).id

    @pytest.mark.parametrize(
        "fault", [{"mig_destroy_hangs": True}, {"mig_destroy_delay_ms": 10**6}]
    )
    def test_a_slow_destroy_keeps_its_place_and_holds_up_nothing(self, h100, fault):
        _, driver, gpu = h100
        instance = create_instance(gpu, SMALL, 0)
        set_faults(driver, **fault)
        with ThreadPoolExecutor() as pool:
            try:
                destroying = pool.submit(pynvml.nvmlGpuInstanceDestroy, instance)
                with pytest.raises(TimeoutError):
                    destroying.result(0.05)
                pool.submit(create, gpu, SMALL, 1).result(TIMEOUT)
                assert layout(driver) == [("1g.10gb", 0), ("1g.10gb", 1)]
            finally:
                set_faults(driver, **dict.fromkeys(fault, 0))
            destroying.result(TIMEOUT)
        assert layout(driver) == [("1g.10gb", 1)]

    def test_threads_processes_and_edits_lose_none_of_each_others_changes(self, h100):
        _, driver, gpu = h100
        program = (
            "import pynvml; from tests.simulator.test_mig import churn; pynvml.nvmlInit(); "
            "print(flush=True); churn(pynvml.nvmlDeviceGetHandleByIndex(0), 0)"
        )
        with (
            subprocess.Popen(
                [sys.executable, "-c", program], env=driver.environment(), stdout=subprocess.PIPE
            ) as process,
            ThreadPoolExecutor() as pool,
        ):
            process.stdout.readline()
            threads = [pool.submit(churn, gpu, start) for start in (1, 2)]
            while process.poll() is None:
                driver.destroy_mig_device(driver.create_mig_device(0, "1g.10gb", 3).uuid)
                set_faults(driver, limit_command_delay_ms=random.randrange(1000))
            for thread in threads:
                thread.result(TIMEOUT)
        assert process.returncode == 0
        assert layout(driver) == [("1g.10gb", start) for start in range(3)]
        assert sorted(each.first_memory_slice for each in driver.mig_devices(0)) == [0, 1, 2]

    def test_an_edit_of_the_mig_devices_keeps_what_nvml_did_meanwhile(self, h100):
        _, driver, gpu = h100
        first, _, _ = (create(gpu, SMALL, start) for start in range(3))
        with driver.edit() as state:
            destroy(*first)
            create(gpu, LARGE, 4)  # in the slots of the first
            del state.mig_devices[:2]
        assert layout(driver) == [("1g.10gb", 2), ("3g.40gb", 4)]
        assert [each.profile for each in driver.mig_devices(0)] == ["3g.40gb", "1g.10gb"]


class TestMode:
    def test_hopper_changes_at_once_unless_it_has_a_process(self, one_gpu):
        node, driver, gpu = one_gpu("h100")
        client = node.hold(1)
        assert pynvml.nvmlDeviceSetMigMode(gpu, 1) == IN_USE
        assert pynvml.nvmlDeviceGetMigMode(gpu) == [0, 1]
        assert driver.gpus[0].mig_change_pending
        assert pynvml.nvmlDeviceSetMigMode(gpu, 0) == 0
        assert pynvml.nvmlDeviceGetMigMode(gpu) == [0, 0]
        kill(client)

        assert pynvml.nvmlDeviceSetMigMode(gpu, 1) == 0
        assert "CUDA_ERROR_NO_DEVICE" in node.client("info").stderr
        instance = create_instance(gpu, SMALL, 0)
        with pytest.raises(pynvml.NVMLError_InUse):
            pynvml.nvmlDeviceSetMigMode(gpu, 0)
        assert pynvml.nvmlDeviceGetMigMode(gpu) == [1, 1]
        pynvml.nvmlGpuInstanceDestroy(instance)
        assert pynvml.nvmlDeviceSetMigMode(gpu, 0) == 0
        assert "total_mib=81559" in node.client("info").stdout

    def test_ampere_waits_for_a_reset_which_destroys_instances(self, one_gpu):
        _, driver, gpu = one_gpu("a100")
        assert pynvml.nvmlDeviceSetMigMode(gpu, 1) == pynvml.NVML_ERROR_RESET_REQUIRED
        assert pynvml.nvmlDeviceGetMigMode(gpu) == [0, 1]
        driver.reset_gpu(0)
        create(gpu, SMALL, 0)
        driver.reset_gpu(0)
        assert (pynvml.nvmlDeviceGetMigMode(gpu), layout(driver)) == ([1, 1], [])

    def test_an_event_set_may_hold_the_gpu_until_it_is_freed(self, h100):
        _, driver, gpu = h100
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
        assert pynvml.nvmlDeviceSetMigMode(gpu, 0) == 0
        set_faults(driver, event_sets_hold_gpu=True)
        assert pynvml.nvmlDeviceSetMigMode(gpu, 1) == IN_USE
        pynvml.nvmlEventSetFree(events)
        assert pynvml.nvmlDeviceSetMigMode(gpu, 1) == 0
        assert pynvml.nvmlDeviceGetMigMode(gpu) == [1, 1]

    @pytest.mark.parametrize(("model", "mode"), [("h100", 0), ("a100", 1)])
    def test_only_ampere_keeps_or_takes_the_mode_at_a_reboot(
        self, make_node, open_nvml, model, mode
    ):
        driver = make_node(gpus=2, profile=model).driver
        pending, divided = open_nvml(driver)
        driver.create_mig_device(0, "1g.10gb", 0)
        with driver.edit() as state:
            state.foreign_processes.append(ForeignProcess(0, 77, 1))
        assert pynvml.nvmlDeviceSetMigMode(pending, 1) == IN_USE

        driver.reload()

        assert pynvml.nvmlDeviceGetMigMode(pending) == [mode, mode]
        assert pynvml.nvmlDeviceGetMigMode(divided) == [mode, mode]
        assert driver.state.gpu_instances == driver.state.mig_devices == []

    def test_a_reboot_can_keep_the_preset_instances(self, one_gpu):
        _, driver, gpu = one_gpu("h100-mig")
        *kept, last = driver.mig_devices(0)
        driver.destroy_mig_device(last.uuid)
        create(gpu, SMALL, 3)
        driver.reload(keep_preset=True)
        assert (driver.mig_devices(0), pynvml.nvmlDeviceGetMigMode(gpu)) == (kept, [1, 1])
        driver.reload()
        assert (driver.mig_devices(0), pynvml.nvmlDeviceGetMigMode(gpu)) == ([], [0, 0])


class TestByHand:
    def test_makes_what_nvml_makes(self, h100):
        node, driver, gpu = h100
        made = create(gpu, DOUBLE, 6)
        (expected,), instances = driver.mig_devices(0), driver.gpu_instances(0)
        destroy(*made)

        device = driver.create_mig_device(0, "1g.20gb", 6)

        expected.uuid = device.uuid
        assert (driver.mig_devices(0), driver.gpu_instances(0)) == ([expected], instances)
        client = node.hold(20000)
        driver.destroy_mig_device(device.uuid)
        assert (layout(driver), client.wait(TIMEOUT)) == ([], 1)

    def test_names_the_mistake(self, make_node):
        driver = make_node(gpus=1, profile="h100").driver
        driver.create_mig_device(0, "1g.10gb+me", 1)
        for arguments, message in [
            ((0, "1g.5gb", 0), "it has 1g.10gb, "),
            ((0, "3g.40gb", 2), "choose one of 0, 4"),
            ((0, "2g.20gb", 0), r"beside 1g.10gb\+me at 1"),
            ((0, "1g.10gb+me", 5), r"beside 1g.10gb\+me at 1"),
            ((1, "1g.10gb", 0), "unknown minor"),
        ]:
            with pytest.raises(ValueError, match=message):
                driver.create_mig_device(*arguments)
        with pytest.raises(ValueError, match="unknown MIG device"):
            driver.destroy_mig_device("MIG-other")
