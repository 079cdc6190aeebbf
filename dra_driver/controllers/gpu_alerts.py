"""Tells the node, and the claims on a GPU, when it fails."""

from dra_driver.cluster.events import EventRecorder
from dra_driver.plan.allocation import ClaimRef
from dra_driver.problems import Problem, Problems
from dra_driver.status.snapshot import NodeStatus


class GpuAlerts:
    def __init__(self, status: NodeStatus, problems: Problems, events: EventRecorder) -> None:
        self._status, self._problems, self._events = status, problems, events
        self._told: set[tuple[ClaimRef, Problem]] = set()

    def reconcile(self) -> None:
        node = self._status.snapshot()
        self._problems.report(
            "health", sorted(set(filter(None, map(node.gpu_problem, node.faults))))
        )
        affected = {
            (record.plan.claim, problem)
            for record in node.records.values()
            for gpu in record.plan.gpus
            if record.has_name and (problem := node.gpu_problem(gpu))
        }
        for claim, problem in affected - self._told:
            self._events.warn(claim, problem.reason, problem.message)
        self._told = affected
