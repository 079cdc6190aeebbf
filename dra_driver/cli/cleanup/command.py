"""Releases the claims that nothing uses, and names the others."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Literal

import psutil

from dra_driver.claims.in_use import cuda_programs, describe_processes
from dra_driver.cli import offline
from dra_driver.cli.doctor import scratch
from dra_driver.cli.output import FINE, PROBLEM_FOUND, Report, show, table
from dra_driver.controllers.mig import MigUpkeep
from dra_driver.errors import PluginError, explain
from dra_driver.host.locks import LockTimeout
from dra_driver.kubelet.sockets import Sockets
from dra_driver.parts import Parts
from dra_driver.plan.allocation import ClaimRef, is_uid
from dra_driver.plan.model import ClaimPlan, MpsGroup, Record, owner_of
from dra_driver.state import records

Outcome = Literal["released", "idle", "in use", "failed"]


class Claim(Report, frozen=True):
    namespace: str
    name: str
    uid: str
    gpus: list[str]
    outcome: Outcome
    reason: str | None


class Cleanup(Report, frozen=True):
    folder: str
    claims: list[Claim]
    problems: list[str]

    @property
    def is_complete(self) -> bool:
        return not self.problems and all(c.outcome in ("released", "idle") for c in self.claims)


def main(arguments: argparse.Namespace) -> int:
    settings, _ = offline.read_settings(arguments)
    parts = offline.open_parts(settings)
    claims, problems = [], []
    if parts.records.directory.exists():
        with _instead_of_the_plugin(parts):
            claims = [_clean(parts, each, arguments.dry_run) for each in _records(parts)]
            if not arguments.dry_run:
                problems = _sweep(parts)
    report = Cleanup(str(settings.plugin_directory), claims, problems)
    show(report, arguments.output, _as_text)
    return FINE if report.is_complete else PROBLEM_FOUND


@contextlib.contextmanager
def _instead_of_the_plugin(parts: Parts) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(parts.locks.leadership())
        except LockTimeout:
            raise PluginError(
                "The plugin is running on this node, and releases claims itself.",
                "Uninstall it first, or delete the pods whose claims should go.",
            ) from None
        yield


def _records(parts: Parts) -> list[Record]:
    """Also one for each daemon that has outlived its record."""
    found = {record.plan.claim.uid: record for record in parts.records.all()}
    daemons = sorted(parts.daemons.names())
    for uid in set(filter(is_uid, map(owner_of, daemons))) - found.keys():
        groups = tuple(MpsGroup(name) for name in daemons if owner_of(name) == uid)
        plan = ClaimPlan(ClaimRef.unnamed(uid), (), groups)
        found[uid] = Record(records.VERSION, plan)
    return sorted(found.values(), key=lambda record: str(record.plan.claim))


def _clean(parts: Parts, record: Record, dry_run: bool) -> Claim:
    plan, claim = record.plan, record.plan.claim
    outcome: Outcome = "idle"
    try:
        with parts.locks.claim(claim.uid):
            if reason := _use_of(parts, record):
                outcome = "in use"
            elif not dry_run:
                parts.claims.release(claim.uid)
                outcome = "released"
    except (PluginError, OSError) as error:
        outcome, reason = "failed", explain(error) or str(error)
    return Claim(claim.namespace, claim.name, claim.uid, sorted(plan.gpus), outcome, reason)


def _use_of(parts: Parts, record: Record) -> str | None:
    # A container that is not on its GPU right now may still go there later.
    containers = {parts.workloads.container_of(pid, record.plan.claim) for pid in psutil.pids()}
    if running := sorted("/".join(each) for each in containers if each):
        return f"still running: {', '.join(running)}"
    if parts.in_use.is_idle(record):
        return None
    is_blind = parts.inventory.is_stale() and not parts.in_use.has_container(record.plan)
    if is_blind and (pids := cuda_programs()):
        return (
            f"NVML does not start, and CUDA is loaded in {describe_processes(pids)}: "
            "end that, or repair the driver"
        )
    return "a process is on its GPU or in one of its containers"


def _sweep(parts: Parts) -> list[str]:
    """Removes what belongs to no claim, and says what could not be removed."""
    settings = parts.settings
    parts.pools.remove_empty()
    parts.resets.retry_all()
    mig = MigUpkeep(parts.mig_instances, parts.dynamic_mig, parts.locks, parts.problems)
    stuck = [problem.message for problem in mig.tidy()]
    parts.hooks.copies.collect(parts.specs.mention)
    scratch.remove_abandoned(settings)
    registrar = settings.kubelet_registrar_directory_path
    Sockets.of_instance(registrar, settings.plugin_directory, "").remove_abandoned()
    wanted = {name for record in parts.records.all() for name in record.plan.daemons}
    unkillable = [
        f"Processes of MPS daemon {name} survived SIGKILL. Reboot the node."
        for name in sorted(parts.daemons.names() - wanted)
        if not (daemon := parts.daemons.named(name)).directories.pipe.exists()
        and daemon.cgroup.pids()
    ]
    if parts.inventory.is_stale() and parts.inventory.created.all():
        stuck.append(
            "MIG devices that the plugin created remain. Run this when the driver answers."
        )
    return (
        unkillable
        + stuck
        + [
            f"The compute mode or time slice of {gpu} is not restored yet. "
            "Run this again when its driver answers and its claims are gone."
            for gpu in sorted(parts.resets.gpus())
        ]
    )


def _as_text(report: Cleanup) -> Iterator[str]:
    if report.claims:
        yield from table(
            ["CLAIM", "GPUS", "OUTCOME", "REASON"],
            (
                [f"{c.namespace}/{c.name}", ",".join(c.gpus), c.outcome, c.reason]
                for c in report.claims
            ),
        )
        yield ""
    yield from report.problems
    outcomes = {claim.outcome for claim in report.claims}
    if "idle" in outcomes:
        yield "Nothing was changed. Without --dry-run, the idle claims are released."
    if "in use" in outcomes:
        yield "Delete the pods of the claims that are in use, then run this again."
    if report.is_complete and "idle" not in outcomes:
        yield f"No claim is left in {report.folder}."
