"""The last release: its commit, and the names in it that manifests, scripts and alerts rely on.

`make snapshot` records both in released.json. See "What a release promises" in docs/releasing.md.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from dra_driver import settings
from dra_driver.cli import main as cli
from dra_driver.cli.cleanup.command import Cleanup
from dra_driver.cli.doctor.command import Diagnosis
from dra_driver.cli.kubectl_gpu import main as kubectl_gpu
from dra_driver.cli.kubectl_gpu.drain.command import Drain
from dra_driver.cli.kubectl_gpu.target import Cordon
from dra_driver.cli.kubectl_gpu.top.report import Top
from dra_driver.cli.kubectl_gpu.why.command import Answer
from dra_driver.cli.status.report import Status
from dra_driver.cli.validate.command import Validation
from dra_driver.reasons import Reason
from hack.localcluster.processes import REPOSITORY, ClusterError, run

SNAPSHOT = Path(__file__).with_suffix(".json")
_REPORTS = {
    "status": Status,
    "doctor": Diagnosis,
    "validate": Validation,
    "cleanup": Cleanup,
    "kubectl gpu top": Top,
    "kubectl gpu why": Answer,
    "kubectl gpu cordon": Cordon,
    "kubectl gpu drain": Drain,
}


class Release(msgspec.Struct):
    commit: str
    names: dict[str, list[str]]


def last_release() -> Release:
    return msgspec.json.decode(SNAPSHOT.read_bytes(), type=Release)


def current_names() -> dict[str, list[str]]:
    values = json.loads((REPOSITORY / "deployments/helm/dra-driver/values.schema.json").read_text())
    kinds = {
        "commands and flags": [
            *_flags(cli.parser(), "dra-driver"),
            *_flags(kubectl_gpu.parser(), "kubectl gpu"),
        ],
        "environment variables": _variables(),
        "Helm values": (path.removeprefix(".") for path in _fields(values, values)),
        "metrics": _metrics(),
        "event reasons": (reason for kind in Reason.__subclasses__() for reason in kind),
        "JSON fields": _json_fields(),
    }
    return {kind: sorted(set(names)) for kind, names in kinds.items()}


def lost_since(release: Release) -> list[str]:
    current = current_names()
    return [
        f"{kind}: {name}"
        for kind, names in release.names.items()
        for name in names
        if name not in current.get(kind, ())
    ]


def _flags(parser: argparse.ArgumentParser, command: str) -> Iterator[str]:
    yield command
    for action in parser._actions:  # --help leaves out the hidden ones.
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(subparser, f"{command} {name}")
        for flag in action.option_strings:
            yield f"{command} {flag}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def _variables() -> Iterator[str]:
    for field in settings.fields():
        yield from (
            f"{name} for {settings.flag_of(field)}" for name in settings.variables_of(field)
        )
    yield from (f"{name} for {flag}" for flag, (name, _) in settings.IGNORED.items())


def _json_fields() -> Iterator[str]:
    for command, report in _REPORTS.items():
        schema = msgspec.json.schema(report)
        yield from (f"{command} {path}" for path in _fields(schema, schema))


def _fields(schema: Any, root: Any, path: str = "") -> Iterator[str]:
    """Every field that a JSON Schema names, as jq would: `.claims[].name`."""
    if not isinstance(schema, dict):
        return
    if reference := schema.get("$ref"):
        target = root
        for key in reference.split("/")[1:]:
            target = target[key]
        yield from _fields(target, root, path)
    for keyword in ("allOf", "anyOf", "oneOf"):
        for branch in schema.get(keyword, ()):
            yield from _fields(branch, root, path)
    yield from _fields(schema.get("items"), root, f"{path}[]")
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(field, root, f"{path}.{name}")


def _metrics() -> Iterator[str]:
    """tests/metrics holds this table to what a running plugin exports."""
    page = (REPOSITORY / "docs/reference/metrics.md").read_text()
    for name, kind, labels in re.findall(r"^\| `(nvidia_\w+)` \| (\w+) \|(.*?)\|", page, re.M):
        yield f"{name} {kind}"
        yield from (f"{name}{{{label}}}" for label in re.findall(r"\w+", labels))


def main() -> None:
    git = ("git", "-C", str(REPOSITORY))
    if changes := run([*git, "status", "--short", "--untracked-files=no"]).stdout:
        sys.exit(f"A snapshot is of one commit. Commit or undo these changes first:\n{changes}")
    if SNAPSHOT.exists() and (lost := lost_since(last_release())):
        advice = f"Put these back, or delete them from {SNAPSHOT.name} to break the promise:"
        sys.exit("\n".join([advice, *lost]))
    release = Release(run([*git, "rev-parse", "HEAD"]).stdout.strip(), current_names())
    SNAPSHOT.write_bytes(msgspec.json.format(msgspec.json.encode(release)) + b"\n")
    print(f"Recorded {release.commit} as released. Commit {SNAPSHOT.relative_to(REPOSITORY)}.")


if __name__ == "__main__":
    try:
        main()
    except ClusterError as error:
        sys.exit(f"error: {error}")
