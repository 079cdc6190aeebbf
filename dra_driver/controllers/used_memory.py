"""Decides what a claim's status says of the memory that it uses.

Memory is measured every few seconds, and every write reaches each watcher of claims. So a figure
is coarse, stays until it is clearly wrong, and changes ever more seldom: a pod that loads its model
shows that soon, and one that never settles costs a write every five minutes.
"""

import contextlib
import time
from dataclasses import dataclass, field

from dra_driver.concurrency.signals import Signal
from dra_driver.concurrency.waiting import backoff
from dra_driver.config import quantity
from dra_driver.plan.model import ClaimPlan, Device
from dra_driver.status.gpu_use import use_key
from dra_driver.status.snapshot import NodeStatus, Snapshot

_STEP = 64 * quantity.MIB
_LEAST_CHANGE, _LEAST_RELATIVE_CHANGE = 256 * quantity.MIB, 0.1
_PAUSES = 10.0, 300.0


@dataclass
class _Report:
    figures: dict[Device, int | None] = field(default_factory=dict)
    changes: int = 0
    stays_until: float = 0.0


class UsedMemory:
    def __init__(self, status: NodeStatus) -> None:
        self.on_change = Signal()
        self._status = status
        self._reports: dict[str, _Report] = {}

    def of(self, node: Snapshot, plan: ClaimPlan, device: Device, written: object) -> str | None:
        """None if it is unknown. What an earlier plugin has `written` stands at first."""
        report = self._reports.setdefault(plan.claim.uid, _Report())
        if device not in (figures := report.figures):
            figure = self._measured(node, plan, device)
            with contextlib.suppress(ValueError):
                figure = quantity.parse(str(written))
            report.figures = figures = figures | {device: figure}
        return None if (figure := figures[device]) is None else quantity.show(figure)

    def reconcile(self) -> None:
        node, now = self._status.snapshot(), time.monotonic()
        for uid, report in list(self._reports.items()):
            if (record := node.records.get(uid)) is None:
                del self._reports[uid]
            elif now >= report.stays_until:
                before = report.figures
                measured = {device: self._measured(node, record.plan, device) for device in before}
                if any(_differ(before[device], figure) for device, figure in measured.items()):
                    report.figures = measured
                    report.stays_until = now + backoff(report.changes, *_PAUSES)
                    report.changes += 1
                    self.on_change.send(uid)

    def _measured(self, node: Snapshot, plan: ClaimPlan, device: Device) -> int | None:
        fault = node.faults.get(device.gpu)
        is_lost = device.gpu not in node.gpus or (fault and fault.kind == "gpu-lost")
        if node.uses is None or is_lost or device.gpu in self._status.gpu_use.unlisted:
            return None
        use = node.uses.get(use_key(plan, device))
        # A request's first device on a GPU stands for all, so that the figures add up.
        return -(-use.memory_bytes // _STEP) * _STEP if use and use.device == device else 0


def _differ(before: int | None, now: int | None) -> bool:
    if not (before and now):
        return before != now
    return abs(now - before) >= max(_LEAST_CHANGE, before * _LEAST_RELATIVE_CHANGE)
