"""Which configs do not do on a node what they say."""

import re
from dataclasses import replace

import pytest

from dra_driver.config.node_config import decode_node_config
from dra_driver.gpus.gpu import MigInstance
from dra_driver.plan.profile_problems import profile_problems
from tests.harness.planning import A100
from tests.harness.sharing import node_config

TWO = [A100, replace(A100, minor=1, index=1, uuid="GPU-a")]
INSTANCE = MigInstance("1g5gb-19-0", "MIG-a", A100.uuid, "1g.5gb", 1, 0, 4864, {}, (19, 0, 1))
MIG = [replace(A100, mig=INSTANCE)]
UNSIZED = [replace(A100, memory_bytes=None)]
HALVES = {"count": 2}


def select(**fields):
    return HALVES | {"select": fields}


def problems_of(profiles, gpus=TWO, shares="disabled"):
    found = profile_problems(decode_node_config(node_config(*profiles)), gpus, {"a": "b"}, shares)
    return [f"{problem.reason}: {problem.message}" for problem in found]


@pytest.mark.parametrize(
    ("profiles", "gpus", "expected"),
    [
        ([select(products=["T4"])], TWO, r"MatchesNoGPU.*has A100 at indexes \[0, 1\]"),
        ([select(indexes=[2]) | {"name": "x"}], TWO, r"MatchesNoGPU.*profiles\[0\] \(x\)"),
        ([select(uuids=["GPU-c"], nodeLabels={"a": "b"}), HALVES], TWO, "MatchesNoGPU"),
        ([HALVES, select(indexes=[1])], TWO, r"MatchesNoGPU.*profiles\[1\].*earlier profile"),
        ([HALVES, HALVES], TWO, "MatchesNoGPU.*earlier profile"),
        ([HALVES], MIG, "MatchesNoGPU.*only MIG devices"),
        ([{"size": "41Gi"}], TWO, "DoesNotFit.*gpu-0, gpu-1 unpublished.*too little memory"),
        ([HALVES | {"maxShare": "1Gi"}], TWO, "DoesNotFit.*Raise maxShare"),
        ([HALVES], UNSIZED, "DoesNotFit.*does not report its memory"),
        ([{"mode": "Pooled", "maxShare": "1Gi"}], TWO, "ConfigIgnored.*Pooled and maxShare"),
    ],
)
def test_a_profile_that_does_not_apply_is_named_once_with_the_cause(profiles, gpus, expected):
    (problem,) = problems_of(profiles, gpus)

    assert re.search(expected, problem)


@pytest.mark.parametrize(
    "profiles",
    [
        [select(indexes=[0]), HALVES],
        [select(products=["T4"], nodeLabels={"a": "other"})],
        [select(products=["A100"]), HALVES],
        [select(nodeLabels={"a": "b"}), select(indexes=[0])],
    ],
)
def test_a_fallback_or_a_profile_for_other_nodes_is_no_problem(profiles):
    assert problems_of(profiles) == []


def test_consumable_shares_give_max_share_an_effect_but_need_a_memory_size():
    assert problems_of([{"maxShare": "1Gi"}], shares="memory") == []
    assert problems_of([], UNSIZED, "memory")[0].startswith("ConsumableSharesRefused")
