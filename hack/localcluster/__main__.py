"""A local Kubernetes cluster with simulated GPUs. $DRA_CLUSTER names it, so several can run."""

import argparse
import os
import sys

from hack.downloads import DownloadError
from hack.downloads.programs import CONTAINERD_VERSIONS, default_containerd
from hack.localcluster.cluster import Cluster
from hack.localcluster.options import MEMORY_LIMITS, MPS_PROGRAMS, Options
from hack.localcluster.processes import ClusterError


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hack/cluster", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="start or update the cluster, and wait for its GPUs")
    up.add_argument(
        "--mps",
        choices=MPS_PROGRAMS,
        default=Options.mps,
        help="real is NVIDIA's driver 550, with the server preflight off (default: %(default)s)",
    )
    up.add_argument(
        "--gpus",
        type=int,
        default=Options.gpus,
        metavar="N",
        help="on each node (default: %(default)s)",
    )
    up.add_argument(
        "--gpu-model",
        default=Options.gpu_model,
        metavar="MODEL[,MODEL...]",
        help="a100, a30, h100, t4, v100 or p4; a list gives each node its own "
        "(default: %(default)s)",
    )
    up.add_argument(
        "--mig", action="store_true", help="start with MIG devices; a100, a30 and h100 only"
    )
    up.add_argument(
        "--nodes", type=int, metavar="N", help="default: as many as --gpu-model names, so 1"
    )
    up.add_argument(
        "--containerd",
        choices=CONTAINERD_VERSIONS,
        default=default_containerd(),
        help="its major version (default: $DRA_CONTAINERD, or else 1)",
    )
    up.add_argument(
        "--memory-limits",
        choices=MEMORY_LIMITS,
        default=Options.memory_limits,
        help="how the simulated driver limits GPU memory per cgroup (default: %(default)s)",
    )
    up.add_argument("--mps-v3", action="store_true", help="give the simulated driver MPS v3")
    up.add_argument("--set", action="append", default=[], metavar="HELM.VALUE=X", help="repeatable")
    up.add_argument("--no-alpha-gates", action="store_true", help="turn the alpha DRA gates off")
    up.add_argument("--no-plugin", action="store_true", help="do not build or install the plugin")
    up.add_argument(
        "--plugin-from",
        metavar="GITREF",
        help="install that commit's image and chart; a later plain `up` upgrades them",
    )
    execute = actions.add_parser("exec", help="run a command on a node, with kubectl and helm")
    execute.add_argument("--node", default="node1", help="default: %(default)s")
    execute.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD...")
    actions.add_parser("down", help="remove the cluster")

    arguments = parser.parse_args(argv)
    if arguments.action == "exec":
        if arguments.command[:1] == ["--"]:
            del arguments.command[0]
        if not arguments.command:
            execute.error("name a command, as in: hack/cluster exec kubectl get pods")
    return arguments


def main(arguments: argparse.Namespace) -> None:
    cluster = Cluster()
    if arguments.action == "up":
        cluster.up(
            Options(
                mps=arguments.mps,
                gpus=arguments.gpus,
                helm_values=tuple(arguments.set),
                alpha_gates=not arguments.no_alpha_gates,
                plugin=not arguments.no_plugin,
                plugin_from=arguments.plugin_from,
                memory_limits=arguments.memory_limits,
                mps_v3=arguments.mps_v3,
                gpu_model=arguments.gpu_model,
                mig=arguments.mig,
                nodes=arguments.nodes,
                containerd=arguments.containerd,
            )
        )
    elif arguments.action == "exec":
        command = cluster.node(arguments.node).command(*arguments.command)
        os.execvp(command[0], command)
    else:
        cluster.down()


if __name__ == "__main__":
    try:
        main(parse(sys.argv[1:]))
    except (ClusterError, DownloadError, TimeoutError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; `hack/cluster down` removes whatever was started")
