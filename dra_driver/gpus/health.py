"""Which GPUs are unhealthy, and why.

NVML can be asked at any time whether a GPU is lost or needs a reset. It reports an Xid only once,
so a fatal Xid is saved in a file until there is evidence that the GPU has recovered.

An ECC count stays up after an error that the driver has contained. Drivers before 570 do not say
whether they have, so there a count that rises while the plugin runs is saved like an Xid.
"""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import structlog

from dra_driver.concurrency.signals import Signal
from dra_driver.gpus import nvml
from dra_driver.gpus.driver import DriverUnavailable, driver_run
from dra_driver.gpus.gpu import Gpu, MigGpu
from dra_driver.gpus.inventory import Hardware, Inventory
from dra_driver.gpus.listing import physical_uuids
from dra_driver.host import files
from dra_driver.host.locks import LockFile

log = structlog.get_logger()

# By NVIDIA's Xid catalog, these are errors of one application, or only for information.
_HARMLESS_XIDS = frozenset({8, 11, 13, 31, 43, 45, 63, 68, 92, 93, 94, 109})
_CONTAINED_ECC_ERROR = 94
# How long the driver may take to ask for a recovery action after an Xid.
_RECOVERY_ACTION_DELAY = 60.0
_LOCK_TIMEOUT = 5.0
# Saved in place of an Xid's number.
_NEW_ECC_ERRORS = 0
# nvidia-smi refuses to reset a GPU that has an NVML client.
_RESET = (
    'Reboot the node, or drain it and run "dra-driver pause", "nvidia-smi --gpu-reset" and '
    '"dra-driver resume" there.'
)


class Fault(NamedTuple):
    kind: Literal["gpu-lost", "xid", "ecc", "needs-reset"]
    value: str
    cause: str
    fix: str = _RESET

    @property
    def message(self) -> str:
        return f"{self.cause} {self.fix}"


class Vitals(NamedTuple):
    is_lost: bool | None
    """None if NVML failed in a way that says nothing about the GPU."""
    ecc_errors: int | None
    """Uncorrected ones, since the last reset."""
    needs_recovery: bool | None
    """None on drivers before 570, which do not say."""


class _SavedXid(msgspec.Struct, frozen=True, rename="camel"):
    xid: int
    time: float
    driver_run: str
    needed_recovery: bool = False


class Health:
    def __init__(
        self,
        inventory: Inventory,
        directory: Path,
        lock: LockFile,
        ignored_xids: Collection[int],
        dynamic: Callable[[Hardware], Collection[str]] = lambda _: (),
    ) -> None:
        """`dynamic` names the GPUs whose MIG devices are created on demand."""
        self._dynamic = dynamic
        self.faults: Mapping[str, Fault] = {}
        """By GPU name, as last checked."""
        self.has_checked = False
        self.on_change = Signal()
        self.on_xid = Signal()
        """Sent when an Xid has arrived, so that check() can run at once."""
        self._inventory, self._directory, self._lock = inventory, directory, lock
        self._ignored = _HARMLESS_XIDS.union(ignored_xids)
        self._faulty: list[tuple[Gpu, Fault]] = []
        self._lost: set[str] = set()
        self._responding: set[str] = set()
        self._ecc_errors: dict[str, int] = {}
        self._contained_at: dict[str, float] = {}
        self._unsaved: dict[str, _SavedXid] = {}  # On a full disk.

    def fault_concerning(self, gpu: Gpu) -> Fault | None:
        """Its own, or that of a device which shares hardware with it."""
        shared = (fault for each, fault in self._faulty if _concerns(each, gpu))
        return self._own_fault(gpu) or next(shared, None)

    def follow_xids(self) -> None:
        """Saves the Xids of the GPUs that check() has seen. It blocks until an error ends it."""
        for xid in nvml.xids():
            self._receive(xid)

    def check(self) -> None:
        with contextlib.suppress(DriverUnavailable):
            hardware = self._with_returned_gpus(self._inventory.last_seen())
            nvml.follow_xids_of(each.uuid for each in hardware.cards.values())
            readings = _read_vitals(hardware)
            for gpu in self._subjects(hardware):
                self._save_new_ecc_errors(gpu, readings[gpu.physical_uuid])
            with_xid = {*files.names_in(self._directory), *self._unsaved}
            gpus = self._subjects(hardware, with_xid)
            found = [
                self._check_gpu(g, readings[g.physical_uuid], _key(g) in with_xid) for g in gpus
            ]
            self._publish(self._by_name(gpus, found))
            for key in with_xid - set(map(_key, gpus)):
                if (saved := self._load(key)) and saved.driver_run != driver_run():
                    self._remove(key)

    def look(self) -> None:
        """Like check(), for `status` and `doctor`: it changes no saved Xid."""
        hardware = self._inventory.last_seen()
        gpus = self._subjects(
            hardware, files.names_in(self._directory) if self._directory.exists() else ()
        )
        readings, found = _read_vitals(hardware), []
        for gpu in gpus:
            saved = self._load(_key(gpu))
            xid = saved.xid if saved and saved.driver_run == driver_run() else None
            found.append(self._fault_from(gpu, readings[gpu.physical_uuid], xid))
        self.faults = self._by_name(gpus, found)

    def _subjects(self, hardware: Hardware, with_xid: Collection[str] = ()) -> list[Gpu]:
        """The devices that exist, the GPUs that the plugin cuts, and their places with an Xid."""
        found = {_key(gpu): gpu for gpu in hardware.gpus.values()}
        for gpu in self._cut(hardware):
            found.setdefault(gpu.uuid, gpu.whole)
        for gpu in hardware.mig.values() if with_xid else ():
            places = {_key(each): each for each in gpu.partitions.values()}
            found = {key: places[key] for key in with_xid if key in places} | found
        return list(found.values())

    def _cut(self, hardware: Hardware) -> list[MigGpu]:
        names = self._dynamic(hardware)
        return [gpu for gpu in hardware.mig.values() if gpu.is_changed or gpu.name in names]

    def _own_fault(self, gpu: Gpu) -> Fault | None:
        return next((fault for each, fault in self._faulty if each.name == gpu.name), None)

    def _by_name(self, gpus: list[Gpu], found: list[Fault | None]) -> dict[str, Fault]:
        self._faulty = [(gpu, fault) for gpu, fault in zip(gpus, found, strict=True) if fault]
        return {gpu.name: fault for gpu in gpus if (fault := self.fault_concerning(gpu))}

    def _with_returned_gpus(self, hardware: Hardware) -> Hardware:
        """Scans again if a GPU that the last scan could not read answers, as no event says so."""
        before = self._responding
        self._responding = set(filter(None, physical_uuids(hardware.driver)))
        if self._responding - before - {each.uuid for each in hardware.cards.values()}:
            self._inventory.rescan()
        return self._inventory.last_seen()

    def _save_new_ecc_errors(self, gpu: Gpu, now: Vitals) -> None:
        if now.ecc_errors is None or now.needs_recovery is not None or gpu.is_dynamic:
            return
        has_risen = now.ecc_errors > self._ecc_errors.get(gpu.uuid, now.ecc_errors)
        if has_risen:
            with self._lock.hold("health", _LOCK_TIMEOUT):
                if self._load(gpu.uuid) is None:
                    self._save(gpu.uuid, _SavedXid(_NEW_ECC_ERRORS, time.time(), driver_run()))
        self._ecc_errors[gpu.uuid] = now.ecc_errors

    def _publish(self, faults: dict[str, Fault]) -> None:
        before, self.faults = self.faults, faults
        was_known, self.has_checked = self.has_checked, True
        for name in before.keys() - faults.keys():
            log.info("A GPU has recovered", device=name)
        for name, fault in faults.items() - before.items():
            log.error("A GPU is unhealthy", device=name, reason=fault.message)
        if faults != before or not was_known:
            self.on_change.send()

    def _check_gpu(self, gpu: Gpu, now: Vitals, has_saved_xid: bool) -> Fault | None:
        if now.is_lost:
            self._lost.add(_key(gpu))
            return self._fault_from(gpu, now, None)
        if now.is_lost is None and (own := self._own_fault(gpu)):
            return own
        came_back = _key(gpu) in self._lost
        self._lost.discard(_key(gpu))
        xid = self._unresolved_xid(gpu, now, came_back) if has_saved_xid else None
        return self._fault_from(gpu, now, xid)

    def _fault_from(self, gpu: Gpu, now: Vitals, xid: int | None) -> Fault | None:
        if now.is_lost:
            return Fault("gpu-lost", "", f"{gpu.name} has fallen off the bus.", "Reboot the node.")
        if xid:
            fix = _RESET
            if now.needs_recovery is None:
                fix += (
                    " Drivers before 570 do not report resets. After resetting the GPU, delete "
                    f"{self._directory / _key(gpu)} on the node."
                )
            return Fault("xid", str(xid), f"{gpu.name} reported the fatal Xid {xid}.", fix)
        if xid == _NEW_ECC_ERRORS or (now.ecc_errors and now.needs_recovery):
            return Fault("ecc", "", f"{gpu.name} has uncorrected ECC errors.")
        if now.needs_recovery:  # Such as after an Xid that came while no plugin ran.
            return Fault("needs-reset", "", f"The driver says {gpu.name} needs a reset.")
        return None

    def _unresolved_xid(self, gpu: Gpu, now: Vitals, came_back: bool) -> int | None:
        with self._lock.hold("health", _LOCK_TIMEOUT):
            if (saved := self._load(_key(gpu))) is None:
                return None
            driver_has_decided = (
                saved.needed_recovery or time.time() - saved.time > _RECOVERY_ACTION_DELAY
            )
            has_recovered = now.needs_recovery is False and driver_has_decided
            was_reset = came_back or saved.driver_run != driver_run()
            if has_recovered or was_reset or self._is_harmless(gpu, saved, now):
                self._remove(_key(gpu))
                return None
            if now.needs_recovery and not saved.needed_recovery:
                self._save(_key(gpu), msgspec.structs.replace(saved, needed_recovery=True))
            return saved.xid

    def _is_harmless(self, gpu: Gpu, saved: _SavedXid, now: Vitals) -> bool:
        if saved.xid != _NEW_ECC_ERRORS:
            return saved.xid in self._ignored
        contained_at = self._contained_at.get(gpu.physical_uuid, -math.inf)
        return now.ecc_errors == 0 or abs(contained_at - saved.time) < _RECOVERY_ACTION_DELAY

    def _receive(self, xid: nvml.Xid) -> None:
        is_fatal = xid.number not in self._ignored
        if xid.number == _CONTAINED_ECC_ERROR:
            self._contained_at[xid.physical_uuid] = time.time()
        hardware = self._inventory.known()
        known = self._subjects(hardware) if hardware else []
        on_gpu = [gpu for gpu in known if gpu.physical_uuid == xid.physical_uuid]
        inside = [gpu for gpu in on_gpu if gpu.mig and gpu.mig.gpu_instance == xid.gpu_instance]
        is_of_all = xid.gpu_instance is None
        whole = [gpu for gpu in on_gpu if not gpu.mig or (is_of_all and not gpu.is_dynamic)]
        places = [
            place
            for parent in (self._cut(hardware) if hardware else ())
            for gpu in inside
            if (place := parent.partitions.get(gpu.name))
        ]
        affected = {_key(gpu): gpu.name for gpu in (inside + places or whole)}
        # No GPU is known while scans fail, which a fatal Xid can cause.
        for uuid, name in affected.items() if on_gpu else [(xid.physical_uuid,) * 2]:
            log.warning("Xid", device=name, xid=xid.number, fatal=is_fatal)
            if is_fatal:
                with self._lock.hold("health", _LOCK_TIMEOUT):
                    self._save(uuid, _SavedXid(xid.number, time.time(), driver_run()))
        self.on_xid.send()

    def _load(self, uuid: str) -> _SavedXid | None:
        if saved := self._unsaved.get(uuid):
            return saved
        try:
            return msgspec.json.decode((self._directory / uuid).read_bytes(), type=_SavedXid)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _save(self, uuid: str, saved: _SavedXid) -> None:
        content = msgspec.json.encode(saved)
        try:
            files.write_atomically(self._directory / uuid, content, mode=0o600, durable=False)
            self._unsaved.pop(uuid, None)
        except OSError as error:
            log.warning("Cannot save an Xid: a restart will lose it", reason=str(error))
            self._unsaved[uuid] = saved

    def _remove(self, uuid: str) -> None:
        self._unsaved.pop(uuid, None)
        with contextlib.suppress(OSError):  # A read-only disk must not end the checks.
            files.remove(self._directory / uuid, durable=False)


def _read_vitals(hardware: Hardware) -> dict[str, Vitals]:
    uuids = {each.uuid for each in hardware.cards.values()}
    return nvml.call(hardware.driver, "check the GPUs", dict[str, Vitals], "vitals", uuids)


def _key(gpu: Gpu) -> str:
    """Names a saved Xid. That of a created instance is about its place, and outlasts it."""
    return f"{gpu.physical_uuid}.{gpu.mig.label}" if gpu.mig and gpu.is_dynamic else gpu.uuid


def _concerns(faulty: Gpu, gpu: Gpu) -> bool:
    """The fault of a MIG device that was made by hand is under its UUID, and is its own alone."""
    if faulty.physical_uuid != gpu.physical_uuid or (faulty.mig and not faulty.is_dynamic):
        return False
    return not (faulty.mig and gpu.mig) or faulty.mig.placement.overlaps(gpu.mig.placement)
