"""etcd and the real kube-apiserver: alone for integration tests, or as part of the first node."""

import http.client
import json
import secrets
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hack import downloads
from hack.localcluster.processes import ClusterError, Service, run, tail, wait_until

SERVICE_RANGE = "10.96.0.0/24"
SERVICE_ADDRESS = "10.96.0.1"  # of the service `kubernetes`
ALPHA_GATES = (
    "DRAConsumableCapacity",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
    "MutatingAdmissionPolicy",
    "ResourceHealthStatus",
)
ALPHA_APIS = ("admissionregistration.k8s.io/v1beta1", "resource.k8s.io/v1alpha3")
# audit.log lists the plugin's calls and nothing else, for tests of what it asks and how often.
_PLUGIN = {"userGroups": ["system:serviceaccounts:dra-driver"]}
_SLICES = {"group": "resource.k8s.io", "resources": ["resourceslices"]}
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        # A new slice has no name yet, so only its content says which node it is for.
        {"level": "Request", **_PLUGIN, "verbs": ["create"], "resources": [_SLICES]},
        {"level": "Metadata", **_PLUGIN},
    ],
}


def gates_flag(alpha_gates: bool) -> str:
    return f"--feature-gates={_switches(ALPHA_GATES, alpha_gates)}"


def _switches(names: Sequence[str], are_on: bool) -> str:
    return ",".join(f"{name}={str(are_on).lower()}" for name in names)


def kubeconfig(directory: Path, user: str) -> Path:
    """Where the control plane in `directory` keeps the credentials of `admin`, or of a node."""
    return directory / f"{user}.kubeconfig"


class ControlPlane:
    """Keys, data and logs live in `directory`, so a second instance carries on from the first."""

    def __init__(
        self,
        directory: Path,
        *,
        alpha_gates: bool,
        address: str,
        port: int,
        log_dir: Path,
        nodes: Sequence[str] = (),
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.url = f"https://{address}:{port}"
        self.ca_file = directory / "server.crt"
        self.key_file = directory / "server.key"  # signs service account tokens too
        self.kubeconfig = kubeconfig(directory, "admin")
        self._endpoint = (address, port)
        tokens = directory / "tokens.csv"
        if not tokens.exists():
            self._make_certificate(address)
            users = ["admin,admin,system:masters"]
            users += [f"system:node:{name},{name},system:nodes" for name in nodes]
            tokens.write_text("".join(f"{secrets.token_hex(16)},{user}\n" for user in users))
        rows = [row.split(",") for row in tokens.read_text().split()]
        self.token = rows[0][0]
        for token, _, user, _ in rows:
            self._write_kubeconfig(kubeconfig(directory, user), token)
        audit_policy = directory / "audit-policy.json"
        audit_policy.write_text(json.dumps(AUDIT_POLICY))

        others = [free for free in _free_ports(3) if free != port]  # ours is not bound yet
        etcd_url, peer_url = (f"http://127.0.0.1:{free}" for free in others[:2])
        etcd: list[str | Path] = [
            downloads.program("etcd"),
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={peer_url}",
            "--heartbeat-interval=20",  # a lone member still waits for one election
            "--election-timeout=100",
            "--unsafe-no-fsync",
        ]
        api_server: list[str | Path] = [
            downloads.program("kube-apiserver"),
            gates_flag(alpha_gates),
            f"--runtime-config={_switches(ALPHA_APIS, alpha_gates)}",
            f"--etcd-servers={etcd_url}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self.ca_file}",
            f"--tls-private-key-file={self.key_file}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            f"--audit-policy-file={audit_policy}",
            f"--audit-log-path={log_dir / 'audit.log'}",
            "--audit-log-maxsize=64",
            "--audit-log-maxbackup=1",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.key_file}",
            f"--service-account-signing-key-file={self.key_file}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--kubelet-preferred-address-types=InternalIP",
        ]
        self.etcd = Service(etcd, log_dir)
        self.api_server = Service(api_server, log_dir)

    def start_api_server(self) -> None:
        """Return once it is ready."""
        self.etcd.start()
        self.api_server.start()
        wait_until(self._is_ready, f"the API server; see {self.api_server.log}")

    def stop_api_server(self) -> None:
        self.api_server.stop()

    def _is_ready(self) -> bool:
        for service in (self.etcd, self.api_server):
            if not service.running:
                raise ClusterError(f"{service.name} exited\n{tail(service.log)}")
        context = ssl.create_default_context(cafile=self.ca_file)
        connection = http.client.HTTPSConnection(*self._endpoint, context=context, timeout=5)
        try:
            # The namespace `default` can appear a moment after the server calls itself ready.
            for path in ("/readyz", "/api/v1/namespaces/default"):
                connection.request("GET", path, headers={"Authorization": f"Bearer {self.token}"})
                response = connection.getresponse()
                response.read()
                if response.status != 200:
                    return False
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
        return True

    def _make_certificate(self, address: str) -> None:
        run(
            [
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365"),
                *("-subj", "/CN=kubernetes", "-addext", f"subjectAltName=IP:{address}"),
                *("-addext", "keyUsage=digitalSignature,keyEncipherment,keyCertSign"),
                *("-keyout", self.key_file, "-out", self.ca_file),
            ]
        )

    def _write_kubeconfig(self, path: Path, token: str) -> None:
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        }
        path.touch(mode=0o600)
        if path.read_text() != json.dumps(config):  # other nodes read it while the first reboots
            path.write_text(json.dumps(config))


@contextmanager
def control_plane(directory: Path, alpha_gates: bool = True) -> Iterator[ControlPlane]:
    """A ready API server on loopback, with no controllers, scheduler or kubelet."""
    (port,) = _free_ports(1)
    directory = directory.resolve()
    plane = ControlPlane(
        directory, alpha_gates=alpha_gates, address="127.0.0.1", port=port, log_dir=directory
    )
    try:
        plane.start_api_server()
        yield plane
    finally:
        plane.api_server.stop()
        plane.etcd.stop()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
