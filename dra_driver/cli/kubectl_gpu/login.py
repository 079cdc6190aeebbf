"""Logs in to the cluster that kubectl would talk to, as the user that kubectl would be."""

import os
from pathlib import Path
from urllib.parse import quote

import msgspec
import urllib3

from dra_driver.cluster.api import Api
from dra_driver.concurrency.waiting import Throttle
from dra_driver.errors import PluginError, quoted

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_FIX = 'Check that "kubectl version" works with the same --kubeconfig and --context.'


class _Impersonation(msgspec.Struct, rename="kebab"):
    """The fields of a kubeconfig's user that the library ignores."""

    as_user: str | None = msgspec.field(default=None, name="as")
    as_uid: str | None = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str]] | None = None

    def headers(self) -> list[tuple[str, str]]:
        fields = [("User", self.as_user or ""), ("Uid", self.as_uid or "")]
        fields += [("Group", group) for group in self.as_groups or []]
        for key, values in (self.as_user_extra or {}).items():
            fields += [(f"Extra-{quote(key, safe='')}", value) for value in values]
        for _, value in fields:
            if not value.isprintable():
                raise PluginError(f"The kubeconfig cannot act as {quoted(value)}.", _FIX)
        # Python sends a header as Latin-1, and the API server reads UTF-8.
        return [(f"Impersonate-{k}", v.encode().decode("latin-1")) for k, v in fields if v]


def log_in(kubeconfig: str | None, context: str | None) -> tuple[Api, str]:
    """Also the context's namespace."""
    listed = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    named = map(os.path.expanduser, listed.split(os.pathsep))
    if files := [name for name in named if os.path.isfile(name) and os.path.getsize(name)]:
        try:
            return _from_files(files, context)
        except PluginError:
            raise
        except Exception as error:  # The library lets YAML, key and file errors through.
            raise PluginError(f"Cannot log in to the cluster: {quoted(error)}.", _FIX) from error
    if not (kubeconfig or context) and _POD_NAMESPACE.exists():
        return Api(None, Throttle(0, 0)), _POD_NAMESPACE.read_text().strip()
    raise PluginError(
        f"There is no kubeconfig at {quoted(listed)}.", "Set KUBECONFIG, or pass --kubeconfig."
    )


def _from_files(files: list[str], context: str | None) -> tuple[Api, str]:
    # Slow to import, and --help does not need it.
    from kubernetes.client.configuration import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

    merged = KubeConfigMerger(os.pathsep.join(files))
    # To kubectl the first file that has a current context counts. The library takes the last.
    current = (each.get("current-context") for each in merged.config_files.values())
    if not (context := context or next(filter(None, current), None)):
        raise PluginError("The kubeconfig has no current context.", "Pass --context.")
    loader = KubeConfigLoader(
        merged.config, context, config_base_path=None, config_persister=merged.save_changes
    )
    login = Configuration()
    loader.load_and_set(login)
    chosen = loader.current_context["context"]
    user = merged.config["users"].get_with_name(chosen.get("user"), safe=True)
    fields = (user and user.safe_get("user")) or {}
    # The library only logs that, and would go on as nobody.
    if "exec" in fields and not (login.api_key or login.cert_file):
        raise PluginError(f"The credential plugin of the user {quoted(user['name'])} failed.", _FIX)
    urllib3.disable_warnings()  # Or insecure-skip-tls-verify prints one for each request.
    try:
        api = Api(login, Throttle(0, 0), msgspec.convert(fields, _Impersonation).headers())
    except ImportError as error:  # Only SOCKS needs a package that is not installed.
        fix = "Name an HTTP proxy in the kubeconfig's proxy-url or in HTTPS_PROXY."
        raise PluginError("A SOCKS proxy is not supported.", fix) from error
    return api, chosen.get("namespace") or "default"
