"""`why` for MIG devices that are made on demand, and where there are none."""

import dataclasses

import msgspec
import pytest

from dra_driver.cluster import devices
from dra_driver.cluster.resource_slices import Offer, arrange
from dra_driver.scheduling import pools
from dra_driver.scheduling.resources import DeviceClass
from tests.cli.kubectl_gpu.test_why_decides import XID, cordoned, event, facts, limited, told
from tests.harness.configs import DRIVER
from tests.harness.kubectl_gpu import a100
from tests.harness.mig_offers import SEVEN, at, of_profile, on_demand
from tests.harness.offers import (
    ATTRIBUTES,
    CLASSES,
    holding,
    request,
    resource_slice,
    selectors,
    wanting,
)

SAME_GPU = {"matchAttribute": f"{DRIVER}/parentUUID"}


def mig(short, **fields):
    return request("mig", name=short, selectors=of_profile(short), **fields)


def seen(wanted, *offers, held=(), apart=True, classes=None, **more):
    """One node, by default with one GPU. The claim of `held[N]` is `team/other-N`."""
    contents = arrange(offers or [on_demand()], counters_apart=apart)
    slices = [
        resource_slice(**{"devices": []} | each, name=str(number), of=len(contents))
        for number, each in enumerate(contents)
    ]
    given = facts(wanted, {"node1": []}, holding(*held), **more)
    changed = {"pools": pools.by_node(slices), "classes": CLASSES | (classes or {})}
    return dataclasses.replace(given, cluster=dataclasses.replace(given.cluster, **changed))


def classes_for(*profiles):
    """As the chart makes them for migStrategy=mixed."""

    def one(profile):
        test = f"device.driver == '{DRIVER}' && {ATTRIBUTES}.type == 'mig'"
        spec = {
            "selectors": selectors(f"{test} && {ATTRIBUTES}.profile == '{profile}'"),
            "extendedResourceName": f"nvidia.com/mig-{profile}",
        }
        return msgspec.convert({"metadata": {"name": profile}, "spec": spec}, DeviceClass)

    return {profile: one(profile) for profile in profiles}


@pytest.mark.parametrize("apart", [False, True], ids=["1.34", "1.35"])
def test_free_memory_in_the_wrong_places_is_fragments_and_the_fewest_claims_are_named(apart):
    held = [at("1g@0"), at("1g@5"), at("1g@2"), at("4g@0", 1), at("1g@4", 1), at("1g@6", 1)]
    offers = on_demand(0), on_demand(1)

    given = seen(wanting(mig("3g")), *offers, held=held, apart=apart)

    told(given, "Fragmented", "39.5Gi for 3g.40gb", f"this claim: team/other-1 ({at('1g@5')}).")


def test_what_is_left_beside_seven_small_devices_or_a_taken_engine_is_no_fragment():
    told(seen(wanting(mig("1g")), held=map(at, SEVEN)), "AllTaken", "this claim", "team (7)")
    told(seen(wanting(mig("1gx2")), held=map(at, SEVEN[1:])), "AllTaken")
    given = seen(wanting(mig("me")), held=[at("1g@0"), at("me@3")])
    told(given, "AllTaken", f"this claim: team/other-1 ({at('me@3')}).")


def test_a_whole_gpu_behind_mig_devices_and_the_reverse():
    held, offers = [at("1g@0"), at("2g@4"), at("3g@4", 1)], (on_demand(0), on_demand(1))
    whole = wanting(request())

    told(seen(whole, held=held[:2]), "AllTaken", "team (2)", "these claims", *held[:2])
    told(seen(whole, *offers, held=held), "Fragmented", "a whole GPU", "this claim: team/other-2")
    told(seen(wanting(mig("1g")), held=["gpu-0"]), "AllTaken", "team/other-0 (gpu-0)")
    given = seen(wanting(mig("4g")), *offers, held=["gpu-0", at("1g@0", 1)])
    told(given, "Fragmented", "this claim: team/other-1")


def test_devices_that_must_share_a_gpu_are_counted_without_their_overlaps():
    offers = on_demand(0), on_demand(1)
    held = [at("4g@0"), at("4g@0", 1), at("1g@4", 1)]

    given = seen(wanting(mig("1g", count=4), **SAME_GPU), *offers, held=held)

    told(given, "Fragmented", "5 are free, but at most 3 on one GPU", "this claim")
    told(seen(wanting(mig("me", count=3)), *offers), "TooLarge", "more than 2")
    told(seen(wanting(request("mig", count=15)), *offers), "TooLarge", "more than 14")
    told(seen(wanting(mig("4g"), mig("7g"), **SAME_GPU), *offers), "TooLarge", "constraint")


def test_a_constraint_that_the_scheduler_stumbles_over_is_named_with_a_way_around():
    def asking(**constraint):
        wanted = wanting(mig("3g"), mig("4g"), **constraint)
        return seen(wanted, on_demand(0), on_demand(1), held=[at("1g@0")])

    told(asking(**SAME_GPU), "Unknown", "Under a constraint", "a selector in each request")
    assert "constraint" not in told(asking(), "Unknown").what


def test_a_profile_that_no_gpu_has_is_answered_with_those_that_they_have():
    lacking = request("mig", selectors=selectors(f"{ATTRIBUTES}.profile == '1g.5gb'"))
    classes = classes_for("1g.5gb", "1g.10gb")

    cause = told(seen(wanting(lacking)), "SelectorMatchesNothing", '"1g.10gb"', '"7g.80gb"')
    assert "DynamicMIG" not in cause.what
    given = seen(None, spec=limited("nvidia.com/mig-1g.5gb"), classes=classes)
    told(given, "ClassHasNoDevices", "profiles are 1g.10gb", "7g.80gb")
    given = seen(wanting(mig("7g")), on_demand(by_hand="1g@0"))
    told(given, "SelectorMatchesNothing", "nothing that overlaps them is published")


def test_a_selector_on_uuid_is_told_that_these_devices_have_none():
    by_uuid = request("mig", selectors=selectors(f"{ATTRIBUTES}.uuid == 'MIG-1'"))

    told(seen(wanting(by_uuid)), "SelectorFails", "has no uuid", "parentUUID")


def test_no_mig_device_at_all_is_explained_by_the_kind_of_gpu():
    def asking(capability, **more):
        card = dataclasses.replace(a100(0), compute_capability=capability)
        return seen(wanting(request("mig")), Offer(devices.describe(card)), **more)

    gate = [event("PartitionableDevicesOff", "No counters.", "node1")]
    by_hand = Offer(on_demand(by_hand="7g@0").devices)

    told(asking((9, 0)), "ClassHasNoDevices", "featureGates.DynamicMIG=true")
    told(asking((8, 0)), "ClassHasNoDevices", "A100-SXM4-40GB", "MIG mode is off")
    assert "DynamicMIG" not in told(asking((8, 6)), "ClassHasNoDevices").what
    told(asking((9, 0), node_events=gate), "FeatureGateOff", "DRAPartitionableDevices", "No count")
    told(seen(wanting(mig("1g")), by_hand), "SelectorMatchesNothing", "DynamicMIG")


@pytest.mark.parametrize(
    ("profile", "served", "words"),
    [
        ("1g.10gb", [], "migStrategy=mixed"),
        ("1g.10gb.me", ["1g.10gb"], "1g.10gb+me added to the Helm value migProfiles"),
        ("1g.11gb", ["1g.12gb", "1g.10gb"], "Did you mean nvidia.com/mig-1g.10gb?"),
    ],
)
def test_a_mig_resource_without_a_class(profile, served, words):
    given = seen(None, spec=limited(f"nvidia.com/mig-{profile}"), classes=classes_for(*served))

    told(given, "NoSuchResource", words)


def test_a_taint_is_the_devices_unless_all_of_the_gpu_has_it():
    def asking(short, taints, held=()):
        offer = on_demand()
        tainted = [each | {"taints": taints(each["name"])} for each in offer.devices]
        return seen(wanting(mig(short)), Offer(tainted, offer.counter_sets), held=held)

    def xid(name):
        return XID if name.endswith("-0") else []

    def cordon(name):
        return [{"key": f"{DRIVER}/cordoned", "effect": "NoSchedule"}, *xid(name)]

    told(asking("4g", xid), "GPUUnhealthy", f"{at('4g@0')} of node1", "xid=79")
    told(asking("3g", xid, [at("1g@5")]), "GPUUnhealthy", at("3g@0"))
    told(asking("3g", cordon), "GPUCordoned", "kubectl gpu uncordon node1 gpu-0")


def test_a_withdrawn_gpu_stands_in_with_its_overlaps():
    def asking(held):
        held = [at("7g@0", 1), *held]
        return seen(wanting(mig("4g")), on_demand(1), held=held, **cordoned("gpu-0"))

    told(asking([at("3g@4")]), "GPUCordoned", "like gpu-1")
    told(asking([at("1g@0")]), "AllTaken", "Withdrawn, and so not counted")
