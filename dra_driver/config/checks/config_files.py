"""Recognises config files among other documents, and checks them with the plugin's reader."""

import re
from collections.abc import Iterator
from typing import Any

from dra_driver.config.config_file import decode_config_file
from dra_driver.config.documents import at
from dra_driver.config.findings import Finding, under
from dra_driver.config.node_config import MAX_SLICES, NodeConfig, Profile
from dra_driver.config.quantity import MIB, show
from dra_driver.config.strict import InvalidFields, is_typo_of
from dra_driver.config.wrappers import find_configs, is_wrapper

# ConfigMaps hold all sorts of text, which need not even be YAML.
_CONFIG_TEXT = re.compile(
    r"\bNodeConfig\b|dra-driver/v1|\bmig-configs\b"
    r"|\A(?=.*\b(version\W+v1|replicas|migStrategy)\b).*\b(sharing|flags)\W{0,3}:",
    re.DOTALL,
)
_OWN_KEYS = (
    *("version", "flags", "sharing", "timeSlicing", "mig-configs"),
    *("profiles", "serverAllowance", "maxSharesPerGpu", "maxShmSize"),
)
# An A100 or H100. The plugin itself warns only if one of its own GPUs loses memory.
_USUAL_GPU_MIB = 80 << 10


def is_meant_as_config(document: dict[Any, Any]) -> bool:
    kind, version = document.get("kind"), document.get("apiVersion")
    if kind == "ConfigMap":
        return bool(_config_texts(document))
    if "kind" in document or "apiVersion" in document:
        is_ours = kind == "NodeConfig" or str(version).startswith("dra-driver")
        return is_ours or (None in (kind, version) and not document.keys().isdisjoint(_OWN_KEYS))
    return is_wrapper(document) or any(
        key == own or is_typo_of(key, own) for key in document for own in _OWN_KEYS
    )


def check_config(document: object) -> Iterator[Finding]:
    try:
        config = decode_config_file(document)
    except InvalidFields as error:
        yield from error.findings
        return
    explained = {warning.path for warning in config.warnings}
    yield from config.warnings
    yield from (each for each in config.findings if each.path not in explained)
    (used,) = (found for found in find_configs(document) if found.is_used)
    yield from under(used.path, _slice_warnings(config.node))


def check_among_others(document: dict[Any, Any]) -> Iterator[Finding]:
    """For a config among other documents. The plugin refuses such a file, but kubectl may not."""
    if document.get("kind") == "ConfigMap":
        for name, text in _config_texts(document).items():
            if "mig-configs" not in text:
                yield from check_config(document | {"data": {name: text}})
    else:
        yield from check_config(document)
    if is_wrapper(document):
        yield Finding((), "must be alone in its file to serve as the config.", type="Warning")
    else:
        yield Finding((), "is a config file, and must be alone in its file.")


def _config_texts(config_map: object) -> dict[str, str]:
    data = at(config_map, "data")
    entries = data.items() if isinstance(data, dict) else ()
    return {name: text for name, text in entries if _CONFIG_TEXT.search(str(text))}


def _slice_warnings(config: NodeConfig) -> Iterator[Finding]:
    for number, profile in enumerate(config.profiles):
        for path, each in profile.by_size.items():
            yield from under(("profiles", number, *path), _size_warnings(each))


def _size_warnings(profile: Profile) -> Iterator[Finding]:
    if profile.is_sliced and not profile.name:
        cause = "has no name, so the chart makes no DeviceClass for its slices."
        yield Finding((), cause, "Add a name, unless you have a class of your own.", "Warning")
    if profile.size_mib and (mib := profile.size_mib * MAX_SLICES) < _USUAL_GPU_MIB:
        cause = f"covers only {show(mib * MIB)} of a GPU, which gets up to {MAX_SLICES} slices."
        yield Finding(("size",), cause, "If your GPUs have more memory, raise it.", "Warning")
