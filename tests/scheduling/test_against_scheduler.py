"""The model and the real kube-scheduler get the same random cases, each on a node of its own.

CASES=1000 runs more of them, and SEED=N others.
"""

import os
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.cluster.api import Api, Throttle
from dra_driver.scheduling import pools
from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.objects import Pod
from dra_driver.scheduling.resources import DeviceClass, ResourceClaim, ResourceSlice
from tests.harness.api import CLAIMS, PODS, RESOURCE
from tests.harness.clusters import victims
from tests.harness.configs import DRIVER
from tests.harness.mig_offers import PLACES, ask_for, filled, placed
from tests.harness.scheduler import scheduler
from tests.harness.waiting import eventually

CASES, SEED = int(os.environ.get("CASES", 120)), int(os.environ.get("SEED", 0))
CLASS = "random"
LABELS = {"test": "against-scheduler"}
OURS = {"labelSelector": "test=against-scheduler"}
ATTRIBUTES, CAPACITY = f"device.attributes['{DRIVER}']", f"device.capacity['{DRIVER}']"
SELECTORS = [
    f"{ATTRIBUTES}.index == 0",
    f"{ATTRIBUTES}.index != 1",
    f"{ATTRIBUTES}.parentUUID in ['GPU-1', 'GPU-2']",
    f"has({ATTRIBUTES}.profile) && {ATTRIBUTES}.profile.startsWith('sm')",
    f"{ATTRIBUTES}.?profile.orValue('') != 'small'",
    f"{CAPACITY}.memory.compareTo(quantity('4Gi')) >= 0",
    f"{CAPACITY}.memory.isLessThan(quantity('8G'))",
    f"{ATTRIBUTES}.driverVersion.isGreaterThan(semver('580.9.0'))",
]
TAINT = {"key": f"{DRIVER}/xid", "value": "79", "effect": "NoSchedule"}
TOLERATIONS = [
    {"operator": "Exists"},
    {"key": TAINT["key"], "value": "79"},
    {"key": TAINT["key"], "value": "48"},
    {"key": TAINT["key"], "operator": "Exists", "effect": "NoExecute"},
]


class Case:
    must_fit = None

    def __init__(self, seed):
        self.name, self.random = f"case-{seed}", random.Random(seed)
        self.devices, self.counter_sets, self.held = [], [], []
        self.choice_fields = set()
        # The scheduler of 1.34 is known to be wrong about a node with several consumable GPUs.
        self.is_consumable = self.chance(0.25)
        if self.is_consumable:
            self.add_consumable()
        for index in range(0 if self.is_consumable else self.random.randint(1, 3)):
            self.random.choice([self.add_whole, self.add_slices, self.add_partitions])(index)
        if self.chance(0.3):
            self.random.shuffle(self.devices)
        self.claims = [self.claim() for _ in range(self.random.choice([1, 1, 2]))]
        if self.chance(0.12):  # Alone, as 1.34 does not give these back when it backtracks.
            every = self.choice(allocationMode="All", count=None, adminAccess=self.chance(0.4))
            self.claims = [{"requests": [{"name": "all", "exactly": every}]}]

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, index, gib, profile=None, held=0.2, tainted=0.15, **fields):
        attributes = {
            "index": {"int": index},
            "parentUUID": {"string": f"GPU-{index}"},
            "driverVersion": {"version": f"580.{9 + index}.0"},
        } | ({"profile": {"string": profile}} if profile else {})
        name = f"device-{len(self.devices)}"
        device = {"name": name, "attributes": attributes, "capacity": memory(gib)}
        self.devices.append(device | fields | ({"taints": [TAINT]} if self.chance(tainted) else {}))
        if self.chance(held):
            self.held.append({"device": name})

    def add_whole(self, index):
        self.add(index, 8)

    def add_slices(self, index):
        for _ in range(self.random.randint(2, 4)):
            self.add(index, 2, "small")

    def add_partitions(self, index):
        self.counter_sets.append({"name": f"gpu-{index}", "counters": memory(8)})
        for gib, profile in (2, "small"), (2, "small"), (4, "half"), (4, "half"), (8, "whole"):
            uses = [{"counterSet": f"gpu-{index}", "counters": memory(gib)}]
            self.add(index, gib, profile, held=0.4 / gib, tainted=0.02, consumesCounters=uses)

    def add_consumable(self):
        policy = self.random.choice(
            [
                None,
                {"default": "2Gi", "validValues": ["1Gi", "2Gi", "4Gi"]},
                {"default": "1Gi", "validRange": {"min": "1Gi", "step": "2Gi"}},
                {"default": "4Gi", "validRange": {"min": "2Gi", "max": "4Gi"}},
            ]
        )
        capacity = {"memory": {"value": "8Gi", "requestPolicy": policy}}
        self.add(0, 8, held=0, capacity=capacity, allowMultipleAllocations=True)
        for _ in range(self.random.randint(0, 2)):
            used = {"memory": f"{self.random.randint(1, 3)}Gi"}
            share = str(uuid.UUID(int=self.random.getrandbits(128)))
            self.held.append({"device": "device-0", "shareID": share, "consumedCapacity": used})

    def claim(self):
        requests = [self.request(f"r{n}") for n in range(self.random.choice([1, 1, 2]))]
        if not self.chance(0.35):
            return {"requests": requests}
        names = [each["name"] for each in requests]
        names += [f"{each['name']}/s0" for each in requests if "firstAvailable" in each]
        # Not distinctAttribute: the scheduler of 1.34 gives devices that break it.
        constraint = {
            "matchAttribute": f"{DRIVER}/{self.random.choice(['parentUUID', 'profile'])}",
            "requests": self.random.sample(names, self.random.randint(0, len(names))),
        }
        return {"requests": requests, "constraints": [constraint]}

    def request(self, name):
        if self.chance(0.25):
            return {"name": name, "firstAvailable": [self.choice(name=f"s{n}") for n in (0, 1)]}
        admin = {"adminAccess": True} if self.chance(0.15) else {}
        return {"name": name, "exactly": self.choice(**admin)}

    def choice(self, **fields):
        if not self.is_consumable:  # There a count of 2 can crash the scheduler of 1.34.
            fields.setdefault("count", self.random.choice([1, 1, 1, 2, 2, 3]))
        if self.chance(0.3):
            fields["selectors"] = [{"cel": {"expression": self.random.choice(SELECTORS)}}]
        if self.chance(0.3):
            fields["tolerations"] = [self.random.choice(TOLERATIONS)]
        if self.chance(0.7 if self.is_consumable else 0.15):
            size = self.random.choice(["512Mi", "1Gi", "2Gi", "3Gi", "5Gi"])
            fields["capacity"] = {"requests": {"memory": size}}
        self.choice_fields |= fields.keys()
        return {"deviceClassName": CLASS, **fields}

    @property
    def trips_the_scheduler(self):
        """Whether 1.34 may miss a solution. Whatever it finds, the model must find one too."""
        is_tainted = any("taints" in each and "consumesCounters" in each for each in self.devices)
        sizes = {each["capacity"]["memory"]["value"] for each in self.devices}
        return (
            # It keeps the counters of a device that it has ruled out: kubernetes#140431.
            is_tainted
            or (self.counter_sets and any("constraints" in each for each in self.claims))
            # It checks the capacity of the wrong device: kubernetes#133706.
            or (len(sizes) > 1 and "capacity" in self.choice_fields)
        )

    def create(self, api):
        def post(url, name, **fields):
            labels = LABELS | {"case": self.name}
            return api.call("POST", url, {"metadata": {"name": name, "labels": labels}, **fields})

        node = post("/api/v1/nodes", self.name, status={"allocatable": {"pods": "1"}})
        # In place of `not-ready`. It keeps other tests' pods away.
        node["spec"] = {"taints": [{"key": "case", "effect": "NoSchedule"}]}
        api.call("PUT", f"/api/v1/nodes/{self.name}", node)
        pool = {"name": self.name, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": self.name, "pool": pool, "devices": self.devices}
        post(
            f"{RESOURCE}/resourceslices",
            self.name,
            spec=spec | {"sharedCounters": self.counter_sets},
        )
        if self.held:
            requests = [{"name": "r", "exactly": {"deviceClassName": CLASS}}]
            claim = post(CLAIMS, f"{self.name}-held", spec={"devices": {"requests": requests}})
            results = [{"request": "r", "driver": DRIVER, "pool": self.name} | h for h in self.held]
            claim["status"] = {"allocation": {"devices": {"results": results}}}
            api.call("PUT", f"{CLAIMS}/{self.name}-held/status", claim)
        names = [f"{self.name}-{number}" for number in range(len(self.claims))]
        for name, devices in zip(names, self.claims, strict=True):
            post(CLAIMS, name, spec={"devices": devices})
        spec = {
            "containers": [{"name": "main", "image": "none"}],
            "nodeSelector": {"case": self.name},
            "tolerations": [{"key": "case", "operator": "Exists"}],
            "resourceClaims": [{"name": each, "resourceClaimName": each} for each in names],
        }
        post(PODS, self.name, spec=spec)


class MigCase(Case):
    """Two H100s with MIG devices on demand, after a preemption or with one victim spared."""

    def __init__(self, seed):
        self.name, self.random = f"case-mig-{seed}", random.Random(seed)
        self.choice_fields = set()
        world = filled(*(placed(self.random.choices(list(PLACES), k=20)) for _ in range(2)))
        profiles = self.random.choice([["1g"], ["2g"], ["3g"], ["4g"], ["whole"], ["3g", "2g"]])
        ask_for(world, *profiles)
        gone = sorted(victims(world) or ())
        self.must_fit = not gone or self.chance(0.5)
        gone = ["urgent", *gone[not self.must_fit :]]
        specs = [each["spec"] for each in world.slices.values()]
        self.devices = [device for spec in specs for device in spec["devices"]]
        self.counter_sets = [each for spec in specs for each in spec.get("sharedCounters", [])]
        others = (claim for name, claim in world.claims.items() if name not in gone)
        results = (each["status"]["allocation"]["devices"]["results"][0] for each in others)
        self.held = [{"device": each["device"]} for each in results]
        requests = world.claims["urgent"]["spec"]["devices"]["requests"]
        for request in requests:
            request["exactly"]["deviceClassName"] = CLASS
        self.claims = [{"requests": requests}]


def memory(gib):
    return {"memory": {"value": f"{gib}Gi"}}


@pytest.fixture
def cases(api):
    cases = [Case(SEED * 100_000 + number) for number in range(CASES)]
    cases += [MigCase(SEED * 100_000 + number) for number in range(CASES // 5)]
    api.call("POST", f"{RESOURCE}/deviceclasses", {"metadata": {"name": CLASS, "labels": LABELS}})
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda case: case.create(api), cases))
        yield cases
    finally:
        for claim in api.call("GET", CLAIMS, **OURS)["items"]:
            if claim["metadata"].pop("finalizers", None):
                api.call("PUT", f"{CLAIMS}/{claim['metadata']['name']}", claim)
        classes, slices = f"{RESOURCE}/deviceclasses", f"{RESOURCE}/resourceslices"
        for url in PODS, CLAIMS, slices, classes, "/api/v1/nodes":
            api.call("DELETE", url, gracePeriodSeconds="0", **OURS)


def test_the_model_picks_the_devices_that_the_scheduler_picks(api, cases, tmp_path):
    client = Api(str(api.server.kubeconfig), Throttle(0, 10))

    def read(url, kind):
        return {each.metadata.name: each for each in client.items(url, kind, OURS)}

    def verdicts():
        pods = read(PODS, Pod)
        return all(pod.condition("PodScheduled") for pod in pods.values()) and pods

    with scheduler(api.server, tmp_path):
        pods = eventually(verdicts, timeout=60 + CASES / 5)

    claims, classes = read(CLAIMS, ResourceClaim), read(f"{RESOURCE}/deviceclasses", DeviceClass)
    offered = pools.by_node(read(f"{RESOURCE}/resourceslices", ResourceSlice).values())
    differences = []
    for case in cases:
        its = [claims[each.name] for each in pods[case.name].spec.resource_claims]
        held = claims[f"{case.name}-held"].held if case.held else []
        allocator = Allocator(offered[case.name], classes)
        picks = allocator.allocate([claim.spec.devices for claim in its], held) or []
        modelled = [(f"{p.request}/{p.subrequest}".rstrip("/"), p.device.name) for p in picks]
        allocations = [claim.status.allocation for claim in its if claim.status.allocation]
        real = [(r.request, r.device) for each in allocations for r in each.devices.results]
        said = pods[case.name].condition("PodScheduled").message
        if (real and not modelled) if case.trips_the_scheduler else modelled != real:
            differences.append(f"{case.name}: {modelled} != {real} {said}\n{case.claims}")
        if case.must_fit not in (None, bool(real)):
            differences.append(f"{case.name}: preemption was wrong: {real} {said}\n{case.held}")
    assert not differences, "\n".join(differences)
    assert 0.2 < sum(bool(pod.spec.node_name) for pod in pods.values()) / len(cases) < 0.8
