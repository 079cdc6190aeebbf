"""admission.maxShare in a real API server, and the ways around it."""

import json

import pytest

from tests.harness.admission import asking, claim, template_of
from tests.harness.configs import DRIVER
from tests.harness.sharing import node_config
from tests.harness.waiting import eventually

pytestmark = pytest.mark.root

SMALL, MIXED, HALF = (f"{name}.{DRIVER}" for name in ("small", "mixed", "half"))
PROFILES = node_config(
    {"name": "small", "size": "2Gi", "select": {"indexes": [0]}, "keepTogether": 3},
    {"name": "mixed", "size": "3Gi", "select": {"indexes": [1]}},
    {"name": "mixed", "size": "1Gi", "select": {"indexes": [2]}},
    {"name": "half", "count": 2, "select": {"indexes": [3]}},
    {"sizes": [{"name": "cut-1gb", "size": "1Gi"}, {"name": "cut-5gb", "size": "5Gi"}]},
)
CAP = "--set=admission.action=Deny,admission.maxShare=4Gi"


def memory(amount, device_class=DRIVER, name="memory", **fields):
    return asking(device_class, {name: amount}, **fields)


@pytest.fixture(scope="module")
def slices(admission):
    config = f"--set-json=config={json.dumps(PROFILES)}"
    mixed = "--set=migStrategy=mixed"
    return admission.install("max-share", CAP, config, mixed, caught=claim(memory("5Gi")))


@pytest.fixture(scope="module")
def any_size(admission):
    profiles = node_config({"name": "small", "size": "2Gi", "select": {"indexes": [0]}})
    values = (CAP, "--set=consumableShares=memory", f"--set-json=config={json.dumps(profiles)}")
    return admission.install("max-share", *values, caught=claim(memory("5Gi")))


@pytest.mark.parametrize(
    ("requests", "mib"),
    [
        ([memory("4097Mi")], 4097),
        ([memory("5Gi", "mig.nvidia.com")], 5120),
        ([memory("5Gi", "mine", f"{DRIVER}/memory")], 5120),
        ([asking(amounts={"memory": "1Gi", f"{DRIVER}/memory": "5Gi"})], 5120),
        ([memory("3Gi", count=2)], 6144),
        ([memory("3Gi"), memory("3Gi")], 6144),
        ([memory("5Gi"), memory("-3Gi")], 5120),
        ([[memory("1Gi"), memory("5Gi")]], 5120),
        ([memory("1Gi", allocationMode="All")], 32768),
        ([asking(SMALL, count=3)], 6144),
        ([memory("1Mi", SMALL, count=3)], 6144),
        ([asking(SMALL, count=2), memory("1Gi")], 5120),
        ([asking(SMALL, allocationMode="All")], 65536),
        ([asking(f"small.x3.{DRIVER}")], 6144),
        ([asking(f"cut-5gb.{DRIVER}")], 5120),
        ([asking(MIXED, count=2)], 6144),
        ([asking(f"any.{DRIVER}", count=10)], 61440),
        ([memory("1Mi", f"any.{DRIVER}")], 6144),
        ([memory("7Gi", f"any.{DRIVER}")], 7168),
        ([[asking(SMALL)] * 8] * 32, 65536),
    ],
)
def test_a_claim_over_the_cap_is_refused_with_its_total(slices, requests, mib):
    for content in (claim(*requests), template_of(claim(*requests))):
        refusal = slices.dry_run(content).refusal
        assert f"devices.requests ask for up to {mib}Mi of GPU memory" in refusal
        assert "at most 4Gi" in refusal


@pytest.mark.parametrize(("name", "is_refused"), [("gpu", True), ("other", False)])
def test_the_class_of_mig_strategy_single_counts_as_what_has_nvidia_com_gpu(
    admission, name, is_refused
):
    config = f"--set-json=config={json.dumps(node_config({'name': name, 'size': '5Gi'}))}"
    values = CAP, config, "--set=migStrategy=single"
    policy = admission.install("max-share", *values, caught=claim(memory("5Gi")))

    assert bool(policy.dry_run(claim(asking(f"single.mig.{DRIVER}"))).refusal) == is_refused


def test_an_amount_too_large_to_count_is_refused(slices):
    assert slices.dry_run(claim(memory("1e90", count=2**62))).is_by_policy


@pytest.mark.parametrize(
    "requests",
    [
        [],
        [memory("4Gi")],
        [asking(SMALL, count=2)],
        [[asking(SMALL, count=2), memory("4Gi")]],
        [asking(count=8)],
        [asking("mig.nvidia.com"), asking(f"vfio.{DRIVER}")],
        [asking(f"small.x2.{DRIVER}")],
        [asking(HALF)],
        [asking(f"mig-1g.10gb.{DRIVER}", count=7)],
        [memory("1Ti", "nic.example.com")],
        [[asking("nic.example.com", {f"lane{n}": 1 for n in range(50)})] * 8] * 32,
    ],
)
def test_smaller_shares_whole_gpus_and_other_drivers_pass(slices, requests):
    assert slices.dry_run(claim(*requests)).refusal == ""


@pytest.mark.parametrize(
    "request_",
    [
        asking(),
        asking("mig.nvidia.com"),
        asking("team.gpu.nvidia.com"),
        asking(amounts={"compute": 10}),
        [memory("1Gi"), asking()],
    ],
)
def test_with_any_size_on_offer_a_request_must_name_its_memory(any_size, request_):
    assert (
        "Set capacity.requests.memory to at most 4Gi" in any_size.dry_run(claim(request_)).refusal
    )


def test_with_any_size_on_offer_admins_and_other_drivers_need_no_amount(any_size):
    admins = any_size.api.new_namespace({"resource.kubernetes.io/admin-access": "true"})
    everything = asking(allocationMode="All", adminAccess=True)

    for request in (memory("4Gi"), asking("nic.example.com"), everything):
        assert any_size.dry_run(claim(request), admins).refusal == ""


def test_a_namespaces_label_replaces_the_cap(any_size):
    def refusal(label, request):
        namespace = any_size.api.new_namespace({"dra-driver/max-share": label})
        eventually(lambda: not any_size.dry_run(claim(), namespace).refusal)
        return any_size.dry_run(claim(request), namespace).refusal

    assert refusal("16Gi", memory("16Gi")) == ""
    assert "at most 1Gi" in refusal("1Gi", memory("2Gi"))
    assert refusal("unlimited", asking()) == ""
    assert 'is "16GB". Ask the operator' in refusal("16GB", memory("1Gi"))
    assert refusal("16GB", asking("nic.example.com")) == ""
