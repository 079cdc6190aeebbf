"""Loads NVML and answers calls. Each has a thread, so that one that hangs delays no other."""

import _thread
import contextlib
import ctypes
import marshal
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

import pynvml

from dra_driver.gpus.nvml import calls, child, mig
from dra_driver.gpus.nvml.events import Follower
from dra_driver.host import syscalls

_MAX_CALLS = 32


class Server:
    def __init__(self, requests: socket.socket, xids: socket.socket) -> None:
        self.follower = Follower(partial(_send, xids))
        self._requests, self._free_threads = requests, threading.Semaphore(_MAX_CALLS)
        self._calls: dict[str, Callable[..., object]] = {
            each.__name__: each
            for each in (*calls.ALL, self.follower.follow_xids, self.set_mig_mode)
        }
        self._failure: str | None = None
        self._host_namespace: str | None = None

    def serve(self, library: str, on_host: str, host_namespace: str | None) -> None:
        self._host_namespace = host_namespace
        try:
            pynvml.nvmlLib = ctypes.CDLL(_detached(on_host, host_namespace) or library)
            pynvml.nvmlInit()
        except (OSError, pynvml.NVMLError) as error:
            self._failure = str(error)
        while self._free_threads.acquire():
            request, fds, _, _ = socket.recv_fds(self._requests, child.MAX_MESSAGE_BYTES, 1)
            if not request or self.follower.is_stopping:
                return
            _thread.start_new_thread(self._answer, (fds[0], request))

    def set_mig_mode(self, uuid: str, mode: int) -> str | None:
        """A subscription to Xids may count as a client of the GPU, or not outlast the change."""
        with self.follower.letting_go_of(uuid):
            return mig.set_mig_mode(uuid, mode)

    def _answer(self, fd: int, request: bytes) -> None:
        name, arguments, deadline = marshal.loads(request)
        with socket.socket(fileno=fd) as caller:
            if time.monotonic() < deadline:  # A caller that gave up may have rolled back by now.
                _send(caller, self._run(name, arguments))
        self._free_threads.release()

    def _run(self, name: str, arguments: tuple[object, ...]) -> tuple[str, object]:
        if self._failure:
            return child.NOT_STARTED, self._failure
        try:
            if self._calls[name] in calls.ON_THE_HOST:
                _enter(self._host_namespace)
            return child.ANSWER, self._calls[name](*arguments)
        except (OSError, pynvml.NVMLError) as error:
            return child.ERROR, str(error)


def _send(receiver: socket.socket, message: object) -> None:
    with contextlib.suppress(ConnectionError):
        receiver.sendall(marshal.dumps(message))  # type: ignore[arg-type]


def _enter(mount_namespace: str | None) -> None:
    """For this thread only, and until it ends."""
    if mount_namespace:
        with open(mount_namespace, "rb") as namespace:
            syscalls.unshare(syscalls.CLONE_FS)
            syscalls.setns(namespace.fileno())


def _detached(on_host: str, host_namespace: str | None) -> str | None:
    """The file in a copy of its mount, so that `umount` of the driver root is not refused."""
    directory, name = os.path.split(on_host)
    copies = []

    def copy() -> None:
        with contextlib.suppress(OSError):  # Without privileges.
            _enter(host_namespace)  # Only the mounts of one's own namespace can be copied.
            copies.append(syscalls.clone_mount(directory))

    in_host_namespace = threading.Thread(target=copy)
    in_host_namespace.start()
    in_host_namespace.join()
    return f"/proc/self/fd/{copies[0]}/{name}" if copies else None
