"""Kubernetes quantities, such as 10Gi or 1.5G."""

import re
from fractions import Fraction

MIB = 1 << 20

_BINARY = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
# The bounds on the digits keep a hostile `1e999999999` from costing anything.
PATTERN = re.compile(
    r"([+-]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30}))(?:([KMGTPE]i)|[eE]([+-]?\d{1,2})|([numkMGTPE]?))",
    re.ASCII,
)
WITH_WRONG_UNIT = re.compile(r"(\d{1,30}(?:\.\d{1,30})?) ?([KMGT])i?B?", re.IGNORECASE | re.ASCII)


def parse(quantity: str | float) -> int:
    """The value, rounded down. Raises ValueError with a hint if it is not a quantity."""
    return int(exact(quantity))


def exact(quantity: str | float) -> Fraction:
    text = str(quantity).strip()
    if not (match := PATTERN.fullmatch(text)):
        if near := WITH_WRONG_UNIT.fullmatch(text):
            number, unit = near[1], near[2].upper()
            raise ValueError(f"Write {number}{unit.replace('K', 'k')} or {number}{unit}i")
        raise ValueError("Write it like 10Gi or 512Mi")
    number, binary, exponent, decimal = match.groups()
    if binary:
        return Fraction(number) * (1 << _BINARY[binary])
    power = int(exponent) if exponent else _DECIMAL[decimal]
    return Fraction(number) * Fraction(10) ** power


def stored(quantity: str) -> Fraction:
    """Of one that the API server has accepted. It allows more digits than can mean anything."""
    return exact(quantity) if PATTERN.fullmatch(quantity) else Fraction(10**100)


def show(value: int) -> str:
    """With the largest binary suffix that loses nothing."""
    for suffix, bits in reversed(_BINARY.items()):
        if value and value % (1 << bits) == 0:
            return f"{value >> bits}{suffix}"
    return str(value)
