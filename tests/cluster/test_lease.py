"""Leader election, on a real API server and a clock of the test's own."""

from types import SimpleNamespace

from dra_driver.cluster import lease
from dra_driver.cluster.api import Api
from dra_driver.concurrency.waiting import Throttle


def test_one_leads_and_gives_up_before_another_takes_over(api, monkeypatch):
    clock, leaders = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(lease, "time", clock)
    client = Api(str(api.server.kubeconfig), Throttle(0, 0))
    a, b, c = candidates = [lease.Lease(client, "default", "test", name) for name in "abc"]
    for name, each in zip("abc", candidates, strict=True):
        each.on_acquired.append(lambda name=name: leaders.append(name))

    def at(seconds, *trying):
        clock.now = seconds
        for each in trying:
            each.acquire_or_renew()
        return "".join(leaders)

    assert [at(seconds, a, b) for seconds in (0, 9, 18)] == ["a"] * 3
    assert (at(29, a, b), a.is_lost) == ("a", True)
    assert at(34, a, b, c) == "ab"
    a.release()
    assert at(35, c) == "ab"
    b.release()
    assert at(36, b, c) == "abc"
