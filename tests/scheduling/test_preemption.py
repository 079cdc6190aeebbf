"""Who is chosen to make room."""

import itertools
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.scheduling import preemption
from dra_driver.scheduling.holds import KEY
from dra_driver.scheduling.objects import Metadata, Taint
from dra_driver.scheduling.preemption import NotPossible
from dra_driver.scheduling.resources import DeviceTaintRule, TaintRuleSpec, TaintSelector
from tests.harness.clusters import NOW, ON_ONE_GPU, World, device, victims

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@pytest.fixture
def world():
    """Two full nodes."""
    world = World()
    for node in ("a", "b"):
        world.node(node)
    world.running("old", "a", (0, 0), priority=1, age=100)
    world.running("young", "a", (0, 1), priority=1, age=5)
    world.running("middle", "b", (0, 0), priority=50)
    world.running("equal", "b", (0, 1), priority=100)
    return world


def test_the_youngest_of_the_lowest_priority_goes(world):
    world.pending()
    assert victims(world) == {"young"}


def test_limits_count_like_a_claim_unless_a_device_plugin_serves_them(world):
    world.pending(count=0)["spec"]["containers"][0]["resources"]["requests"] = {
        "nvidia.com/slice": "1"
    }
    assert victims(world) == {"young"}
    world.nodes["a"]["status"]["allocatable"]["nvidia.com/slice"] = "0"
    assert victims(world) == {"middle"}
    world.nodes["a"]["status"]["nodeInfo"] = {"kubeletVersion": "v1.35.0"}
    assert victims(world) == {"young"}


def test_among_equals_a_finished_pod_goes_first_and_one_that_could_come_back_last(world):
    world.pending()
    world.pods["young"]["spec"]["tolerations"] = [{"operator": "Exists"}]
    assert victims(world) == {"old"}
    status = {"phase": "Succeeded", "extendedResourceClaimStatus": {"resourceClaimName": "middle"}}
    world.pods["middle"]["status"] |= status
    assert victims(world) == {"middle"}


def test_the_controller_spares_itself(world):
    world.pending()
    assert victims(world, spared=["young"]) == {"old"}


def test_a_neighbours_absurd_quantity_stops_nothing(world):
    world.pods["old"]["spec"]["containers"][0]["resources"]["requests"]["a.io/b"] = "1e102"
    world.pending()
    assert victims(world) == {"young"}


def test_nobody_goes_for_a_config_that_the_node_would_refuse(world):
    world.pending()
    config = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
    opaque = {"driver": "gpu.nvidia.com", "parameters": config}
    world.claims["urgent"]["spec"]["devices"]["config"] = [{"opaque": opaque}]
    assert victims(world) == {"young"}
    config["sharng"] = {}
    with pytest.raises(NotPossible, match="config"):
        victims(world)


def test_a_pooled_request_is_given_room_on_one_gpu():
    world = World()
    world.node("a", gpus=2)
    for age, slot in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)]):
        world.running(str(age), "a", slot, age=age)
    world.pending(count=2)
    assert victims(world) == {"0", "1"}
    for each in world.slices["a"]["spec"]["devices"]:
        each["attributes"]["sharing"] = {"string": "Pooled"}
    assert victims(world) == {"0", "2"}


def test_nobody_goes_if_the_pod_would_still_not_fit(world):
    world.pending(count=2, nodeSelector={"name": "b"})
    with pytest.raises(NotPossible, match="would not fit"):
        victims(world)
    world.pending(cpu="9")
    with pytest.raises(NotPossible, match="would not fit"):
        victims(world)


@pytest.mark.parametrize(
    "spec", [{"unschedulable": True}, {"taints": [{"key": "k", "effect": "NoSchedule"}]}]
)
def test_a_node_that_the_pod_may_not_use_is_left_alone(world, spec):
    world.nodes["a"]["spec"] = spec
    world.pending()
    assert victims(world) == {"middle"}
    world.pending(tolerations=[{"operator": "Exists"}])
    assert victims(world) == {"young"}


def test_a_node_that_is_held_for_another_pod_is_waited_for(world):
    hold = '{"pod": "other", "victims": [], "until": "2030-01-01T00:00:00Z"}'
    world.nodes["a"]["metadata"]["annotations"] = {KEY: hold}
    world.nodes["a"]["spec"]["taints"] = [{"key": KEY, "value": "other", "effect": "NoSchedule"}]
    world.pending(nodeSelector={"name": "a"})
    assert victims(world) is None


def test_a_device_that_a_rule_taints_is_not_worth_freeing(world):
    world.pending()
    spec = TaintRuleSpec(Taint("k", "NoSchedule"), TaintSelector(pool="a", device=device(0, 1)))
    assert victims(world, [DeviceTaintRule(Metadata("rule"), spec)]) == {"old"}


def test_budgets_are_kept(world):
    world.pending()
    world.budget(0, "young")
    assert victims(world) == {"old"}
    world.budgets.clear()
    world.budget(1, "young", "old")
    world.pending(count=2)
    with pytest.raises(NotPossible, match="budgets"):
        victims(world)


def test_a_pod_on_its_way_out_is_waited_for_but_not_for_ever(world):
    world.pending()
    world.pods["middle"]["metadata"]["deletionTimestamp"] = NOW
    assert victims(world) is None
    world.pods["middle"]["metadata"]["deletionTimestamp"] = NOW - timedelta(minutes=2)
    assert victims(world) == {"young"}
    del world.pods["middle"]  # Its claim is not freed yet.
    assert victims(world) is None


def test_a_pod_that_is_being_bound_takes_nothing_more(world):
    world.pending()
    world.claims["equal"]["status"]["reservedFor"][0]["uid"] = "urgent"
    assert victims(world) is None


def test_a_shared_claim_is_freed_only_with_all_its_pods(world):
    world.pending(nodeSelector={"name": "b"})
    world.running("friend", "b")
    users = world.claims["middle"]["status"]["reservedFor"]
    users.append({"resource": "pods", "name": "friend", "uid": "friend"})
    assert victims(world) == {"middle", "friend"}
    world.pods["friend"]["metadata"]["ownerReferences"][0]["kind"] = "DaemonSet"
    with pytest.raises(NotPossible):
        victims(world)


def test_the_victim_frees_cpu_too_if_that_is_short(world):
    world.running("old", "a", (0, 0), priority=1, age=100, cpu="7500m")
    world.pending(cpu="1")
    assert victims(world) == {"old"}


@pytest.mark.parametrize(
    "spec",
    [
        {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]},
        {"affinity": {"podAntiAffinity": {REQUIRED: [{}]}}},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]},
    ],
)
def test_rules_that_are_not_modelled_need_the_schedulers_word(world, spec):
    world.pending(verdict="0/2 nodes are available: 2 cannot allocate all claims.", **spec)
    assert victims(world) == {"young"}
    world.pending(verdict="1 cannot allocate all claims, 1 node(s) didn't match", **spec)
    with pytest.raises(NotPossible, match="volumes"):
        victims(world)


def test_room_does_not_help_a_scheduler_that_times_out(world):
    world.pending(verdict="0/2 nodes are available: 2 timed out trying to allocate devices.")
    with pytest.raises(NotPossible, match="out of time"):
        victims(world)


def test_another_pods_anti_affinity_is_such_a_rule(world):
    world.pending()
    term = {"labelSelector": {"matchLabels": {"app": "urgent"}}}
    world.pods["old"]["spec"]["affinity"] = {"podAntiAffinity": {REQUIRED: [term]}}
    with pytest.raises(NotPossible, match="other pods"):
        victims(world)


def test_a_pod_that_the_affinity_asks_for_stays(world):
    term = {"labelSelector": {"matchLabels": {"app": "young"}}}
    affinity = {"podAffinity": {REQUIRED: [term]}}
    world.pending(verdict="2 cannot allocate all claims", affinity=affinity)
    assert victims(world) == {"old"}


@pytest.mark.parametrize(
    ("part", "fields"),
    [
        ("spec", {"preemptionPolicy": "Never"}),
        ("spec", {"nodeName": "a"}),
        ("status", {"nominatedNodeName": "a"}),
        ("status", {"conditions": []}),
        ("metadata", {"deletionTimestamp": NOW}),
    ],
)
def test_which_pods_wait_for_preemption(world, part, fields):
    pod = world.pending()
    assert preemption.is_waiting(world.cluster().pod_with("urgent"))
    pod[part] |= fields
    assert not preemption.is_waiting(world.cluster().pod_with("urgent"))


def test_with_too_many_sets_one_gpu_is_emptied_no_further_than_needed(monkeypatch):
    monkeypatch.setattr(preemption, "_MAX_SETS", 2)
    world = World()
    world.node("a", gpus=4, slices=8)
    for gpu, number in itertools.product(range(4), range(8)):
        if (gpu, number) > (2, 1) or gpu < 2:
            world.running(f"{gpu}-{number}", "a", (gpu, number))
    world.pending(count=6, constraints=ON_ONE_GPU)
    assert [name[0] for name in victims(world)] == ["2"] * 4


@settings(max_examples=60)
@given(
    owners=st.lists(st.sampled_from([*range(7), None]), min_size=12, max_size=12),
    count=st.integers(1, 4),
    on_one_gpu=st.booleans(),
)
def test_no_smaller_set_would_do(owners, count, on_one_gpu):
    world = World()
    world.node("a", gpus=3, slices=4)
    slots = dict(zip(itertools.product(range(3), range(4)), owners, strict=True))
    pods = set(owners) - {None}
    for pod in pods:
        world.running(str(pod), "a", *(slot for slot in slots if slots[slot] == pod))
    world.pending(count, ON_ONE_GPU if on_one_gpu else ())

    def fits(gone):
        free = [gpu for (gpu, _), owner in slots.items() if owner is None or owner in gone]
        return max(map(free.count, range(3))) >= count if on_one_gpu else len(free) >= count

    chosen = {int(name) for name in victims(world) or ()}
    assert fits(chosen)
    assert not any(map(fits, itertools.combinations(pods, len(chosen) - 1) if chosen else ()))
