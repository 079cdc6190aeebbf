"""The problems that can be seen on the node itself. The plugin and the commands both look."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from dra_driver.errors import PluginError
from dra_driver.gpus import mig
from dra_driver.gpus.driver import DriverUnavailable
from dra_driver.gpus.inventory import Inventory
from dra_driver.problems import Problem, Problems
from dra_driver.state.dynamic_mig import DynamicMig
from dra_driver.state.pending_resets import PendingResets
from dra_driver.state.records import Records

log = structlog.get_logger()

Check = Callable[[], Iterable[Problem]]


@dataclass(frozen=True)
class Inspection:
    problems: Problems
    inventory: Inventory
    records: Records
    resets: PendingResets
    dynamic_mig: DynamicMig
    more_checks: Sequence[Check]

    def run(self) -> None:
        own = (self.directories, self.gpus, self.mig, self.settings_to_restore)
        for check in (*own, *self.more_checks):
            try:
                self.problems.report(check.__name__, check())
            except (PluginError, OSError) as error:  # What the check found last time stands.
                log.debug("Cannot inspect the node", check=check.__name__, reason=str(error))

    def directories(self) -> Iterator[Problem]:
        for path in filter(
            Path.exists, (self.records.directory.parent, self.records.specs.directory)
        ):
            disk = os.statvfs(path)
            # A file system with no fixed number of blocks or inodes reports a total of 0.
            is_full = (disk.f_blocks and not disk.f_bfree) or (disk.f_files and not disk.f_ffree)
            if (read_only := disk.f_flag & os.ST_RDONLY) or is_full:
                state, fix = (
                    ("read-only", "Repair") if read_only else ("full", "Free some space on")
                )
                yield Problem(
                    "StateDirectoryNotWritable",
                    f"The file system of {path} is {state}, so no new claim can be prepared.",
                    f"{fix} the node's disk.",
                )

    def gpus(self) -> Iterator[Problem]:
        try:
            hardware = self.inventory.last_seen()
        except DriverUnavailable as error:
            yield Problem.of("DriverUnavailable", error)
            return
        if not (hardware.cards or hardware.errors):
            yield Problem("GPUNotPublished", "NVML lists no GPU.", "Look for NVRM lines in dmesg.")
        for index, text in hardware.errors.items():
            cause = f"The GPU with index {index} is not published: NVML cannot read it ({text})."
            yield Problem("GPUNotPublished", cause, "Look for NVRM and Xid lines in dmesg.")
        for gpu in hardware.mig.values():
            # One that the plugin is changing, or cannot tidy, is not the operator's to cut.
            is_ours = self.inventory.created.read(gpu.uuid) is not None
            if not (gpu.devices or is_ours or gpu.name in self.dynamic_mig.gpus(hardware)):
                yield Problem(
                    "GPUNotPublished",
                    f"The GPU with index {gpu.whole.index} is not published: it is in MIG mode and "
                    "has no MIG device.",
                    "Create one, or turn MIG off.",
                )

    def mig(self) -> Iterator[Problem]:
        """Of the GPUs whose MIG devices are to be created on demand."""
        hardware = self.inventory.last_seen()
        for path in self.inventory.created.damaged():
            yield Problem(
                "MIGDeviceNotRemoved",
                f"{path} is damaged, so the MIG devices on that GPU count as made by hand.",
                "Destroy them with nvidia-smi once their claims are gone, and delete the file.",
            )
        for gpu in self.dynamic_mig.wanted(hardware):
            if gpu.is_pending:
                yield Problem.of("MIGModePending", mig.pending_change(hardware.driver, gpu))
            if gpu.error:
                yield Problem(
                    "ConfigIgnored",
                    f"No MIG devices are created on {gpu.name}, as NVML does not list its profiles "
                    f"and instances: {gpu.error}.",
                    "Check nvidia-smi mig -lgip on the node, or give the GPU mig: Static.",
                )

    def settings_to_restore(self) -> Iterator[Problem]:
        if gpus := sorted(self.resets.unclaimed_gpus()):
            yield Problem(
                "GPUSettingsNotRestored",
                f"The compute mode or time slice that a claim set on {', '.join(gpus)} could not "
                "be undone yet.",
                "The plugin keeps trying: make nvidia-smi work on the node.",
            )
