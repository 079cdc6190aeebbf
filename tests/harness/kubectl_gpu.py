"""Runs `kubectl gpu` against the tests' API server, for a plugin's node or one without a plugin."""

import contextlib
import io
import json
import uuid
from typing import NamedTuple

from dra_driver.cli.kubectl_gpu.main import main
from dra_driver.cluster import devices
from dra_driver.gpus.gpu import Gpu
from dra_driver.plan.layout import WHOLE
from tests.harness.api import CLAIMS, NAMESPACE, PODS, RESOURCE
from tests.harness.configs import DRIVER, result

RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [" ".join(line.split()) for line in self.out.splitlines()]


def run(*arguments):
    """In this process, which saves the imports."""
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(each) for each in arguments])
    return Outcome(code, out.buffer.getvalue().decode(), err.getvalue())


def gpu(api, *arguments):
    return run("--kubeconfig", api.server.kubeconfig, *arguments)


def gpus_of(api, node):
    """The rows of `top`, by name."""
    (found,) = gpu(api, "top", node, "-o", "json").json["nodes"]
    return {each["name"]: each for each in found["gpus"]}


def new_user(api, kubeconfig, *, cluster_rules=(), namespace_rules=()):
    """Writes the kubeconfig of somebody who may do only that."""
    name, accounts = uuid.uuid4().hex, f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"
    api.call("POST", accounts, {"metadata": {"name": name}})
    config = json.loads(api.server.kubeconfig.read_text())
    token = api.call("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]
    config["users"][0]["user"]["token"] = token
    config["contexts"][0]["context"]["namespace"] = NAMESPACE
    kubeconfig.write_text(json.dumps(config))
    scopes = {
        "ClusterRole": (RBAC, cluster_rules),
        "Role": (f"{RBAC}/namespaces/{NAMESPACE}", namespace_rules),
    }
    for kind, (url, rules) in scopes.items():
        named = {"metadata": {"name": name}}
        api.call("POST", f"{url}/{kind.lower()}s", named | {"rules": list(rules)})
        binding = {
            "roleRef": {"kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": name}],
        }
        api.call("POST", f"{url}/{kind.lower()}bindings", named | binding)
    return kubeconfig


def a100(minor, **fields):
    return Gpu(
        minor=minor,
        uuid=f"GPU-{uuid.uuid4()}",
        product_name="NVIDIA A100-SXM4-40GB",
        brand="Nvidia",
        architecture="Ampere",
        compute_capability=(8, 0),
        driver_version="580.95.05",
        cuda_version=(13, 0),
        memory_bytes=40 << 30,
        **{"index": minor} | fields,
    )


def slice_object(node, listed, number=0, count=1, **spec):
    pool = {"name": node, "generation": 1, "resourceSliceCount": count}
    return {
        "metadata": {"name": f"{node}-{number}"},
        "spec": {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": listed, **spec},
    }


class BareNode:
    """The test plays its plugin, its scheduler and its kubelet."""

    def __init__(self, api, gpus=2):
        self.api, self.name = api, api.new_node()
        self.gpus = [a100(minor, index=gpus - 1 - minor) for minor in range(gpus)]
        api.call("POST", f"{RESOURCE}/resourceslices", slice_object(self.name, []))
        self.publish(*self.gpus)

    def publish(self, *gpus, layout=WHOLE):
        self.offer([device for gpu in gpus for device in devices.describe(gpu, layout)])

    def offer(self, listed, **spec):
        url = f"{RESOURCE}/resourceslices/{self.name}-0"
        changed = {"spec": slice_object(self.name, listed, **spec)["spec"]}
        self.api.call("PUT", url, self.api.call("GET", url) | changed)

    def annotations(self):
        node = self.api.call("GET", f"/api/v1/nodes/{self.name}")
        return node["metadata"].get("annotations", {})

    def annotate(self, annotations, **spec):
        node = self.api.call("GET", url := f"/api/v1/nodes/{self.name}")
        node["metadata"]["annotations"] = annotations
        self.api.call("PUT", url, node | {"spec": spec})

    def claim(self, device, data=None, tolerations=(), **more):
        """`data` is what the plugin has written about it."""
        wanted = {"deviceClassName": DRIVER, "tolerations": list(tolerations)}
        spec = {"devices": {"requests": [{"name": "gpu", "exactly": wanted}]}}
        claim = self.api.call("POST", CLAIMS, {"metadata": {"generateName": "c"}, "spec": spec})
        results = [result(device, pool=self.name, **more)]
        written = [{"driver": DRIVER, "pool": self.name, "device": device, "data": data}]
        status = {"allocation": {"devices": {"results": results}}}
        return self._set_status(CLAIMS, claim, status | ({"devices": written} if data else {}))

    def pod(self, claim, owner="ReplicaSet", phase="Running", labels=None, **spec):
        """It is gone as soon as it is deleted."""
        owners = [{"apiVersion": "apps/v1", "kind": owner, "name": "o", "uid": "1"}]
        metadata = {
            "generateName": "p",
            "labels": labels,
            "ownerReferences": [each | {"controller": True} for each in owners if owner],
        }
        containers = [{"name": "main", "image": "none"}]
        usual = {"nodeName": self.name, "terminationGracePeriodSeconds": 0}
        body = {"metadata": metadata, "spec": {"containers": containers} | usual | spec}
        ready = {"phase": phase, "conditions": [{"type": "Ready", "status": "True"}]}
        pod = self._set_status(PODS, self.api.call("POST", PODS, body), ready)["metadata"]
        claim = self.api.call("GET", f"{CLAIMS}/{claim['metadata']['name']}")
        user = {"resource": "pods", "name": pod["name"], "uid": pod["uid"]}
        users = [*claim["status"].get("reservedFor", []), user]
        self._set_status(CLAIMS, claim, claim["status"] | {"reservedFor": users})
        return pod["name"]

    def pods(self):
        found = self.api.call("GET", PODS, fieldSelector=f"spec.nodeName={self.name}")
        return {each["metadata"]["name"] for each in found["items"]}

    def _set_status(self, url, found, status):
        name = found["metadata"]["name"]
        return self.api.call("PUT", f"{url}/{name}/status", found | {"status": status})
