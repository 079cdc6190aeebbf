"""Warning events on claims, pods and the node: queued, rate-limited and sent in the background."""

import threading
import time
from collections import deque
from datetime import UTC, datetime
from typing import NamedTuple

import structlog

from dra_driver.cluster.api import CORE, Api, ApiUnavailable, NoRole, path
from dra_driver.cluster.pods import Pod, Pods
from dra_driver.concurrency.signals import Signal
from dra_driver.plan.allocation import DRIVER_NAME, ClaimRef
from dra_driver.scheduling.objects import Object

log = structlog.get_logger()

_MAX_QUEUED = 1000
_MAX_MESSAGE = 1024
_WINDOW_SECONDS = 300.0
_MESSAGES_PER_WINDOW = 5


class Subject(NamedTuple):
    api_version: str
    kind: str
    namespace: str
    name: str
    uid: str


class Event(NamedTuple):
    subject: Subject
    reason: str
    message: str
    time: datetime


class RateLimit:
    """Lets through a few different messages per object and reason in each window."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, str], tuple[float, set[str]]] = {}
        self._lock = threading.Lock()

    def allows(self, uid: str, reason: str, message: str, now: float) -> bool:
        with self._lock:
            self._recent = {key: entry for key, entry in self._recent.items() if entry[0] > now}
            _, sent = self._recent.setdefault((uid, reason), (now + _WINDOW_SECONDS, set()))
            if message in sent or len(sent) >= _MESSAGES_PER_WINDOW:
                return False
            sent.add(message)
            return True


class EventSender:
    def __init__(self, api: Api, host: str) -> None:
        self._api, self._host = api, host
        self.forbidden_since: float | None = None
        """When RBAC began to refuse events, while it does."""
        self._limit = RateLimit()
        self.waiting: deque[Event] = deque()
        self.on_waiting = Signal()
        self._first_since = 0.0

    def send_next(self) -> None:
        """An event that fails stays first for some minutes, if another try may help."""
        if not self.waiting:
            return
        self._first_since = self._first_since or time.monotonic()
        try:
            self._send(*self.waiting[0])
            self.forbidden_since = None
        except Exception as error:
            if isinstance(error, NoRole):
                self.forbidden_since = self.forbidden_since or time.monotonic()
            has_time = time.monotonic() - self._first_since < _WINDOW_SECONDS
            if has_time and isinstance(error, NoRole | ApiUnavailable):
                raise
            log.warning("An event could not be sent", reason=str(error))
        self._first_since = 0.0
        self.waiting.popleft()
        self.on_waiting.send()

    def warn_about(self, pod: Object, reason: str, message: str) -> None:
        subject = Subject("v1", "Pod", pod.metadata.namespace, pod.metadata.name, pod.uid)
        self._enqueue(subject, reason, message)

    def _enqueue(self, subject: Subject, reason: str, message: str) -> bool:
        if not self._limit.allows(subject.uid, reason, message, time.monotonic()):
            return False
        if len(self.waiting) < _MAX_QUEUED:
            self.waiting.append(Event(subject, reason, message[:_MAX_MESSAGE], datetime.now(UTC)))
            self.on_waiting.send()
        else:
            log.debug("Event dropped: too many are waiting", reason=reason)
        return True

    def _send(self, subject: Subject, reason: str, message: str, when: datetime) -> None:
        timestamp = when.strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"generateName": f"{subject.name[:50].rstrip('.-')}-"},
            "involvedObject": {
                "apiVersion": subject.api_version,
                "kind": subject.kind,
                "namespace": subject.namespace,
                "name": subject.name,
                "uid": subject.uid,
            },
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": DRIVER_NAME, "host": self._host},
            "firstTimestamp": timestamp,
            "lastTimestamp": timestamp,
            "count": 1,
        }
        url = path(CORE, "namespaces", subject.namespace or "default", "events")
        self._api.request("POST", url, event)


class EventRecorder(EventSender):
    """A node's plugin, which knows the pods of each claim."""

    def __init__(self, api: Api, node_name: str, pods: Pods) -> None:
        super().__init__(api, node_name)
        self._pods = pods

    def warn(self, claim: ClaimRef, reason: str, message: str) -> None:
        """Tells the claim, its pods and the log. Never blocks and never fails."""
        subject = Subject(
            "resource.k8s.io/v1", "ResourceClaim", claim.namespace, claim.name, claim.uid
        )
        if self._enqueue(subject, reason, message):
            log.warning(message, reason=reason, **claim.log_fields)
        for pod in self._pods.using(claim):
            self.warn_pod(pod, reason, message)

    def warn_pod(self, pod: Pod, reason: str, message: str) -> None:
        self._enqueue(Subject("v1", "Pod", pod.namespace, pod.name, pod.uid), reason, message)

    def warn_node(self, reason: str, message: str) -> bool:
        """False if the rate limit held it back."""
        # The name stands for the UID, as in the kubelet's events. kubectl looks for both.
        node = Subject("v1", "Node", "", self._host, self._host)
        return self._enqueue(node, reason, message)
