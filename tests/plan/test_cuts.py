"""Several sizes on one GPU, with plain values."""

from collections import Counter
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.claims.reserve import DeviceBusy, check_room
from dra_driver.cluster.devices import counter_sets, describe
from dra_driver.config import quantity
from dra_driver.config.node_config import MAX_SLICES, decode_node_config
from dra_driver.errors import PluginError
from dra_driver.plan import device_names, pools
from dra_driver.plan.layout import Layout, layout_for
from dra_driver.plan.model import Share
from dra_driver.plan.profile_problems import profile_problems
from tests.harness.configs import result
from tests.harness.planning import A100, damaged, layout, planned, record
from tests.harness.sharing import node_config, sizes, slice_of

SIZES = sizes(4, 10, 20)


def counts(offered):
    return {cut.profile: cut.count for cut in offered.sizes}


def without_counters(profile):
    config = decode_node_config(node_config(profile))
    return layout_for(A100, config.profiles[0], config, "disabled", lacks_counters=True)


def amounts(counters):
    return Counter({name: quantity.parse(each["value"]) for name, each in counters.items()})


@settings(max_examples=60)
@given(
    gib=st.sets(st.integers(1, 14), min_size=1, max_size=4),
    together=st.none() | st.integers(2, 32),
    memory=st.integers(15 << 30, 200 << 30),
    mode=st.sampled_from(["Isolated", "Pooled"]),
    rng=st.randoms(use_true_random=False),
)
def test_whatever_the_counters_allow_fits_the_gpu(gib, together, memory, mode, rng):
    gpu = replace(A100, memory_bytes=memory, reserved_bytes=500 << 20)
    offered = layout(sizes(*gib) | {"mode": mode, "keepTogether": together}, gpu=gpu)
    devices = describe(gpu, offered)
    assert len({each["name"] for each in devices}) == len(devices) <= MAX_SLICES
    assert {device_names.parse(each["name"]).gpu for each in devices} == {"gpu-0"}

    taken, consumed = [], Counter()
    totals = [amounts(each["counters"]) for each in counter_sets(gpu, offered)]
    for device in rng.sample(devices, len(devices)):
        wanted = sum((amounts(e["counters"]) for e in device.get("consumesCounters", [])), consumed)
        if all(wanted <= total for total in totals):
            taken, consumed = [*taken, device], wanted

    servers = len(taken) if mode == "Isolated" else 1
    promised = sum(amounts(each["capacity"])["memory"] for each in taken)
    assert promised + servers * (32 << 20) + gpu.reserved_bytes <= memory
    assert offered.holds([offered.slices("gpu-0")[each["name"]] for each in taken])


def test_each_size_is_offered_as_often_as_it_fits_alone_and_a_too_large_one_is_left_out():
    assert counts(layout(sizes(4, 10, 20, 80))) == {"gpu-4gb": 9, "gpu-10gb": 3, "gpu-20gb": 1}
    with pytest.raises(PluginError, match="too little memory"):
        layout(sizes(40, 80))
    with pytest.raises(PluginError, match="does not report its memory"):
        layout(SIZES, gpu=replace(A100, memory_bytes=None))


def test_a_multiple_is_as_much_as_its_slices_up_to_max_share():
    profile = {"name": "part", "count": 8, "compute": 30, "keepTogether": 6, "maxShare": "20Gi"}
    offered, one = layout(profile), layout({"count": 8}).memory_mib

    assert counts(offered) == {"part": 8, "part.x2": 4, "part.x3": 2, "part.x4": 2}
    plan = planned(
        profile, [result(slice_of("gpu-0", 0, times * one), f"x{times}") for times in (2, 4)]
    )
    assert [each.share for each in plan.devices] == [Share(2 * one, 60), Share(4 * one, 100)]


def test_without_counters_the_slices_of_a_gpu_all_fit_at_once():
    fixed = without_counters(SIZES | {"keepTogether": 2})

    assert counts(fixed) == {"gpu-4gb": 2, "gpu-10gb": 1, "gpu-20gb": 1}
    assert counter_sets(A100, fixed) == []
    plain = {"name": "gpu-4gb", "size": "4Gi"}
    assert without_counters(plain | {"keepTogether": 2}) == layout(plain)


@pytest.mark.parametrize("make", [layout, without_counters])
def test_an_enforced_pool_takes_no_more_slices_than_its_server_takes_clients(make):
    small = [{"name": "a", "size": "400Mi"}, {"name": "b", "size": "800Mi"}]
    offered = make({"sizes": small, "mode": "Pooled"})
    assert pools.is_too_large(offered, A100)

    limited = pools.within_client_limit(offered, A100, "Enforce")

    shares = [amounts(each["counters"])["shares"] for each in counter_sets(A100, limited)]
    assert (shares or [len(describe(A100, limited))]) == [48]
    assert limited.needs_counters == (make is layout)


def test_the_operator_is_told_if_a_gpu_has_more_devices_than_it_may():
    config = decode_node_config(node_config({"name": "a", "size": "1Gi", "keepTogether": 32}))

    (problem,) = profile_problems(config, [A100, replace(A100, minor=1)], {}, "disabled")

    assert problem.reason == "ConfigWarning"
    assert "would have 140 devices and may have 128, so it offers at most 26" in problem.message


@pytest.mark.parametrize("state", [record, damaged])
@pytest.mark.parametrize("mode", ["Isolated", "Pooled"])
def test_prepare_counts_again_what_the_scheduler_has_counted(state, mode):
    def claim(*slices):
        names = (slice_of("gpu-0", number, gib * 1024) for gib, number in slices)
        return planned(SIZES | {"mode": mode}, [result(name, name) for name in names])

    there = [state(claim((20, 0))), state(claim((10, 0)))]

    check_room(claim((4, 0), (4, 8)), "gpu-0", there)
    with pytest.raises(DeviceBusy, match="The rest of gpu-0"):
        check_room(claim((10, 1)), "gpu-0", there)
    with pytest.raises(DeviceBusy, match="gpu-0-slice-10240mi-0"):
        check_room(claim((10, 0)), "gpu-0", there[1:])
    with pytest.raises(PluginError, match="than fit on it together"):
        check_room(claim((20, 0), (10, 0), (10, 1)), "gpu-0", [])


def test_a_release_that_knows_no_cuts_publishes_nothing_of_a_gpu_that_has_them():
    stored = msgspec.to_builtins(layout(SIZES))
    del stored["cuts"], stored["maxCuts"]

    assert msgspec.convert(stored, Layout).device_names("gpu-0") == []


def test_placement_is_no_part_of_a_layout():
    assert layout({"count": 4, "placement": "Spread"}) == layout({"count": 4})
