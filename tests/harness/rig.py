"""One node for integration tests: real mounts, cgroups and gRPC around a simulated driver."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from dra_driver.host.cgroups import Cgroup
from dra_driver.host.syscalls import detach
from dra_driver.host.view import Host
from hack.simulator import ComputeMode, build_driver_root
from tests.harness import configs
from tests.harness.container import Container
from tests.harness.forked import ForkedPlugin
from tests.harness.plugin import Plugin
from tests.harness.pod import Pod


class Rig:
    def __init__(
        self, api, gpus=4, kubelet_version="v1.34.3", plugin=ForkedPlugin, **driver_options
    ):
        self.api = api
        self._plugin_class = plugin
        self.name = api.new_node(kubelet_version)
        self.directory = Path(tempfile.mkdtemp(dir="/run"))
        self.directory.chmod(0o755)
        self.driver = build_driver_root(self.directory / "driver", gpus=gpus, **driver_options)
        self.cdi = self.directory / "cdi"
        self.cgroup = Cgroup.on(Host.detect(), Path(f"mps-{self.name}"))
        self.environment = {
            "NODE_NAME": self.name,
            "KUBECONFIG": str(api.server.kubeconfig),
            "NVIDIA_DRIVER_ROOT": str(self.driver.root),
            "CDI_ROOT": str(self.cdi),
            "KUBELET_REGISTRAR_DIRECTORY_PATH": str(self.directory / "registry"),
            "KUBELET_PLUGINS_DIRECTORY_PATH": str(self.directory / "plugins"),
            "MPS_CGROUP_PARENT": str(self.cgroup.path),
            # NVIDIA's server cannot start without a GPU.
            "MPS_PREFLIGHT": str(driver_options.get("mps", "simulated") == "simulated"),
        }
        self.plugins, self.claims, self.workloads, self.pods = [], [], [], []

    @property
    def state(self):
        return Path(self.environment["KUBELET_PLUGINS_DIRECTORY_PATH"]) / "gpu.nvidia.com"

    @property
    def plugin(self):
        return self.plugins[-1]

    def start(self, *flags, **options):
        """With a `wrapper` or a `umask`, the plugin is always the installed program."""
        plugin_class = Plugin if options else self._plugin_class
        self.plugins.append(plugin_class(self.environment, self.directory, flags, **options))
        return self.plugin

    def restart(self, *flags):
        self.plugin.kill()
        return self.start(*flags)

    def power_off(self):
        """Only the disk survives."""
        self.plugin.kill()
        self.wipe()
        self.driver.clear_memory_limits()
        self.driver.reload(keep_preset=True)
        with self.driver.edit() as state:
            for gpu in state.gpus:
                gpu.compute_mode, gpu.time_slice = ComputeMode.DEFAULT, 0

    def instances(self):
        """Every GPU instance, under the name of its MIG device."""
        return {
            f"gpu-{gpu.minor}-mig-{name}-{each.profile_id}-{each.start}"
            for gpu in self.driver.gpus
            for each in self.driver.gpu_instances(gpu.minor)
            for name in [each.profile.replace(".", "").replace("+", "-")]
        }

    def record_file(self, claim):
        return self.state / f"claims/{claim.uid}.json"

    def claim(self, devices, *config):
        """`devices` is a name, or a list of names or results. A config may be bare parameters."""
        results = [
            (configs.result(each) if isinstance(each, str) else each) | {"pool": self.name}
            for each in ([devices] if isinstance(devices, str) else devices)
        ]
        entries = [each if "opaque" in each else configs.entry(each) for each in config]
        self.claims.append(self.api.new_claim(results, entries))
        return self.claims[-1]

    def prepared(self, devices, *config):
        claim = self.claim(devices, *config)
        self.plugin.prepare(claim)
        return claim

    def spec(self, claim):
        return json.loads((self.cdi / f"k8s.gpu.nvidia.com-claim_{claim.uid}.json").read_text())

    def container(self, claim, device=0, uid=0):
        return Container(self, self.spec(claim)["devices"][device]["containerEdits"], uid)

    def pod(self, **containers):
        self.pods.append(Pod(self, containers))
        return self.pods[-1]

    def gpu(self, name):
        return self.driver.gpu_by_minor(int(name.split("-")[1]))

    def set_faults(self, **faults):
        with self.driver.edit() as state:
            for name, value in faults.items():
                setattr(state.faults, name, value)

    def edit_gpu(self, name, **fields):
        uuid = self.gpu(name).uuid
        with self.driver.edit() as state:
            for field, value in fields.items():
                setattr(next(gpu for gpu in state.gpus if gpu.uuid == uuid), field, value)

    def cgroup_names(self):
        """Of the daemons' cgroups, in any hierarchy."""
        parents = (each.mount_point / self.cgroup.path for each in self.cgroup.hierarchies)
        return {child.name for parent in parents for child in parent.glob("*") if child.is_dir()}

    def processes(self, claim, program):
        """The claim's live MPS processes. `program` is "control" or "server"."""
        names = [name for name in self.cgroup_names() if name.startswith(claim.uid)]
        found = []
        for pid in sorted(pid for name in names for pid in self.cgroup.child(name).pids()):
            with suppress(psutil.Error):
                if psutil.Process(pid).exe().endswith(f"mps-{program}"):
                    found.append(psutil.Process(pid))
        return found

    def daemon(self, claim):
        found = self.processes(claim, "control")
        assert len(found) == 1, found
        return found[0]

    def mounts(self):
        points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
        return [point for point in points if point.startswith(f"{self.state}/")]

    def leftovers(self):
        """Everything that claims hold on the node."""
        directories = [self.cdi, *(self.state / name for name in ("claims", "daemons", "limits"))]
        return [
            *self.mounts(),
            *(f"cgroup {name}" for name in self.cgroup_names()),
            *(str(path) for directory in directories for path in directory.glob("*")),
        ]

    def changed_gpus(self):
        return [f"gpu-{g.minor}" for g in self.driver.gpus if g.compute_mode or g.time_slice]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            for workload in self.workloads:
                workload.kill()
                workload.communicate(timeout=10)
            if self.claims:
                running = [plugin for plugin in self.plugins if plugin.is_running()]
                plugin = running[-1] if running else self.start()
                for claim in self.claims:
                    plugin.unprepare(claim)
        finally:
            for plugin in self.plugins:
                plugin.kill()
                print(plugin.log_file.read_text()[-6000:])
            leftovers = self.leftovers()
            surprises = [line for plugin in self.plugins for line in plugin.log("unexpectedly")]
            self.wipe()
            self.cgroup.destroy(10)
            for pod in self.pods:
                pod.remove_cgroups()
            shutil.rmtree(self.directory)
        assert not leftovers
        assert not surprises

    def wipe(self):
        """What a power cut does to processes, mounts, cgroups and CDI files."""
        for name in self.cgroup_names():
            assert self.cgroup.child(name).destroy(10)
        for point in reversed(self.mounts()):
            detach(point)
        shutil.rmtree(self.cdi, ignore_errors=True)
