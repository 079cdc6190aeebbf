"""What one tenant puts into an opaque config must not keep others' claims from being read."""

import json
import subprocess
import sys
from pathlib import Path

from dra_driver.cluster.api import Api, Json
from dra_driver.concurrency.waiting import Throttle
from tests.harness.api import CLAIMS, NAMESPACE

ODD = {"surrogate": b'"\\ud800"', "latin": b'"\xff"', "deep": b"[" * 5000 + b"]" * 5000}


def create(api, name):
    config = {"opaque": {"driver": "example.com", "parameters": {"a": "ODD"}}}
    claim = {"metadata": {"name": name}, "spec": {"devices": {"config": [config]}}}
    headers = {"Authorization": f"Bearer {api.server.token}", "Content-Type": "application/json"}
    body = json.dumps(claim).encode().replace(b'"ODD"', ODD[name])
    assert api._pool.request("POST", api.server.url + CLAIMS, body, headers=headers).status == 201


def test_odd_json_is_listed_and_watched(api, request):
    def delete():
        headers = {"Authorization": f"Bearer {api.server.token}"}
        for name in ODD:
            api._pool.request("DELETE", f"{api.server.url}{CLAIMS}/{name}", headers=headers)

    request.addfinalizer(delete)
    client = Api(str(api.server.kubeconfig), Throttle(0, 0))
    for name in ("surrogate", "latin"):
        create(api, name)
        only = {"fieldSelector": f"metadata.name={name}"}
        assert "\ufffd" in str(list(client.items(CLAIMS, Json, only)))
        assert "\ufffd" in str(next(client.stream(CLAIMS, only | {"watch": "true"}, 10)))

    create(api, "deep")
    top = [Path(sys.executable).with_name("kubectl-gpu"), "top", f"--namespace={NAMESPACE}"]
    subprocess.run([*top, f"--kubeconfig={api.server.kubeconfig}"], check=True, timeout=60)
