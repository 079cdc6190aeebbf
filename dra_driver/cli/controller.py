"""`dra-driver controller`: heals and preempts for the whole cluster until told to stop."""

import argparse
import select
import socket

from dra_driver.cli import logs, signals
from dra_driver.cluster.api import Api, allow_deep_json
from dra_driver.cluster_app import ClusterApp, ControllerSettings
from dra_driver.concurrency.waiting import Throttle

_CHECK_SECONDS = 0.5


def run(arguments: argparse.Namespace) -> None:
    logs.configure(arguments.logging_format, verbosity=0)
    allow_deep_json()
    stop_requested = signals.stop_pipe()
    settings = ControllerSettings(
        arguments.namespace,
        arguments.lease_name,
        arguments.identity or socket.gethostname(),
        arguments.preemption,
        arguments.heal_after_seconds,
        arguments.heals_per_minute,
    )
    app = ClusterApp(Api(arguments.kubeconfig, Throttle(per_second=50, burst=100)), settings)
    while not select.select([stop_requested], [], [], _CHECK_SECONDS)[0]:
        app.check()
    app.shut_down()
