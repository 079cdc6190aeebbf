"""What test_against_scheduler.py cannot show: errors, bounds, and rules that 1.34 gets wrong."""

import itertools

import pytest

from dra_driver.scheduling import allocator
from dra_driver.scheduling.allocator import Allocator, NoSuchClass
from dra_driver.scheduling.selectors import Undecided
from tests.harness.configs import DRIVER
from tests.harness.mig_offers import at, of_profile, on_demand
from tests.harness.offers import (
    CLASSES,
    consumable,
    gpu,
    holding,
    memory,
    pool,
    request,
    slices,
    wanting,
)

UUID = f"{DRIVER}/uuid"
# As a profile that spreads lists them: every GPU's first slice, then every second one.
SPREAD = list(itertools.chain(*zip(*(slices(index, 19) for index in range(8)), strict=True)))


def picked(devices, *claims, held=(), **spec):
    picks = Allocator(pool(devices, **spec), CLASSES).allocate(claims, held)
    return picks and [each.device.name for each in picks]


def cut(index, count, size):
    uses = [{"counterSet": f"gpu-{index}", "counters": memory(size)}]
    return slices(index, count, size, consumesCounters=uses)


def counters(gpus, size):
    return [{"name": f"gpu-{index}", "counters": memory(size)} for index in range(gpus)]


def test_a_missing_class_is_an_error_even_as_an_alternative_that_is_not_needed():
    choices = [{"name": name, "deviceClassName": name} for name in ("whole", "typo")]

    with pytest.raises(NoSuchClass, match="typo"):
        picked([gpu(0)], wanting({"name": "gpu", "firstAvailable": choices}))


def test_distinct_devices_differ_in_the_attribute():
    devices, apart = slices(0, 2) + slices(1, 2), {"distinctAttribute": UUID}

    two, three = (wanting(request("slice", count=count), **apart) for count in (2, 3))

    assert picked(devices, two) == ["gpu-0-slice-2048mi-0", "gpu-1-slice-2048mi-0"]
    assert picked(devices, three) is None


def test_shares_go_to_the_next_gpu_and_a_count_never_takes_one_gpu_twice():
    devices, held = [consumable(0), consumable(1)], holding("gpu-0", size="6Gi")

    assert picked(devices, wanting(request(size="3Gi")), held=held) == ["gpu-1"]
    assert picked(devices, wanting(request(size="1Gi", count=2))) == ["gpu-0", "gpu-1"]
    assert picked(devices, wanting(request(size="1Gi", count=3))) is None


def test_a_partition_that_is_ruled_out_gives_its_counters_back():
    devices = cut(0, 2, "4Gi") + cut(1, 2, "4Gi")
    together = wanting(request("slice", count=2), matchAttribute=UUID)
    held, shared = holding("gpu-0-slice-4096mi-0"), counters(2, "8Gi")

    found = picked(devices, together, wanting(request("slice")), held=held, sharedCounters=shared)

    assert found == ["gpu-1-slice-4096mi-0", "gpu-1-slice-4096mi-1", "gpu-0-slice-4096mi-1"]


def test_a_claim_has_32_devices_at_most_and_a_pod_may_have_more():
    def claim(*counts):
        return wanting(*(request("slice", f"r{n}", count=count) for n, count in enumerate(counts)))

    assert picked(SPREAD, claim(16, 17)) is None
    assert len(picked(SPREAD, claim(16, 16), claim(1))) == 33


@pytest.mark.parametrize(
    "claim",
    [
        wanting(request("slice", count=32)),
        wanting(request("slice", "a", count=12), request("slice", "b", count=20)),
        wanting(request("slice", count=5), matchAttribute=UUID),
        wanting(request("slice", "a", count=16), request("whole", "b")),
    ],
)
def test_a_near_miss_among_many_slices_is_decided(claim):
    assert picked(SPREAD, claim, held=holding(*(each["name"] for each in SPREAD[31:]))) is None


def test_counters_bound_one_request_and_a_search_that_would_not_end_is_undecided(monkeypatch):
    monkeypatch.setattr("dra_driver.scheduling.allocator._MAX_STEPS", 500)
    devices = [each for index in range(8) for each in cut(index, 8, "2Gi")]
    shared, in_two = (
        counters(8, "6Gi"),
        (request("slice", "a", count=12), request("slice", count=13)),
    )

    assert picked(devices, wanting(request("slice", count=25)), sharedCounters=shared) is None
    with pytest.raises(Undecided):
        picked(devices, wanting(*in_two), sharedCounters=shared)


@pytest.mark.parametrize(
    "requests",
    [
        [request("mig", count=9), request("whole", "second")],
        [request("mig", selectors=of_profile("me"), count=6)],
        [request("mig", count=31)],
    ],
    ids=["a later request", "one engine", "seven starts"],
)
def test_overlapping_mig_devices_are_not_tried_in_every_combination(requests, monkeypatch):
    monkeypatch.setattr(allocator, "_MAX_STEPS", 10)
    offers = [on_demand(index) for index in range(5)]
    offered = pool(
        [device for offer in offers for device in offer.devices],
        sharedCounters=[each for offer in offers for each in offer.counter_sets],
    )
    held = holding(*(at("1g@0", index) for index in range(5)))

    assert Allocator(offered, CLASSES).allocate([wanting(*requests)], held) is None
