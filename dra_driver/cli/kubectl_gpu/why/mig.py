"""Why no MIG device, or not the one that is asked for, is published."""

import re
from collections.abc import Collection, Iterator

from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why, instead
from dra_driver.cli.kubectl_gpu.why.facts import Facts, latest
from dra_driver.errors import listed
from dra_driver.plan import device_names
from dra_driver.scheduling.placements import is_on_demand
from dra_driver.scheduling.resources import Device, DeviceClass

NOT_REMOVED = "MIGDeviceNotRemoved"

_RESOURCE = "nvidia.com/mig-"
_TYPE = re.compile(r"""type\s*==\s*['"]mig['"]""")
# By compute capability. Of the GPUs with 12.0, only some have MIG.
_AMPERE, _NEWER = ("8.0.",), ("9.", "10.", "12.")


def is_its_class(device_class: DeviceClass) -> bool:
    return any(_TYPE.search(each.cel.expression) for each in device_class.spec.selectors)


def empty_class(facts: Facts, device_class: DeviceClass, usual: Cause) -> Cause:
    """`usual` is what is said of any class without devices."""
    has_counters = any(pool.counters for pool in facts.cluster.pools.values())
    if latest(facts.node_events, "PartitionableDevicesOff") and not has_counters:
        return Cause(
            Why.FeatureGateOff,
            f"No node publishes a device of the class {device_class.key}. MIG devices are made on "
            "demand only with the cluster's feature gate DRAPartitionableDevices.",
            "If it is off, have it switched on and the plugin restarted. Or have the MIG devices "
            "made by hand.",
        ).noting(facts.node_reported("PartitionableDevicesOff"))
    profiles = listed(_profiles(facts), 20)
    return usual.noting(
        profiles and f"The published MIG profiles are {profiles}.",
        lacking_uuid(facts, " ".join(each.cel.expression for each in device_class.spec.selectors)),
        *not_on_demand(facts),
    )


def not_on_demand(facts: Facts) -> Iterator[str]:
    """Sentences on the GPUs that could offer more profiles than they do."""
    migs = _published(facts, "mig")
    by_hand = [each for each in migs if not is_on_demand(each)]
    unsplit = [d for d in _published(facts, "gpu") if not d.consumes_counters]
    yield facts.node_reported(NOT_REMOVED)
    if by_hand:
        yield (
            "MIG devices that were made by hand stay as they are, and nothing that overlaps them "
            "is published."
        )
    if (by_hand and len(by_hand) == len(migs)) or _first(unsplit, _NEWER):
        yield "The plugin makes MIG devices on demand only with featureGates.DynamicMIG=true."
    if product := _first(unsplit, _AMPERE):
        yield (
            f"The {product} is published whole, so its MIG mode is off. On Ampere the operator "
            "must switch that on, and then make MIG devices or switch on DynamicMIG."
        )


def lacking_uuid(facts: Facts, expressions: str) -> str:
    if re.search(r"\buuid\b", expressions) and any(map(is_on_demand, _published(facts, "mig"))):
        return "A MIG device that is made on demand has no uuid. Its GPU's is in parentUUID."
    return ""


def unserved(facts: Facts, resource: str, served: Collection[str]) -> str:
    """What to do about a limit such as nvidia.com/mig-1g.10gb. Empty for any other."""
    if not (served and resource.startswith(_RESOURCE)):
        return ""
    published = {_RESOURCE + each.replace("+", "."): each for each in _profiles(facts)}
    if not any(each.startswith(_RESOURCE) for each in served):
        return (
            "The chart makes such classes with the Helm value migStrategy=mixed. Or ask through a "
            "ResourceClaimTemplate for the class mig.nvidia.com, with a selector on profile."
        )
    if resource in published:
        return f"Have {published[resource]} added to the Helm value migProfiles."
    usable = [each for each in published if each in served]
    return instead(resource, usable) if usable else ""


def _profiles(facts: Facts) -> list[str]:
    return list(dict.fromkeys(each.text("profile") for each in _published(facts, "mig")))


def _published(facts: Facts, kind: str) -> list[Device]:
    devices = (each for pool in facts.cluster.pools.values() for each in pool.devices.values())
    return [each for each in devices if device_names.parse(each.name).type == kind]


def _first(gpus: list[Device], capabilities: tuple[str, ...]) -> str:
    for gpu in gpus:
        found = gpu.attribute("cudaComputeCapability")
        if found and (found.version or "").startswith(capabilities):
            return gpu.text("productName") or gpu.name
    return ""
