"""A pod that has a node, or has ended."""

import re

from dra_driver.cli.kubectl_gpu.why import claims
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import Event, Facts, latest, says
from dra_driver.errors import listed
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling.objects import Condition

_FAILED_PREPARE = "FailedPrepareDynamicResources"
_BEFORE_CONTAINERS = _FAILED_PREPARE, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"
_USUAL_WAITS = "ContainerCreating", "PodInitializing"
_RETRY = "The kubelet tries again within 90 s."
_REFUSALS = {"DeviceBusy": Why.DeviceBusy, "DeviceMissing": Why.DeviceMissing}
_KUBELETS_PREAMBLE = re.compile(r"^.*?NodePrepareResources failed for ResourceClaim \S+ ")


def explain(facts: Facts) -> Cause:
    pod = facts.pod
    for container in pod.status.init_container_statuses + pod.status.container_statuses:
        if (waiting := container.state.waiting) and waiting.reason not in _USUAL_WAITS:
            what = f"Its container {container.name} waits with {waiting.reason}."
            event = latest(facts.events, "GPUMemoryLimitFailed", "GPUProcessEvicted")
            return Cause(Why.ContainerWaiting, what).noting(
                waiting.message and says("The kubelet", waiting.message),
                says("The plugin", event.message) if event else "",
            )
    if pod.has_running_container or pod.status.phase == "Running":
        return _running(facts)
    sandbox = pod.condition("PodReadyToStartContainers")
    is_prepared = sandbox is not None and sandbox.status == "True"
    cause = None if is_prepared else claims.lacking(facts) or _unprepared(facts)
    return cause or Cause(
        Why.Starting, f"It is starting on {pod.spec.node_name}, which has reported no problem."
    )


def ending(facts: Facts) -> Cause:
    pod, own = facts.pod, facts.cluster.claims_of(facts.pod)
    if stuck := list(filter(claims.is_stuck, own)):
        return claims.stuck(stuck)
    if pod.is_deleted:
        fix = (
            f"If that outlasts its grace period, check that {pod.spec.node_name} is Ready and runs "
            "a plugin pod, which must release its GPUs."
        )
        has_devices = pod.spec.node_name and pod.claim_keys
        return Cause(Why.Terminating, "It is being deleted.", fix if has_devices else "")
    if any(claims.is_for_limits(each) and each.held for each in own):
        return claims.finished([pod])
    words = pod.status.message and says("The kubelet", pod.status.message)
    return Cause(Why.Finished, f"It has ended as {pod.status.phase}.").noting(words)


def _running(facts: Facts) -> Cause:
    pod, own = facts.pod, facts.cluster.claims_of(facts.pod)
    devices = listed([result.device for claim in own for result in claim.held])
    runs = f"It runs on {pod.spec.node_name}{devices and f' with {devices}'}."
    for device, ready in _not_ready(facts):
        return Cause(Why.DeviceNotReady, runs).noting(
            says(f"For {device} the plugin reports {ready.reason}, and", ready.message)
        )
    extended = pod.status.extended_resource_claim_status
    requests = (
        {m.container_name: m.request_name for m in extended.request_mappings} if extended else {}
    )
    brief = [each.name for each in pod.spec.init_containers if each.restart_policy != "Always"]
    lasting = {request for container, request in requests.items() if container not in brief}
    if lasting and (names := [n for n in brief if n in requests and requests[n] not in lasting]):
        return claims.init_containers(names).noting(runs)
    return Cause(Why.Running, runs)


def _unprepared(facts: Facts) -> Cause | None:
    node = facts.pod.spec.node_name
    for claim in facts.cluster.claims_of(facts.pod):
        if claim.status.allocation is None:
            return Cause(
                Why.SchedulerBypassed,
                f"It is bound to {node}, but its claim {claim.key} has no devices. Only the "
                "scheduler allocates them, and a pod with `nodeName` goes past it.",
                "Create the pod again, with a nodeSelector on kubernetes.io/hostname instead.",
            )
    event = latest(facts.events, *_BEFORE_CONTAINERS)
    if event and (cause := _before_the_plugin(event, node)):
        return cause
    if refused := [each for _, each in _not_ready(facts)]:
        reason, message = _REFUSALS.get(refused[0].reason, Why.PrepareFailed), refused[0].message
    elif event:  # An older plugin writes nothing into the claim.
        message = _KUBELETS_PREAMBLE.sub("", event.message)
        reason = Why.DeviceBusy if "is still held by claim" in message else Why.PrepareFailed
    else:
        return None
    how = " A claim cannot be edited: to change one, create it and the pod again."
    what = f"Its devices on {node} cannot be prepared. {says('The node', message)}"
    return Cause(reason, what, _RETRY + (how if reason == Why.PrepareFailed else ""))


def _before_the_plugin(event: Event, node: str) -> Cause | None:
    words = says("The kubelet", event.message)
    if event.reason != _FAILED_PREPARE:
        return Cause(Why.ContainerWaiting, f"It cannot start on {node}. {words}")
    if "no relationship found between node" in event.message:
        return Cause(
            Why.NodeAuthorizerLags,
            f"The API server has not let {node} read the pod's claim, which happens for a moment "
            f"in a burst of pods. The plugin was not asked. {words}",
            f"{_RETRY} If it goes on, create the pod again.",
        )
    if f"{DRIVER_NAME} is not registered" in event.message:
        return Cause(
            Why.PluginNotRunning,
            f"The kubelet of {node} found no plugin to prepare its devices. {words}",
            f"Check the plugin's pod on that node. {_RETRY}",
        )
    return None


def _not_ready(facts: Facts) -> list[tuple[str, Condition]]:
    return [
        (each.device, each.ready)
        for claim in facts.cluster.claims_of(facts.pod)
        for each in claim.status.devices
        if each.driver == DRIVER_NAME and each.ready and each.ready.status == "False"
    ]
