"""Processes held by pidfd, so that a reused pid is never mistaken for them."""

import contextlib
import errno
import math
import os
import re
import select
import signal
import time
import weakref
from pathlib import Path

import psutil

from dra_driver.host.files import read_bytes

# Positions in /proc/PID/stat, after the name.
_SESSION, _FLAGS, _CHILDREN_PAGE_FAULTS, _START_TIME, _PENDING_SIGNALS = 3, 6, 8, 19, 28
_PF_EXITING = 4


class Process:
    """Open it first and check who it is afterwards: the check then stays true."""

    def __init__(self, pid: int, pidfd: int) -> None:
        self.pid = pid
        self._pidfd = pidfd
        weakref.finalize(self, os.close, pidfd)

    @classmethod
    def open(cls, pid: int) -> "Process | None":
        try:
            return cls(pid, os.pidfd_open(pid)) if pid > 0 else None
        except OSError as error:
            if error.errno in (errno.ESRCH, errno.ENOENT, errno.EINVAL):  # Gone, or a thread's id.
                return None
            raise

    def fileno(self) -> int:
        """Becomes readable when the process exits."""
        return self._pidfd

    def wait(self, timeout: float) -> bool:
        """Whether the process exited within the time."""
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def has_exited(self) -> bool:
        return self.wait(0)

    def descends_from(self, other: "Process") -> bool:
        try:
            return any(parent.pid == other.pid for parent in psutil.Process(self.pid).parents())
        except psutil.Error:
            return False

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)


def uid_of(pid: int) -> int | None:
    try:
        return psutil.Process(pid).uids().effective
    except (psutil.Error, ValueError):
        return None


def start_time(pid: int) -> float:
    """On the clock of `now`. Infinite if the process has exited."""
    fields = _stat(pid)
    return int(fields[_START_TIME]) / os.sysconf("SC_CLK_TCK") if fields else math.inf


def is_ending(pid: int) -> bool:
    """It has exited or been killed. A GPU's driver can take seconds to let go of it."""
    if not (fields := _stat(live_thread(pid))):
        return True
    is_killed = int(fields[_PENDING_SIGNALS]) >> (signal.SIGKILL - 1) & 1
    return bool(is_killed or int(fields[_FLAGS]) & _PF_EXITING)


def own_pid(pid: int) -> int:
    """As the process's container knows it."""
    found = re.search(r"^NSpid:.*\t(\d+)$", proc_text(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else pid


def process_of_thread(thread: int) -> int:
    """The same number if that is a process, or nothing at all."""
    if Process.open(thread):  # The usual case, and quicker than /proc.
        return thread
    found = re.search(r"^Tgid:\t(\d+)$", proc_text(thread, "status"), re.MULTILINE)
    return int(found[1]) if found else thread


def in_first_pid_namespace() -> bool:
    return os.stat("/proc/self/ns/pid").st_ino == 0xEFFFFFFC  # The kernel's PROC_PID_INIT_INO.


def children_page_faults(pid: int) -> int:
    """It grows whenever the process has waited for a child, however short-lived."""
    fields = _stat(pid)
    return int(fields[_CHILDREN_PAGE_FAULTS]) if fields else 0


def leads_session_as(pid: int, program: str) -> bool:
    is_leader = _stat(pid)[_SESSION : _SESSION + 1] == [str(pid)]
    return is_leader and os.path.basename(proc_text(pid, "cmdline").partition("\0")[0]) == program


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def boot_id(root: Path = Path("/")) -> str:
    """A node that is itself a container, as on kind, mounts its own over the kernel's."""
    return read_bytes(root / "proc/sys/kernel/random/boot_id").decode().strip()


def _stat(pid: int) -> list[str]:
    """The fields after the name, which the process chooses."""
    return proc_text(pid, "stat").rpartition(")")[2].split()


def live_thread(pid: int) -> int:
    """/proc shows nothing of a process whose first thread has ended, except through another."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if _stat(pid)[:1] == ["Z"]:
            return max(map(int, os.listdir(f"/proc/{pid}/task")), key=pid.__ne__, default=pid)
    return pid


def program_of(pid: int) -> str | None:
    """None if the process has exited, or the plugin may not inspect it."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).removesuffix(" (deleted)")
    except OSError:
        return None


def has_open(pid: int, path: str) -> bool:
    """Goes by the end of the name, which a driver container's root comes before."""
    with contextlib.suppress(OSError):
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(fd).endswith(path):
                    return True
    return False


def describe(pid: int) -> str:
    """A process for a message. Its name is left out, as tenants read these messages."""
    uid = uid_of(pid)
    return f"pid {pid}" if uid is None else f"pid {pid} (uid {uid})"


def proc_text(pid: int, name: str) -> str:
    """A file of the process in /proc. Empty if it has exited."""
    try:
        return os.fsdecode(read_bytes(f"/proc/{pid}/{name}"))
    except (FileNotFoundError, ProcessLookupError):
        return ""
