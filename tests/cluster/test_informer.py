"""List and watch, and the reader of claims, against a server that gives scripted answers."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from dra_driver.cluster import informer
from dra_driver.cluster.allocations import ClaimReader
from dra_driver.cluster.api import Api, ApiRefusal, ApiUnavailable, NoRole
from dra_driver.cluster.workloads import Workloads
from dra_driver.concurrency.queue import WorkQueue
from dra_driver.concurrency.waiting import Throttle
from dra_driver.errors import PluginError
from tests.harness.waiting import eventually


@pytest.fixture
def server(tmp_path):
    """Answers with each (status, headers, lines) of its script in turn, and then with silence."""
    server, finished = SimpleNamespace(script=[], queries=[], times=[]), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.times.append(time.monotonic())
            server.queries.append(dict(parse_qsl(urlsplit(self.path).query)))
            if not server.script:
                finished.wait(60)
                return
            status, headers, lines = server.script.pop(0)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        config = {
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{http.server_port}"}}
            ],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        server.api = Api(str(tmp_path / "kubeconfig"), Throttle(0, 0))
        server.informer = informer.Informer(server.api, "/things", "", lambda each: each["value"])
        yield server
        server.api._response = lambda *_, **__: threading.Event().wait()
        finished.set()
        http.shutdown()


def thing(uid, version, value=1):
    return {"metadata": {"uid": uid, "resourceVersion": version}, "value": value}


def listing(version, *things):
    return 200, {}, [{"metadata": {"resourceVersion": version}, "items": things}]


def watch(*events):
    return 200, {}, [{"type": kind, "object": each} for kind, each in events]


def failure(status, message="No.", **headers):
    return status, {key.replace("_", "-"): v for key, v in headers.items()}, [{"message": message}]


def versions_asked_for(server):
    """None for a list."""
    return [query.get("resourceVersion") for query in server.queries]


def test_a_watch_that_ends_goes_on_from_its_last_event_or_bookmark(server):
    server.script += [
        listing("1", thing("a", "1"), thing("b", "1")),
        watch(("DELETED", thing("a", "2")), ("MODIFIED", thing("b", "3", value=2))),
        watch(("ADDED", thing("c", "4")), ("BOOKMARK", {"metadata": {"resourceVersion": "9"}})),
        watch(),
    ]

    for _ in range(3):
        server.informer.controller().reconcile()

    assert versions_asked_for(server) == [None, "1", "3", "9"]
    assert server.informer.current() == {"b": 2, "c": 1}


@pytest.mark.parametrize("expired", [watch(("ERROR", {"code": 410})), failure(410)])
def test_an_expired_version_leads_to_a_new_list_which_drops_what_was_missed(server, expired):
    server.script += [listing("1", thing("a", "1")), expired, listing("7", thing("b", "7"))]

    WorkQueue().start([server.informer.controller()])

    eventually(lambda: versions_asked_for(server) == [None, "1", None, "7"])
    assert server.informer.current() == {"b": 1}


def test_a_copy_whose_watch_is_silent_for_too_long_is_not_trusted(server, monkeypatch):
    monkeypatch.setattr(informer, "_MAX_SILENCE", 0.05)
    monkeypatch.setattr(informer, "_SYNC_TIMEOUT", 0)
    server.script.append(listing("1", thing("a", "1")))

    with pytest.raises(ApiUnavailable, match="unreachable"):
        server.informer.controller().reconcile()

    with pytest.raises(ApiUnavailable, match="Cannot list things"):
        server.informer.current()


def test_a_watch_waits_for_as_long_as_retry_after_says(server):
    server.script += [failure(429, Retry_After="1"), listing("1")]

    WorkQueue().start([server.informer.controller()])

    eventually(lambda: server.informer.is_current)
    assert server.times[1] - server.times[0] >= 1


def test_a_prepare_waits_for_retry_after_unless_that_is_longer_than_it_has(server):
    server.script += [failure(503, Retry_After="1"), failure(404), failure(429, Retry_After="30")]
    reader = ClaimReader(server.api)

    assert reader.get("namespace", "name", timeout=10) is None
    assert server.times[1] - server.times[0] >= 1
    with pytest.raises(ApiUnavailable, match="429"):
        reader.get("namespace", "name", timeout=10)


@pytest.mark.parametrize(
    ("answer", "kind", "retry_after"),
    [
        (failure(429, Retry_After="86400"), ApiUnavailable, 60),
        (failure(503, Retry_After="Fri, 31 Dec 1999 23:59:59 GMT"), ApiUnavailable, 0),
        ((404, {}, ["a proxy's page"]), ApiUnavailable, 0),
        (failure(403, 'User "plugin" cannot create resource "events"'), NoRole, 0),
        (failure(403, "the namespace is being terminated"), ApiRefusal, 0),
    ],
)
def test_a_failure_has_a_type_and_fields(server, answer, kind, retry_after):
    server.script.append(answer)

    with pytest.raises(PluginError) as caught:
        server.api.request("GET", "/things")

    assert (caught.type, caught.value.retry_after) == (kind, retry_after)


def test_finding_many_claims_by_uid_takes_two_requests_each():
    names, requests = [f"claim{number}" for number in range(50)], []
    pods = {name: SimpleNamespace(uid=name, namespace="n", claim_names=[name]) for name in names}

    def get(_namespace, name, timeout):
        requests.append(name)
        return {"metadata": {"uid": f"uid of {name}"}}

    workloads = Workloads(SimpleNamespace(current=lambda: pods), SimpleNamespace(get=get))

    assert [workloads.find_claim(f"uid of {name}").name for name in names] == names
    assert workloads.find_claim("of no pod") is None
    assert len(requests) <= 2 * len(names)
