"""The order of devices in ResourceSlices, and the API's limits on them."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.cluster.resource_slices import Offer, arrange
from tests.harness.api import RESOURCE
from tests.harness.configs import DRIVER


def gpu(number, devices, counters=0, consumed=0, taints=(), **fields):
    name, one = f"gpu-{number}", {"value": "1"}

    def first(count):
        return {f"counter-{each}": one for each in range(count)}

    device = {"taints": list(taints)} if taints else {}
    if counters:
        device["consumesCounters"] = [{"counterSet": name, "counters": first(consumed or counters)}]
    return Offer(
        [{"name": f"{name}-{each}", **device} for each in range(devices)],
        [{"name": name, "counters": first(counters)}] if counters else [],
        **fields,
    )


def scheduled(contents, count, rng):
    """The GPUs of that many pods. With `rng`, slices are visited at random, as before 1.36."""
    free = [[device["name"] for device in each.get("devices", [])] for each in contents]
    for _ in range(count):
        with_room = [each for each in free if each]
        yield (rng.choice(with_room) if rng else with_room[0]).pop(0).rpartition("-")[0]


@pytest.mark.parametrize("rng", [None, *map(random.Random, range(5))])
@pytest.mark.parametrize(("gpus", "replicas"), [(2, 4), (8, 16), (8, 20), (3, 50), (8, 48)])
def test_spreading_keeps_gpus_level_in_whichever_order_the_slices_are_visited(gpus, replicas, rng):
    contents = arrange([gpu(n, replicas, is_spread=True) for n in range(gpus)], False)
    load = Counter({f"gpu-{n}": 0 for n in range(gpus)})

    for number, name in enumerate(scheduled(contents, gpus * replicas, rng), start=1):
        load[name] += 1
        is_level = not rng or number <= gpus // len(contents)
        assert max(load.values()) - min(load.values()) <= (1 if is_level else len(contents))


@pytest.mark.parametrize("apart", [False, True])
def test_gpus_with_counters_are_spread_too(apart):
    contents = arrange([gpu(n, 13, counters=2, is_spread=True) for n in range(4)], apart)

    assert list(scheduled(contents, 5, None)) == ["gpu-0", "gpu-1", "gpu-2", "gpu-3", "gpu-0"]


def test_packing_splits_neither_a_gpu_nor_a_group_that_fits_one_slice():
    contents = arrange([gpu(n, 39, group="ab"[n % 2]) for n in range(6)], False)

    assert [Counter(scheduled([each], len(each["devices"]), None)) for each in contents] == [
        {"gpu-0": 39, "gpu-2": 39, "gpu-4": 39},
        {"gpu-1": 39, "gpu-3": 39, "gpu-5": 39},
    ]


TAINT = {"key": "example.com/trial", "effect": "NoSchedule"}
GPUS = st.fixed_dictionaries(
    {
        "devices": st.integers(0, 128),
        "counters": st.sampled_from([0, 2, 8]),
        "taints": st.sampled_from([(), (), (TAINT,)]),
        "group": st.sampled_from("ab"),
        "is_spread": st.booleans(),
    }
)


def names(items, key):
    return sorted(each["name"] for item in items for each in item.get(key, []))


@settings(max_examples=80)
@given(st.lists(GPUS, max_size=16), st.booleans())
def test_everything_is_published_once_and_within_the_limits_of_its_version(shapes, apart):
    offers = [gpu(number, **shape) for number, shape in enumerate(shapes)]

    contents = arrange(offers, apart)

    given = [{"devices": o.devices, "sharedCounters": o.counter_sets} for o in offers if o.devices]
    for key in ("devices", "sharedCounters"):
        assert names(contents, key) == names(given, key)
    for each in contents:
        devices, sets = each.get("devices", []), each.get("sharedCounters", [])
        consumed = [used for device in devices for used in device.get("consumesCounters", [])]
        assert len(devices) <= 128
        if apart:
            assert len(each) == 1
            assert len(sets) <= 8
            assert len(devices) <= 64 or all(len(device) == 1 for device in devices)
        else:
            assert {used["counterSet"] for used in consumed} == {one["name"] for one in sets}
            assert sum(len(one["counters"]) for one in sets) <= 32
            assert sum(len(used["counters"]) for used in consumed) <= 1024


@pytest.mark.parametrize(
    ("shape", "slices"),
    [
        ({"devices": 26, "counters": 15, "consumed": 9}, 8),
        ({"devices": 64, "counters": 9}, 16),
        ({"devices": 128, "counters": 2, "taints": [TAINT]}, 16),
        ({"devices": 8, "counters": 2}, 1),
    ],
    ids=["MIG partitions", "many consumed", "many devices", "many GPUs"],
)
def test_the_api_server_keeps_the_counters_of_sixteen_gpus(api, shape, slices):
    contents = arrange([gpu(number, **shape) for number in range(16)], counters_apart=False)

    assert len(contents) == slices
    pool = {"name": "node", "resourceSliceCount": slices}
    spec = {"driver": DRIVER, "nodeName": "node", "pool": pool, **contents[0]}
    body = {"metadata": {"name": "trial"}, "spec": spec}
    stored = api.call("POST", f"{RESOURCE}/resourceslices?dryRun=All", body)["spec"]
    assert stored["sharedCounters"] == contents[0]["sharedCounters"]
