"""Claims that do not exist, and claims that Kubernetes keeps for too long."""

from collections.abc import Sequence

from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import Facts, Source, latest, says
from dra_driver.errors import listed
from dra_driver.scheduling.cluster import Cluster
from dra_driver.scheduling.objects import Pod
from dra_driver.scheduling.resources import ResourceClaim

_QUOTA = "exceeded quota", "failed quota"
_NO_FINALIZERS = '{"metadata": {"finalizers": null}}'
_EXTENDED = "resource.kubernetes.io/extended-resource-claim"


def refusal(reason: Why, what: str, message: str) -> Cause:
    if not any(words in message for words in _QUOTA):
        return Cause(reason, f"Kubernetes cannot create {what}. {says('It', message)}")
    quota = message[min(message.find(words) for words in _QUOTA if words in message) :]
    return Cause(
        Why.QuotaExceeded,
        f"The namespace's quota does not allow {what}. {says('The API server', quota)}",
        "Ask for less, delete pods and claims that are not needed, or have the quota raised. "
        "`kubectl describe resourcequota` shows what is used.",
    )


def lacking(facts: Facts) -> Cause | None:
    pod = facts.pod
    made = {each.name for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        if (template := entry.resource_claim_template_name) and entry.name not in made:
            return _not_made(facts, template)
    if any(words in facts.verdict for words in (*_QUOTA, "create claim for extended resources")):
        return refusal(Why.ClaimNotCreated, "the claim for its limits", facts.verdict)
    named = {each.resource_claim_name for each in pod.spec.resource_claims}
    for key in pod.claim_keys if facts.has(Source.CLAIMS) else ():
        claim = facts.cluster.claims.get(key)
        if claim is None or (claim.metadata.deletion_timestamp and not pod.spec.node_name):
            state = "is being deleted" if claim else "does not exist"
            return Cause(
                Why.ClaimMissing,
                f"Its ResourceClaim {key} {state}.",
                "Create the claim, or correct its name and create the pod again."
                if key.partition("/")[2] in named
                else "Kubernetes made it for this pod. If no other comes, create the pod again.",
            )
    return None


def _not_made(facts: Facts, template: str) -> Cause:
    event = latest(facts.events, "FailedResourceClaimCreation")
    if facts.has(Source.TEMPLATES):
        is_missing = template not in facts.templates
    else:
        is_missing = event is not None and f'"{template}" not found' in event.message
    if is_missing:
        return Cause(
            Why.TemplateMissing,
            f"Its ResourceClaimTemplate {facts.pod.metadata.namespace}/{template} does not exist.",
            "Create the template, or correct its name and create the pod again.",
        )
    if event:
        return refusal(Why.ClaimNotCreated, "its claim from a template", event.message)
    return Cause(
        Why.ClaimNotCreated,
        f"Kubernetes has not made its claim from the template {template} yet.",
        "If that lasts, check the namespace's quota and that kube-controller-manager runs.",
    )


def is_stuck(claim: ResourceClaim) -> bool:
    """A claim of any other kind is freed once its pod has gone."""
    metadata = claim.metadata
    return bool(metadata.deletion_timestamp and _EXTENDED in metadata.annotations and claim.held)


def stuck(claims: Sequence[ResourceClaim]) -> Cause:
    first = claims[0].metadata
    return Cause(
        Why.ClaimStuckDeleting,
        f"The claim {listed([each.key for each in claims])} was deleted before its pod, as a "
        "foreground deletion does, and Kubernetes has not freed its GPU.",
        f"Once that pod's containers have stopped, run: kubectl patch resourceclaim {first.name} "
        f"--namespace {first.namespace} --type=merge --patch='{_NO_FINALIZERS}'",
    )


def of_finished_pods(cluster: Cluster) -> dict[str, Pod]:
    """By the key of the claim for limits that each still holds."""
    claims = ((claim, pod) for pod in cluster.pods for claim in cluster.claims_of(pod))
    return {claim.key: pod for claim, pod in claims if is_for_limits(claim) and claim.held}


def is_for_limits(claim: ResourceClaim) -> bool:
    return _EXTENDED in claim.metadata.annotations


def finished(pods: Sequence[Pod]) -> Cause:
    return Cause(
        Why.FinishedPodHoldsGPU,
        f"The pod {listed([each.key for each in pods])} has finished, but Kubernetes keeps its "
        "GPU allocated because it asked through limits.",
        "Delete that pod. For Jobs, set ttlSecondsAfterFinished, or use a ResourceClaimTemplate.",
    )


def init_containers(names: Sequence[str]) -> Cause:
    return Cause(
        Why.InitContainerHoldsGPU,
        f"Kubernetes gives the init container {listed(names)} devices of its own for its limits, "
        "until the pod ends. A device plugin would reuse them.",
        "Remove the limit from the init container, or let the containers share one claim.",
    )
