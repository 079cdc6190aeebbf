"""Who makes room where MIG devices are made on demand, so that it matters where a pod lies."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_driver.scheduling import preemption
from dra_driver.scheduling.preemption import NotPossible
from tests.harness.clusters import ON_ONE_GPU, victims
from tests.harness.mig_offers import PLACEMENTS, PLACES, SEVEN, apart, ask_for, at, filled, placed


def asking(world, *profiles, **more):
    ask_for(world, *profiles, **more)
    return victims(world)


def test_on_full_nodes_a_3g_takes_the_half_with_three_pods_and_the_lowest_priorities(monkeypatch):
    monkeypatch.setattr(preemption, "_MAX_SETS", 2)
    world = filled(*[SEVEN] * 4, nodes="ab")
    for name, pod in world.pods.items():
        pod["spec"]["priority"] = 1 if name.startswith("b2") else 2

    assert asking(world, "3g") == {f"b2:1g@{start}" for start in (4, 5, 6)}
    assert asking(world, "whole") == {f"b2:{place}" for place in SEVEN}


def test_of_too_many_sets_for_two_devices_those_that_were_found_are_tried(monkeypatch):
    monkeypatch.setattr(preemption, "_MAX_SETS", 1)
    monkeypatch.setattr(preemption, "_few", lambda _: None)

    assert len(asking(filled(*[SEVEN] * 6), "3g", count=2)) == 6


def test_a_pod_that_must_stay_or_a_budget_rules_out_the_placements_over_it():
    world = filled(SEVEN)
    world.pods["a0:1g@5"]["spec"]["priority"] = 100
    assert asking(world, "3g") == {f"a0:1g@{start}" for start in range(4)}
    with pytest.raises(NotPossible, match="would not fit"):
        asking(world, "whole")
    world.budget(0, "a0:1g@0")
    with pytest.raises(NotPossible, match="budgets"):
        asking(world, "3g")


def test_a_whole_gpu_makes_room_for_mig_devices_and_an_engine_for_its_one_user():
    world = filled(["me@0"], [])
    world.running("whole", "a", "gpu-1", priority=1)

    assert asking(world, "me") == {"a0:me@0"}
    assert asking(world, "3g", count=2, constraints=ON_ONE_GPU) == {"a0:me@0"}
    assert asking(world, "3g", count=3) == {"whole"}


def test_a_device_that_is_published_only_while_it_is_held_is_not_worth_freeing():
    world = filled(["4g@0"], ["4g@0"])
    world.pods["a1:4g@0"]["spec"]["priority"] = 1
    assert asking(world, "4g") == {"a0:4g@0"}

    spec = world.slices["a-0"]["spec"]  # As for a cordon, without the gate DRADeviceTaints.
    spec["devices"] = [
        d for d in spec["devices"] if d["name"] == at("4g@0") or "gpu-1" in d["name"]
    ]

    assert asking(world, "4g") == {"a1:4g@0"}


def test_a_pod_that_frees_only_cpu_goes_with_those_in_the_way():
    world = filled(SEVEN)
    world.running("hungry", "a", cpu="8")

    assert asking(world, "3g", cpu="1") == {"hungry", "a0:1g@4", "a0:1g@5", "a0:1g@6"}


def test_with_too_many_sets_the_small_pods_are_spared(monkeypatch):
    monkeypatch.setattr(preemption, "_fewest", lambda _: None)

    assert asking(filled(["3g@4", *SEVEN[:4]]), "1g", count=3) == {"a0:3g@4"}


ARRIVALS = st.lists(st.sampled_from(list(PLACES)), min_size=4, max_size=14).map(placed)


@settings(max_examples=40)
@given(
    gpus=st.tuples(ARRIVALS, ARRIVALS),
    wanted=st.lists(st.sampled_from(list(PLACEMENTS)), min_size=1, max_size=2),
)
def test_no_smaller_set_would_do(gpus, wanted):
    def in_the_way(picks):
        held = ((gpu, place, own) for gpu, own in picks for place in gpus[gpu])
        return {f"a{gpu}:{place}" for gpu, place, own in held if not apart([place, own])}

    options = ([(g, p) for g in (0, 1) for p in PLACES if p.startswith(each)] for each in wanted)
    enough = [
        in_the_way(picks)
        for picks in itertools.product(*options)
        if all(apart([place for gpu, place in picks if gpu == each]) for each in (0, 1))
    ]

    chosen = asking(filled(*gpus), *wanted) or set()

    assert chosen in enough
    assert len(chosen) == min(map(len, enough))
