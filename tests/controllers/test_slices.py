"""ResourceSlices, on a real API server."""

from types import SimpleNamespace

import pytest

from dra_driver.cluster.api import Api, ApiRefusal, Throttle
from dra_driver.cluster.resource_slices import Offer, arrange
from dra_driver.controllers import slices
from dra_driver.problems import Problems
from tests.harness.api import RESOURCE
from tests.harness.configs import DRIVER
from tests.harness.waiting import eventually


def test_gpus_are_published_by_minor_and_put_back_when_wiped(rig):
    (published,) = eventually(lambda: rig.api.slices(rig.name))

    devices = published["spec"]["devices"]
    assert [(each["name"], each["attributes"]["uuid"]["string"]) for each in devices] == [
        (f"gpu-{minor}", rig.gpu(f"gpu-{minor}").uuid) for minor in range(4)
    ]
    expected = {
        "type": {"string": "gpu"},
        "productName": {"string": "NVIDIA A100-SXM4-40GB"},
        "brand": {"string": "Nvidia"},
        "architecture": {"string": "Ampere"},
        "cudaComputeCapability": {"version": "8.0.0"},
        "driverVersion": {"version": "580.95.5"},
        "cudaDriverVersion": {"version": "13.0.0"},
        "resource.kubernetes.io/pciBusID": {"string": "0000:07:00.0"},
    }
    assert {name: devices[1]["attributes"][name] for name in expected} == expected
    assert devices[1]["capacity"] == {"memory": {"value": "40Gi"}}
    by_index = sorted(devices, key=lambda device: device["attributes"]["index"]["int"])
    assert [each["name"] for each in by_index] == [f"gpu-{gpu.minor}" for gpu in rig.driver.gpus]
    assert published["spec"]["pool"]["name"] == rig.name
    (owner,) = published["metadata"]["ownerReferences"]
    assert (owner["kind"], owner["name"], owner["controller"]) == ("Node", rig.name, True)

    rig.api.call("DELETE", f"{RESOURCE}/resourceslices/{published['metadata']['name']}")

    (restored,) = eventually(lambda: rig.api.slices(rig.name))
    assert restored["spec"]["devices"] == devices


def test_many_devices_are_split_and_nothing_is_written_while_they_stay(api):
    node = api.new_node()
    client = Api(str(api.server.kubeconfig), Throttle(0, 0))
    methods, devices = [], []

    def request(method, *arguments, **options):
        methods.append(method)
        return client.request(method, *arguments, **options)

    counting = SimpleNamespace(request=request)
    publisher = slices.SlicePublisher(
        counting, node, lambda: arrange([Offer(devices)], counters_apart=False), Problems()
    )

    def publish(count):
        """One pass. Returns its writes."""
        # The API server respells this quantity.
        memory = {"memory": {"value": "40960Mi"}}
        devices[:] = [{"name": f"gpu-{number}", "capacity": memory} for number in range(count)]
        methods.clear()
        publisher.reconcile()
        return [method for method in methods if method != "GET"]

    def pool():
        specs = [each["spec"] for each in api.slices(node)]
        assert [d["name"] for s in specs for d in s["devices"]] == [d["name"] for d in devices]
        assert all(spec["pool"]["resourceSliceCount"] == len(specs) for spec in specs)
        return [(len(spec["devices"]), spec["pool"]["generation"]) for spec in specs]

    assert publish(258) == ["POST"] * 3
    assert pool() == [(128, 1), (128, 1), (2, 1)]
    assert publish(258) == []
    assert publish(129) == ["PUT", "PUT", "DELETE"]
    assert pool() == [(128, 2), (1, 2)]
    assert publish(0) == ["DELETE"] * 2
    assert pool() == []


def test_a_slice_that_another_driver_left_in_another_pool_is_replaced(make_rig):
    rig = make_rig(gpus=1)
    pool = {"name": "old", "generation": 7, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": rig.name, "pool": pool, "devices": [{"name": "gpu-0"}]}
    body = {"metadata": {"name": rig.name}, "spec": spec}
    rig.api.call("POST", f"{RESOURCE}/resourceslices", body)

    rig.start()

    eventually(lambda: [s["spec"]["pool"]["name"] for s in rig.api.slices(rig.name)] == [rig.name])


def test_a_refusal_and_a_dropped_field_are_problems_for_as_long_as_they_last(api):
    client, problems = Api(str(api.server.kubeconfig), Throttle(0, 0)), Problems()
    devices = [{"name": "Not a name"}]
    publisher = slices.SlicePublisher(
        client, api.new_node(), lambda: [{"devices": list(devices)}], problems
    )

    for _ in range(3):
        assert problems.current() == []  # A conflict or a blip passes by itself.
        with pytest.raises(ApiRefusal):
            publisher.reconcile()
    (problem,) = problems.current()
    assert (problem.reason, "Not a name" in problem.message) == ("SlicesNotPublished", True)

    devices[0] = {"name": "gpu-0", "fieldOfTheFuture": True}
    for _ in range(2):
        publisher.reconcile()
        (problem,) = problems.current()
        assert problem.reason == "SlicesAltered"
        assert "changed spec.devices.fieldOfTheFuture in" in problem.message

    devices[0] = {"name": "gpu-0"}
    publisher.reconcile()
    assert problems.current() == []
