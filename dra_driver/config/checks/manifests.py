"""Checks ResourceClaims, ResourceClaimTemplates and DeviceClasses, and the configs in them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from dra_driver.config import opaque
from dra_driver.config.checks import requests
from dra_driver.config.documents import at, items
from dra_driver.config.findings import FieldPath, Finding, under
from dra_driver.config.opaque import DRIVER_NAME, NOT_A_MAPPING, check_parameters
from dra_driver.config.strict import choose_from, decode, errors_of, is_typo_of
from dra_driver.errors import quoted


def _mapping(required: dict[str, Any], **optional: Any) -> Any:
    """A type that has exactly these fields."""
    fields = [(name, kind | None, None) for name, kind in optional.items()]
    return msgspec.defstruct("Mapping", [*required.items(), *fields], forbid_unknown_fields=True)


def _object(spec: Any) -> Any:
    return _mapping({"apiVersion": str, "kind": str, "spec": spec}, metadata=Any, status=Any)


_Opaque: Any = _mapping({"driver": str, "parameters": Any})
_ClassConfig: Any = _mapping({"opaque": _Opaque})
_ClaimConfig: Any = _mapping({"opaque": _Opaque}, requests=list[str])
# A request's other fields differ between API versions, and the API server checks them.
_Request: Any = msgspec.defstruct("Request", [("name", str)])
_Devices = _mapping({}, requests=list[_Request], constraints=Any, config=list[_ClaimConfig])
_ClaimSpec = _mapping({}, devices=_Devices)
_TemplateSpec = _mapping({"spec": _ClaimSpec}, metadata=Any)
_ClassSpec = _mapping({}, selectors=Any, config=list[_ClassConfig], extendedResourceName=str)

# Each with the path of the mapping that has its `config`.
KINDS: dict[str, tuple[Any, FieldPath]] = {
    "ResourceClaim": (_object(_ClaimSpec), ("spec", "devices")),
    "ResourceClaimTemplate": (_object(_TemplateSpec), ("spec", "spec", "devices")),
    "DeviceClass": (_object(_ClassSpec), ("spec",)),
}


def check_manifest(document: dict[str, Any]) -> Iterator[Finding]:
    shape, path = KINDS[document["kind"]]
    yield from errors_of(decode, document, shape)
    holder = at(document, *path)
    is_class = document["kind"] == "DeviceClass"
    names, are_ours = [], []
    for steps, name, request in _requests(holder):
        names.append(name)
        if not at(request, "firstAvailable"):
            are_ours.append(requests.is_our_class(at(request, "deviceClassName")))
        yield from under((*path, *steps), requests.check_request(request))
    if is_class:
        is_named_ours = requests.is_our_class(at(document, "metadata", "name"))
        are_ours = [is_named_ours or requests.selects_only_us(holder)]
    is_all_ours = set(are_ours) == {True}
    yield from under(path, requests.check_selectors(holder, is_all_ours))
    yield from under(path, requests.check_constraints(holder, is_all_ours))
    for number, entry in items(holder, "config"):
        findings = _check_entry(entry, None if is_class else names, set(are_ours))
        yield from under((*path, "config", number), findings)


def _requests(devices: object) -> Iterator[tuple[FieldPath, str, object]]:
    for number, request in items(devices, "requests"):
        name, steps = str(at(request, "name")), ("requests", number)
        exactly = at(request, "exactly")
        yield ((*steps, "exactly"), name, exactly) if exactly else (steps, name, request)
        for rank, each in items(request, "firstAvailable"):
            yield (*steps, "firstAvailable", rank), f"{name}/{at(each, 'name')}", each


def _check_entry(
    entry: object, request_names: list[str] | None, are_ours: set[bool]
) -> Iterator[Finding]:
    """`are_ours` says for the object's classes whether they are this driver's."""
    for number, name in items(entry, "requests"):
        if request_names is not None and name not in request_names:
            fix = choose_from(name, request_names) if request_names else "Add that request."
            yield Finding(("requests", number), f"is {quoted(name, 80)}, which is no request.", fix)
    driver, parameters = at(entry, "opaque", "driver"), at(entry, "opaque", "parameters")
    if driver != DRIVER_NAME:
        written = at(parameters, "kind"), at(parameters, "apiVersion")
        # That alone proves nothing: a driver that is derived from NVIDIA's has the same kinds.
        looks_ours = written in [(kind, version) for kind, (version, _) in opaque.KINDS.items()]
        is_misdirected = looks_ours and are_ours == {True} and isinstance(driver, str)
        if not (is_misdirected or is_typo_of(driver, DRIVER_NAME)):
            return
        cause = f"is {quoted(driver, 80)}, so the config is ignored."
        fix = f"Did you mean {DRIVER_NAME}?"
        if not (looks_ours or True in are_ours):
            yield Finding(("opaque", "driver"), cause, fix, "Warning")
            return
        yield Finding(("opaque", "driver"), cause, fix)
    if isinstance(parameters, dict):
        yield from under(("opaque", "parameters"), check_parameters(parameters))
    elif "parameters" in at(entry, "opaque"):
        yield from under(("opaque",), [NOT_A_MAPPING])
