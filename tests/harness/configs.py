"""The pieces of an allocation, as the scheduler writes them."""

DRIVER = "gpu.nvidia.com"


def gpu_config(**fields):
    return {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", **fields}


def mps(threads=None, memory=None, per_device=None, **more):
    fields = {
        "defaultActiveThreadPercentage": threads,
        "defaultPinnedDeviceMemoryLimit": memory,
        "defaultPerDevicePinnedMemoryLimit": per_device,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return gpu_config(sharing={"strategy": "MPS", "mpsConfig": given | more})


def mig_mps(*limits):
    return mps(*limits) | {"kind": "MigDeviceConfig"}


def time_slicing(interval):
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
    return gpu_config(sharing=sharing)


def entry(parameters, *requests, source="FromClaim", driver=DRIVER):
    opaque = {"driver": driver, "parameters": parameters}
    return {"source": source, "requests": list(requests), "opaque": opaque}


def result(device, request="gpu", pool="node1", **more):
    return {"request": request, "driver": DRIVER, "pool": pool, "device": device, **more}
