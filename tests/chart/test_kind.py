"""The kind quickstart, with stand-ins for what needs a registry or a GPU. e2e/kind runs it."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import yaml

from hack import downloads
from hack.localcluster import cluster
from hack.localcluster.control_plane import ALPHA_APIS, ALPHA_GATES
from hack.localcluster.images import Image
from hack.localcluster.node import KUBELET_SYSCTLS
from hack.with_kind.node_image import VERSION
from tests.harness.chart import REPOSITORY, container, environment, render, succeed, tool
from tests.harness.waiting import eventually

KIND = REPOSITORY / "deployments/kind"
WORKFLOW = REPOSITORY / ".github/workflows/kind.yaml"
# Stands in for a program, notes how it was called, and gives the answers that the script waits for.
RECORDER = r"""#!/bin/bash
echo "${0##*/} ${*@Q}" >>"${0%/*}/calls"
case "${0##*/} $*" in
"docker info --format {{.DefaultRuntime}}") echo "$RUNTIME" ;;
"docker info"*) echo "${INFO-{\}}" ;;
"docker images"*) echo localhost/dra-driver{-plugin,,-2-plugin}:latest ;;
"docker image inspect"*) echo sha256:0000111122223333 ;;
"docker network"* | "docker exec"*" test "*) exit 1 ;;
"kubectl"*"get nodes"*) echo worker worker2 ;;
"kubectl"*"get node worker2"*) echo h100 ;;
"kubectl"*resourceslices*) echo gpu-0 ;;
esac
"""


@pytest.fixture
def recorders(tmp_path):
    """An environment in which the programs that would make a cluster only take notes."""
    for name in ("docker", "kind", "kubectl", "helm"):
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()
    return {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path), "RUNTIME": "nvidia"}


@pytest.fixture
def quickstart(recorders, tmp_path):
    def run(*args, **env):
        command = [REPOSITORY / "hack/kind", *args]
        result = subprocess.run(
            command,
            env=recorders | env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=30,
            check=False,
        )
        calls = [shlex.split(line) for line in (tmp_path / "calls").read_text().splitlines()]
        return result, calls

    return run


def call(calls, *start):
    return [each for each in calls if tuple(each[: len(start)]) == start][-1]


def values_in(helm_call):
    return [value for flag, value in pairwise(helm_call) if flag == "--set"]


def test_shell_scripts_pass_shellcheck():
    of_kind = REPOSITORY.glob("hack/with_kind/node/usr/local/bin/*")
    scripts = "hack/kind", "hack/cluster", "hack/setup", "hack/with_kind/private-docker", ".ci/run"
    succeed("shellcheck", *scripts, *of_kind, cwd=REPOSITORY)


def test_workflow_passes_actionlint_and_runs_the_quickstart_on_examples_that_exist():
    succeed("actionlint", f"-shellcheck={downloads.program('shellcheck')}", WORKFLOW)
    text = WORKFLOW.read_text()
    assert re.findall(r"run: hack/kind (.*)", text) == ["up simulated", "down"]
    examples = re.findall(r"deployments/examples/\S+", text)
    assert examples
    assert [each for each in examples if not (REPOSITORY / each).exists()] == []


@pytest.mark.parametrize("file", sorted(KIND.glob("*.yaml")), ids=lambda file: file.name)
def test_kind_accepts_a_config_with_cdi_and_the_kubernetes_of_the_tests(file, recorders):
    # kind decodes strictly and validates before this step. It stops at the network, after it.
    result = tool("kind", "create", "cluster", f"--config={file}", env=recorders)
    assert "Ensuring node image" in result.stderr

    config = yaml.safe_load(file.read_text())
    (patch,) = config["containerdConfigPatches"]
    assert tomllib.loads(patch)["plugins"]["io.containerd.grpc.v1.cri"] == {"enable_cdi": True}
    assert config["featureGates"] == dict.fromkeys(ALPHA_GATES, True)
    assert config["runtimeConfig"] == dict.fromkeys(ALPHA_APIS, "true")
    assert all(f":{VERSION}@" in node["image"] for node in config["nodes"])
    assert config["nodes"][-1]["labels"]["nvidia.com/gpu.present"] == "true"


def test_simulator_is_built_with_the_locked_packages():
    locked = tomllib.loads((REPOSITORY / "uv.lock").read_text())["package"]
    pins = set(re.findall(r"(\S+)==(\S+)", (KIND / "simulator.Dockerfile").read_text()))
    assert pins
    assert pins <= {(each["name"], each["version"]) for each in locked}


def test_up_installs_the_image_chart_and_values_of_the_end_to_end_tests(quickstart):
    result, calls = quickstart("up", "simulated")
    assert result.returncode == 0, result.stderr

    build, install = call(calls, "docker", "build"), call(calls, "helm")
    assert build[2:] == [
        "--target",
        "plugin",
        "--tag",
        "localhost/dra-driver-plugin",
        str(REPOSITORY),
    ]
    assert install[3:5] == [cluster.RELEASE, str(cluster.CHART)]
    assert ("--namespace", cluster.NAMESPACE) in pairwise(install)
    ours = [f"--set={value}" for value in values_in(install)]
    image = container(*ours)["image"]
    assert image == call(calls, "docker", "save")[-1]
    root = environment(*ours)["NVIDIA_DRIVER_ROOT"]
    for node in ("worker", "worker2"):
        assert call(calls, "docker", "exec", node, "mv")[-1] == root
    assert [each[-1] for each in calls if each[:2] == ["docker", "run"]] == ["a100", "h100"]

    theirs = cluster.helm_values(Image(*image.split(":"), archive=None), cluster.Options())
    assert render(*ours) == render(*(f"--set={v}" for v in (*theirs, f"nvidiaDriverRoot={root}")))


def test_up_with_real_gpus_passes_on_the_mask_and_helm_flags_and_names_its_own_cluster(quickstart):
    result, calls = quickstart(
        "up", "real", "--set", "logFormat=text", MASK_NVIDIA_DRIVER_PARAMS="true"
    )
    assert result.returncode == 0, result.stderr

    assert call(calls, "kind", "create")[-1] == str(KIND / "real-cluster.yaml")
    wanted = {"nvidiaDriverRoot=/", "maskNvidiaDriverParams=true", "logFormat=text"}
    assert wanted <= set(values_in(call(calls, "helm")))
    assert all("kind-dra-driver" in each for each in calls if each[0] in ("helm", "kubectl"))
    _, calls = quickstart("down", KIND_CLUSTER_NAME="the-users-own")
    assert call(calls, "kind") == ["kind", "delete", "cluster", "--name", "dra-driver"]
    assert [each[2:] for each in calls if "rmi" in each] == [["localhost/dra-driver-plugin:latest"]]


def test_up_creates_nothing_without_a_choice_of_gpus_or_without_nvidias_runtime(quickstart):
    assert "usage:" in quickstart("up")[0].stderr
    result, calls = quickstart("up", "real", RUNTIME="runc")
    assert result.returncode == 1
    assert "nvidia-ctk runtime configure" in result.stderr
    assert {tuple(each[:2]) for each in calls} == {("docker", "info")}


@pytest.mark.parametrize(
    "info", [" Security Options:\n  rootless", "  security:\n    rootless: true"]
)
def test_up_refuses_a_rootless_engine(quickstart, info):
    result, calls = quickstart("up", "simulated", INFO=info)
    assert "runs rootless" in result.stderr
    assert calls == [["docker", "info"]]


def with_cache(environment):
    return environment | {"XDG_CACHE_HOME": str(downloads.cache_dir().parent)}


def with_kind(environment, *command):
    argv = [sys.executable, "-m", "hack.with_kind", *command]
    return subprocess.run(
        argv,
        env=with_cache(environment),
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_with_kind_uses_the_machines_engine_and_removes_only_its_own_cluster(recorders, tmp_path):
    result = with_kind(recorders, "sh", "-c", "echo $DRA_KIND_CLUSTER $KUBECONFIG; exit 3")

    name, kubeconfig = result.stdout.split()
    assert result.returncode == 3, result.stderr
    assert name != "dra-driver"
    assert not Path(kubeconfig).parent.exists()
    assert f"io.x-k8s.kind.cluster={name}" in (tmp_path / "calls").read_text()


def test_a_terminated_kind_demo_leaves_no_kind_behind_that_makes_nodes(recorders, tmp_path):
    stuck = '"docker ps"*) [ -e ~/pid ] || { echo $$ >~/pid; exec sleep 300; } ;;\nesac'
    (tmp_path / "docker").write_text(RECORDER.replace("esac", stuck))
    argv = [sys.executable, "-m", "hack.with_kind", sys.executable, "-m", "hack.kind_demo"]
    with subprocess.Popen(argv, env=with_cache(recorders), cwd=REPOSITORY) as demo:
        try:
            eventually((tmp_path / "pid").exists, 60)
            child = psutil.Process(int(eventually((tmp_path / "pid").read_text)))
        finally:
            demo.terminate()

    assert demo.returncode == 130
    eventually(lambda: not child.is_running())


@pytest.mark.parametrize("text", ["", "nodes: []", "nodes: [{role: worker}]", "nodes: ["])
def test_with_kind_explains_a_config_that_it_cannot_use(recorders, tmp_path, text):
    (config := tmp_path / "config.yaml").write_text(text)

    result = with_kind(recorders | {"KIND_CONFIG": str(config)}, "true")

    assert re.match("error: (cannot read KIND_CONFIG|.* must list nodes)", result.stderr)
    assert (tmp_path / "calls").read_text() == ""


def test_docker_of_its_own_never_starts_on_the_machine_itself():
    script = REPOSITORY / "hack/with_kind/private-docker"
    result = subprocess.run([script], env={}, capture_output=True, text=True, timeout=30)
    assert "Use: python -m hack.with_kind" in result.stderr


def test_the_node_image_keeps_the_kubelet_from_the_same_sysctls_as_the_local_cluster():
    boot = (REPOSITORY / "hack/with_kind/node/usr/local/bin/boot").read_text()
    stand_ins = re.findall(r"^stand_in (\S+) (\d+)$", boot, re.MULTILINE)
    assert {name: int(value) for name, value in stand_ins} == KUBELET_SYSCTLS


@pytest.mark.root
@pytest.mark.parametrize("has_module", [True, False])
def test_the_mask_tells_nvml_to_make_no_device_nodes(tmp_path, has_module):
    (tmp_path / "dra-driver").write_text('#!/bin/sh\necho "$1"; grep -hrs . /proc/driver; true\n')
    (tmp_path / "dra-driver").chmod(0o755)
    setup = "mount -t tmpfs none /proc/driver; mount -t tmpfs none /dev/shm; "
    if has_module:
        setup += "mkdir /proc/driver/nvidia; "
        setup += r"printf 'ModifyDeviceFiles: 1\nOther: 1\n' >/proc/driver/nvidia/params; "
    command = container("--set=maskNvidiaDriverParams=true")["command"]

    seen = subprocess.check_output(
        ["unshare", "--mount", "sh", "-ec", setup + 'exec "$@"', "sh", *command],
        env={"PATH": f"{tmp_path}:{os.defpath}"},
        text=True,
        timeout=30,
    )
    assert seen == "run\n" + ("ModifyDeviceFiles: 0\nOther: 1\n" if has_module else "")
