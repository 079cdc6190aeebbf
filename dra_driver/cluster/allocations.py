"""Fetches a claim's allocation. The kubelet sends only its name and UID."""

import time
from dataclasses import dataclass

import msgspec

from dra_driver.cluster.api import RESOURCE, Api, ApiRefusal, ApiUnavailable, Json, path
from dra_driver.concurrency.waiting import attempts
from dra_driver.errors import PluginError
from dra_driver.plan.allocation import DRIVER_NAME, Allocation, ClaimRef


class NotAllocated(PluginError):
    """The API server says that the claim is gone, or holds no devices."""


@dataclass(frozen=True)
class ClaimReader:
    api: Api

    def fetch(self, claim: ClaimRef, timeout: float) -> Allocation:
        """Raises NotAllocated, or ApiUnavailable after retrying for `timeout` seconds."""
        found = self.get(claim.namespace, claim.name, timeout)
        if found is None or found["metadata"]["uid"] != claim.uid:
            raise NotAllocated(
                f"ResourceClaim {claim} with UID {claim.uid} no longer exists.",
                "Create the pod again.",
            )
        if not (allocation := found.get("status", {}).get("allocation")):
            raise NotAllocated(
                f"ResourceClaim {claim} is not allocated.",
                "Let the scheduler place the pod: use a nodeSelector, not nodeName.",
            )
        devices = allocation.get("devices", {}) | {"asked_memory": _asked_memory(found["spec"])}
        return msgspec.convert(devices, Allocation)

    def get(self, namespace: str, name: str, timeout: float) -> Json | None:
        url = path(RESOURCE, "namespaces", namespace, "resourceclaims", name)
        for seconds_left in attempts(timeout, first_pause=0.05):
            try:
                return self.api.get(url)
            except ApiRefusal as refusal:
                # An API server that is starting refuses everybody until it has loaded its roles.
                failure = ApiUnavailable(str(refusal), "Check the plugin's RBAC.")
            except ApiUnavailable as error:
                if error.retry_after > seconds_left:
                    raise
                time.sleep(error.retry_after)
                failure = error
        raise failure


def _asked_memory(spec: Json) -> dict[str, str]:
    return {
        request["name"]: amount
        for request in spec["devices"].get("requests", [])
        for choice in request.get("firstAvailable") or [request.get("exactly", {})]
        for name, amount in choice.get("capacity", {}).get("requests", {}).items()
        if name in ("memory", f"{DRIVER_NAME}/memory")
    }
