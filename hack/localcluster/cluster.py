"""The cluster's life: nodes, images on them, and the Helm release."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hack import downloads
from hack.localcluster import images, sources
from hack.localcluster.handle import Node
from hack.localcluster.options import MPS_PROGRAMS
from hack.localcluster.options import Options as Options
from hack.localcluster.processes import REPOSITORY, ClusterError, wait_until
from hack.localcluster.state import DRIVER_MOUNT, Hardware, State

_MIG_DESTROY_MS = 1000  # about what a real GPU takes
RELEASE = NAMESPACE = "dra-driver"
CHART = REPOSITORY / sources.CHART
PLUGIN_PODS = (f"--namespace={NAMESPACE}", "--selector=app.kubernetes.io/name=dra-driver")
# The workload image also goes by this name, so that the examples run here as they are.
EXAMPLES_IMAGE = "docker.io/library/debian:13-slim"


def helm_values(image: images.Image, options: Options) -> list[str]:
    values = [
        f"image.repository={image.repository}",
        f"image.tag={image.tag}",
        "image.pullPolicy=Never",
        f"nvidiaDriverRoot={DRIVER_MOUNT}",
    ]
    if options.mps == "real":  # without a GPU, NVIDIA's server cannot start
        values.append("mps.preflight=false")
    return [*values, *options.helm_values]


@contextmanager
def step(what: str) -> Iterator[None]:
    print(f"==> {what}", file=sys.stderr, flush=True)
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) >= 1:
        print(f"    {seconds:.0f} s", file=sys.stderr, flush=True)


class Cluster:
    """A handle. The cluster runs on when this process ends, until `down`.

    What concerns one node, such as `exec` or `reboot`, is done on the first.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name = name or os.environ.get("DRA_CLUSTER") or "default"
        if not re.fullmatch(r"\w[\w-]{0,62}", self.name):
            raise ClusterError(f"cluster name {self.name!r}: use letters, digits, - and _")
        self._state = State(downloads.cache_dir() / "clusters" / self.name)
        self._first = Node(self._state)
        self._handles = {self._state: self._first}  # Kept, as each reaps the process it started.

    @property
    def nodes(self) -> list[Node]:
        return [self._handles.setdefault(each, Node(each)) for each in self._state.of_all_nodes()]

    def node(self, name: str) -> Node:
        nodes = {node.name: node for node in self.nodes}
        if name not in nodes:
            has = f"has only {', '.join(nodes)}" if self.is_up() else "is not up"
            raise ClusterError(
                f"there is no node {name!r}: cluster {self.name!r} {has}. "
                "`hack/cluster up --nodes N` starts node1 to nodeN"
            )
        return nodes[name]

    @property
    def driver_root(self) -> Path:
        return self._first.driver_root

    @property
    def log_dir(self) -> Path:
        return self._first.log_dir

    def is_up(self) -> bool:
        return self._first.is_up()

    def node_path(self, path: str | Path) -> Path:
        return self._first.node_path(path)

    def up(self, options: Options | None = None) -> None:
        """Bring the cluster to `options`. Running nodes stay if their hardware matches."""
        # Imported here to keep `hack/cluster exec` quick.
        from hack import simulator

        options = options or Options()
        if os.geteuid() != 0:
            raise ClusterError("the cluster needs root, for namespaces, mounts and cgroups")
        with (
            sources.source_tree(options.plugin_from) as tree,  # first: a bad ref changes nothing
            downloads.locked(f"cluster-{self.name}"),
        ):
            if not self._runs_on(options.hardware):
                with step(f"Starting {_described(options.hardware)}"):
                    self._start(options.hardware)
            for node in self.nodes:
                with node.simulated_driver().edit() as driver_state:
                    driver_state.memory_limits = options.memory_limits
                    driver_state.mps_v3 = options.mps_v3
            with step("Building and loading the workload image"):
                self.load(images.workload_image(simulator.cuda_client()), EXAMPLES_IMAGE)
            if options.plugin:
                with step("Building and loading the plugin image"):
                    image = images.plugin_image(tree)
                    self.load(image)
            with step("Waiting for Kubernetes"):
                for node in self.nodes:
                    node.wait_until_ready()
            if options.plugin:
                with step("Installing the chart and waiting for its GPUs"):
                    self._install(image, tree / sources.CHART, options)
        print("Ready. Try: hack/cluster exec kubectl get resourceslices", file=sys.stderr)

    def down(self) -> None:
        with downloads.locked(f"cluster-{self.name}"):
            self._remove()

    def command(self, *argv: str | Path) -> list[str]:
        return self._first.command(*argv)

    def exec(
        self, *argv: str | Path, input: str | None = None, check: bool = True, timeout: float = 120
    ) -> subprocess.CompletedProcess[str]:
        return self._first.exec(*argv, input=input, check=check, timeout=timeout)

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        return self._first.kubectl(*arguments, input=input)

    def reboot(self, while_off: Callable[[], object] | None = None) -> None:
        self._first.reboot(while_off)

    def stop_service(self, name: str) -> None:
        self._first.stop_service(name)

    def start_service(self, name: str) -> None:
        self._first.start_service(name)

    def restart_kubelet(self) -> None:
        self._first.restart_kubelet()

    def stop_api_server(self) -> None:
        self.stop_service("kube-apiserver")

    def start_api_server(self) -> None:
        self.start_service("kube-apiserver")
        self._first.wait_for_api("/readyz")

    def replace_driver_root(
        self, directory: Path, while_unmounted: Callable[[], object] | None = None
    ) -> None:
        self._first.replace_driver_root(directory, while_unmounted)

    def load(self, image: images.Image, *aliases: str) -> None:
        """Put an image on every node, also under the tag `dev` and under these full names."""
        for node in self.nodes:
            node.load(image, *aliases)

    def helm_upgrade(self, *values: str, config: Path | None = None) -> None:
        """Install the chart of `up` with its values and these, and wait for the rollout."""
        self.exec(
            *("helm", "upgrade", "--install", RELEASE, "--history-max=3"),
            *json.loads(self._state.helm_arguments.read_text()),
            *(f"--namespace={NAMESPACE}", "--create-namespace"),
            *(f"--set={value}" for value in values),
            *([f"--set-file=config={config}"] if config else []),
        )
        self._wait_for_plugin(self._is_rolled_out, "the plugin's pod to be ready")

    def helm_rollback(self) -> None:
        """Go back to the release's previous revision, and wait for the rollout."""
        self.exec("helm", "rollback", RELEASE, f"--namespace={NAMESPACE}")
        self._wait_for_plugin(self._is_rolled_out, "the plugin's pod to be ready")

    def wait_for_gpus(self) -> None:
        """Until each node that has a plugin pod has published devices."""

        def published() -> bool:
            ours = "--field-selector=spec.driver=gpu.nvidia.com"
            slices = (item["spec"] for item in self._first.objects("resourceslices", ours))
            nodes = {spec.get("nodeName") for spec in slices if spec.get("devices")}
            if len(nodes) in (0, len(self.nodes)):
                return bool(nodes)
            pods = self._first.objects("pods", *PLUGIN_PODS)
            return bool(pods) and all(pod["spec"].get("nodeName") in nodes for pod in pods)

        self._wait_for_plugin(published, "the plugin to publish GPUs on each of its nodes")

    def _runs_on(self, hardware: Hardware) -> bool:
        are_up = [node.is_up() for node in self.nodes] == [True] * len(hardware.profiles)
        return are_up and Hardware.read(self._state.hardware) == hardware

    def _start(self, hardware: Hardware) -> None:
        from hack.simulator import build_driver_root

        downloads.program("containerd", containerd=hardware.containerd)  # may fail: before removing
        self._remove()
        for number, profile in enumerate(hardware.profiles, 1):
            state = self._state.of_node(number)
            state.directory.mkdir(mode=0o700, parents=True)
            root, mps = state.first_driver_root, MPS_PROGRAMS[hardware.mps]
            driver = build_driver_root(root, gpus=hardware.gpus, profile=profile, mps=mps)
            with driver.edit() as driver_state:
                driver_state.faults.mig_destroy_delay_ms = _MIG_DESTROY_MS
            state.driver_root.symlink_to(root)
        hardware.write(self._state.hardware)
        for node in self.nodes:
            node.power_on()

    def _remove(self) -> None:
        for node in reversed(self.nodes):
            node.power_off()
        if self._state.directory.exists():
            shutil.rmtree(self._state.directory)

    def _install(self, image: images.Image, chart: Path, options: Options) -> None:
        if chart != CHART:  # later upgrades need it, and the commit's tree is temporary
            shutil.rmtree(self._state.chart, ignore_errors=True)
            chart = shutil.copytree(chart, self._state.chart)
        arguments = [str(chart), *(f"--set={value}" for value in helm_values(image, options))]
        if options.config:
            arguments.append(f"--set-file=config={options.config.resolve()}")
        self._state.helm_arguments.write_text(json.dumps(arguments))
        self.helm_upgrade()
        self.wait_for_gpus()

    def _is_rolled_out(self) -> bool:
        """Whether each node that should has one plugin pod, ready and of the newest template."""
        items = self._first.objects("daemonsets,pods", *PLUGIN_PODS)
        if not items or items[0]["kind"] != "DaemonSet":
            return False
        daemon_set, *pods = items
        generation, status = daemon_set["metadata"]["generation"], daemon_set["status"]
        for pod in pods:
            if pod["metadata"]["labels"]["pod-template-generation"] == str(generation):
                _fail_if_hopeless(pod)
        counts = {len(pods), status.get("updatedNumberScheduled"), status.get("numberReady")}
        wanted = status.get("desiredNumberScheduled") or 1
        return status.get("observedGeneration") == generation and counts == {wanted}

    def _wait_for_plugin(self, condition: Callable[[], bool], what: str) -> None:
        try:
            wait_until(condition, what)
        except ClusterError as error:
            events = ("events", f"--namespace={NAMESPACE}", "--types=Warning")
            logs = ("logs", *PLUGIN_PODS, "--tail=40")
            report = [self.exec("kubectl", *what, check=False).stdout for what in (events, logs)]
            raise ClusterError(
                f"{error}\n--- warnings\n{report[0]}--- the plugin's log\n{report[1]}"
                "The cluster is left up for a closer look; `hack/cluster down` removes it."
            ) from None


def _described(hardware: Hardware) -> str:
    count, models = len(hardware.profiles), ", ".join(dict.fromkeys(hardware.profiles))
    nodes, each = ("a node", "") if count == 1 else (f"{count} nodes", " each")
    model = "" if models == Options.gpu_model else f" ({models})"
    return f"{nodes}: {hardware.gpus} simulated GPUs{each}{model}, {hardware.mps} MPS"


def _fail_if_hopeless(pod: dict[str, Any]) -> None:
    for container in pod["status"].get("containerStatuses", ()):
        reason = container["state"].get("waiting", {}).get("reason")
        was_killed = container["lastState"].get("terminated", {}).get("exitCode", 0) > 128
        if reason in ("CrashLoopBackOff", "ErrImageNeverPull") and not was_killed:
            raise ClusterError(f"the plugin's pod is in {reason}")
