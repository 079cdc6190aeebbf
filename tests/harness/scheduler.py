"""The real kube-scheduler beside an API server, for nodes that exist only as objects."""

from contextlib import contextmanager

from hack import downloads
from hack.localcluster.control_plane import gates_flag
from hack.localcluster.processes import Service


@contextmanager
def scheduler(server, log_dir):
    service = Service(
        [
            downloads.program("kube-scheduler"),
            gates_flag(alpha_gates=True),
            f"--kubeconfig={server.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
        ],
        log_dir,
    )
    service.start()
    try:
        yield service
    finally:
        service.stop()
