"""Leader election with a Lease, by client-go's rules and times.

Clocks need not agree: a lease has run out when this process has seen it unchanged for that long.
"""

import time
from datetime import UTC, datetime
from http import HTTPStatus

from dra_driver.cluster.api import Api, ApiRefusal, Json, path
from dra_driver.concurrency.signals import Signal

RETRY_SECONDS = 2.0
_LEASE_SECONDS = 15
_RENEW_SECONDS = 10.0


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self.on_acquired = Signal()
        self._api, self._name, self._identity = api, name, identity
        self._leases = path("/apis/coordination.k8s.io/v1", "namespaces", namespace, "leases")
        self._seen: tuple[Json, float] = {}, 0.0
        self._renewed_at: float | None = None

    @property
    def is_lost(self) -> bool:
        """From some seconds before another may take over, and for good."""
        return self._renewed_at is not None and time.monotonic() - self._renewed_at > _RENEW_SECONDS

    def acquire_or_renew(self) -> None:
        started = time.monotonic()
        if self.is_lost or not self._try_to_write():
            return
        was_held, self._renewed_at = self._renewed_at is not None, started
        if not was_held:
            self.on_acquired.send()

    def release(self) -> None:
        """So that the next need not wait."""
        self._renewed_at = -float("inf")
        if (found := self._get()) and found["spec"].get("holderIdentity") == self._identity:
            self._api.request("PUT", path(self._leases, self._name), found | {"spec": {}})

    def _try_to_write(self) -> bool:
        found = self._get()
        spec = found["spec"] if found else {}
        if spec != self._seen[0]:
            self._seen = spec, time.monotonic()
        has_run_out = time.monotonic() - self._seen[1] > _LEASE_SECONDS
        if spec.get("holderIdentity") not in (None, "", self._identity) and not has_run_out:
            return False
        mine = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        try:
            if found:  # Its resourceVersion lets only one of two writers win.
                self._api.request("PUT", path(self._leases, self._name), found | {"spec": mine})
            else:
                body = {"metadata": {"name": self._name}, "spec": mine}
                self._api.request("POST", self._leases, body)
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    def _get(self) -> Json | None:
        return self._api.get(path(self._leases, self._name))
