"""Scans of the GPUs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.gpus import inventory
from dra_driver.gpus.driver import DriverHung, DriverRoot
from dra_driver.host.view import Host
from hack.simulator import build_driver_root


class CountingLock:
    def __init__(self):
        self.arrivals, self._lock = threading.Semaphore(0), threading.Lock()

    def __enter__(self):
        self.arrivals.release()
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


@pytest.mark.parametrize("hangs", [False, True])
def test_late_callers_share_a_new_scan_unless_the_driver_hung(tmp_path, monkeypatch, hangs):
    simulated = build_driver_root(tmp_path, gpus=2)
    gpus = inventory.Inventory(DriverRoot(Host.detect(), tmp_path))
    gpus._scanning = lock = CountingLock()
    scans, late_callers, read_gpus = [], [], inventory.read_gpus

    def read_slowly(*arguments):
        scans.append(found := read_gpus(*arguments))
        if len(scans) == 1:
            with simulated.edit() as state:
                state.gpus[0].removed = True
            late_callers.extend(pool.submit(gpus.rescan) for _ in range(3))
            assert all(lock.arrivals.acquire(timeout=30) for _ in range(4))
        if hangs:
            raise DriverHung("NVML hung.")
        return found

    monkeypatch.setattr(inventory, "read_gpus", read_slowly)
    with ThreadPoolExecutor(3) as pool:
        gpus.rescan()

    answers = [each.result() for each in late_callers]
    if hangs:
        assert (answers, len(scans)) == ([inventory.Failure("NVML hung.")] * 3, 1)
    else:
        assert ([len(each.gpus) for each in answers], len(scans)) == ([1, 1, 1], 2)


def test_a_removed_gpu_is_not_taken_for_one_that_is_lost(tmp_path):
    simulated = build_driver_root(tmp_path, gpus=2)
    gpus = inventory.Inventory(DriverRoot(Host.detect(), tmp_path))
    assert len(gpus.rescan().gpus) == 2
    with simulated.edit() as state:
        state.gpus[0].removed, state.gpus[1].lost = True, True

    assert f"gpu-{state.gpus[0].minor}" not in gpus.rescan().gpus
