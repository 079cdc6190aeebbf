"""The node at one moment. `status`, metrics, claim status and the health stream all read this."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from dra_driver.config.quantity import MIB
from dra_driver.errors import PluginError
from dra_driver.gpus.driver import DriverUnavailable
from dra_driver.gpus.gpu import Gpu, MigGpu
from dra_driver.gpus.health import Fault, Health
from dra_driver.gpus.inventory import Inventory
from dra_driver.plan.limits import limits_in_force
from dra_driver.plan.model import ClaimPlan, Device, Record
from dra_driver.problems import Problem
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.records import Records
from dra_driver.status.conditions import Conditions
from dra_driver.status.enforcement import Enforcement, Enforcements
from dra_driver.status.gpu_use import GpuUse, Use, UseKey, use_key


@dataclass(frozen=True)
class Snapshot:
    node_name: str
    gpus: Mapping[str, Gpu]
    faults: Mapping[str, Fault]
    is_health_known: bool
    """False in the first moments, or each restart would call a broken GPU healthy for a while."""
    records: Mapping[str, Record]
    conditions: Conditions
    uses: Mapping[UseKey, Use] | None
    enforcements: Enforcements
    dynamic: Mapping[str, MigGpu] = field(default_factory=dict)
    """The GPUs whose MIG devices are created on demand."""

    @property
    def gpus_with_parents(self) -> list[Gpu]:
        """A GPU does not leave the reports while the plugin has it in MIG mode."""
        found = {name: gpu.whole for name, gpu in self.dynamic.items()} | dict(self.gpus)
        return sorted(found.values(), key=lambda gpu: (gpu.minor, gpu.name))

    def devices(self, plan: ClaimPlan) -> list["DeviceStatus"]:
        return [DeviceStatus(self, plan, device) for device in plan.devices]

    def all_devices(self) -> list["DeviceStatus"]:
        return [each for record in self.records.values() for each in self.devices(record.plan)]

    def gpu_problem(self, name: str) -> Problem | None:
        if fault := self.faults.get(name):
            return Problem("GPUUnhealthy", fault.cause, fault.fix)
        if name not in self.gpus and not any(gpu.can_have(name) for gpu in self.dynamic.values()):
            return Problem("GPUMissing", f"{name} or its driver is gone from {self.node_name}.")
        return None


@dataclass
class DeviceStatus:
    """One device of a prepared claim."""

    node: Snapshot
    plan: ClaimPlan
    device: Device

    @property
    def problem(self) -> Problem | None:
        """Why it is not ready."""
        return self.node.gpu_problem(self.device.gpu) or self.claim_problem

    @property
    def claim_problem(self) -> Problem | None:
        conditions = self.node.conditions
        return conditions.of(self.plan.claim.uid) or conditions.of(self.device.daemon)

    @property
    def restarts(self) -> int:
        return self.node.conditions.restarts[self.device.daemon or ""]

    @property
    def restart_notice(self) -> str:
        """A daemon is back so soon that most readers would never see it down."""
        notice = f"The MPS daemon has been restarted {self.restarts} time(s), with its limits."
        return notice if self.restarts else ""

    @property
    def queued_clients(self) -> int:
        return self.node.conditions.queued_clients.get(self.device.daemon or "", 0)

    @property
    def memory_limit_bytes(self) -> int | None:
        return mib * MIB if (mib := self._limits[0]) else None

    @property
    def thread_percentage(self) -> int | None:
        return self._limits[1]

    @property
    def use(self) -> Use | None:
        """None if that cannot be told."""
        uses, fault = self.node.uses, self.node.faults.get(self.device.gpu)
        is_lost = self.device.gpu not in self.node.gpus or (fault and fault.kind == "gpu-lost")
        if uses is None or is_lost:
            return None
        return uses.get(use_key(self.plan, self.device)) or self.idle_use

    @property
    def idle_use(self) -> Use:
        return Use(self.plan, self.device, self.enforcement.mode if self.enforcement else None)

    @property
    def evictions(self) -> int:
        counts = self.node.conditions.evictions.get(self.plan.claim.uid)
        return counts[self.device.request, self.device.gpu] if counts else 0

    @cached_property
    def enforcement(self) -> Enforcement | None:
        return self.node.enforcements.of(self.plan, self.device)

    @cached_property
    def _limits(self) -> tuple[int | None, int | None]:
        return limits_in_force(self.plan, self.device, self.node.gpus)


@dataclass(frozen=True)
class NodeStatus:
    node_name: str
    inventory: Inventory
    health: Health
    records: Records
    conditions: Conditions
    gpu_use: GpuUse
    enforcements: Enforcements
    dynamic_mig: DynamicMig

    def snapshot(self) -> Snapshot:
        """Made of what was last seen, so it is quick, and does not wait for a failed driver."""
        gpus = self.gpus()
        is_known = self.health.has_checked or not gpus  # Before the faults, which are set first.
        # `status` also runs where no plugin ever has.
        records = self.records.by_uid() if self.records.directory.exists() else {}
        faults, uses = self.health.faults, self.gpu_use.last_measured
        return Snapshot(
            self.node_name,
            gpus,
            faults,
            is_known,
            records,
            self.conditions,
            uses,
            self.enforcements,
            self._dynamic(),
        )

    def _dynamic(self) -> Mapping[str, MigGpu]:
        with contextlib.suppress(PluginError):
            return self.dynamic_mig.gpus(self.inventory.last_seen())
        return {}

    def gpus(self) -> Mapping[str, Gpu]:
        try:
            return self.inventory.last_seen().gpus
        except DriverUnavailable:
            return {}
