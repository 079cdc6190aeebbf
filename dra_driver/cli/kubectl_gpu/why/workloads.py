"""Which pod of a Deployment or Job to ask about, or why one was never created."""

from collections.abc import Sequence

import msgspec

from dra_driver.cli.kubectl_gpu.lists import Event
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.claims import refusal
from dra_driver.cli.kubectl_gpu.why.facts import latest
from dra_driver.scheduling.objects import Condition, Fields, LabelSelector, Object, Pod


class _Spec(Fields):
    selector: LabelSelector
    replicas: int | None = None
    suspend: bool = False


class _Status(Fields):
    conditions: list[Condition] = []


class Workload(Object):
    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def label_selector(self) -> str:
        terms = [f"{key}={value}" for key, value in self.spec.selector.match_labels.items()]
        for each in self.spec.selector.match_expressions:
            among = f"{each.key} {each.operator.lower()} ({','.join(each.values)})"
            terms.append(
                {"Exists": each.key, "DoesNotExist": f"!{each.key}"}.get(each.operator, among)
            )
        return ",".join(terms)

    def condition(self, *kinds: str) -> Condition | None:
        true = (each for each in self.status.conditions if each.status == "True")
        return next((each for each in true if each.type in kinds), None)


def most_telling(workload: Workload, pods: Sequence[Pod], events: Sequence[Event]) -> Pod | Cause:
    ended = workload.condition("Complete", "Failed")
    is_idle = workload.spec.replicas == 0 or workload.spec.suspend
    # Only Deployments and ReplicaSets have the condition. An event stays after its cause has gone.
    failed = latest(events, "FailedCreate")
    times = filter(None, (pod.metadata.creation_timestamp for pod in pods))
    if failed and any(created > failed.time for created in times):
        failed = None
    if not (ended or is_idle) and (refused := workload.condition("ReplicaFailure") or failed):
        return refusal(Why.PodNotCreated, "a pod", refused.message)
    if pods:
        return min(pods, key=_progress)
    if ended:
        return Cause(Why.Finished, f"It has ended as {ended.type}, and its pods are gone.")
    if is_idle:
        return Cause(Why.PodNotCreated, "It is suspended or scaled to 0, and so has no pod.")
    return Cause(Why.PodNotCreated, "It has no pod, and its controller has reported no reason.")


def _progress(pod: Pod) -> tuple[bool, ...]:
    ready = pod.condition("Ready")
    is_ready = ready is not None and ready.status == "True"
    return pod.has_finished, pod.is_deleted, bool(pod.spec.node_name), is_ready
