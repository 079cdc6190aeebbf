"""Which devices a pod's limits reach under each migStrategy, by the classes' own selectors."""

import json
from pathlib import PurePath

import msgspec
import pytest

from dra_driver.config.config_file import read_config_file
from dra_driver.scheduling.resources import Device
from dra_driver.scheduling.selectors import matches
from tests.harness.chart import environment, every, pod_spec, render

GPU, SINGLE = "nvidia.com/gpu", "single.mig.gpu.nvidia.com"
DEVICES = {
    "whole": {"type": "gpu", "uuid": "GPU-1"},
    "replica": {"type": "slice", "uuid": "GPU-2", "profile": "shared"},
    "by hand": {"type": "mig", "uuid": "MIG-1", "profile": "1g.10gb"},
    "on demand": {"type": "mig", "profile": "1g.10gb"},
    "media": {"type": "mig", "profile": "1g.10gb+me"},
    "new": {"type": "mig", "profile": "1g.31gb+me.all"},
}


def config(strategy, **time_slicing):
    sharing = {"timeSlicing": {"resources": [{"name": GPU, "replicas": 4}], **time_slicing}}
    file = {"flags": {"migStrategy": strategy}, "sharing": sharing}
    return f"--set-json=config={json.dumps(file)}"


def reached(*args):
    """The devices of each class, by its name and by its resource."""
    found = {}
    for each in every("DeviceClass", render(*args)):
        (selector,) = each["spec"]["selectors"]
        devices = {name for name in DEVICES if matches(selector["cel"]["expression"], device(name))}
        for key in filter(
            None, [each["metadata"]["name"], each["spec"].get("extendedResourceName")]
        ):
            assert key not in found, "The scheduler would use only one of the two classes."
            found[key] = devices
    return found


def device(name):
    attributes = {key: {"string": value} for key, value in DEVICES[name].items()}
    return msgspec.convert({"name": name, "attributes": attributes}, Device)


def test_mixed_gives_each_profile_the_device_plugins_resource():
    found = reached("--set=migStrategy=mixed,migProfiles={1g.31gb+me.all,1g.10gb}")

    assert found["nvidia.com/mig-1g.10gb"] == {"by hand", "on demand"}
    assert found["nvidia.com/mig-1g.10gb.me"] == {"media"}
    assert found["nvidia.com/mig-1g.31gb.me.all"] == {"new"}
    assert found["nvidia.com/mig-1g.24gb-me"] == set()
    assert found[GPU] == found["gpu.nvidia.com"] == {"whole"}


@pytest.mark.parametrize(
    ("values", "gpus"),
    [
        ("--set=migStrategy=single", {"whole", "by hand"}),
        (config("single"), {"replica", "by hand"}),
        (config("single", renameByDefault=True), {"whole", "by hand"}),
    ],
)
def test_single_adds_hand_made_instances_to_the_resource_and_to_no_other_class(values, gpus):
    found = reached(values)

    assert found[GPU] == gpus
    assert found["gpu.nvidia.com"] == {"whole"}
    assert {key for key in found if "by hand" in found[key]} == {GPU, SINGLE, "mig.nvidia.com"}


def test_the_value_overrides_the_file():
    found = reached(config("mixed"), "--set=migStrategy=none")

    assert [key for key in found if "by hand" in found[key]] == ["mig.nvidia.com"]


def test_a_class_of_slices_keeps_the_name_of_a_mig_resource():
    profile = {"name": "shared", "size": "10Gi", "resourceName": "nvidia.com/mig-1g.10gb"}
    file = {"apiVersion": "dra-driver/v1", "kind": "NodeConfig", "profiles": [profile]}

    found = reached(f"--set-json=config={json.dumps(file)}", "--set=migStrategy=mixed")

    assert found["nvidia.com/mig-1g.10gb"] == {"replica"}


def test_only_a_plugin_without_the_chart_says_that_the_classes_are_missing(tmp_path):
    file = tmp_path / PurePath(environment(config("single"))["CONFIG_FILE"]).name
    file.write_text("flags: {migStrategy: single}")
    (warning,) = read_config_file(file).findings
    assert warning.sentence.startswith("flags.migStrategy is single, which needs DeviceClasses")

    (volume,) = (each for each in pod_spec(config("single"))["volumes"] if each["name"] == "config")
    for item in volume["downwardAPI"]["items"]:
        (tmp_path / item["path"]).touch()
    assert read_config_file(file).findings == []
