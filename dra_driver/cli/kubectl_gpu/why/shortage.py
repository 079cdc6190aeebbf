"""Why no node has devices for a pod: the smallest change under which one would have."""

import math
import re
from collections import Counter

from msgspec.structs import replace

from dra_driver.cli.kubectl_gpu.why import claims, gates, in_the_way, misfits, out_of_service
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import NO_DEVICES, Facts, Source, limits
from dra_driver.cli.kubectl_gpu.why.trial import Fit, Ignored, Trial, every_claim, no_claim
from dra_driver.config import quantity
from dra_driver.errors import listed, quoted
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.plan.device_names import parse
from dra_driver.scheduling import placements
from dra_driver.scheduling.resources import Choice, ResourceClaim
from dra_driver.scheduling.room import amount

_TIMED_OUT = "timed out trying to allocate devices"
_RULED_OUT = re.compile("untolerated taint|node affinity/selector|were unschedulable")
_NOT_PUBLISHING = (
    "DriverUnavailable",
    "GPUNotPublished",
    "SlicesNotPublished",
    "RegistrationRefused",
)


def explain(trial: Trial) -> Cause:
    facts = trial.facts
    if not any(each.pool.devices for each in trial.allocators.values()):
        cause = out_of_service.all_withdrawn(trial) or _nothing_published(trial)
    elif not (idle := trial.fit(trial.open, every_claim)):
        cause = (
            out_of_service.explain(trial, trial.open)
            or out_of_service.explain(trial, trial.open, every_claim)
            or _init_container(trial, every_claim)
            or _closed_node(trial, no_claim)
            or _closed_node(trial, every_claim)
            or out_of_service.explain(trial, list(trial.closed), every_claim)
            or out_of_service.in_doubt(trial, misfits.explain(trial))
        )
    elif not facts.has(Source.ALL_CLAIMS):
        cause = unseen(facts, f"{idle.node} has such devices.")
    elif free := trial.fit(trial.open):
        cause = _not_short(trial, free)
    else:
        cause = _wasted(trial) or out_of_service.explain(trial, trial.open) or _taken(trial)
    return cause.noting(
        *(
            f"Its claim {each.key} is allocated on {each.held[0].pool}, so it can run only there."
            for each in trial.allocated
        )
    )


def unseen(facts: Facts, known: str) -> Cause:
    """For a user who cannot see what is offered, or what others hold."""
    asked = _asked(facts)
    cause = Cause(Why.Unknown, asked and f"It asks for {asked}.").noting(
        facts.scheduler_says, known, gates.MULTIPLES_NEED if gates.MULTIPLE.search(asked) else ""
    )
    if {NO_DEVICES, _TIMED_OUT} & {*facts.objections}:
        guess = "They are probably" if known else "No device matches, or all that do are"
        cause = cause.noting(f"{guess} taken or out of service.")
    elif "Insufficient nvidia.com/" in facts.verdict:
        cause = cause.noting(
            "That is said of a misspelt resource, of one that a device plugin offers or has left "
            "behind, and of any while the feature gate DRAExtendedResource is off."
        )
    else:
        is_other = facts.objections and not any("claim" in each for each in facts.objections)
        return cause._replace(reason=Why.NotAboutGPUs) if is_other else cause
    if pods := list(claims.of_finished_pods(facts.cluster).values()):
        return cause.noting(claims.finished(pods).what)._replace(fix=claims.finished(pods).fix)
    if stuck := list(filter(claims.is_stuck, facts.cluster.claims.values())):
        return cause.noting(claims.stuck(stuck).what)._replace(fix=claims.stuck(stuck).fix)
    return cause


def _asked(facts: Facts) -> str:
    def described(choice: Choice) -> str:
        count = "all" if choice.allocation_mode == "All" else choice.count
        terms = [f"{size} of {name}" for name, size in choice.capacity.requests.items()]
        terms += [quoted(each.cel.expression) for each in choice.selectors]
        return " with ".join(
            filter(None, [f"{count} of {choice.device_class_name}", listed(terms)])
        )

    own = (each for each in facts.cluster.claims_of(facts.pod) if not claims.is_for_limits(each))
    asked = [" or ".join(map(described, r.choices)) for c in own for r in c.spec.devices.requests]
    return listed(asked + [f"{count} of {name}" for name, count in limits(facts.pod).items()])


def _nothing_published(trial: Trial) -> Cause:
    return Cause(
        Why.NoGPUsPublished,
        "Its node publishes no GPU." if trial.allocated else "No node publishes a GPU.",
        "Check that the plugin's pods run on the GPU nodes, and run `dra-driver doctor` in one.",
    ).noting(trial.facts.node_reported(*_NOT_PUBLISHING))


def _not_short(trial: Trial, free: Fit) -> Cause:
    facts = trial.facts
    what = f"{free.node} has the GPUs that it asks for. {facts.scheduler_says}"
    if not trial.allocators[free.node].pool.is_complete:
        return Cause(Why.Unknown, f"{what} That node's ResourceSlices are incomplete just now.")
    on_nodes = {name for node in facts.cluster.nodes.values() for name in node.status.allocatable}
    for resource in facts.cluster.classes_by_resource().keys() - on_nodes:
        if f"Insufficient {resource}" in facts.objections:
            if not facts.has(Source.NODES):
                return unseen(facts, "")
            guess = "The feature gate DRAExtendedResource is probably off in the scheduler."
            fix = "Have it switched on there too, or ask through a ResourceClaimTemplate."
            return Cause(Why.FeatureGateOff, f"{what} {guess}", fix)
    if _TIMED_OUT in facts.objections:
        fix = "Ask for fewer devices, or for larger ones, so that it has fewer combinations to try."
        return Cause(Why.Unknown, what, fix)
    # Any other objection of a node that the pod may use is to its CPU, volumes and the like.
    if [each for each in facts.objections if not _RULED_OUT.search(each)] == [NO_DEVICES]:
        is_constrained = any(claim.constraints for claim in trial.wanted)
        if is_constrained and any(placements.is_placed(each.device) for each in free.picks):
            return Cause(
                Why.Unknown,
                f"{what} Under a constraint, the scheduler of 1.34 overlooks a GPU's MIG devices "
                "once it has tried another GPU that has room for only some of them.",
                "Ask again in a moment. If it stays so, replace the constraint with a selector in "
                "each request, on the parentUUID or index of a GPU that has room.",
            )
        return Cause(
            Why.Unknown,
            what,
            "Ask again in a moment. If it stays so, a request to another driver may be at fault, "
            "or the scheduler: that of 1.34 overlooks some devices that have counters or differ "
            "in capacity.",
        )
    return Cause(Why.NotAboutGPUs if facts.verdict else Why.Unknown, what)


def _closed_node(trial: Trial, ignored: Ignored) -> Cause | None:
    nodes = sorted(trial.closed, key=lambda node: trial.closed[node].reason == Why.NodeRuledOut)
    if (fit := trial.fit(nodes, ignored)) is None:
        return None
    obstacle = trial.closed[fit.node]
    return obstacle._replace(what=f"{fit.node} has such devices, but {obstacle.what}.")


def _wasted(trial: Trial) -> Cause | None:
    """Devices that Kubernetes allocates and nobody uses."""
    cluster = trial.facts.cluster
    finished = claims.of_finished_pods(cluster)

    def is_wasted(claim: ResourceClaim) -> bool:
        return claim.key in finished or claims.is_stuck(claim)

    nodes = (node for node in trial.open if any(map(is_wasted, cluster.claims_on(node))))
    if fit := trial.fit(nodes, is_wasted):
        wasted = list(filter(is_wasted, cluster.claims_on(fit.node)))
        stuck = list(filter(claims.is_stuck, wasted))
        cause = claims.stuck(stuck) if stuck else claims.finished([finished[c.key] for c in wasted])
        return cause.noting(f"But for such claims, this pod would fit on {fit.node}.")
    return _init_container(trial, no_claim)


def _init_container(trial: Trial, ignored: Ignored) -> Cause | None:
    pod, cluster = trial.facts.pod, trial.facts.cluster
    served = cluster.classes_by_resource().keys()
    brief = [each for each in pod.spec.init_containers if each.restart_policy != "Always"]
    if not (asking := [each for each in brief if served & each.resources.requests.keys()]):
        return None
    others = [each for each in pod.spec.init_containers if each not in asking]
    wanted = cluster.wanted_by(replace(pod, spec=replace(pod.spec, init_containers=others)))
    if wanted and (fit := trial.fit(trial.open, ignored, wanted)):
        cause = claims.init_containers([each.name for each in asking])
        return cause.noting(f"Without them, {fit.node} has enough for the pod.")
    return None


def _taken(trial: Trial) -> Cause:
    elsewhere = _closed_node(trial, no_claim)
    if elsewhere and elsewhere.reason != Why.NodeRuledOut:
        return elsewhere
    wants_whole = any(each.device_class_name == DRIVER_NAME for each in trial.choices)
    return (_fragmented(trial) or in_the_way.fragmented(trial) or _all_taken(trial)).noting(
        in_the_way.claims(trial),
        elsewhere.what if elsewhere else "",
        out_of_service.not_counted(trial),
        trial.facts.node_reported("ConsumableSharesRefused", "MIGModePending")
        if wants_whole
        else "",
    )


def _all_taken(trial: Trial) -> Cause:
    choices = trial.choices
    holders: Counter[str] = Counter()
    for node in trial.open:
        devices = [d for choice in choices for d in trial.allocators[node].selected(choice)]
        names = {each.name for each in devices}
        gpus = {parse(each.name).parent for each in devices if placements.is_placed(each)}
        for claim in trial.facts.cluster.claims_on(node):
            held = (
                each.device in names or parse(each.device).parent in gpus for each in claim.held
            )
            holders[claim.metadata.namespace] += any(held)
    most = [f"{name} ({count})" for name, count in holders.most_common() if count]
    classes = listed(list(dict.fromkeys(each.device_class_name for each in choices)))
    return Cause(
        Why.AllTaken,
        f"It would fit on an idle node, but too little of {classes} is free.",
        "Wait for other pods to end, or ask for less. `kubectl gpu top` shows what is free.",
    ).noting(f"Claims on such devices, by namespace: {listed(most)}." if most else "")


def _fragmented(trial: Trial) -> Cause | None:
    """Whether each kind of device that it asks for is there, if all nodes are added up."""
    needs: list[Choice] = []
    for choice in (request.choices[0] for claim in trial.wanted for request in claim.requests):
        alike = [each for each in needs if replace(each, count=0) == replace(choice, count=0)]
        needs = [each for each in needs if each not in alike]
        needs.append(replace(choice, count=choice.count + sum(each.count for each in alike)))
    is_constrained = any(c.match_attribute for claim in trial.wanted for c in claim.constraints)
    sentences = []
    for choice in needs:
        by_node = [trial.free(node, choice).values() for node in trial.open]
        total = sum(map(sum, by_node))
        if choice.allocation_mode == "All" or total < choice.count:
            return None
        is_one_gpu = is_constrained or choice.count == 1
        most = max(max(each, default=0) if is_one_gpu else sum(map(int, each)) for each in by_node)
        if most < choice.count:
            asked, in_all, in_one = (_show(trial, choice, n) for n in (choice.count, total, most))
            sentences.append(
                f"It needs {asked} of {choice.device_class_name}. In total {in_all} are free, but "
                f"at most {in_one} on one {'GPU' if is_one_gpu else 'node'}."
            )
    if not (sentences or (len(needs) > 1 and len(trial.open) > 1)):
        return None
    return Cause(
        Why.Fragmented,
        " ".join(sentences) or "Each request could be met, but no node has room for all at once.",
        "Ask for less, or wait for other pods to end or move some. `kubectl gpu top` shows where.",
    )


def _show(trial: Trial, choice: Choice, count: float) -> str:
    """As memory if one device is asked for, since it is then a fraction of one that is free."""
    devices = (each for node in trial.open for each in trial.allocators[node].selected(choice))
    sizes = (each.capacity["memory"].value for each in devices if "memory" in each.capacity)
    size = choice.capacity.requests.get("memory") or next(sizes, None)
    if choice.count > 1 or size is None:
        return f"{math.floor(count * 10) / 10:g}"
    return quantity.show(round(count * amount(size) / quantity.MIB) * quantity.MIB)
