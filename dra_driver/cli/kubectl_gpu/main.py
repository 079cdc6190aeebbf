"""The command line. A command's module is imported only when it runs."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version

from dra_driver.cli.kubectl_gpu.login import log_in
from dra_driver.cluster.api import allow_deep_json
from dra_driver.errors import PluginError, printable

_COULD_NOT_RUN, _INTERRUPTED = 2, 130
# What each does, and when it exits with 1.
_COMMANDS = {
    "top": ("show the memory that each GPU offers, has allocated and uses", None),
    "why": ("say why a pod is Pending or stuck, and what to change", "something holds it up"),
    "cordon": ("keep new pods off one GPU", "the node has not followed in time"),
    "uncordon": ("put a cordoned GPU back into service", "the node has not followed in time"),
    "drain": ("cordon one GPU, and evict its pods", "the GPU is not empty in time"),
}

_DRAIN_FLAGS = {
    "--force": "also evict pods that no controller would create again",
    "--delete-emptydir-data": "also evict pods that have an emptyDir",
    "--ignore-daemonsets": "go on, and leave the pods of DaemonSets",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="kubectl gpu", description="See and manage a cluster's GPUs.", allow_abbrev=False
    )
    top.add_argument("--version", action="version", version=version("dra-driver"))
    _add_common_flags(top)
    top.set_defaults(output="text", namespace=None, kubeconfig=None, context=None)
    commands = top.add_subparsers(dest="command", required=True)
    for name, (job, finding) in _COMMANDS.items():
        on_finding = f"1 if {finding}, " if finding else ""
        command = commands.add_parser(
            name,
            help=job,
            description=f"{job[0].upper()}{job[1:]}. "
            f"Exits with 0 if all is well, {on_finding}and 2 if it could not run.",
            allow_abbrev=False,
        )
        _add_common_flags(command)
        if name == "why":
            command.add_argument("pod", metavar="POD", help="a name, deployment/NAME or job/NAME")
        elif name == "top":
            command.add_argument("node", metavar="NODE", nargs="?", type=_node, help="default: all")
            command.add_argument(
                "-A", "--all-namespaces", action="store_true", help="also list every claim"
            )
        else:
            _add_gpu_arguments(command, name)
    return top


def _node(argument: str) -> str:
    return re.sub(r"^(nodes?|no)/(?=.)", "", argument)


def _add_gpu_arguments(command: argparse.ArgumentParser, name: str) -> None:
    command.add_argument("node", metavar="NODE", type=_node, help="the node's name")
    command.add_argument("gpu", metavar="GPU", help="a name such as gpu-3, an index or a UUID")
    timeout = "5m" if name == "drain" else "30s"
    command.add_argument("--timeout", default=timeout, help=f"how long to wait; default {timeout}")
    # Spelt out, as an optional value would swallow the NODE that follows a bare --dry-run.
    dry_runs = "--dry-run", "--dry-run=client", "--dry-run=server"
    command.add_argument(*dry_runs, action="store_true", help="only say what would happen")
    command.add_argument("--dry-run=none", dest="dry_run", action="store_false", help="the default")
    if name != "uncordon":
        command.add_argument("--reason", help="a note, which top shows")
    if name == "drain":
        for flag, effect in _DRAIN_FLAGS.items():
            command.add_argument(flag, action="store_true", help=effect)


def _add_common_flags(command: argparse.ArgumentParser) -> None:
    """As with kubectl, they may come before or after the command's name."""
    flags = command.add_argument_group("for every command", argument_default=argparse.SUPPRESS)
    flags.add_argument("-o", "--output", choices=("text", "json"), help="default text")
    flags.add_argument("-n", "--namespace", help="default: the context's")
    flags.add_argument("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, ~/.kube/config")
    flags.add_argument("--context", help="default: the current one")


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments, rest = parser().parse_known_args(argv)
    if arguments.command == "why" and len(rest) == 1 and not rest[0].startswith("-"):
        arguments.pod += f"/{rest.pop()}"  # KIND NAME, perhaps with flags between them.
    return parser().parse_args(argv) if rest else arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    allow_deep_json()
    try:
        api, namespace = log_in(arguments.kubeconfig, arguments.context)
        command = importlib.import_module(f"{__package__}.{arguments.command}.command")
        return int(command.main(api, arguments.namespace or namespace, arguments))
    except OSError as error:  # Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # As under `| head`.
            print(f"kubectl gpu: Cannot write the output: {error.strerror}.", file=sys.stderr)
    except PluginError as error:
        print(f"kubectl gpu: {printable(str(error))}", file=sys.stderr)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return _COULD_NOT_RUN
