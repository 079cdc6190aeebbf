"""Runs the plugin. Given a connection, it asks there before each side effect of a gRPC call.

The effects are not listed anywhere: Python's audit events report them. Only the fork server of
`forked.py` imports this module, because it changes the interpreter for good.
"""

import ctypes
import functools
import gc
import os
import re
import signal
import socket
import sys
import threading
from pathlib import Path

from dra_driver.gpus import nvml
from dra_driver.host.imports import skip_initialisers

_WRITING = os.O_WRONLY | os.O_RDWR
# Any other event of these modules, and any other C function, counts as a side effect.
_ACTING = re.compile(r"(os|shutil|subprocess|signal|c)\.|socket\.send")
_ONLY_LOOKING = re.compile(r"os\.(listdir|scandir|walk)")
_NEEDS_TARGET = ("os.remove", "os.rmdir")


def _audit_c_calls(library, name, look_up=ctypes.CDLL.__getitem__):
    function = look_up(library, name)

    def call(self, *arguments):
        sys.audit(f"c.{self.__name__}", *arguments)
        return super(type(self), self).__call__(*arguments)

    type(function).__call__ = call
    return function


def _audit_after(owner, name, event):
    """For what has no audit event, or goes on after its event."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def audited(*arguments, **keywords):
        result = original(*arguments, **keywords)
        sys.audit(event)
        return result

    setattr(owner, name, audited)


def _serves_a_call():
    """The threads of `in_parallel` are started by the call that they work for."""
    thread = threading.current_thread()
    return thread.name == "dra_claim" or getattr(thread, "serves_a_call", False)


def _start_thread(thread, start=threading.Thread.start):
    thread.serves_a_call = _serves_a_call()
    start(thread)


def _changes_something(event, arguments):
    if event == "open":
        path, _, flags = arguments
        if not flags & _WRITING or isinstance(path, int):
            return False
        # The lock file is opened for writing, but never written to.
        return os.path.basename(path) != "lock" and (flags & os.O_CREAT or os.path.exists(path))
    if event == "os.mkdir":
        return not os.path.lexists(arguments[0])
    if event in _NEEDS_TARGET:
        return os.path.lexists(arguments[0])
    return _ACTING.match(event) and not _ONLY_LOOKING.fullmatch(event)


def _only_reads_nvml():
    """NVML's child is not audited, so a call that sets something counts when it is sent."""
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is nvml.call.__code__:
            return not frame.f_locals["name"].startswith(("set_", "create_", "destroy_"))
    return False


def _describe(event, arguments):
    """The same text whenever the same code does the same thing."""
    frame, callers = sys._getframe(), []
    while frame := frame.f_back:
        if "/dra_driver/" in frame.f_code.co_filename:
            callers.append(f"{Path(frame.f_code.co_filename).stem}:{frame.f_lineno}")
    texts = (os.fsdecode(each) for each in arguments if isinstance(each, str | bytes | Path))
    return " ".join([event, *(text for text in texts if text.startswith("/")), "at", *callers])


def run_plugin(arguments, environment, log_file, connection):
    one_at_a_time = threading.Lock()

    def ask_for_leave(event, details):
        if _serves_a_call() and _changes_something(event, details) and not _only_reads_nvml():
            with one_at_a_time:
                connection.send(_describe(event, details))
                connection.recv()

    with open(log_file, "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.umask(0o022)
    os.environ.clear()
    os.environ.update(environment)
    if connection:
        sys.addaudithook(ask_for_leave)
    os._exit(main(arguments))


ctypes.CDLL.__getitem__ = _audit_c_calls
threading.Thread.start = _start_thread
_audit_after(signal, "pidfd_send_signal", "signal.sent")
_audit_after(socket, "send_fds", "subprocess.started")
_audit_after(os, "fsync", "os.synced")

skip_initialisers("kubernetes", "kubernetes.config", "pyroute2")  # As the command line does.

import kubernetes.client.rest  # noqa: E402
import kubernetes.config.kube_config  # noqa: E402, F401

import dra_driver.cli.run  # noqa: E402, F401  # The slow imports that each fork is spared.
from dra_driver.cli.main import main  # noqa: E402

gc.freeze()
