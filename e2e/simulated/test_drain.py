"""Taking one GPU out of service, with the gate DRADeviceTaints."""

from e2e.harness.kubectl_gpu import kubectl_gpu
from e2e.harness.manifests import (
    claim,
    claim_template,
    container,
    deployment,
    mps,
    pod,
    pod_with_claim,
)
from e2e.harness.namespace import is_ready
from e2e.harness.waiting import eventually


def test_a_drained_gpu_empties_while_its_neighbours_are_untouched(cluster, namespace, plugin):
    mover = pod("mover", container("main", "gpu"))
    mover["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
    namespace.apply(claim_template(claim("gpu", mps())), deployment(mover))

    def ready_mover():
        pods = namespace.list("pods", labelSelector="app=mover")
        return next((each["metadata"]["name"] for each in pods if is_ready(each)), None)

    eventually(lambda: any(c["status"] for c in namespace.list("resourceclaims")), "an allocation")
    namespace.run(*pod_with_claim("neighbour", mps()))
    client = namespace.container("neighbour").start_client().wait_running()
    first = eventually(ready_mover, "the Deployment's pod")
    (drained,) = namespace.allocation(first)["gpu"]

    try:
        said = kubectl_gpu(cluster, "drain", "node1", drained).stdout.splitlines()

        assert said[-2:] == [
            f"Pod {namespace.name}/{first}: evicted.",
            f"{drained} of node1 is drained.",
        ]
        assert first not in {each["metadata"]["name"] for each in namespace.list("pods")}
        assert [name for name, d in plugin.devices().items() if "taints" in d] == [drained]
        moved = eventually(ready_mover, "its replacement")
        # The scheduler takes the first GPU that is free, which would be the drained one.
        namespace.apply(*pod_with_claim("newcomer"))
        eventually(lambda: namespace.allocation("newcomer"), "the newcomer's GPU")
        assert [drained] not in (namespace.allocation(each)["gpu"] for each in (moved, "newcomer"))
        assert is_ready(namespace.get("pod", "neighbour"))
        assert client.is_running()
    finally:
        kubectl_gpu(cluster, "uncordon", "node1", drained)
    assert "taints" not in plugin.devices()[drained]
