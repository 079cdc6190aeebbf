"""What hack/cluster does without a node. The end-to-end tests use it with one."""

import os
import subprocess

import pytest

from hack.localcluster import Cluster, ClusterError, Options
from hack.localcluster.__main__ import main, parse
from hack.localcluster.processes import REPOSITORY


@pytest.fixture
def cluster(tmp_path):
    def call(*arguments, name="absent"):
        return subprocess.run(
            [REPOSITORY / "hack/cluster", *arguments],
            cwd=tmp_path,
            env={**os.environ, "DRA_CLUSTER": name, "XDG_CACHE_HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )

    return call


def test_down_is_fine_when_nothing_is_up(cluster):
    result = cluster("down")
    assert (result.returncode, result.stderr) == (0, "")


def test_down_spares_a_process_that_took_over_the_nodes_pid(cluster, tmp_path):
    state = tmp_path / "dra-driver/clusters/absent"
    state.mkdir(parents=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (state / "pid").write_text(str(bystander.pid))
        assert cluster("down").returncode == 0
        assert bystander.poll() is None
    assert not state.exists()


def test_exec_without_a_cluster_says_how_to_start_one(cluster):
    result = cluster("exec", "true")
    assert result.returncode == 1
    assert "run `hack/cluster up`" in result.stderr


def test_exec_on_another_node_says_how_to_start_it(cluster):
    result = cluster("exec", "--node", "node2", "true")
    assert result.returncode == 1
    assert "is not up. `hack/cluster up --nodes N`" in result.stderr


def test_a_name_cannot_point_outside_the_clusters_directory(cluster):
    result = cluster("down", name="..")
    assert result.returncode == 1
    assert "use letters, digits" in result.stderr


@pytest.mark.root
def test_a_bad_ref_is_refused_before_the_node_is_touched(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk = tmp_path / "dra-driver/clusters/stopped/lib"
    disk.mkdir(parents=True)

    with pytest.raises(ClusterError, match="'no-such-ref'"):
        Cluster("stopped").up(Options(plugin_from="no-such-ref"))

    assert disk.exists()


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"gpus": 0}, "choose 1 to"),
        ({"mps": "550"}, "choose simulated or real"),
        ({"helm_values": ("logFormat",)}, "write logFormat=VALUE"),
        ({"plugin_from": "main", "plugin": False}, "choose one"),
        ({"gpu_model": "b200"}, "choose from a100, .*h100, .*t4, v100, p4"),
        ({"gpu_model": "a100,"}, "has ''; choose from"),
        ({"gpu_model": "h100,t4", "mig": True}, "the t4 has no MIG; choose from a100, h100, a30"),
        ({"gpu_model": "h100,t4", "nodes": 3}, "one model for all nodes, or one for each"),
        ({"gpu_model": "h100,t4", "nodes": 1}, "one model for all nodes, or one for each"),
        ({"nodes": 0}, "choose 1 to"),
        ({"nodes": 9}, "choose 1 to"),
        ({"containerd": "3"}, "choose 1 or 2"),
    ],
)
def test_bad_options_name_the_fix(options, fix):
    with pytest.raises(ClusterError, match=fix):
        Options(**options)


@pytest.mark.parametrize(
    ("flags", "profiles"),
    [
        ("", ["a100"]),
        ("--nodes 3 --gpu-model t4", ["t4", "t4", "t4"]),
        ("--gpu-model v100,P4", ["v100", "p4"]),
        ("--gpu-model a100,h100 --nodes 2 --mig", ["a100-mig", "h100-mig"]),
        ("--gpu-model h100-mig,t4", ["h100-mig", "t4"]),
    ],
)
def test_each_node_gets_its_model(monkeypatch, flags, profiles):
    asked = []
    monkeypatch.setattr(Cluster, "up", lambda _, options: asked.append(options.hardware.profiles))

    main(parse(["up", *flags.split()]))

    assert asked == [profiles]


def test_the_environment_chooses_containerd_unless_the_caller_does(monkeypatch):
    monkeypatch.setenv("DRA_CONTAINERD", "2")

    assert Options().containerd == parse(["up"]).containerd == "2"
    assert parse(["up", "--containerd", "1"]).containerd == "1"
