"""Keeps each prepared claim as its record says, without being asked by the kubelet.

A claim is reconciled when its record or CDI file changes, when one of its daemons exits or freezes,
and when the hardware changes. Most times a quick look is enough. Applying the steps again costs
more, and is done only for the claims in `_to_apply`.
"""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import structlog

from dra_driver.claims.prepare import Claims, FilesLeft
from dra_driver.cluster.events import EventRecorder
from dra_driver.concurrency.queue import WorkQueue
from dra_driver.concurrency.signals import Signal
from dra_driver.concurrency.waiting import backoff
from dra_driver.controllers.monitors import Monitors
from dra_driver.controllers.unfit_daemons import stop_unfit
from dra_driver.errors import PluginError, as_plugin_error
from dra_driver.host.notifier import Notifier
from dra_driver.host.processes import Process
from dra_driver.mps.daemon import Daemon
from dra_driver.mps.namespaces import Namespace, server_of
from dra_driver.plan.allocation import is_uid
from dra_driver.plan.model import Record, owner_of
from dra_driver.problems import Problem, Problems

log = structlog.get_logger()

BUSY_DELAY = 0.1
"""For a claim on which somebody else is at work."""
_WAITING_FOR_CLIENTS_DELAY = 1.0
_FILES_LEFT = "files of released claims"
# Without its daemon a claim has no limits, so the first few exits in a row are repaired at once.
_FREE_RESTARTS = 3
_RESTART_PAUSES = 1.0, 30.0
_STABLE_SECONDS = 60.0


class _Exit(NamedTuple):
    in_a_row: int = 0
    time: float = 0.0
    pause: float = 0.0


class Supervisor:
    def __init__(
        self,
        claims: Claims,
        monitors: Monitors,
        problems: Problems,
        events: EventRecorder,
        notifier: Notifier,
        queue: WorkQueue,
    ) -> None:
        self.on_reconciled = Signal()
        self.on_partial_record = Signal()
        self.on_files_removed = Signal()
        self._claims, self._monitors, self._notifier = claims, monitors, notifier
        self._records, self._daemons = claims.records, claims.in_use.daemons
        self._conditions, self._problems, self._events = monitors.conditions, problems, events
        self._requeue = partial(queue.add, self.reconcile)
        self._watched: dict[str, dict[str, Process]] = {}  # By claim and daemon.
        self._servers: dict[str, dict[str, Process]] = {}  # The same, of v3 pools.
        self._last_exits: dict[str, _Exit] = {}  # By daemon.
        self._to_apply: set[str] = set()
        self._faulty_gpus: set[str] = set()
        self._hardware = claims.in_use.inventory.known()
        monitors.on_frozen.append(self._requeue)

    def adopt(self) -> None:
        """Watches every daemon first, which is quick. Applying all records takes longer."""
        # Through the directory, so that what the other plugin pod prepares is seen as well.
        self._notifier.on_entries(self._records.directory, self._records.file_changed)
        records = self._records.all()
        self.apply_again()
        for record in records:
            if not record.is_partial:
                with contextlib.suppress(PluginError, OSError):  # `reconcile` will report it.
                    self._watch_daemons(record)
        daemons = sum(map(len, self._watched.values()))
        log.info("Adopted claims", claims=len(records), daemons=daemons)

    def uids(self) -> set[str]:
        """Also of the claims that have only a daemon or files left."""
        owners = filter(is_uid, map(owner_of, self._daemons.names()))
        return self._records.uids().union(self._records.disowned, owners, self._watched.copy())

    def apply_again(self, *uids: str) -> None:
        """Without UIDs, for all claims."""
        for uid in uids or self._records.uids():
            self._to_apply.add(uid)
            self._requeue(uid)

    def note_hardware(self) -> None:
        """A MIG device that comes or goes concerns no claim on another device."""
        before, now = self._hardware, self._claims.in_use.inventory.known()
        self._hardware = now
        if not (before and now and replace(before, cards=now.cards) == now):
            self.apply_again()
            return
        for record in self._records.all():
            if any(before.gpus.get(d.gpu) != now.gpus.get(d.gpu) for d in record.plan.devices):
                self.apply_again(record.plan.claim.uid)

    def note_faults(self, faulty_gpus: Iterable[str]) -> None:
        """A reset undoes a GPU's settings, and repairs on it may be backing off."""
        before, self._faulty_gpus = self._faulty_gpus, set(faulty_gpus)
        if recovered := before - self._faulty_gpus:
            for record in self._records.all():
                if record.plan.gpus & recovered:
                    self.apply_again(record.plan.claim.uid)

    def reconcile(self, uid: str) -> None:
        with self._claims.locks.claim_if_free(uid) as is_free:
            if not is_free:  # Waiting would let a few slow prepares hold up every repair.
                self._requeue(uid, BUSY_DELAY)
                return
            try:
                if (record := self._records.read(uid)) is None:
                    self._forget(uid)
                elif record.is_partial:
                    self.on_partial_record.send(uid)
                    if record.is_damaged:  # What it was made from, the CDI file, may go.
                        self._records.write(record)
                else:
                    structlog.contextvars.bind_contextvars(**record.plan.claim.log_fields)
                    self._repair_or_report(record)
            finally:
                self.on_reconciled.send(uid)

    def _forget(self, uid: str) -> None:
        self._watched.pop(uid, None)
        self._servers.pop(uid, None)
        daemons = self._daemons.names()
        for name in set(self._last_exits) - daemons:
            self._last_exits.pop(name, None)
        self._conditions.keep_only(daemons.union(self._watched.copy()))
        self._to_apply.discard(uid)
        self._monitors.forget(uid)
        had_files_left = uid in self._records.disowned
        try:
            self._claims.release(uid)  # Whatever has outlived the record.
        except FilesLeft as error:
            self._problems.report(_FILES_LEFT, [Problem.of("StateDirectoryNotWritable", error)])
            raise
        if had_files_left:
            self.on_files_removed.send()
        if not self._records.disowned:
            self._problems.clear(_FILES_LEFT)

    def _repair_or_report(self, record: Record) -> None:
        claim = record.plan.claim
        try:
            self._repair(record)
        except Exception as error:
            self._to_apply.add(claim.uid)
            bug = PluginError(f"{error}.", "See the dra-driver log on the node.")
            problem = Problem("RepairFailed", str(as_plugin_error(error) or bug))
            self._conditions.note(claim.uid, problem)
            self._events.warn(claim, problem.reason, problem.message)
            raise
        finally:
            self._watch_daemons(record)

    def _repair(self, record: Record) -> None:
        plan, uid = record.plan, record.plan.claim.uid
        daemons = [self._daemons.named(name) for name in plan.daemons]
        self._watch_specs()
        if not stop_unfit(plan, self._claims.in_use, self._claims.locks, self._monitors):
            self._requeue(uid, _WAITING_FOR_CLIENTS_DELAY)
        are_up = all(each.process() and each.directories.is_open_to_clients() for each in daemons)
        if not (are_up and self._records.specs.devices(uid)):
            self._to_apply.add(uid)
        # Only now, or a daemon that exited a moment ago would be replaced without being counted.
        if (pause := max(map(self._restart_time, daemons), default=0) - time.monotonic()) > 0:
            self._to_apply.add(uid)
            self._requeue(uid, pause)
            return
        if uid in self._to_apply:
            self._to_apply.discard(uid)
            # Waiting for a hung driver under the claim's lock would hold up its unprepare.
            self._claims.in_use.inventory.last_seen()
            self._claims.apply(record)
            self._watch_specs()
            if plan.devices and not self._records.specs.exists(uid):  # Gone before it was watched.
                self._requeue(uid, BUSY_DELAY)
        self._conditions.clear(uid)

    def _restart_time(self, daemon: Daemon) -> float:
        """Counts an exit: a daemon that is gone, but still open to clients, was not stopped."""
        with self._claims.locks.daemon(daemon.name):
            last = self._last_exits.get(daemon.name, _Exit())
            if daemon.directories.is_open_to_clients() and daemon.process() is None:
                daemon.directories.close_to_clients()
                now = time.monotonic()
                in_a_row = 1 + (last.in_a_row if now - last.time <= _STABLE_SECONDS else 0)
                excess = in_a_row - _FREE_RESTARTS
                pause = backoff(excess - 1, *_RESTART_PAUSES) if excess > 0 else 0
                last = self._last_exits[daemon.name] = _Exit(in_a_row, now, pause)
                self._report_exit(daemon.name, pause)
            return last.time + last.pause

    def _report_exit(self, daemon: str, pause: float) -> None:
        when = f"in {pause:.0f} s, as it keeps exiting" if pause else "at once"
        problem = Problem(
            "MPSDaemonCrashLoop" if pause else "MPSDaemonExited",
            f"The MPS control daemon exited, and is restarted with its limits {when}. A CUDA "
            "process that starts in between runs without MPS and without limits.",
        )
        self._conditions.restarts[daemon] += 1
        self._conditions.note(daemon, problem)
        for record in self._records.all():
            if daemon in record.plan.daemons:
                self._events.warn(record.plan.claim, problem.reason, problem.message)

    def _watch_specs(self) -> None:
        """A container cannot restart without its CDI file. The directory itself may come and go."""
        with contextlib.suppress(FileNotFoundError, PluginError):
            self._notifier.on_entries(self._records.specs.directory, self._spec_changed)

    def _spec_changed(self, file_name: str) -> None:
        if not file_name or (uid := self._records.specs.uid_of(file_name)) in self._watched:
            self._requeue(file_name and uid, BUSY_DELAY)

    def _watch_daemons(self, record: Record) -> None:
        uid = record.plan.claim.uid
        watched = self._watched.setdefault(uid, {})
        for group in record.plan.mps_groups:
            process = watched.get(group.daemon)
            if process is None or process.has_exited():
                if process := self._daemons.named(group.daemon).process():
                    watched[group.daemon] = process
                    self._notifier.on_exit(process, partial(self._requeue, uid))
                elif uid not in self._to_apply:
                    self._requeue(uid, BUSY_DELAY)  # It exited before it could be watched.
            if process:
                self._monitors.follow(record.plan, group, process)
                if group.pooled_request and (pool := self._daemons.named(group.daemon)).is_v3():
                    self._watch_server(uid, Namespace.of(pool, uid, group.pooled_request))

    def _watch_server(self, uid: str, member: Namespace) -> None:
        """A v3 server takes its namespaces with it, and no client starts the next."""
        watched, pool = self._servers.setdefault(uid, {}), member.daemon
        server = watched.get(pool.name)
        if (server is None or server.has_exited()) and (server := server_of(pool)):
            watched[pool.name] = server
            self._notifier.on_exit(server, partial(self.apply_again, uid))
        if not (server and member.is_open()) and uid not in self._to_apply:
            self._to_apply.add(uid)
            self._requeue(uid, BUSY_DELAY)
