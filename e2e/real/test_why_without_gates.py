"""`kubectl gpu why` where the alpha DRA gates are off, as on most clusters."""

import json

from e2e.harness.manifests import claim, container, on_gpu, pod, pod_with_claim, request
from e2e.harness.waiting import eventually
from e2e.harness.why import why


def test_a_gate_that_is_off_is_named(namespace):
    share = claim("share", requests=[request(capacity={"requests": {"memory": "4Gi"}})])
    namespace.kubectl("apply", "--filename=-", input=json.dumps(share))
    namespace.apply_at_once(
        pod("share", container("main", "share")),
        pod("limits", container("main", resources={"limits": {"nvidia.com/gpu": 1}})),
    )

    why(namespace, "limits", "FeatureGateOff", "DRAExtendedResource")
    why(namespace, "share", "FeatureGateOff", "DRAConsumableCapacity", "runs on node1")


def test_withdrawn_gpus_are_named(cluster, namespace, driver, plugin):
    cordoned, lost = driver.gpu_by_minor(0), driver.gpu_by_minor(1)
    cordon = f"dra-driver/cordon-{cordoned.uuid}"
    try:
        with driver.edit() as state:
            next(gpu for gpu in state.gpus if gpu.uuid == lost.uuid).lost = True
        cluster.kubectl("annotate", "node", "node1", f"{cordon}=gpu-0: fan")
        eventually(lambda: len(plugin.devices()) == 6, "two GPUs to be withdrawn")
        namespace.apply(
            *pod_with_claim("cordoned", requests=[request(selectors=on_gpu(cordoned.uuid))]),
            *pod_with_claim("lost", requests=[request(selectors=on_gpu(lost.uuid))]),
            *pod_with_claim("all", requests=[request(count=8)]),
        )

        why(namespace, "cordoned", "GPUCordoned", "gpu-0 of node1", "fan", "not published")
        why(namespace, "lost", "Unknown", "gpu-1 of node1 (reported unhealthy)")
        cluster.kubectl("annotate", "node", "node1", f"{cordon}-")
        why(namespace, "all", "GPUUnhealthy", "gpu-1 has fallen off the bus", "is like gpu-0")
        namespace.clear()
    finally:
        cluster.kubectl("annotate", "node", "node1", f"{cordon}-")
        driver.reset_gpu(lost.minor)
        eventually(lambda: len(plugin.devices()) == 8, "the GPUs to be back in service")
