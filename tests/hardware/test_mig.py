"""What the plugin assumes of MIG devices. None is created or removed."""

import pytest

from tests.hardware import plugin, plugin_mig
from tests.harness import configs

SIMULATED_PROFILE = "a100-mig"


def test_mps_limits_a_client_inside_a_mig_device(machine, idle_devices):
    if (device := next((each for each in idle_devices if each.mig), None)) is None:
        pytest.skip("needs an idle MIG device")
    config = configs.mps(memory="2Gi") | {"kind": "MigDeviceConfig"}
    claim = machine.prepared([configs.result(device.name)], config)
    nodes = machine.spec(claim)["devices"][0]["containerEdits"]["deviceNodes"]
    assert sum("nvidia-caps" in node["path"] for node in nodes) == 2

    client = machine.client(claim)
    assert client.device["multiprocessors"] <= device.mig.capacities["multiprocessors"]
    assert client.can_allocate(1100)
    assert not client.can_allocate(1100)
    assert client.process.pid in machine.ask(plugin.processes_on, device)
    assert device.name not in machine.ask(plugin.faults)


def test_an_existing_device_is_in_a_listed_instance_of_a_listed_profile(machine):
    gpus = [gpu for gpu in machine.ask(plugin_mig.gpus) if gpu.existing]
    if not gpus:
        pytest.skip("needs a MIG device")
    for gpu in gpus:
        assert gpu.error == ""
        for device in gpu.existing:
            assert device.uuid in gpu.instance_at(device.placement).uuids
            assert device.placement in [each.placement for each in gpu.possible]
