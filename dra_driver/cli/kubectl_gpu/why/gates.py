"""Signs of a feature gate that is off. The API server then drops the gate's fields in silence."""

import re
from collections.abc import Iterable, Iterator

import msgspec

from dra_driver.cli.kubectl_gpu.why.causes import Cause, Why
from dra_driver.cluster.api import Json

MULTIPLE = re.compile(r"\.x\d+\b")
"""In the name of a class or resource that `keepTogether` makes."""
MULTIPLES_NEED = "Multiples are published only with the feature gate DRAPartitionableDevices."

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_GATES = {"capacity": "DRAConsumableCapacity", "adminAccess": "DRAAdminAccess"}


def dropped_field(manifests: Iterable[Json]) -> Cause | None:
    """Only `kubectl apply` leaves a copy of what was written."""
    for stored in manifests:
        try:
            applied = msgspec.json.decode(stored["metadata"]["annotations"][_LAST_APPLIED])
            lost = set(_gated_fields(applied["spec"])) - set(_gated_fields(stored["spec"]))
        except (KeyError, TypeError, msgspec.DecodeError, RecursionError):
            continue
        for name in sorted(lost):
            return Cause(
                Why.FeatureGateOff,
                f"{stored['kind']} {stored['metadata']['name']} was applied with `{name}` and is "
                f"stored without, as happens while the feature gate {_GATES[name]} is off. So it "
                "asks for a whole device of its own.",
                f"Have the gate switched on and create it again, or do without `{name}`.",
            )
    return None


def _gated_fields(part: object) -> Iterator[str]:
    if isinstance(part, dict) and "deviceClassName" in part:
        yield from (name for name in _GATES if part.get(name))
    elif isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            yield from _gated_fields(each)


def no_extended_resources(resource: str) -> Cause:
    return Cause(
        Why.FeatureGateOff,
        f"It asks for {resource} through limits, and no DeviceClass has an extendedResourceName. "
        "The chart sets that field, and the API server drops it while the feature gate "
        "DRAExtendedResource is off.",
        "Ask through a ResourceClaimTemplate, or have the gate switched on and the chart upgraded.",
    )
