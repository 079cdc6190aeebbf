"""NVML's child process: calls that hang or crash, the Xids meanwhile, and when the child goes."""

import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dra_driver.gpus import compute_mode, nvml
from dra_driver.gpus.driver import DriverRoot, DriverUnavailable
from dra_driver.gpus.inventory import Inventory
from dra_driver.gpus.nvml import client
from dra_driver.host.processes import Process
from dra_driver.host.view import Host
from hack.simulator import build_driver_root
from tests.harness.configs import mps
from tests.harness.hosts import driver_users
from tests.harness.plugin import Refused
from tests.harness.waiting import eventually


class Bench:
    """The client in this process, with two GPUs whose Xids it follows."""

    def __init__(self, directory, children):
        self.simulated, self.children = build_driver_root(directory, gpus=2), children
        self.inventory = Inventory(DriverRoot(Host.detect(), directory))
        hardware = self.inventory.current()
        self.driver, self.gpus = hardware.driver, list(hardware.gpus.values())
        nvml.follow_xids_of(gpu.uuid for gpu in self.gpus)
        self.mode(0)
        assert self.has_event()
        children.xid_socket().settimeout(30)
        self.xids = nvml.xids()

    def mode(self, number):
        return compute_mode.read(self.driver, self.gpus[number])

    def edit(self, number, **fields):
        with self.simulated.edit() as state:
            gpu = next(each for each in state.gpus if each.uuid == self.gpus[number].uuid)
            for name, value in fields.items():
                setattr(gpu if hasattr(gpu, name) else state.faults, name, value)

    def hang_a_call(self):
        self.edit(0, compute_mode_hangs=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(client, "_TIMEOUT", 0.5)
            with pytest.raises(DriverUnavailable, match="compute mode of gpu-0 within"):
                self.mode(0)

    def has_event(self, timeout=30):
        """Such as the one that says that a child has begun to follow Xids."""
        return select.select([self.children.xid_socket()], [], [], timeout)[0]

    def is_replacing(self):
        return self.children._replacing.locked()

    def raise_xid(self, number, xid):
        self.simulated.raise_xid(self.gpus[number].uuid, xid)

    def hears(self, number, xid):
        """Two event sets may overlap, so an earlier Xid may come again first."""
        return nvml.Xid(xid, self.gpus[number].uuid, None) in self.xids


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_children", children := client._Children())
    yield Bench(tmp_path, children)
    eventually(lambda: not children._replacing.locked())
    for each in children.alive:
        subprocess.Popen.kill(each.process)
        each.process.wait()


@pytest.mark.root
def test_one_child_answers_every_call_and_every_scan(bench):
    before = nvml.pids()

    with ThreadPoolExecutor(64) as pool:
        assert set(pool.map(bench.mode, [0, 1] * 200)) == {compute_mode.DEFAULT}
    bench.inventory.rescan()

    assert nvml.pids() == before == driver_users(bench.simulated)


def test_a_hung_call_costs_the_child_and_no_thread_descriptor_or_xid(bench):
    (hung,), me = nvml.pids(), psutil.Process()
    threads, descriptors = threading.active_count(), me.num_fds()

    bench.hang_a_call()
    raised = []
    while bench.is_replacing() and len(raised) < 60:
        raised.append(1000 + len(raised))
        bench.raise_xid(1, raised[-1])
        assert bench.hears(1, raised[-1])

    eventually(lambda: not psutil.pid_exists(hung))
    bench.raise_xid(0, 119)
    assert bench.hears(0, 119)
    assert (bench.mode(1), len(nvml.pids())) == (compute_mode.DEFAULT, 1)
    eventually(lambda: threading.active_count() <= threads and me.num_fds() <= descriptors)


def test_a_child_that_dies_long_after_its_kill_is_reaped(bench, monkeypatch):
    monkeypatch.setattr(client.child, "EXIT_TIMEOUT", 0)
    slow = psutil.Process(*nvml.pids())
    bench.children.current(bench.driver).process.kill = lambda: None
    slow.suspend()
    bench.hang_a_call()
    eventually(lambda: not bench.is_replacing())

    slow.kill()

    eventually(lambda: bench.mode(1) == compute_mode.DEFAULT and not slow.is_running())


def test_a_call_that_waits_in_a_child_that_is_replaced_is_answered_by_the_next(bench):
    (frozen,) = nvml.pids()
    psutil.Process(frozen).suspend()

    with ThreadPoolExecutor() as pool:
        descriptors = psutil.Process().num_fds()
        bystander = pool.submit(bench.mode, 1)
        eventually(lambda: psutil.Process().num_fds() > descriptors)
        bench.hang_a_call()
        assert bystander.result() == compute_mode.DEFAULT
    eventually(lambda: not psutil.pid_exists(frozen))


def test_a_hung_child_serves_the_other_gpus_while_nvml_cannot_start_again(bench, monkeypatch):
    monkeypatch.setattr(client, "_START_TIMEOUT", 1)
    before = nvml.pids()
    bench.edit(0, nvml_start_hangs=True)

    bench.hang_a_call()
    assert bench.mode(1) == compute_mode.DEFAULT
    eventually(lambda: not bench.is_replacing())

    bench.raise_xid(0, 119)
    assert (bench.mode(1), bench.hears(0, 119), nvml.pids()) == (compute_mode.DEFAULT, True, before)


def test_children_that_survive_sigkill_do_not_pile_up(bench, monkeypatch):
    monkeypatch.setattr(client.child, "EXIT_TIMEOUT", 0)
    for _ in range(client._MAX_CHILDREN + 1):
        stuck = bench.children.current(bench.driver).process
        stuck.kill = lambda: None
        stuck.send_signal(signal.SIGSTOP)
        bench.hang_a_call()
        eventually(lambda: not bench.is_replacing())
    assert len(nvml.pids()) == client._MAX_CHILDREN

    nvml.restart()
    with pytest.raises(DriverUnavailable, match="4 NVML processes are stuck"):
        bench.mode(1)

    psutil.Process(min(nvml.pids())).kill()
    eventually(lambda: len(nvml.pids()) < client._MAX_CHILDREN)
    assert bench.mode(1) == compute_mode.DEFAULT


def test_a_start_that_hangs_is_given_up_at_the_timeout_of_a_scan(bench, monkeypatch):
    monkeypatch.setattr(client, "_START_TIMEOUT", 0.5)
    bench.edit(0, nvml_start_hangs=True)
    nvml.restart()

    assert "could not list the GPUs within" in bench.inventory.rescan().cause
    assert not nvml.pids()


def test_a_call_that_timed_out_changes_nothing_later(bench, monkeypatch):
    bench.edit(0, nvml_start_hangs=True)
    nvml.restart()
    with monkeypatch.context() as patch:
        patch.setattr(client, "_TIMEOUT", 0.1)
        with pytest.raises(DriverUnavailable, match="could not set the compute mode"):
            compute_mode.ensure(bench.driver, bench.gpus[0], compute_mode.EXCLUSIVE_PROCESS)
    starting = nvml.pids()

    bench.edit(0, nvml_start_hangs=False)

    assert bench.mode(1) == compute_mode.DEFAULT
    eventually(lambda: psutil.Process(min(starting)).num_threads() == 3)  # No call is running.
    assert (bench.mode(0), nvml.pids()) == (compute_mode.DEFAULT, starting)


def test_no_xid_is_missed_across_a_rescan_a_restart_or_the_loss_of_another_gpu(bench):
    bench.inventory.rescan()
    bench.raise_xid(0, 1)
    nvml.restart()
    bench.mode(0)
    assert bench.hears(0, 1)
    assert bench.has_event()

    (child,) = map(psutil.Process, nvml.pids())
    child.suspend()  # On a GPU the two happen at once.
    bench.edit(1, lost=True)
    bench.raise_xid(1, 79)
    child.resume()
    assert bench.hears(1, 79)
    for xid in (2, 3, 4):
        bench.raise_xid(0, xid)
        assert bench.hears(0, xid)

    bench.simulated.reset_gpu(1)
    # The GPU is registered again within a wait, and nothing says when.
    eventually(
        lambda: bench.raise_xid(1, 5) or (bench.has_event(1) and next(bench.xids).number == 5)
    )


def test_the_child_exits_by_itself_when_its_library_is_gone(bench):
    (pid,) = nvml.pids()
    bench.simulated.root.rename(bench.simulated.root.with_suffix(".away"))

    eventually(lambda: bench.inventory.rescan() and not psutil.pid_exists(pid))
    with pytest.raises(DriverUnavailable, match="no longer installed"):
        bench.mode(0)


def test_the_plugin_does_not_import_pynvml():
    program = "import sys, dra_driver.cli.run; sys.exit('pynvml' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_plugin_outlives_a_crash_of_nvml_and_its_child_does_not_outlive_it(rig):
    rig.edit_gpu("gpu-0", compute_mode_crashes=True)
    with pytest.raises(Refused, match=r"compute mode of gpu-0: its process crashed \(status -11\)"):
        rig.prepared("gpu-0", mps(50))
    rig.edit_gpu("gpu-0", compute_mode_crashes=False)
    rig.plugin.unprepare(rig.prepared("gpu-1", mps(50)))

    (pid,) = eventually(lambda: driver_users(rig.driver))
    assert psutil.Process(pid).ppid() == rig.plugin.process.pid
    child = Process.open(pid)
    rig.plugin.process.kill()
    assert child.wait(30)
