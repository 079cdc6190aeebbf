"""When the healer acts. tests/scheduling/test_stranded.py has whom it picks."""

from types import SimpleNamespace

from dra_driver.concurrency import waiting
from dra_driver.controllers import healer
from tests.harness.clusters import DRIVER, World


def test_evictions_wait_for_the_delay_keep_to_the_rate_and_spare_a_pod_that_recovers(monkeypatch):
    world, evicted = World(), {}
    for name in "abcdef":
        world.running(name, "node", (0, 0))
        ready = {"type": "Ready", "status": "False", "reason": "DeviceMissing"}
        entry = {"driver": DRIVER, "pool": "node", "device": "gpu-0", "conditions": [ready]}
        world.claims[name]["status"]["devices"] = [entry]

    def sleep(seconds):
        clock.now += seconds
        world.claims["d"]["status"]["devices"] = []

    clock = SimpleNamespace(now=100, monotonic=lambda: clock.now, sleep=sleep)
    for module in (healer, waiting):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(healer, "evict", lambda _, pod: evicted.setdefault(pod.uid, clock.now))
    watch, deaf = SimpleNamespace(current=world.cluster), lambda *_: None
    events, queue = SimpleNamespace(warn_about=deaf), SimpleNamespace(add=deaf)
    heals = healer.Healer(None, watch, events, queue, after_seconds=30, per_minute=6)

    for clock.now in (100, 129, 130):
        heals.find()
        for uid in heals.pods():
            heals.heal(uid)

    assert evicted == {"a": 130, "b": 130, "c": 130, "e": 150, "f": 160}
