"""JSON requests to the API server.

The `kubernetes` package does the login, TLS and token refresh. Its generated models are not used:
they are large, and drop the fields that they do not know.
"""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar
from urllib.parse import quote, urlencode

import msgspec
import urllib3

from dra_driver.concurrency.waiting import Throttle
from dra_driver.errors import PluginError, quoted

if TYPE_CHECKING:
    from kubernetes.client.configuration import Configuration

Json = dict[str, Any]
Item = TypeVar("Item")

CORE = "/api/v1"
RESOURCE = "/apis/resource.k8s.io/v1"

_TIMEOUT = urllib3.Timeout(connect=3, read=5)
_PAGE_TIMEOUT = urllib3.Timeout(connect=3, read=30)
_PAGE_SIZE = 500
_CONNECTIONS = 16
_MAX_RETRY_AFTER = 60
# RBAC's refusal has the same status and reason as any other 403.
_NO_ROLE = re.compile(r"cannot \w+ resource")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_MAX_DEPTH = 6000  # An opaque config has at most 10 KiB.


class ApiUnavailable(PluginError):
    """The API server gave no verdict. This never means that something was deleted."""

    is_outage = True


class ApiRefusal(PluginError):
    """The API server understood the request and said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoRole(ApiRefusal):
    """RBAC said no. An API server that is starting does so to all, until it has its roles."""


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class Page(msgspec.Struct, Generic[Item]):
    metadata: _ListMetadata
    items: list[Item]


def path(group: str, *segments: str) -> str:
    return "/".join([group, *(quote(segment, safe="") for segment in segments)])


def _log_in(kubeconfig: str | None) -> "Configuration":
    # Slow to import, and the commands that need no cluster load this module too.
    from kubernetes.client.configuration import Configuration
    from kubernetes.config.incluster_config import load_incluster_config

    login = Configuration()
    try:
        if kubeconfig:
            # It brings OAuth and HTTP libraries that a plugin in a pod has no use for.
            from kubernetes.config.kube_config import load_kube_config

            load_kube_config(kubeconfig, client_configuration=login)
        else:
            load_incluster_config(login)
    except Exception as error:  # It lets YAML, key and file errors through as they are.
        raise PluginError(
            f"Cannot log in to the API server: {quoted(error)}.",
            "Run the plugin in a pod, or pass a valid --kubeconfig.",
        ) from error
    return login


class Api:
    def __init__(
        self,
        login: "Configuration | str | None",
        throttle: Throttle,
        headers: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`login` may be the path of a kubeconfig, or None for the pod's service account."""
        from kubernetes.client.rest import RESTClientObject

        self._throttle, self._headers = throttle, headers
        self._login = _log_in(login) if isinstance(login, str | None) else login
        self._login.connection_pool_maxsize = _CONNECTIONS
        self._pool: urllib3.PoolManager = RESTClientObject(self._login).pool_manager

    def request(
        self,
        method: str,
        url: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Json:
        """Raises ApiRefusal or ApiUnavailable."""
        with self._response(method, url, body, query, _TIMEOUT) as response:
            return msgspec.json.decode(response.read(), type=Json)

    def get(self, url: str) -> Json | None:
        """None if there is no such object."""
        try:
            return self.request("GET", url)
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def pages(
        self, url: str, kind: type[Item], query: Mapping[str, str] | None = None
    ) -> Iterator[Page[Item]]:
        """One consistent list, a part at a time. Only the fields that `kind` has are decoded."""
        query = {"limit": str(_PAGE_SIZE), **(query or {})}
        while True:
            with self._response("GET", url, None, query, _PAGE_TIMEOUT) as response:
                page = _decode(response.read(), Page[kind])  # type: ignore[valid-type]
            yield page
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    def items(
        self, url: str, kind: type[Item], query: Mapping[str, str] | None = None
    ) -> Iterator[Item]:
        return (item for page in self.pages(url, kind, query) for item in page.items)

    def stream(self, url: str, query: Mapping[str, str], silence: float) -> Iterator[Json]:
        """The objects of a watch, until it ends or is silent for too long."""
        timeout = urllib3.Timeout(connect=_TIMEOUT.connect_timeout, read=silence)
        with self._response("GET", url, None, query, timeout) as response:
            for line in response:
                yield _decode(line, Json)

    @contextlib.contextmanager
    def _response(
        self,
        method: str,
        url: str,
        body: Json | None,
        query: Mapping[str, str] | None,
        timeout: urllib3.Timeout,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        self._throttle.wait()
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = urllib3.HTTPHeaderDict({"Content-Type": content_type, "User-Agent": "dra-driver"})
        headers.extend(self._headers)
        if query and "limit" in query:  # Lists shrink to a twentieth, which a laptop's line needs.
            headers["Accept-Encoding"] = "gzip"
        if token := self._login.auth_settings().get("BearerToken"):
            headers["Authorization"] = token["value"] or ""
        try:
            response = self._pool.urlopen(
                method,
                self._login.host + url + (f"?{urlencode(query)}" if query else ""),
                body=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                _raise_for_status(response, f"{method} {url}")
                yield response
            finally:
                if not response.closed:  # A connection with unread data cannot be used again.
                    response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, msgspec.DecodeError, OSError) as error:
            raise ApiUnavailable(f"The API server is unreachable: {quoted(error)}.") from error


class OfflineApi(Api):
    """For the commands that look only at the node."""

    def __init__(self) -> None:
        pass

    def _response(self, *_: object) -> NoReturn:
        raise ApiUnavailable("This command does not talk to the API server.")


def allow_deep_json() -> None:
    """For a program that lists every tenant's claims."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _MAX_DEPTH))


def _decode(content: bytes, kind: type[Item]) -> Item:
    """The API server passes an opaque config on as it was sent. One must not spoil a whole list."""
    text = _SURROGATE.sub(r"\\ufffd", content.decode(errors="replace"))
    return msgspec.json.Decoder(kind, float_hook=float).decode(text)


def _raise_for_status(response: urllib3.BaseHTTPResponse, request: str) -> None:
    if response.status < HTTPStatus.MULTIPLE_CHOICES:
        return
    content = response.read()
    try:
        explanation = msgspec.json.decode(content, type=Json)["message"]
    except (msgspec.DecodeError, KeyError):
        explanation = None
    message = f"The API server answered {request} with {response.status}"
    message += f": {quoted(explanation or content.decode(errors='replace'), 400)}."
    is_busy = response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500
    # A 404 that is not the API server's own, such as a proxy's, says nothing about the object.
    if is_busy or explanation is None:
        error = ApiUnavailable(message)
        with contextlib.suppress(ValueError):  # The API server sends seconds, never a date.
            error.retry_after = min(int(response.headers.get("Retry-After", 0)), _MAX_RETRY_AFTER)
        raise error
    raise (NoRole if _NO_ROLE.search(explanation) else ApiRefusal)(response.status, message)
