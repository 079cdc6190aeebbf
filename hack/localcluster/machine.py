"""A node as seen from outside: power it on and off, run commands on it, stop its services."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from hack import downloads
from hack.downloads.programs import PROGRAMS
from hack.localcluster import network
from hack.localcluster.control_plane import kubeconfig
from hack.localcluster.images import DEFAULT_PATH
from hack.localcluster.processes import REPOSITORY, ClusterError, tail, wait_until
from hack.localcluster.state import Hardware, State

SERVICES = ("containerd", "kubelet")
CONTROL_PLANE = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")


class Machine:
    def __init__(self, state: State) -> None:
        self._state = state
        self._console = state.logs / "console.log"
        self._child: subprocess.Popen[bytes] | None = None
        self._last_init: psutil.Process | None = None

    def power_on(self) -> None:
        """Return once commands can run on the node, which is before Kubernetes is ready."""
        state = self._state
        if self.is_on():
            return
        for directory in (state.this_boot, state.bin):
            shutil.rmtree(directory, ignore_errors=True)
        for directory in (state.this_boot, state.bin, state.logs, state.var_lib):
            directory.mkdir(exist_ok=True)
        containerd = Hardware.read(state.hardware).containerd
        for name in PROGRAMS:
            (state.bin / name).symlink_to(downloads.program(name, containerd=containerd))
        (state.bin / "kubectl-gpu").symlink_to(Path(sys.executable).with_name("kubectl-gpu"))
        downloads.cni_plugins()  # the node cannot download
        python = (sys.executable, "-m")
        boot = (*python, "hack.localcluster.node", str(state.number), str(state.directory))
        with self._console.open("wb") as console:
            self._child = subprocess.Popen(
                [*python, "hack.isolate", *boot],
                cwd=REPOSITORY,
                env={
                    "PATH": f"{state.bin}:{DEFAULT_PATH}",
                    "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache",
                },
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        state.pid.write_text(str(self._child.pid))
        self.wait_for_service("containerd")
        self._plug_in()

    def wait_for_service(self, name: str, socket: Path | None = None) -> None:
        """Until it runs and, if it has a socket, has made that."""
        what = f"{name} on {self._state.name}; see {self._state.logs}"
        wait_until(lambda: self._is_running(name), what)
        if socket:
            path = self.root() / socket.relative_to("/")
            wait_until(lambda: self._is_running(name) and path.exists(), what)

    def power_off(self) -> None:
        """Kill every process at once, and wait until the mounts and cgroups are gone too."""
        if holder := self._holder():
            with suppress(psutil.NoSuchProcess):
                (self._init() or holder).kill()
            wait_until(lambda: not self._holder(), f"the node to stop; see {self._console}")
        if self._child:
            self._child.wait(timeout=30)

    def is_on(self) -> bool:
        return self._init() is not None

    @contextmanager
    def booting(self) -> Iterator[None]:
        """A boot that fails kills the commands on the node, and only its console says why."""
        try:
            yield
        except ClusterError:
            if self._child:
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(timeout=5)
                    raise self._not_running() from None
            raise

    def root(self) -> Path:
        return Path(f"/proc/{self._init_pid()}/root")

    def command(self, *argv: str | Path) -> list[str]:
        state = self._state
        environment = {
            "PATH": f"{state.bin}:{DEFAULT_PATH}",
            "KUBECONFIG": kubeconfig(state.control_plane, "admin"),
            "KUBECACHEDIR": state.directory / "kubectl",
            "HELM_CACHE_HOME": state.directory / "helm",
            "HELM_CONFIG_HOME": state.directory / "helm",
            "NO_PROXY": "*",
        }
        return [
            *("nsenter", f"--target={self._init_pid()}"),
            *("--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup"),
            *("setpriv", "--pdeathsig=KILL"),  # nsenter forks, and passes no signal on
            *("env", "--default-signal=PIPE,XFSZ", f"--chdir={Path.cwd()}"),
            *(f"{name}={value}" for name, value in environment.items()),
            *map(str, argv),
        ]

    def set_service(self, name: str, *, running: bool) -> None:
        services = (*SERVICES, *(CONTROL_PLANE if self._state.is_first else ()))
        if name not in services:
            raise ClusterError(
                f"{self._state.name} has no service {name!r}; it has {', '.join(services)}"
            )
        if running:
            self._state.stop_request(name).unlink(missing_ok=True)
        else:
            self._state.stop_request(name).touch()
        change = "start" if running else "stop"
        wait_until(lambda: self._is_running(name) == running, f"{name} to {change}")

    def _plug_in(self) -> None:
        """Join this node to the first or, if it is the first, join those that are on to it."""
        first, *others = map(Machine, self._state.of_all_nodes())
        for other in others if self._state.is_first else [self]:
            if first.is_on() and other.is_on():
                network.plug_in(other._state.name, other._init_pid(), first._init_pid())

    def _is_running(self, service: str) -> bool:
        # A process that we have just started may not show its arguments yet.
        if not ((self._child and self._child.poll() is None) or self._holder()):
            raise self._not_running()
        return self._state.running_mark(service).exists()

    def _holder(self) -> psutil.Process | None:
        """The hack.isolate process, unless its PID now belongs to something else."""
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            process = psutil.Process(int(self._state.pid.read_text()))
            if process.cmdline()[-1:] == [str(self._state.directory)]:
                return process
        return None

    def _init(self) -> psutil.Process | None:
        """Remembered, as finding it takes a look at every process of the machine."""
        with suppress(OSError):  # A process that has exited has no root.
            if self._last_init and self._last_init.is_running():
                os.readlink(f"/proc/{self._last_init.pid}/root")
                return self._last_init
        self._last_init = self._find_init()
        return self._last_init

    def _find_init(self) -> psutil.Process | None:
        if holder := self._holder():
            with suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
                inside = os.readlink(f"/proc/{holder.pid}/ns/pid_for_children")
                for child in holder.children():
                    if os.readlink(f"/proc/{child.pid}/ns/pid") == inside:
                        return child
        return None

    def _init_pid(self) -> int:
        if init := self._init():
            return init.pid
        raise self._not_running()

    def _not_running(self) -> ClusterError:
        what = f"cluster {self._state.cluster.name!r}"
        if not self._state.is_first:
            what = f"{self._state.name} of {what}"
        message = f"{what} is not up: run `hack/cluster up` as root"
        if self._console.exists() and self._console.stat().st_size:
            message += "\n" + tail(self._console, 30)
        return ClusterError(message)
