"""Tells what kind of object a document holds, and runs the checks for that kind."""

from collections.abc import Iterable, Iterator
from typing import Any

from dra_driver.config import opaque
from dra_driver.config.checks import config_files, manifests
from dra_driver.config.documents import at, items
from dra_driver.config.findings import FieldPath, Finding, under
from dra_driver.config.strict import is_typo_of
from dra_driver.errors import quoted

_PARAMETERS = (*opaque.KINDS, *opaque.UNSUPPORTED)
_KINDS = (*manifests.KINDS, *_PARAMETERS, "NodeConfig", "ConfigMap", "List")


def check_document(document: Any, is_alone: bool = True) -> Iterator[list[Finding]]:
    """The findings of each object that concerns this driver. Others, such as Pods, are skipped."""
    for path, content in _objects(document, ()):
        if (findings := _check_object(content, is_alone and not path)) is not None:
            yield under(path, findings)


def _objects(document: Any, path: FieldPath) -> Iterator[tuple[FieldPath, dict[Any, Any]]]:
    kind = at(document, "kind")
    if isinstance(document, list):
        for number, item in enumerate(document):
            yield from _objects(item, (*path, number))
    elif isinstance(kind, str) and kind.endswith("List"):
        for number, item in items(document, "items"):
            if isinstance(item, dict) and kind != "List":  # The API server leaves these out.
                item = {"apiVersion": document.get("apiVersion"), "kind": kind[:-4]} | item
            yield from _objects(item, (*path, "items", number))
    elif isinstance(document, dict):
        yield path, document


def _check_object(content: dict[Any, Any], is_alone: bool) -> Iterable[Finding] | None:
    kind = content.get("kind")
    if isinstance(kind, str) and kind in manifests.KINDS:
        return manifests.check_manifest(content)
    if kind in _PARAMETERS:
        return opaque.check_parameters(content)
    if meant := next((name for name in _KINDS if is_typo_of(kind, name)), None):
        return [Finding(("kind",), f"is {quoted(kind, 80)}.", f"Did you mean {meant}?")]
    if config_files.is_meant_as_config(content):
        return (config_files.check_config if is_alone else config_files.check_among_others)(content)
    if kind is None and str(content.get("apiVersion")).startswith("resource."):
        return [Finding((), "lacks the field kind.", "Add it.")]
    return None
