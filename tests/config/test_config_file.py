"""The operator's config in both formats, and the JSON Schemas of our kinds."""

import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

from dra_driver.config.config_file import decode_config_file, read_config_file
from dra_driver.config.node_config import Profile
from dra_driver.config.opaque import decode_config, optional_mib
from dra_driver.config.strict import InvalidConfig
from tests.harness.planning import A100
from tests.harness.sharing import mps_options, node_config

API = Path(__file__).parents[2] / "api"
TENTHS = {"resources": [{"name": "nvidia.com/gpu", "replicas": 10}]}


def test_a_device_plugin_config_is_read_and_what_is_ignored_is_listed(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("""
version: v1
flags: {migStrategy: none, nvidiaDriverRoot: /run/nvidia/driver, plugin: {passDeviceSpecs: true}}
sharing:
  timeSlicing:
  mps:
    failRequestsGreaterThanOne: true
    resources:
      - {name: nvidia.com/gpu, replicas: 10, devices: all}
      - {name: nvidia.com/mig-1g.5gb, replicas: 2}
""")

    config = read_config_file(file)

    assert config.node.profiles == [
        Profile("shared", count=10, compute=10, mode="Pooled", resource_name="nvidia.com/gpu")
    ]
    assert config.driver_root == "/run/nvidia/driver"
    assert set(config.ignored_keys) == {
        "flags.plugin",
        "sharing.mps.failRequestsGreaterThanOne",
        "sharing.mps.resources[0].devices",
        "sharing.mps.resources[1]",
    }


def test_the_device_plugins_time_slicing_is_only_counted_and_can_be_renamed():
    sharing = {"timeSlicing": TENTHS | {"renameByDefault": True}}

    (profile,) = decode_config_file({"version": "v1", "sharing": sharing}).node.profiles

    assert (profile.mode, profile.compute) == ("TimeSliced", None)
    assert profile.resource_name == "nvidia.com/gpu.shared"


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ({"apiVersion": "v1", "kind": "Configmap"}, "Did you mean ConfigMap"),
        ({"version": "v2"}, "version is .*v1"),
        ({"version": "v1", "sharing": {"mps": TENTHS, "timeSlicing": TENTHS}}, "more than once"),
        ({"version": "v1", "flags": {"nvidiaDriverRoot": "run"}}, "absolute"),
        (node_config({"count": 2}, version="v1"), "version is an unknown field"),
        (node_config({}, {"count": 2, "size": "1Gi"}), r"profiles\[1\].count and size"),
        (node_config({"count": 2, "mode": "Excluded"}), "Remove count and size"),
        (node_config({"mode": "TimeSliced"}), "needs a count or a size"),
        (node_config({"compute": 10}), "compute is per slice"),
        (node_config({"name": "a"}), "name is for slices"),
        (node_config({"count": 2, "resourceName": "a.io/b"}), "needs a name"),
        (node_config({"count": 2, "multiUser": True}), "needs mode Pooled"),
        (node_config({"count": 2, "mode": "TimeSliced", "compute": 5}), "compute needs MPS"),
        (node_config({"count": 2, "mode": "TimeSliced", "maxShare": "1Gi"}), "maxShare needs MPS"),
        (node_config({"size": "2Gi", "maxShare": "1Gi"}), "maxShare is less than size"),
        (node_config({"size": 2}), "less than the least allowed"),
        (
            node_config(
                {"name": "a", "count": 2}, {"name": "b", "count": 2, "resourceName": "nvidia.com/a"}
            ),
            "already belongs to profile a",
        ),
        (
            node_config(
                {"name": "a", "count": 2}, {"name": "a", "count": 2, "resourceName": "a.io/b"}
            ),
            "stands for both",
        ),
    ],
)
def test_a_config_that_contradicts_itself_is_refused_with_the_fix(document, reason):
    with pytest.raises(InvalidConfig, match=reason):
        decode_config_file(document)


@pytest.mark.parametrize(
    ("select", "matches"),
    [
        ({}, True),
        ({"nodeLabels": {"pool": "dev"}, "products": ["T4", "A1*"], "indexes": [0, 3]}, True),
        ({"nodeLabels": {"pool": "dev", "zone": "a"}}, False),
        ({"products": ["A10"]}, False),
        ({"products": ["A100"], "indexes": [0]}, False),
        ({"uuids": [A100.uuid]}, True),
        ({"uuids": ["GPU-other"]}, False),
    ],
)
def test_the_first_profile_whose_every_field_matches_applies(select, matches):
    config = decode_config_file(node_config({"select": select, "count": 2}, {"count": 3})).node

    profile = config.profile_for(replace(A100, index=3), {"pool": "dev", "os": "linux"})

    assert profile.count == (2 if matches else 3)


def parse_options(document):
    options = decode_config(document)
    optional_mib(("shmSize",), options.shm_size)
    optional_mib(("maxMemory",), options.max_memory)


SIZES = dict.fromkeys(["2Gi", "1.5G", "2e9", ".5Ti", "2000000000", 1 << 30, 2.5e9], True)
SIZES |= dict.fromkeys(["2GB", "2 Gi", "2gi", "-1Gi", "", True], False)


@pytest.mark.parametrize(
    ("document", "is_valid"),
    [
        *((node_config({"size": size}), is_valid) for size, is_valid in SIZES.items()),
        *((mps_options(shmSize=size), is_valid) for size, is_valid in SIZES.items()),
        (node_config(), True),
        (node_config(serverAllowance="0", maxSharesPerGpu=128, maxShmSize="1Gi"), True),
        (node_config({"name": "a-1", "count": 128, "mode": "Pooled", "multiUser": True}), True),
        (node_config(serverAllowance="some"), False),
        (node_config(maxShmSize="1GB"), False),
        (node_config(kind="Config"), False),
        (node_config({"count": 0}), False),
        (node_config({"count": 129}), False),
        (node_config({"count": "2"}), False),
        (node_config({"count": 2, "name": "A"}), False),
        (node_config({"mode": "pooled"}), False),
        (node_config({"select": {"index": [0]}}), False),
        (node_config({"select": {"indexes": [-1]}}), False),
        (mps_options(maxMemory="4Gi", maxThreadPercentage=100), True),
        (mps_options(maxMemory="4GB"), False),
        (mps_options(maxThreadPercentage=0), False),
        (mps_options(shm="1Gi"), False),
        (mps_options(apiVersion="resource.nvidia.com/v1beta1"), False),
    ],
)
def test_schema_and_parser_agree_on_each_field(document, is_valid):
    is_options = document["kind"] == "MpsOptions"
    name, parse = (
        ("mps-options", parse_options) if is_options else ("node-config", decode_config_file)
    )
    schema = json.loads((API / f"{name}.schema.json").read_text())

    assert jsonschema.Draft202012Validator(schema).is_valid(document) == is_valid
    if is_valid:
        parse(document)
    else:
        with pytest.raises(InvalidConfig):
            parse(document)
