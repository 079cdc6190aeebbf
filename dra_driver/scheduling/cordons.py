"""A GPU is out of service while its Node has the annotation `dra-driver/cordon-<UUID>`.

The Node keeps that through restarts and reboots, and the plugin can read but not change it. It goes
by UUID because a GPU's name can change at a reboot. The value is free text, for people.
"""

from collections.abc import Mapping

from dra_driver.plan.allocation import DRIVER_NAME

TAINT_KEY = f"{DRIVER_NAME}/cordoned"

_PREFIX = "dra-driver/cordon-"


def annotation(uuid: str) -> str:
    return _PREFIX + uuid


def read(annotations: Mapping[str, str]) -> dict[str, str]:
    """The value for each cordoned UUID: of a GPU with all that is on it, or of one MIG device."""
    return {
        key.removeprefix(_PREFIX): value
        for key, value in annotations.items()
        if key.startswith(_PREFIX)
    }
