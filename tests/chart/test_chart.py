"""What the real helm renders from the chart."""

import json
import re
import shutil

import pytest

from dra_driver import settings
from tests.harness.chart import (
    CHART,
    NVIDIA_VALUES,
    REPOSITORY,
    container,
    environment,
    every,
    only,
    pod_spec,
    render,
    succeed,
    tool,
)

GPUS = "kubeletPlugin.containers.gpus"
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def schema_values(schema=SCHEMA, prefix=""):
    """Each value that the schema accepts: its dotted path, and whether it is ignored."""
    for name, child in schema["properties"].items():
        if child.get("additionalProperties") is False:
            yield from schema_values(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child.get("$ref") == "#/definitions/ignored"


@pytest.fixture
def notes(tmp_path):
    """Helm prints notes only when it can reach a cluster, so render them as a manifest."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    (chart / "templates/notes.yaml").write_text(
        'kind: Notes\ntext: {{ include (print .Template.BasePath "/NOTES.txt") . | toJson }}\n'
    )
    return lambda *args: only("Notes", render(*args, chart=chart))["text"]


def test_chart_passes_lint():
    succeed("helm", "lint", "--strict", CHART)


def test_plugin_is_privileged_and_sees_host_pids_but_not_the_host_network():
    spec = pod_spec()
    assert spec["hostPID"] is True
    assert "hostNetwork" not in spec
    assert spec["containers"][0]["name"] == "gpus"
    assert spec["containers"][0]["securityContext"]["privileged"] is True


@pytest.mark.parametrize("args", [[], ["--set=selectorLabelsOverride.app=old"]])
def test_pods_carry_our_label_the_runbook_label_and_the_selector(args):
    spec = only("DaemonSet", render(*args))["spec"]
    labels = spec["template"]["metadata"]["labels"]
    assert labels["app.kubernetes.io/name"] == "dra-driver"
    assert labels["dra-driver-nvidia-gpu-component"] == "kubelet-plugin"
    assert spec["selector"]["matchLabels"].items() <= labels.items()


@pytest.mark.parametrize(
    ("value", "rolling_update"),
    [
        ("type=RollingUpdate", {"maxSurge": 1, "maxUnavailable": 0}),
        ("rollingUpdate.maxUnavailable=0%", {"maxSurge": 1, "maxUnavailable": "0%"}),
        ("rollingUpdate.maxUnavailable=100%", {"maxSurge": 0, "maxUnavailable": "100%"}),
        ("type=OnDelete", None),
    ],
)
def test_upgrades_overlap_unless_the_user_chose_otherwise(value, rolling_update):
    daemon_set = only("DaemonSet", render(f"--set=kubeletPlugin.updateStrategy.{value}"))
    assert daemon_set["spec"]["updateStrategy"].get("rollingUpdate") == rolling_update


def test_probes_follow_the_health_port():
    def probes(port):
        gpus = container(f"--set={GPUS}.healthcheckPort={port}")
        return {name: gpus[name]["grpc"] for name in gpus if name.endswith("Probe")}

    assert probes(9000) == {
        "startupProbe": {"port": 9000, "service": "liveness"},
        "livenessProbe": {"port": 9000, "service": "liveness"},
        "readinessProbe": {"port": 9000, "service": "readiness"},
    }
    assert probes(-1) == {}


def test_a_moved_kubelet_root_has_the_same_paths_on_the_host_and_in_the_pod():
    root = "/var/snap/microk8s/common/var/lib/kubelet"
    moved = (
        f"--set=kubeletPlugin.kubeletPluginsDirectoryPath={root}/plugins/",
        f"--set=kubeletPlugin.kubeletRegistrarDirectoryPath={root}/plugins_registry",
    )
    on_host = {each["name"]: each["hostPath"]["path"] for each in pod_spec(*moved)["volumes"]}
    mounts = {each["name"]: each for each in container(*moved)["volumeMounts"]}
    env = environment(*moved)

    assert on_host == {name: mount["mountPath"] for name, mount in mounts.items()}
    assert env["KUBELET_PLUGINS_DIRECTORY_PATH"] == on_host["plugins"] == f"{root}/plugins"
    assert env["KUBELET_REGISTRAR_DIRECTORY_PATH"] == on_host["plugins-registry"]
    assert env["CDI_ROOT"] == on_host["cdi"]
    assert mounts["plugins"]["mountPropagation"] == "Bidirectional"


@pytest.mark.parametrize(
    ("value", "variable", "expected"),
    [
        ("mps.preflight=false", "MPS_PREFLIGHT", "false"),
        ("mps.exposePipeDirectory=true", "MPS_EXPOSE_PIPE_DIRECTORY", "true"),
        ("mps.cgroupParent=gpu", "MPS_CGROUP_PARENT", "gpu"),
        ("mps.selinuxContext=u:r:data_t:s0", "MPS_SELINUX_CONTEXT", "u:r:data_t:s0"),
        ("driverSearchPath={/opt/lib,/opt/bin}", "DRIVER_SEARCH_PATH", "/opt/lib:/opt/bin"),
        ("consumableShares=memory", "CONSUMABLE_SHARES", "memory"),
        ("consumableShares=4", "CONSUMABLE_SHARES", "4"),
        ("kubeletPlugin.metrics.metricsPath=/m", "METRICS_PATH", "/m"),
        ("kubeletPlugin.omitKnownDevices=false", "OMIT_KNOWN_DEVICES", "false"),
        ("kubeletPlugin.omitKnownDevices=true", "OMIT_KNOWN_DEVICES", "true"),
        ("logFormat=text", "LOGGING_FORMAT", "text"),
        ("logVerbosity=0", "LOG_VERBOSITY", "0"),
    ],
)
def test_values_reach_the_plugin(value, variable, expected):
    assert environment(f"--set={value}")[variable] == expected


def test_plugin_knows_every_variable_that_the_chart_sets():
    known = {name for field in settings.fields() for name in settings.variables_of(field)}
    known |= {variable for variable, _reason in settings.IGNORED.values()}

    variables = environment(NVIDIA_VALUES, "--set=driverSearchPath={/opt},config.version=v1")
    assert variables.keys() - known == {"NVIDIA_VISIBLE_DEVICES"}  # read by the container runtime


def test_the_users_variable_replaces_ours():
    env = container(f'--set-json={GPUS}.env=[{{"name": "LOG_VERBOSITY", "value": "7"}}]')["env"]
    assert [each["value"] for each in env if each["name"] == "LOG_VERBOSITY"] == ["7"]


def test_device_classes_are_nvidias():
    classes = {o["metadata"]["name"]: o["spec"] for o in render() if o["kind"] == "DeviceClass"}
    found = {
        name: (
            spec["selectors"][0]["cel"]["expression"].split()[-1],
            spec.get("extendedResourceName"),
        )
        for name, spec in classes.items()
    }
    assert found == {
        "gpu.nvidia.com": ("'gpu'", "nvidia.com/gpu"),
        "mig.nvidia.com": ("'mig'", None),
        "vfio.gpu.nvidia.com": ("'vfio'", None),
    }


def test_plugin_has_only_the_rights_it_uses():
    rules = only("ClusterRole", render())["rules"]
    assert {name: rule["verbs"] for rule in rules for name in rule["resources"]} == {
        "resourceclaims": ["get"],
        "resourceslices": ["get", "list", "watch", "create", "update", "delete"],
        "resourceclaims/status": ["patch"],
        "resourceclaims/driver": ["associated-node:patch", "associated-node:update"],
        "nodes": ["get", "list", "watch"],
        "pods": ["list", "watch"],
        "events": ["create"],
    }


def test_rights_and_admission_policy_follow_the_pods_service_account():
    objects = render(
        "--set=namespaceOverride=ops,serviceAccount.create=false,serviceAccount.name=x"
    )

    assert "ServiceAccount" not in {each["kind"] for each in objects}
    assert only("DaemonSet", objects)["spec"]["template"]["spec"]["serviceAccountName"] == "x"
    (subject,) = only("ClusterRoleBinding", objects)["subjects"]
    assert (subject["namespace"], subject["name"]) == ("ops", "x")
    policies = every("ValidatingAdmissionPolicy", objects)
    slices, claims = (each for each in policies if "-own-" in each["metadata"]["name"])
    for policy in (slices, claims):
        assert "'system:serviceaccount:ops:x'" in policy["spec"]["matchConditions"][0]["expression"]


def test_nvidias_values_apply_where_they_can():
    spec, env = pod_spec(NVIDIA_VALUES), environment(NVIDIA_VALUES)

    assert env["NVIDIA_DRIVER_ROOT"] == "/home/kubernetes/bin/nvidia/"
    assert env["NVIDIA_CDI_HOOK_PATH"] == "/usr/bin/nvidia-cdi-hook"
    assert env["FEATURE_GATES"] == "MPSSupport=true,TimeSlicingSettings=false"
    assert env["LOG_VERBOSITY"] == "6"
    assert spec["nodeSelector"] == {"cloud.google.com/gke-gpu": "true"}
    assert spec["tolerations"] == [{"operator": "Exists"}]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec.keys().isdisjoint({"affinity", "priorityClassName"})
    assert "nvidia" not in spec["containers"][0]["image"]
    assert only("NetworkPolicy", render(NVIDIA_VALUES))["spec"]["egress"]


def test_notes_say_what_keep_together_does_on_this_cluster(notes):
    config = f"--set-file=config={REPOSITORY}/deployments/examples/config/placement.yaml"
    can_mutate = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"

    assert "the cluster has no MutatingAdmissionPolicy" in notes(config)
    assert "A ResourceQuota on nvidia.com/pooled-4gb does not count" in notes(config, can_mutate)


def test_notes_name_every_value_that_was_accepted_and_ignored(notes):
    named = set(re.findall(r"^  - (\S+):", notes(NVIDIA_VALUES), re.MULTILINE))

    assert named == {path for path, ignored in schema_values() if ignored} | {"image.repository"}
    assert "ignored" not in notes()


def test_notes_warn_of_a_kubelet_that_deadlocks_when_idle(notes):
    assert "1.34.2 or later" in notes("--kube-version=1.34.1")
    assert "WARNING" not in notes("--kube-version=1.34.2-gke.1")


def test_a_cluster_without_dra_v1_is_refused():
    assert "kubeVersion" in tool("helm", "template", CHART, "--kube-version=1.33.9").stderr


@pytest.mark.parametrize(
    ("value", "is_off"),
    [
        ("rollingUpdate.maxUnavailable=100%", True),
        ("rollingUpdate.maxUnavailable=1", True),
        ("rollingUpdate.maxUnavailable=0%", False),
        ("type=OnDelete", False),
    ],
)
def test_notes_say_when_max_unavailable_turns_overlapping_upgrades_off(notes, value, is_off):
    text = notes(f"--set=kubeletPlugin.updateStrategy.{value}")
    assert ("overlapping upgrades off" in text) == is_off


def test_notes_say_where_the_cap_on_shares_does_not_hold(notes):
    cap, deny = "--set=admission.maxShare=4Gi", "--set=admission.action=Deny"
    config = f"--set-file=config={REPOSITORY}/deployments/examples/config/slices.yaml"

    assert "refuses nothing while admission.action is Warn" in notes(cap)
    warnings = re.findall(r"WARNING: (.*?),? as", notes(cap, deny, config))
    assert warnings == ["admission.maxShare does not cover gpu-half.gpu.nvidia.com"]


def test_notes_name_mig_values_that_have_no_effect(notes):
    text = notes("--set=migProfiles={1g.31gb},featureGates.DynamicMig=true")

    assert "migProfiles is ignored, as migStrategy is none" in text
    assert "featureGates.DynamicMig is ignored. Did you mean DynamicMIG?" in text


def test_notes_say_that_an_empty_config_is_empty(notes):
    assert "config is empty" in notes("--set-string=config=")
    assert "config is empty" in notes("--set-string=config=# later")
    assert "is empty" not in notes("--set=config.version=v1") + notes()


def test_without_probes_a_new_pod_must_stay_up_before_the_old_one_goes():
    assert only("DaemonSet", render(f"--set={GPUS}.healthcheckPort=-1"))["spec"]["minReadySeconds"]
    assert "minReadySeconds" not in only("DaemonSet", render())["spec"]


def test_nothing_is_installed_with_gpus_switched_off():
    assert (
        render(
            "--set=resources.gpus.enabled=false,config.version=v1,monitoring.alerts.enabled=true"
        )
        == []
    )


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("nvidiaDriverroot=/", "nvidiaDriverroot"),
        ("mps.preFlight=false", "preFlight"),
        (f"{GPUS}.healthCheckPort=1", "healthCheckPort"),
        (f"{GPUS}.securityContext.privileged=false", "privileged"),
        ("nvidiaDriverRoot=run/nvidia/driver", "nvidiaDriverRoot"),
        ("driverSearchPath={usr/local/lib}", "driverSearchPath"),
        ("mps.cgroupParent=../up", "cgroupParent"),
        ("mps.selinuxContext=data_t", "selinuxContext"),
        ("consumableShares=Memory", "consumableShares"),
        ("kubeletPlugin.metrics.gpuHttpEndpoint=localhost", "gpuHttpEndpoint"),
        ("monitoring.serviceMonitor.enabled=true,kubeletPlugin.metrics.enabled=false", "metrics"),
        ("logFormat=yaml", "logFormat"),
        ("migStrategy=mixd", "migStrategy"),
        ("migProfiles={mig-1g.10gb.me}", "migProfiles"),
        ("serviceAccount.create=false", "serviceAccount.name"),
    ],
)
def test_typos_and_impossible_values_are_refused_by_name(value, named):
    result = tool("helm", "template", CHART, f"--set={value}")
    assert result.returncode != 0
    assert named in result.stderr


def test_install_guide_names_every_platforms_values_file():
    guide = (REPOSITORY / "docs/install.md").read_text()
    files = {file.name for file in (REPOSITORY / "deployments/values").iterdir()}
    assert {name for name in files if f"`{name}`" not in guide} == {"exclude-gpus.yaml"}


def test_the_manual_covers_every_value_that_the_schema_accepts():
    page = (REPOSITORY / "docs/reference/values.md").read_text()
    assert [path for path, _ in schema_values() if f"`{path}`" not in page] == ["global"]
