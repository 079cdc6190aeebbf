"""`kubectl gpu why` in this process and through the node's proxy, which saves a second a call."""

import contextlib
import io
import json
import socket
from argparse import Namespace

import urllib3
from kubernetes.client.configuration import Configuration

from dra_driver.cli.kubectl_gpu.why import command
from dra_driver.cluster.api import Api
from dra_driver.concurrency.waiting import Throttle
from e2e.harness.waiting import eventually
from hack.localcluster.state import API_SOCKET


class _ProxiedApi(Api):
    def __init__(self, cluster):
        class Connection(urllib3.connection.HTTPConnection):
            def _new_conn(self):
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(str(cluster.node_path(API_SOCKET)))
                return connection

        super().__init__(Configuration(host="http://localhost"), Throttle(0, 0))
        self._pool = urllib3.HTTPConnectionPool("localhost")
        self._pool.ConnectionCls = Connection


def ask(namespace, target):
    printed, api = io.TextIOWrapper(io.BytesIO()), _ProxiedApi(namespace.cluster)
    with contextlib.redirect_stdout(printed), api._pool:
        command.main(api, namespace.name, Namespace(pod=target, output="json"))
    return json.loads(printed.buffer.getvalue())


def why(namespace, target, reason, *words):
    """Waits for that reason with those words in its message, and returns the answer."""
    answers = []

    def is_given():
        answers.append(answer := ask(namespace, target))
        return answer["reason"] == reason and all(each in answer["message"] for each in words)

    try:
        eventually(is_given, f"{reason} with {words} for {target}", timeout=30)
    finally:
        print(*answers[-1:])
    return answers[-1]
