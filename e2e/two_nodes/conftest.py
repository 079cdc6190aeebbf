from pathlib import Path

import psutil
import pytest

from e2e.harness.clusters import is_kept, running_cluster
from e2e.harness.plugin import Plugin
from e2e.harness.waiting import eventually
from hack import isolate
from hack.localcluster import Options

# The controller also runs through the drain, the upgrade and the reboot, where it must do no harm.
CONTROLLER = "enabled=true", "preemption=true", "healAfterSeconds=1"
OPTIONS = Options(
    gpu_model="a100,h100",
    gpus=2,
    config=Path(__file__).with_name("config.yaml"),
    helm_values=(
        *(f"controller.{each}" for each in CONTROLLER),
        r"controller.nodeSelector.kubernetes\.io/hostname=node1",
    ),
)
# By the value of the label `gpus`. NVML's index 0 is gpu-1.
IS_PUBLISHED = {
    None: lambda names: names == {"gpu-0", "gpu-1"},
    "halved": lambda names: len(names) == 3 and "gpu-1" not in names,
    "excluded": lambda names: not names,
}


@pytest.fixture(scope="package")
def cluster():
    """Once it is down, no process, cgroup or file of either node may be left."""
    with running_cluster(OPTIONS) as cluster:
        yield cluster
        inits = [psutil.Process(int(node.node_path("/").parent.name)) for node in cluster.nodes]
        processes = [each for init in inits for each in (init, *init.children(recursive=True))]
        paths = [each.current for init in inits for each in isolate.hierarchies(init.pid)]
        paths += [node.log_dir for node in cluster.nodes]
    if not is_kept():
        assert [each for each in processes if each.is_running()] == []
        assert [each for each in paths if each.exists()] == []


@pytest.fixture
def plugins(cluster):
    """By the name of their node."""
    return {node.name: Plugin(cluster, node) for node in cluster.nodes}


@pytest.fixture
def label(cluster, plugins):
    """Sets the nodes' label `gpus`, and waits for their slices. It is removed after the test.

    Ask for this fixture before `namespace`: a GPU keeps its profile until its pods have gone.
    """

    def label(value, *nodes):
        cluster.kubectl(
            "label", "node", *nodes, "--overwrite", f"gpus={value}" if value else "gpus-"
        )
        eventually(
            lambda: all(IS_PUBLISHED[value](plugins[node].devices().keys()) for node in nodes),
            f"the slices of {' and '.join(nodes)} to follow the label gpus={value}",
        )

    yield label
    label(None, *plugins)
