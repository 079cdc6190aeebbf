"""Finishes what a release could not do to a GPU's instances, and reports what stands in the way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from dra_driver.errors import PluginError
from dra_driver.gpus import mig
from dra_driver.gpus.driver import DriverUnavailable
from dra_driver.gpus.gpu import MigGpu
from dra_driver.problems import Problem, Problems
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.locks import Locks
from dra_driver.state.mig_instances import MigInstances


@dataclass
class MigUpkeep:
    instances: MigInstances
    dynamic: DynamicMig
    locks: Locks
    problems: Problems
    _asked: set[str] = field(default_factory=set)

    def reconcile(self) -> None:
        self.problems.report("MIG", self.tidy() + self._ask_for_profiles())

    def tidy(self) -> list[Problem]:
        untidy = filter(self._is_untidy, self._gpus().values())
        return [problem for gpu in untidy for problem in self._do(self.instances.tidy, gpu)]

    def _ask_for_profiles(self) -> list[Problem]:
        hardware = self.instances.inventory.known()
        return [
            problem
            for gpu in (self.dynamic.wanted(hardware) if hardware else ())
            if gpu.can_switch and not (gpu.possible or gpu.error or gpu.uuid in self._asked)
            for problem in self._do(self._list_profiles_if_free, gpu)
        ]

    def _list_profiles_if_free(self, gpu: MigGpu) -> None:
        if all(device.parent != gpu.name for device in self.dynamic.held()):
            self.instances.list_profiles(gpu)
            self._asked.add(gpu.uuid)

    def _do(self, change: Callable[[MigGpu], None], gpu: MigGpu) -> Iterator[Problem]:
        try:
            with self.locks.gpu(gpu.name):
                change(gpu)
        except mig.ModePending as error:
            yield Problem.of("MIGModePending", error)
        except PluginError as error:
            yield Problem.of("MIGDeviceNotRemoved", error)

    def _gpus(self) -> Mapping[str, MigGpu]:
        try:
            return self.instances.inventory.last_seen().mig
        except DriverUnavailable:  # That is a problem of its own.
            return {}

    def _is_untidy(self, gpu: MigGpu) -> bool:
        if (created := self.instances.inventory.created.read(gpu.uuid)) is None:
            return False
        held = {device.gpu for device in self.dynamic.held()}
        return not created or any(gpu.name_at(each.placement) not in held for each in created)
