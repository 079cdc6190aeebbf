"""A pod that has a node, or has ended."""

import re

from dra_driver.cli.kubectl_gpu.lists import Event
from dra_driver.cli.kubectl_gpu.why import claims
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import Facts, latest, says, unclaimed_limits
from dra_driver.cli.output import counted
from dra_driver.errors import listed
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling.cluster import IMPLICIT_RESOURCE
from dra_driver.scheduling.objects import Condition, ContainerStatus, Pod

_FAILED_PREPARE = "FailedPrepareDynamicResources"
_BEFORE_CONTAINERS = _FAILED_PREPARE, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"
_USUAL_WAITS = "ContainerCreating", "PodInitializing"
_RETRY = "The kubelet tries again within 90 s."
_LOGS = "`kubectl logs` may say why."
_USE_A_SELECTOR = "Create the pod again, with a nodeSelector on kubernetes.io/hostname instead."
_REFUSALS = {"DeviceBusy": Why.DeviceBusy, "DeviceMissing": Why.DeviceMissing}
_KUBELETS_PREAMBLE = re.compile(r"^.*?NodePrepareResources failed for ResourceClaim \S+ ")


def explain(facts: Facts) -> Cause:
    pod = facts.pod
    if cause := _without_its_gpu(facts):
        return cause
    for container in pod.status.init_container_statuses + pod.status.container_statuses:
        if trouble := _trouble(pod, container):
            event = latest(facts.events, "GPUMemoryLimitFailed", "GPUProcessEvicted")
            return Cause(Why.ContainerWaiting, f"Its container {container.name} {trouble}").noting(
                says("The plugin", event.message) if event else ""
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


def _without_its_gpu(facts: Facts) -> Cause | None:
    """The kubelet ignores a limit that no device plugin of its node offers."""
    name = facts.pod.spec.node_name
    node = facts.cluster.nodes.get(name)
    for resource in unclaimed_limits(facts.pod):
        what = f"It is on {name}, but no claim was made for its limit {resource}, so it got no GPU"
        if resource.startswith(IMPLICIT_RESOURCE):
            return Cause(
                Why.NoSuchResource,
                f"{what}. The scheduler of 1.34 ignores such names, and `nodeName` goes past any.",
                "Ask for the class through a ResourceClaimTemplate.",
            )
        if node and resource not in node.status.allocatable:
            return Cause(
                Why.SchedulerBypassed,
                f"{what}. Only the scheduler makes one, and a pod with `nodeName` goes past it.",
                _USE_A_SELECTOR,
            )
        if not node:
            return Cause(Why.Unknown, f"{what}, unless a device plugin offers that there.")
    return None


def _trouble(pod: Pod, container: ContainerStatus) -> str:
    if (waiting := container.state.waiting) and waiting.reason not in _USUAL_WAITS:
        words = waiting.message and says("The kubelet", waiting.message)
        return f"waits with {waiting.reason}. {words}".rstrip()
    # In a crash loop it is like this until the kubelet next looks.
    policies = {each.name: each.restart_policy for each in pod.spec.init_containers}
    must_run = policies.get(container.name, pod.spec.restart_policy) == "Always"
    if (ended := container.state.terminated) and (ended.exit_code or must_run):
        return f"has ended with the code {ended.exit_code} ({ended.reason}). {_LOGS}"
    return ""


def _running(facts: Facts) -> Cause:
    pod, own = facts.pod, facts.cluster.claims_of(facts.pod)
    devices = listed([result.device for claim in own for result in claim.held])
    runs = f"It runs on {pod.spec.node_name}{devices and f' with {devices}'}."
    for device, ready in _not_ready(facts):
        return Cause(Why.DeviceNotReady, runs).noting(
            says(f"For {device} the plugin reports {ready.reason}, and", ready.message)
        )
    initialized, statuses = pod.condition("Initialized"), pod.status.init_container_statuses
    busy = [each.name for each in statuses if each.state.running is not None]
    if busy and initialized and initialized.status == "False":
        what = f"It waits on {pod.spec.node_name} for its init container {busy[-1]}, which runs."
        return Cause(Why.ContainerWaiting, what, _LOGS)
    extended = pod.status.extended_resource_claim_status
    requests = (
        {m.container_name: m.request_name for m in extended.request_mappings} if extended else {}
    )
    brief = [each.name for each in pod.spec.init_containers if each.restart_policy != "Always"]
    lasting = {request for container, request in requests.items() if container not in brief}
    if lasting and (names := [n for n in brief if n in requests and requests[n] not in lasting]):
        return claims.init_containers(names).noting(runs)
    return Cause(Why.Running, runs).noting(
        *(
            f"Its container {each.name} was restarted {counted(each.restart_count, 'time')}."
            for each in statuses + pod.status.container_statuses
            if each.restart_count
        )
    )


def _unprepared(facts: Facts) -> Cause | None:
    node = facts.pod.spec.node_name
    for claim in facts.cluster.claims_of(facts.pod):
        if claim.status.allocation is None:
            return Cause(
                Why.SchedulerBypassed,
                f"It is bound to {node}, but its claim {claim.key} has no devices. Only the "
                "scheduler allocates them, and a pod with `nodeName` goes past it.",
                _USE_A_SELECTOR,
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
