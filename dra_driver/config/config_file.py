"""`--config-file`, in our format or the device plugin's. `validate` reads it with this too."""

from pathlib import Path
from typing import Any

from dra_driver.config import mig_strategy, wrappers
from dra_driver.config.device_plugin_config import (
    MIG_STRATEGY,
    OperatorConfig,
    decode_device_plugin_config,
)
from dra_driver.config.documents import at, read_documents
from dra_driver.config.findings import Finding, under
from dra_driver.config.node_config import decode_node_config, warnings_about, with_profiles
from dra_driver.config.strict import InvalidFields, blaming, choose_from, errors_of
from dra_driver.errors import quoted

_KINDS = ("NodeConfig", "ConfigMap")
# The chart mounts this file beside the config.
_CHART_MARK = "helm-chart"


def read_config_file(path: Path | None) -> OperatorConfig:
    if path is None:
        return OperatorConfig(with_profiles())
    with blaming(f"config file {path}"):
        config = decode_config_file(wrappers.only_document(read_documents(path)))
    if path.with_name(_CHART_MARK).exists():
        return config
    missing = mig_strategy.warnings_without_chart(config.mig_strategy)
    return config._replace(findings=[*config.findings, *missing])


def decode_config_file(document: object) -> OperatorConfig:
    """Every config in the file must be valid, not only the one that is used."""
    errors: list[Finding] = []
    unused = []
    try:
        for found in wrappers.find_configs(document):
            try:
                config = _decode_unwrapped(found.document)
            except InvalidFields as error:
                errors += under(found.path, error.findings)
                continue
            if found.is_used:
                used = _in_its_wrappers(config, found)
            else:
                cause = "is not the default, and is ignored."
                unused.append(Finding(found.path, cause, wrappers.USE_NODE_LABELS, "Warning"))
    except InvalidFields as error:
        errors += error.findings
    if errors:
        raise InvalidFields(*errors)
    return used._replace(findings=[*used.findings, *unused])


def _in_its_wrappers(config: OperatorConfig, found: wrappers.Found) -> OperatorConfig:
    path, content, _, outer, misspelt = found
    given = [*outer, *mig_strategy.given_in(content, path, MIG_STRATEGY)]
    strategy = mig_strategy.chosen(given)
    findings = [*under(path, config.findings), *mig_strategy.warnings_about(given)]
    for key in misspelt:
        cause = "is an unknown field and is ignored, so the file has no config."
        findings.append(Finding((*path, key), cause, "Correct it.", "Warning"))
    if content is None and not strategy:
        cause = "is empty, so no GPU is cut into slices or excluded."
        findings.append(Finding(path, cause, type="Warning"))
    return config._replace(findings=findings, mig_strategy=strategy)


def _decode_unwrapped(document: Any) -> OperatorConfig:
    if document is None:
        return OperatorConfig(with_profiles())
    if isinstance(document, dict) and "mig-configs" in document and "sharing" not in document:
        cause = "is a config of mig-parted, not of this driver or the device plugin."
        fix = "Apply it with nvidia-mig-parted. Its MIG devices are published without a config."
        raise InvalidFields(Finding((), cause, fix))
    if wrappers.is_device_plugin_config(document):
        return decode_device_plugin_config(document)
    if (kind := at(document, "kind")) and isinstance(kind, str) and kind not in _KINDS:
        error = Finding(("kind",), f"is {quoted(kind, 80)}.", choose_from(kind, _KINDS))
        others = errors_of(decode_node_config, document | {"kind": "NodeConfig"})
        raise InvalidFields(error, *(others if "profiles" in document else ()))
    node = decode_node_config(document)
    return OperatorConfig(node, findings=list(warnings_about(node)))
