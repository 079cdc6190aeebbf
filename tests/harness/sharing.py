"""Rigs whose GPUs are shared."""

import json
import uuid
from types import SimpleNamespace

from tests.harness.configs import result
from tests.harness.waiting import eventually


def node_config(*profiles, **fields):
    return {"apiVersion": "dra-driver/v1", "kind": "NodeConfig", "profiles": [*profiles], **fields}


def sizes(*gib):
    """A profile of several sizes."""
    return {"sizes": [{"name": f"gpu-{each}gb", "size": f"{each}Gi"} for each in gib]}


def mps_options(**fields):
    return {"apiVersion": "dra-driver/v1", "kind": "MpsOptions", **fields}


def configure(rig, config):
    """For the plugins that start from now on."""
    path = rig.directory / "config.json"
    path.write_text(json.dumps(config))
    rig.environment["CONFIG_FILE"] = str(path)


def published(rig):
    """The devices by name."""
    slices = eventually(lambda: rig.api.slices(rig.name))
    return {device["name"]: device for each in slices for device in each["spec"].get("devices", [])}


def slice_of(gpu, number, mib=2048):
    return f"{gpu}-slice-{mib}mi-{number}"


def consumed(gpu, request="gpu", **capacity):
    return result(gpu, request, shareID=str(uuid.uuid4()), consumedCapacity=capacity)


def pool_of(gpu):
    """Stands in for a claim where a rig looks for a claim's MPS processes."""
    return SimpleNamespace(uid=f"pool_{gpu}")


def register_with_device_plugin(rig, *gpus):
    """As the kubelet writes it down."""
    ids = [f"{rig.gpu(gpu).uuid}::{replica}" for gpu in gpus for replica in (0, 1)]
    devices = {"nvidia.com/gpu.shared": ids, "nvidia.com/hostdev": ["0000:3b:00.2"]}
    path = rig.directory / "device-plugins/kubelet_internal_checkpoint"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"Data": {"PodDeviceEntries": None, "RegisteredDevices": devices}}))
