import pytest

from dra_driver.scheduling.room import Room, consumption
from tests.harness.offers import consumable, gpu, holding, memory, pool, slices

GIB = 1 << 30
STEPS = {"default": "1Gi", "validRange": {"min": "1Gi", "step": "2Gi", "max": "5Gi"}}
VALUES = {"default": "2Gi", "validValues": ["1Gi", "2Gi", "4Gi"]}


@pytest.mark.parametrize(
    ("device", "asked", "consumed"),
    [
        (gpu(0), {"memory": "40Gi"}, {}),
        (gpu(0), {"memory": "41Gi"}, None),
        (consumable(0), {}, {"memory": 8 * GIB}),
        (consumable(0), {"gpu.nvidia.com/memory": "3Gi"}, {"memory": 3 * GIB}),
        (consumable(0), {"memory": "9Gi"}, None),
        (consumable(0), {"memroy": "1Gi"}, None),
        (consumable(0, **STEPS), {"memory": "1Mi"}, {"memory": GIB}),
        (consumable(0, **STEPS), {"memory": "2Gi"}, {"memory": 3 * GIB}),
        (consumable(0, **STEPS), {"memory": "6Gi"}, None),
        (consumable(0, **VALUES), {}, {"memory": 2 * GIB}),
        (consumable(0, **VALUES), {"memory": "3Gi"}, {"memory": 4 * GIB}),
        (consumable(0, **VALUES), {"memory": "5Gi"}, None),
    ],
)
def test_what_a_request_consumes(device, asked, consumed):
    assert consumption(pool([device]).devices["gpu-0"], asked) == consumed


def test_a_gpu_that_was_allocated_whole_has_no_share_left():
    offered = pool([consumable(0)])

    assert Room(offered, holding("gpu-0", "gone")).left(offered.devices["gpu-0"], "memory") == 0


def test_a_partition_that_was_given_out_twice_counts_once():
    devices = slices(0, 3, consumesCounters=[{"counterSet": "gpu", "counters": memory("2Gi")}])
    offered = pool(devices, sharedCounters=[{"name": "gpu", "counters": memory("4Gi")}])
    first, second, third = offered.devices.values()
    room = Room(offered, holding(first.name, first.name))
    assert (room.has(first, {}), room.has(second, {})) == (False, True)

    room.take(second, {})
    assert not room.has(third, {})

    room.give_back(second, {})
    assert room.has(third, {})
