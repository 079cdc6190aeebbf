"""Sets the cordon, and waits until the scheduler can see it."""

import argparse

from dra_driver.cli import durations
from dra_driver.cli.kubectl_gpu import target
from dra_driver.cli.output import FINE, PROBLEM_FOUND, show
from dra_driver.cluster.api import Api


def main(api: Api, _namespace: str, arguments: argparse.Namespace) -> int:
    timeout = durations.seconds("--timeout", arguments.timeout)
    gpu = target.find(api, arguments.node, arguments.gpu)
    report = gpu.cordon(arguments.reason, timeout, arguments.dry_run)
    show(report, arguments.output, target.as_text)
    return PROBLEM_FOUND if report.problems else FINE
