"""Prepare and release, over a list of steps.

A prepare plans the claim, writes the plan to its record, and applies each step. A repeated
prepare, a plugin start, a reboot and a repair all apply the same steps again. Unprepare, the
rollback of a failed prepare and the collection of an orphan are all `release`, which needs neither
the API server nor a GPU driver. `reserve`, `apply` and `release` expect the claim's lock.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import structlog
from msgspec.structs import replace

from dra_driver.claims.in_use import InUse
from dra_driver.claims.planner import Planner
from dra_driver.claims.reserve import DeviceBusy, Reservations
from dra_driver.claims.steps import Step, Target
from dra_driver.concurrency import deadlines
from dra_driver.concurrency.waiting import attempts
from dra_driver.errors import PluginError, is_unwritable
from dra_driver.plan.allocation import ClaimRef, is_uid
from dra_driver.plan.model import ClaimPlan, Device, Record
from dra_driver.state.locks import Locks
from dra_driver.state.records import Records

log = structlog.get_logger()

# The kubelet retries a failed prepare only after a minute, so a busy device is waited for here.
_BUSY_TIMEOUT = 10.0
_ORPHAN_LOCK_TIMEOUT = 1.0


class FilesLeft(PluginError):
    """The claim is released, but its files cannot be removed from the disk. Release it again."""


@dataclass(frozen=True)
class Claims:
    records: Records
    locks: Locks
    planner: Planner
    reservations: Reservations
    in_use: InUse
    create: Step
    """Makes the claim's devices exist. The other steps see the hardware as it leaves it."""
    gpu_steps: Sequence[Step]
    """They change what all claims on a GPU share, and so are undone under the GPU's lock."""
    claim_steps: Sequence[Step]
    hand_out: Step
    """Writes the CDI file. From then on containers can start, so a failure is not rolled back."""

    def prepare(self, claim: ClaimRef) -> ClaimPlan:
        """When this returns, everything in the plan is in place and has been read back."""
        plan = self.planner.plan(claim, self.records.read(claim.uid))
        for _ in attempts(_BUSY_TIMEOUT, first_pause=0.1):
            try:
                with self.locks.claim(claim.uid), self._head_start(plan):
                    record = self.reserve(plan)  # On disk before any side effect.
                    with self._released_on_failure(record):
                        self.apply(record, recheck=True)
                    return record.plan
            except DeviceBusy as error:
                busy = error
                with contextlib.suppress(PluginError):
                    for holder in busy.holders:
                        self.release_if_orphan(holder.claim.uid)
        raise busy

    def apply(self, record: Record, *, recheck: bool = False) -> None:
        self.create.apply(Target(record.plan, self.planner.inventory.current(), recheck))
        target = Target(record.plan, self.planner.hardware_for(record.plan), recheck)
        for step in (*self.gpu_steps, *self.claim_steps, self.hand_out):
            step.apply(target)

    def unprepare(self, claim: ClaimRef) -> None:
        if is_uid(claim.uid):
            # The supervisor removes files that are left. The pod need not wait for that.
            with self.locks.claim(claim.uid), contextlib.suppress(FilesLeft):
                self.release(claim.uid)

    def release(self, uid: str) -> None:
        record = self.records.read_to_release(uid)
        disk_errors: list[OSError] = []
        with deadlines.lifted():
            for step in (self.hand_out, *reversed(self.claim_steps)):
                with _noting(disk_errors):
                    step.undo(record)
            # Of two claims that leave a GPU at once, one must see that it is the last.
            with self.locks.devices(record.plan.held):
                for step in (*reversed(self.gpu_steps), self.create):
                    with _noting(disk_errors):
                        step.undo(record)
                if not disk_errors:
                    with _noting(disk_errors):
                        self.records.remove(uid)  # Last, so that a crash leads to another release.
                if disk_errors:
                    self.records.disown(uid)
                    raise FilesLeft(
                        f"Cannot remove {disk_errors[0].filename}: {disk_errors[0].strerror}.",
                        "Check the node's disk. Pods can end, and their claims' files are removed "
                        "once it is writable.",
                    )

    def reserve(self, plan: ClaimPlan) -> Record:
        """The record to apply: a new one, or the one that the claim has already."""
        known = self.records.read(plan.claim.uid)
        if known is None or known.is_partial:
            return self.reservations.add(plan, replacing=known)
        if known.plan == plan:
            return known
        # The claim was allocated again, and the unprepare in between never reached the plugin.
        if self.in_use.is_idle(known):
            self.release(plan.claim.uid)
            return self.reservations.add(plan)
        if _as_used(known.plan) == _as_used(plan):
            return known
        raise DeviceBusy(known.plan.devices[0].name, [known.plan])

    def release_if_orphan(self, uid: str) -> bool:
        """Whether the claim is released by now. Raises ApiUnavailable rather than guess."""
        # Under the lock, no prepare can come between the API server's answer and the release.
        with self.locks.claim(uid, _ORPHAN_LOCK_TIMEOUT):
            if (record := self.records.read(uid)) is None:
                return True
            if self.planner.is_still_allocated(record) or not self.in_use.is_idle(record):
                return False
            with structlog.contextvars.bound_contextvars(**record.plan.claim.log_fields):
                self.release(uid)
                log.warning("Released an orphan: the claim is gone, and was never unprepared")
            return True

    def _head_start(self, plan: ClaimPlan) -> contextlib.AbstractContextManager[None]:
        """Work that has no side effect, and so can be done while the record is synced."""
        return self.in_use.daemons.head_start(plan.daemons, self.planner.inventory.driver)

    @contextlib.contextmanager
    def _released_on_failure(self, record: Record) -> Iterator[None]:
        try:
            yield
        except Exception:
            # A repeated prepare that fails must not take the claim from the pods that run on it.
            if not self.in_use.was_handed_out(record.plan):
                with contextlib.suppress(FilesLeft):
                    self.release(record.plan.claim.uid)
            raise


def _as_used(plan: ClaimPlan) -> list[Device]:
    """To a running pod it is all one who made its MIG device."""
    return [replace(device, partition=None) for device in plan.devices]


@contextlib.contextmanager
def _noting(disk_errors: list[OSError]) -> Iterator[None]:
    """A read-only disk must not keep daemons running or pods from ending."""
    try:
        yield
    except OSError as error:
        if not is_unwritable(error):
            raise
        disk_errors.append(error)
