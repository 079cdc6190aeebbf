"""Finds out what the cluster can do. With a gate off, the API server silently drops its fields."""

import time
from functools import cached_property

import structlog

from dra_driver.cluster.api import RESOURCE, Api, Json, path
from dra_driver.cluster.own_node import parse_version
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.plan.layout import DISABLED
from dra_driver.problems import Problem

log = structlog.get_logger()

_FIRST_SAFE_FOR_CONSUMABLE = (1, 35)
_FIRST_WITH_COUNTERS_APART = (1, 35)
_VERSION_SECONDS = 300.0
_FLAW = (
    "On Kubernetes 1.34, consumable capacity strands GPUs, and a claim with count: 2 can crash the "
    "scheduler."
)


class Features:
    def __init__(self, api: Api, node_name: str) -> None:
        self._api, self._node_name = api, node_name
        self._has_warned = False
        self._version_expiry = time.monotonic() + _VERSION_SECONDS

    def usable_shares(self, asked: str, gpu_count: int) -> tuple[str, list[Problem]]:
        """The value of --consumable-shares that is safe to publish, and why if it is another."""
        if asked == DISABLED or not gpu_count:
            return asked, []
        if not self._keeps_consumable_capacity:
            why = "Switch on the feature gate DRAConsumableCapacity, and restart the plugin."
        elif self._version >= _FIRST_SAFE_FOR_CONSUMABLE:
            return asked, []
        elif gpu_count > 1:
            why = f"{_FLAW} Upgrade to 1.35, or use slices."
        else:
            if not self._has_warned:
                log.warning(f"consumableShares={asked} is on, as this node has one GPU. {_FLAW}")
            self._has_warned = True
            return asked, []
        refusal = f"consumableShares={asked} is refused, and GPUs are published whole."
        return DISABLED, [Problem("ConsumableSharesRefused", refusal, why)]

    @cached_property
    def has_taints(self) -> bool:
        return self._keeps("taints", [{"key": f"{DRIVER_NAME}/trial", "effect": "NoSchedule"}])

    @cached_property
    def has_counters(self) -> bool:
        """Without devices, the trial has a shape that every version takes."""
        counters = [{"name": "trial", "counters": {"memory": {"value": "1"}}}]
        return "sharedCounters" in self._stored({"sharedCounters": counters})

    @property
    def has_counters_apart(self) -> bool:
        """Whether counters go into ResourceSlices of their own."""
        # The control plane may be upgraded under the plugin, and then refuses the old shape.
        if time.monotonic() > self._version_expiry:
            vars(self).pop("_version", None)
            self._version_expiry = time.monotonic() + _VERSION_SECONDS
        return self._version >= _FIRST_WITH_COUNTERS_APART

    @cached_property
    def _keeps_consumable_capacity(self) -> bool:
        return self._keeps("allowMultipleAllocations", True)

    @cached_property
    def _version(self) -> tuple[int, ...]:
        return parse_version(self._api.request("GET", "/version")["gitVersion"])

    def _keeps(self, field: str, value: object) -> bool:
        return field in self._stored({"devices": [{"name": "trial", field: value}]})["devices"][0]

    def _stored(self, content: Json) -> Json:
        pool = {"name": self._node_name, "resourceSliceCount": 1}
        trial: Json = {
            "metadata": {"generateName": "dry-run-"},
            "spec": {"driver": DRIVER_NAME, "nodeName": self._node_name, "pool": pool, **content},
        }
        url = path(RESOURCE, "resourceslices")
        stored: Json = self._api.request("POST", url, trial, {"dryRun": "All"})["spec"]
        return stored
