"""Resets a GPU's settings to what they were before a claim, now or once its driver answers.

Unprepare may not wait for the driver: that would hold the pod in Terminating, and with it any
repair of the driver. So a reset that fails is saved and tried again.
"""

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import structlog

from dra_driver.concurrency.waiting import in_parallel
from dra_driver.errors import PluginError
from dra_driver.gpus import compute_mode, intervals, time_slice
from dra_driver.gpus.driver import DriverHung
from dra_driver.gpus.inventory import Inventory
from dra_driver.host import files
from dra_driver.host.sandbox import ProgramTimeout
from dra_driver.state.locks import Locks
from dra_driver.state.records import Records

log = structlog.get_logger()

_BETWEEN_STEPS = 1.0


class Reset(msgspec.Struct, frozen=True, rename="camel"):
    compute_mode: int | None = None
    default_time_slice: bool = False


@dataclass
class PendingResets:
    directory: Path
    inventory: Inventory
    records: Records
    locks: Locks
    _timed_out_at: float = -math.inf

    def gpus(self) -> set[str]:
        return files.names_in(self.directory)

    def unclaimed_gpus(self) -> set[str]:
        """The settings of a GPU that has a new claim are that claim's, until it is released."""
        pending = self.gpus()
        return pending and pending.difference(*(each.plan.gpus for each in self.records.all()))

    def reset(self, by_gpu: Mapping[str, Reset]) -> None:
        """The caller holds the GPUs' locks."""
        in_parallel(lambda gpu: self._apply_or_save(gpu, by_gpu[gpu]), list(by_gpu))

    def retry(self, gpu: str) -> Reset:
        """Returns what is still pending. The caller holds the GPU's lock."""
        if (pending := self._read(gpu)) is not None:
            try:
                self._apply(gpu, pending)
            except PluginError:
                return pending
            files.remove(self.directory / gpu, durable=False)
        return Reset()

    def retry_all(self) -> None:
        for gpu in self.gpus():
            with self.locks.gpu(gpu):
                if gpu in self.unclaimed_gpus():
                    self.retry(gpu)

    def _apply_or_save(self, gpu: str, reset: Reset) -> None:
        started = time.monotonic()
        try:
            # A release has several resets, and waits for a driver that hangs only once.
            if started - self._timed_out_at < _BETWEEN_STEPS:
                raise PluginError("The driver has just failed to answer.")
            self._apply(gpu, reset)
        except PluginError as error:
            if isinstance(error, DriverHung | ProgramTimeout):
                self._timed_out_at = time.monotonic()
            log.warning("A GPU's settings will be restored later", device=gpu, reason=str(error))
            try:
                pending = self._read(gpu) or Reset()
                mode = pending.compute_mode if reset.compute_mode is None else reset.compute_mode
                both = Reset(mode, pending.default_time_slice or reset.default_time_slice)
                content = msgspec.json.encode(both)
                files.write_atomically(self.directory / gpu, content, mode=0o600, durable=False)
            except OSError as refusal:
                log.error("Cannot save the settings to restore", device=gpu, reason=str(refusal))

    def _apply(self, name: str, reset: Reset) -> None:
        hardware = self.inventory.last_seen()
        if (gpu := hardware.gpus.get(name)) is None:
            raise PluginError(f"{name} is missing.")
        if reset.compute_mode is not None:
            compute_mode.ensure(hardware.driver, gpu, reset.compute_mode)
        if reset.default_time_slice:
            time_slice.ensure(hardware.driver, gpu, intervals.DEFAULT)

    def _read(self, gpu: str) -> Reset | None:
        if (content := files.read_if_present(self.directory / gpu)) is None:
            return None
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(content, type=Reset)
        return Reset()
