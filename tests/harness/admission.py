"""The chart's admission policies in a real API server, and objects to try them on."""

import itertools
import re
from contextlib import contextmanager
from typing import NamedTuple

import urllib3

from hack.localcluster.control_plane import ControlPlane
from hack.localcluster.processes import Service
from tests.harness.chart import render
from tests.harness.configs import DRIVER
from tests.harness.waiting import eventually

OLD_VERSIONS = ("v1beta1", "v1beta2")
_POLICIES = "/apis/admissionregistration.k8s.io/v1"
_PORT = 16443  # The tests have a network namespace of their own.


def of_kind(kind, spec, name="trial"):
    metadata = {"name": name}
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def asking(device_class=DRIVER, amounts=None, selector=None, **fields):
    """What `exactly` and an alternative of `firstAvailable` have in common."""
    fields |= {"capacity": {"requests": amounts}} if amounts else {}
    fields |= {"selectors": [{"cel": {"expression": selector}}]} if selector else {}
    return {"deviceClassName": device_class, **fields}


def claim(*requests, **devices):
    """A request that is a list is one of alternatives."""

    def named(number, request):
        if isinstance(request, dict):
            return {"name": f"r{number}", "exactly": request}
        alternatives = [each | {"name": f"a{rank}"} for rank, each in enumerate(request)]
        return {"name": f"r{number}", "firstAvailable": alternatives}

    devices["requests"] = list(itertools.starmap(named, enumerate(requests)))
    return of_kind("ResourceClaim", {"devices": devices})


def config(*all_parameters, driver=DRIVER):
    return [{"opaque": {"driver": driver, "parameters": each}} for each in all_parameters]


def template_of(claim):
    return of_kind("ResourceClaimTemplate", {"spec": claim["spec"]})


class Verdict(NamedTuple):
    refusal: str
    """The policy's own words, or else the API server's."""
    warning: str
    is_by_policy: bool


class Admission:
    def __init__(self, server):
        self.server = server
        self._pool = urllib3.PoolManager(ca_certs=str(server.ca_file))
        self._numbers = itertools.count()

    def call(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.server.token}"}
        headers["Content-Type"] = f"application/{'merge-patch+' if method == 'PATCH' else ''}json"
        url = self.server.url + path
        reply = self._pool.request(method, url, json=body, headers=headers, timeout=60)
        refusal = reply.json()["message"] if reply.status >= 300 else ""
        before, _, own_words = refusal.partition(" denied request: ")
        warning = re.sub(r"\\(.)", r"\1", reply.headers.get("Warning", ""))
        return Verdict(own_words or before, warning, bool(own_words))

    def new_namespace(self, labels):
        name = f"team{next(self._numbers)}"
        body = {"metadata": {"name": name, "labels": labels}}
        assert not self.call("POST", "/api/v1/namespaces", body).refusal
        return name

    def install(self, suffix, *values, caught, **changes):
        """The chart's policy of that name, once it has `caught` an object."""
        policy = Policy(self, f"policy{next(self._numbers)}")
        rendered = render(*values, f"--set=fullnameOverride={policy.name}")
        spec, binding = (o for o in rendered if o["metadata"]["name"] == f"{policy.name}-{suffix}")
        spec["spec"] |= changes
        binding["spec"]["matchResources"] = {"objectSelector": {"matchLabels": policy.labels}}
        for path, body in (("policies", spec), ("policybindings", binding)):
            assert self.call("POST", f"{_POLICIES}/validatingadmission{path}", body).refusal == ""
        eventually(lambda: any(policy.dry_run(caught)))
        return policy


class Policy:
    """It is bound to the objects that have its label, so that several can be installed."""

    def __init__(self, api, name):
        self.api, self.name, self.labels = api, name, {"policy": name}

    def path(self, content, namespace="default"):
        if content["kind"] == "DeviceClass":
            return f"/apis/{content['apiVersion']}/deviceclasses"
        return f"/apis/{content['apiVersion']}/namespaces/{namespace}/{content['kind'].lower()}s"

    def dry_run(self, content, namespace="default"):
        labelled = content | {"metadata": content["metadata"] | {"labels": self.labels}}
        path = f"{self.path(content, namespace)}?dryRun=All&fieldValidation=Strict"
        return self.api.call("POST", path, labelled)


@contextmanager
def admitting_api_server(directory):
    """It also serves the older versions of the DRA API."""
    place = {"address": "127.0.0.1", "port": _PORT, "log_dir": directory}
    plane = ControlPlane(directory, alpha_gates=True, **place)
    flags = [f"--runtime-config=resource.k8s.io/{version}=true" for version in OLD_VERSIONS]
    plane.api_server = Service([*plane.api_server._argv, *flags], directory)
    try:
        plane.start_api_server()
        yield Admission(plane)
    finally:
        plane.api_server.stop()
        plane.etcd.stop()
