"""The devices that the node should have in its ResourceSlices now."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from dra_driver.cluster import devices
from dra_driver.cluster.api import Json
from dra_driver.cluster.features import Features
from dra_driver.concurrency.waiting import wait_until
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.allocation import DRIVER_NAME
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
        if not (gpus := self.status.gpus()):
            self.problems.report("profiles", [])
            return []
        # Or a restart would offer a broken GPU for a moment.
        if not wait_until(lambda: self.status.health.has_checked, _FIRST_CHECK_TIMEOUT):
            raise PluginError("The GPUs' health is not known yet.")
        shares, refusals = self.features.usable_shares(self.layouts.consumable_shares, len(gpus))
        layouts, problems = self.layouts.to_publish(gpus, shares)
        self.problems.report("profiles", refusals + problems)
        published = []
        for name, gpu in gpus.items():
            described = devices.describe(gpu, layouts[name])
            if not (taints := self._taints(gpu)):
                published += described
            elif self.features.has_taints:  # Without them the device is withdrawn.
                published += [device | {"taints": taints} for device in described]
        return published

    def _taints(self, gpu: Gpu) -> list[Json]:
        taints: list[Json] = []
        if fault := self.status.health.faults.get(gpu.name):
            value = {"value": fault.value} if fault.value else {}
            taints.append({"key": f"{DRIVER_NAME}/{fault.kind}", **value})
        if not {gpu.uuid, gpu.physical_uuid}.isdisjoint(self.cordoned()):
            taints.append({"key": cordons.TAINT_KEY})
        return [taint | {"effect": "NoSchedule"} for taint in taints]
