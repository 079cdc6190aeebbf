"""Begins a pause unless a claim is prepared, and waits until the plugin has closed the driver.

This command writes the pause and then looks for records. A prepare writes its record and then asks
the inventory, which looks for a pause. So at least one of the two sees the other, and gives up.
"""

import argparse
import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from dra_driver.cli import durations, offline
from dra_driver.cli.output import FINE, PROBLEM_FOUND, Report, show
from dra_driver.errors import PluginError
from dra_driver.gpus import pause
from dra_driver.gpus.nvml import child
from dra_driver.host.locks import LockFile
from dra_driver.host.processes import Process, live_thread, proc_text
from dra_driver.settings import Settings

_LOCK_TIMEOUT = 10.0
# Without persistence mode, closing the driver shuts the GPUs down in turn.
_EXIT_TIMEOUT = 30.0
_DRIVER_FILES = re.compile(r"/dev/nvidia|/libnvidia-ml\.so|/libcuda\.so")


class DriverUser(Report, frozen=True):
    pid: int
    name: str


class Pause(Report, frozen=True):
    node: str
    paused_until: str | None
    claims: list[str] = []
    """The prepared claims that stand in the way, as namespace/name."""
    problems: list[str] = []
    other_processes: list[DriverUser] = []
    """They use the driver and are not the plugin's, so they may still block a reset."""


def main(arguments: argparse.Namespace) -> int:
    seconds = durations.seconds("--duration", arguments.duration)
    report = _pause(offline.read_settings(arguments)[0], seconds)
    show(report, arguments.output, _as_text)
    return PROBLEM_FOUND if report.problems else FINE


@contextlib.contextmanager
def locked_file(settings: Settings) -> Iterator[Path]:
    directory = settings.plugin_directory
    if not (directory / "claims").is_dir():
        raise PluginError(
            f"No plugin has run with {directory}.",
            "If the kubelet's root is elsewhere, pass --kubelet-plugins-directory-path.",
        )
    with LockFile(directory / "lock").hold("the pause", _LOCK_TIMEOUT):
        yield directory / pause.FILE_NAME


def _pause(settings: Settings, seconds: int) -> Pause:
    records = offline.open_parts(settings).records
    with locked_file(settings) as file:
        if not (prepared := records.all()):
            until = pause.begin(file, seconds)
            if prepared := records.all():
                pause.end(file)
        if prepared:
            claims = sorted(str(record.plan.claim) for record in prepared)
            problem = (
                f"Claims are prepared on this node: {', '.join(claims)}. "
                "Drain the node or delete their pods, and run this again."
            )
            return Pause(settings.node_name, pause.until(file), claims, [problem])

    deadline = time.monotonic() + _EXIT_TIMEOUT
    problems = [
        f"The plugin's NVML process, pid {process.pid}, is stuck inside the driver. "
        "Look for Xid errors in dmesg, and reboot the node."
        for process in _nvml_children(file)
        if not process.wait(max(deadline - time.monotonic(), 0))
    ]
    users = [DriverUser(pid, _name_of(pid)) for pid in psutil.pids() if _uses_driver(pid)]
    problems += [
        f"Pid {user.pid} is an older dra-driver, which cannot pause. "
        "Finish the upgrade, and run this again."
        for user in users
        if user.name == "dra-driver"
    ]
    if problems:
        with locked_file(settings) as file:
            pause.end(file)
        return Pause(settings.node_name, None, problems=problems)
    return Pause(settings.node_name, until, other_processes=users)


def _nvml_children(file: Path) -> Iterator[Process]:
    """One that starts later sees the pause before it loads NVML."""
    for process in filter(None, map(Process.open, psutil.pids())):
        if _name_of(process.pid) == child.NAME:
            arguments = proc_text(process.pid, "cmdline")  # Empty while it exits.
            if not arguments or f"\0{file}\0" in arguments:
                yield process


def _uses_driver(pid: int) -> bool:
    thread, held = live_thread(pid), []
    with contextlib.suppress(OSError):
        held.append(proc_text(thread, "maps"))
        for descriptor in Path(f"/proc/{thread}/fd").iterdir():
            with contextlib.suppress(OSError):
                held.append(str(descriptor.readlink()))
    return any(map(_DRIVER_FILES.search, held))


def _name_of(pid: int) -> str:
    return proc_text(pid, "comm").strip().encode(errors="replace").decode()


def _as_text(report: Pause) -> Iterator[str]:
    if report.problems:
        yield from [f"Cannot pause node {report.node}.", *report.problems]
        return
    yield f"Node {report.node}: the plugin has closed the NVIDIA driver, and offers no GPU."
    yield f'That lasts until {report.paused_until}, or until "dra-driver resume".'
    if report.other_processes:
        yield from ["", "These processes still use the driver, and can block a reset or rmmod:"]
        yield from (f"- {user.name} (pid {user.pid})" for user in report.other_processes)
