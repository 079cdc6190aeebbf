"""Which GPU instances this plugin has created. NVML does not say, and no other may be destroyed.

Each GPU has a file, from before the first change to it until after the last. It is apart from the
claims' records, so that it outlasts a release that removes a record and leaves the instance.
"""

import contextlib
from pathlib import Path

import msgspec

from dra_driver.gpus.driver import driver_run
from dra_driver.gpus.gpu import GpuInstance, Placement
from dra_driver.host import files


class Created(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    placement: Placement
    uptime: float
    """When the creation began."""
    gpu_instance: int | None = None
    """Like the UUID, it is unknown until the creation has ended."""
    uuid: str = ""

    def is_of(self, instance: GpuInstance) -> bool:
        """A destruction that was cut short leaves an instance that has no UUID."""
        is_same = self.gpu_instance == instance.id and instance.uuids <= {self.uuid}
        return self.placement == instance.placement and (is_same or self.gpu_instance is None)


class _File(msgspec.Struct, rename="camel"):
    driver_run: str
    instances: list[Created]


class CreatedInstances:
    """By the GPU's UUID. Whoever writes holds the GPU's lock."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def read(self, uuid: str) -> list[Created] | None:
        """None if the plugin has nothing to undo there. Instances do not outlast the driver."""
        if self._directory and (content := files.read_if_present(self._directory / uuid)):
            with contextlib.suppress(msgspec.DecodeError):
                file = msgspec.json.decode(content, type=_File)
                return file.instances if file.driver_run == driver_run() else None
        return None

    def all(self) -> dict[str, list[Created]]:
        uuids = (
            files.names_in(self._directory) if self._directory and self._directory.exists() else ()
        )
        return {uuid: found for uuid in uuids if (found := self.read(uuid)) is not None}

    def write(self, uuid: str, instances: list[Created]) -> None:
        assert self._directory
        content = msgspec.json.encode(_File(driver_run(), instances))
        files.write_atomically(self._directory / uuid, content, mode=0o600, durable=False)

    def remove(self, uuid: str) -> None:
        assert self._directory
        files.remove(self._directory / uuid, durable=False)
