"""The rules of `dra-driver validate`, as the tables that the chart's admission policy goes by.

A field's rule is named after its kind and path, as in `GpuConfig.sharing.strategy`. `*` stands for
any key. The policy's CEL, in templates/_admission_checks.tpl, knows no field by name.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import inspect

from dra_driver.config import opaque, quantity, strict
from dra_driver.config.checks import manifests, requests
from dra_driver.config.findings import spell
from dra_driver.gpus import intervals

Path = tuple[str, ...]

_QUANTITY = {inspect.StrType, inspect.IntType, inspect.FloatType}
_PLAIN = [each() for each in (*_QUANTITY, inspect.BoolType, inspect.NoneType)]
_ON_ONE_GPU = (opaque.MEMORY_PATH, (*opaque.PER_DEVICE_PATH, "*"))
_LARGER_THAN_ANY_GPU = f"{opaque.MAX_GPU_MIB + 1}Mi"


def rules() -> dict[str, Any]:
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    depth = 0
    for kind, (version, struct) in opaque.KINDS.items():
        for path, options in _fields(inspect.type_info(struct), ()):
            depth = max(depth, len(path))
            for table, value in (*_of_type(path, options), *_beyond_type(kind, version, path)):
                tables[table][".".join((kind, *path))] = value
    return {
        "driver": opaque.DRIVER_NAME,
        "kinds": list(opaque.KINDS),
        "versions": {kind: version for kind, (version, _) in opaque.KINDS.items()},
        "unsupported": {k: f"{f.cause} {f.fix}" for k, f in opaque.UNSUPPORTED.items()},
        "holders": {kind: spell(path) for kind, (_, path) in manifests.KINDS.items()},
        "attributes": requests.ATTRIBUTES,
        "capacities": requests.CAPACITIES,
        "largerThanAnyGpu": _LARGER_THAN_ANY_GPU,
        "likeness": {"near": strict.NEAR, "typo": strict.TYPO},
        "nouns": {kind.__name__: noun for kind, noun in strict.NOUNS.items()},
        "patterns": {
            "ourClass": _whole(requests.OUR_CLASS),
            "nvidiaDomain": _whole(requests.NVIDIA_DOMAIN),
            "memorySlice": _whole(requests.MEMORY_SLICE),
            "quantity": _whole(quantity.PATTERN),
            "wrongUnit": _whole(quantity.WITH_WRONG_UNIT),
            "driverTest": requests.DRIVER_TEST.pattern,
            "lookup": requests.LOOKUP.pattern,
            "piece": requests.PIECE.pattern,
            "guard": requests.GUARD.pattern,
            "quantityCall": requests.QUANTITY_CALL.pattern,
        },
        "depth": depth,
        "tables": tables,
    }


def _fields(info: inspect.Type, path: Path) -> Iterator[tuple[Path, list[inspect.Type]]]:
    """Each field at any depth, with the types that it may have."""
    options = strict.options_of(info)
    yield path, options
    for option in options:
        if isinstance(option, inspect.StructType):
            for field in option.fields:
                yield from _fields(field.type, (*path, field.encode_name))
        elif isinstance(option, inspect.DictType):
            yield from _fields(option.value_type, (*path, "*"))


def _of_type(path: Path, options: list[inspect.Type]) -> Iterator[tuple[str, Any]]:
    """What a field's type says, as entries of the tables."""
    yield "types", [strict.NOUNS[strict.WRITTEN_AS[type(each)]] for each in options]
    if {type(each) for each in options} >= _QUANTITY:
        yield "tooLarge", _LARGER_THAN_ANY_GPU if path in _ON_ONE_GPU else ""
    for option in options:
        match option:
            case inspect.StructType(fields=fields):
                yield "fields", [field.encode_name for field in fields]
            case inspect.LiteralType(values=values):
                yield "choices", values
            case inspect.IntType(ge=int(least), le=int(most)):
                yield "ranges", [least, most]
                yield "rangeAdvice", f"Use a number from {least} to {most}."
            case _ if not (isinstance(option, inspect.DictType) or option in _PLAIN):
                raise TypeError(f"The admission policy cannot check {spell(path)}, a {option}")


def _beyond_type(kind: str, version: str, path: Path) -> Iterator[tuple[str, Any]]:
    """The rules that NVIDIA's kinds leave out of their types."""
    if path == ():
        yield "required", "apiVersion"
    elif path == ("apiVersion",):
        yield "choices", [version]
    elif path == opaque.STRATEGY_PATH[:-1]:
        yield "required", opaque.STRATEGY_PATH[-1]
        if kind == "GpuConfig":
            yield "conflicts", opaque.STRATEGIES
    elif path == opaque.STRATEGY_PATH:
        yield "choices", list(opaque.STRATEGIES)
    elif path == opaque.INTERVAL_PATH:
        yield "choices", list(intervals.INTERVALS)
    elif path == opaque.THREADS_PATH:
        yield "ranges", [0, 100]
        yield "rangeAdvice", opaque.USE_A_PERCENTAGE


def _whole(pattern: re.Pattern[str]) -> str:
    return f"{'(?i)' if pattern.flags & re.IGNORECASE else ''}^(?:{pattern.pattern})$"
