"""Times as kubectl's flags take them."""

import re

from dra_driver.errors import PluginError, quoted

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_MAX_SECONDS = 24 * 3600


def seconds(flag: str, duration: str) -> int:
    if re.fullmatch(r"([0-9]{1,6}[hms])+", duration):
        parts = re.findall(r"(\d+)(.)", duration)
        if 0 < (total := sum(int(n) * _UNIT_SECONDS[unit] for n, unit in parts)) <= _MAX_SECONDS:
            return total
    raise PluginError(
        f"{flag} is {quoted(duration)}.", "Give a time from 1s to 24h, such as 90s or 1h30m."
    )
