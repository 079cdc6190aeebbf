"""What another GPU stack left on the node, or still runs there, that gets in the way of pods."""

import contextlib
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from dra_driver.cluster.workloads import Workloads
from dra_driver.errors import PluginError, quoted
from dra_driver.gpus import compute_mode, usage
from dra_driver.gpus.driver import Driver, DriverUnavailable
from dra_driver.gpus.gpu import Gpu
from dra_driver.host.processes import boot_id, describe, proc_text, program_of
from dra_driver.migration import nvidia_checkpoint
from dra_driver.migration.nvidia_checkpoint import UNREADABLE
from dra_driver.migration.nvidia_state import NvidiaState
from dra_driver.mps import directories
from dra_driver.mps.daemon import CONTROL
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.plan.model import Record
from dra_driver.problems import Problem
from dra_driver.state.pending_resets import PendingResets
from dra_driver.state.published_layouts import PublishedLayouts
from dra_driver.state.records import Records

_MODES = {
    compute_mode.EXCLUSIVE_PROCESS: "EXCLUSIVE_PROCESS, so only one process at a time",
    compute_mode.PROHIBITED: "PROHIBITED, so no process",
}
_COMM_LENGTH = 15
_MAX_PIDS = 5


@dataclass(frozen=True)
class Leftovers:
    nvidia: NvidiaState
    records: Records
    layouts: PublishedLayouts
    resets: PendingResets
    workloads: Workloads

    @property
    def checks(self) -> list[Callable[[], Iterator[Problem]]]:
        return [
            self.unreadable_claims,
            self.compute_modes,
            self.unclaimed_processes,
            self.mps_daemons,
            self.other_dra_driver,
        ]

    def unreadable_claims(self) -> Iterator[Problem]:
        checkpoint, boot = self.nvidia.checkpoint, boot_id()
        try:
            for uid, entry in nvidia_checkpoint.entries_of_boot(checkpoint, boot).items():
                nvidia_checkpoint.record_of(uid, entry, boot)
        except FileNotFoundError:
            return
        except UNREADABLE as error:
            yield Problem(
                "ClaimsNotInherited",
                f"The checkpoint of NVIDIA's DRA driver is damaged ({quoted(error)}), so not all "
                "of its claims are watched.",
                f"Once their pods are gone, delete {checkpoint}.",
            )

    def compute_modes(self) -> Iterator[Problem]:
        """A claim for a whole GPU takes the mode as it finds it. A share sets its own."""
        driver, by_mode = self.nvidia.inventory.last_seen().driver, defaultdict(list)
        for gpu in self._offered("whole", "consumable"):
            # Read again last, as a claim may have come and gone in between.
            if (
                not gpu.mig
                and (mode := _mode(driver, gpu)) in _MODES
                and not self._mode_is_ours(gpu.name)
                and _mode(driver, gpu) == mode
            ):
                by_mode[mode].append(gpu)
        for mode, gpus in by_mode.items():
            yield Problem(
                "ComputeModeNotDefault",
                f"The compute mode of {', '.join(gpu.name for gpu in gpus)} is {_MODES[mode]} can "
                "run there.",
                'Unless that is intended, run "nvidia-smi --compute-mode DEFAULT --id '
                f'{",".join(gpu.uuid for gpu in gpus)}" on the node.',
            )

    def unclaimed_processes(self) -> Iterator[Problem]:
        """Such as an undrained pod of the device plugin, or another stack's MPS server."""
        driver, claimed = self.nvidia.inventory.last_seen().driver, self._claimed()
        free = [g for g in self._offered("whole", "consumable", "slices") if g.name not in claimed]
        free = [gpu for gpu in free if not gpu.is_dynamic]  # Such a one is not offered.
        busy = {gpu.name: pids for gpu in free if (pids := _foreign_pids(driver, gpu))}
        for name in sorted(busy.keys() - (self._claimed() if busy else set())):
            yield Problem(
                "GPUUsedWithoutClaim",
                f"{name} is offered as free, but is in use by "
                f"{', '.join(f'pid {pid}' for pid in busy[name][:_MAX_PIDS])}.",
                "Stop that, or leave the GPU alone with a profile of mode Excluded.",
            )

    def mps_daemons(self) -> Iterator[Problem]:
        """A tenant may run its own, and so may a device plugin that has the excluded GPUs."""
        daemons = [pid for pid in psutil.pids() if _is_foreign_daemon(pid)]
        inherited = self._inherited_daemons() if daemons else set()
        for pid in daemons:
            if pid in inherited or self.workloads.requests_of(pid):
                continue
            visible = _environment(pid).get("CUDA_VISIBLE_DEVICES", "")
            offered = self._offered("whole", "consumable", "slices")
            if not self._offered("excluded") or any(gpu.uuid in visible for gpu in offered):
                yield Problem(
                    "ForeignMPSDaemon",
                    "An MPS control daemon that this plugin did not start runs as "
                    f"{describe(pid)}, and its servers can lock claims out of their GPUs.",
                    "Remove the pod or the service that runs it, such as the device plugin's "
                    "mps-control-daemon.",
                )

    def other_dra_driver(self) -> Iterator[Problem]:
        for path in sorted(self.nvidia.directory.glob("dra*.sock")):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                probe.connect(str(path))
                pid = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # Its first field.
                if program_of(pid) == "gpu-kubelet-plugin":
                    yield Problem(
                        "OtherDRADriver",
                        f"NVIDIA's DRA driver also serves {DRIVER_NAME} here, at {quoted(path)}, "
                        "so the two overwrite each other's devices and claims.",
                        "Set resources.gpus.enabled=false in its Helm release.",
                    )

    def _offered(self, *kinds: str) -> list[Gpu]:
        gpus = self.nvidia.inventory.known_gpus()
        layouts = self.layouts.last_published(gpus)
        return [gpu for gpu in gpus if gpu.name in layouts and layouts[gpu.name].kind in kinds]

    def _records(self) -> list[Record]:
        """`doctor` also runs where no plugin ever has."""
        return self.records.all() if self.records.directory.exists() else []

    def _claimed(self) -> set[str]:
        """Admin access too."""
        return {device.gpu for record in self._records() for device in record.plan.devices}

    def _mode_is_ours(self, gpu: str) -> bool:
        return (self.resets.directory / gpu).exists() or any(
            gpu in record.earlier_compute_modes or (not record.has_name and gpu in record.plan.gpus)
            for record in self._records()
        )

    def _inherited_daemons(self) -> set[int]:
        uids = [record.plan.claim.uid for record in self._records() if record.inherited]
        daemons = [daemon for uid in uids for daemon in self.nvidia.daemons(uid)]
        return {process.pid for daemon in daemons for process in daemon.processes(CONTROL)}


def _mode(driver: Driver, gpu: Gpu) -> int | None:
    with _unless_lost():
        return compute_mode.read(driver, gpu)
    return None


def _foreign_pids(driver: Driver, gpu: Gpu) -> list[int]:
    with _unless_lost():
        return sorted(pid for pid in usage.pids_on(driver, gpu) if not _is_ours(pid))
    return []


@contextlib.contextmanager
def _unless_lost() -> Iterator[None]:
    """One lost GPU must not hide what is wrong with the others."""
    try:
        yield
    except DriverUnavailable:
        raise
    except PluginError:
        return


def _is_foreign_daemon(pid: int) -> bool:
    """The same program is also the client that sends commands, which keeps no lock file open."""
    with contextlib.suppress(OSError):
        if proc_text(pid, "comm") == f"{CONTROL[:_COMM_LENGTH]}\n" and not _is_ours(pid):
            # Not psutil's open_files, which leaves out files of another mount namespace.
            opened = (fd.readlink() for fd in Path(f"/proc/{pid}/fd").iterdir())
            return any(path.name == "control_lock" for path in opened)
    return False


def _is_ours(pid: int) -> bool:
    """A daemon or server of ours, also of `doctor`'s trial, which has no record here."""
    return directories.ENVIRONMENT.items() <= _environment(pid).items()


def _environment(pid: int) -> dict[str, str]:
    try:
        return dict(each.partition("=")[::2] for each in proc_text(pid, "environ").split("\0"))
    except OSError:
        return {}
