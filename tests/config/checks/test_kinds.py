"""What the checks find in each kind of document."""

import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from dra_driver.config.checks.kinds import check_document
from dra_driver.config.findings import spell
from tests.harness.configs import DRIVER, gpu_config, mps
from tests.harness.sharing import mps_options, node_config

PARAMETERS = "spec.devices.config[0].opaque.parameters"
LIMITS = f"{PARAMETERS}.sharing.mpsConfig"
ATTRIBUTE = f"device.attributes['{DRIVER}']"
REQUESTS = [{"name": "gpu", "firstAvailable": [{"name": "big"}]}]
DEVICE_PLUGIN = {
    "version": "v1",
    "sharing": {"mps": {"resources": [{"name": "nvidia.com/gpu", "replicas": "4"}]}},
}


def claim(parameters, requests=(), driver=DRIVER):
    config = [{"requests": [*requests], "opaque": {"driver": driver, "parameters": parameters}}]
    spec = {"devices": {"requests": REQUESTS, "config": config}}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "spec": spec}


def asking(amounts=None, selector=None, device_class=DRIVER, **devices):
    exactly = {"deviceClassName": device_class, "capacity": {"requests": amounts}}
    exactly["selectors"] = [{"cel": {"expression": selector}}] if selector else []
    requests = [{"name": "gpu", "exactly": exactly}]
    return of_kind("ResourceClaim", spec={"devices": {"requests": requests, **devices}})


def of_kind(kind, **fields):
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, **fields}


def findings_in(document, is_alone=True):
    return [each for findings in check_document(document, is_alone) for each in findings]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (claim(mps(50, "10Gi"), ["gpu", "gpu/big"]), []),
        (claim({"anything": 1}, driver="compute-domain.nvidia.com"), []),
        (of_kind("ResourceSlice", spec={}), []),
        ({"kind": "ConfigMap", "data": {"a.conf": "{{ not: YAML"}}, []),
        (claim(mps(memory="10GB")), [(f"{LIMITS}.defaultPinnedDeviceMemoryLimit", "10G or 10Gi")]),
        (claim(mps(per_device={"0": "1e999999999"})), [('Limit["0"]', "not a quantity")]),
        (claim(mps("50")), [(f"{LIMITS}.defaultActiveThreadPercentage", "without quotes")]),
        (claim(mps(), ["gpus"]), [("config[0].requests[0]", "Did you mean gpu?")]),
        (claim(mps(), driver="gpu.nvidia.co"), [("opaque.driver", f"Did you mean {DRIVER}?")]),
        (claim({"kind": "DpuConfig", "x": 1}, driver="dpu.nvidia.com"), [("driver", DRIVER)]),
        (claim(mps_options(maxMemory="1GB")), [(f"{PARAMETERS}.maxMemory", "1G or 1Gi")]),
        (claim(mps(), driver="nvidia.com/gpu"), [("opaque.driver", f"Did you mean {DRIVER}?")]),
        (claim(mps(memory=3000)), [(LIMITS, "write 3000Mi.")]),
        (claim(mps(memory="512m")), [(LIMITS, "write 512Mi.")]),
        (claim(mps(memory="10Ti")), [(LIMITS, "larger than any GPU")]),
        (asking({"memory": "4Gi", f"{DRIVER}/compute": 25, "memorySlice3": 1}), []),
        (asking({"bandwidth": "1G"}, device_class="nic.example.com"), []),
        (asking({"memroy": "4Gi"}), [("requests.memroy", "Did you mean memory?")]),
        (asking({"Memory": "4Gi"}, device_class="mine"), [("Memory", "Did you mean memory?")]),
        (asking({"vram": "4Gi"}), [("requests.vram", "Use one of: memory, compute")]),
        (asking({"gpu.nvidia.io/memory": "4Gi"}), [("gpu.nvidia.io", f"mean {DRIVER}?")]),
        (asking({"memory": 3000}), [("requests.memory", "write 3000Mi.")]),
        (asking({f"{DRIVER}/memory": "4"}), [("/memory", "write 4Mi or 4Gi.")]),
        (asking({"memory": "4Pi"}), [("requests.memory", "larger than any GPU")]),
        (asking({"compute": 250}), [("requests.compute", "at most 100")]),
        (asking(device_class="gpu.nvidia.io"), [("deviceClassName", f"mean {DRIVER}?")]),
        (asking(device_class="a.gpu.nvidia.com"), []),
        (asking(selector=f"{ATTRIBUTE}.index == 1 && {ATTRIBUTE}.exists(k, k == 'a')"), []),
        (asking(selector=f"{ATTRIBUTE}.productname == 'T4'"), [("cel", "mean productName?")]),
        (asking(selector=f"{ATTRIBUTE}['indx'] == 1"), [("cel", "Did you mean index?")]),
        (asking(selector='device.attributes["gpu.nvidia.io"].index == 1'), [("cel", DRIVER)]),
        (
            asking(selector=f"device.capacity['{DRIVER}'].memroy.isLessThan(quantity('8GB'))"),
            [("cel", "Did you mean memory?"), ("cel", "Write 8G or 8Gi")],
        ),
        (
            asking(constraints=[{"matchAttribute": f"{DRIVER}/parentUuid"}]),
            [("constraints[0].matchAttribute", "Did you mean parentUUID?")],
        ),
        (
            of_kind(
                "DeviceClass",
                spec={"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvida.com'"}}]},
            ),
            [("spec.selectors[0].cel.expression", f"Did you mean {DRIVER}?")],
        ),
        (
            node_config({"size": "256Mi"}),
            [("profiles[0]", "has no name"), ("profiles[0].size", "covers only 32Gi of a GPU")],
        ),
        (
            {"Sharing": {}},
            [("Sharing", "unknown field"), ("", "field apiVersion"), ("", "field kind")],
        ),
        ([node_config()], [("[0]", "must be alone in its file")]),
        (claim("text"), [(PARAMETERS, "must be a mapping")]),
        (of_kind("ResourceClaim", spec={"device": {}}), [("spec.device", "mean devices?")]),
        (of_kind("ResourceClaimTemplat"), [("kind", "Did you mean ResourceClaimTemplate?")]),
        (
            of_kind("ResourceClaimTemplate", spec={"spec": claim(mps(101))["spec"]}),
            [(f"spec.{LIMITS}.defaultActiveThreadPercentage", "from 1 to 100")],
        ),
        (
            of_kind(
                "DeviceClass",
                spec={"config": [{"opaque": {"driver": DRIVER, "parameters": mps(101)}}]},
            ),
            [("spec.config[0].opaque.parameters.sharing", "from 1 to 100")],
        ),
        ({"kind": "List", "items": [{}, claim(mps(101))]}, [(f"items[1].{LIMITS}", "1 to 100")]),
        (node_config() | {"kind": None}, [("kind", "must be a string")]),
        (of_kind("\uff24evice\uff23lass"), [("kind", "Did you mean DeviceClass?")]),
        (DEVICE_PLUGIN, [("sharing.mps.resources[0].replicas", "without quotes")]),
        ({"version": "v1", "sharing": {"timeslicing": {}}}, [("timeslicing", "timeSlicing?")]),
        ({"version": "v1", "flags": {"mpsRoot": "/run"}}, [("mpsRoot", "is ignored")]),
        ({"version": "v1", "flags": {"migStrategy": "mixd"}}, [("migStrategy", "mean mixed?")]),
        ({"version": "v1", "migStrategy": "mixed"}, [("migStrategy", "in the wrong place")]),
        ({"mig": {"strategy": "Single"}}, [("mig.strategy", "mean single?"), ("", "is empty")]),
        (
            {"kind": "ConfigMap", "data": {"any": yaml.safe_dump(DEVICE_PLUGIN)}},
            [("data.any.sharing.mps", "without quotes")],
        ),
        (
            {"config": {"map": {"any": yaml.safe_dump(DEVICE_PLUGIN)}}},
            [("config.map.any.sharing.mps", "without quotes")],
        ),
        ({"config": node_config({"count": 0})}, [("config.profiles[0].count", "at least 1")]),
        ({"config": "kind: NodeConfig\n\tprofiles: []"}, [("config", "Line 2")]),
        (
            claim(
                gpu_config(
                    sharing={
                        "strategy": "mps",
                        "mpsConfg": {"defaultActiveThreadPercentage": 101, "x": 1},
                    }
                )
            ),
            [
                ("sharing.mpsConfg", "Did you mean mpsConfig?"),
                ("mpsConfig.x", "unknown field"),
                ("sharing.strategy", "Did you mean MPS?"),
                ("defaultActiveThreadPercentage", "from 1 to 100"),
            ],
        ),
        (
            node_config({"name": "a", "count": 0}, {"size": "2GB"}, {"count": 2, "size": "2Gi"}),
            [
                ("profiles[0].count", "at least 1"),
                ("profiles[1].size", "2G or 2Gi"),
                ("profiles[2].count", "Keep one"),
            ],
        ),
    ],
)
def test_each_mistake_is_reported_once_with_its_field_and_fix(document, expected):
    findings = findings_in(document)

    assert len(findings) == len(expected), findings
    for finding, (field, advice) in zip(findings, expected, strict=True):
        assert field in spell(finding.path)
        assert advice in f"{finding.cause} {finding.fix}"


def test_manifests_may_hold_a_config_map_of_several_configs_but_each_is_checked():
    good = yaml.safe_dump(DEVICE_PLUGIN).replace("'4'", "4")
    data = {"a": good, "b": yaml.safe_dump(DEVICE_PLUGIN), "README": "{{ not: YAML"}

    error, warning = findings_in({"kind": "ConfigMap", "data": data}, is_alone=False)

    assert error.sentence.startswith("data.b.sharing.mps.resources[0].replicas must be")
    assert (error.is_error, warning.is_error) == (True, False)
    assert "alone in its file to serve as the config" in warning.cause


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.text(max_size=4) | st.booleans() | st.none(), inner, max_size=2)
    ),
    max_leaves=3,
)
SAMPLES = [
    claim(mps(50, "1Gi", {"0": "1Gi"}), ["gpu"]),
    node_config({"size": "2Gi"}),
    asking({"memory": "4Gi"}, f"{ATTRIBUTE}.index == 1"),
    DEVICE_PLUGIN,
    {"config": {"default": "a", "map": {"a": DEVICE_PLUGIN}}},
    {"kind": "ConfigMap", "data": {"a": DEVICE_PLUGIN}},
]


@seed(1)
@settings(database=None, deadline=None)
@given(st.data())
def test_junk_in_any_field_gives_messages_and_never_a_crash(data):
    def spoil(value):
        if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 5)) == 5:
            return data.draw(JUNK)
        copy = value.copy()
        key = data.draw(
            st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))[::-1])
        )
        copy[key] = spoil(value[key])
        return copy

    for finding in findings_in(spoil(data.draw(st.sampled_from(SAMPLES)))):
        assert f"{finding.sentence} {finding.fix}".isprintable()
