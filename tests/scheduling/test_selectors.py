import pytest

from dra_driver.scheduling.resources import Attribute, Capacity, Device
from dra_driver.scheduling.selectors import SelectorError, Undecided, matches

DEVICE = Device(
    "gpu-0",
    {
        "type": Attribute(string="gpu"),
        "index": Attribute(number=0),
        "driverVersion": Attribute(version="580.95.5"),
        "resource.kubernetes.io/numaNode": Attribute(number=1),
    },
    {"memory": Capacity("40Gi")},
)


def evaluate(expression):
    expression = expression.replace("ATTR", "device.attributes['gpu.nvidia.com']")
    return matches(expression.replace("MEMORY", "device.capacity['gpu.nvidia.com'].memory"), DEVICE)


@pytest.mark.parametrize(
    "expression",
    [
        "device.driver == 'gpu.nvidia.com' && ATTR.type == 'gpu' && ATTR.index == 0",
        "device.attributes['resource.kubernetes.io'].numaNode == 1",
        "!has(device.attributes['example.com'].type) && ATTR.?profile.orValue('') == ''",
        "cel.bind(a, ATTR, a.type.upperAscii().matches('^G'))",
        "ATTR.size() == 3 && ATTR.type == 'gpu'",
        "ATTR.type == 'gpu' && ATTR['in' + 'dex'] == 0",
        "MEMORY.compareTo(quantity('40960Mi')) == 0 && MEMORY == quantity('40Gi')",
        "MEMORY.isGreaterThan(quantity('40G')) && MEMORY.sub(1).isLessThan(quantity('40Gi'))",
        "ATTR.driverVersion.isGreaterThan(semver('580.9.100'))",
        "ATTR.driverVersion.isLessThan(semver('1000.0.0'))",
        "[ATTR.driverVersion.major(), ATTR.driverVersion.minor()] == [580, 95]",
        "ATTR.driverVersion.patch() == 5",
    ],
)
def test_a_selector_and_its_opposite(expression):
    assert (evaluate(expression), evaluate(f"!({expression})")) == (True, False)


def test_a_missing_attribute_is_an_error_as_in_the_scheduler():
    with pytest.raises(SelectorError, match="profil"):
        evaluate("ATTR.profil == 'x'")


@pytest.mark.parametrize(
    "expression",
    ["url('https://a').getHost() == 'a'", "ATTR.driverVersion == semver('1.0.0-rc.1')"],
)
def test_what_the_model_lacks_is_no_match_and_no_mismatch(expression):
    with pytest.raises(Undecided):
        evaluate(expression)
