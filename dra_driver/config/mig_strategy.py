"""The device plugin's migStrategy. The chart carries it out, with DeviceClasses."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dra_driver.config.documents import at
from dra_driver.config.findings import FieldPath, Finding
from dra_driver.config.strict import choose_from
from dra_driver.errors import quoted

_STRATEGIES = ("none", "single", "mixed")


class Given(NamedTuple):
    path: FieldPath
    value: object


def given_in(document: object, path: FieldPath, *keys: FieldPath) -> list[Given]:
    found = (Given((*path, *key), at(document, *key)) for key in keys)
    return [each for each in found if each.value not in (None, "")]


def chosen(given: Sequence[Given]) -> Given | None:
    """The first that is valid. For the device plugin too, Helm values override the config file."""
    return next((each for each in given if each.value in _STRATEGIES), None)


def warnings_about(given: Sequence[Given]) -> Iterator[Finding]:
    """A bad value is no error, as the last release ran with it."""
    for path, value in given:
        if value not in _STRATEGIES:
            cause = f"is {quoted(value, 80)}, and is ignored."
            yield Finding(path, cause, choose_from(value, _STRATEGIES), "Warning")


def warnings_without_chart(strategy: Given | None) -> Iterator[Finding]:
    if strategy and strategy.value != "none":
        cause = f"is {strategy.value}, which needs DeviceClasses that only the Helm chart makes."
        fix = (
            "Install with the chart. Or apply its templates/deviceclasses.yaml, as helm template "
            "renders it with this file as config, and remove the key here."
        )
        yield Finding(strategy.path, cause, fix, "Warning")
