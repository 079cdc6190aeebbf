"""H100s whose MIG devices are made on demand, as their node publishes them."""

import itertools
from dataclasses import replace
from functools import cache
from pathlib import Path

from dra_driver.cluster import mig_devices
from dra_driver.cluster.resource_slices import Offer
from dra_driver.config.node_config import NodeConfig
from dra_driver.gpus.gpu import GpuInstance, MigGpu, MigInstance, Placement
from dra_driver.gpus.inventory import Hardware
from dra_driver.gpus.nvml.mig import label
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.records import Records
from hack.simulator import mig_profiles
from tests.harness.clusters import World
from tests.harness.kubectl_gpu import a100
from tests.harness.offers import ATTRIBUTES, selectors

H100 = mig_profiles.of_model(mig_profiles.H100)
SHORT = {"1g": "1g.10gb", "me": "1g.10gb+me", "1gx2": "1g.20gb", "2g": "2g.20gb"}
SHORT |= {"3g": "3g.40gb", "4g": "4g.40gb", "7g": "7g.80gb"}
SEVEN = [f"1g@{start}" for start in range(7)]
# The memory slices that each takes, and where it can start: `nvidia-smi mig -lgipp`.
PLACEMENTS = {"1g": (1, range(7)), "2g": (2, (0, 2, 4)), "3g": (4, (0, 4)), "4g": (4, (0,))}
PLACES = {
    f"{short}@{start}": set(range(start, start + size))
    for short, (size, starts) in PLACEMENTS.items()
    for start in starts
}


def uuid_of(index):
    return f"GPU-{index:08x}-0000-0000-0000-000000000000"


def at(place, index=0):
    """The name of the device at a place such as `3g@4`."""
    return f"gpu-{index}-mig-{_partition(place, index).label}"


def _partition(place, index):
    short, start = place.split("@")
    profile, start = H100[SHORT[short]], int(start)
    capacities = {
        "multiprocessors": profile.multiprocessors,
        "copyEngines": profile.copy_engines,
        "decoders": profile.decoders,
        "encoders": 0,
        "jpegEngines": profile.jpeg_engines,
        "ofaEngines": profile.ofa_engines,
    }
    name, placement = (
        label(profile.name, profile.id, start),
        Placement(profile.id, start, profile.size),
    )
    return MigInstance(
        name,
        "",
        uuid_of(index),
        profile.name,
        0,
        0,
        profile.memory_mib,
        capacities,
        placement,
        True,
    )


@cache
def on_demand(index=0, by_hand=None, has_whole=True):
    """`by_hand` is the place of an instance. Without the whole GPU it is as on Ampere."""
    whole = replace(
        a100(index),
        uuid=uuid_of(index),
        product_name="NVIDIA H100 80GB HBM3",
        compute_capability=(9, 0) if has_whole else (8, 0),
        memory_bytes=81559 << 20,
    )
    places = (f"{short}@{start}" for short, name in SHORT.items() for start in H100[name].starts)
    made = {"uuid": uuid_of(index).replace("GPU", "MIG"), "is_dynamic": False}
    theirs = [replace(_partition(by_hand, index), **made)] if by_hand else []
    gpu = MigGpu(
        whole,
        is_on=bool(by_hand) or not has_whole,
        is_pending=False,
        existing=theirs,
        possible=[_partition(place, index) for place in places],
        instances=[GpuInstance(0, each.placement, frozenset([each.uuid])) for each in theirs],
    )
    no_records = Records(Path("/none"), Path("/none"), None)
    dynamic = DynamicMig(NodeConfig("dra-driver/v1", "NodeConfig"), True, dict, no_records)
    hardware = Hardware(None, {index: gpu}, {}, None)
    published = dynamic.to_publish(hardware, dynamic.gpus(hardware)).values()
    devices = [device for each in published for device in mig_devices.describe_on(gpu, each)]
    return Offer(devices, [mig_devices.counter_set(gpu)])


def of_profile(short):
    """A selector that whole GPUs do not fail. `whole` is for them."""
    test = "type == 'gpu'" if short == "whole" else f"?profile.orValue('') == '{SHORT[short]}'"
    return selectors(f"{ATTRIBUTES}.{test}")


def apart(places):
    return all(not PLACES[a] & PLACES[b] for a, b in itertools.combinations(places, 2))


def placed(arrivals):
    """Those of the places that are free when their turn comes."""
    places = []
    for place in arrivals:
        places += [place] if apart([*places, place]) else []
    return places


def filled(*gpus, nodes="a"):
    """Each GPU is a list of places. A pod is called as `a0:1g@5`."""
    world = World()
    for node in nodes:
        world.offering(node, *map(on_demand, range(len(gpus))))
        for index, places in enumerate(gpus):
            for place in places:
                world.running(f"{node}{index}:{place}", node, at(place, index))
    return world


def ask_for(world, *profiles, count=1, **fields):
    world.pending(**fields)
    choice = {"deviceClassName": "slice", "count": count}
    world.claims["urgent"]["spec"]["devices"]["requests"] = [
        {"name": f"r{number}", "exactly": choice | {"selectors": of_profile(short)}}
        for number, short in enumerate(profiles)
    ]
