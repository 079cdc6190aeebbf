"""The plugin's claims layer and supervisor in a process, with stand-ins for the cluster.

The process is sent functions of this module, and calls each with its node.
"""

import argparse
import ctypes
import os
import sys
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import pynvml

from dra_driver import parts, settings
from dra_driver.app import leader_controllers
from dra_driver.cli import logs
from dra_driver.cluster.api import OfflineApi
from dra_driver.concurrency.queue import WorkQueue
from dra_driver.errors import PluginError
from dra_driver.gpus import compute_mode, memory_limits, mig, time_slice, usage
from dra_driver.host.view import under
from dra_driver.mps import clients, probe
from dra_driver.plan.allocation import Allocation

SUPERVISION = ("notify", "supervise a claim", "read an MPS log", "probe an MPS daemon")
CHANGES = CHANGE_SETTINGS, CHANGE_MIG = "--change-gpu-settings", "--change-mig"


class ClaimFiles:
    """Allocations are files."""

    def __init__(self, directory):
        self._directory = directory

    def fetch(self, claim, timeout):
        return msgspec.json.decode((self._directory / claim.uid).read_bytes(), type=Allocation)


def gpus(node):
    return list(node.inventory.current().gpus.values())


def libcuda(node):
    driver = node.inventory.current().driver
    return f"{driver.root.host_path}/{driver.libraries['libcuda.so.1']}"


def prepare(node, claim):
    node.claims.prepare(claim)


def unprepare(node, claim):
    node.claims.unprepare(claim)


def events(node, claim):
    return [each.reason for each in node.events.waiting if each.subject.uid == claim.uid]


def mode_of(node, gpu):
    return compute_mode.read(node.inventory.current().driver, gpu)


def processes_on(node, gpu):
    return {each.pid: each for each in usage.processes_on(node.inventory.current().driver, gpu)}


def limit_cgroup(node, gpu, path, mib):
    """With no soft limit, which would change the cgroups above it."""
    limits = memory_limits.MemoryLimits(0, mib << 20)
    return memory_limits.ensure(node.inventory.current().driver, gpu, path, limits)


def terminate_client(node, claim, pid):
    servers = clients.servers_by_client(daemon := _daemon(node, claim), 10)
    return pid in clients.terminate(daemon, [pid], servers, 10)


def daemon_pid(node, claim):
    """None unless it is open to clients."""
    daemon = _daemon(node, claim)
    process = daemon.process()
    return process.pid if process and daemon.directories.is_open_to_clients() else None


def driver_branch(node):
    return int(node.inventory.current().driver.version.partition(".")[0])


def is_v3(node, claim):
    return _daemon(node, claim).is_v3()


def server_pids(node, claim):
    return [server.pid for server in _daemon(node, claim).servers()]


def answers_probe(node, claim):
    return probe.answers(_daemon(node, claim).directories)


def faults(node):
    node.health.check()
    return dict(node.health.faults)


@contextmanager
def own_nvml(node, uuid):
    """A GPU's handle in this process, for what the plugin's NVML child does not tell."""
    driver = node.inventory.current().driver
    pynvml.nvmlLib = ctypes.CDLL(under(driver.root.view, driver.nvml))
    pynvml.nvmlInit()
    try:
        yield pynvml.nvmlDeviceGetHandleByUUID(uuid)
    finally:
        pynvml.nvmlShutdown()


def reports_xids(node, gpu):
    with own_nvml(node, gpu.physical_uuid) as handle:
        event_set = pynvml.nvmlEventSetCreate()
        try:
            pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, event_set)
        except pynvml.NVMLError_NotSupported:
            return False
        finally:
            pynvml.nvmlEventSetFree(event_set)
    return True


def _daemon(node, claim):
    (name,) = node.records.read(claim.uid).plan.daemons
    return node.daemons.named(name)


def _refuse_without(option, *_):
    raise PluginError(f"A test tried to change a GPU without {option}.")


def _keep_compute_mode(driver, gpu, mode):
    if (present := compute_mode.read(driver, gpu)) not in (None, mode):
        _refuse_without(CHANGE_SETTINGS)
    return present is not None


def serve(fd, allocations, *allowed):
    if CHANGE_SETTINGS not in allowed:
        compute_mode.ensure = _keep_compute_mode
        time_slice.ensure = partial(_refuse_without, CHANGE_SETTINGS)
    if CHANGE_MIG not in allowed:
        mig.set_mode = mig.create = mig.destroy = partial(_refuse_without, CHANGE_MIG)
    parser = argparse.ArgumentParser()
    settings.add_flags(parser)
    logs.configure("text", 0)
    parts.ClaimReader = lambda _: ClaimFiles(Path(allocations))
    chosen = settings.read(parser.parse_args([]), os.environ)
    node, queue = parts.Parts(chosen, OfflineApi()), WorkQueue()
    node.set_up()
    controllers = leader_controllers(node, queue, lambda _: None)
    queue.start(each for each in controllers if each.name in SUPERVISION)
    connection = Connection(int(fd))
    while True:
        function, arguments = connection.recv()
        try:
            connection.send(function(node, *arguments))
        except PluginError as error:
            connection.send(PluginError(str(error)))


if __name__ == "__main__":
    serve(*sys.argv[1:])
