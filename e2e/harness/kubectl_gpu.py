"""`kubectl gpu`, found by kubectl on the node as it would be on a laptop."""

import json
import sys
from pathlib import Path

_SCRIPT = 'PATH=$PATH:$0 exec kubectl gpu "$@"'


def kubectl_gpu(cluster, *arguments, check=True):
    return cluster.exec("sh", "-c", _SCRIPT, Path(sys.executable).parent, *arguments, check=check)


def top(cluster):
    """The first node's GPUs by name."""
    node, *_ = json.loads(kubectl_gpu(cluster, "top", "-o", "json").stdout)["nodes"]
    return {gpu["name"]: gpu for gpu in node["gpus"]}
