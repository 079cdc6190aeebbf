import msgspec
import pytest

from dra_driver.scheduling import node_fit
from dra_driver.scheduling.objects import Node, Pod

NODE = msgspec.convert({"metadata": {"name": "a", "labels": {"zone": "x", "gpus": "8"}}}, Node)


def pod(**spec):
    return msgspec.convert({"metadata": {"name": "p"}, "spec": {"containers": [], **spec}}, Pod)


def container(cpu, **fields):
    return {"name": "c", "resources": {"requests": {"cpu": cpu}}, **fields}


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        ({"containers": [container("100m"), container("1.5")]}, 1600),
        ({"containers": [container("1")], "initContainers": [container("3")]}, 3000),
        ({"initContainers": [container("1", restartPolicy="Always"), container("3")]}, 4000),
        ({"initContainers": [container("3"), container("1", restartPolicy="Always")]}, 3000),
        ({"containers": [container("1")], "overhead": {"cpu": "250m"}}, 1250),
        ({"containers": [container("1")], "resources": {"requests": {"cpu": "2"}}}, 2000),
    ],
)
def test_what_a_pod_requests(spec, millicores):
    assert node_fit.requested(pod(**spec)) == {"cpu": millicores, "pods": 1000}


@pytest.mark.parametrize(
    ("kind", "key", "operator", "values", "matches"),
    [
        ("matchExpressions", "zone", "In", ["x"], True),
        ("matchExpressions", "zone", "NotIn", ["x"], False),
        ("matchExpressions", "rack", "NotIn", ["x"], True),
        ("matchExpressions", "rack", "Exists", [], False),
        ("matchExpressions", "rack", "DoesNotExist", [], True),
        ("matchExpressions", "gpus", "Gt", ["7"], True),
        ("matchExpressions", "gpus", "Lt", ["8"], False),
        ("matchExpressions", "zone", "Lt", ["8"], False),
        ("matchFields", "metadata.name", "In", ["b"], False),
    ],
)
def test_node_affinity(kind, key, operator, values, matches):
    terms = [{}, {kind: [{"key": key, "operator": operator, "values": values}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    assert (node_fit.obstacle(pod(affinity={"nodeAffinity": required}), NODE) is None) == matches
