"""Stops MPS clients' work. One that is killed with work in flight can break its whole server."""

from collections.abc import Collection, Mapping

from dra_driver.mps import control, v3
from dra_driver.mps.daemon import Daemon


def servers_by_client(daemon: Daemon, timeout: float) -> dict[int, int]:
    if daemon.is_v3():
        return v3.servers_by_client(daemon, timeout)
    rows = [line.split() for line in control.ask(daemon, ["ps"], timeout)]
    # The columns of `ps` are PID, ID, SERVER, DEVICE, NAMESPACE and COMMAND.
    return {
        int(row[0]): int(row[2])
        for row in rows
        if len(row) > 2 and row[0].isdecimal() and row[2].isdecimal()
    }


def terminate(
    daemon: Daemon, pids: Collection[int], servers: Mapping[int, int], timeout: float
) -> set[int]:
    """Returns those that have no work on the GPU now, and so may be killed."""
    if not pids:
        return set()
    if daemon.is_v3():
        return v3.terminate(daemon, pids, timeout)
    commands = [f"terminate_client {servers[pid]:d} {pid:d}" for pid in pids]
    # Each command ends with its result code. 0 also proves that the pid still was that client.
    codes = [line for line in control.ask(daemon, commands, timeout) if line.isdecimal()]
    if len(codes) != len(pids):
        return set()
    return {pid for pid, code in zip(pids, codes, strict=True) if code == "0"}
