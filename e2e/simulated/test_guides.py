"""Each guide's commands, taken from the page and run in the namespace `default`."""

import pytest

from e2e.harness import guides, quotas
from e2e.harness.manifests import EXAMPLES, example
from e2e.harness.namespace import Namespace
from e2e.harness.plugin import RELEASE, Plugin
from e2e.harness.waiting import eventually
from hack.footprint import Footprint
from hack.localcluster.state import DRIVER_MOUNT

VARIABLES = {
    "NODE": "node1",
    "IMAGE": "localhost/dra-driver",
    "TAG": "dev",
    "DRIVER_ROOT": DRIVER_MOUNT,
}


def the_plugin(namespace):
    if not Plugin(namespace.cluster).namespace.list("daemonsets"):
        namespace.cluster.helm_upgrade()


def no_plugin(namespace):
    uninstall = ("uninstall", RELEASE, f"--namespace={RELEASE}", "--cascade=foreground", "--wait")
    namespace.cluster.exec("helm", *uninstall, "--ignore-not-found")
    namespace.kubectl("delete", "resourceslices", "--all")


def slices_on_offer(namespace):
    the_plugin(namespace)
    plugin = Plugin(namespace.cluster)
    if "gpu-1-slice-2048mi-0" not in plugin.devices():
        namespace.cluster.helm_upgrade(config=EXAMPLES / "config/slices.yaml")


def an_mps_pod(namespace):
    the_plugin(namespace)
    namespace.run(*example("mps"))
    (claim,) = namespace.list("resourceclaims")
    return {"POD": "mps", "CLAIM": claim["metadata"]["name"]}


def nvidias_deployments(namespace):
    """One whose claim is gone, and one whose claim is allocated."""
    an_mps_pod(namespace)
    (claim,) = namespace.list("resourceclaims")
    for uid in ("00000000-0000-0000-0000-000000000000", claim["metadata"]["uid"]):
        name = f"mps-control-daemon-{uid}-a1b2c"
        namespace.kubectl("create", "deployment", name, "--image=unused", "--replicas=0")
    return {"OLD_NAMESPACE": namespace.name}


# What a page's reader has at the start. In this order, one page leaves what the next needs.
STARTS_WITH = {
    "try-it.md": the_plugin,
    "workloads.md": an_mps_pod,
    "monitoring.md": an_mps_pod,
    "troubleshooting.md": an_mps_pod,
    "migration.md": nvidias_deployments,
    "sharing.md": the_plugin,
    "claims.md": slices_on_offer,
    "hami.md": slices_on_offer,
    "admission.md": slices_on_offer,
    "quotas.md": slices_on_offer,
    "operations.md": an_mps_pod,
    "install.md": no_plugin,
}
PAGES = {page.name: page for page in guides.GUIDES if guides.steps(page)}
del PAGES["mig.md"]  # e2e/mig runs it, on an H100.


@pytest.fixture(scope="module")
def default(cluster):
    """Afterwards the node has the tests' own release and whole GPUs again."""
    plugin = Plugin(cluster)
    whole = plugin.devices().keys()
    yield Namespace(cluster, "default")
    cluster.helm_upgrade()
    eventually(lambda: plugin.devices().keys() == whole, "whole GPUs to be published")


@pytest.mark.parametrize("name", STARTS_WITH | PAGES)
def test_the_commands_do_what_the_page_shows(cluster, default, tmp_path, request, name):
    if name in ("operations.md", "install.md"):
        request.getfixturevalue("roles_go_missing")
    try:
        variables = STARTS_WITH.get(name, the_plugin)(default) or {}
        shell = guides.Shell(cluster, tmp_path, **VARIABLES, **variables)
        for step in guides.steps(PAGES[name]):
            shell.run(step)
        if name == "quotas.md":
            quotas.try_the_ways_around(cluster)
    finally:
        if name == "quotas.md":
            quotas.clean_up(cluster)
        default.clear()
    assert Footprint.of(cluster).held() == {}
