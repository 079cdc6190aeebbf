"""Gathers what planning needs from the API server and the node."""

from dataclasses import dataclass

from msgspec.structs import replace

from dra_driver.claims.claim_problems import ClaimProblems
from dra_driver.cluster.allocations import ClaimReader, NotAllocated
from dra_driver.cluster.api import ApiUnavailable
from dra_driver.cluster.workloads import Workloads
from dra_driver.errors import PluginError, quoted
from dra_driver.gpus.inventory import Hardware, Inventory
from dra_driver.plan import device_names, mistakes
from dra_driver.plan.allocation import ClaimRef, is_uid
from dra_driver.plan.claim import DeviceMissing, NodeInfo, missing_device, our_results, plan_claim
from dra_driver.plan.model import ClaimPlan, Record
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.published_layouts import PublishedLayouts

# The kubelet retries a failed prepare only after a minute, so a short outage is waited out here.
_API_TIMEOUT = 10.0


@dataclass(frozen=True)
class Planner:
    node_name: str
    max_shm_bytes: int
    reader: ClaimReader
    workloads: Workloads
    inventory: Inventory
    layouts: PublishedLayouts
    dynamic: DynamicMig
    problems: ClaimProblems

    def plan(self, claim: ClaimRef, known: Record | None) -> ClaimPlan:
        """A claim that has a whole record can be prepared again without the API server."""
        if not is_uid(claim.uid):
            raise PluginError(f"{quoted(claim.uid)} is not a UID.")
        if known is None:
            return self.fetch(claim, _API_TIMEOUT)
        if known.is_partial:
            return _with_cdi_names(self.fetch(claim, _API_TIMEOUT), known.plan)
        try:
            return _with_cdi_names(self.fetch(claim, timeout=0), known.plan)
        except ApiUnavailable:
            return known.plan
        except DeviceMissing:  # After a reboot, a driver may list no profile until MIG mode is on.
            if any(each.partition for each in known.plan.held) and self.is_still_allocated(known):
                return known.plan
            raise

    def fetch(self, claim: ClaimRef, timeout: float) -> ClaimPlan:
        allocation = self.reader.fetch(claim, timeout)
        results = our_results(allocation)
        names = {device_names.parse(result.device).gpu for result in results}
        if not names <= (gpus := self.dynamic.to_prepare(self.inventory.current())).keys():
            gpus = self.dynamic.to_prepare(self.inventory.current(expecting=names))
        layouts = self.layouts.of_results(results, gpus)
        modes = self.layouts.budget_modes
        bursting = [name for name in names if name in gpus and modes.of(gpus[name]) == "Burst"]
        node = NodeInfo(self.node_name, gpus, layouts, self.max_shm_bytes, bursting)
        plan = plan_claim(claim, allocation, node)
        self.problems.note(claim, list(mistakes.find(allocation, plan, gpus)))
        return plan

    def hardware_for(self, plan: ClaimPlan) -> Hardware:
        """Raises if one of the plan's GPUs is missing."""
        hardware = self.inventory.current()
        if not all(hardware.find(each.gpu, each.admin) for each in plan.devices):
            hardware = self.inventory.current(expecting=(each.gpu for each in plan.devices))
        for device in plan.devices:
            if not hardware.find(device.gpu, device.admin):
                raise missing_device(device.name, self.node_name, hardware.gpus)
        return hardware

    def is_still_allocated(self, record: Record) -> bool:
        if not record.has_name:
            return self.workloads.find_claim(record.plan.claim.uid) is not None
        try:
            results = our_results(self.reader.fetch(record.plan.claim, timeout=0))
        except NotAllocated:
            return False
        allocated = {result.device for result in results if result.pool == self.node_name}
        return allocated == {device.name for device in record.plan.devices}


def _with_cdi_names(plan: ClaimPlan, earlier: ClaimPlan) -> ClaimPlan:
    """The kubelet keeps every CDI ID that it was given for a claim, NVIDIA's too."""
    names = dict.fromkeys(device.cdi_name for device in earlier.devices)
    if plan.allocated != earlier.allocated or len(names) != len(plan.devices):
        return plan
    renamed = (replace(each, cdi_name=name) for each, name in zip(plan.devices, names, strict=True))
    return replace(plan, devices=tuple(renamed))
