"""A pooled client that is killed with work in flight breaks its server."""

import os
import signal
from types import SimpleNamespace

from dra_driver.mps import clients, control
from tests.harness.container import is_evicted
from tests.harness.sharing import configure, node_config, slice_of
from tests.harness.waiting import eventually

STOPPED = "Stopped a deleted pod's MPS clients"


def pool_with(rig, pods):
    configure(rig, node_config({"size": "2Gi", "mode": "Pooled"}))
    rig.start("--budgets-mode=Enforce")
    claims = [rig.prepared(slice_of("gpu-0", n)) for n in range(pods)]
    return [rig.pod(main=claim).wait_until_seen() for claim in claims]


def test_a_deleted_pods_work_is_stopped_only_at_the_end_of_its_grace_period(make_rig):
    rig = make_rig(gpus=2)
    patient, hurried, forced, neighbour = pods = pool_with(rig, 4)
    running = {pod: pod.hold(100, "--busy", "--linger") for pod in pods}

    for pod, seconds in ((patient, 3600), (hurried, 3600), (hurried, 2), (forced, 0)):
        pod.delete(seconds)

    eventually(lambda: len(rig.plugin.log(STOPPED)) == 2)
    stopped = {pid for line in rig.plugin.log(STOPPED) for pid in line["pids"]}
    assert stopped == {running[hurried].pid, running[forced].pid}
    for pod in (hurried, forced):
        running[pod].kill()
        running[pod].wait(15)
    assert neighbour.hold(100).poll() is None


def test_a_pod_that_is_gone_before_the_plugin_looks_has_its_work_stopped(make_rig):
    rig = make_rig(gpus=2)
    unseen, shortened, _ = pods = pool_with(rig, 3)
    pids = [pod.hold(100, "--busy", "--linger").pid for pod in pods]
    shortened.delete(3600)
    eventually(lambda: '"grace_seconds":3600' in (rig.state / "pods.json").read_text())

    os.kill(rig.plugin.process.pid, signal.SIGSTOP)  # So that it gets all events at once.
    unseen.delete(0)
    shortened.delete(0)
    os.kill(rig.plugin.process.pid, signal.SIGCONT)

    eventually(lambda: len(rig.plugin.log(STOPPED)) == 2)
    assert {pid for line in rig.plugin.log(STOPPED) for pid in line["pids"]} == set(pids[:2])


def test_a_request_to_stop_a_client_is_sent_again_if_the_daemon_drops_it(monkeypatch):
    """It does while it serves another, such as the request for another pod."""
    replies = [[], ["0", "100.0"]]
    monkeypatch.setattr(control, "send", lambda *_: replies.pop(0))

    assert clients.terminate(SimpleNamespace(is_v3=lambda: False), [7], {7: 5}, 5) == {7}


def test_evicting_a_busy_client_leaves_the_pool_working(make_rig):
    pod, neighbour = pool_with(make_rig(gpus=2), 2)
    kept = [pod.hold(1500, "--busy"), neighbour.hold(1000, "--busy")]

    assert is_evicted(pod.start(1500, "--busy", "--linger"))

    assert [each.poll() for each in (neighbour.hold(1000), *kept)] == [None] * 3
