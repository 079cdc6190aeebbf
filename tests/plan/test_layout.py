"""How a GPU is offered, and how that follows the config, with plain values."""

from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from dra_driver.cdi.files import SpecFiles
from dra_driver.cluster.devices import describe
from dra_driver.config.node_config import MAX_SLICES, decode_node_config
from dra_driver.errors import PluginError
from dra_driver.plan import device_names
from dra_driver.plan.allocation import Result
from dra_driver.plan.layout import WHOLE, unused_memory_warning
from dra_driver.state.budget_modes import BudgetModes
from dra_driver.state.published_layouts import PublishedLayouts
from dra_driver.state.records import Records
from tests.harness.configs import result
from tests.harness.planning import A100, GPUS, damaged, layout, planned, record
from tests.harness.sharing import consumed, node_config, slice_of

CUTS = st.fixed_dictionaries({"count": st.integers(1, MAX_SLICES)}) | st.fixed_dictionaries(
    {"size": st.integers(1, 7000).map("{}Mi".format)}
)


@seed(1)
@settings(max_examples=150, database=None, deadline=None)
@given(
    memory=st.integers(15 << 30, 200 << 30),
    reserved=st.integers(0, 1 << 30),
    allowance=st.integers(0, 64),
    cut=CUTS | st.just({}),
    mode=st.sampled_from(["Isolated", "Pooled"]),
)
def test_a_full_gpu_still_fits_and_wastes_no_slice(memory, reserved, allowance, cut, mode):
    gpu = replace(A100, memory_bytes=memory, reserved_bytes=reserved)

    offered = layout(cut | {"mode": mode}, "memory", gpu, serverAllowance=f"{allowance}Mi")

    def fits(count, mib):
        servers = count if mode == "Isolated" else 1
        return ((count * mib if cut else mib) + servers * allowance << 20) + reserved <= memory

    assert fits(offered.count, offered.memory_mib)
    if "size" in cut:
        assert offered.count == MAX_SLICES or not fits(offered.count + 1, offered.memory_mib)
    else:
        assert not fits(offered.count, offered.memory_mib + 1)
    assert {device_names.parse(name).gpu for name in offered.device_names("gpu-0")} == {"gpu-0"}


@pytest.mark.parametrize(
    ("profile", "memory", "reason"),
    [
        ({"size": "40Gi"}, 40 << 30, "too little memory"),
        ({"count": 128}, 4 << 30, "too little memory"),
        ({"count": 2, "maxShare": "4Gi"}, 40 << 30, "above maxShare"),
        ({"count": 2}, None, "does not report its memory"),
    ],
)
def test_a_profile_that_does_not_fit_says_why(profile, memory, reason):
    with pytest.raises(PluginError, match=reason):
        layout(profile, gpu=replace(A100, memory_bytes=memory))


def test_slices_too_small_to_fill_a_gpu_come_with_a_warning():
    def warning(size, **fields):
        config = decode_node_config(node_config({"size": size, **fields}, serverAllowance=0))
        gpu = replace(A100, memory_bytes=40 << 30, reserved_bytes=0)
        return unused_memory_warning(gpu, config.profiles[0], config)

    assert "128 slices of 256Mi" in warning("256Mi")
    assert "8192Mi of it are not offered" in warning("256Mi")
    assert warning("320Mi") is None
    assert "at most 5 slices" in warning("8Gi", name="a", keepTogether=6)
    assert warning("8Gi", name="a", keepTogether=5) is None


def test_a_gpu_that_does_not_report_its_memory_can_be_time_sliced():
    gpu = replace(A100, memory_bytes=None)

    devices = describe(gpu, layout({"count": 3, "mode": "TimeSliced"}, gpu=gpu))

    assert [device.get("capacity") for device in devices] == [None] * 3
    assert layout({}, "memory", gpu) == WHOLE


@pytest.fixture
def records(tmp_path):
    return Records(tmp_path, tmp_path, SpecFiles(tmp_path))


@pytest.fixture
def plugin(records, tmp_path):
    """Each call is another plugin pod on the same node."""

    def start(profile, consumable="disabled", leads=True):
        config = decode_node_config(node_config(profile))
        history, modes = tmp_path / "layouts.history", BudgetModes(config, "Report", dict)
        offers = PublishedLayouts(config, consumable, dict, records, history, modes)
        if leads:
            offers.to_publish(GPUS, consumable)
        return offers

    return start


def layouts_of(offers, *results):
    return offers.of_results(msgspec.convert(results, list[Result]), GPUS)


def test_a_pod_with_another_config_prepares_what_the_leader_published(plugin):
    old, new = {"size": "2Gi", "mode": "Pooled"}, {"size": "2Gi", "compute": 10}
    plugin(old)

    found = layouts_of(plugin(new, leads=False), result(slice_of("gpu-0", 0)))

    assert found == {slice_of("gpu-0", 0): layout(old)}


def test_what_was_allocated_before_a_change_keeps_its_meaning(plugin):
    old, new = {"size": "1Gi", "mode": "Pooled"}, {"size": "1Gi"}
    plugin(old)
    offers = plugin(new)
    first, last = (slice_of("gpu-0", number, 1024) for number in (0, layout(old).count - 1))
    assert last not in layout(new).device_names("gpu-0")

    assert set(layouts_of(offers, result(first), result(last)).values()) == {layout(old)}
    assert layouts_of(offers, result("gpu-0")) == {"gpu-0": WHOLE}
    assert layouts_of(offers, result(slice_of("gpu-0", 0, 512)), result("gpu-9")) == {}


@pytest.mark.parametrize(
    ("before", "after", "amounts"),
    [
        ("memory", "unlimited", {"memory": "4Gi", "compute": "0", "shares": "1"}),
        ("unlimited", "memory", {"memory": "0"}),
    ],
)
def test_a_change_of_consumable_mode_neither_drops_nor_invents_a_limit(
    plugin, before, after, amounts
):
    plugin({}, before)

    found = layouts_of(plugin({}, after), consumed("gpu-0", **amounts))

    assert found == {"gpu-0": layout({}, before)}


def test_admin_access_does_not_make_the_share_beside_it_a_whole_gpu(plugin):
    results = consumed("gpu-0", memory="4Gi"), result("gpu-0", "watch", adminAccess=True)

    assert layouts_of(plugin({}, "memory"), *results) == {"gpu-0": layout({}, "memory")}


@pytest.mark.parametrize("state", [record, damaged])
@pytest.mark.parametrize("new", [{"size": "4Gi"}, {"size": "2Gi"}, {"mode": "Excluded"}])
def test_a_gpu_in_use_keeps_its_layout_even_if_the_record_is_damaged(plugin, records, state, new):
    old = {"size": "2Gi", "mode": "Pooled"}
    plugin(old)
    records.write(state(planned(old, [result(slice_of("gpu-0", 0))])))

    published, problems = plugin(new).to_publish(GPUS, "disabled")

    is_kept = new != {"mode": "Excluded"}
    assert published == {"gpu-0": layout(old if is_kept else new), "gpu-1": layout(new)}
    assert [each.reason for each in problems] == ["ConfigPending"] * is_kept
