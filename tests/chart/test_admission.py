"""The admission policy in a real API server finds what `dra-driver validate` finds."""

import copy
import random
import re

import pytest
import yaml

from dra_driver.config.checks.kinds import check_document
from dra_driver.config.findings import spell
from hack import admission as generator
from tests.harness.admission import OLD_VERSIONS, asking, claim, config, of_kind, template_of
from tests.harness.chart import CHART, REPOSITORY, every, render, tool
from tests.harness.configs import DRIVER, gpu_config, mps, time_slicing
from tests.harness.sharing import mps_options

pytestmark = pytest.mark.root

ATTRIBUTES, CAPACITY = f"device.attributes['{DRIVER}']", f"device.capacity['{DRIVER}']"
MISSPELT = mps(defaultActiveThreadPercent=50)
DPU, VGPU = "dpu.nvidia.com", "vgpu.nvidia.com"
ONLY_OURS = f"device.driver == '{DRIVER}'"


def configured(*all_parameters, driver=DRIVER):
    return claim(asking(), config=config(*all_parameters, driver=driver))


def device_class(name="trial", selector=None, **spec):
    spec |= {"selectors": [{"cel": {"expression": selector}}]} if selector else {}
    return of_kind("DeviceClass", spec, name)


def mig(**sharing):
    return gpu_config(kind="MigDeviceConfig", sharing=sharing)


def errors_in(content):
    return [each for found in check_document(content) for each in found if each.is_error]


@pytest.fixture(scope="module")
def deny(admission):
    """It fails closed, so that an error in its CEL fails the test."""
    values = "--set=admission.action=Deny"
    return admission.install("mistakes", values, caught=configured(MISSPELT), failurePolicy="Fail")


@pytest.fixture(scope="module")
def warn(admission):
    return admission.install("mistakes", caught=configured(MISSPELT))


def assert_agreement(policy, content):
    """Both refuse it or neither does, and the policy blames no field that `validate` does not."""
    verdict, errors = policy.dry_run(content), errors_in(content)
    assert bool(verdict.refusal) == bool(errors), (content, verdict, errors)
    if verdict.is_by_policy:
        blamed = re.findall(r"(?:^|[.?] )(spec\.\S+)", verdict.refusal)
        assert blamed, (content, verdict)
        assert set(blamed) <= {spell(each.path).split()[0] for each in errors}, (content, verdict)


PARAMETERS = [
    MISSPELT,
    gpu_config(Sharing={"strategy": "MPS"}),
    gpu_config(**{"sharing.strategy": "MPS"}),
    gpu_config(zzz=None),
    gpu_config(kind="GPUConfig"),
    gpu_config(kind="Other"),
    gpu_config(kind=None),
    gpu_config(kind="VfioDeviceConfig"),
    gpu_config(apiVersion="gpu.nvidia.com/v1alpha1"),
    {"kind": "MpsOptions"},
    gpu_config(sharing={}),
    gpu_config(sharing="MPS"),
    gpu_config(sharing={"strategy": "mps"}),
    gpu_config(sharing={"strategy": "TimeSlicing", "mpsConfig": {}}),
    gpu_config(sharing={"strategy": "MPS", "timeSlicingConfig": {}}),
    time_slicing("short"),
    time_slicing("Forever"),
    mps(101),
    mps("50"),
    mps(12.5),
    mps(multiUser="true"),
    mps(memory="10GB"),
    mps(memory="lots"),
    mps(memory=3000),
    mps(memory="-1Gi"),
    mps(memory="10Ti"),
    mps(per_device={"0": "1Gi", "GPU-1": "1e999999999"}),
    mps(per_device={"0": None}),
    mig(strategy="MPS", timeSlicingConfig={}),
    mig(strategy="TimeSlicing", mpsConfig={"defaultActiveThreadPercentage": -1}),
    mps_options(maxMemory="1 gib"),
    mps_options(shmsize="1Gi"),
]
CLAIMS = [
    *map(configured, PARAMETERS),
    configured(mps(), mps(101), gpu_config(x=1)),
    configured(mps(), driver="gpu.nvidia.co"),
    configured(mps(), driver="gpu-nvidia-com"),
    configured(mps(), driver="nvidia.gpu.com"),
    *(
        configured(mps(), driver=driver)
        for driver in (
            "mig.nvidia.com",
            f"gpu-2gb.{DRIVER}",
            "nvidia.com",
            "gpu.resource.nvidia.com",
        )
    ),
    claim(asking(), asking("nic.example.com"), config=config(mps(), driver="gpu.nvidia.co")),
    claim(asking(selector="device.attributes['nvidia.com'].index == 1")),
    claim(asking(amounts={"nvidia.com/memory": "4Gi"})),
    claim(asking(), constraints=[{"matchAttribute": "mig.nvidia.com/parentUUID"}]),
    claim(asking(selector=f"'a//b' != '' && has({ATTRIBUTES}.uuid) && {ATTRIBUTES}.indx == 1")),
    claim(asking(selector=f"// has({ATTRIBUTES}.indx), isn't it\n{ATTRIBUTES}.indx == 1")),
    claim(asking(amounts={"memroy": "4Gi"})),
    claim(asking(amounts={"vram": "4Gi"})),
    claim(asking(amounts={"memory": 4096})),
    claim(asking(amounts={f"{DRIVER}/memory": "4Pi"})),
    claim(asking("mine", amounts={f"{DRIVER}/memroy": "4Gi"})),
    claim(asking(), [asking(), asking("a.gpu.nvidia.com", {"Memory": "4Gi"})]),
    claim(asking(selector=f"{ATTRIBUTES}.productname == 'T4'")),
    claim(asking("mine", selector=f'{ATTRIBUTES}["indx"] == 1')),
    claim(asking(selector='device.attributes["gpu.nvidia.io"].index == 1')),
    claim(asking(selector=f"{CAPACITY}.memroy.isLessThan(quantity('8GB'))")),
    claim(asking(), constraints=[{"matchAttribute": f"{DRIVER}/parentUuid"}]),
    claim(asking(), constraints=[{"distinctAttribute": "gpu.nvida.com/uuid"}]),
]


@pytest.mark.parametrize(
    "content",
    [
        *CLAIMS,
        template_of(configured(MISSPELT)),
        template_of(claim(asking(amounts={"memroy": "4Gi"}))),
        device_class(config=config(MISSPELT)),
        device_class(selector=ONLY_OURS, config=config(mps(), driver="gpu.nvidia.io")),
        device_class(f"big.{DRIVER}", config=config(mps_options(), driver="nvidia.com")),
        device_class("big.gpu.nvidia.com", "device.driver == 'gpu.nvida.com'"),
        device_class(selector=f"{ATTRIBUTES}.typ == 'gpu' || {ATTRIBUTES}.tpye == 'gpu'"),
    ],
)
def test_a_mistake_is_refused_in_the_words_of_validate(deny, content):
    sentences = {f"{each.sentence} {each.fix}".strip() for each in errors_in(content)}

    assert sentences
    assert deny.dry_run(content).refusal == " ".join(sorted(sentences))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (configured(mps_options(maxThreadPercentage=0)), "Use a number from 1 to 100."),
        (configured(mps(memory="512m")), "Write it like 10Gi or 512Mi."),
        (configured(gpu_config(kind=["GpuConfig"])), "Use one of: GpuConfig,"),
        (claim(asking(amounts={"compute": 101})), "must be at most 100."),
        (claim(asking(amounts={"compute": -1})), "less than the least allowed"),
        (claim(asking(amounts={"gpu.nvidia.io/memory": "4Gi"})), f"Did you mean {DRIVER}?"),
        (configured(*[mps(101)] * 6), "There is more: run dra-driver validate."),
    ],
)
def test_a_mistake_is_refused_in_other_words(deny, content, advice):
    assert_agreement(deny, content)
    assert advice in deny.dry_run(content).refusal


@pytest.mark.parametrize(
    "content",
    [
        *(configured(each) for each in (None, "text", [mps()], 1)),
        configured(mps(), driver="nvidia.com/gpu"),
        claim(asking(), config=[config(mps())[0] | {"requests": ["gpus"]}]),
        of_kind("ResourceClaim", {"device": {}}),
    ],
)
def test_the_api_server_itself_refuses_the_rest_of_what_validate_does(deny, content):
    verdict = deny.dry_run(content)

    assert errors_in(content)
    assert verdict.refusal
    assert not verdict.is_by_policy


def test_good_objects_pass_both(deny):
    examples = REPOSITORY.glob("deployments/examples/*.yaml")
    shipped = [each for file in examples for each in yaml.safe_load_all(file.read_text())]
    for name in ("slices", "placement"):
        shipped += render(f"--set-file=config={REPOSITORY}/deployments/examples/config/{name}.yaml")
    admins = deny.api.new_namespace({"resource.kubernetes.io/admin-access": "true"})
    selector = f"{ATTRIBUTES}.exists(k, k == 'a') || has({ATTRIBUTES}.other)"
    for content in (
        *(each for each in shipped if each["apiVersion"] == "resource.k8s.io/v1"),
        of_kind("ResourceClaim", {}),
        of_kind("ResourceClaimTemplate", {"spec": {}}),
        device_class(),
        configured(gpu_config(sharing=None), time_slicing(None), mps(0, 1.5e9, {"0": " 1Gi "})),
        configured(mps(memory="1Ti"), mps_options(shmSize="2Ti"), mig(strategy="TimeSlicing")),
        claim(asking(amounts={"memory": 0, f"{DRIVER}/compute": 100, "memorySlice3": 1})),
        claim(asking(selector=selector), constraints=[{"matchAttribute": "example.com/numa"}]),
    ):
        content["metadata"].pop("namespace", None)
        assert (errors_in(content), deny.dry_run(content, admins).refusal) == ([], "")


VALUES = [
    *(None, True, -1, 0, 1, 100, 101, 2.5, 1e30, 1 << 20, (1 << 20) - 1, [], [1], {}, {"x": 1}),
    *("", "1", "1Mi", "1023Ki", "1048576Mi", "1048577Mi", ".5Gi", "5.Gi", "+1G", "1e9", "9Ei"),
    *("1K", "Gi", "MPS", "TimeSlicing", "Long", "GpuConfig", "dra-driver/v1", "\u0661Gi"),
]


@pytest.mark.parametrize(
    "rule", [rule for rule in generator.rules()["tables"]["types"] if "." in rule]
)
def test_both_judge_any_value_of_each_field_alike(deny, rule):
    kind, *parents, name = rule.split(".")
    for value in VALUES:
        good = mps_options() if kind == "MpsOptions" else gpu_config(kind=kind)
        if parents:
            good["sharing"] = {"strategy": "TimeSlicing" if "timeSlicing" in rule else "MPS"}
        holder = good
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[name] = value
        refusal, errors = deny.dry_run(configured(good)).refusal, errors_in(configured(good))
        assert refusal.startswith("spec.") if errors else not refusal, (good, errors)


def test_both_take_the_same_slips_for_the_drivers_name(deny):
    slips = random.Random(1)
    for _ in range(60):
        name = list(DRIVER)
        for _ in range(slips.randint(1, 3)):
            at = slips.randrange(1, len(name) - 1)
            name[at : at + slips.randint(0, 1)] = slips.choice(["", "x", "y", "z"])
        if not re.search(r"\.\.|^\.", driver := "".join(name)):
            assert_agreement(deny, configured(mps(), driver=driver))


@pytest.mark.parametrize(
    "content",
    [
        claim(asking(VGPU), config=config(mps(), driver=VGPU)),
        claim(asking(), asking(VGPU), config=config(mps(), driver=VGPU)),
        claim(asking(), asking("mine"), config=config(gpu_config(apiVersion="x/v1"), driver=DPU)),
        device_class(config=config(mps(), driver=VGPU)),
        claim(asking(), asking(DPU, {"Memory": 1}, f"device.driver == '{DPU}'")),
        claim(asking(DPU), constraints=[{"matchAttribute": f"{DPU}/index"}]),
        claim(asking("nic.example.com", {"memory": 3000})),
        device_class(DPU, f"device.driver == '{DPU}'"),
    ],
)
def test_what_may_be_another_drivers_is_left_to_validate(deny, content):
    assert errors_in(content)
    assert deny.dry_run(content) == ("", "", False)


FORK = config(MISSPELT, {"kind": 1}, {}, driver="gpu.example.com")


@pytest.mark.parametrize(
    "content",
    [
        claim(asking(DPU), config=config(gpu_config(apiVersion="x/v1"), driver=DPU)),
        claim(asking(), config=config(gpu_config(kind="Channel"), driver="imex.nvidia.com")),
        claim(asking(), config=config(gpu_config(apiVersion="x/v1"), driver="example.com")),
        claim([asking(), asking("mine")], config=FORK),
        claim(config=FORK),
        device_class(config=FORK),
        device_class(selector=f"device.driver != '{DRIVER}'", config=FORK),
        device_class(selector=f"true // {ONLY_OURS}", config=FORK),
        device_class(selector=f"{ONLY_OURS} || device.driver == 'gpu.example.com'", config=FORK),
        claim(asking("mine", selector="device.attributes['nic.nvidia.com'].index == 1")),
    ],
)
def test_what_is_another_drivers_passes_both(deny, content):
    assert (errors_in(content), deny.dry_run(content).refusal) == ([], "")


@pytest.mark.parametrize(
    "selector",
    [
        f"true // {ATTRIBUTES}.indx == quantity('8GB') || device.driver == 'gpu.nvida.com'",
        f"!has({ATTRIBUTES}.indx) || {ATTRIBUTES}.indx == 1",
        f"!('indx' in {ATTRIBUTES}) || {ATTRIBUTES}['indx'] == 1",
        f"!{ATTRIBUTES}.?indx.hasValue() || {ATTRIBUTES}.indx == 1",
        "!has(device.attributes['nvidia.com'].index)",
        "device.attributes['gpu.nvida.com'].?index.orValue(1) == 1",
        "device.attributes['gpu.nvida.com'][?'index'].orValue(1) == 1",
        f"{ONLY_OURS} || device.driver == 'mig.nvidia.com'",
    ],
)
def test_a_wrong_name_that_does_no_harm_passes_both(deny, selector):
    content = claim(asking(selector=selector))

    assert (errors_in(content), deny.dry_run(content).refusal) == ([], "")


def many(count, value, prefix=""):
    return {f"{prefix}{number}": value for number in range(count)}


def test_the_largest_objects_stay_within_the_cost_limits(deny):
    def everywhere(count, **request):
        return claim(*[[asking(**request)] * 8] * count)

    crowded = mps(per_device=many(32, "1 GB"), **many(31, 1))
    crowded["sharing"] |= {"timeSlicingConfig": many(32, 1)} | many(29, 1)
    odd_names = " || ".join(f"has({ATTRIBUTES}.architectur{n:03})" for n in range(150))
    for content, message in (
        (configured(*[crowded | many(29, 1)] * 32), "There is more"),
        (configured(*[mps(per_device=many(32, "1Gi"))] * 32), ""),
        (configured(*[gpu_config(**many(1000, 1))] * 32), "has unknown fields"),
        (configured(*[gpu_config(**{"x" * 10000: 1})] * 32), "is an unknown field"),
        (configured(*[mps(memory="1" * 10000)] * 32), "not a quantity"),
        (configured(*[mps(per_device=many(600, "1Gi"))] * 32), ""),
        (everywhere(32, selector=f"'{'x' * 4000}' == ''", amounts=many(40, 1, "memorySlice")), ""),
        (everywhere(32, amounts=many(4, 1, "vram")), "is not a capacity"),
        (claim(*[asking(selector=odd_names)] * 3), ""),
    ):
        refusal = deny.dry_run(content).refusal
        assert message in refusal if message else not refusal


def test_parts_that_are_too_large_are_left_to_validate_and_the_rest_is_checked(deny):
    selector = f"{ATTRIBUTES}.indx == 1 || '{'x' * 200}' == ''"
    for content in (
        configured(*[mps(per_device=many(33, "1GB")), gpu_config(sharing=None)] * 16),
        claim(*[[asking(amounts=many(5, 1, "vram"))] * 8] * 32),
        claim(*[[asking(selector=selector)] * 8] * 32),
    ):
        assert errors_in(content)
        assert deny.dry_run(content).refusal == ""
        content["spec"]["devices"]["config"] = config(MISSPELT)
        assert "unknown field" in deny.dry_run(content).refusal


@pytest.mark.parametrize("version", OLD_VERSIONS)
def test_older_api_versions_are_checked(deny, version):
    content = claim(asking(amounts={"memroy": "1Gi"}), config=config(MISSPELT))
    content["apiVersion"] = f"resource.k8s.io/{version}"
    if version == "v1beta1":
        (request,) = content["spec"]["devices"]["requests"]
        request |= request.pop("exactly")

    refusal = deny.dry_run(content).refusal

    assert "Did you mean memory?" in refusal
    assert "Did you mean defaultActiveThreadPercentage?" in refusal


@pytest.mark.parametrize(
    "content",
    [
        configured(MISSPELT),
        template_of(configured(MISSPELT)),
        device_class(config=config(MISSPELT)),
    ],
)
def test_an_old_bad_object_can_be_changed_and_deleted(deny, content):
    content, api = copy.deepcopy(content), deny.api
    content["metadata"] = {"name": "old", "finalizers": ["example.com/hold"]}
    old = f"{deny.path(content)}/old"
    assert api.call("POST", deny.path(content), content).refusal == ""

    assert api.call("PATCH", old, {"metadata": {"labels": deny.labels}}).refusal == ""
    if content["kind"] == "DeviceClass":
        assert api.call("PATCH", old, {"spec": {"config": config(mps(101))}}).is_by_policy
    assert api.call("DELETE", old).refusal == ""
    assert api.call("PATCH", old, {"metadata": {"finalizers": None}}).refusal == ""
    assert "not found" in api.call("GET", old).refusal


def test_by_default_a_mistake_is_only_a_warning_and_shows_no_control_character(warn):
    verdict = warn.dry_run(configured(gpu_config(**{"shar\x1b[2J\n\u00efng": {}})))

    assert verdict.refusal == ""
    assert 'parameters["shar?[2J\\n?ng"] is an unknown field.' in verdict.warning
    assert warn.dry_run(configured(mps())) == ("", "", False)


def policies(*values):
    rendered = render(*values)
    bindings = every("ValidatingAdmissionPolicyBinding", rendered)
    actions = {each["spec"]["policyName"]: each["spec"]["validationActions"] for each in bindings}
    return {
        name.removeprefix("dra-driver-"): (*actions[name], each["spec"]["failurePolicy"])
        for each in every("ValidatingAdmissionPolicy", rendered)
        if "-own-" not in (name := each["metadata"]["name"])
    }


def test_only_a_cap_that_denies_fails_closed():
    assert policies("--set=admission.maxShare=4Gi") == {
        "mistakes": ("Warn", "Ignore"),
        "max-share": ("Warn", "Ignore"),
    }
    assert policies("--set=admission.maxShare=4Gi,admission.action=Deny") == {
        "mistakes": ("Deny", "Ignore"),
        "max-share": ("Deny", "Fail"),
    }


def test_the_values_of_the_first_release_warn():
    assert policies("--set=admission=null") == {"mistakes": ("Warn", "Ignore")}


def test_off_installs_nothing_also_where_yaml_reads_it_as_false(tmp_path):
    (tmp_path / "values.yaml").write_text("admission:\n  action: Off\n  maxShare: 4Gi\n")

    assert policies(f"--values={tmp_path}/values.yaml") == {}
    assert policies("--set=admission.action=Off") == {}


@pytest.mark.parametrize("value", ["action=deny", "action=true", "maxShare=4GB", "maxShare=4096"])
def test_a_bad_value_is_refused_by_name(value):
    result = tool("helm", "template", CHART, f"--set=admission.{value}")

    assert value.partition("=")[0] in result.stderr
