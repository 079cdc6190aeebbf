"""Carries out each node's hold: evicts its victims, lets its pod in, and opens the node again."""

from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

import msgspec
import structlog

from dra_driver.cluster.api import CORE, Api, ApiRefusal, Json, path
from dra_driver.cluster.events import EventSender
from dra_driver.cluster.eviction import evict
from dra_driver.cluster.watch import ClusterWatch
from dra_driver.concurrency.queue import NotYet
from dra_driver.concurrency.waiting import wait_until
from dra_driver.errors import PluginError
from dra_driver.scheduling import holds
from dra_driver.scheduling.holds import KEY, Hold
from dra_driver.scheduling.objects import Node, Pod

log = structlog.get_logger()

_WATCH_TIMEOUT = 5.0


@dataclass(frozen=True)
class HeldNodes:
    api: Api
    watch: ClusterWatch
    events: EventSender

    def names(self) -> list[str]:
        return [node.key for node in self.watch.nodes.by_uid.values() if holds.is_marked(node)]

    def hold(self, name: str, hold: Hold) -> bool:
        """False if the node is held already, or gone."""
        found = self.api.get(path(CORE, "nodes", name))
        if found is None or holds.is_marked(msgspec.convert(found, Node)):
            return False
        self._write(found, hold)
        wait_until(lambda: name in self.names(), _WATCH_TIMEOUT)  # The next choice must see it.
        return True

    def try_to_let_in(self, pod: Pod) -> None:
        """Many clusters limit the tolerations of their tenants' pods."""
        try:
            if found := self._still_waiting(pod.uid):
                self._let_in(found, {"dryRun": "All"})
        except ApiRefusal as refusal:
            cause = f"It may not be given the toleration {KEY}: {refusal}"
            raise PluginError(cause, "The operator must allow that.") from refusal

    def reconcile(self, name: str) -> None:
        if (found := self.api.get(path(CORE, "nodes", name))) is None:
            return
        if not holds.is_marked(node := msgspec.convert(found, Node)):
            return
        hold = holds.read(node)
        if hold and (waiting := self._still_waiting(hold.pod)):
            pod = msgspec.convert(waiting, Pod)
            if datetime.now(UTC) < hold.until:
                if not holds.has_had_turn(pod):
                    self._evict(hold, pod, name)
                    self._let_in(waiting)
                raise NotYet
            self._give_up(waiting, pod, name)
        self._write(found, None)
        log.info("Opened a held node", node=name)

    def _still_waiting(self, uid: str) -> Json | None:
        """Asked again: nobody must be evicted for a pod that has just found a node."""
        if (known := self.watch.pods.current().get(uid)) is None:
            return None
        found = self.api.get(_url_of(known.metadata.namespace, known.metadata.name))
        pod = msgspec.convert(found, Pod) if found else None
        is_waiting = pod and pod.uid == uid and not (pod.spec.node_name or pod.is_deleted)
        return found if is_waiting else None

    def _evict(self, hold: Hold, pod: Pod, node: str) -> None:
        # Events name no pod of another namespace.
        count = f"{len(hold.victims)} pod{'s' * (len(hold.victims) > 1)}"
        message = f"Evicting {count} of lower priority from {node}, which is held for this pod."
        self.events.warn_about(pod, "Preempting", message)
        for victim in filter(None, map(self.watch.pods.current().get, hold.victims)):
            if victim.spec.node_name == node and victim.spec.priority < pod.spec.priority:
                evict(self.api, victim)
                self.events.warn_about(
                    victim,
                    "PreemptedForGPU",
                    f"Evicted from {node} to free a GPU for pod {pod.uid}, whose priority is "
                    f"{pod.spec.priority}. This pod's is {victim.spec.priority}.",
                )

    def _let_in(self, pod: Json, query: Json | None = None) -> None:
        metadata = pod["metadata"]
        patch = {
            "metadata": {"resourceVersion": metadata["resourceVersion"]},
            "spec": {"tolerations": [*pod["spec"].get("tolerations", []), _taint(metadata["uid"])]},
        }
        self._patch(_url_of(metadata["namespace"], metadata["name"]), patch, query)

    def _give_up(self, found: Json, pod: Pod, node: str) -> None:
        self.events.warn_about(
            pod,
            "PreemptionFailed",
            f"{node} was held for this pod, which was not scheduled in that time. No more pods are "
            "evicted for it. It goes on waiting; to try again, create it again.",
        )
        if not holds.has_had_turn(pod):
            try:
                self._let_in(found)
            except ApiRefusal as refusal:  # The node must not stay closed for that.
                log.warning("Cannot add a toleration", pod=pod.key, reason=str(refusal))

    def _write(self, node: Json, hold: Hold | None) -> None:
        taints = [each for each in node["spec"].get("taints", []) if each["key"] != KEY]
        patch = {
            "metadata": {
                "resourceVersion": node["metadata"]["resourceVersion"],
                "annotations": {KEY: msgspec.json.encode(hold).decode() if hold else None},
            },
            "spec": {"taints": taints + ([_taint(hold.pod)] if hold else [])},
        }
        self._patch(path(CORE, "nodes", node["metadata"]["name"]), patch)

    def _patch(self, url: str, patch: Json, query: Json | None = None) -> None:
        try:
            self.api.request("PATCH", url, patch, query)
        except ApiRefusal as refusal:
            raise NotYet if refusal.status == HTTPStatus.CONFLICT else refusal from None


def _taint(uid: str) -> Json:
    """Also its toleration."""
    return {"key": KEY, "value": uid, "effect": "NoSchedule"}


def _url_of(namespace: str, name: str) -> str:
    return path(CORE, "namespaces", namespace, "pods", name)
