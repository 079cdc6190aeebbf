"""The node's API server, without the tenth of a CPU second that each kubectl takes."""

import http.client
import json
import socket
from contextlib import closing
from urllib.parse import urlencode

from hack.localcluster import ClusterError
from hack.localcluster.state import API_SOCKET

_GROUPS = {
    "/api/v1": ("events", "namespaces", "nodes", "pods", "serviceaccounts"),
    "/apis/apps/v1": ("daemonsets", "deployments", "replicasets"),
    "/apis/resource.k8s.io/v1": (
        "deviceclasses",
        "resourceclaims",
        "resourceclaimtemplates",
        "resourceslices",
    ),
}
_CLUSTER_WIDE = ("deviceclasses", "namespaces", "nodes", "resourceslices")


def path(resource, namespace):
    """`resource` is a kind or its plural, as kubectl takes it."""
    spellings = {resource.lower() + ending for ending in ("", "s", "es")}
    ((group, plural),) = ((g, p) for g, plurals in _GROUPS.items() for p in spellings & {*plurals})
    scope = "" if plural in _CLUSTER_WIDE else f"/namespaces/{namespace}"
    return f"{group}{scope}/{plural}"


def call(cluster, method, url, body=None, **query):
    """A PATCH is a server-side apply."""
    content_type = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(60)
        connection.sock.connect(str(cluster.node_path(API_SOCKET)))
        content = body and json.dumps(body)
        headers = {"Content-Type": content_type}
        connection.request(method, f"{url}?{urlencode(query)}", content, headers)
        response = connection.getresponse()
        answer = response.read().decode()
    if response.status >= 300:
        raise ClusterError(f"status {response.status} from {method} {url}: {answer}")
    return json.loads(answer)
