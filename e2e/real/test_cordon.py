"""Taking one GPU out of service, without the gate DRADeviceTaints."""

from e2e.harness.kubectl_gpu import kubectl_gpu, top
from e2e.harness.manifests import pod_with_claim


def test_a_cordoned_gpu_stays_withdrawn_and_is_still_known_by_name(cluster, namespace, plugin):
    namespace.run(*pod_with_claim("tenant"))
    (gpu,), everything = namespace.allocation("tenant")["gpu"], plugin.devices().keys()
    try:
        kubectl_gpu(cluster, "cordon", "node1", gpu)
        assert plugin.devices().keys() == everything - {gpu}

        plugin.delete_pod()
        namespace.kubectl("delete", "resourceslices", "--all")
        plugin.wait_published(min(everything - {gpu}))
        row = top(cluster)[gpu]
        assert (row["state"], row["allocated"]["bytes"]) == (["cordoned", "withdrawn"], 40 << 30)

        kubectl_gpu(cluster, "drain", "node1", gpu, "--force")
        assert namespace.list("pods") == []
    finally:
        kubectl_gpu(cluster, "uncordon", "node1", gpu)
    assert plugin.devices().keys() == everything
