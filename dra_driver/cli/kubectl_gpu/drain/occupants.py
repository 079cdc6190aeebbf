"""The pods that hold a GPU, and which of them a drain may evict."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from dra_driver.cli.kubectl_gpu import lists
from dra_driver.cli.kubectl_gpu.gpus import Holding
from dra_driver.cli.kubectl_gpu.target import Target
from dra_driver.cluster.api import CORE, Api, path
from dra_driver.scheduling import cordons
from dra_driver.scheduling.objects import Pod, Taint

_CORDON = Taint(cordons.TAINT_KEY, "NoSchedule")


@dataclass
class Occupant:
    pod: Pod
    holdings: list[Holding] = field(default_factory=list)

    @property
    def is_of_daemon_set(self) -> bool:
        owners = self.pod.metadata.owner_references
        is_owned = any(each.controller and each.kind == "DaemonSet" for each in owners)
        return is_owned and not self.pod.has_finished

    @property
    def tolerates_cordon(self) -> bool:
        return any(
            toleration.tolerates(_CORDON)
            for claim, result, _ in self.holdings
            for request in claim.spec.devices.requests
            for choice in request.choices
            if result.request in (request.name, f"{request.name}/{choice.name}")
            for toleration in choice.tolerations
        )

    def objections(self, flags: argparse.Namespace) -> Iterator[str]:
        """Those of `kubectl drain`, each with the flag that overrules it."""
        pod = self.pod
        if self.is_of_daemon_set:
            if not flags.ignore_daemonsets:
                yield "It belongs to a DaemonSet. --ignore-daemonsets leaves it there."
        elif not (pod.has_finished or pod.is_deleted):
            if not (pod.is_recreated or flags.force):
                yield "No controller would create it again. --force evicts it."
            has_data = any(volume.empty_dir is not None for volume in pod.spec.volumes)
            if has_data and not flags.delete_emptydir_data:
                yield "Its emptyDir would be lost. --delete-emptydir-data evicts it."


def find(gpu: Target) -> tuple[list[Occupant], list[str]]:
    """Also what holds the GPU and is no pod. The scheduler reserves a claim before it binds."""
    holdings = gpu.holdings(lists.claims(gpu.api))
    pods: dict[tuple[str, str, str], list[Holding]] = {}
    others = set()
    for holding in (each for each in holdings if not each.result.admin_access):
        claim = holding.claim
        for user in claim.status.reserved_for:
            if user.resource == "pods":
                pods.setdefault((claim.metadata.namespace, user.name, user.uid), []).append(holding)
            else:
                others.add(f"Claim {claim.key} is held by {user.resource}/{user.name}, not a pod.")
    found = ((read_pod(gpu.api, *key), pods[key]) for key in sorted(pods))
    return [Occupant(pod, held) for pod, held in found if pod], sorted(others)


def read_pod(api: Api, namespace: str, name: str, uid: str) -> Pod | None:
    found = api.get(path(CORE, "namespaces", namespace, "pods", name))
    return pod if found and (pod := msgspec.convert(found, Pod)).uid == uid else None
