"""The optional controller: its leader election, and the table of its work.

It remembers nothing that matters. A leader that loses its lease or gets stuck exits, and the next
one finds all that it needs in the API server.
"""

import contextlib
from dataclasses import dataclass

import structlog

from dra_driver.cluster import lease
from dra_driver.cluster.api import Api
from dra_driver.cluster.events import EventSender
from dra_driver.cluster.watch import ClusterWatch
from dra_driver.concurrency.queue import Controller, WorkQueue
from dra_driver.controllers.healer import Healer
from dra_driver.controllers.held_nodes import HeldNodes
from dra_driver.controllers.preemptor import Preemptor
from dra_driver.errors import PluginError

log = structlog.get_logger()


@dataclass(frozen=True)
class ControllerSettings:
    namespace: str
    lease_name: str
    identity: str
    preemption: bool
    heal_after_seconds: float
    heals_per_minute: float


class ClusterApp:
    def __init__(self, api: Api, settings: ControllerSettings) -> None:
        self._api, self._settings, self._queue = api, settings, WorkQueue()
        self._lease = lease.Lease(api, settings.namespace, settings.lease_name, settings.identity)
        self._lease.on_acquired.append(self._lead)
        renew, every = self._lease.acquire_or_renew, lease.RETRY_SECONDS
        self._queue.start([Controller("hold the lease", renew, interval=every, retry=(0.5, every))])

    def check(self) -> None:
        """Raises if the process must end."""
        if self._lease.is_lost:
            raise PluginError("The lease could not be renewed, so another controller may lead.")
        if stuck := self._queue.stuck():
            raise PluginError(f"Background work is stuck: {', '.join(stuck)}.")

    def shut_down(self) -> None:
        log.info("Stopping")
        with contextlib.suppress(PluginError):
            self._lease.release()

    def _lead(self) -> None:
        log.info("Acquired the lease", identity=self._settings.identity)
        self._queue.start(cluster_controllers(self._api, self._settings, self._queue))


def cluster_controllers(
    api: Api, settings: ControllerSettings, queue: WorkQueue
) -> list[Controller]:
    watch, events = ClusterWatch(api), EventSender(api, settings.identity)
    after, rate = settings.heal_after_seconds, settings.heals_per_minute
    healer = Healer(api, watch, events, queue, after_seconds=after, per_minute=rate)
    held = HeldNodes(api, watch, events)
    own_pods = f"{settings.namespace}/{settings.lease_name}-"  # The Deployment has that name too.
    preemptor = Preemptor(api, watch, held, events, queue, own_pods)

    node, pod = watch.nodes.on_change, watch.pods.on_change
    claim, devices = watch.claims.on_change, watch.slices.on_change
    preempt = Controller("choose victims", preemptor.reconcile, [pod, claim], interval=5, delay=0.5)
    # fmt: off
    return [
        *(informer.controller() for informer in watch.informers),
        Controller("send events", events.send_next, [events.on_waiting]),
        Controller("find stranded pods", healer.find, [pod, claim, devices], delay=0.5),
        Controller("heal a pod", healer.heal, keys=healer.pods, retry=(10, 600)),
        *([preempt] if settings.preemption else []),
        # Also with preemption off, so that no node stays held.
        Controller("serve a held node", held.reconcile, [node], keys=held.names, retry=(0.25, 2)),
    ]
    # fmt: on
