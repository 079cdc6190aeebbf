"""GPUs that are cordoned, unhealthy or otherwise tainted.

Without the gate DRADeviceTaints the plugin withdraws them instead. Nothing then says what they
offer, so each is taken to be like another GPU of its node, and the answer says so.
"""

import dataclasses
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from dra_driver.cli.kubectl_gpu import gpus
from dra_driver.cli.kubectl_gpu.gpus import Gpu
from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cli.kubectl_gpu.why.facts import says
from dra_driver.cli.kubectl_gpu.why.trial import Ignored, Trial, no_claim
from dra_driver.errors import listed, quoted
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling import cordons
from dra_driver.scheduling.allocator import Allocator
from dra_driver.scheduling.objects import untolerated
from dra_driver.scheduling.resources import Attribute, Device

_FAULTS = {f"{DRIVER_NAME}/{kind}" for kind in ("gpu-lost", "xid", "ecc", "needs-reset")}


def explain(trial: Trial, nodes: Iterable[str], ignored: Ignored = no_claim) -> Cause | None:
    """If the pod would fit on one of the nodes with all its GPUs in service."""
    for node, its_gpus in _with_gpus_out(trial, nodes):
        pool = trial.allocators[node].pool
        model = next((gpu for gpu in its_gpus if gpu.devices), None)
        out = {
            device.name: (gpu, replace(device, taints=[]))
            for gpu in its_gpus
            for device in gpu.devices or (_stand_ins(gpu, model) if model else [])
            if untolerated(device.taints, []) or not gpu.devices
        }
        # Those in service come first, so that one of the others is picked only if it is needed.
        devices = {name: each for name, each in pool.devices.items() if name not in out}
        devices |= {name: device for name, (_, device) in out.items()}
        allocator = Allocator(
            dataclasses.replace(pool, devices=devices), trial.facts.cluster.classes
        )
        for pick in allocator.allocate(trial.wanted, trial.held(node, ignored)) or []:
            if pick.device.name in out:
                gpu, _ = out[pick.device.name]
                idle = "" if ignored is no_claim else " and idle"
                like = "" if gpu.devices else ", if this one is like the others"
                return _cause(node, gpu).noting(
                    f"The pod would fit there with the node's GPUs in service{idle}{like}."
                )
    return None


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
    events = sorted(trial.facts.node_events, key=lambda each: each.time)
    faults = [each for each in events if each.reason == "GPUUnhealthy"]
    for name in nodes:
        pool, node = trial.allocators[name].pool, trial.facts.cluster.nodes.get(name)
        annotations = node.metadata.annotations if node else {}
        messages = [each.message for each in faults if each.involved_object.name == name]
        if messages or cordons.read(annotations) or any(d.taints for d in pool.devices.values()):
            yield name, gpus.of_node(pool, annotations, (), messages)


def _stand_ins(gpu: Gpu, model: Gpu) -> Iterator[Device]:
    own = {"index": Attribute(number=-1 if gpu.index is None else gpu.index)}
    own |= {"uuid": Attribute(string=gpu.uuid), "parentUUID": Attribute(string=gpu.physical_uuid)}
    for device in model.devices:
        yield replace(
            device,
            name=device.name.replace(model.name, gpu.name or gpu.uuid, 1),
            attributes={name: own.get(name, each) for name, each in device.attributes.items()},
            consumes_counters=[],
        )


def _cause(node: str, gpu: Gpu) -> Cause:
    name, keys = gpu.name or gpu.uuid, {each.key for each in gpu.taints}
    it, withdrawn = f"{name} of {node}", "" if gpu.devices else ", and not published"
    taints = listed([f"{each.key}={each.value}".rstrip("=") for each in gpu.taints])
    if gpu.fault or keys & _FAULTS:
        what = f"{it} is unhealthy, and has the taint {taints}."
        if gpu.fault:  # An event outlasts its cause.
            what = f"{it} is not published. {says('A recent event', gpu.fault)}"
        fix = f"`kubectl events --for node/{node}` says how to bring it back."
        return Cause(Why.GPUUnhealthy, what, fix)
    if gpu.cordons or cordons.TAINT_KEY in keys:
        notes = "".join(f" ({quoted(each.reason)})" for each in gpu.cordons.values() if each.reason)
        fix = f"To put it back into service, run: kubectl gpu uncordon {node} {name}"
        return Cause(Why.GPUCordoned, f"{it} is cordoned{notes}{withdrawn}.", fix)
    fix = "Tolerate it in the request, or have its DeviceTaintRule deleted."
    return Cause(Why.GPUTainted, f"{it} has the taint {taints}.", fix)
