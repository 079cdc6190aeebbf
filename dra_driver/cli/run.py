"""`dra-driver run`: serves the kubelet until told to stop."""

import os
import resource
import signal

from dra_driver.app import App
from dra_driver.cli import signals
from dra_driver.cli.config_problems import config_problems
from dra_driver.cluster.api import Api
from dra_driver.concurrency.waiting import Throttle
from dra_driver.errors import PluginError
from dra_driver.parts import Parts
from dra_driver.settings import Settings


def run(settings: Settings) -> None:
    if not settings.node_name:
        raise PluginError("The node's name is not set.", "Pass --node-name or set NODE_NAME.")
    stop_requested = signals.stop_pipe()
    _allow_all_descriptors()
    api = Api(settings.kubeconfig, Throttle(settings.kube_api_qps, settings.kube_api_burst))
    parts = Parts(settings, api)
    parts.problems.report("config", config_problems(settings))
    app = App(parts, stop=lambda: signal.raise_signal(signal.SIGTERM))
    os.read(stop_requested, 1)
    app.shut_down()
    if app.has_failed:
        raise PluginError(
            "The plugin cannot supervise this node.", "The reason is in the log above."
        )


def _allow_all_descriptors() -> None:
    """A runtime may allow 1,024 at first, which idle connections to the probes could use up."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
