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

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read(self, uuid: str) -> list[Created] | None:
        """None if the plugin has nothing to undo there. Instances do not outlast the driver."""
        file = self._decode(uuid)
        return file.instances if file and file.driver_run == driver_run() else None

    def all(self) -> dict[str, list[Created]]:
        return {uuid: found for uuid in self._uuids() if (found := self.read(uuid)) is not None}

    def damaged(self) -> list[Path]:
        """An empty file is not: a power cut leaves one, and ends the instances too."""
        paths = (self._path(uuid) for uuid in self._uuids() if not self._decode(uuid))
        return [path for path in paths if files.read_if_present(path)]

    def write(self, uuid: str, instances: list[Created]) -> None:
        content = msgspec.json.encode(_File(driver_run(), instances))
        files.write_atomically(self._path(uuid), content, mode=0o600, durable=False)

    def remove(self, uuid: str) -> None:
        files.remove(self._path(uuid), durable=False)

    def _decode(self, uuid: str) -> _File | None:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(files.read_bytes(self._path(uuid)), type=_File)
        return None

    def _uuids(self) -> set[str]:
        return files.names_in(self._directory) if self._directory.exists() else set()

    def _path(self, uuid: str) -> Path:
        return self._directory / uuid
