"""What the chart makes of what it finds in a cluster. The API server is real, and runs no pod."""

import json
import uuid

import pytest
import yaml

from tests.harness.chart import CHART, every, kubectl, succeed
from tests.harness.sharing import node_config

SMALL = {"name": "small", "size": "2Gi"}


class Release:
    def __init__(self, api):
        self._api, self.name = api, f"dra-driver-{uuid.uuid4().hex[:8]}"
        notes = {f"meta.helm.sh/release-{key}": self.name for key in ("name", "namespace")}
        self.ownership = {"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": notes}

    def helm(self, command, *args):
        where = (f"--kubeconfig={self._api.server.kubeconfig}", f"--namespace={self.name}")
        return succeed("helm", command, self.name, *args, *where)

    def try_upgrade(self, config, *more):
        values = f"--set-json=config={json.dumps(config)}", *more
        return json.loads(self.helm("upgrade", CHART, *values, "--dry-run=server", "--output=json"))

    def create(self, version, kind, name, metadata=None, **fields):
        metadata = {"name": name, "namespace": self.name} | (metadata or {})
        made = {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}
        kubectl(self._api, "create", objects=[made])
        return made

    def add_pod(self, name, metadata=None, volumes=(), limits=None):
        main = {"name": "main", "image": "any", "resources": {"limits": limits}}
        spec = {"serviceAccountName": self.name, "nodeName": "node7", "volumes": [*volumes]}
        return self.create("v1", "Pod", name, metadata, spec=spec | {"containers": [main]})

    def add_plugin_pod(self, annotations=None, volumes=()):
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": self.name, "uid": "1"}
        metadata = {"ownerReferences": [owner], "annotations": annotations}
        return self.add_pod("plugin", metadata, volumes)

    def make_ready(self, pod):
        ready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        kubectl(self._api, "patch", "--subresource=status", f"--patch={ready}", objects=[pod])


@pytest.fixture
def release(api):
    release = Release(api)
    config = f"--set-json=config={json.dumps(node_config(SMALL))}"
    release.helm("install", CHART, "--create-namespace", config)
    yield release
    release.helm("uninstall")


def test_notes_name_who_asks_for_a_class_that_goes_or_changes(release):
    def asking_for(device_class):
        return {
            "devices": {"requests": [{"name": "a", "exactly": {"deviceClassName": device_class}}]}
        }

    def notes(*profiles):
        return release.try_upgrade(node_config(*profiles))["info"]["notes"]

    small, resource = asking_for("small.gpu.nvidia.com"), "resource.k8s.io/v1"
    release.create(resource, "ResourceClaim", "claim", spec=small)
    release.create(resource, "ResourceClaimTemplate", "template", spec={"spec": small})
    release.create(resource, "ResourceClaim", "other", spec=asking_for("mig.nvidia.com"))
    release.add_pod("by-limits", limits={"nvidia.com/small": 1})
    release.add_pod("without-gpu")

    renamed = notes(SMALL | {"name": "little"})
    assert "small.gpu.nvidia.com is removed" in renamed
    assert [line for line in renamed.splitlines() if line.startswith("  - ")] == [
        f"  - ResourceClaimTemplate {release.name}/template",
        f"  - ResourceClaim {release.name}/claim",
        f"  - Pod {release.name}/by-limits",
    ]
    resized = notes(SMALL | {"size": "1Gi"})
    assert "from Isolated 2048Mi to Isolated 1024Mi" in resized
    assert f"{release.name}/claim" in resized
    taken = notes(SMALL | {"resourceName": "nvidia.com/gpu"})
    assert "from nvidia.com/small to nvidia.com/gpu" in taken
    assert "DeviceClass gpu.nvidia.com changes its extended resource" in taken
    assert "is removed" in release.try_upgrade(None)["info"]["notes"]
    assert "WARNING" not in notes(SMALL | {"size": "2048Mi"}, {"name": "new", "count": 2})


def test_a_change_of_mig_strategy_names_its_users_and_spares_classes_of_the_operator(release, api):
    def mig_class(name, profile, **metadata):
        spec = {"extendedResourceName": f"nvidia.com/mig-{profile}"}
        return release.create("resource.k8s.io/v1", "DeviceClass", name, metadata, spec=spec)

    classes = [
        mig_class("mig-1g.5gb.gpu.nvidia.com", "1g.5gb", **release.ownership),
        mig_class("mig-2g.10gb.gpu.nvidia.com", "other"),
        mig_class("large.example.com", "7g.40gb"),
    ]
    release.add_pod("on-mig", limits={"nvidia.com/mig-1g.5gb": 1})
    try:
        single, mixed = (
            release.try_upgrade(node_config(SMALL), f"--set=migStrategy={each}")
            for each in ("single", "mixed")
        )
    finally:
        kubectl(api, "delete", objects=classes)

    notes = single["info"]["notes"]
    assert "gpu.nvidia.com changes its extended resource from nvidia.com/gpu to none" in notes
    assert "removes 1 of the classes" in notes
    assert f"  - Pod {release.name}/on-mig" in notes
    assert "removes" not in mixed["info"]["notes"]
    assert "as the DeviceClass large.example.com has" in mixed["info"]["notes"]
    assert [each in mixed["manifest"] for each in ("1g.5gb'", "2g.10gb'", "7g.40gb'")] == [1, 0, 0]


@pytest.mark.parametrize(
    "resource", ["gpu", "example.com/gpu-", "kubernetes.io/gpu", "requests.example.com/gpu"]
)
def test_a_resource_name_that_only_the_first_release_took_is_left_out(release, resource):
    upgraded = release.try_upgrade(node_config(SMALL | {"resourceName": resource}))

    classes = every("DeviceClass", filter(None, yaml.safe_load_all(upgraded["manifest"])))
    (small,) = (each for each in classes if each["metadata"]["name"] == "small.gpu.nvidia.com")
    assert "extendedResourceName" not in small["spec"]
    assert f'resourceName is "{resource}", which is no extended' in upgraded["info"]["notes"]


def test_the_config_map_of_an_earlier_chart_stays_as_it_is_while_a_pod_mounts_it(release):
    def config_maps():
        manifest = release.try_upgrade(node_config())["manifest"]
        objects = filter(None, yaml.safe_load_all(manifest))
        return {each["metadata"]["name"]: each["data"] for each in every("ConfigMap", objects)}

    data = {"config.yaml": "# The old one.\nversion: v1\n"}
    release.create("v1", "ConfigMap", release.name, release.ownership, data=data)
    assert config_maps() == {}

    release.add_plugin_pod(volumes=[{"name": "config", "configMap": {"name": release.name}}])
    assert config_maps() == {release.name: data}


def test_a_changed_config_is_checked_first_where_there_is_a_plugin_to_lose(release):
    def hooks(config):
        return [
            yaml.safe_load(each["manifest"])
            for each in release.try_upgrade(config).get("hooks", [])
        ]

    old, new = "version: v1", "version: v1\nsharing: {}"
    pod = release.add_plugin_pod({"dra-driver/config": old})
    assert hooks(new) == []

    release.make_ready(pod)
    (hook,) = hooks(new)
    assert hook["spec"]["nodeName"] == "node7"
    assert hook["metadata"]["annotations"]["dra-driver/config"] == new
    assert hooks(old) == []
