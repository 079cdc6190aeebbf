"""Starts the NVML child, calls it, and replaces it when a call hangs."""

import contextlib
import importlib.util
import marshal
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
import structlog

from dra_driver.errors import PluginError
from dra_driver.gpus import pause
from dra_driver.gpus.driver import Driver, DriverHung, DriverUnavailable
from dra_driver.gpus.nvml import child
from dra_driver.host.view import under

if TYPE_CHECKING:
    from typing_extensions import TypeForm

log = structlog.get_logger()

Answer = TypeVar("Answer")

_TIMEOUT = 10.0
# Without persistence mode each start of NVML wakes the GPUs in turn, which takes seconds apiece.
_START_TIMEOUT = 30.0
SLOW_TIMEOUT = 18.0
_SLOW = ("set_mig_mode", "create_instance", "destroy_instance")
# A process that is stuck inside the driver survives SIGKILL, and keeps its memory.
_MAX_CHILDREN = 4
_REAP_TIMEOUT = 0.2
_SEE_DMESG = "Look for Xid errors in dmesg."


class Xid(NamedTuple):
    number: int
    physical_uuid: str
    gpu_instance: int | None


def call(
    driver: Driver, what: str, answer: "TypeForm[Answer]", name: str, *arguments: object
) -> Answer:
    """Run a function of calls.py. `what` completes the sentence "NVML could not ..."."""
    timeout = _START_TIMEOUT if name == "gpus" else SLOW_TIMEOUT if name in _SLOW else _TIMEOUT
    process, deadline = _children.current(driver), time.monotonic() + timeout
    has_crashed = False
    while True:
        try:
            process.follow(_children.followed)
            kind, value = process.ask(name, arguments, deadline)
        except TimeoutError:
            _children.replace(process)
            message = f"NVML could not {what} within {timeout:.0f} s."
            raise DriverHung(message, _SEE_DMESG) from None
        if kind == child.ANSWER:
            converted: Answer = msgspec.convert(value, answer)
            return converted
        if kind == child.ERROR:
            raise PluginError(f"NVML could not {what}: {value}.")
        _children.stop(process)
        if kind == child.NOT_STARTED:
            raise DriverUnavailable(
                f"NVML of driver {driver.version} did not start: {value}.",
                "Check that nvidia-smi works on the node.",
            )
        if process.crash:
            if has_crashed:
                message = f"NVML could not {what}: its process crashed (status {process.crash})."
                raise DriverUnavailable(message, _SEE_DMESG)
            has_crashed = True
        process = _children.current(driver)  # Every call is safe to repeat.


def follow_xids_of(physical_uuids: Iterable[str]) -> None:
    """From the next call on, in this child and in later ones."""
    _children.followed = frozenset(physical_uuids)


def xids() -> Iterator[Xid]:
    """Never ends. Xids wait in a socket that outlives the children."""
    events = _children.xid_socket()
    while True:
        event = marshal.loads(events.recv(child.MAX_MESSAGE_BYTES))
        if isinstance(event, int):
            log.info("Following Xids", gpus=event)
        else:
            yield Xid(*event)


def restart() -> None:
    """NVML counts the GPUs only when it starts. This does not block: the next call restarts it."""
    _children.is_outdated = True
    _children.running()  # With no driver, or in a pause, no call comes to reap the child.


def pids() -> set[int]:
    return {each.process.pid for each in _children.running()}


class _Child:
    def __init__(self, driver: Driver, xid_socket: socket.socket) -> None:
        root, library = driver.root, str(under(driver.root.view, driver.nvml))
        # Stamped before they are checked, so that the child notices any change after the check.
        pause_file = str(root.pause_file or "")
        watched = {path: child.stamp(path) for path in (library, pause_file)}
        pause.refuse_if_paused(root)
        if not driver.is_still_installed():
            raise DriverUnavailable(f"Driver {driver.version} is no longer installed.")
        self.driver, self.started_at = driver, time.monotonic()
        self.has_answered, self.crash = False, 0
        self._followed: frozenset[str] = frozenset()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.settimeout(_TIMEOUT)
        namespace = str(root.host.proc / "ns/mnt") if root.host.is_outside else None
        on_host = str(under(root.host_path, driver.nvml))
        self._requests.send(marshal.dumps(((library, on_host, namespace), watched)))
        fds = [theirs.fileno(), xid_socket.fileno()]
        # `dra-driver pause` knows its plugin's children by the last argument.
        arguments = [_pynvml_directory(), *map(str, fds), pause_file]
        with theirs:
            # `user=` or `preexec_fn` would turn vfork into fork, which grpcio does not survive.
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", child.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=fds,
                cwd="/",
                start_new_session=True,
            )

    def follow(self, uuids: frozenset[str]) -> None:
        if uuids != self._followed:
            self._send("follow_xids", (uuids,), math.inf).close()
            self._followed = uuids

    def ask(self, name: str, arguments: tuple[Any, ...], deadline: float) -> tuple[str, Any]:
        """The kind of the answer is empty if the child has exited. Raises TimeoutError."""
        with self._send(name, arguments, deadline) as answer, contextlib.suppress(EOFError):
            answer.settimeout(max(deadline - time.monotonic(), 0.001))
            kind, value = marshal.loads(b"".join(iter(partial(answer.recv, 1 << 16), b"")))
            self.has_answered = True
            return kind, value
        if time.monotonic() >= deadline:
            raise TimeoutError
        return "", None

    def _send(self, name: str, arguments: tuple[Any, ...], deadline: float) -> socket.socket:
        answer, theirs = socket.socketpair()
        request = marshal.dumps((name, arguments, deadline))
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [request], [theirs.fileno()])
        return answer

    def stop(self) -> None:
        """It first gets a moment to pass on the Xids that it has."""
        self._requests.shutdown(socket.SHUT_RDWR)
        try:
            self.crash = self.process.wait(child.EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_REAP_TIMEOUT)
        if self.crash:
            log.error("The NVML process crashed", status=self.crash)


class _Children:
    """One child takes the calls. Any other is starting up to replace it, or has been killed."""

    def __init__(self) -> None:
        self.alive: list[_Child] = []
        self.followed: frozenset[str] = frozenset()
        self.is_outdated = False
        self._current: _Child | None = None
        self._xid_sockets: tuple[socket.socket, socket.socket] | None = None
        self._lock, self._replacing = threading.RLock(), threading.Lock()

    def xid_socket(self, *, of_child: bool = False) -> socket.socket:
        with self._lock:
            self._xid_sockets = self._xid_sockets or socket.socketpair(type=socket.SOCK_SEQPACKET)
            return self._xid_sockets[of_child]

    def running(self) -> list[_Child]:
        """It also reaps those that have exited, however long after their kill."""
        return [each for each in self.alive if each.process.poll() is None]

    def current(self, driver: Driver) -> _Child:
        with self._lock:
            self.alive = self.running()
            if (running := self._current) and (
                self.is_outdated
                or (driver.identity != running.driver.identity and driver.is_still_installed())
            ):
                self.stop(running)
            if self._current is None:
                self.is_outdated = False
                self._current = self._start(driver)
            return self._current

    def stop(self, process: _Child) -> None:
        with self._lock:
            if self._current is process:
                self._current = None
                process.stop()

    def replace(self, hung: _Child) -> None:
        """The hung child goes on until another is ready: it still has the other GPUs and the Xids.

        That matters because a GPU that hangs a call can also keep NVML from starting again.
        """
        if not hung.has_answered:
            if time.monotonic() - hung.started_at >= _START_TIMEOUT:
                self.stop(hung)
        elif self._replacing.acquire(blocking=False):
            threading.Thread(target=self._replace, args=(hung,), daemon=True).start()

    def _replace(self, hung: _Child) -> None:
        try:
            with self._lock:
                if self._current is not hung:
                    return
                spare = self._start(hung.driver)
            with contextlib.suppress(TimeoutError):
                deadline = time.monotonic() + _START_TIMEOUT
                kind, _ = spare.ask("follow_xids", (self.followed,), deadline)
                with self._lock:
                    if kind == child.ANSWER and self._current is hung:
                        log.warning("Replacing the NVML process, in which a call hung")
                        self._current, spare = spare, hung
            spare.stop()
        except (PluginError, OSError) as error:
            log.warning("Cannot replace the NVML process, in which a call hung", reason=str(error))
        finally:
            self._replacing.release()

    def _start(self, driver: Driver) -> _Child:
        if len(self.running()) >= _MAX_CHILDREN:
            raise DriverUnavailable(
                f"{_MAX_CHILDREN} NVML processes are stuck inside the NVIDIA driver.",
                f"{_SEE_DMESG} Reboot the node if they stay.",
            )
        try:
            started = _Child(driver, self.xid_socket(of_child=True))
        except OSError as error:
            raise DriverUnavailable(
                f"Cannot start the NVML process: {error}.",
                "Check the plugin pod's memory and pid limits.",
            ) from error
        self.alive = [*self.alive, started]
        return started


@cache
def _pynvml_directory() -> str:
    """The child runs without `site`. Finding the module does not import it."""
    spec = importlib.util.find_spec("pynvml")
    return os.path.dirname(spec.origin or "") if spec else ""


_children = _Children()
