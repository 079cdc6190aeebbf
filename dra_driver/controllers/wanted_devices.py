"""The devices that the node should have in its ResourceSlices now."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from dra_driver.cluster import devices
from dra_driver.cluster.api import Json
from dra_driver.cluster.features import Features
from dra_driver.cluster.resource_slices import Offer, arrange
from dra_driver.concurrency.waiting import wait_until
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.plan.layout import Layout
from dra_driver.problems import Problems
from dra_driver.scheduling import cordons
from dra_driver.state.published_layouts import PublishedLayouts
from dra_driver.status.snapshot import NodeStatus

_FIRST_CHECK_TIMEOUT = 5.0


@dataclass(frozen=True)
class WantedDevices:
    status: NodeStatus
    layouts: PublishedLayouts
    features: Features
    problems: Problems
    cordoned: Callable[[], Collection[str]]

    def devices(self) -> list[Json]:
        """The content of each ResourceSlice."""
        if not (gpus := self.status.gpus()):
            self.problems.report("profiles", [])
            return []
        # Or a restart would offer a broken GPU for a moment.
        if not wait_until(lambda: self.status.health.has_checked, _FIRST_CHECK_TIMEOUT):
            raise PluginError("The GPUs' health is not known yet.")
        shares, refusals = self.features.usable_shares(self.layouts.consumable_shares, len(gpus))
        layouts, problems = self.layouts.to_publish(
            gpus, shares, lambda: self.features.has_counters
        )
        self.problems.report("profiles", refusals + problems)
        offers = [self._offer(gpu, layouts[name]) for name, gpu in gpus.items()]
        has_counters = any(offer.counter_sets for offer in offers)
        return arrange(offers, counters_apart=has_counters and self.features.has_counters_apart)

    def _offer(self, gpu: Gpu, layout: Layout) -> Offer:
        if layout.needs_counters and not self.features.has_counters:
            return Offer([])  # The gate went off under a GPU in use, whose devices overlap.
        described = devices.describe(gpu, layout)
        if taints := self._taints(gpu):
            if not self.features.has_taints:  # Without them the device is withdrawn.
                return Offer([])
            described = [device | {"taints": taints} for device in described]
        return Offer(
            described,
            devices.counter_sets(gpu, layout),
            group=layout.sizes[0].profile if layout.sizes else None,
            is_spread=self.layouts.profile_of(gpu).placement == "Spread",
        )

    def _taints(self, gpu: Gpu) -> list[Json]:
        taints: list[Json] = []
        if fault := self.status.health.faults.get(gpu.name):
            value = {"value": fault.value} if fault.value else {}
            taints.append({"key": f"{DRIVER_NAME}/{fault.kind}", **value})
        if not {gpu.uuid, gpu.physical_uuid}.isdisjoint(self.cordoned()):
            taints.append({"key": cordons.TAINT_KEY})
        return [taint | {"effect": "NoSchedule"} for taint in taints]
