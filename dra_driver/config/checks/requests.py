"""Checks the names and amounts in requests, selectors and constraints.

The API server accepts any name there. A wrong one leaves the pod Pending or gets the wrong amount.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from dra_driver.config import opaque, quantity
from dra_driver.config.documents import at, items
from dra_driver.config.findings import Finding, under
from dra_driver.config.opaque import DRIVER_NAME
from dra_driver.config.strict import choose_from, errors_of, is_typo_of
from dra_driver.errors import quoted

# A test compares these with what the plugin publishes.
ATTRIBUTES = (
    *("type", "index", "uuid", "parentUUID", "profile", "sharing", "productName", "brand"),
    *("architecture", "cudaComputeCapability", "driverVersion", "cudaDriverVersion"),
    "addressingMode",
)
CAPACITIES = (
    *("memory", "compute", "shares", "multiprocessors"),
    *("copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines"),
)
_USE_OUR_NAME = f"Did you mean {DRIVER_NAME}?"
MEMORY_SLICE = re.compile(r"memorySlice\d+")
OUR_CLASS = re.compile(r"(.+\.)?gpu\.nvidia\.com|mig\.nvidia\.com")
NVIDIA_DOMAIN = re.compile(r"(.+\.)?nvidia\.com")
_STRING = r"""\s*['"]([^'"]{0,253})['"]\s*"""
# The admission policy uses these patterns too, so they keep to what RE2 knows.
DRIVER_TEST = re.compile(rf"\bdevice\.driver\s*[!=]={_STRING}")
LOOKUP = re.compile(
    rf"\bdevice\.(attributes|capacity)\[{_STRING}\](?:\.\w+\(|\.\??(\w+)|\[\??{_STRING}\])?"
)
QUANTITY_CALL = re.compile(rf"\bquantity\({_STRING}\)")
# Cuts an expression into its comments and the code between them. A string may hold a `//`.
PIECE = re.compile(r"""//.*|(?:"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|[^/'"])+|/""")
# The ways to ask whether a device has a name. A selector that does so works without that name.
GUARD = re.compile(r"""\bhas\([^()]*\)|\.\?\w+|\[\?\s*['"]\w+|['"]\w+['"]\s*in\b""")


def is_our_class(name: object) -> bool:
    return bool(OUR_CLASS.fullmatch(str(name)))


def selects_only_us(holder: object) -> bool:
    tests = [test for _, code in _selectors(holder) for test in DRIVER_TEST.finditer(code)]
    return bool(tests) and all("==" in test[0] and test[1] == DRIVER_NAME for test in tests)


def check_request(request: object) -> Iterator[Finding]:
    name = str(at(request, "deviceClassName"))
    is_ours = is_our_class(name)
    if not is_ours and is_typo_of(name, DRIVER_NAME):  # The cluster may have such a class.
        yield Finding(("deviceClassName",), f"is {quoted(name, 80)}.", _USE_OUR_NAME, "Warning")
    yield from check_selectors(request, is_ours)
    amounts = at(request, "capacity", "requests")
    for key, amount in amounts.items() if isinstance(amounts, dict) else ():
        findings = _check_capacity(str(key), amount, is_ours)
        yield from under(("capacity", "requests", str(key)), findings)


def check_selectors(holder: object, is_ours: bool) -> Iterator[Finding]:
    for number, code in _selectors(holder):
        findings = _check_expression(code, is_ours)
        yield from under(("selectors", number, "cel", "expression"), dict.fromkeys(findings))


def check_constraints(devices: object, is_ours: bool) -> Iterator[Finding]:
    for number, constraint in items(devices, "constraints"):
        for field in ("matchAttribute", "distinctAttribute"):
            domain, _, name = str(at(constraint, field)).rpartition("/")
            findings = _check_name(domain, name, ATTRIBUTES, is_ours=is_ours)
            yield from under(("constraints", number, field), findings)


def _selectors(holder: object) -> Iterator[tuple[int, str]]:
    """Each expression without its comments."""
    for number, selector in items(holder, "selectors"):
        pieces = PIECE.findall(str(at(selector, "cel", "expression")))
        yield number, "".join(piece for piece in pieces if not piece.startswith("//"))


def _check_expression(expression: str, is_ours: bool) -> Iterator[Finding]:
    for driver in DRIVER_TEST.findall(expression):
        yield from _check_name(driver)
    guarded = set(re.findall(r"\w+", " ".join(GUARD.findall(expression))))
    for table, domain, field, key in LOOKUP.findall(expression):
        name, known = field or key, ATTRIBUTES if table == "attributes" else CAPACITIES
        for finding in _check_name(domain, name, known, is_ours=is_ours):
            yield finding._replace(type="Warning") if name in guarded else finding
    for text in QUANTITY_CALL.findall(expression):
        try:
            quantity.parse(text)
        except ValueError as hint:
            yield Finding((), f"has {quoted(text, 80)}, which is not a quantity.", f"{hint}.")


def _check_name(
    domain: str, name: str = "", known: Sequence[str] = (), *, is_ours: bool = False
) -> Iterator[Finding]:
    is_mixed_up = is_ours and name and domain != DRIVER_NAME and NVIDIA_DOMAIN.fullmatch(domain)
    if is_mixed_up or is_typo_of(domain, DRIVER_NAME):
        yield Finding((), f"names the driver {quoted(domain, 80)}.", _USE_OUR_NAME)
    elif domain == DRIVER_NAME and name and not _is_known(name, known):
        # An unrelated name may be one that NVIDIA's driver publishes.
        is_typo = any(is_typo_of(name, each) for each in known)
        cause = f"names {quoted(name, 80)}, which no device has."
        yield Finding((), cause, choose_from(name, known), "Invalid" if is_typo else "Warning")


def _check_capacity(key: str, amount: Any, is_ours: bool) -> Iterator[Finding]:
    domain, _, name = key.rpartition("/")
    is_meant_for_us = is_ours or any(is_typo_of(name, each) for each in CAPACITIES)
    if domain != DRIVER_NAME:
        yield from _check_name(domain, name, is_ours=is_ours)
    if is_meant_for_us and domain in ("", DRIVER_NAME) and not _is_known(name, CAPACITIES):
        yield Finding((), "is not a capacity of a GPU.", choose_from(name, CAPACITIES))
    is_memory = name == "memory" and amount not in (0, "0")
    in_mib = opaque.gpu_mib if is_memory and is_ours else opaque.whole_mib
    if errors := errors_of(in_mib, (), amount, 1 if is_memory else 0):
        yield from errors
    elif is_ours and name == "compute" and quantity.parse(amount) > 100:
        yield Finding((), "is a percentage, and must be at most 100.")


def _is_known(name: str, known: Sequence[str]) -> bool:
    return name in known or (known is CAPACITIES and bool(MEMORY_SLICE.fullmatch(name)))
