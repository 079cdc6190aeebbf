"""GPUs that are cordoned, unhealthy or otherwise tainted.

Without the gate DRADeviceTaints the plugin withdraws them instead. Then at most a cordon's note
says which kinds of device they offered. The rest is a guess from the node's other GPUs, and the
answer says so.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from dra_driver.cli.kubectl_gpu import gpus
from dra_driver.cli.kubectl_gpu.gpus import Gpu
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import says
from dra_driver.cli.kubectl_gpu.why.trial import Ignored, Trial, no_claim
from dra_driver.errors import listed, quoted
from dra_driver.scheduling import cordons
from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.objects import untolerated
from dra_driver.scheduling.pools import Pool
from dra_driver.scheduling.resources import Attribute, Choice, Device
from dra_driver.scheduling.selectors import SelectorError

_DEPEND_ON_THE_GPUS = Why.TooLarge, Why.ClassHasNoDevices, Why.SelectorMatchesNothing


def explain(trial: Trial, nodes: Iterable[str], ignored: Ignored = no_claim) -> Cause | None:
    """If the pod would fit on one of the nodes with all its GPUs in service."""
    for node, its_gpus in _with_gpus_out(trial, nodes):
        for model in _models(its_gpus):
            if gpu := _needed(trial, node, its_gpus, model, ignored):
                idle = "" if ignored is no_claim else " and idle"
                like = f", if this one is like {model[0].physical_name}" if model else ""
                return _cause(node, gpu).noting(
                    f"The pod would fit there with the node's GPUs in service{idle}{like}."
                )
    return None


def in_doubt(trial: Trial, misfit: Cause) -> Cause:
    """What the published GPUs could never give, a withdrawn one may."""
    nodes = trial.open + list(trial.closed) if misfit.reason in _DEPEND_ON_THE_GPUS else []
    for node, its_gpus in _with_gpus_out(trial, nodes):
        for gpu in (each for each in its_gpus if not each.devices):
            cause, classes = _cause(node, gpu), _classes_offered(trial, gpu)
            if gpu.kinds and not classes:
                continue
            for name in (each for each in classes if not _is_published(trial, each)):
                return cause.noting(
                    f"It offered {' '.join(gpu.kinds)}, and no other GPU is in {name}."
                )
            what = f"A withdrawn GPU may have what it asks for: {cause.what} Of the published ones:"
            return Cause(Why.Unknown, what, cause.fix).noting(misfit.what, not_counted(trial))
    return misfit.noting(not_counted(trial))


def all_withdrawn(trial: Trial) -> Cause | None:
    for node, its_gpus in _with_gpus_out(trial, trial.allocators):
        for gpu in its_gpus:
            return _cause(node, gpu).noting("No other GPU is published for this pod.")
    return None


def not_counted(trial: Trial) -> str:
    names = [
        f"{gpu.name or gpu.uuid} of {node} ({'cordoned' if gpu.cordons else 'reported unhealthy'})"
        for node, its_gpus in _with_gpus_out(trial, trial.open)
        for gpu in its_gpus
        if not gpu.devices
    ]
    return f"Withdrawn, and so not counted: {listed(names)}." if names else ""


def _with_gpus_out(trial: Trial, nodes: Iterable[str]) -> Iterator[tuple[str, list[Gpu]]]:
    """Each with all its GPUs."""
    faults = [each for each in trial.facts.node_events if each.reason == "GPUUnhealthy"]
    for name in nodes:
        pool, node = trial.allocators[name].pool, trial.facts.cluster.nodes.get(name)
        annotations = node.metadata.annotations if node else {}
        messages = [each.message for each in faults if each.involved_object.name == name]
        if messages or cordons.read(annotations) or any(d.taints for d in pool.devices.values()):
            yield name, gpus.of_node(pool, annotations, (), messages)


def _models(its_gpus: list[Gpu]) -> Iterable[list[Gpu]]:
    """First no guess at all, then each different physical GPU, with all its MIG devices."""
    physical = defaultdict(list)
    for gpu in its_gpus if not all(each.devices for each in its_gpus) else ():
        if gpu.devices:
            physical[gpu.physical_name].append(gpu)
    different: dict[tuple[object, ...], list[Gpu]] = {(): []}
    for parts in physical.values():
        different.setdefault(tuple((p.product, len(p.devices), *p.kinds) for p in parts), parts)
    return different.values()


def _needed(
    trial: Trial, node: str, its_gpus: list[Gpu], model: list[Gpu], ignored: Ignored
) -> Gpu | None:
    pool = trial.allocators[node].pool
    out = {
        device.name: (gpu, replace(device, taints=[]))
        for gpu in its_gpus
        for device in gpu.devices or _stand_ins(gpu, model)
        if untolerated(device.taints, []) or not gpu.devices
    }
    # Those in service come first, so that one of the others is picked only if it is needed.
    devices = {name: each for name, each in pool.devices.items() if name not in out}
    devices |= {name: device for name, (_, device) in out.items()}
    counters = pool.counters | {
        (_set_for(gpu, counter_set), name): value
        for gpu in its_gpus
        if not gpu.devices
        for (counter_set, name), value in pool.counters.items()
    }
    in_service = dataclasses.replace(pool, devices=devices, counters=counters)
    allocator = Allocator(in_service, trial.facts.cluster.classes)
    picks = allocator.allocate(trial.wanted, trial.held(node, ignored)) if out else None
    names = (each.device.name for each in picks or [] if each.device.name in out)
    return next((_part(out[name][0], pool.devices.get(name)) for name in names), None)


def _part(gpu: Gpu, device: Device | None) -> Gpu:
    """Only the device, if others of its GPU lack a taint of it, as after an Xid in a MIG device."""
    if device is None or not gpu.has_mig_on_demand:
        return gpu
    taints = untolerated(device.taints, [])
    is_of_all = all(taint in each.taints for each in gpu.devices for taint in taints)
    return dataclasses.replace(gpu, name=gpu.name if is_of_all else device.name, devices=[device])


def _set_for(withdrawn: Gpu, counter_set: str) -> str:
    return f"{counter_set} for {withdrawn.name or withdrawn.uuid}"


def _stand_ins(gpu: Gpu, model: list[Gpu]) -> Iterator[Device]:
    own = {"index": Attribute(number=-1 if gpu.index is None else gpu.index)}
    own |= {"uuid": Attribute(string=gpu.uuid), "parentUUID": Attribute(string=gpu.physical_uuid)}
    names = {p.name: p.name.replace(p.physical_name, gpu.name or gpu.uuid, 1) for p in model}
    if profile := gpu.name.partition("-mig-")[2].partition("-")[0]:  # One MIG device.
        names = dict.fromkeys([p.name for p in model if f"-mig-{profile}-" in p.name][:1], gpu.name)
    for part in (each for each in model if each.name in names):
        for device in (d for d in part.devices if not gpu.kinds or gpus.kind(d) in gpu.kinds):
            yield replace(
                device,
                name=device.name.replace(part.name, names[part.name], 1),
                attributes={name: own.get(name, each) for name, each in device.attributes.items()},
                consumes_counters=[
                    replace(use, counter_set=_set_for(gpu, use.counter_set))
                    for use in device.consumes_counters
                ],
            )


def _classes_offered(trial: Trial, gpu: Gpu) -> list[str]:
    """Those of the pod's classes that a withdrawn GPU was in, or may have been."""
    devices = {}
    for kind in gpu.kinds:
        values = (Attribute(string=each) for each in kind.split("/", 1))
        devices[kind] = Device(kind, dict(zip(("type", "profile"), values, strict=False)))
    allocator = Allocator(Pool("", devices, {}, True), trial.facts.cluster.classes)

    def may_have(name: str) -> bool:
        try:
            return bool(allocator.selected(Choice(name)))
        except SelectorError:  # The class goes by more than the note has.
            return True

    return list(filter(may_have, (each.device_class_name for each in trial.choices)))


def _is_published(trial: Trial, name: str) -> bool:
    return any(each.selected(Choice(name)) for each in trial.allocators.values())


def _cause(node: str, gpu: Gpu) -> Cause:
    name, keys = gpu.name or gpu.uuid, {each.key for each in gpu.taints}
    it, withdrawn = f"{name} of {node}", "" if gpu.devices else ", and not published"
    taints = listed([f"{each.key}={each.value}".rstrip("=") for each in gpu.taints])
    if gpu.fault or keys & gpus.FAULT_TAINTS:
        what = f"{it} is unhealthy, and has the taint {taints}."
        if gpu.fault:  # An event outlasts its cause.
            what = f"{it} is not published. {says('A recent event', gpu.fault)}"
        fix = f"`kubectl events --for node/{node}` says how to bring it back."
        return Cause(Why.GPUUnhealthy, what, fix)
    if gpu.cordons or cordons.TAINT_KEY in keys:
        notes = "".join(f" ({quoted(each.reason)})" for each in gpu.cordons.values() if each.reason)
        guess = "" if gpu.devices else "That it would serve the pod is a guess. "
        fix = f"{guess}To put it back into service, run: kubectl gpu uncordon {node} {name}"
        return Cause(Why.GPUCordoned, f"{it} is cordoned{notes}{withdrawn}.", fix)
    fix = "Tolerate it in the request, or have its DeviceTaintRule deleted."
    return Cause(Why.GPUTainted, f"{it} has the taint {taints}.", fix)
