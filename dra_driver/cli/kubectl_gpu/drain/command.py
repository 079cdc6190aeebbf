"""Cordons the GPU, then evicts its pods until a fresh look finds none.

The scheduler learns of the cordon a moment after the slices show it, and may have a pod on its way.
So the look that ends a drain is one that began some time after that.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Literal

from dra_driver.cli import durations
from dra_driver.cli.kubectl_gpu import target
from dra_driver.cli.kubectl_gpu.drain import occupants
from dra_driver.cli.kubectl_gpu.drain.occupants import Occupant
from dra_driver.cli.output import FINE, PROBLEM_FOUND, Report, counted, say, show
from dra_driver.cluster.api import Api, ApiUnavailable
from dra_driver.cluster.eviction import EvictionRefused, evict
from dra_driver.concurrency.waiting import attempts
from dra_driver.scheduling.objects import Pod

_CORDON_TIMEOUT = 30
_SCHEDULER_LAG = 2.0
_LOOK_AGAIN = 5.0

Outcome = Literal["evicted", "evictable", "terminating", "waiting", "refused", "ignored"]
_DONE: tuple[Outcome, ...] = "evicted", "evictable", "ignored"


class DrainedPod(Report, frozen=True):
    namespace: str
    name: str
    uid: str
    outcome: Outcome
    why: str | None


class Drain(Report, frozen=True):
    node: str
    gpu: str | None
    uuid: str
    dry_run: bool
    drained: bool
    pods: list[DrainedPod]
    problems: list[str]


def main(api: Api, _namespace: str, arguments: argparse.Namespace) -> int:
    timeout = durations.seconds("--timeout", arguments.timeout)
    gpu = target.find(api, arguments.node, arguments.gpu)
    drainer = _Drainer(gpu, arguments, time.monotonic() + timeout)
    cordon = gpu.cordon(arguments.reason, min(timeout, _CORDON_TIMEOUT), arguments.dry_run)
    if cordon.problems:
        problems = [
            *cordon.problems,
            "No pod was evicted, as its replacement could take its place.",
        ]
    else:
        drainer.tell(*target.as_text(cordon))
        problems = drainer.run()
    pods = list(drainer.pods.values())
    if staying := [pod for pod in pods if pod.outcome not in _DONE]:
        stay = "would stay" if arguments.dry_run else "stayed"
        problems.append(f"{counted(len(staying), 'pod')} {stay} on {gpu}.")
    report = Drain(gpu.node, cordon.gpu, gpu.uuid, arguments.dry_run, not problems, pods, problems)
    show(report, arguments.output, _as_text)
    return FINE if report.drained else PROBLEM_FOUND


class _Drainer:
    def __init__(self, gpu: target.Target, flags: argparse.Namespace, deadline: float) -> None:
        self.pods: dict[str, DrainedPod] = {}
        self._gpu, self._flags, self._deadline = gpu, flags, deadline
        self._claims_seen: set[str] = set()

    def tell(self, *lines: str) -> None:
        if self._flags.output == "text":
            say(*lines)

    def run(self) -> list[str]:
        """Returns the problems that are not about one pod."""
        settled_at = time.monotonic() + _SCHEDULER_LAG
        leaving: list[Pod] = []
        while True:
            is_settled, is_late = (time.monotonic() >= at for at in (settled_at, self._deadline))
            found, problems = occupants.find(self._gpu)
            new = [each for each in found if each.pod.uid not in self.pods]
            pods = [each.pod for each in new if self._admit(each)]
            # As with kubectl drain, one objection spares all pods.
            if any(each.outcome == "refused" for each in self.pods.values()):
                for pod in pods:
                    self._note(pod, "waiting", "It is not evicted while another pod is refused.")
                return problems
            self._claims_seen.update(each.claim.uid for o in found for each in o.holdings)
            was_empty, leaving = not (leaving or pods), self._evict_all(leaving + pods)
            if self._flags.dry_run:
                return [*problems, *self._may_return(found)]
            if is_settled and was_empty:
                return problems
            if is_late and (is_settled or leaving):
                return problems + ["Pods were still arriving when the time was up."] * bool(pods)
            if not leaving:
                time.sleep(max(settled_at - time.monotonic(), 0))

    def _may_return(self, found: list[Occupant]) -> Iterator[str]:
        for each in found:
            is_replaced = each.pod.is_recreated and not each.pod.has_finished
            if each.tolerates_cordon and is_replaced and not each.is_of_daemon_set:
                yield (
                    f"The claim of pod {each.pod.key} tolerates the cordon, so its replacement "
                    "may get the GPU again. Change the claim."
                )

    def _admit(self, occupant: Occupant) -> bool:
        objections = [*occupant.objections(self._flags)]
        if not occupant.is_of_daemon_set:
            objections += self._ways_back(occupant)
        if objections:
            self._note(occupant.pod, "refused", " ".join(objections))
        elif occupant.is_of_daemon_set:
            self._note(occupant.pod, "ignored", "It belongs to a DaemonSet.")
        return occupant.pod.uid not in self.pods

    def _ways_back(self, occupant: Occupant) -> Iterator[str]:
        """A replacement that got past the cordon would be followed by another, without end."""
        for claim in {h.claim.key for h in occupant.holdings if h.claim.uid in self._claims_seen}:
            yield (
                f"It came during the drain, as claim {claim} was still allocated. Scale its owner "
                "to 0 until the claim is free."
            )
        if self._claims_seen and occupant.tolerates_cordon:
            yield "It came during the drain, as its claim tolerates the cordon. Change the claim."

    def _evict_all(self, pods: list[Pod]) -> list[Pod]:
        """Returns those that are still there when it is time for another look."""
        left = min(self._deadline - time.monotonic(), _LOOK_AGAIN)
        for _ in attempts(0 if self._flags.dry_run else left, first_pause=0.05):
            if not (pods := [pod for pod in pods if not self._try_to_evict(pod)]):
                break
        return pods

    def _try_to_evict(self, pod: Pod) -> bool:
        api, name, dry_run = self._gpu.api, pod.metadata, self._flags.dry_run
        try:
            if not (now := occupants.read_pod(api, name.namespace, name.name, name.uid)):
                self._note(pod, "evicted")
            else:
                if not now.is_deleted:
                    evict(api, pod, dry_run=dry_run)
                self._note(pod, "evictable" if dry_run else "terminating")
        except (EvictionRefused, ApiUnavailable) as error:
            self._note(pod, "waiting", str(error))
        return self.pods[pod.uid].outcome in _DONE

    def _note(self, pod: Pod, outcome: Outcome, why: str | None = None) -> None:
        noted = DrainedPod(pod.metadata.namespace, pod.metadata.name, pod.uid, outcome, why)
        if self.pods.get(pod.uid) != noted:
            self.pods[pod.uid] = noted
            self.tell(f"Pod {pod.key}: {outcome}. {why or ''}")


def _as_text(report: Drain) -> list[str]:
    verb = "would be" if report.dry_run else "is"
    return report.problems or [f"{report.gpu or report.uuid} of {report.node} {verb} drained."]
