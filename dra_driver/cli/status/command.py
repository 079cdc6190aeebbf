"""Shows the node's state as tables."""

import argparse
import math
from collections.abc import Iterator

from dra_driver.cli import offline
from dra_driver.cli.output import FINE, PROBLEM_FOUND, show, size, table
from dra_driver.cli.status.report import Status, gather

_BAR_WIDTH = 10


def main(arguments: argparse.Namespace) -> int:
    settings, config_error = offline.read_settings(arguments)
    status = gather(offline.open_parts(settings), config_error)
    show(status, arguments.output, _as_text)
    return PROBLEM_FOUND if status.problems else FINE


def _as_text(status: Status) -> Iterator[str]:
    plugin = "running" if status.plugin_running else "not running"
    yield f"Node {status.node}: plugin {plugin}, NVIDIA driver {status.driver_version or 'missing'}"
    for section in (_gpus, _claims, _daemons, _clients):
        if len(lines := section(status)) > 1:
            yield from ["", *lines]
    uses = (use for claim in status.claims for use in claim.uses)
    if reasons := sorted({f"{use.enforced_by}: {use.why}" for use in uses if use.why}):
        yield from ["", *(f"Enforced by {reason}" for reason in reasons)]
    if dynamic := [g.name for g in status.gpus if g.mig == "Dynamic" and g.uuid.startswith("GPU-")]:
        yield from ["", f"Dynamic MIG is switched on for {', '.join(dynamic)}."]
    if not status.claims:
        yield from ["", "No claim is prepared."]
    if status.problems:
        yield from ["", "PROBLEMS", *(f"- {problem}" for problem in status.problems)]


def _gpus(status: Status) -> list[str]:
    return table(
        ["GPU", "PRODUCT", "HEALTH", "CLAIMS", "MEMORY", "UUID"],
        (
            [
                g.name,
                g.product,
                g.health + (", cordoned" if g.cordoned else ""),
                g.claims,
                _bar(g.memory_used_bytes, g.memory_bytes),
                g.uuid,
            ]
            for g in status.gpus
        ),
    )


def _claims(status: Status) -> list[str]:
    sizes = {gpu.name: gpu.memory_bytes for gpu in status.gpus}
    return table(
        ["CLAIM", "REQUEST", "GPU", "SHARING", "LIMIT", "THREADS", "MEMORY", "PODS", "ENFORCED BY"],
        (
            [
                f"{claim.namespace}/{claim.name}",
                use.request,
                use.gpu,
                use.sharing,
                use.memory_limit_bytes and size(use.memory_limit_bytes),
                use.thread_percentage and f"{use.thread_percentage}%",
                _bar(use.memory_used_bytes, use.budget_bytes or sizes.get(use.gpu)),
                ",".join(claim.pods),
                use.enforced_by,
            ]
            for claim in status.claims
            for use in claim.uses
        ),
    )


def _daemons(status: Status) -> list[str]:
    return table(
        ["MPS DAEMON", "GPUS", "STATE", "PID", "SERVERS", "CLIENTS"],
        (
            [d.name, ",".join(d.gpus), d.state, d.pid, ",".join(map(str, d.server_pids)), d.clients]
            for d in status.daemons
        ),
    )


def _clients(status: Status) -> list[str]:
    return table(
        ["CLIENT PID", "UID", "GPU", "MEMORY", "MPS", "CLAIM", "CONTAINER"],
        (
            [
                client.pid,
                client.uid,
                use.gpu,
                size(client.memory_used_bytes),
                {True: "yes", False: "no", None: "?"}[client.through_mps],
                f"{claim.namespace}/{claim.name}",
                client.container,
            ]
            for claim in status.claims
            for use in claim.uses
            for client in use.clients
        ),
    )


def _bar(used: int | None, total: int | None) -> str:
    if used is None or not total:
        return "unknown" if used is None else size(used)
    filled = min(math.ceil(used / total * _BAR_WIDTH), _BAR_WIDTH)
    return f"[{'#' * filled:.<{_BAR_WIDTH}}] {size(used)}/{size(total)}"
