"""The part of `make bench` about MIG devices that are created on demand."""

import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.api import CLAIMS, PODS, RESOURCE
from tests.harness.configs import DRIVER, mps
from tests.harness.plugin import Plugin
from tests.harness.scheduler import scheduler
from tests.harness.waiting import eventually
from tests.load.bench_node import save, timed
from tests.load.mig_orders import TARGET, Offer

pytestmark = pytest.mark.timeout(3600)

SEED, SAMPLE = 1, 20
ROUNDS, PAUSE = 15, 0.3
CLASS = "by-profile"


class Trial:
    """An order of claims, and a node that has only the offered GPU."""

    def __init__(self, api, name, offer, order):
        self.api, self.name, self.offer, self.order, self.got = api, name, offer, order, []
        body = {"metadata": {"name": name, "labels": {"trial": name}}}
        node = api.call("POST", "/api/v1/nodes", body | {"status": {"allocatable": {"pods": "9"}}})
        api.call("PUT", f"/api/v1/nodes/{name}", node | {"spec": {}})  # Without `not-ready`.
        spec = offer.spec | {"nodeName": name, "pool": {"name": name, "resourceSliceCount": 1}}
        api.call("POST", f"{RESOURCE}/resourceslices", body | {"spec": spec})

    def run(self):
        for number, profile in enumerate(self.order):
            if not (device := self._schedule(f"{self.name}-{number}", profile)):
                break
            self.got.append(device)

    def _schedule(self, name, profile):
        """The device of a new pod, or None if the scheduler finds none."""
        selector = {
            "cel": {
                "expression": f"device.attributes['{DRIVER}'].?profile.orValue('') == '{profile}'"
            }
        }
        request = {"name": "mig", "exactly": {"deviceClassName": CLASS, "selectors": [selector]}}
        named = {"metadata": {"name": name}}
        self.api.call("POST", CLAIMS, named | {"spec": {"devices": {"requests": [request]}}})
        spec = {
            "containers": [{"name": "main", "image": "none"}],
            "nodeSelector": {"trial": self.name},
            "resourceClaims": [{"name": "mig", "resourceClaimName": name}],
        }
        self.api.call("POST", PODS, named | {"spec": spec})

        def is_decided():
            """The scheduler also refuses a pod whose claim it has not seen yet."""
            pod = self.api.call("GET", f"{PODS}/{name}")
            return pod["spec"].get("nodeName") or "cannot allocate all claims" in str(pod["status"])

        eventually(is_decided, 120)
        allocation = self.api.call("GET", f"{CLAIMS}/{name}")["status"].get("allocation")
        return allocation and allocation["devices"]["results"][0]["device"]


def on_the_scheduler(api, offers, orders, log_dir):
    """A sample of the placed and of the failed orders of each offer."""
    api.call("POST", f"{RESOURCE}/deviceclasses", {"metadata": {"name": CLASS}})
    rng, trials = random.Random(SEED), []
    for offer in offers:
        for is_placed in (True, False):
            such = [order for order in orders if offer.places(order) == is_placed]
            for order in rng.sample(such, min(SAMPLE, len(such))):
                trials.append(Trial(api, f"trial-{len(trials)}", offer, order))
    with scheduler(api.server, log_dir), ThreadPoolExecutor(4) as threads:
        list(threads.map(Trial.run, trials))
    for trial in trials:
        assert trial.got == trial.offer.first_fit(trial.order), trial.order
    return trials


def call_times(rig, offer):
    """The kinds take turns, so that noise hits them alike."""
    one, other = offer.first_fit(["1g.10gb"] * 2)
    limit = mps(memory="2Gi") | {"kind": "MigDeviceConfig"}
    seconds = defaultdict(lambda: defaultdict(list))

    def cycle(kind, device, *config):
        claim = rig.claim(device, *config)
        for call in (rig.plugin.prepare, rig.plugin.unprepare):
            time.sleep(PAUSE)  # For the background work of the call before.
            seconds[kind][f"{call.__name__} ms"].append(timed(call, claim))

    for _ in range(ROUNDS):
        cycle("the whole GPU", "gpu-0")
        cycle("the GPU's only MIG device, which switches MIG mode", one)
        neighbour = rig.prepared(one)
        cycle("a MIG device beside another", other)
        cycle("the same with MPS", other, limit)
        rig.plugin.unprepare(neighbour)
    return [
        {"claim for": kind} | {call: statistics.median(each) * 1000 for call, each in calls.items()}
        for kind, calls in seconds.items()
    ]


def test_mig(api, make_rig, tmp_path):
    rig = make_rig(gpus=1, profile="h100", plugin=Plugin)
    rig.start("--feature-gates=DynamicMIG=true")
    ours = Offer.of(rig)
    calls = call_times(rig, ours)

    offers, orders = {"dra-driver": ours, "NVIDIA's, by name": ours.by_name()}, ours.orders()
    trials = on_the_scheduler(api, offers.values(), orders, tmp_path)
    rows = []
    for name, offer in offers.items():
        placed = [len(each.got) == len(each.order) for each in trials if each.offer is offer]
        sample = f"{sum(placed)} placed, {placed.count(False)} failed"
        rows.append(
            {
                "order of the devices": name,
                "placed in full": sum(map(offer.places, orders)),
                "confirmed on kube-scheduler": sample,
            }
        )
    assert sum(map(ours.places, orders)) >= TARGET, rows
    save("mig", {"orders": len(orders), "offers": rows, "calls": calls})
