"""The controller's copy of the whole cluster."""

from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from dra_driver.cluster.api import CORE, RESOURCE, Api, ApiRefusal, Json, path
from dra_driver.cluster.informer import Informer
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling import pools
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import DisruptionBudget, Node, Object, Pod
from dra_driver.scheduling.resources import (
    DeviceClass,
    DeviceTaintRule,
    ResourceClaim,
    ResourceSlice,
)

Kind = TypeVar("Kind", bound=Object)

_TAINT_RULE_VERSIONS = "v1", "v1beta2", "v1alpha3"


class ClusterWatch:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.nodes = Informer(api, path(CORE, "nodes"), "", _as(Node))
        self.pods = Informer(api, path(CORE, "pods"), "", _as(Pod))
        self.claims = Informer(api, path(RESOURCE, "resourceclaims"), "", _as(ResourceClaim))
        self.classes = Informer(api, path(RESOURCE, "deviceclasses"), "", _as(DeviceClass))
        ours = f"spec.driver={DRIVER_NAME}"
        self.slices = Informer(api, path(RESOURCE, "resourceslices"), ours, _as(ResourceSlice))

    @property
    def informers(self) -> list[Informer[Any]]:
        return [self.nodes, self.pods, self.claims, self.classes, self.slices]

    def current(self, rules: Sequence[DeviceTaintRule] = ()) -> Cluster:
        """Raises ApiUnavailable rather than give a stale copy."""
        return Cluster(
            _by_key(self.nodes),
            self.pods.current().values(),
            _by_key(self.claims),
            _by_key(self.classes),
            pools.by_node(self.slices.current().values(), rules),
        )

    def disruption_budgets(self) -> list[DisruptionBudget]:
        return list(self._api.items("/apis/policy/v1/poddisruptionbudgets", DisruptionBudget))

    def taint_rules(self) -> list[DeviceTaintRule]:
        """In whichever version the cluster serves, if any."""
        served = {
            each["version"]
            for each in self._api.request("GET", "/apis/resource.k8s.io")["versions"]
        }
        for version in filter(served.__contains__, _TAINT_RULE_VERSIONS):
            try:
                url = f"/apis/resource.k8s.io/{version}/devicetaintrules"
                return list(self._api.items(url, DeviceTaintRule))
            except ApiRefusal as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND:
                    raise
        return []


def _as(kind: type[Kind]) -> Callable[[Json], Kind]:
    return partial(msgspec.convert, type=kind)


def _by_key(informer: Informer[Kind]) -> dict[str, Kind]:
    return {each.key: each for each in informer.current().values()}
