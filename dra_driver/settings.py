"""The settings of `dra-driver run`. Each is a flag and an environment variable; the flag wins."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from dra_driver.config.config_file import read_config_file
from dra_driver.config.device_plugin_config import OperatorConfig
from dra_driver.config.node_config import BudgetMode
from dra_driver.config.opaque import DRIVER_NAME
from dra_driver.errors import PluginError, quoted

_NO_DEPLOYMENTS = "MPS daemons are processes, not Deployments"
# NVIDIA's flags that have no effect here, with their variables and the reason.
IGNORED = {
    "--namespace": ("NAMESPACE", _NO_DEPLOYMENTS),
    "--image-name": ("IMAGE_NAME", _NO_DEPLOYMENTS),
    "--image-pull-secrets": ("IMAGE_PULL_SECRETS", _NO_DEPLOYMENTS),
    "--image-pull-policy": ("IMAGE_PULL_POLICY", _NO_DEPLOYMENTS),
    "--service-account-name": ("SERVICE_ACCOUNT_NAME", _NO_DEPLOYMENTS),
    "--vmodule": ("VMODULE", "there is one verbosity for all modules"),
    "--log-flush-frequency": ("LOG_FLUSH_FREQUENCY", "log lines are not buffered"),
}


def _matching(pattern: str, expected: str, convert: Callable[[str], Any] = str) -> Any:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(expected)
        return convert(text)

    return parse


def _one_of(values: Mapping[str, object], expected: str) -> Any:
    return _matching(f"(?i:{'|'.join(values)})", expected, lambda text: values[text.lower()])


def _port(text: str) -> int:
    if not (re.fullmatch(r"-?\d{1,5}", text, re.ASCII) and int(text) < 1 << 16):
        raise ValueError("a port number, 0 for any, or -1 for none")
    return int(text)


def _endpoint(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and re.fullmatch(r"\d{1,5}", port, re.ASCII) and int(port) < 1 << 16):
        raise ValueError("an address and a port, such as :8080")
    return host.strip("[]"), int(port)


def _numbers(text: str) -> tuple[int, ...]:
    """Items that are not numbers are skipped, as in NVIDIA's driver."""
    items = (item.strip() for item in text.split(","))
    return tuple(int(item) for item in items if re.fullmatch(r"\d{1,9}", item, re.ASCII))


def _gates(text: str) -> dict[str, str]:
    """Only the gate that has an effect is checked, so that any other stops no plugin."""
    pairs = (item.partition("=") for item in text.split(",") if item.strip())
    gates = {name.strip(): value.strip().lower() for name, _, value in pairs}
    if gates.get(_DYNAMIC_MIG, "false") not in _BOOLEANS:
        raise ValueError(f"a list in which {_DYNAMIC_MIG} is =true or =false")
    return gates


_DYNAMIC_MIG = "DynamicMIG"
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_switch = _one_of(_BOOLEANS, "true or false")
_switch_or_auto = _one_of({"auto": None, **_BOOLEANS}, "auto, true or false")
_path = _matching("/.*", "an absolute path", Path)
_count = _matching(r"\d{1,9}", "a whole number", int)
_rate = _matching(r"\d{1,9}(\.\d+)?", "a number", float)
_node_name = _matching(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", "the name of a Kubernetes node")
_cgroup = _matching(
    r"/?\w[\w.-]*(/\w[\w.-]*)*/?", "a cgroup such as dra-mps", lambda text: Path(text.strip("/"))
)
_directories = _matching(
    "/[^:]*(:/[^:]*)*", "absolute paths separated by colons", lambda text: tuple(text.split(":"))
)


def _setting(
    default: Any, parse: Callable[[str], Any], help: str, *aliases: str, env: tuple[str, ...] = ()
) -> Any:
    metadata = {"parse": parse, "help": help, "aliases": aliases, "env": env}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    config: OperatorConfig
    """The content of --config-file."""
    node_name: str = _setting("", _node_name, "this node's name; required")
    pod_uid: str = _setting("", str, "the plugin pod's UID, which lets two pods overlap")
    nvidia_driver_root: Path = _setting(
        Path("/"),
        _path,
        "where the NVIDIA driver is installed on the host",
        *("--host_driver-root", "--host-driver-root"),
        env=("NVIDIA_DRIVER_ROOT", "HOST_DRIVER_ROOT"),
    )
    container_driver_root: Path | None = _setting(
        None,
        _path,
        "where the driver root is mounted in the plugin's container, if it is",
        env=("DRIVER_ROOT_CTR_PATH",),
    )
    host_root: Path | None = _setting(
        None, _path, "where the host's root is mounted in the plugin's container, if it is"
    )
    driver_search_path: tuple[str, ...] = _setting(
        (), _directories, "more directories in the driver root to search for libraries and programs"
    )
    cdi_root: Path = _setting(Path("/etc/cdi"), _path, "where CDI spec files are written")
    nvidia_cdi_hook_path: Path | None = _setting(
        None, _path, "nvidia-cdi-hook on the host; by default the image's or the node's, if any"
    )
    kubelet_registrar_directory_path: Path = _setting(
        Path("/var/lib/kubelet/plugins_registry"), _path, "the kubelet's plugin registry"
    )
    kubelet_plugins_directory_path: Path = _setting(
        Path("/var/lib/kubelet/plugins"), _path, "the kubelet's plugin directory"
    )
    omit_known_devices: bool | None = _setting(
        None,
        _switch_or_auto,
        "omit from a reply the devices that the kubelet has: auto (by its version), true or false",
    )
    healthcheck_port: int = _setting(-1, _port, "port of the gRPC probes; 0 for any, -1 for none")
    http_endpoint: tuple[str, int] | None = _setting(
        None, _endpoint, "where to serve metrics, such as :8080"
    )
    metrics_path: str = _setting("/metrics", _matching(r"/\S*", "a URL path"), "the metrics' path")
    additional_xids_to_ignore: tuple[int, ...] = _setting(
        (), _numbers, "more Xids that do not make a GPU unhealthy, separated by commas"
    )
    kubeconfig: str | None = _setting(None, str, "a kubeconfig, if not running in a pod")
    kube_api_qps: float = _setting(0, _rate, "most API requests per second; 0 for no limit")
    kube_api_burst: int = _setting(10, _count, "API requests allowed at once under that limit")
    config_file: Path | None = _setting(
        None, Path, "which GPUs are shared and how: a NodeConfig, or the device plugin's config"
    )
    consumable_shares: str = _setting(
        "disabled",
        _matching(
            r"disabled|memory|unlimited|[1-9]\d{0,5}", "disabled, memory, unlimited or a number"
        ),
        "let claims ask for any amount of a GPU: memory, unlimited or a number of claims",
    )
    feature_gates: Mapping[str, str] | None = _setting(
        None, _gates, "DynamicMIG=true creates MIG devices on demand; other gates have no effect"
    )
    budgets_mode: BudgetMode = _setting(
        "Report",
        _one_of({mode.lower(): mode for mode in get_args(BudgetMode)}, "Report, Enforce or Burst"),
        "what happens to a claim that goes over its share: Report, Enforce or Burst",
    )
    budgets_margin_percent: int = _setting(
        10,
        _matching(r"100|\d\d?", "a whole number from 0 to 100", int),
        "the part of a GPU's memory that Burst keeps free for claims below their share",
    )
    mps_preflight: bool = _setting(True, _switch, "start a trial MPS server during prepare")
    mps_expose_pipe_directory: bool = _setting(
        False,
        _switch,
        "give containers the daemon's whole pipe directory; root can then lift limits",
    )
    mps_cgroup_parent: Path = _setting(Path("dra-mps"), _cgroup, "the cgroup of all MPS daemons")
    mps_selinux_context: str = _setting(
        "system_u:object_r:container_file_t:s0",
        _matching(r"[\w.-]+(:[\w.,-]+){2,}", "an SELinux label"),
        "the label of MPS's pipe and shm, on a host with SELinux",
    )
    logging_format: str = _setting(
        "text", _matching("text|console|json", "text or json"), "text or json"
    )
    log_verbosity: int = _setting(0, _count, "5 or more for debug lines", "-v", "--v")

    @property
    def dynamic_mig(self) -> bool:
        return _BOOLEANS[(self.feature_gates or {}).get(_DYNAMIC_MIG, "false")]

    @property
    def ignored_gates(self) -> list[str]:
        return sorted(set(self.feature_gates or ()) - {_DYNAMIC_MIG})

    @property
    def plugin_directory(self) -> Path:
        return self.kubelet_plugins_directory_path / DRIVER_NAME


def fields() -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(Settings) if field.metadata]


def flag_of(field: dataclasses.Field[Any]) -> str:
    return "--" + field.name.replace("_", "-")


def variables_of(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    return tuple(field.metadata["env"]) or (field.name.upper(),)


def add_flags(parser: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    for field in fields():
        is_switch = isinstance(field.default, bool)
        default = f", default {str(field.default).lower()}" if field.default or is_switch else ""
        described = f"{field.metadata['help']} (${variables_of(field)[0]}{default})"
        parser.add_argument(
            flag_of(field),
            *field.metadata["aliases"],
            dest=field.name,
            metavar="true|false" if is_switch else "VALUE",
            nargs="?" if is_switch else None,
            const="true" if is_switch else None,
            help=argparse.SUPPRESS if hidden else described,
        )
    for flag in IGNORED:
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)


def read(arguments: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    values = {}
    for field in fields():
        sources = {flag_of(field): getattr(arguments, field.name)}
        sources |= {name: environment.get(name) for name in variables_of(field)}
        # Charts pass settings that are unset as empty strings.
        if source := next((name for name, text in sources.items() if text), None):
            try:
                values[field.name] = field.metadata["parse"](sources[source].strip())
            except ValueError as expected:
                cause = f"{source} is {quoted(sources[source])}, but must be {expected}."
                raise PluginError(cause) from None
    config = read_config_file(values.get("config_file"))
    if config.driver_root:
        values.setdefault("nvidia_driver_root", Path(config.driver_root))
    return Settings(config, **values)


def ignored(arguments: argparse.Namespace, environment: Mapping[str, str]) -> dict[str, str]:
    """The flags that were given but do not apply, each with the reason."""
    return {
        flag: reason
        for flag, (variable, reason) in IGNORED.items()
        if getattr(arguments, flag) or environment.get(variable)
    }
