"""One GPU shared between claims. A change of config takes seconds, so tests are grouped by it."""

import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import pytest

from e2e.harness.manifests import (
    DRIVER,
    EXAMPLES,
    container,
    example,
    mps,
    mps_options,
    on_gpu,
    pod,
    pod_with_claim,
    request,
    slices,
    time_slicing,
)
from e2e.harness.namespace import FAILED_PREPARE, Container, Namespace
from e2e.harness.plugin import Plugin
from e2e.harness.waiting import eventually
from e2e.harness.why import why
from hack import demo
from hack.footprint import Footprint
from hack.localcluster import ClusterError
from hack.simulator import ComputeMode, SimulatedDriver
from hack.simulator.profiles import make_mig_devices

MULTIPROCESSORS = 108
DAEMON = "nvidia-cuda-mps-control"
# Together they are all 19 slices of a GPU.
TEN_SLICE_COUNTS = (1, 2, 3, 1, 2, 3, 1, 2, 3, 1)


@pytest.fixture(scope="module")
def reconfigure(cluster):
    """Restarts the plugin with other GPUs or Helm values. Both are put back after the last test."""
    driver, plugin = SimulatedDriver(cluster.driver_root), Plugin(cluster)
    with driver.edit() as state:
        original = copy.deepcopy(state)

    def reconfigure(*values, config=None, hardware=lambda state: None):
        with driver.edit() as state:
            state.gpus, state.mig_devices = copy.deepcopy((original.gpus, original.mig_devices))
            hardware(state)
        cluster.helm_upgrade(*values, config=config and EXAMPLES / f"config/{config}.yaml")
        return plugin

    yield reconfigure
    reconfigure()
    whole = {f"gpu-{gpu.minor}" for gpu in original.gpus}
    eventually(lambda: plugin.devices().keys() == whole, "whole GPUs to be published")


@pytest.fixture(scope="module")
def neighbours(cluster):
    namespaces = [Namespace(cluster, name) for name in demo.TEAM_GIB]
    for each in namespaces:
        each.create()
    return namespaces


@pytest.fixture
def namespaces(namespace, neighbours):
    yield [namespace, *neighbours]
    side_by_side(Namespace.clear, neighbours)


def side_by_side(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


def limited(name, resource, count):
    return container(name, resources={"limits": {f"nvidia.com/{resource}": count}})


def daemon_count(cluster):
    return list(Footprint.of(cluster).processes.values()).count(DAEMON)


def wait_unschedulable(namespace):
    (event, *_) = eventually(
        lambda: [e for e in namespace.events("FailedScheduling") if "allocate" in e["message"]],
        "the scheduler to find no room",
    )
    return event


class Tenant(NamedTuple):
    namespace: Namespace
    name: str
    gib: int

    @property
    def main(self) -> Container:
        return self.namespace.container(self.name)


class TestSlices:
    """These devices fit one ResourceSlice. Among several, the scheduler's order is random."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _sliced(cls, reconfigure):
        plugin = reconfigure("consumableShares=memory", config="slices")
        plugin.wait_published("gpu-1-slice-2048mi-0")

    @pytest.mark.parametrize(
        ("profile", "index", "uids", "daemons", "mode"),
        [
            ("gpu-2gb", 0, range(1000, 1010), 10, ComputeMode.DEFAULT),
            ("pooled-2gb", 4, [1000] * 10, 1, ComputeMode.EXCLUSIVE_PROCESS),
        ],
        ids=["isolated", "pooled"],
    )
    def test_ten_pods_in_three_namespaces_fill_one_gpu_each_within_its_limit(
        self, cluster, namespaces, driver, profile, index, uids, daemons, mode
    ):
        uuid, tenants = driver.gpus[index].uuid, []
        for number, (count, uid) in enumerate(zip(TEN_SLICE_COUNTS, uids, strict=True)):
            tenants.append(tenant := Tenant(namespaces[number // 4], f"pod-{number}", 2 * count))
            wanted, user = [slices(profile, count, selectors=on_gpu(uuid))], {"runAsUser": uid}
            tenant.namespace.apply(
                *pod_with_claim(tenant.name, requests=wanted, securityContext=user)
            )
        for each in namespaces:
            each.wait_ready(*(tenant.name for tenant in tenants if tenant.namespace is each))

        def fill(tenant):
            return tenant.main.start_client(tenant.gib * 1024).wait_running()

        assert tenants[-1].main.view() == (uuid, MULTIPROCESSORS, tenants[-1].gib * 1024)
        # Asked while the GPU is empty, so it is the limit that refuses.
        assert not any(side_by_side(lambda t: t.main.can_allocate(t.gib * 1024 + 1), tenants))
        clients = side_by_side(fill, tenants)
        assert (daemon_count(cluster), driver.gpus[index].compute_mode) == (daemons, mode)

        tenants[0].namespace.delete("pod", tenants[0].name)
        assert all(side_by_side(lambda client: client.is_running(), clients[1:]))
        assert tenants[-1].main.can_allocate(1024)
        assert driver.gpus[index].compute_mode == mode
        assert not any(each.events(FAILED_PREPARE) for each in namespaces)

    def test_plain_limits_hold_for_each_container_and_on_each_gpu(self, namespace, driver):
        namespace.run(pod("sizes", limited("small", "gpu-2gb", 1), limited("large", "gpu-2gb", 3)))
        small, large = (namespace.container("sizes", name) for name in ("small", "large"))
        assert small.is_limited_to(2)
        assert large.is_limited_to(6)

        # The scheduler takes the first free slices, and this leaves one on the first GPU.
        all_but_one = slices("gpu-2gb", 14, selectors=on_gpu(small.view().uuid))
        namespace.run(
            *pod_with_claim("filler", requests=[all_but_one]),
            pod("split", limited("main", "gpu-2gb", 2)),
        )
        split = namespace.container("split")
        assert {split.view(0).uuid, split.view(1).uuid} == {gpu.uuid for gpu in driver.gpus[:2]}
        assert split.is_limited_to(2, device=0)
        assert split.is_limited_to(2, device=1)

    def test_why_tells_a_fragmented_node_from_a_full_one(self, namespace, driver):
        for number, gpu in enumerate(driver.gpus[:2]):
            most = slices("gpu-2gb", 17, selectors=on_gpu(gpu.uuid))
            namespace.apply(*pod_with_claim(f"most-{number}", requests=[most]))
        for count in 3, 5:
            its_claim, its_pod = pod_with_claim(
                f"wants-{count}", requests=[slices("gpu-2gb", count)]
            )
            its_claim["spec"]["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/uuid"}]
            namespace.apply(its_claim, its_pod)

        why(namespace, "wants-3", "Fragmented", "4 are free", "at most 2 on one GPU")
        why(namespace, "wants-5", "AllTaken")

    def test_a_deployment_fills_two_gpus_and_its_extra_pod_waits_at_the_scheduler(self, namespace):
        def scheduled():
            pods = namespace.list("pods")
            return [each["metadata"]["name"] for each in pods if "nodeName" in each["spec"]]

        template, deployment = example("halves")
        # One at a time, for the reason that Namespace.apply gives.
        for replicas, fitting in enumerate((1, 2, 3, 4, 4), start=1):
            deployment["spec"]["replicas"] = replicas
            namespace.apply(template, deployment)
            eventually(lambda n=fitting: len(scheduled()) == n, f"{fitting} scheduled replicas")
        pods = scheduled()
        namespace.wait_ready(*pods)

        views = side_by_side(lambda name: namespace.container(name).view(), pods)
        assert sorted(map(views.count, views)) == [2] * 4
        assert {view.multiprocessors for view in views} == {MULTIPROCESSORS // 2}
        assert all(19 * 1024 < view.free_mib < 20 * 1024 for view in views)
        extra = wait_unschedulable(namespace)["involvedObject"]["name"]
        assert "nodeName" not in namespace.get("pod", extra)["spec"]
        assert namespace.events(FAILED_PREPARE) == []

    def test_every_way_of_sharing_mixes_on_one_node_and_admin_access_changes_nothing(
        self, cluster, namespace, driver
    ):
        label = "resource.kubernetes.io/admin-access=true"
        namespace.kubectl("label", "namespace", namespace.name, label)
        namespace.run(
            *pod_with_claim("whole"),
            *pod_with_claim("timed", time_slicing("Long")),
            *pod_with_claim("mps", mps(memory="10Gi")),
            *pod_with_claim("pooled", requests=[slices("pooled-2gb")]),
            *example("slices"),
        )
        limits = {"mps": 10, "pooled": 2, "slices": 6}
        views = {name: namespace.container(name).view() for name in ("whole", "timed", *limits)}
        assert len({view.uuid for view in views.values()}) == 5
        assert {name: views[name].free_mib / 1024 for name in limits} == limits
        assert views["whole"].free_mib > 39 * 1024
        assert [gpu.uuid for gpu in driver.gpus if gpu.time_slice] == [views["timed"].uuid]

        def state():
            footprint = Footprint.of(cluster)
            return daemon_count(cluster), footprint.mounts, footprint.gpu_modes

        before = state()
        template, monitor = example("admin-access")
        pooled = request("pooled", f"pooled-2gb.{DRIVER}", allocationMode="All", adminAccess=True)
        template["spec"]["spec"]["devices"]["requests"].append(pooled)
        namespace.run(template, monitor)
        seen = namespace.container("admin-access").logged_uuids()
        assert seen == sorted(views[name].uuid for name in ("whole", "timed", "mps", "pooled"))
        assert state() == before
        namespace.delete("pod", "admin-access")
        assert state() == before

    def test_use_beyond_a_share_or_outside_mps_is_reported_to_its_own_claim(self, namespace):
        namespace.run(
            pod("greedy", limited("main", "gpu-2gb", 2)),
            *pod_with_claim("bypass", requests=[slices("gpu-2gb")]),
            *pod_with_claim("pooled", requests=[slices("pooled-2gb", 2)]),
            *pod_with_claim("modest", requests=[slices("pooled-2gb", 2)]),
        )
        names = ["modest", "greedy", "greedy", "pooled", "pooled"]
        clients = side_by_side(lambda name: namespace.container(name).start_client(3072), names)
        clients += [namespace.container("bypass").start_client(env="CUDA_MPS_PIPE_DIRECTORY=/none")]

        for name in ("greedy", "pooled"):
            message = namespace.wait_event("GPUMemoryOverBudget", name)["message"]
            assert "6144Mi" in message
            assert "share is 4096Mi" in message
        outside = namespace.wait_event("GPUUsedOutsideMPS", "bypass")
        assert "container main of pod bypass" in outside["message"]
        assert namespace.events("GPUMemoryOverBudget", "modest") == []
        assert namespace.events("GPUUsedOutsideMPS", "greedy") == []
        assert all(side_by_side(lambda client: client.is_running(), clients))

    def test_a_claims_config_lowers_its_share_and_sizes_its_shm_but_raises_nothing(self, namespace):
        def share(name, *configs):
            return pod_with_claim(name, *configs, requests=[slices("gpu-2gb", 2)])

        namespace.apply(*share("huge", mps_options(shmSize="100Ti")))
        namespace.run(
            *share("lower", mps(memory="1Gi"), mps_options(shmSize="16Mi")),
            *share("higher", mps(memory="8Gi"), mps_options(shmSize="2Gi")),
        )

        lower, higher = namespace.container("lower"), namespace.container("higher")
        assert (lower.view().free_mib, higher.view().free_mib) == (1024, 4096)
        assert (lower.shm_mib(), higher.shm_mib()) == (16, 2048)
        assert "No space" in lower.exec("cp", "/dev/zero", "/dev/shm/full", check=False).stderr
        assert higher.is_limited_to(4)
        namespace.wait_event("MPSLimitCapped", "higher")
        assert "allows at most" in namespace.wait_event(FAILED_PREPARE, "huge")["message"]

    def test_any_size_is_refused_on_this_kubernetes_where_a_node_has_several_gpus(self, plugin):
        assert "consumableShares=memory is refused" in plugin.logs(lines=-1)
        assert not any("allowMultipleAllocations" in each for each in plugin.devices().values())


def gpus_of(namespace, *pods):
    """For each pod, the GPU of each device that the scheduler gave it."""
    allocated = (chain(*namespace.allocation(name).values()) for name in pods)
    return [[device.partition("-slice-")[0] for device in devices] for devices in allocated]


def is_scheduled(namespace, name):
    return namespace.node_of(name) is not None


class TestPlacement:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _placed(cls, reconfigure):
        plugin = reconfigure("budgets.mode=Enforce", config="placement")
        plugin.wait_published("gpu-1-slice-20480mi-0")

    def test_a_gpu_is_cut_into_the_sizes_that_arrive_and_cut_again_when_they_go(self, namespace):
        def asking(name, size):
            return pod(name, limited("main", f"gpu-{size}gb", 1))

        sizes = {"large": 20, "medium": 10, "small": 4, "next": 20, "second": 10}
        namespace.apply(*(asking(name, size) for name, size in sizes.items()))
        namespace.apply(asking("waiting", 10))
        namespace.wait_ready(*sizes)

        first, *gpus = gpus_of(namespace, *sizes)
        assert [each == first for each in gpus] == [True, True, False, False]
        assert not is_scheduled(namespace, "waiting")
        views = side_by_side(lambda name: namespace.container(name).view(), list(sizes)[:3])
        assert [view.free_mib / 1024 for view in views] == [20, 10, 4]
        assert [view.multiprocessors for view in views] == [54, 108, 108]

        small = namespace.container("small")
        clients = [small.start_client(3072).wait_running(), small.start_client(3072)]
        namespace.wait_event("GPUProcessEvicted", "small")
        assert clients[0].is_running()

        namespace.delete("pod", "large")
        namespace.wait_ready("waiting")
        assert gpus_of(namespace, "waiting") == [first]
        assert namespace.events(FAILED_PREPARE) == []

    def test_a_limit_of_several_slices_gets_one_gpu_or_waits(self, namespace):
        def asking(name, count):
            return pod(name, limited("main", "pooled-4gb", count))

        # Each GPU has 9 slices. The second pod would get 4 of one, and 1 of the other.
        counts = {"first": 5, "second": 5, "three": 3, "one": 1}
        namespace.apply(asking("first", 5), asking("second", 5), asking("waiting", 5))
        namespace.run(asking("three", 3), asking("one", 1))
        namespace.wait_ready(*counts)

        views = side_by_side(lambda name: namespace.container(name).view(), counts)
        assert [view.free_mib / 4096 for view in views] == list(counts.values())
        assert [view.uuid == views[0].uuid for view in views] == [True, False, True, True]
        assert not is_scheduled(namespace, "waiting")
        assert namespace.events(FAILED_PREPARE) == []
        with pytest.raises(ClusterError, match=r"at most 5 of nvidia\.com/pooled-4gb"):
            namespace.apply(asking("six", 6))

    def test_a_profile_that_spreads_gives_each_gpu_a_pod_before_any_gets_two(self, namespace):
        names = ["first", "second", "third"]
        namespace.apply(*(pod(name, limited("main", "gpu-quarter", 1)) for name in names))

        first, second, third = gpus_of(namespace, *names)
        assert first == third != second


def test_a_device_plugins_time_slicing_spreads_also_over_several_resource_slices(
    reconfigure, namespace, plugin
):
    reconfigure(config="device-plugin-time-slicing")
    eventually(lambda: len(plugin.devices()) == 8 * 20, "the replicas")
    assert len(plugin.slices()) == 2

    counts = {"first": 1, "second": 1, "pair": 2}
    namespace.run(*(pod(name, limited("main", "gpu", count)) for name, count in counts.items()))

    seen = side_by_side(lambda name: namespace.container(name).gpus(), counts)
    assert list(map(len, seen)) == [1, 1, 2]
    assert len({gpu for gpus in seen for gpu in gpus}) == 4


def test_any_size_is_held_to_what_it_asks_and_no_size_gets_the_gpu_alone(
    cluster, reconfigure, namespace, plugin
):
    def keep_one_gpu(state):
        for gpu in state.gpus[1:]:
            gpu.removed = True

    reconfigure("consumableShares=memory", hardware=keep_one_gpu)
    plugin.wait_published("gpu-1", lambda device: device.get("allowMultipleAllocations"))
    eight = request(capacity={"requests": {"memory": "8Gi"}})
    namespace.run(*example("any-size"), *pod_with_claim("eight", requests=[eight]))
    namespace.apply(*pod_with_claim("all"))

    four, eight = namespace.container("any-size"), namespace.container("eight")
    assert four.mps_limits() == ["25.0", "4G"]
    assert not four.can_allocate(5 * 1024)
    assert eight.mps_limits() == ["100.0", "8G"]
    (status,) = eventually(lambda: namespace.device_status("eight"), "the claim's status")
    assert status["data"]["memoryLimit"] == "8Gi"
    assert wait_unschedulable(namespace)["involvedObject"]["name"] == "all"

    client = eight.start_client(8 * 1024).wait_running()
    namespace.delete("pod", "any-size")
    assert client.is_running()
    namespace.delete("pod", "eight")
    namespace.wait_ready("all")
    assert namespace.container("all").can_allocate(39 * 1024)
    assert daemon_count(cluster) == 0


class TestDevicePluginConfigBesideMig:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _replicated(cls, reconfigure):
        def put_one_gpu_in_mig_mode(state):
            state.gpus[-1].mig_enabled = True
            state.mig_devices = make_mig_devices(state.gpus)

        plugin = reconfigure(config="device-plugin", hardware=put_one_gpu_in_mig_mode)
        eventually(lambda: len(plugin.devices()) == 7 * 10 + 4, "replicas and MIG devices")

    def test_one_nvidia_com_gpu_is_a_tenth_of_a_gpu(self, namespace, plugin):
        namespace.run(pod("first", limited("main", "gpu", 1)))

        view = namespace.container("first").view()
        assert 3900 < view.free_mib < 4096
        assert view.multiprocessors == MULTIPROCESSORS // 10
        assert not namespace.container("first").can_allocate(4096)
        (device,) = namespace.allocation("first").popitem()[1]
        assert plugin.devices()[device]["attributes"]["sharing"] == {"string": "Pooled"}
        classes = namespace.list("deviceclasses")
        assert [c["spec"].get("extendedResourceName") for c in classes].count("nvidia.com/gpu") == 1
        assert "flags.migStrategy" not in plugin.logs(lines=-1)

    def test_two_mig_devices_of_one_gpu_each_run_their_own_mps(self, cluster, namespace, driver):
        template, first = example("mig")
        namespace.run(template, first, first | {"metadata": {"name": "sibling"}})

        one, sibling = namespace.container("mig"), namespace.container("sibling")
        views = one.view(), sibling.view()
        small = [each.uuid for each in driver.state.mig_devices if each.profile == "1g.5gb"]
        assert sorted(view.uuid[4:] for view in views) == sorted(uuid[4:] for uuid in small)
        assert one.is_limited_to(2)
        assert len(one.exec("ls", "/dev/nvidia-caps").stdout.split()) == 2
        assert daemon_count(cluster) == 2
        assert Footprint.of(cluster).gpu_modes == {}

        client = sibling.start_client().wait_running()
        namespace.delete("pod", "mig")
        assert client.is_running()
        assert daemon_count(cluster) == 1
