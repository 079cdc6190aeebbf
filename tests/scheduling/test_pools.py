import msgspec
import pytest

from dra_driver.scheduling import pools
from dra_driver.scheduling.resources import DeviceTaintRule
from tests.harness.offers import gpu, resource_slice


def test_a_pool_is_the_newest_generation_of_this_drivers_slices():
    old = resource_slice([gpu(0)], name="old")
    first, second = (resource_slice([gpu(n)], name=f"new-{n}", generation=2, of=2) for n in (1, 2))
    foreign = resource_slice([gpu(3)], generation=3, driver="nic.example.com")

    (half,) = pools.by_node([old, second, foreign]).values()
    (whole,) = pools.by_node([old, second, foreign, first]).values()

    assert (list(half.devices), half.is_complete) == (["gpu-2"], False)
    assert (list(whole.devices), whole.is_complete) == (["gpu-1", "gpu-2"], True)


@pytest.mark.parametrize(
    ("selector", "tainted"),
    [
        (None, []),
        ({}, ["gpu-0", "gpu-1"]),
        ({"pool": "node1", "device": "gpu-1"}, ["gpu-1"]),
        ({"pool": "node2"}, []),
        ({"driver": "nic.example.com"}, []),
    ],
)
def test_a_rule_taints_the_devices_that_it_selects(selector, tainted):
    spec = {"deviceSelector": selector, "taint": {"key": "a", "effect": "NoSchedule"}}
    rule = msgspec.convert({"metadata": {"name": "rule"}, "spec": spec}, DeviceTaintRule)

    devices = pools.by_node([resource_slice([gpu(0), gpu(1)])], [rule])["node1"].devices

    assert [name for name, each in devices.items() if each.taints] == tainted
