"""Decides whom to evict for a Pending pod, and writes that down as a hold on the node."""

import time
from datetime import UTC, datetime, timedelta

import structlog

from dra_driver.cluster.api import Api, ApiRefusal, ApiUnavailable
from dra_driver.cluster.events import EventSender
from dra_driver.cluster.eviction import evict
from dra_driver.cluster.watch import ClusterWatch
from dra_driver.concurrency import deadlines
from dra_driver.concurrency.queue import WorkQueue
from dra_driver.controllers.held_nodes import HeldNodes
from dra_driver.errors import PluginError
from dra_driver.scheduling import holds, preemption
from dra_driver.scheduling.objects import Pod

log = structlog.get_logger()

_LOOK_AGAIN_SECONDS = 10.0
# A tenant can write a claim that is costly to place.
_CHOICE_SECONDS = 15.0
# After the victims' grace period, the kubelet, the claim controller and the scheduler take turns.
_HANDOVER_SECONDS = 60
# Tenants choose their grace periods, and must not close a node for long.
_MAX_HOLD_SECONDS = 300


class Preemptor:
    def __init__(
        self,
        api: Api,
        watch: ClusterWatch,
        held: HeldNodes,
        events: EventSender,
        queue: WorkQueue,
        own_pods: str,
    ) -> None:
        """`own_pods` is how the namespace and name of the controller's pods begin."""
        self._own_pods = own_pods
        self._api, self._watch, self._held = api, watch, held
        self._events, self._queue = events, queue
        self._not_before: dict[str, float] = {}

    def reconcile(self) -> None:
        """One pod at a time, so that a more urgent one never waits behind a long line."""
        now = time.monotonic()
        self._not_before = {uid: when for uid, when in self._not_before.items() if when > now}
        due = (each for each in self._waiting() if each.uid not in self._not_before)
        if (pod := min(due, key=_place_in_line, default=None)) is None:
            return
        self._queue.add(self.reconcile)
        try:
            self._preempt_for(pod)
        except (ApiUnavailable, ApiRefusal):
            raise
        except PluginError as error:
            message = f"No pod is evicted for this one. {error}"
            self._events.warn_about(pod, "PreemptionNotPossible", message)
        finally:
            spent = time.monotonic() - now  # No pod gets more than a tenth of the time.
            self._not_before[pod.uid] = now + max(_LOOK_AGAIN_SECONDS, 10 * spent)

    def _waiting(self) -> list[Pod]:
        pods = self._watch.pods.current()
        claims = self._watch.claims.current().values()
        holders = (pods.get(each.uid) for c in claims if c.held for each in c.status.reserved_for)
        lowest = min((each.spec.priority for each in holders if each), default=float("inf"))
        served = {hold.pod for n in self._watch.nodes.current().values() if (hold := holds.read(n))}
        return [
            pod
            for pod in pods.values()
            if pod.spec.priority > lowest
            and preemption.is_waiting(pod)
            and not (pod.uid in served or holds.has_had_turn(pod))
        ]

    def _preempt_for(self, pod: Pod) -> None:
        if not self._watch.current().wanted_by(pod):  # Spares the API server two lists.
            return
        budgets, rules = self._watch.disruption_budgets(), self._watch.taint_rules()
        now = datetime.now(UTC)
        try:
            with deadlines.until(time.monotonic() + _CHOICE_SECONDS):
                chosen = preemption.choose(
                    pod, self._watch.current(rules), budgets, now, self._is_own
                )
        except deadlines.OutOfTime as error:
            raise preemption.NotPossible("There are too many ways to place it.") from error
        if chosen is None:
            return
        self._held.try_to_let_in(pod)  # All or nothing: no pod must go in vain.
        for victim in chosen.victims:
            evict(self._api, victim, dry_run=True)
        grace = max(each.spec.termination_grace_period_seconds for each in chosen.victims)
        until = now + timedelta(seconds=min(grace + _HANDOVER_SECONDS, _MAX_HOLD_SECONDS))
        victims = [each.uid for each in chosen.victims]
        if self._held.hold(chosen.node, holds.Hold(pod.uid, victims, until)):
            names = [each.key for each in chosen.victims]
            log.info("Preempting", pod=pod.key, node=chosen.node, victims=names)

    def _is_own(self, pod: Pod) -> bool:
        return pod.key.startswith(self._own_pods)


def _place_in_line(pod: Pod) -> tuple[int, str]:
    return -pod.spec.priority, str(pod.metadata.creation_timestamp)
