"""Keeps a copy of some of the API server's objects, by list and watch."""

import random
from collections.abc import Callable
from http import HTTPStatus
from typing import Generic, TypeVar

from dra_driver.cluster.api import Api, ApiUnavailable, Json
from dra_driver.concurrency.queue import Controller
from dra_driver.concurrency.signals import Signal
from dra_driver.concurrency.waiting import wait_until

Kept = TypeVar("Kept")

_WATCH_SECONDS = (300, 600)
# Bookmarks come every minute, so a longer silence is a dead connection.
_MAX_SILENCE = 150.0
# A proxy that ends every watch at once must not make the plugin spin.
_PAUSE = 0.5
_SYNC_TIMEOUT = 1.0


class Informer(Generic[Kept]):
    """`keep` reduces an object to what is needed of it, or to None to leave it out."""

    def __init__(
        self, api: Api, url: str, field_selector: str, keep: Callable[[Json], Kept | None]
    ) -> None:
        self.by_uid: dict[str, Kept] = {}
        """Replaced and never changed, so that readers need no lock."""
        self.is_current = self.was_listed = False
        self.on_change = Signal()
        self.on_listed = Signal()
        """Among other times, when the API server is back after an outage."""
        self._api, self._url, self._keep = api, url, keep
        self._selector = {"fieldSelector": field_selector}
        self._kind = url.rpartition("/")[2]
        self._version: str | None = None

    def controller(self) -> Controller:
        timeout = 2 * max(_WATCH_SECONDS)
        return Controller(f"watch {self._kind}", self._follow, interval=_PAUSE, timeout=timeout)

    def current(self) -> dict[str, Kept]:
        """For decisions that a stale copy must not make."""
        if not wait_until(lambda: self.is_current, _SYNC_TIMEOUT):
            raise ApiUnavailable(
                f"Cannot list {self._kind}.", "Check the API server and the plugin's RBAC."
            )
        return self.by_uid

    def _follow(self) -> None:
        version, self._version = self._version, None
        try:
            self._version = self._watch_from(version or self._list())
        finally:
            # With no version to go on from, the next round lists again.
            self.is_current = self._version is not None

    def _watch_from(self, version: str) -> str | None:
        query = self._selector | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(random.randint(*_WATCH_SECONDS)),
        }
        for event in self._api.stream(self._url, query, _MAX_SILENCE):
            changed = event["object"]
            if event["type"] == "ERROR":
                if changed.get("code") == HTTPStatus.GONE:
                    return None
                raise ApiUnavailable(f"The watch ended: {changed.get('message')}.")
            version = changed["metadata"]["resourceVersion"]
            if event["type"] != "BOOKMARK":
                uid = changed["metadata"]["uid"]
                kept = None if event["type"] == "DELETED" else self._keep(changed)
                if kept != self.by_uid.get(uid):
                    objects = self.by_uid.copy()
                    if kept is None:
                        del objects[uid]
                    else:
                        objects[uid] = kept
                    self._publish(objects)
        return version

    def _list(self) -> str:
        found = {}
        for page in self._api.pages(self._url, Json, self._selector):
            found.update({item["metadata"]["uid"]: self._keep(item) for item in page.items})
        self._publish({uid: kept for uid, kept in found.items() if kept is not None})
        self.on_listed.send()
        return page.metadata.resource_version

    def _publish(self, objects: dict[str, Kept]) -> None:
        self.by_uid = objects
        self.is_current = self.was_listed = True
        self.on_change.send()
