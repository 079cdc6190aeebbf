"""MIG devices that are made on demand: what is free of their GPUs, and which claims block them."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.trial import Trial, no_claim
from dra_driver.cli.output import size
from dra_driver.errors import listed
from dra_driver.plan import device_names
from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.objects import untolerated
from dra_driver.scheduling.placements import Overlaps, is_on_demand, is_placed
from dra_driver.scheduling.resources import MEMORY_SLICE, Choice, Device, Request, ResourceClaim
from dra_driver.scheduling.room import Room, consumption, counter_uses

_MEMORY = "memory"
_TIE_BREAK = 2**-10


def fragmented(trial: Trial) -> Cause | None:
    """Whether all that it takes is free, if memory slices could be put together from anywhere."""
    needed, free, kinds = Counter[str](), Counter[str](), dict[str, None]()
    sets_by_node: dict[str, set[str]] = {}
    for choice in (request.choices[0] for request in _requests(trial)):
        by_node = {node: _placed(trial, node, [choice]) for node in trial.open}
        devices = [each for on_node in by_node.values() for each in on_node]
        if not devices or choice.allocation_mode == "All":
            return None
        samples = {id(each.capacity): each for each in devices}.values()
        smallest = min(samples, key=lambda each: _added_up(counter_uses(each))[_MEMORY])
        needed += _added_up(counter_uses(smallest) * choice.count)
        kinds[smallest.text("profile") if is_on_demand(smallest) else "a whole GPU"] = None
        for node, on_node in by_node.items():
            sets = (use.counter_set for each in on_node for use in each.consumes_counters)
            sets_by_node.setdefault(node, set()).update(sets)
    for node, its_sets in sets_by_node.items():
        free += _free(trial, node, its_sets) if its_sets else Counter()
        if needed <= free:
            break
    else:
        return None
    return Cause(
        Why.Fragmented,
        f"It needs {size(needed[_MEMORY])} for {listed(list(kinds))}. That much is free in total, "
        "but not in the memory slices that such a device must lie on.",
        "Ask for a smaller profile, or wait for other pods to end or move some. `kubectl gpu top` "
        "shows what fits.",
    )


def claims(trial: Trial) -> str:
    """A sentence on the node where the fewest stand in the way, if it asks for such devices."""
    blocking = {node: costs for node in trial.open if (costs := _blocking(trial, node))}

    def at_least(node: str) -> float:
        options = (_placed(trial, node, request.choices) for request in _requests(trial))
        return sum(min((blocking[node][d.name] for d in each), default=0) for each in options)

    for node in sorted(blocking, key=at_least):
        if found := _fewest(trial, node, blocking[node]):
            names = [f"{c.key} ({listed([each.device for each in c.held], 2)})" for c in found]
            these = "these claims" if len(found) > 1 else "this claim"
            return f"It would fit on {node} without {these}: {listed(names, 8)}."
    return ""


def _blocking(trial: Trial, node: str) -> dict[str, float]:
    """How many claims are in the way of each device that it could use. Large ones count more."""
    if not (devices := _placed(trial, node, trial.choices)):
        return {}
    pool, on_node = trial.allocators[node].pool, trial.facts.cluster.claims_on(node)
    overlaps, weights = Overlaps(pool, on_node), {}
    for claim in on_node:
        held = filter(None, (pool.devices.get(each.device) for each in claim.held))
        weights[claim.key] = 1 + _TIE_BREAK * sum(len(each.memory_slices) for each in held)
    return {d.name: sum(weights[key] for key in overlaps.claims_against(d)) for d in devices}


def _fewest(trial: Trial, node: str, blocking: dict[str, float]) -> list[ResourceClaim]:
    """Places the pod where the least is in its way, and then puts back each claim that it can."""
    pool, cluster = trial.allocators[node].pool, trial.facts.cluster
    room = Room(pool, trial.held(node, no_claim))
    ordered = sorted(pool.devices.values(), key=lambda d: blocking.get(d.name, room.is_held(d)))
    allocator = Allocator(
        dataclasses.replace(pool, devices={each.name: each for each in ordered}), cluster.classes
    )
    own = [result for claim in trial.allocated for result in claim.held]
    if not (picks := allocator.allocate(trial.wanted, own)):
        return []
    gpus = {device_names.parse(each.device.name).parent for each in picks}
    overlaps = Overlaps(pool, cluster.claims_on(node))
    against = {key for each in picks for key in overlaps.claims_against(each.device)}
    gone = {
        claim.key: claim
        for claim in cluster.claims_on(node)
        if claim not in trial.allocated
        and any(device_names.parse(each.device).parent in gpus for each in claim.held)
    }
    for key in sorted(gone, key=against.__contains__):
        claim = gone.pop(key)
        if not trial.fit([node], lambda each: each.key in gone):
            gone[key] = claim
    return sorted(gone.values(), key=lambda each: each.held[0].device)


def _free(trial: Trial, node: str, counter_sets: set[str]) -> Counter[str]:
    """A memory slice counts only if some device can have it. None has the eighth by itself."""
    pool = trial.allocators[node].pool
    room = Room(pool, trial.held(node, no_claim))
    fitting = (d for d in pool.devices.values() if is_placed(d) and room.has(d, {}))
    usable = {counter for device in fitting for counter, _ in counter_uses(device)}
    return _added_up((key, room.counter(key)) for key in usable if key[0] in counter_sets)


def _added_up(counters: Iterable[tuple[tuple[str, str], int]]) -> Counter[str]:
    total = Counter[str]()
    for (_, name), value in counters:
        total[MEMORY_SLICE if name.startswith(MEMORY_SLICE) else name] += value
    return total


def _placed(trial: Trial, node: str, choices: Iterable[Choice]) -> list[Device]:
    return [
        device
        for choice in choices
        for device in trial.allocators[node].selected(choice)
        if is_placed(device)
        and not untolerated(device.taints, choice.tolerations)
        and consumption(device, choice.capacity.requests) is not None
    ]


def _requests(trial: Trial) -> Iterator[Request]:
    return (request for claim in trial.wanted for request in claim.requests)
