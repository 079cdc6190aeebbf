"""The fields of resource.k8s.io's objects that decide which devices a claim gets."""

from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from dra_driver.plan.allocation import DRIVER_NAME, Opaque
from dra_driver.scheduling.objects import Condition, Fields, NodeSelector, Object, Taint, Toleration

MEMORY_SLICE = "memory-slice-"

Item = TypeVar("Item")
if TYPE_CHECKING:
    ListOrNull = list
else:  # The API server sends these as null when they are empty. `__post_init__` mends that.
    ListOrNull = list[Item] | None


class Attribute(Fields):
    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")
    string: str | None = None
    version: str | None = None


class ValidRange(Fields):
    min: str
    max: str | None = None
    step: str | None = None


class RequestPolicy(Fields):
    default: str | None = None
    valid_values: list[str] = []
    valid_range: ValidRange | None = None


class Capacity(Fields):
    """Also a counter."""

    value: str
    request_policy: RequestPolicy | None = None


class CounterSet(Fields):
    name: str
    counters: dict[str, Capacity] = {}


class CounterUse(Fields):
    counter_set: str
    counters: dict[str, Capacity] = {}


class Device(Fields):
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    consumes_counters: list[CounterUse] = []
    allow_multiple_allocations: bool = False
    taints: list[Taint] = []

    def attribute(self, name: str) -> Attribute | None:
        """By its name with or without the driver's domain."""
        return self.attributes.get(unqualified(name))

    def text(self, name: str) -> str:
        found = self.attributes.get(name)
        return (found.string or "") if found else ""

    @property
    def memory_slices(self) -> list[tuple[str, str]]:
        """The counters of the parts of a GPU that it lies on, if MIG devices are made on demand."""
        return [
            (use.counter_set, name)
            for use in self.consumes_counters
            for name in use.counters
            if name.startswith(MEMORY_SLICE)
        ]


class PoolName(Fields):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Fields):
    driver: str
    pool: PoolName
    node_name: str = ""
    devices: ListOrNull[Device] = []
    shared_counters: list[CounterSet] = []

    def __post_init__(self) -> None:
        self.devices = self.devices or []
        # A GPU's slices differ only in name. One copy saves memory, and a selector runs once.
        first: dict[bytes, Device] = {}
        for device in self.devices:
            same = first.setdefault(_encode((device.attributes, device.capacity)), device)
            device.attributes, device.capacity = same.attributes, same.capacity


class ResourceSlice(Object):
    spec: SliceSpec


class Cel(Fields):
    expression: str


class Selector(Fields):
    cel: Cel


class ClassSpec(Fields):
    selectors: list[Selector] = []
    extended_resource_name: str | None = None


class DeviceClass(Object):
    spec: ClassSpec = msgspec.field(default_factory=ClassSpec)


class TaintSelector(Fields):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None


class TaintRuleSpec(Fields):
    taint: Taint
    device_selector: TaintSelector | None = None


class DeviceTaintRule(Object):
    spec: TaintRuleSpec


class CapacityRequests(Fields):
    requests: dict[str, str] = {}


class Choice(Fields):
    """A request's `exactly`, or one of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: list[Selector] = []
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: list[Toleration] = []
    capacity: CapacityRequests = msgspec.field(default_factory=CapacityRequests)


class Request(Fields):
    name: str
    exactly: Choice | None = None
    first_available: list[Choice] = []

    @property
    def choices(self) -> list[Choice]:
        return [self.exactly] if self.exactly else self.first_available


class Constraint(Fields):
    requests: list[str] = []
    match_attribute: str | None = None
    distinct_attribute: str | None = None

    @property
    def attribute(self) -> str:
        return self.match_attribute or self.distinct_attribute or ""


class Config(Fields):
    opaque: Opaque | None = None


class DeviceClaim(Fields):
    requests: ListOrNull[Request] = []
    constraints: list[Constraint] = []
    config: list[Config] = []

    def __post_init__(self) -> None:
        self.requests = self.requests or []


class ClaimSpec(Fields):
    devices: DeviceClaim = msgspec.field(default_factory=DeviceClaim)


class Result(Fields):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share_id: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, str] = {}


class AllocatedDevices(Fields):
    results: list[Result] = []


class Allocation(Fields):
    devices: AllocatedDevices = msgspec.field(default_factory=AllocatedDevices)
    node_selector: NodeSelector | None = None


class Consumer(Fields):
    resource: str
    name: str
    uid: str


class DeviceStatus(Fields):
    driver: str
    pool: str
    device: str
    share_id: str | None = msgspec.field(default=None, name="shareID")
    conditions: list[Condition] | None = None
    data: Any = None

    @property
    def ready(self) -> Condition | None:
        return next((each for each in self.conditions or [] if each.type == "Ready"), None)


class ClaimStatus(Fields):
    allocation: Allocation | None = None
    reserved_for: list[Consumer] = []
    devices: list[DeviceStatus] = []


class ResourceClaim(Object):
    spec: ClaimSpec
    status: ClaimStatus = msgspec.field(default_factory=ClaimStatus)

    @property
    def held(self) -> list[Result]:
        """Our devices that others cannot have because of it. Admin access holds nothing."""
        results = self.status.allocation.devices.results if self.status.allocation else []
        return [each for each in results if each.driver == DRIVER_NAME and not each.admin_access]


def unqualified(name: str) -> str:
    return name.removeprefix(f"{DRIVER_NAME}/")


_encode = msgspec.json.Encoder().encode
