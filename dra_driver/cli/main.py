"""The command line. A command's module is imported only when it runs, to save time and memory."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

import structlog

from dra_driver import settings
from dra_driver.cli import logs
from dra_driver.errors import PluginError, explain
from dra_driver.host.imports import skip_initialisers

log = structlog.get_logger()

_COULD_NOT_RUN = 2
_CONTROLLER = "heal and preempt pods, for the whole cluster"
# What each does, and when it exits with 1.
_TOOLS = {
    "status": ("show this node's GPUs, claims and MPS daemons", "something has a problem"),
    "doctor": ("check this node, and try a throwaway MPS claim", "a check failed"),
    "cleanup": ("after an uninstall, release what idle claims left", "something had to stay"),
    "pause": ("close the NVIDIA driver, for a GPU reset or rmmod", "the plugin cannot do that"),
    "resume": ("end a pause early", None),
    "validate": ("check manifests and config files, offline", "a file has an error"),
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="dra-driver", description="A Kubernetes DRA kubelet plugin for NVIDIA GPUs."
    )
    top.add_argument("--version", action="version", version=version("dra-driver"))
    commands = top.add_subparsers(dest="command", required=True)
    settings.add_flags(commands.add_parser("run", help="serve the kubelet", allow_abbrev=False))
    for name, (job, finding) in _TOOLS.items():
        on_finding = f"1 if {finding}, " if finding else ""
        tool = commands.add_parser(
            name,
            help=job,
            description=f"{job[0].upper()}{job[1:]}. "
            f"Exits with 0 if all is well, {on_finding}and 2 if it could not run.",
            allow_abbrev=False,
        )
        tool.add_argument(
            "-o", "--output", choices=("text", "json"), default="text", help="default text"
        )
        if name == "cleanup":
            tool.add_argument("--dry-run", action="store_true", help="only say what would go")
        if name == "pause":
            tool.add_argument("--duration", default="15m", help="such as 90s or 2h; default 15m")
        if name == "validate":
            tool.add_argument("files", metavar="FILE", nargs="+", help="YAML or JSON; - is stdin")
        else:
            tool.epilog = 'It also takes the flags and variables of "dra-driver run".'
            settings.add_flags(tool, hidden=True)
    _add_controller(commands.add_parser("controller", help=_CONTROLLER, allow_abbrev=False))
    return top


def _add_controller(command: argparse.ArgumentParser) -> None:
    command.description = f"{_CONTROLLER.capitalize()}. Runs until it is stopped."
    flag = command.add_argument
    flag("--preemption", action="store_true", help="evict pods of lower priority for Pending ones")
    flag(
        "--heal-after-seconds",
        type=_positive,
        default=30,
        help="how long a pod must be unable to start; default 30",
    )
    flag("--heals-per-minute", type=_positive, default=6, help="after the first three; default 6")
    flag("--namespace", default="dra-driver", help="of the Lease; default dra-driver")
    flag("--lease-name", default="dra-driver-controller", help="default dra-driver-controller")
    flag("--identity", help="in the Lease; default the host name")
    flag("--kubeconfig", help="if not running in a pod")
    flag("--logging-format", choices=("text", "json"), default="text", help="text or json")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        if arguments.command == "run":
            return _serve(arguments)
        if arguments.command == "controller":
            importlib.import_module("dra_driver.cli.controller").run(arguments)
            return 0
        tool = importlib.import_module(f"dra_driver.cli.{arguments.command}.command")
        return int(tool.main(arguments))
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (PluginError, OSError) as error:
        advice = ". Run it as root." if isinstance(error, PermissionError) else ""
        print(f"dra-driver: {explain(error) or error}{advice}", file=sys.stderr)
    return 1 if arguments.command in ("run", "controller") else _COULD_NOT_RUN


def _serve(arguments: argparse.Namespace) -> int:
    chosen = settings.read(arguments, os.environ)
    logs.configure(chosen.logging_format, chosen.log_verbosity)
    for flag, reason in settings.ignored(arguments, os.environ).items():
        log.info("Setting ignored", flag=flag, reason=reason)
    if gates := chosen.ignored_gates:
        reason = "only DynamicMIG has an effect: time-slicing, MPS and health checks are always on"
        log.info("Setting ignored", flag="--feature-gates", gates=gates, reason=reason)
    if chosen.config.ignored_keys:
        log.info("Keys of the config file ignored", keys=list(chosen.config.ignored_keys))
    skip_initialisers("kubernetes", "kubernetes.config", "pyroute2")
    from dra_driver.cli.run import run

    run(chosen)
    return 0
