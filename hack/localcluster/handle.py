"""One node of the cluster, for tests and tools."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hack.localcluster import images, runtime
from hack.localcluster.machine import Machine
from hack.localcluster.processes import ClusterError, run, tail, wait_until
from hack.localcluster.state import DRIVER_MOUNT, State

if TYPE_CHECKING:
    from hack.simulator import SimulatedDriver

_NOT_READY_TAINTS = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


class Node:
    """Get one from `Cluster.nodes` or `Cluster.node`."""

    def __init__(self, state: State) -> None:
        self.name = state.name
        self._state = state
        self._machine = Machine(state)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def driver_root(self) -> Path:
        """The directory that the node has at /run/nvidia/driver."""
        return self._state.driver_root.resolve()

    @property
    def log_dir(self) -> Path:
        return self._state.logs

    def is_up(self) -> bool:
        return self._machine.is_on()

    def node_path(self, path: str | Path) -> Path:
        """A path on the node, as this process can open it until the next reboot."""
        return self._machine.root() / Path(path).relative_to("/")

    def command(self, *argv: str | Path) -> list[str]:
        """A command line that runs `argv` on the node, in the current directory."""
        return self._machine.command(*argv)

    def exec(
        self, *argv: str | Path, input: str | None = None, check: bool = True, timeout: float = 120
    ) -> subprocess.CompletedProcess[str]:
        command = self.command(*argv)
        return run(command, shown=argv, input=input, check=check, timeout=timeout)

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        return self.exec("kubectl", *arguments, input=input).stdout

    def power_on(self) -> None:
        """Return once commands can run on the node. `wait_until_ready` waits for Kubernetes."""
        self._machine.power_on()

    def power_off(self) -> None:
        self._machine.power_off()

    def reboot(self, while_off: Callable[[], object] | None = None) -> None:
        """Cut the power and boot on the same disk. Pods come back some time after this returns."""
        self.power_off()
        self.simulated_driver().clear_memory_limits()
        self.simulated_driver().reload(keep_preset=True)
        if while_off:
            while_off()
        self.power_on()
        self.wait_until_ready()

    def stop_service(self, name: str) -> None:
        self._machine.set_service(name, running=False)

    def start_service(self, name: str) -> None:
        self._machine.set_service(name, running=True)

    def restart_kubelet(self) -> None:
        self.stop_service("kubelet")
        self.start_service("kubelet")
        self.wait_for_api(f"/api/v1/nodes/{self.name}/proxy/healthz")

    def simulated_driver(self) -> "SimulatedDriver":
        """The node's driver root or, if that was replaced by something else, its first."""
        from hack.simulator import SimulatedDriver  # Here, to keep `hack/cluster exec` quick.

        try:
            return SimulatedDriver(self.driver_root)
        except FileNotFoundError:
            return SimulatedDriver(self._state.first_driver_root)

    def replace_driver_root(
        self, directory: Path, while_unmounted: Callable[[], object] | None = None
    ) -> None:
        """Unmount the driver root and mount another, as the GPU Operator does in an upgrade."""
        directory = directory.resolve(strict=True)
        self._state.driver_root.unlink()
        self._state.driver_root.symlink_to(directory)
        # Made private first, or the unmount would spread to the mounts that it was bound from.
        self.exec("mount", "--make-rprivate", DRIVER_MOUNT)
        self.exec("umount", "--lazy", DRIVER_MOUNT)
        try:
            if while_unmounted:
                while_unmounted()
        finally:
            self.exec(
                "mount", "--rbind", "--make-rprivate", "--make-rshared", directory, DRIVER_MOUNT
            )

    def load(self, image: images.Image, *aliases: str) -> None:
        """Put an image on the node, also under the tag `dev` and under these full names."""
        ctr = ("ctr", "--namespace=k8s.io", "images")
        with self._machine.booting():
            # The ctr of containerd 2 does not wait for the socket.
            self._machine.wait_for_service("containerd", socket=runtime.SOCKET)
            if image.name not in self.exec(*ctr, "list", "--quiet").stdout.split():
                # Without --local, containerd 2 unpacks only for its default snapshotter.
                options = ("--local", f"--snapshotter={images.snapshotter()}")
                self.exec(*ctr, "import", *options, image.archive, timeout=300)
            self.exec(*ctr, "tag", "--force", image.name, f"{image.repository}:dev", *aliases)

    def objects(self, *what: str) -> list[dict[str, Any]]:
        """What `kubectl get` lists. Empty while the API server does not answer."""
        result = self.exec("kubectl", "get", *what, "--output=json", check=False)
        return json.loads(result.stdout)["items"] if result.returncode == 0 else []

    def wait_for_api(self, path: str) -> None:
        probe = ("kubectl", "get", "--raw", path)
        wait_until(lambda: self.exec(*probe, check=False).returncode == 0, path)

    def wait_until_ready(self) -> None:
        """Until Kubernetes knows of this boot, and takes pods for the node."""
        boot_id = self._state.boot_id.read_text().strip()

        def takes_pods(node: dict[str, Any]) -> bool:
            conditions = {(item["type"], item["status"]) for item in node["status"]["conditions"]}
            taints = {taint["key"] for taint in node["spec"].get("taints", ())}
            return (
                node["status"]["nodeInfo"]["bootID"] == boot_id
                and ("Ready", "True") in conditions
                and not taints & _NOT_READY_TAINTS
            )

        self._machine.wait_for_service("kubelet")
        try:
            wait_until(
                lambda: any(map(takes_pods, self.objects("nodes"))), f"{self.name} to be ready"
            )
        except ClusterError as error:
            raise ClusterError(f"{error}\n{tail(self.log_dir / 'kubelet.log')}") from None
        self.wait_for_api("/api/v1/namespaces/default/serviceaccounts/default")
