"""A machine with real or simulated GPUs, a plugin, claims and CUDA clients. It has no cluster."""

import json
import multiprocessing
import os
import select
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from dra_driver.host.cgroups import Cgroup
from dra_driver.host.view import Host
from dra_driver.plan.allocation import ClaimRef
from tests.hardware import plugin
from tests.harness import configs

# Without persistence mode, a real GPU takes seconds to come up.
PATIENCE = 60
OUT_OF_MEMORY = 2
_HERE = Path(__file__).parent


class CudaError(Exception):
    """With the function's name and its result."""


class Client:
    def __init__(self, job, environment):
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", _HERE / "cuda_client.py", json.dumps(job)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, method, argument):
        print(json.dumps([method, argument]), file=self.process.stdin, flush=True)

    def has_replied(self, timeout=0):
        return bool(select.select([self.process.stdout], [], [], timeout)[0])

    def reply(self):
        assert self.has_replied(PATIENCE), "the CUDA call hangs"
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise CudaError(*reply["error"])
        return reply["result"]

    def can_allocate(self, mib):
        """On top of what it has allocated before."""
        self.send("allocate", mib)
        try:
            self.reply()
        except CudaError as error:
            if error.args[1] != OUT_OF_MEMORY:
                raise
            return False
        return True

    def stop(self):
        self.process.stdin.close()  # It exits at the end of its input.
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait(PATIENCE)
        self.process.stdout.close()


class Machine:
    def __init__(self, directory, driver_root, allowed, variables):
        self.allowed = allowed
        """Which of plugin.CHANGES."""
        self._directory, self._claims, self._clients = directory, [], []
        self._cgroup = Cgroup.on(Host.detect(), Path(f"dra-hardware-{directory.name}"))
        self._environment = {
            "NODE_NAME": "node1",
            "NVIDIA_DRIVER_ROOT": str(driver_root),
            "DRIVER_SEARCH_PATH": os.environ.get("DRIVER_SEARCH_PATH", ""),
            "CDI_ROOT": str(directory / "cdi"),
            "KUBELET_PLUGINS_DIRECTORY_PATH": str(directory / "plugins"),
            "MPS_CGROUP_PARENT": str(self._cgroup.path),
            "CONSUMABLE_SHARES": "memory",
            **variables,
        }
        self._start_plugin()

    def ask(self, function, *arguments):
        """Calls a function of the module `plugin` in the plugin's process."""
        self._connection.send((function, arguments))
        assert self._connection.poll(PATIENCE), f"{function.__name__} hangs"
        if isinstance(reply := self._connection.recv(), Exception):
            raise reply
        return reply

    @contextmanager
    def configured(self, config, **variables):
        """For a test that needs other settings. Its claims end with it."""
        (path := self._directory / "config.json").write_text(json.dumps(config))
        before = self._environment
        self._environment = before | variables | {"CONFIG_FILE": str(path)}
        self.restart_plugin()
        try:
            yield
        finally:
            self.clear()
            self._environment = before
            self.restart_plugin()

    def restart_plugin(self):
        self._stop_plugin()
        self._start_plugin()

    def prepared(self, results, *config):
        claim = ClaimRef("tests", f"claim{len(self._claims)}", str(uuid.uuid4()))
        allocation = {"results": results, "config": list(map(configs.entry, config))}
        (self._directory / claim.uid).write_text(json.dumps(allocation))
        self._claims.append(claim)
        self.ask(plugin.prepare, claim)
        return claim

    def spec(self, claim):
        path = self._directory / f"cdi/k8s.gpu.nvidia.com-claim_{claim.uid}.json"
        return json.loads(path.read_text())

    def starting_client(self, claim, *, device=0, uid=0, cgroup=None, **variables):
        """Its reply describes the device. With no claim it has no way to MPS."""
        edits = self.spec(claim)["devices"][0]["containerEdits"] if claim else {}
        libcuda = self.ask(plugin.libcuda)
        environment = dict(each.split("=", 1) for each in edits.get("env", [])) | variables
        environment["LD_LIBRARY_PATH"] = os.path.dirname(libcuda)
        job = {"libcuda": libcuda, "mounts": edits.get("mounts", []), "uid": uid}
        self._clients.append(client := Client(job, environment))
        for file in cgroup.create() if cgroup else ():
            file.write_text(str(client.process.pid))
        client.send("start", device)
        return client

    def client(self, claim, **options):
        """A process that has a context when this returns."""
        client = self.starting_client(claim, **options)
        client.device = client.reply()
        return client

    def clear(self):
        for client in self._clients:  # All at once: there may be dozens.
            client.process.stdin.close()
        while self._clients:
            self._clients.pop().stop()
        if self._plugin.poll() is not None:
            self.restart_plugin()
        while self._claims:
            self.ask(plugin.unprepare, self._claims.pop())

    def close(self):
        self._stop_plugin()
        assert self._cgroup.destroy(10)

    def _start_plugin(self):
        self._connection, theirs = multiprocessing.Pipe()
        arguments = map(str, (theirs.fileno(), self._directory, *self.allowed))
        with theirs:
            self._plugin = subprocess.Popen(
                [sys.executable, "-m", plugin.__name__, *arguments],
                cwd=_HERE.parents[1],
                env=self._environment,
                pass_fds=[theirs.fileno()],
            )

    def _stop_plugin(self):
        self._plugin.kill()
        self._plugin.wait(PATIENCE)
        self._connection.close()
