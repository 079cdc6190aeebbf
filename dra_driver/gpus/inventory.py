"""The node's driver and GPUs, as last seen."""

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import structlog

from dra_driver.concurrency.signals import Signal
from dra_driver.errors import PluginError
from dra_driver.gpus import nvml, pause
from dra_driver.gpus.created import CreatedInstances
from dra_driver.gpus.driver import Driver, DriverHung, DriverRoot, DriverUnavailable, find_driver
from dra_driver.gpus.gpu import Gpu, MigGpu
from dra_driver.gpus.listing import Card, read_gpu, read_gpus
from dra_driver.gpus.nvml.child import stamp

log = structlog.get_logger()


@dataclass(frozen=True)
class Hardware:
    driver: Driver
    cards: Mapping[int, Card]
    errors: Mapping[int, str]
    """Both by index. A GPU that NVML cannot read is in the second."""
    pause_stamp: object

    @cached_property
    def gpus(self) -> Mapping[str, Gpu]:
        """What CUDA can run on now, by name."""
        cards = self.cards.values()
        found = [gpu for c in cards for gpu in (c.devices if isinstance(c, MigGpu) else [c])]
        return {gpu.name: gpu for gpu in sorted(found, key=lambda gpu: (gpu.minor, gpu.name))}

    @cached_property
    def mig(self) -> Mapping[str, MigGpu]:
        return {each.name: each for each in self.cards.values() if isinstance(each, MigGpu)}

    def find(self, name: str, only_to_look: bool = False) -> Gpu | None:
        """To look at a MIG device that is not there, or at a GPU in MIG mode, one gets the GPU."""
        parents = (gpu.whole for gpu in self.mig.values() if gpu.can_have(name))
        return self.gpus.get(name) or (next(parents, None) if only_to_look else None)

    def with_gpu(self, gpu: MigGpu) -> "Hardware":
        same = [n for n, each in self.cards.items() if each.uuid == gpu.uuid]
        return replace(self, cards={**self.cards, **dict.fromkeys(same, gpu)})


@dataclass(frozen=True)
class Failure:
    cause: str
    fix: str = ""


class Inventory:
    def __init__(self, root: DriverRoot, created: Path = Path("/nonexistent")) -> None:
        """`created` lists the MIG instances that are ours. By default none is."""
        self.root, self.created = root, CreatedInstances(created)
        self.on_change = Signal()
        self.driver: Driver | None = None
        """The installed driver, even if it is not loaded or does not answer."""
        self._seen: Hardware | Failure | None = None
        self._seen_as_of = 0.0
        self._scanning, self._storing = threading.Lock(), threading.Lock()
        self._latest: dict[str, tuple[float, MigGpu]] = {}
        """By UUID, the reading that began last, and when."""

    def current(self, expecting: Iterable[str] = ()) -> Hardware:
        """The last scan, or a new one if that is visibly stale. Raises DriverUnavailable."""
        seen = self._fresh()
        return seen if seen and seen.gpus.keys() >= set(expecting) else _usable(self.rescan())

    def last_seen(self) -> Hardware:
        """Like current(), but does not wait again for a driver that has already failed."""
        return _usable(seen) if isinstance(seen := self._seen, Failure) else self.current()

    def known(self) -> Hardware | None:
        """Never scans."""
        return seen if isinstance(seen := self._seen, Hardware) else None

    def known_gpus(self) -> list[Gpu]:
        return list(seen.gpus.values()) if (seen := self.known()) else []

    def is_stale(self) -> bool:
        """Whether there is no working driver, or the last scan is visibly out of date."""
        return self._fresh() is None

    def rescan(self) -> Hardware | Failure:
        """Callers share a scan that began after they asked, since they may have seen a change."""
        asked_at = time.monotonic()
        with self._scanning:
            if (before := self._seen) and self._seen_as_of > asked_at:
                return before
            began, seen = time.monotonic(), self._scan()
            with self._storing:
                if isinstance(seen, Hardware):
                    newest = [self._newest(gpu, began) for gpu in seen.mig.values()]
                    seen = reduce(Hardware.with_gpu, newest, seen)
                before, self._seen = self._seen, seen
        if seen != before:
            if isinstance(seen, Failure):
                log.warning("No GPUs", reason=f"{seen.cause} {seen.fix}".strip())
            else:
                log.info("Found GPUs", driver=seen.driver.version, gpus=list(seen.gpus))
            self.on_change.send()
        return seen

    def rescan_gpu(self, gpu: MigGpu) -> MigGpu:
        """One GPU, which neither waits for a scan of all nor holds one up."""
        began, found = time.monotonic(), read_gpu(self.last_seen().driver, self.created, gpu)
        with self._storing:
            before, found = self._seen, self._newest(found, began)
            seen = self._seen = before.with_gpu(found) if isinstance(before, Hardware) else before
        if seen != before:
            self.on_change.send()
        return found

    def _newest(self, gpu: MigGpu, began: float) -> MigGpu:
        then, earlier = self._latest.get(gpu.uuid, (began, gpu))
        if then > began:
            return earlier
        if not (gpu.possible or gpu.error):  # Some drivers list them only in MIG mode.
            gpu = replace(gpu, possible=earlier.possible)
        self._latest[gpu.uuid] = began, gpu
        return gpu

    def _fresh(self) -> Hardware | None:
        seen = self._seen
        if isinstance(seen, Hardware) and seen.driver.is_still_installed():
            return seen if seen.pause_stamp == stamp(self.root.pause_file) else None
        return None

    def _scan(self) -> Hardware | Failure:
        self._seen_as_of = time.monotonic()
        try:
            driver = self.driver = self._find_driver()
            pause_stamp = stamp(self.root.pause_file)
            pause.refuse_if_paused(self.root)
            before = self._seen.cards if isinstance(self._seen, Hardware) else {}
            return Hardware(driver, *read_gpus(driver, self.created, before), pause_stamp)
        except DriverHung as error:  # Those who waited for this scan do not wait for another.
            self._seen_as_of = time.monotonic()
            return Failure(error.cause, error.fix)
        except PluginError as error:
            nvml.restart()
            return Failure(error.cause, error.fix)
        except OSError as error:
            return Failure(str(error))

    def _find_driver(self) -> Driver:
        try:
            return find_driver(self.root)
        except DriverUnavailable:
            self.driver = None
            pause.refuse_if_paused(self.root)  # An operator may have removed the driver meanwhile.
            raise


def _usable(seen: Hardware | Failure) -> Hardware:
    if isinstance(seen, Failure):
        raise DriverUnavailable(seen.cause, seen.fix)
    return seen
