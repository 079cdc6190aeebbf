"""Removes a pod through the Eviction API, which respects disruption budgets."""

from http import HTTPStatus

from dra_driver.cluster.api import CORE, Api, ApiRefusal, ApiUnavailable, path
from dra_driver.errors import PluginError
from dra_driver.scheduling.objects import Pod

# A budget's refusal has the status of an API server that is busy or broken.
_BUDGET = "disruption budget", "PodDisruptionBudget"


class EvictionRefused(PluginError):
    """A disruption budget protects the pod for now."""


def evict(api: Api, pod: Pod, *, dry_run: bool = False) -> None:
    """A pod that is gone is no error, and another of the same name is not touched."""
    name, namespace = pod.metadata.name, pod.metadata.namespace
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    url = path(CORE, "namespaces", namespace, "pods", name, "eviction")
    try:
        api.request("POST", url, eviction, {"dryRun": "All"} if dry_run else None)
    except ApiRefusal as refusal:
        is_replaced = refusal.status == HTTPStatus.CONFLICT and "UID" in str(refusal)
        if refusal.status != HTTPStatus.NOT_FOUND and not is_replaced:
            raise
    except ApiUnavailable as error:
        if any(words in str(error) for words in _BUDGET):
            raise EvictionRefused(f"A disruption budget protects pod {pod.key}.") from error
        raise
