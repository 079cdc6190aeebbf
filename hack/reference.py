"""The tables in docs/reference, made from the descriptions that stand beside each thing.

A page has `<!-- generated: NAME -->` where it wants a table, and the table follows that line.
"""

import argparse
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import yaml
from prometheus_client import CollectorRegistry

from dra_driver import reasons, settings
from dra_driver.cli.main import parser
from dra_driver.config.node_config import NodeConfig
from dra_driver.config.opaque import GpuSharing, MpsOptions
from dra_driver.metrics.claims import ClaimMetrics
from dra_driver.metrics.problems import ProblemMetrics
from dra_driver.metrics.requests import RequestMetrics
from dra_driver.problems import Problems
from dra_driver.status.conditions import Conditions
from dra_driver.status.snapshot import Snapshot

ROOT = Path(__file__).resolve().parent.parent
DIRECTORY = ROOT / "docs/reference"
CHART = ROOT / "deployments/helm/dra-driver"
_PLACE = re.compile(r"^<!-- generated: (.*) -->\n((?:\|.*\n)*)", re.MULTILINE)
_LONGEST_DEFAULT = 60

Row = Sequence[str]
Json = dict[str, Any]


def pages() -> dict[Path, bytes]:
    return {
        page.relative_to(ROOT): fill_in(page.read_text()).encode()
        for page in DIRECTORY.glob("*.md")
    }


def fill_in(page: str) -> str:
    def replace(place: re.Match[str]) -> str:
        name, present = place.groups()
        table = _TABLES[name]
        heading, *rows = _with_advice(table(), present) if name in _HAVE_ADVICE else table()
        lines = [_line(heading), "|---" * len(heading) + "|", *map(_line, rows)]
        return "\n".join([f"<!-- generated: {name} -->", *lines, ""])

    return _PLACE.sub(replace, page)


def _line(row: Row) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in row)


def _with_advice(table: Iterable[Row], present: str) -> Iterator[Row]:
    """Keeps the page's own last column. Advice has links, which belong in no source file."""
    cells = (line.split("|") for line in present.splitlines())
    advice = {row[1].strip(): row[-2].strip() for row in cells}
    heading, *rows = table
    yield [*heading, "What to do"]
    yield from ([*row, advice.get(row[0], "")] for row in rows)


def _code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _config_fields(struct: type) -> Iterator[Row]:
    schema = msgspec.json.schema(struct)

    def rows(reference: str, prefix: str) -> Iterator[Row]:
        for name, field in schema["$defs"][reference.split("/")[-1]]["properties"].items():
            if name in ("apiVersion", "kind"):
                continue
            forms = [form for form in field.get("anyOf", [field]) if form.get("type") != "null"]
            inner = forms[0].get("items", forms[0]).get("$ref")
            if "description" in field or not inner:
                default = "" if inner or not field.get("default") else _code(field["default"])
                yield _code(prefix + name), _type(forms), default, field["description"]
            if inner:
                yield from rows(inner, prefix + name + ("[]." if "items" in forms[0] else "."))

    yield "Field", "Type", "Default", "Meaning"
    yield from rows(schema["$ref"], "")


def _type(forms: list[Json]) -> str:
    if len(forms) > 1:
        return "quantity"
    (form,) = forms
    if "enum" in form:
        return _code(*form["enum"])
    if "maximum" in form:
        return f"{form['minimum']} to {form['maximum']}"
    kind: str = form.get("type", "object")
    return {"object": "mapping", "array": "list"}.get(kind, kind)


def _values() -> Iterator[Row]:
    """The schema says which mappings are one value, and values.yaml has the rest."""
    text = (CHART / "values.yaml").read_text()
    lines = [line.strip() for line in text.splitlines()]

    def rows(node: Any, defaults: Json, schema: Json, prefix: str) -> Iterator[Row]:
        for key, child in node.value:
            name, rule = key.value, schema["properties"][key.value]
            if {"properties", "additionalProperties"} <= rule.keys():
                yield from rows(child, defaults[name], rule, f"{prefix}{name}.")
                continue
            above = reversed(lines[: key.start_mark.line])
            comment = list(itertools.takewhile(lambda line: line.startswith("#"), above))
            default = json.dumps(defaults[name], separators=(",", ":"))
            shown = _code(default) if len(default) <= _LONGEST_DEFAULT else "see `values.yaml`"
            yield _code(prefix + name), shown, " ".join(line[2:] for line in reversed(comment))

    schema = json.loads((CHART / "values.schema.json").read_text())
    yield "Value", "Default", "Meaning"
    yield from rows(yaml.compose(text), yaml.safe_load(text), schema, "")


def _metrics() -> Iterator[Row]:
    registry = CollectorRegistry()
    RequestMetrics(registry)
    unused: Any = None
    empty = Snapshot("", {}, {}, False, {}, Conditions(), None, unused)
    status: Any = SimpleNamespace(snapshot=lambda: empty)
    # prometheus-client has no public name for either.
    labels = {name: each._labelnames for name, each in registry._names_to_collectors.items()}  # type: ignore[attr-defined]
    at_scrape = [*ClaimMetrics(status).collect(), *ProblemMetrics("", Problems()).collect()]
    labels |= {family.name: family._labelnames for family in at_scrape}  # type: ignore[attr-defined]
    yield "Name", "Type", "Labels", "Meaning"
    for family in (*registry.collect(), *at_scrape):
        name = family.name + ("_total" if family.type == "counter" else "")
        yield _code(name), family.type, _code(*labels[family.name]), family.documentation


def _ignored_values() -> Iterator[Row]:
    template = (CHART / "templates/_ignored.tpl").read_text()
    ignored = re.findall(r"^([\w.]+): (.*)", template, re.MULTILINE)
    yield "Value", "Why it is ignored"
    yield from _grouped((_code(name), why) for name, why in ignored)


def _grouped(rows: Iterable[tuple[str, str]]) -> Iterator[Row]:
    names: dict[str, list[str]] = {}
    for name, why in rows:
        names.setdefault(why, []).append(name)
    return ((", ".join(same), why) for why, same in names.items())


def _alerts() -> Iterator[Row]:
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    yield "Alert", "Severity", "After", "Summary"
    for rule in group["rules"]:
        summary = re.sub(r"{{ \$labels\.(\w+) }}", r"*\1*", rule["annotations"]["summary"])
        yield _code(rule["alert"]), rule["labels"]["severity"], rule.get("for", ""), summary


def _commands() -> Iterator[Row]:
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    yield "Command", "Does", "Arguments"
    for name, command in commands.choices.items():
        if name != "run":
            shown = [a for a in command._actions[1:] if a.help != argparse.SUPPRESS]
            options = (f"`{(a.option_strings or [a.metavar])[-1]}`: {a.help}" for a in shown)
            yield _code(name), command.description, "<br>".join(options)


def _flags() -> Iterator[Row]:
    yield "Flag", "Variable", "Default", "Meaning"
    for field in settings.fields():
        default = "" if field.default in (None, "", ()) else _code(str(field.default).lower())
        flags = _code(settings.flag_of(field), *field.metadata["aliases"])
        yield flags, _code(*settings.variables_of(field)), default, field.metadata["help"]


def _ignored_flags() -> Iterator[Row]:
    ignored = settings.IGNORED.items()
    yield "Flag (variable)", "Why it is ignored"
    yield from _grouped((f"`{flag}` (`{variable}`)", why) for flag, (variable, why) in ignored)


def _reasons(kind: type[reasons.Reason]) -> Iterator[Row]:
    meanings = dict(re.findall(r"(\w+) = auto\(\)  # (.*)", inspect.getsource(kind)))
    yield "Reason", "Meaning"
    yield from ((_code(reason), meanings[reason]) for reason in kind)


_HAVE_ADVICE = {kind.__name__: partial(_reasons, kind) for kind in reasons.Reason.__subclasses__()}
_TABLES: dict[str, Callable[[], Iterable[Row]]] = {
    "GpuConfig": partial(_config_fields, GpuSharing),
    "MpsOptions": partial(_config_fields, MpsOptions),
    "NodeConfig": partial(_config_fields, NodeConfig),
    "values": _values,
    "ignored values": _ignored_values,
    "metrics": _metrics,
    "alerts": _alerts,
    "commands": _commands,
    "flags": _flags,
    "ignored flags": _ignored_flags,
    **_HAVE_ADVICE,
}
