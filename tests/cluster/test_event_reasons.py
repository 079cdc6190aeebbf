"""The manual explains every reason that a user can meet in an event or a claim's status."""

import ast
import re
from pathlib import Path

from dra_driver.reasons import Reason

ROOT = Path(__file__).parents[2]
REPORTERS = {"warn", "warn_pod", "warn_about", "_warn", "note", "_note", "of", "Problem"}
KUBELETS_OWN = {"FailedPrepareDynamicResources"}


def reasons_in_the_code():
    for source in (ROOT / "dra_driver").rglob("*.py"):
        for call in ast.walk(ast.parse(source.read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).split(".")[-1] in REPORTERS:
                yield from re.findall(
                    r"'([A-Z]+[a-z]*[A-Z][A-Za-z]+|Preempting)'", ast.unparse(call)
                )


def test_reasons_py_lists_exactly_the_reasons_in_the_code():
    listed = {reason for kind in Reason.__subclasses__() for reason in kind}

    assert listed - KUBELETS_OWN == set(reasons_in_the_code())
