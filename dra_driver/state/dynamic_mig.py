"""On which GPUs MIG devices are created on demand, and which devices a node then has."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from dra_driver.config.node_config import NodeConfig, Profile
from dra_driver.errors import PluginError
from dra_driver.gpus.gpu import Gpu, MigGpu, Placement
from dra_driver.gpus.inventory import Hardware
from dra_driver.plan.mig_order import in_order
from dra_driver.plan.model import Device
from dra_driver.state.records import Records


@dataclass(frozen=True)
class DynamicMig:
    config: NodeConfig
    is_default: bool
    """The feature gate DynamicMIG."""
    node_labels: Callable[[], Mapping[str, str]]
    records: Records
    stuck_on: Collection[str] = ()

    def wanted(self, hardware: Hardware) -> list[MigGpu]:
        """By the config. Raises PluginError if labels decide, and the Node has not been seen."""
        if not (self.is_default or any(each.mig == "Dynamic" for each in self.config.profiles)):
            return []
        labels = self.node_labels() if self.config.needs_node_labels else {}
        return [
            gpu
            for gpu in hardware.mig.values()
            if self._asks(self.config.profile_for(_as_profiles_see_it(gpu), labels))
        ]

    def may_apply(self, hardware: Hardware) -> set[str]:
        """The names of the GPUs that are wanted, or may turn out to be."""
        try:
            return {gpu.name for gpu in self.wanted(hardware)}
        except PluginError:
            return set(hardware.mig)

    def gpus(self, hardware: Hardware) -> dict[str, MigGpu]:
        """Those that are wanted and able. One whose slices are in use keeps them."""
        able = [g for g in self.wanted(hardware) if g.possible and (g.is_on or g.can_switch)]
        sliced = {each.parent for each in self.held() if each.type == "slice"} if able else ()
        return {gpu.name: gpu for gpu in able if gpu.name not in sliced}

    def to_publish(self, hardware: Hardware, dynamic: Mapping[str, MigGpu]) -> dict[str, Gpu]:
        """In order. A GPU that is no longer dynamic offers nothing of ours until it is empty."""
        held = self.held()
        names, cut = {each.gpu for each in held}, {each.parent for each in held if each.partition}
        found = [g for g in hardware.gpus.values() if not (g.is_dynamic or g.name in cut)]
        for gpu in dynamic.values():
            # Ours that no claim has are there only if they could not be destroyed.
            taken = [
                each.placement
                for each in gpu.instances
                if not (each.is_ours and gpu.name_at(each.placement) in names)
            ]
            # Also under later claims, or preemption would evict them for the whole GPU in vain.
            has_failed = gpu.uuid in self.stuck_on or (gpu.is_changed and gpu.name not in cut)
            free = [g for g in _free(gpu, taken) if g.mig or not (gpu.is_on and has_failed)]
            found = [each for each in found if each.name != gpu.name] + free
        return {gpu.name: gpu for gpu in sorted(found, key=lambda gpu: gpu.minor)}

    def to_prepare(self, hardware: Hardware) -> Mapping[str, Gpu]:
        """The devices that exist, or can be made. A claim keeps its own if the config changes."""
        found: dict[str, Gpu] = {}
        for gpu in self.gpus(hardware).values():
            theirs = [each.placement for each in gpu.instances if not each.is_ours]
            found |= {each.name: each for each in _free(gpu, theirs)}
        for device in self.held() if hardware.mig else ():
            if device.partition and (parent := hardware.mig.get(device.parent)):
                found |= {name: p for name, p in parent.partitions.items() if name == device.gpu}
        return found | dict(hardware.gpus)

    def held(self) -> list[Device]:
        records = self.records.all() if self.records.directory.exists() else []
        return [device for record in records for device in record.plan.held]

    def _asks(self, profile: Profile) -> bool:
        if profile.mig:
            return profile.mig == "Dynamic"
        return self.is_default and not profile.is_sliced and profile.mode != "Excluded"


def _as_profiles_see_it(gpu: MigGpu) -> Gpu:
    """One that stays in MIG mode is MIG devices, which no profile cuts into slices."""
    stays_on = gpu.is_on and not gpu.can_switch
    return next(iter(gpu.partitions.values()), gpu.whole) if stays_on else gpu.whole


def _free(gpu: MigGpu, taken: list[Placement]) -> Iterator[Gpu]:
    if gpu.can_switch and not taken:
        yield gpu.whole
    for each in in_order(gpu.possible):
        if not any(map(each.placement.overlaps, taken)):
            yield gpu.partitions[gpu.name_at(each.placement)]
