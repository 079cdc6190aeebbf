"""The devices that the node should have in its ResourceSlices now."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from dra_driver.cluster import devices, mig_devices
from dra_driver.cluster.api import Json
from dra_driver.cluster.features import Features
from dra_driver.cluster.resource_slices import Offer, arrange
from dra_driver.concurrency.waiting import wait_until
from dra_driver.errors import PluginError
from dra_driver.gpus.driver import DriverUnavailable
from dra_driver.gpus.gpu import Gpu, MigGpu
from dra_driver.gpus.inventory import Hardware
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.plan.layout import Layout
from dra_driver.problems import Problem, Problems
from dra_driver.scheduling import cordons
from dra_driver.state.published_layouts import PublishedLayouts
from dra_driver.status.snapshot import NodeStatus

_FIRST_CHECK_TIMEOUT = 5.0
_WITHOUT_COUNTERS = Problem(
    "PartitionableDevicesOff",
    "Creating MIG devices on demand needs partitionable devices, which the cluster lacks, so only "
    "whole GPUs and MIG devices that were made by hand are published.",
    "Switch on the feature gate DRAPartitionableDevices and restart the plugin, or switch "
    "DynamicMIG off.",
)


@dataclass(frozen=True)
class WantedDevices:
    status: NodeStatus
    layouts: PublishedLayouts
    features: Features
    problems: Problems
    cordoned: Callable[[], Collection[str]]

    def devices(self) -> list[Json]:
        """The content of each ResourceSlice."""
        gpus, dynamic, unmet = self._gpus()
        if not gpus:
            self.problems.report("profiles", unmet)
            return []
        # Or a restart would offer a broken GPU for a moment.
        if not wait_until(lambda: self.status.health.has_checked, _FIRST_CHECK_TIMEOUT):
            raise PluginError("The GPUs' health is not known yet.")
        shares, refusals = self.features.usable_shares(self.layouts.consumable_shares, len(gpus))
        layouts, problems = self.layouts.to_publish(
            gpus, shares, lambda: self.features.has_counters
        )
        self.problems.report("profiles", unmet + refusals + problems)
        offers = []
        for parent, on_it in groupby(gpus.values(), lambda gpu: gpu.parent_name):
            if parent in dynamic:
                offers.append(self._dynamic_offer(dynamic[parent], on_it, layouts))
            else:
                offers += [self._offer(gpu, layouts[gpu.name]) for gpu in on_it]
        has_counters = any(offer.counter_sets for offer in offers)
        return arrange(offers, counters_apart=has_counters and self.features.has_counters_apart)

    def _gpus(self) -> tuple[Mapping[str, Gpu], Mapping[str, MigGpu], list[Problem]]:
        """With the GPUs whose MIG devices are created on demand, or why they cannot be."""
        try:
            hardware = self.status.inventory.last_seen()
        except DriverUnavailable:
            return {}, {}, []
        dynamic, unmet = self.status.dynamic_mig.gpus(hardware), []
        if self.status.dynamic_mig.wanted(hardware) and not self.features.has_counters:
            dynamic, unmet = {}, [_WITHOUT_COUNTERS]
        unmet += self._unable(hardware)
        return self.status.dynamic_mig.to_publish(hardware, dynamic), dynamic, unmet

    def _unable(self, hardware: Hardware) -> Iterator[Problem]:
        """The gate is for whichever GPUs are able. A profile means all that it selects."""
        if names := [
            name
            for name, gpu in hardware.gpus.items()
            if not (gpu.mig or (name in hardware.mig and hardware.mig[name].can_switch))
            and self.layouts.profile_of(gpu).mig == "Dynamic"
        ]:
            yield Problem(
                "ConfigIgnored",
                f"The config's mig: Dynamic has no effect on {', '.join(names)}, where MIG is "
                "missing or its mode is off.",
                'Select other GPUs, or turn the mode on as "dra-driver doctor" says.',
            )

    def _offer(self, gpu: Gpu, layout: Layout) -> Offer:
        if layout.needs_counters and not self.features.has_counters:
            return Offer([])  # The gate went off under a GPU in use, whose devices overlap.
        return Offer(
            self._tainted(gpu, devices.describe(gpu, layout)),
            devices.counter_sets(gpu, layout),
            group=layout.sizes[0].profile if layout.sizes else None,
            is_spread=self.layouts.profile_of(gpu).placement == "Spread",
        )

    def _dynamic_offer(
        self, parent: MigGpu, gpus: Iterable[Gpu], layouts: Mapping[str, Layout]
    ) -> Offer:
        held = {device.gpu for device in self.status.dynamic_mig.held()}
        described = [
            device
            for gpu in gpus
            for device in self._tainted(
                gpu, mig_devices.describe_on(parent, gpu, layouts[gpu.name]), gpu.name in held
            )
        ]
        has_counters = any("consumesCounters" in device for device in described)
        return Offer(described, [mig_devices.counter_set(parent)] if has_counters else [])

    def _tainted(self, gpu: Gpu, described: list[Json], must_stay: bool = False) -> list[Json]:
        """Without taints it is withdrawn, unless the scheduler needs it to count what is in use."""
        if not (taints := self._taints(gpu)):
            return described
        if self.features.has_taints:
            return [device | {"taints": taints} for device in described]
        return described if must_stay else []

    def _taints(self, gpu: Gpu) -> list[Json]:
        taints: list[Json] = []
        if fault := self.status.health.fault_concerning(gpu):
            value = {"value": fault.value} if fault.value else {}
            taints.append({"key": f"{DRIVER_NAME}/{fault.kind}", **value})
        if not {gpu.uuid, gpu.physical_uuid}.isdisjoint(self.cordoned()):
            taints.append({"key": cordons.TAINT_KEY})
        return [taint | {"effect": "NoSchedule"} for taint in taints]
