"""Why a pod would not fit even if every GPU were idle and in service."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import astuple, replace

from dra_driver.cli.kubectl_gpu.why import gates, mig
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why, instead
from dra_driver.cli.kubectl_gpu.why.facts import Facts
from dra_driver.cli.kubectl_gpu.why.trial import Trial, every_claim, is_ours
from dra_driver.config import quantity
from dra_driver.errors import listed, quoted
from dra_driver.scheduling.allocator import MAX_DEVICES_PER_CLAIM
from dra_driver.scheduling.objects import Toleration
from dra_driver.scheduling.resources import Capacity, Choice, Device, unqualified
from dra_driver.scheduling.room import amount, consumption

_ASK_LESS = "Ask for less, or split the work between pods."
_NOT_SLICED = "ProfileMatchesNoGPU", "ProfileDoesNotFit", "ConfigPending", "PartitionableDevicesOff"
# What follows device.attributes['domain'] or device.capacity['domain'].
_FIELD = re.compile(r"""\]\s*(?:\.\??|\[\??['"])(\w+)""")


def explain(trial: Trial) -> Cause:
    for request in (each for claim in trial.wanted for each in claim.requests):
        causes = [_of_choice(trial, choice) for choice in request.choices]
        if all(causes):
            first, *others = filter(None, causes)
            which = "any alternative of its request" if others else "its request"
            what = f"Even idle, no node could meet {which} {quoted(request.name)}. {first.what}"
            return first._replace(what=what).noting(*(each.what for each in others))
    for claim in trial.wanted:
        loose = [replace(claim, constraints=[])]
        if trial.fit(trial.allocators, every_claim, [claim]):
            continue
        if claim.constraints and trial.fit(trial.allocators, every_claim, loose):
            devices = [d for r in claim.requests for c in r.choices for d in _selected(trial, c)]
            return _of_constraints([each.attribute for each in claim.constraints], devices)
    return Cause(
        Why.TooLarge,
        "Each of its requests could be met, but no node can meet them all, even when idle. A pod "
        f"gets all its devices from one node, and at most {MAX_DEVICES_PER_CLAIM} in one claim.",
        _ASK_LESS,
    )


def failing_selector(facts: Facts, what: str) -> Cause:
    """The scheduler gives up on a pod whose selector fails for any device."""
    pools = facts.cluster.pools.values()
    fields = _by_field(_samples(each for pool in pools for each in pool.devices.values()))
    requests = (each for claim in facts.cluster.wanted_by(facts.pod) for each in claim.requests)
    written = " ".join(s.cel.expression for r in requests for c in r.choices for s in c.selectors)
    fix = "Correct it, and test with has() for a field that only some devices have."
    absent = _absent(written, fields) if fields else ()
    return Cause(Why.SelectorFails, what, fix).noting(*absent, mig.lacking_uuid(facts, written))


def _of_choice(trial: Trial, choice: Choice) -> Cause | None:
    name = choice.device_class_name
    if not (devices := _selected(trial, replace(choice, selectors=[]))):
        return _empty_class(trial, name)
    for number, selector in enumerate(choice.selectors):
        if not (
            left := _selected(trial, replace(choice, selectors=choice.selectors[: number + 1]))
        ):
            expression, earlier = selector.cel.expression, " that the selectors before it leave"
            is_mig = mig.is_its_class(trial.facts.cluster.classes[name])
            hints = mig.not_on_demand(trial.facts) if is_mig and "profile" in expression else ()
            return Cause(
                Why.SelectorMatchesNothing,
                f"The selector {quoted(expression)} matches no device of {name}"
                f"{earlier if number else ''}.",
                "Correct or remove the selector.",
            ).noting(*_values(expression, devices), *hints)
        devices = left
    if all(consumption(each, choice.capacity.requests) is None for each in devices):
        return _of_capacity(choice, devices).noting(
            trial.facts.node_reported("ConsumableSharesRefused")
        )
    tolerant = replace(choice, tolerations=[Toleration(operator="Exists")])
    free = (trial.free(node, tolerant, every_claim).values() for node in trial.allocators)
    most = max(sum(map(int, each)) for each in free)
    if choice.count > min(most, MAX_DEVICES_PER_CLAIM):
        limit = f"no node has more than {most}"
        if most >= choice.count:
            limit = f"a claim can have {MAX_DEVICES_PER_CLAIM} at most"
        what = f"It asks for {choice.count} devices of {name}, and {limit}."
        return Cause(Why.TooLarge, what, _ASK_LESS)
    return None


def _empty_class(trial: Trial, name: str) -> Cause:
    classes = [key for key, each in trial.facts.cluster.classes.items() if is_ours(each)]
    allocators = trial.allocators.values()
    offered = [key for key in classes if any(a.selected(Choice(key)) for a in allocators)]
    is_multiple = gates.MULTIPLE.search(name) and gates.MULTIPLE.sub("", name) in offered
    if is_multiple and not any(each.pool.counters for each in allocators):
        return Cause(
            Why.FeatureGateOff,
            f"Nodes publish single slices, but none of {name}. {gates.MULTIPLES_NEED}",
            "If it is off, have it switched on and the plugin restarted. Or ask for the slices in "
            "a claim with a constraint on parentUUID.",
        ).noting(trial.facts.node_reported("PartitionableDevicesOff"))
    cause = Cause(
        Why.ClassHasNoDevices,
        f"No node publishes a device of the class {name}. A GPU that is sliced or in MIG mode is "
        "only in the classes of its parts.",
        f"Ask for a class that has devices ({listed(offered, 10) or 'none has'}), or have the "
        "plugin's config changed.",
    )
    if mig.is_its_class(device_class := trial.facts.cluster.classes[name]):
        return mig.empty_class(trial.facts, device_class, cause)
    return cause.noting(trial.facts.node_reported(*_NOT_SLICED, mig.NOT_REMOVED, "MIGModePending"))


def _of_capacity(choice: Choice, devices: Sequence[Device]) -> Cause:
    name = choice.device_class_name
    for key, asked in choice.capacity.requests.items():
        if not (offers := [c for each in devices if (c := each.capacity.get(unqualified(key)))]):
            known = sorted({each for device in devices for each in device.capacity})
            what = f"No device of {name} has the capacity {key}."
            return Cause(Why.NoSuchCapacity, what, instead(unqualified(key), known))
        if amount(asked) > (most := max(map(_largest_share, offers))):
            what = f"It asks for {asked} of {key}, and no device of {name} gives one request more"
            return Cause(Why.TooLarge, f"{what} than {quantity.show(most)}.", _ASK_LESS)
    return Cause(Why.TooLarge, f"No device of {name} has all that it asks for.", _ASK_LESS)


def _of_constraints(attributes: Sequence[str], devices: Sequence[Device]) -> Cause:
    for name in attributes:
        if not any(each.attribute(name) for each in devices):
            known = sorted({each for device in devices for each in device.attributes})
            what = f"A constraint is on {name}, which none of the devices that it asks for has."
            return Cause(Why.NoSuchAttribute, what, instead(unqualified(name), known))
    return Cause(
        Why.TooLarge,
        f"No node has enough devices that meet the constraint on {listed(attributes)}, even when "
        "idle.",
        "Ask for fewer, or drop the constraint.",
    )


def _values(expression: str, devices: Sequence[Device]) -> Iterable[str]:
    """What the devices have in the fields that the selector names."""
    values = _by_field(devices)
    for name in dict.fromkeys(re.findall(r"""[.'"?](\w+)""", expression)):
        if name in values:
            yield f"Their {name} is {listed(list(values[name]), 20 if name == 'profile' else 8)}."
    yield from _absent(expression, values)


def _absent(expression: str, fields: Collection[str]) -> Iterable[str]:
    for name in dict.fromkeys(_FIELD.findall(expression)):
        if name not in fields:
            yield f"None has {name}. {instead(name, sorted(fields))}"


def _by_field(devices: Iterable[Device]) -> dict[str, dict[str, None]]:
    values = defaultdict[str, dict[str, None]](dict)
    for device in devices:
        for key, attribute in device.attributes.items():
            value = next((each for each in astuple(attribute) if each is not None), "")
            shown = quoted(value) if attribute.string is not None else str(value)
            values[key.rpartition("/")[2]][shown] = None
        for key, capacity in device.capacity.items():
            values[key][capacity.value] = None
    return values


def _largest_share(capacity: Capacity) -> int:
    policy = capacity.request_policy
    if policy and policy.valid_values:
        return max(map(amount, policy.valid_values))
    valid = policy.valid_range if policy else None
    return amount(valid.max if valid and valid.max else capacity.value)


def _selected(trial: Trial, choice: Choice) -> list[Device]:
    return _samples(each for it in trial.allocators.values() for each in it.selected(choice))


def _samples(devices: Iterable[Device]) -> list[Device]:
    """One device stands for its equals on the same GPU."""
    return list({(id(each.attributes), id(each.capacity)): each for each in devices}.values())
