"""Strict decoding of what users write, with errors that name the field and the fix.

msgspec decides what is valid, but it stops at the first error and gives the field only as text.
So when it refuses a document, `_mismatches` compares the document with the type to find them all.
"""

import contextlib
import copy
import difflib
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from types import NoneType
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from dra_driver.config.findings import FieldPath, Finding
from dra_driver.errors import PluginError, printable, quoted

Decoded = TypeVar("Decoded")
Rules = Callable[[Decoded], Iterable[Finding]]

# How alike two names must be for one to be suggested, and for one to count as a typo.
NEAR, TYPO = 0.7, 0.88
_MAX_ERRORS = 20
NOUNS = {int: "a whole number", float: "a decimal number", str: "a string", bool: "true or false"}
NOUNS |= {dict: "a mapping", list: "a list", NoneType: "empty"}
WRITTEN_AS: dict[type, type] = {
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.BoolType: bool,
    inspect.StrType: str,
    inspect.LiteralType: str,
    inspect.NoneType: NoneType,
    inspect.StructType: dict,
    inspect.DictType: dict,
    inspect.ListType: list,
}


class Strict(msgspec.Struct, rename="camel", forbid_unknown_fields=True, frozen=True):
    pass


def doc(text: str) -> msgspec.Meta:
    """A field's description, for the JSON Schemas and the manual."""
    return msgspec.Meta(description=text)


class InvalidConfig(PluginError):
    """Something that a user wrote is wrong."""


class InvalidFields(InvalidConfig):
    """All the errors of a document. The message is that of the first."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(findings[0].sentence, findings[0].fix)
        self.findings = findings


def raise_any(findings: Iterable[Finding]) -> None:
    if errors := list(itertools.islice(findings, _MAX_ERRORS)):
        raise InvalidFields(*errors)


def errors_of(parse: Callable[..., object], *arguments: object) -> tuple[Finding, ...]:
    try:
        parse(*arguments)
    except InvalidFields as error:
        return error.findings
    return ()


@contextlib.contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Say which config an error is about."""
    try:
        yield
    except InvalidConfig as error:
        raise InvalidConfig(f"Invalid {origin}: {error.cause}", error.fix) from None


def decode(raw: object, kind: type[Decoded], rules: Rules[Decoded] = lambda _: ()) -> Decoded:
    """Raises InvalidFields. `rules` finds the errors that the type cannot express."""
    try:
        decoded = msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise_any(_all_errors(copy.deepcopy(raw), kind, rules))
        raise InvalidFields(Finding((), f"is invalid: {quoted(error)}.")) from None
    raise_any(rules(decoded))
    return decoded


def nearest(given: object, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(given)[:100].lower(), by_lower_case, n=1, cutoff=NEAR)
    return by_lower_case[close[0]] if close else None


def choose_from(given: object, choices: Collection[str]) -> str:
    """The fix for a value that is none of the choices, which may come from the user too."""
    if meant := nearest(given, choices):
        return f"Did you mean {printable(meant[:80])}?"
    return f"Use one of: {', '.join(printable(name[:80]) for name in choices)}."


def is_typo_of(given: object, name: str) -> bool:
    """Whether it is nearly the name, but not quite."""
    plain, wanted = unicodedata.normalize("NFKC", str(given)[:100]).lower(), name.lower()
    is_shuffled = sorted(filter(str.isalnum, plain)) == sorted(filter(str.isalnum, wanted))
    is_close = bool(difflib.get_close_matches(plain, [wanted], cutoff=TYPO))
    return given != name and (is_shuffled or is_close)


def _all_errors(raw: object, kind: type[Decoded], rules: Rules[Decoded]) -> Iterator[Finding]:
    """The rules run on the valid fields. Errors that removing the others caused are dropped."""
    removed = []
    for error in _mismatches(raw, inspect.type_info(kind), ()):
        removed += [error.path] if error.type == "Invalid" else []
        yield error
    with contextlib.suppress(msgspec.ValidationError):  # A required field is gone.
        for error in rules(msgspec.convert(raw, kind)):
            is_beside = error.type == "Conflict" and error.path[:-1] in (p[:-1] for p in removed)
            if not (is_beside or any(error.path[: len(path)] == path for path in removed)):
                yield error


def _mismatches(value: Any, info: inspect.Type, path: FieldPath) -> Iterator[Finding]:
    """Also removes the bad fields from the value, and corrects misspelt keys."""
    options = {WRITTEN_AS.get(type(each), type(value)): each for each in options_of(info)}
    parts: dict[Any, inspect.Type] = {}
    missing: list[str] = []
    match options.get(type(value)):
        case None:
            yield _wrong_type(path, type(value), [each for each in options if each is not NoneType])
        case inspect.LiteralType(values=values) if value not in values:
            choices = [str(each) for each in values if each]
            yield Finding(path, f"is {quoted(value, 80)}.", choose_from(value, choices))
        case inspect.IntType(ge=int(least)) if value < least:
            yield Finding(path, f"must be at least {least}.")
        case inspect.IntType(le=int(most)) if value > most:
            yield Finding(path, f"must be at most {most}.")
        case inspect.StrType(pattern=str(pattern)) if not re.search(pattern, value):
            yield Finding(path, f"must match {pattern!r}.")
        case inspect.ListType(item_type=item):
            parts = dict.fromkeys(range(len(value)), item)
        case inspect.DictType(value_type=item):
            parts = dict.fromkeys(value, item)
        case inspect.StructType(fields=fields, forbid_unknown_fields=is_strict):
            types = {field.encode_name: field.type for field in fields}
            for key in [key for key in value if is_strict and key not in types]:
                fix, given = choose_from(key, types), value.pop(key)
                yield Finding((*path, str(key)), "is an unknown field.", fix, "UnknownField")
                if meant := nearest(key, types):
                    value.setdefault(meant, given)
            parts = {key: types[key] for key in value if key in types}
            missing = [f.encode_name for f in fields if f.required and f.encode_name not in value]
    for key, part in parts.items():
        for error in _mismatches(value[key], part, (*path, key)):
            yield error
            if error.path == (*path, key) and isinstance(value, list):
                value[key] = {}  # The other items keep their positions.
            elif error.path == (*path, key):
                value.pop(key, None)
    yield from (Finding(path, f"lacks the field {name}.", "Add it.") for name in missing)


def options_of(info: inspect.Type) -> list[inspect.Type]:
    if isinstance(info, inspect.UnionType):
        return [option for each in info.types for option in options_of(each)]
    return options_of(info.type) if isinstance(info, inspect.Metadata) else [info]


def _wrong_type(path: FieldPath, given: type, wanted: list[type]) -> Finding:
    fix = ""
    if int in wanted or bool in wanted:
        fix = "Write it without quotes or a unit." if given is str else ""
    elif str in wanted and given in (int, float, bool):
        fix = "Put it in quotes."
    nouns = " or ".join(NOUNS[each] for each in wanted)
    return Finding(path, f"must be {nouns}, not {NOUNS.get(given, given.__name__)}.", fix)
