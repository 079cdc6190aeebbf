"""Evaluates the CEL selectors of classes and requests, as the scheduler does.

The library has no types of Kubernetes'. A quantity is a double here, and a version an int that
sorts as it does. What that cannot express raises Undecided, and is never taken for a match.
"""

import operator
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import msgspec
from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from dra_driver.config import quantity
from dra_driver.errors import PluginError, quoted
from dra_driver.plan.allocation import DRIVER_NAME
from dra_driver.scheduling.resources import Attribute, Device

_QUANTITY, _VERSION = cel.Type.DOUBLE, cel.Type.INT
_PART_BITS = 20
_DOMAIN = re.compile(r"""\[\??\s*['"]([a-z0-9.-]+)['"]\s*\]""")
_PLAIN_ACCESS = re.compile(
    r"""\bdevice\.(?:driver\b|(?:attributes|capacity)\[['"][a-z0-9.-]+['"]\]\.\??(\w+)\b(?!\s*[(/]))"""
)


class Undecided(PluginError):
    """The scheduler may know the answer, but this model of it does not."""


class SelectorError(PluginError):
    """The scheduler gives up on a pod whose selector fails for any device."""


def matches(expression: str, device: Device) -> bool:
    # With only the fields that are read, most devices of a cluster look the same.
    names = _fields_read(expression)
    attributes, capacity = device.attributes, device.capacity
    if names is not None:
        attributes = {k: each for k, each in attributes.items() if k.rpartition("/")[2] in names}
        capacity = {k: each for k, each in capacity.items() if k.rpartition("/")[2] in names}
    seen = Device("", attributes, capacity, [], device.allow_multiple_allocations)
    if isinstance(result := _evaluate(expression, msgspec.json.encode(seen)), bool):
        return result
    cause = f"The selector {quoted(expression)} fails for {device.name}: {quoted(result)}."
    if result.startswith("NOT_FOUND"):
        raise SelectorError(cause, "Correct the name, or test for it with has() first.")
    raise Undecided(cause)


@lru_cache(maxsize=1024)
def _fields_read(expression: str) -> set[str] | None:
    """None unless each is named outright."""
    is_plain = not re.search(r"\bdevice\b", _PLAIN_ACCESS.sub(" ", expression))
    return set(_PLAIN_ACCESS.findall(expression)) if is_plain else None


@lru_cache(maxsize=4096)
def _evaluate(expression: str, encoded: bytes) -> bool | str:
    program, domains = _compile(expression)
    device = msgspec.json.decode(encoded, type=Device)
    attributes = {name: _value(each) for name, each in device.attributes.items()}
    capacity = {name: _quantity(each.value) for name, each in device.capacity.items()}
    seen = {
        "driver": DRIVER_NAME,
        "attributes": _by_domain(attributes, domains),
        "capacity": _by_domain(capacity, domains),
        "allowMultipleAllocations": device.allow_multiple_allocations,
    }
    result = program.eval(data={"device": seen}).value()
    return result if isinstance(result, bool) else str(result)


@lru_cache(maxsize=1024)
def _compile(expression: str) -> tuple[cel.Expression, list[str]]:
    try:
        return _environment().compile(expression), _DOMAIN.findall(expression)
    except RuntimeError as error:
        raise Undecided(
            f"The selector {quoted(expression)} uses CEL that only the scheduler has."
        ) from error


def _by_domain(values: dict[str, Any], domains: list[str]) -> dict[str, dict[str, Any]]:
    """A domain that the device lacks is empty, and no error."""
    grouped: dict[str, dict[str, Any]] = {domain: {} for domain in (DRIVER_NAME, *domains)}
    for qualified, value in values.items():
        domain, _, name = qualified.rpartition("/")
        grouped.setdefault(domain or DRIVER_NAME, {})[name] = value
    return grouped


def _value(attribute: Attribute) -> object:
    if attribute.version is not None:
        return _version(attribute.version)
    values = attribute.string, attribute.number, attribute.flag
    return next((each for each in values if each is not None), None)


@lru_cache(maxsize=1024)
def _quantity(text: str) -> float:
    return float(quantity.exact(text))


def _version(text: str) -> int:
    """Raises for a pre-release, a build or a huge number, which no device of ours has."""
    major, minor, patch = map(int, text.split("."))
    if max(major, minor, patch) >> _PART_BITS:
        raise OverflowError(text)
    return (major << _PART_BITS | minor) << _PART_BITS | patch


def _part(from_right: int) -> Callable[[int], int]:
    return lambda version: (version >> from_right * _PART_BITS) % (1 << _PART_BITS)


@cache
def _environment() -> cel.Env:
    def function(name: str, impl: Callable[..., Any], *forms: list[cel.Type]) -> cel.FunctionDecl:
        """Each form is a result and then the parameters. A leading dot makes it a method."""
        overloads = [
            cel.Overload(f"{name}{number}", result, parameters, name.startswith("."), impl)
            for number, (result, *parameters) in enumerate(forms)
        ]
        return cel.FunctionDecl(name.lstrip("."), overloads)

    def comparing(result: cel.Type) -> list[list[cel.Type]]:
        return [[result, kind, kind] for kind in (_QUANTITY, _VERSION)]

    text, number, truth = cel.Type.STRING, cel.Type.INT, cel.Type.BOOL
    arithmetic = [_QUANTITY, _QUANTITY, _QUANTITY], [_QUANTITY, _QUANTITY, number]
    return cel.NewEnv(
        variables={"device": cel.Type.DYN},
        functions=[
            function("quantity", _quantity, [_QUANTITY, text]),
            function("semver", _version, [_VERSION, text]),
            function(".compareTo", lambda a, b: (a > b) - (a < b), *comparing(number)),
            function(".isGreaterThan", operator.gt, *comparing(truth)),
            function(".isLessThan", operator.lt, *comparing(truth)),
            function(".add", operator.add, *arithmetic),
            function(".sub", operator.sub, *arithmetic),
            function(".asInteger", int, [number, _QUANTITY]),
            function(".asApproximateFloat", float, [_QUANTITY, _QUANTITY]),
            function(".major", _part(2), [number, _VERSION]),
            function(".minor", _part(1), [number, _VERSION]),
            function(".patch", _part(0), [number, _VERSION]),
        ],
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
    )
