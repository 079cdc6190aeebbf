"""`kubectl gpu`, found by kubectl on the node as it would be on a laptop."""

import json


def kubectl_gpu(cluster, *arguments, check=True):
    return cluster.exec("kubectl", "gpu", *arguments, check=check)


def top(cluster):
    """The first node's GPUs by name."""
    node, *_ = json.loads(kubectl_gpu(cluster, "top", "-o", "json").stdout)["nodes"]
    return {gpu["name"]: gpu for gpu in node["gpus"]}
