"""Devices, classes and requests for tests of the scheduler's model, read as from the API server."""

import msgspec

from dra_driver.config.quantity import parse
from dra_driver.scheduling import pools
from dra_driver.scheduling.resources import DeviceClaim, DeviceClass, ResourceSlice, Result
from tests.harness.configs import DRIVER

ATTRIBUTES = f"device.attributes['{DRIVER}']"


def selectors(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def memory(size, **fields):
    return {"memory": {"value": size, **fields}}


def device_class(name, kind, **spec):
    test = selectors(f"device.driver == '{DRIVER}' && {ATTRIBUTES}.type == '{kind}'")
    body = {"metadata": {"name": name}, "spec": {"selectors": test, **spec}}
    return msgspec.convert(body, DeviceClass)


CLASSES = {
    "whole": device_class("whole", "gpu", extendedResourceName="nvidia.com/gpu"),
    "slice": device_class("slice", "slice"),
    "mig": device_class("mig", "mig"),
}


def gpu(index, size="40Gi", kind="gpu", **fields):
    attributes = {
        "type": {"string": kind},
        "index": {"int": index},
        "uuid": {"string": f"GPU-{index}"},
    }
    return {"name": f"gpu-{index}", "attributes": attributes, "capacity": memory(size), **fields}


def consumable(index, size="8Gi", **policy):
    capacity = memory(size, requestPolicy=policy or None)
    return gpu(index, capacity=capacity, allowMultipleAllocations=True)


def slices(index, count, size="2Gi", **fields):
    one = gpu(index, size, "slice", **fields)
    return [
        one | {"name": f"gpu-{index}-slice-{parse(size) >> 20}mi-{number}"}
        for number in range(count)
    ]


def resource_slice(devices, node="node1", name="a", generation=1, of=1, **spec):
    pool = {"name": node, "generation": generation, "resourceSliceCount": of}
    spec = {"driver": DRIVER, "pool": pool, "devices": devices, **spec}
    return msgspec.convert({"metadata": {"name": name}, "spec": spec}, ResourceSlice)


def pool(devices, node="node1", **spec):
    return pools.by_node([resource_slice(devices, node, **spec)])[node]


def request(device_class="whole", name="gpu", size=None, **fields):
    sized = {"capacity": {"requests": {"memory": size}}} if size else {}
    return {"name": name, "exactly": {"deviceClassName": device_class, **sized, **fields}}


def wanting(*requests, **constraint):
    body = {"requests": requests, "constraints": [constraint] if constraint else []}
    return msgspec.convert(body, DeviceClaim)


def holding(*names, size=None, node="node1"):
    share = {"share_id": "1", "consumed_capacity": {"memory": size}} if size else {}
    return [Result("gpu", DRIVER, node, name, **share) for name in names]
