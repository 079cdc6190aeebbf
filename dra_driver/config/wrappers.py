"""Finds the config in the files that people keep it in: a ConfigMap, or some chart's values.

The chart's `_config.tpl` does the same, and tests/config/test_agreement.py checks that they agree.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dra_driver.config import mig_strategy
from dra_driver.config.documents import at, parse_documents
from dra_driver.config.findings import FieldPath, Finding
from dra_driver.config.strict import InvalidConfig, InvalidFields, choose_from, is_typo_of
from dra_driver.errors import quoted

USE_NODE_LABELS = "For nodes that differ, write a NodeConfig whose profiles select by nodeLabels."
_MAX_PATH = 8
_MAX_CONFIGS = 100
_MAX_LISTED = 10
_CONFIG_KEYS = {"apiVersion", "kind", "profiles", "version", "flags", "sharing", "mig-configs"}
# In the values of the device plugin's chart or of ours, and in the GPU Operator's.
_MIG_STRATEGY_KEYS = [("migStrategy",), ("mig", "strategy")]


class Found(NamedTuple):
    path: FieldPath
    document: object
    """None if it is empty."""
    is_used: bool = True
    mig_strategies: Sequence[mig_strategy.Given] = ()
    """Those of the values around it, from the outside in."""
    misspelt: Sequence[str] = ()
    """Keys of values with no config that look like those of one."""


def is_device_plugin_config(document: object) -> bool:
    keys = document.keys() if isinstance(document, dict) else set()
    return bool(
        keys & {"version", "flags", "sharing"} and not keys & {"apiVersion", "kind", "profiles"}
    )


def is_wrapper(document: object) -> bool:
    return bool(_inner_key(document) or _entries_key(document) or _mig_strategies(document, ()))


def only_document(documents: list[Any], path: FieldPath = ()) -> object:
    if len(documents := [each for each in documents if each]) > 1:
        cause = f"has {len(documents)} documents."
        raise InvalidFields(Finding(path, cause, "Keep only the config."))
    return documents[0] if documents else None


def find_configs(document: object) -> Iterator[Found]:
    """Exactly one is used. If the file does not say which, this raises after yielding them all."""
    # Each is parsed again, so aliases of one text would bypass the limits on a file.
    for count, found in enumerate(_find(document, ()), 1):
        if count > _MAX_CONFIGS:
            cause = f"has over {_MAX_CONFIGS} configs."
            raise InvalidFields(Finding((), cause, "Keep the one in use."))
        yield found


def _find(document: object, path: FieldPath) -> Iterator[Found]:
    if len(path) > _MAX_PATH:
        raise InvalidFields(Finding(path, "is wrapped too many times.", "Pass the config itself."))
    strategies = _mig_strategies(document, path)
    if inner := _inner_key(document):
        for found in _find_embedded(at(document, *inner), (*path, *inner)):
            yield found._replace(mig_strategies=[*strategies, *found.mig_strategies])
    elif key := _entries_key(document):
        yield from _find_entries(document, key, path)
    elif strategies:  # Values with no config.
        meant = (*_CONFIG_KEYS, "config", "devicePlugin")
        keys = map(str, document if isinstance(document, dict) else ())
        misspelt = [k for k in keys if k not in meant and any(is_typo_of(k, m) for m in meant)]
        yield Found(path, None, mig_strategies=strategies, misspelt=misspelt)
    else:
        yield Found(path, document or None)


def _mig_strategies(document: object, path: FieldPath) -> list[mig_strategy.Given]:
    is_values = isinstance(document, dict) and document.keys().isdisjoint(_CONFIG_KEYS)
    return mig_strategy.given_in(document, path, *_MIG_STRATEGY_KEYS) if is_values else []


def _inner_key(document: object) -> FieldPath | None:
    """Where Helm values have the config: the GPU Operator's, the device plugin's or ours."""
    if is_device_plugin_config(document) or at(document, "kind") or at(document, "profiles"):
        return None
    return next((k for k in [("devicePlugin", "config"), ("config",)] if at(document, *k)), None)


def _entries_key(document: object) -> str | None:
    """The key of the named configs in a ConfigMap, or in the values that a chart makes it from."""
    if not isinstance(document, dict) or is_device_plugin_config(document):
        return None
    if document.get("kind") == "ConfigMap":
        return "data"
    if document and document.keys() <= {"name", "default", "create", "fallbackStrategies", "map"}:
        return "map"
    return "data" if document and document.keys() <= {"name", "default", "create", "data"} else None


def _find_embedded(value: object, path: FieldPath) -> Iterator[Found]:
    if isinstance(value, str):
        try:
            documents = parse_documents(value)
        except InvalidConfig as error:
            cause = f"cannot be read. {error.cause}"
            raise InvalidFields(Finding(path, cause, error.fix)) from None
        value = only_document(documents, path)
    return _find(value, path)


def _find_entries(holder: object, key: str, path: FieldPath) -> Iterator[Found]:
    entries, default = at(holder, key) or {}, at(holder, "default")
    if not isinstance(entries, dict):
        raise InvalidFields(Finding((*path, key), "must be a mapping of names to configs."))
    if not entries:
        if name := at(holder, "name"):
            fix = "Pass that ConfigMap itself, as kubectl get configmap --output=yaml prints it."
            raise InvalidFields(Finding(path, f"only names the ConfigMap {quoted(name, 80)}.", fix))
        yield Found(path, None)
        return
    names = [str(name) for name in entries]
    # The device plugin's own fallbacks: the entry called default, or else the only one.
    fallback = "default" if key == "map" and "default" in names else None
    used = str(default) if default else names[0] if len(names) == 1 else fallback
    for name, entry in zip(names, entries.values(), strict=True):
        for found in _find_embedded(entry, (*path, key, name)):
            yield found._replace(is_used=found.is_used and name == used)
    if used is None:
        listed = ", ".join(quoted(name, 80) for name in names[:_MAX_LISTED])
        fix = f"{'Keep one' if at(holder, 'kind') else 'Name one in default'}. {USE_NODE_LABELS}"
        raise InvalidFields(Finding((*path, key), f"has {len(names)} entries: {listed}.", fix))
    if used not in names:
        cause = f"is {quoted(used, 80)}, which is no entry of {key}."
        fix = choose_from(used, names[:_MAX_LISTED])
        raise InvalidFields(Finding((*path, "default"), cause, fix))
