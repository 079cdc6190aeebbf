"""What the commands print: tables for people, JSON for scripts."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from dra_driver.config.quantity import MIB
from dra_driver.errors import printable

FINE, PROBLEM_FOUND = 0, 1


class Report(msgspec.Struct, frozen=True, rename="camel"):
    """The field names are the JSON output, on which scripts rely."""


Shown = TypeVar("Shown", bound=Report)


def show(report: Shown, output: str, as_text: Callable[[Shown], Iterable[str]]) -> None:
    if output == "json":
        _write(map(_escaped, msgspec.json.format(msgspec.json.encode(report)).decode().split("\n")))
    else:
        say(*as_text(report))


def say(*lines: str) -> None:
    _write(printable(line).rstrip() for line in lines)


def _escaped(line: str) -> str:
    """JSON allows characters that drive a terminal, such as U+009B and U+202E."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)


def _write(lines: Iterable[str]) -> None:
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())
    sys.stdout.flush()


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [heading, *([("-" if cell in (None, "") else str(cell)) for cell in r] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in cells]


def size(amount: int) -> str:
    mib = amount // MIB
    return f"{mib / 1024:.1f}".removesuffix(".0") + "Gi" if mib >= 1024 else f"{mib}Mi"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
