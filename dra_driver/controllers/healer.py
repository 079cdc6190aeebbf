"""Evicts pods that can never start where they are, if something will create them again."""

import time

import structlog

from dra_driver.cluster.api import Api
from dra_driver.cluster.events import EventSender
from dra_driver.cluster.eviction import EvictionRefused, evict
from dra_driver.cluster.watch import ClusterWatch
from dra_driver.concurrency.queue import NotYet, WorkQueue
from dra_driver.concurrency.waiting import Throttle
from dra_driver.scheduling import stranded

log = structlog.get_logger()

_BURST = 3


class Healer:
    def __init__(
        self,
        api: Api,
        watch: ClusterWatch,
        events: EventSender,
        queue: WorkQueue,
        *,
        after_seconds: float,
        per_minute: float,
    ) -> None:
        self._api, self._watch, self._events, self._queue = api, watch, events, queue
        self._after_seconds = after_seconds
        self._throttle = Throttle(per_minute / 60, _BURST)
        self._since: dict[str, float] = {}

    def find(self) -> None:
        cluster, now = self._watch.current(), time.monotonic()
        known = self._since
        self._since = {
            pod.uid: known.get(pod.uid, now) for pod in cluster.pods if stranded.check(pod, cluster)
        }
        for uid in self._since.keys() - known.keys():
            self._queue.add(self.heal, uid, self._after_seconds)

    def pods(self) -> list[str]:
        return list(self._since)

    def heal(self, uid: str) -> None:
        if (since := self._since.get(uid)) is None:
            return
        if (seconds_left := since + self._after_seconds - time.monotonic()) > 0:
            self._queue.add(self.heal, uid, seconds_left)
            return
        if (found := self._look_at(uid)) and not found.needs_a_person:
            self._throttle.wait()
            found = self._look_at(uid)
        if found is None:
            return
        pod, message = found.pod, f"The pod can never start here: {found.cause}."
        if obstacle := found.needs_a_person or self._evict(found):
            self._events.warn_about(pod, "CannotStart", f"{message} {obstacle}")
            raise NotYet  # Events expire, and budgets change.
        self._events.warn_about(pod, "EvictedToReschedule", f"{message} It is evicted.")

    def _evict(self, found: stranded.Stranded) -> str | None:
        """Returns why not."""
        try:
            evict(self._api, found.pod)
        except EvictionRefused as refusal:
            return str(refusal)
        log.info("Evicted a pod that cannot start", pod=found.pod.key, cause=found.cause)
        return None

    def _look_at(self, uid: str) -> stranded.Stranded | None:
        cluster = self._watch.current()
        pod = cluster.pod_with(uid)
        return stranded.check(pod, cluster) if pod else None
