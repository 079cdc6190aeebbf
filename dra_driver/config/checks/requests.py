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
_STRING = r"""\s*['"]([^'"]{0,253})['"]\s*"""
# The admission policy uses these patterns too, so they keep to what RE2 knows.
DRIVER_TEST = re.compile(rf"\bdevice\.driver\s*[!=]={_STRING}")
LOOKUP = re.compile(
    rf"\bdevice\.(attributes|capacity)\[{_STRING}\](?:\.\w+\(|\.(\w+)|\[{_STRING}\])?"
)
QUANTITY_CALL = re.compile(rf"\bquantity\({_STRING}\)")


def check_request(request: object) -> Iterator[Finding]:
    name = str(at(request, "deviceClassName"))
    is_ours = bool(OUR_CLASS.fullmatch(name))
    if not is_ours and is_typo_of(name, DRIVER_NAME):  # The cluster may have such a class.
        yield Finding(("deviceClassName",), f"is {quoted(name, 80)}.", _USE_OUR_NAME, "Warning")
    yield from check_selectors(request)
    amounts = at(request, "capacity", "requests")
    for key, amount in amounts.items() if isinstance(amounts, dict) else ():
        findings = _check_capacity(str(key), amount, is_ours)
        yield from under(("capacity", "requests", str(key)), findings)


def check_selectors(holder: object) -> Iterator[Finding]:
    for number, selector in items(holder, "selectors"):
        findings = _check_expression(str(at(selector, "cel", "expression")))
        yield from under(("selectors", number, "cel", "expression"), dict.fromkeys(findings))


def check_constraints(devices: object) -> Iterator[Finding]:
    for number, constraint in items(devices, "constraints"):
        for field in ("matchAttribute", "distinctAttribute"):
            domain, _, name = str(at(constraint, field)).rpartition("/")
            yield from under(("constraints", number, field), _check_name(domain, name, ATTRIBUTES))


def _check_expression(expression: str) -> Iterator[Finding]:
    for driver in DRIVER_TEST.findall(expression):
        yield from _check_name(driver)
    for table, domain, field, key in LOOKUP.findall(expression):
        known = ATTRIBUTES if table == "attributes" else CAPACITIES
        yield from _check_name(domain, field or key, known)
    for text in QUANTITY_CALL.findall(expression):
        try:
            quantity.parse(text)
        except ValueError as hint:
            yield Finding((), f"has {quoted(text, 80)}, which is not a quantity.", f"{hint}.")


def _check_name(domain: str, name: str = "", known: Sequence[str] = ()) -> Iterator[Finding]:
    if is_typo_of(domain, DRIVER_NAME):
        yield Finding((), f"names the driver {quoted(domain, 80)}.", _USE_OUR_NAME)
    elif domain == DRIVER_NAME and name and not _is_known(name, known):
        # An unrelated name may be guarded by has(), for devices of NVIDIA's driver.
        is_typo = any(is_typo_of(name, each) for each in known)
        cause = f"names {quoted(name, 80)}, which no device has."
        yield Finding((), cause, choose_from(name, known), "Invalid" if is_typo else "Warning")


def _check_capacity(key: str, amount: Any, is_ours: bool) -> Iterator[Finding]:
    domain, _, name = key.rpartition("/")
    is_meant_for_us = is_ours or any(is_typo_of(name, each) for each in CAPACITIES)
    yield from _check_name(domain)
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
