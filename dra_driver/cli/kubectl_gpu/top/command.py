"""Shows the cluster's GPU memory as tables."""

import argparse
import gc
import math
from collections.abc import Iterator

from dra_driver.cli.kubectl_gpu.top import reading
from dra_driver.cli.kubectl_gpu.top.report import (
    ClaimMemory,
    GpuMemory,
    Memory,
    NodeMemory,
    Sum,
    Top,
    report,
)
from dra_driver.cli.output import FINE, show, size, table
from dra_driver.cluster.api import Api
from dra_driver.plan import device_names

_BAR_WIDTH = 20


def main(api: Api, namespace: str, arguments: argparse.Namespace) -> int:
    gc.disable()  # Nothing that is read becomes garbage, and looking for some is slow.
    try:
        seen = reading.read(api, namespace, arguments.node)
        asked = "" if arguments.all_namespaces else arguments.namespace or None
        top = report(seen, arguments.node, seen.only_namespace or asked)
    finally:
        gc.enable()
    show(top, arguments.output, lambda it: _as_text(it, arguments.all_namespaces))
    return FINE


def _as_text(top: Top, all_namespaces: bool) -> Iterator[str]:
    sections = [_gpus(top), _namespaces(top), _claims(top, all_namespaces)]
    sections = [lines for lines in sections if len(lines) > 1] or [["No GPU was found."]]
    for number, lines in enumerate(filter(None, [*sections, list(_notes(top)), top.missing])):
        yield from ["", *lines] if number else lines


def _gpus(top: Top) -> list[str]:
    def rows(node: NodeMemory) -> Iterator[list[object]]:
        state = "unschedulable" if node.unschedulable else ""
        yield [node.name, "all", *_memory(node), "", state, ""]
        for gpu in node.gpus:
            name = gpu.name or gpu.uuid
            yield [node.name, name, *_memory(gpu), _fits(gpu), ",".join(gpu.state), gpu.product]

    memory = "# USED, = ALLOCATED", "OFFERED", "ALLOCATED", "USED"
    heading = ["NODE", "GPU", *memory, "FITS", "STATE", "PRODUCT"]
    return table(heading, (row for node in top.nodes for row in rows(node)))


def _namespaces(top: Top) -> list[str]:
    return table(
        ["NAMESPACE", "CLAIMS", "ALLOCATED", "USED"],
        ([n.name, n.claims, _sum(n.allocated), _sum(n.used)] for n in top.namespaces),
    )


def _claims(top: Top, all_namespaces: bool) -> list[str]:
    heading = ["NAMESPACE", "CLAIM", "NODE", "GPU", "ALLOCATED", "USED", "PODS"]
    rows = (
        [c.namespace, c.name, c.node, _part(c), _sum(c.allocated), _sum(c.used), ",".join(c.pods)]
        for c in top.claims
    )
    return table(heading, rows) if all_namespaces else table(heading[1:], (r[1:] for r in rows))


def _part(claim: ClaimMemory) -> str:
    """Unlike the name of a slice, that of a MIG device says which part of the GPU it is."""
    return ",".join(dict.fromkeys(device_names.parse(each).gpu for each in claim.devices))


def _notes(top: Top) -> Iterator[str]:
    for node in top.nodes:
        for gpu in node.gpus:
            if "cordoned" in gpu.state and (gpu.cordon_reason or "withdrawn" in gpu.state):
                which = " ".join(filter(None, [gpu.name, gpu.uuid and f"({gpu.uuid})"]))
                reason = f": {gpu.cordon_reason}" if gpu.cordon_reason else "."
                yield f"{node.name}: {which} is cordoned{reason}"
            if gpu.fault:
                yield f"{node.name}: {gpu.fault}"
        for key in node.ignored_annotations:
            yield f"{node.name}: The annotation {key} has no effect. It must end in a GPU's UUID."


def _memory(memory: Memory) -> list[str]:
    offered = _sum(memory.offered)
    return [_bar(memory), offered, _sum(memory.allocated), _sum(memory.used)]


def _bar(memory: Memory) -> str:
    amounts = [each.bytes or 0 for each in (memory.used, memory.allocated, memory.offered)]
    if not (scale := max(amounts)):
        return ""
    used, allocated, offered = (math.ceil(each * _BAR_WIDTH / scale) for each in amounts)
    free = "." if memory.allocated.complete else "?"
    return f"[{('#' * used).ljust(allocated, '=').ljust(offered, free)}]"


def _sum(total: Sum) -> str:
    if total.complete:
        return size(total.bytes or 0)
    return f">={size(total.bytes)}" if total.bytes else "unknown"


def _fits(gpu: GpuMemory) -> str:
    if gpu.fits is None:
        return "unknown"
    if not gpu.fits.count:
        return "nothing"
    each = "?" if gpu.fits.bytes is None else size(gpu.fits.bytes)
    each += f" ({gpu.fits.profile})" if gpu.fits.profile else ""
    return each if gpu.fits.count == 1 else f"{gpu.fits.count} x {each}"
