"""A pod that has no node. First come the causes that need no search for devices."""

import dataclasses
import re

from msgspec.structs import replace

from dra_driver.cli.kubectl_gpu.why import claims, gates, mig, misfits, shortage
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why, instead, meant
from dra_driver.cli.kubectl_gpu.why.facts import (
    GPU_RESOURCES,
    NO_DEVICES,
    Facts,
    Source,
    latest,
    limits,
    says,
)
from dra_driver.cli.kubectl_gpu.why.trial import Trial, is_ours
from dra_driver.errors import listed
from dra_driver.scheduling import holds
from dra_driver.scheduling.cluster import IMPLICIT_RESOURCE
from dra_driver.scheduling.resources import DeviceClaim
from dra_driver.scheduling.room import amount
from dra_driver.scheduling.selectors import SelectorError, Undecided

_MISSING_CLASS = re.compile(r"device class (\S+) does not exist")
_NO_CLASS = "This driver has no class at all: install its chart."
_PREEMPTION_EVENTS = "Preempting", "PreemptionNotPossible", "PreemptionFailed"


def explain(facts: Facts) -> Cause:
    if names := [each["name"] for each in facts.pod.spec.scheduling_gates]:
        what = f"It has the scheduling gate {listed(names)}, so the scheduler leaves it alone."
        return Cause(Why.NotAboutGPUs, what, "Whatever set the gate must remove it.")
    facts = _without_lost_claim(facts)
    cause = (
        claims.lacking(facts)
        or _preempting(facts)
        or _missing_class(facts)
        or _unserved_resource(facts)
        or _by_devices(facts)
    )
    event = latest(facts.events, *_PREEMPTION_EVENTS)
    if event and event.reason != "Preempting":
        return cause.noting(says("On preemption, the controller", event.message))
    return cause


def _without_lost_claim(facts: Facts) -> Facts:
    """If the claim for its limits has gone, the scheduler makes another."""
    pod, cluster = facts.pod, facts.cluster
    if any(map(claims.is_for_limits, cluster.claims_of(pod))):
        return facts
    status = replace(pod.status, extended_resource_claim_status=None)
    return dataclasses.replace(facts, pod=replace(pod, status=status))


def _preempting(facts: Facts) -> Cause | None:
    fix = "Wait for them to end."
    for name, node in facts.cluster.nodes.items():
        if any((t.key, t.value) == (holds.KEY, facts.pod.uid) for t in node.spec.taints):
            what = f"{name} is held for this pod while pods of lower priority are evicted."
            return Cause(Why.Preempting, what, fix)
    event = latest(facts.events, *_PREEMPTION_EVENTS)
    if event and event.reason == "Preempting" and not facts.has(Source.NODES):
        return Cause(Why.Preempting, says("The controller", event.message), fix)
    return None


def _missing_class(facts: Facts) -> Cause | None:
    classes, names = facts.cluster.classes, _MISSING_CLASS.findall(facts.verdict)
    if facts.has(Source.CLASSES):
        requests = (each for claim in facts.cluster.wanted_by(facts.pod) for each in claim.requests)
        names += [choice.device_class_name for each in requests for choice in each.choices]
        implicit = (each for each in limits(facts.pod) if each.startswith(IMPLICIT_RESOURCE))
        names += [each.removeprefix(IMPLICIT_RESOURCE) for each in implicit]
    if (name := next((each for each in names if each not in classes), None)) is None:
        return None
    ours = [key for key, each in classes.items() if is_ours(each)]
    fix = (
        instead(name, ours, _NO_CLASS)
        if facts.has(Source.CLASSES)
        else "Ask which classes there are."
    )
    return Cause(Why.NoSuchClass, f"It asks for the DeviceClass {name}, which does not exist.", fix)


def _unserved_resource(facts: Facts) -> Cause | None:
    """A limit that neither a class nor a device plugin offers."""
    classes, nodes = facts.cluster.classes.values(), facts.cluster.nodes.values()
    served = [name for each in classes if (name := each.spec.extended_resource_name)]
    unseen = "" if facts.has(Source.NODES) else "That holds it up unless a device plugin offers it."
    for name in limits(facts.pod) if facts.has(Source.CLASSES) else ():
        is_for_gpus = name.startswith(GPU_RESOURCES) or meant(name, served)
        if not is_for_gpus or any(amount(n.status.allocatable.get(name, "0")) for n in nodes):
            continue
        if not served and any(map(is_ours, classes)):
            return gates.no_extended_resources(name).noting(unseen)
        if name not in facts.cluster.classes_by_resource():
            what = f"It asks for {name} through limits, which no DeviceClass offers."
            fix = mig.unserved(facts, name, served) or instead(name, served, _NO_CLASS)
            return Cause(Why.NoSuchResource, what, fix).noting(unseen)
    return None


def _by_devices(facts: Facts) -> Cause:
    pod = facts.pod
    if "CEL runtime error" in facts.verdict:
        what = f"A selector cannot be evaluated for some device. {facts.scheduler_says}"
        return misfits.failing_selector(facts, what)
    if not (pod.spec.resource_claims or limits(facts.pod)):
        return Cause(Why.NotAboutGPUs, f"It asks for no GPU. {facts.scheduler_says}")
    if not facts.has(Source.CLAIMS, Source.CLASSES, Source.SLICES):
        return shortage.unseen(facts, "")
    wanted = _wanted(facts)
    if not (wanted or any(each.held for each in facts.cluster.claims_of(pod))):
        what = f"It asks for no GPU of this driver. {facts.scheduler_says}"
        return Cause(Why.NotAboutGPUs, what)
    try:
        cause = shortage.explain(Trial(facts, wanted))
    except SelectorError as error:
        return misfits.failing_selector(facts, error.cause)
    except Undecided as error:
        return Cause(Why.Unknown, f"{error.cause} {facts.scheduler_says}")
    is_told = facts.objections in ([], [NO_DEVICES]) or facts.scheduler_says in cause.what
    return cause if is_told else cause.noting(facts.scheduler_says)


def _wanted(facts: Facts) -> list[DeviceClaim]:
    """Without the requests that another driver may serve."""
    ours = {name for name, each in facts.cluster.classes.items() if is_ours(each)}
    return [
        replace(claim, requests=requests)
        for claim in facts.cluster.wanted_by(facts.pod)
        if (
            requests := [
                r for r in claim.requests if {c.device_class_name for c in r.choices} <= ours
            ]
        )
    ]
