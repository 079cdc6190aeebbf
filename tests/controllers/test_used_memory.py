"""How seldom a claim's used memory is written. tests/cli/kubectl_gpu follows it to `top`."""

from types import SimpleNamespace

import pytest

from dra_driver.controllers import used_memory
from dra_driver.gpus.usage import GpuProcess
from dra_driver.status.gpu_use import Use, use_key
from tests.harness.configs import result
from tests.harness.planning import GPUS, planned, record
from tests.harness.sharing import slice_of

PLAN = planned({"size": "2Gi"}, [result(slice_of("gpu-0", n)) for n in range(2)])


class Node:
    """With a claim of two slices, and a clock of its own."""

    def __init__(self):
        self.gpus, self.faults, self.uses = GPUS, {}, {}
        self.records = {PLAN.claim.uid: record(PLAN)}
        self.gpu_use = SimpleNamespace(unlisted={})
        self.now, self.writes = 0, []
        self.used = used_memory.UsedMemory(self)
        self.used.on_change.append(lambda _: self.writes.append(self.figures()[0]))

    def snapshot(self):
        return self

    def figures(self, written=None):
        return [self.used.of(self, PLAN, device, written) for device in PLAN.devices]

    def measure(self, mib, seconds_later=3600):
        use = Use(PLAN, PLAN.devices[0], None, [GpuProcess(1, mib << 20, True)])
        self.uses, self.now = {use_key(PLAN, use.device): use}, self.now + seconds_later
        self.used.reconcile()


@pytest.fixture
def node(monkeypatch):
    node = Node()
    monkeypatch.setattr(used_memory, "time", SimpleNamespace(monotonic=lambda: node.now))
    return node


def test_only_a_clear_change_is_written_and_a_requests_figures_add_up(node):
    assert node.figures() == ["0", "0"]

    for mib in (0, 1, 200, 1000, 1100, 10_000, 10_900, 9200, 0, 0, 3072):
        node.measure(mib)

    assert node.writes == ["64Mi", "1Gi", "10048Mi", "0", "3Gi"]
    assert node.figures() == ["3Gi", "0"]


def test_a_claim_that_never_settles_is_soon_written_only_every_five_minutes(node):
    node.figures()
    times = []
    node.used.on_change.append(lambda _: times.append(node.now))

    for step in range(1800):
        node.measure(1024 * (1 + step % 3), seconds_later=2)

    assert times[0] == 2
    assert times[1] < 20
    assert 9 <= sum(time > 300 for time in times) <= 12


def test_a_restart_keeps_a_figure_that_is_near_enough(node):
    node.used.of(node, PLAN, PLAN.devices[0], "4Gi")

    node.measure(4000)

    assert (node.writes, node.figures()[0]) == ([], "4Gi")


@pytest.mark.parametrize(
    "change",
    [
        {"uses": None},
        {"gpus": {}},
        {"faults": {"gpu-0": SimpleNamespace(kind="gpu-lost")}},
        {"gpu_use": SimpleNamespace(unlisted={"gpu-0": "Not Supported"})},
    ],
)
def test_what_cannot_be_measured_is_unknown_and_not_0(node, change):
    assert node.figures() == ["0", "0"]

    vars(node).update(change)
    node.used.reconcile()

    assert node.writes == [None]
