"""Follows NVML's Xid events. They are not repeated, so a thread waits for them all the time."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator

import pynvml

from dra_driver.gpus.nvml.devices import if_supported

_WAIT_SECONDS = 0.25
_LET_GO_SECONDS = 2.0
_MAX_BURST = 1000
_NO_INSTANCE = 0xFFFFFFFF


class Follower:
    def __init__(self, report: Callable[[object], object]) -> None:
        """It reports each Xid as a tuple, and the number of GPUs when it starts to follow them."""
        self.is_stopping = False
        self._report = report
        self._wanted: frozenset[str] = frozenset()
        self._covered: set[str] = set()
        """The GPUs that need no second try, because they are followed or have no events."""
        self._left_alone: set[str] = set()
        self._subscribed = threading.Condition()
        self._events: object = None
        self._uuids: dict[int | None, str] = {}  # NVML cannot read the UUID of a lost GPU.
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._lock = threading.Lock()

    def follow_xids(self, uuids: frozenset[str]) -> None:
        """The first GPUs are followed when this returns, and later ones after the current wait."""
        with self._lock:
            self._wanted = uuids
            if uuids and self._thread.ident is None:
                self._subscribe()
                self._thread.start()
                self._report(len(self._covered))

    @contextlib.contextmanager
    def letting_go_of(self, uuid: str) -> Iterator[None]:
        """The GPU is followed again when this ends, before any work can start on it."""
        self._left_alone.add(uuid)
        try:
            self._wait_for_subscription(lambda: uuid not in self._covered)
            yield
        finally:
            self._left_alone.discard(uuid)
            self._wait_for_subscription(lambda: uuid not in self._wanted - self._covered)

    def _wait_for_subscription(self, is_done: Callable[[], bool]) -> None:
        with self._subscribed:
            self._subscribed.wait_for(is_done, _LET_GO_SECONDS)

    def stop(self, timeout: float) -> None:
        self.is_stopping = True
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _listen(self) -> None:
        while not self.is_stopping:
            has_failed = self._events is None or not self._deliver(self._events, _WAIT_SECONDS)
            if has_failed or self._covered != self._wanted - self._left_alone:
                self._subscribe()
            if has_failed:
                time.sleep(_WAIT_SECONDS)
        self._deliver(self._events, 0)

    def _subscribe(self) -> None:
        """The new event set overlaps the old, so that one GPU's loss hides no Xid of another."""
        with contextlib.suppress(pynvml.NVMLError), self._subscribed:
            self._subscribed.notify_all()
            earlier, self._events = self._events, pynvml.nvmlEventSetCreate()
            self._covered = set(filter(self._register, self._wanted - self._left_alone))
            if earlier is not None:
                self._deliver(earlier, 0)
                pynvml.nvmlEventSetFree(earlier)

    def _register(self, uuid: str) -> bool:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            self._uuids[_address(handle)] = uuid
            kind = pynvml.nvmlEventTypeXidCriticalError
            if_supported(pynvml.nvmlDeviceRegisterEvents, handle, kind, self._events)
        except pynvml.NVMLError:
            return False
        return True

    def _deliver(self, events: object, seconds: float) -> bool:
        """False if the wait failed, as it does once a GPU is lost."""
        for _ in range(_MAX_BURST):
            try:
                event = pynvml.nvmlEventSetWait(events, int(seconds * 1000))
                uuid = self._uuids.get(_address(event.device))
                uuid = uuid or pynvml.nvmlDeviceGetUUID(event.device)
            except pynvml.NVMLError as error:
                return bool(error.value == pynvml.NVML_ERROR_TIMEOUT)
            instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
            self._report((event.eventData, uuid, instance))
            seconds = 0
        return True


def _address(handle: ctypes.c_void_p) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
